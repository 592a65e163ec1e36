// MXFP4: 16 bytes of 4-bit floats, laid out as in Q4_0, then the exponent byte of a float32. The table
// has the values doubled, which makes them whole numbers.

INLINE word mxfp4_codes(const format f, const block b, const int group, const int side, const int quad) {
  return look_up_nibbles(f, word_at(f, b, 4 * quad), side, MXFP4_TABLE);
}

INLINE real mxfp4_scale(const format f, const block b, const int group, const int side) {
  return from_bits(last_byte(f, b) << 23) * 0.5f;
}

INLINE real mxfp4_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
