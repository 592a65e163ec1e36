// IQ1_S: an 11-bit index picks eight weights of -1, 0 or 1 from a grid, and all are shifted by an eighth. 32 bytes of
// indices; then for each group 16 bits: the top 3 of each index, 3 of scale, and the shift's sign; then an f16.

GRID(iq1_s_grid, IQ1_S_TABLE)

INLINE word iq1_s_codes(const format f, const block b, const int group, const int side, const int quad) {
  const int eight = 2 * side + (quad >> 1);
  const word bits = word_at(f, b, 32 + 4 * (group >> 1)) >> 16 * (group & 1);
  return iq1_codes(look_up_one_of_four(iq1_s_grid, word_at(f, b, 4 * group), bits, 3, 3, eight), bits >> 15, quad);
}

INLINE real iq1_s_scale(const format f, const block b, const int group, const int side) {
  return half_at(f, b, 48) * 0.25f * (byte_value(word_at(f, b, 32 + 4 * (group >> 1)) >> (16 * (group & 1) + 12) & 7u, 0) + 0.5f);
}

INLINE real iq1_s_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
