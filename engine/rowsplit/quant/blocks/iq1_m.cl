// IQ1_M: the weights of IQ1_S. 32 bytes of indices; a nibble for each index, with its top 3 bits and the shift's sign;
// then four times 16 bits, with a 3-bit scale for each side of two groups, and a quarter of an f16.

GRID(iq1_m_grid, IQ1_M_TABLE)

INLINE word iq1_m_codes(const format f, const block b, const int group, const int side, const int quad) {
  const int eight = 2 * side + (quad >> 1);
  const word nibbles = word_at(f, b, 32 + 4 * (group >> 1)) >> 16 * (group & 1);
  const word entry = look_up_one_of_four(iq1_m_grid, word_at(f, b, 4 * group), nibbles, 4, 3, eight);
  return iq1_codes(entry, nibbles >> (4 * eight + 3), quad);
}

INLINE real iq1_m_scale(const format f, const block b, const int group, const int side) {
  const word low = word_at(f, b, 48), high = word_at(f, b, 52);
  const real whole_block = from_half(low >> 12 & 15u | low >> 24 & 0xf0u | high >> 4 & 0xf00u | high >> 16 & 0xf000u);
  const word three = (group < 4 ? low : high) >> (16 * (group >> 1 & 1) + 6 * (group & 1) + 3 * side) & 7u;
  return whole_block * 0.25f * (byte_value(three, 0) + 0.5f);
}

INLINE real iq1_m_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
