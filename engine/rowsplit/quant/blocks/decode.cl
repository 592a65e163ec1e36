// Reads any of the kernel's formats. With a constant format only that one's decoder is left.

#define QUAD_OF(f, b, group, side, quad) const format f, const block b, const int group, const int side, const int quad

// Every work-item calls it, and passes a barrier before it decodes.
INLINE void load_grids(void) {
#if GRID_COPIES
#define CASE(name) load_grid((uint4 *)name##_grid, name##_grid_source, sizeof name##_grid_source / 4);
  GRID_FORMATS(CASE)
#undef CASE
#endif
}

INLINE word codes(QUAD_OF(f, b, group, side, quad)) {
#define CASE(NAME, name) if (f == NAME) return name##_codes(f, b, group, side, quad);
  QUANTIZED_FORMATS(CASE)
#undef CASE
  return (word)0u;
}

INLINE real scale(const format f, const block b, const int group, const int side) {
#define CASE(NAME, name) if (f == NAME) return name##_scale(f, b, group, side);
  QUANTIZED_FORMATS(CASE)
#undef CASE
  return (real)0.0f;
}

INLINE real minimum(const format f, const block b, const int group, const int side) {
#define CASE(NAME, name) if (f == NAME) return name##_minimum(f, b, group, side);
  QUANTIZED_FORMATS(CASE)
#undef CASE
  return (real)0.0f;
}

// What to take from `scale * code` to get the weight.
INLINE real bias_of(const format f, const block b, const int group, const int side) {
  if (!ZERO(f)) return minimum(f, b, group, side);
  const real centre = (float)ZERO(f) * scale(f, b, group, side);
  return HAS_MINIMUM(f) ? centre + minimum(f, b, group, side) : centre;
}

// Weight `index` of a quad, in any format.
INLINE real weight(QUAD_OF(f, b, group, side, quad), const int index) {
#define CASE(NAME, name) if (f == NAME) return name##_weight(f, b, 4 * side + quad, index);
  FLOAT_FORMATS(CASE)
#undef CASE
  const real code = byte_value(codes(f, b, group, side, quad), index) - (float)ZERO(f);
  return scale(f, b, group, side) * code - minimum(f, b, group, side);
}
