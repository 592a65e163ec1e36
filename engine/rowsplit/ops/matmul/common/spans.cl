// The order in which a GPU sums a row, which the GEMV and the 8-bit GEMMs share so that they give the same bits.
//
// A row is cut into spans of a few blocks. Slot s has every SLOTS-th span from the s-th, and sums their groups
// in order, from zero. Then the slots are summed in order. So a row's bits depend on COLUMNS and SLOTS alone.
//
// For quantized weights, a group (or each side of one, where sides have scales of their own) adds
//     step * (scale * dot - minimum * sum),
// rounded after the product, the difference and the addition. `step` is the activations' scale, `sum` the sum of
// their bytes, and `dot` the product of those bytes with the centred codes. Both are integers, and so exact.

#define SPAN_BLOCKS(f) LEAST(8 / BLOCK_GROUPS(f), BLOCK_BYTES(f) > 68 ? 1 : BLOCK_BYTES(f) > 40 ? 2 : BLOCK_BYTES(f) > 18 ? 4 : 8)
#define SPAN_GROUPS(f) (SPAN_BLOCKS(f) * BLOCK_GROUPS(f))
#define SPANS(f) CEIL_DIV(row_blocks(f, COLUMNS), SPAN_BLOCKS(f))
#define SPAN_BYTES(f) (SPAN_BLOCKS(f) * TILE_BLOCK_BYTES(f))

INLINE float add_scaled_dot(const format f, const float scaled_dot, const float minimum, const float x_sum, const float step, const float sum) {
  return mul_add(step, HAS_MINIMUM(f) ? mul_add(minimum, -x_sum, scaled_dot) : scaled_dot, sum);
}
