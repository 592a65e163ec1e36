// The epilogue of a tensor-core matmul, which each warp does alone for its rows and TILE_TOKENS tokens.

#define TILE_TOKENS LEAST(WIDTH, 128)
#define WARP_ROWS (GATED ? 8 : 16)

// Each of the SPLIT_K warps of an output tile (`place`) stores its partial sums. The last to arrive adds them all, in a fixed
// order, into its `sums`. Returns whether this warp was the last. If it `looks` and the others have been, it stores nothing.
INLINE bool reduce_split_k(float *sums, __global float4 *partials, __global uint *counters, const int place, const int own_split, const bool looks) {
  partials += (size_t)place * SPLIT_K * TILE_TOKENS / 8 * 32 + local_id() % 32;
  if (!looks || !warp_finds_last(counters + place, SPLIT_K)) {
    UNROLLED for (int i = 0; i < TILE_TOKENS / 8; i++)
      partials[(own_split * TILE_TOKENS / 8 + i) * 32] = make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
    if (!warp_arrives_last(counters + place, SPLIT_K)) return false;
  }
  UNROLLED for (int i = 0; i < TILE_TOKENS / 8; i++) {
    const float4 own = make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
    UNROLLED for (int split = 0; split < SPLIT_K; split++) {
      __global const float4 *at = partials + (split * TILE_TOKENS / 8 + i) * 32;
      const float4 four = WIDTH < 256 ? read_fresh(at) : read_fresh_if(split != own_split, at, own);
      const float each[4] = {four.x, four.y, four.z, four.w};
      UNROLLED for (int j = 0; j < 4; j++) sums[4 * i + j] = split ? sums[4 * i + j] + each[j] : each[j];
    }
  }
  return true;
}

// Bias, gate, residual and store. Each batch of tokens has all its loads before its stores, which might alias them.
// `factors` are the whole tile's. A lone output's PITCH is a constant, which saves an address for each token.
INLINE void warp_epilogue(float *sums, const part p, const part up, __global const float *residual,
                        __global const float *factors, const int first_row, TILE_PARAMETERS) {
  const int row = first_row + local_id() % 32 / 4, own_place = local_id() % 4 * 2, batch = LEAST(TILE_TOKENS / 2, 32);
  const int live[2] = {row < p.rows ? item_count - own_place : 0, !GATED && row + 8 < p.rows ? item_count - own_place : 0};
  const float biases[2] = {p.bias && live[0] > 0 ? p.bias[p.first + row] : -0.0f,
                           GATED ? (up.bias && live[0] > 0 ? up.bias[p.first + row] : -0.0f) : p.bias && live[1] > 0 ? p.bias[p.first + row + 8] : -0.0f};
#define PLACE(i) ((i) / 4 * 8 + (i) % 2)
#define OWN(from, i) \
  (USED ? (from) + at[(i) & -3] : (from) + OUT_AT(p, first_item + own_place, row) + PLACE(i) * (PITCH ? PITCH : p.pitch))[(i) / 2 % 2 * 8]
  uint at[TILE_TOKENS / 2];
  UNROLLED for (int first = 0; first < TILE_TOKENS / 2; first += batch) {
    if (USED && PLACE(first) >= item_count) break;
    UNROLLED for (int i = first; i < first + batch; i++) {
      if (USED && i / 2 % 2 == 0) at[i] = OUT_AT(p, ITEM(own_place + PLACE(i)), row);
      sums[i] = sums[i] * factors[own_place + PLACE(i)] + biases[i / 2 % 2];
      if (RESIDUAL) sums[i] = (PLACE(i) < live[i / 2 % 2] ? OWN(residual, i) : 0.0f) + sums[i];
    }
    UNROLLED for (int i = first; i < first + batch; i++) {
      const float result = GATED ? gated(sums[i], sums[i | 2]) : sums[i];
      if (!(GATED && i / 2 % 2) && PLACE(i) < live[i / 2 % 2]) OWN(p.out, i) = result;
    }
  }
}
