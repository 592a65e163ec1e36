// Reads activations four columns at a time, on a GPU.

// Columns at to at + 3 of a row of activations, with zeros past its end.
INLINE float4 four_columns(__global const float *row, const int at, const int columns) {
  if (at >= columns) return make_float4(0.0f, 0.0f, 0.0f, 0.0f);
  const float4 four = *(__global const float4 *)(row + SPREAD_COLUMN(at, X_SPREAD));
  if (columns % 4 == 0) return four;
  return make_float4(four.x, at + 1 < columns ? four.y : 0.0f, at + 2 < columns ? four.z : 0.0f, at + 3 < columns ? four.w : 0.0f);
}

INLINE float4 times(const float4 a, const float4 b) { return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w); }

INLINE float add_squares(const float4 four, const float sum) {
  return mul_add(four.w, four.w, mul_add(four.z, four.z, mul_add(four.y, four.y, mul_add(four.x, four.x, sum))));
}

// The bits of the largest size. A NaN is the largest, so that it reaches the result.
INLINE uint largest_bits(const float4 four, const uint so_far) {
#if CUDA && NVIDIA >= 80
  float top = as_float(so_far);
  const float each[4] = {four.x, four.y, four.z, four.w};
  UNROLLED for (int i = 0; i < 4; i++) asm("max.NaN.f32 %0, %0, %1;" : "+f"(top) : "f"(fabsf(each[i])));
  return as_uint(top);
#endif
  const uint low = MOST(as_uint(four.x) << 1, as_uint(four.y) << 1), high = MOST(as_uint(four.z) << 1, as_uint(four.w) << 1);
  return MOST(so_far, MOST(low, high) >> 1);
}
