// expert_tiles.cl with Hopper's bulk copies, of which far more bytes can be on their way. A work-item copies a whole tile.

#define TILE_BYTES (row_blocks(FORMAT_0, COLUMNS) * TILE_BLOCK_BYTES(FORMAT_0))
#define LANDED local_address((const uchar *)&landed)

__shared__ ulong landed;

typedef struct {
  int requested, chosen;
} expert_tiles;

INLINE void copy_tiles(uchar *tiles, const uchar *weights, const int expert, const int expert_bytes) {
  if (local_id() == 0) arrive_expecting(LANDED, USED * TILE_BYTES);
  warp_barrier();
  if (local_id() < USED) copy_bulk(local_address(tiles) + local_id() * TILE_BYTES, weights + (size_t)expert * expert_bytes, TILE_BYTES, LANDED, !SEVERAL);
}

INLINE void request_tiles(expert_tiles *own, uchar *tiles, const uchar *weights, const volatile float *routing, const int expert_bytes) {
  own->requested = EXPERT_AT(LEAST(local_id(), USED - 1));
  init_mbarriers(LANDED, 1, 1, 1);
  if (local_id() < 32) copy_tiles(tiles, weights, own->requested, expert_bytes);
}

INLINE void read_routing_again(expert_tiles *own, const volatile float *routing) { own->chosen = EXPERT_AT(LEAST(local_id(), USED - 1)); }

// A barrier must follow.
INLINE void await_tiles(expert_tiles *own, uchar *tiles, const uchar *weights, const int expert_bytes) {
  if (local_id() >= 32) return;
  await_mbarrier(LANDED, 0);
  if (!__any_sync(~0u, own->chosen != own->requested)) return;
  copy_tiles(tiles, weights, own->chosen, expert_bytes);
  await_mbarrier(LANDED, 1);
}
