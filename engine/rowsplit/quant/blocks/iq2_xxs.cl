// IQ2_XXS: a byte picks the sizes of eight weights from a grid. A group has a word of four such bytes, and a word
// with 7 signs for each eight and a nibble of scale. Then comes an f16.

#if NVIDIA
GRID(iq2_xxs_grid, IQ2_XXS_IN_ORDER)
#else
GRID(iq2_xxs_grid, IQ2_XXS_TABLE)
#endif

INLINE word iq2_xxs_codes(const format f, const block b, const int group, const int side, const int quad) {
  const int eight = 2 * side + (quad >> 1);
  const word entry = look_up_by_byte(iq2_xxs_grid, word_at(f, b, 8 * group), eight);
  return iq2_codes(f, entry, word_at(f, b, 8 * group + 4) >> 7 * eight, 7, quad);
}

INLINE real iq2_xxs_scale(const format f, const block b, const int group, const int side) {
  return half_at(f, b, 64) * 0.25f * (byte_value(word_at(f, b, 8 * group + 4) >> 28, 0) + 0.5f);
}

INLINE real iq2_xxs_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
