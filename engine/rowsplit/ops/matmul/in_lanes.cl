// A block as a CPU reads it: one load fetches the same word of LANES neighbouring rows.

typedef struct {
  __global const uchar *tile;
  int row;
} block;

INLINE word word_at(const format f, const block b, const int offset) { return LOAD_WORDS(b.tile + tiled_offset(f, offset, b.row)); }

INLINE real half_at(const format f, const block b, const int offset) {
  if (unit_at(f, offset) > 2) return from_half(word_at(f, b, offset & -4) >> 8 * (offset & 2));
  return widen(LOAD_HALVES(b.tile + tiled_offset(f, offset, b.row)));
}
