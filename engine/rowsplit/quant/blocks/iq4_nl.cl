// IQ4_NL: as Q4_0, but a nibble picks one of 16 unevenly spaced codes.

INLINE word iq4_nl_codes(const format f, const block b, const int group, const int side, const int quad) {
  return look_up_nibbles(f, word_at(f, b, 4 * quad), side, IQ4_NL_TABLE);
}

INLINE real iq4_nl_scale(const format f, const block b, const int group, const int side) {
  return half_at(f, b, 16);
}

INLINE real iq4_nl_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
