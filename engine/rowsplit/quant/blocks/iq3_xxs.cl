// IQ3_XXS: a byte picks the four sizes of a quad from a grid. 64 bytes of indices, a word for each group,
// then an f16. The word has 7 signs for each two quads, and a nibble of scale; the eighth sign makes the
// number of negative weights even.

GRID(iq3_xxs_grid, IQ3_XXS_TABLE)

INLINE word iq3_xxs_codes(const format f, const block b, const int group, const int side, const int quad) {
  const word sizes = look_up_by_byte(iq3_xxs_grid, word_at(f, b, 8 * group + 4 * side), quad);
  return with_seven_signs(f, sizes, word_at(f, b, 64 + 4 * group) >> 7 * (2 * side + (quad >> 1)), quad);
}

INLINE real iq3_xxs_scale(const format f, const block b, const int group, const int side) {
  return half_at(f, b, 96) * (byte_value(word_at(f, b, 64 + 4 * group) >> 28, 0) + 0.5f);
}

INLINE real iq3_xxs_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
