// A format is its row of formats.py packed into one number, so that it folds wherever it is a constant.
// Offsets count within one row's block, in the order of `Format.order`; repack.py has the tile layout.

typedef long format;

#define GROUP 32
#define TILE_ROWS 16
#define FIELD(f, n) ((int)((f) >> 8 * (n) & 255))
#define BLOCK_BYTES(f) FIELD(f, 0)
#define BLOCK_GROUPS(f) FIELD(f, 1)
#define CODE_BITS(f) FIELD(f, 2)
#define ZERO(f) FIELD(f, 3)
#define GROUP_SCALES(f) FIELD(f, 4)
#define HAS_MINIMUM(f) FIELD(f, 5)
#define UNIT_BYTES(f) FIELD(f, 6)
#define TILE_BLOCK_BYTES(f) (TILE_ROWS * BLOCK_BYTES(f))

// Q4_K's odd groups are in high nibbles. Shifted up by so many bits again, their codes take one instruction less.
#define RAISED_BITS(f, group) (NVIDIA && CODE_BITS(f) == 4 && BLOCK_GROUPS(f) == 8 ? (group) % 2 * 4 : 0)

// A kernel may ask for some formats' codes in the order of their nibbles, in which the two sides take turns. Quad q of side 0
// then has the first two weights of both sides' quad q, and that of side 1 has the last two.
#ifndef SIDES_ALTERNATE
#define SIDES_ALTERNATE(f) false
#endif

// The size of the interleaved unit that holds a byte.
INLINE int unit_at(const format f, const int offset) {
  if (offset < (BLOCK_BYTES(f) & -UNIT_BYTES(f))) return UNIT_BYTES(f);
  return offset < (BLOCK_BYTES(f) & -4) ? 4 : offset < (BLOCK_BYTES(f) & -2) ? 2 : 1;
}

// Where a byte of a row lies within a tile's block.
INLINE int tiled_offset(const format f, const int offset, const int row) {
  const int unit = unit_at(f, offset);
  return (offset & -unit) * TILE_ROWS + row * unit + (offset & (unit - 1));
}

INLINE int row_blocks(const format f, const int columns) {
  return (columns + GROUP * BLOCK_GROUPS(f) - 1) / (GROUP * BLOCK_GROUPS(f));
}
