// IQ3_S: a 9-bit index picks the four sizes of a quad from a grid. 64 bytes of indices, a word of signs for
// each group, 8 bytes of ninth bits, a nibble of scale for each group, then an f16.

GRID(iq3_s_grid, IQ3_S_TABLE)

INLINE word iq3_s_codes(const format f, const block b, const int group, const int side, const int quad) {
  const int number = 4 * side + quad;
  const word lows = word_at(f, b, 8 * group + 4 * side), ninths = word_at(f, b, 96 + 4 * (group >> 2));
  const word sizes = look_up_by_bytes(iq3_s_grid, lows, quad, ninths, group & 3, 1, number);
  return odd_with_signs(f, sizes, word_at(f, b, 64 + 4 * group), number);
}

INLINE real iq3_s_scale(const format f, const block b, const int group, const int side) {
  return half_at(f, b, 108) * byte_value((word_at(f, b, 104) >> 4 * group & 15u) * 2u + 1u, 0);
}

INLINE real iq3_s_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
