// Brings mixed_matvec.cl a tile of each of a token's experts. Every work-item copies its part of each.

#define TILE_BYTES (row_blocks(FORMAT_0, COLUMNS) * TILE_BLOCK_BYTES(FORMAT_0))

typedef struct {
  int requested[USED], chosen[USED];
} expert_tiles;

INLINE void copy_tile(__local uchar *tiles, __global const uchar *weights, const int slot, const int expert, const int expert_bytes) {
  for (int at = 16 * local_id(); at < TILE_BYTES; at += 16 * GROUP_SIZE)
    copy_piece(tiles + slot * TILE_BYTES + at, weights + (size_t)expert * expert_bytes + at, true);
}

INLINE void request_tiles(expert_tiles *own, __local uchar *tiles, __global const uchar *weights, __global const volatile float *routing, const int expert_bytes) {
  UNROLLED for (int slot = 0; slot < USED; slot++) own->requested[slot] = EXPERT_AT(slot);
  UNROLLED for (int slot = 0; slot < USED; slot++) copy_tile(tiles, weights, slot, own->requested[slot], expert_bytes);
  end_copies();
}

INLINE void read_routing_again(expert_tiles *own, __global const volatile float *routing) {
  UNROLLED for (int slot = 0; slot < USED; slot++) own->chosen[slot] = CUDA && NVIDIA >= 90 ? EXPERT_AT(slot) : own->requested[slot];
}

// A barrier must follow.
INLINE void await_tiles(expert_tiles *own, __local uchar *tiles, __global const uchar *weights, const int expert_bytes) {
  await_copies(0);
  UNROLLED for (int slot = 0; slot < USED; slot++)
    if (own->chosen[slot] != own->requested[slot]) copy_tile(tiles, weights, slot, own->chosen[slot], expert_bytes);
  end_copies();
  await_copies(0);
}
