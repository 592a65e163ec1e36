// A block as one work-item reads it from a tile in memory. BLOCK_SPACE is the tile's address space.

typedef struct {
  BLOCK_SPACE const uchar *tile;
  int row;
} block;

INLINE word word_at(const format f, const block b, const int offset) {
  return *(BLOCK_SPACE const uint *)(b.tile + tiled_offset(f, offset, b.row));
}

INLINE real half_at(const format f, const block b, const int offset) {
  if (unit_at(f, offset) > 2) return from_half(word_at(f, b, offset & -4) >> 8 * (offset & 2));
  return from_half(*(BLOCK_SPACE const ushort *)(b.tile + tiled_offset(f, offset, b.row)));
}
