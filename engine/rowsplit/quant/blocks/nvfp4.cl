// NVFP4, as nvfp4.py widens it: two groups of 4-bit floats, each laid out as in Q4_0, then an f16 for each side.

INLINE word nvfp4_codes(const format f, const block b, const int group, const int side, const int quad) {
  return look_up_nibbles(f, word_at(f, b, 16 * group + 4 * quad), side, NVFP4_TABLE);
}

INLINE real nvfp4_scale(const format f, const block b, const int group, const int side) {
  return from_half(word_at(f, b, 32 + 4 * group) >> 16 * side);
}

INLINE real nvfp4_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
