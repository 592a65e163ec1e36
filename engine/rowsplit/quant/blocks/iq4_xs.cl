// IQ4_XS: nibbles as in IQ4_NL for each group, an f16, then a 6-bit scale for each group (2 bytes of top
// bit pairs, 4 of nibbles).

INLINE word iq4_xs_codes(const format f, const block b, const int group, const int side, const int quad) {
  return look_up_nibbles(f, word_at(f, b, 16 * group + 4 * quad), side, IQ4_XS_TABLE);
}

INLINE real iq4_xs_scale(const format f, const block b, const int group, const int side) {
  // The even groups' scales are worked out together, a byte each, and so are the odd ones'.
  const word pairs = word_at(f, b, 128) >> (16 + 2 * (group & 1));
  const word tops = ((pairs & 0x0033u) * 0x00110u | (pairs & 0x3300u) * 0x11000u) & EACH_BYTE(48u);
  return half_at(f, b, 128) * (byte_value(byte_fields(word_at(f, b, 132), 4, group & 1) | tops, group >> 1) - 32.0f);
}

INLINE real iq4_xs_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
