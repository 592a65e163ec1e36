// Turns a token's activations into the right operand of a tensor-core matmul, with the norm fused in.
//
// The token is scaled by a power of two into the range of f16, and a factor undoes that and applies the norm. The result
// is [columns / 64][token][64], padded with zeros to 256 columns. A row's 16-byte pieces are swizzled by the token's low
// bits, and within 16 columns the pairs go in the order 0 2 4 6 1 3 5 7, which gives a tensor-core lane four neighbouring
// columns. For QUANTIZED weights, which decode faster so, a pair is the even or the odd two of those.
// A work-group has a token. A warp sums the squares of 256 columns at a time, so no bit depends on GROUP_SIZE.

#define ROW_CHUNKS CEIL_DIV(COLUMNS, 256)
#define ROW_QUADS (2 * CEIL_DIV(32 * ROW_CHUNKS, GROUP_SIZE))
#define ROW_SCRATCH (ROW_CHUNKS + GROUP_SIZE / 32)

// A work-item's part of the activations, or of the norm's weights.
INLINE void load_row(float4 *quads, __global const float *row) {
  UNROLLED for (int i = 0; i < ROW_QUADS; i++) quads[i] = four_columns(row, 8 * (i / 2 * GROUP_SIZE + local_id()) + 4 * (i % 2), COLUMNS);
}

INLINE float warp_sum(float value) {
  UNROLLED for (int mask = 16; mask; mask >>= 1) value += swap(value, mask);
  return value;
}

INLINE uint warp_most(uint value) {
  asm volatile("redux.sync.max.u32 %0, %0, -1;" : "+r"(value));
  return value;
}

// Applies the norm's weights and the scale to `quads`, and returns the factor.
INLINE float scale_row(float4 *quads, const float4 *weights, const float epsilon, __local float *scratch) {
  const int warp = local_id() / 32, lane = local_id() % 32;
  uint top = 0;
  UNROLLED for (int i = 0; i < ROW_QUADS; i += 2) {
    if (NORMED) {
      const int chunk = i / 2 * (GROUP_SIZE / 32) + warp;
      // Float weights are exact enough for it to show, and their input crosses a link whole.
      if (QUANTIZED) quads[i] = coarsened_four(quads[i]), quads[i + 1] = coarsened_four(quads[i + 1]);
      const float squares = warp_sum(add_squares(quads[i + 1], add_squares(quads[i], 0.0f)));
      if (lane == 0 && chunk < ROW_CHUNKS) scratch[chunk] = squares;
      quads[i] = times(quads[i], weights[i]), quads[i + 1] = times(quads[i + 1], weights[i + 1]);
    }
    top = largest_bits(quads[i + 1], largest_bits(quads[i], top));
  }
  top = warp_most(top);
  if (lane == 0) scratch[ROW_CHUNKS + warp] = as_float(top);
  group_barrier();
  const int exponent = rounded_exponent(warp_most(as_uint(scratch[ROW_CHUNKS + LEAST(lane, GROUP_SIZE / 32 - 1)])));
  const float up = into_f16_range(exponent);
  UNROLLED for (int i = 0; i < ROW_QUADS; i++) quads[i] = times(quads[i], make_float4(up, up, up, up));
  if (!NORMED) return out_of_f16_range(exponent);
  float squares = 0.0f;
  UNROLLED for (int first = 0; first < ROW_CHUNKS; first += 32) squares += first + lane < ROW_CHUNKS ? scratch[first + lane] : 0.0f;
  return out_of_f16_range(exponent) / root(warp_sum(squares) / COLUMNS + epsilon);
}

// `packed` has room for `capacity` tokens.
INLINE void store_row(__global uint2 *packed, const int capacity, const int place, const float4 *quads) {
  UNROLLED for (int i = 0; i < ROW_QUADS; i += 2) {
    const int item = i / 2 * GROUP_SIZE + local_id();
    if (item >= 32 * ROW_CHUNKS) break;
    const float4 a = quads[i], b = quads[i + 1];
    uint2 even, odd;
#define PAIR(low, high) f16_pair(without_subnormals(low), without_subnormals(high))
    even.x = PAIR(a.x, QUANTIZED ? a.z : a.y), even.y = PAIR(b.x, QUANTIZED ? b.z : b.y);
    odd.x = PAIR(QUANTIZED ? a.y : a.z, a.w), odd.y = PAIR(QUANTIZED ? b.y : b.z, b.w);
    __global uint2 *row = packed + ((size_t)(item / 8) * capacity + place) * 16 + item % 2;
    row[2 * ((item & 6) ^ (place & 7))] = even;
    row[2 * ((item & 6 | 1) ^ (place & 7))] = odd;
  }
}
