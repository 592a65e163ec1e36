// The fused tail of a matmul, for one row and item: bias, gate, residual, store.

INLINE void finish(const part p, const part up, __global const float *residual, const int item, const int row,
                   float sum, float up_sum) {
  if (row >= p.rows) return;
  const size_t at = OUT_AT(p, item, row);
  if (p.bias) sum += p.bias[p.first + row];
  if (GATED) sum = gated(sum, up.bias ? up_sum + up.bias[p.first + row] : up_sum);
  p.out[at] = residual ? residual[at] + sum : sum;
}
