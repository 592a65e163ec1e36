// IQ2_S: a 10-bit index picks the sizes of eight weights from a grid. 32 bytes of indices, 32 of signs, 8 of the
// indices' top bit pairs, a nibble of scale for each side, then an f16.

#if NVIDIA
GRID(iq2_s_grid, IQ2_S_IN_ORDER)
#else
GRID(iq2_s_grid, IQ2_S_TABLE)
#endif

INLINE word iq2_s_codes(const format f, const block b, const int group, const int side, const int quad) {
  const int eight = 2 * side + (quad >> 1);
  const word entry = look_up_by_bytes(iq2_s_grid, word_at(f, b, 4 * group), eight, word_at(f, b, 64 + 4 * (group >> 2)), group & 3, 2, eight);
  return iq2_codes(f, entry, word_at(f, b, 32 + 4 * group) >> 8 * eight, 8, quad);
}

INLINE real iq2_s_scale(const format f, const block b, const int group, const int side) {
  return half_at(f, b, 80) * 0.25f * (byte_value(word_at(f, b, 72 + 4 * (group >> 2)) >> (8 * (group & 3) + 4 * side) & 15u, 0) + 0.5f);
}

INLINE real iq2_s_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
