// IQ2_XS: 16 bits for each eight weights, of which 9 pick their sizes from a grid and 7 are signs. Then come a nibble
// of scale for each side, and an f16.

#if NVIDIA
GRID(iq2_xs_grid, IQ2_XS_IN_ORDER)
#else
GRID(iq2_xs_grid, IQ2_XS_TABLE)
#endif

INLINE word iq2_xs_codes(const format f, const block b, const int group, const int side, const int quad) {
  const word bits = word_at(f, b, 8 * group + 4 * side) >> 16 * (quad >> 1);
#if GRID_PLANES
  // The two sides' indices, in turns.
  const word first = word_at(f, b, 8 * group), second = word_at(f, b, 8 * group + 4);
  const word lows = bytes_in_turns(first, second, 0), highs = bytes_in_turns(first, second, 1);
  const word entry = look_up_one_of_four(iq2_xs_grid, lows, highs, 8, 1, side + (quad & 2));
#else
  const word entry = look_up_grid(iq2_xs_grid, bits & 511u);
#endif
  return iq2_codes(f, entry, bits >> 9, 7, quad);
}

INLINE real iq2_xs_scale(const format f, const block b, const int group, const int side) {
  return half_at(f, b, 72) * 0.25f * (byte_value(word_at(f, b, 64 + 4 * (group >> 2)) >> (8 * (group & 3) + 4 * side) & 15u, 0) + 0.5f);
}

INLINE real iq2_xs_minimum(const format f, const block b, const int group, const int side) {
  return (real)0.0f;
}
