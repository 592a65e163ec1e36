// On Hopper, a lone token's runs of 16 keys and values come to mma_decode.cl through local memory. Each warp has room
// there for one run, which a bulk copy fills while the warp works on the run before it, in registers.

#define RUN_BYTES (16 * HEAD_DIM * 2)
#define ROOMS_BYTES (GROUP_SIZE / 32 * 2 * RUN_BYTES)

// A warp's room has the keys and then the values. The warps' mbarriers come after all the rooms.
typedef struct {
  const uchar *room;
  uint mbarrier, copies;
} run_copier;

// Every work-item calls it.
INLINE run_copier open_copier(const uchar *memory) {
  const uint mbarriers = local_address(memory + ROOMS_BYTES), warp = local_id() / 32;
  init_mbarriers(mbarriers, GROUP_SIZE / 32, GROUP_SIZE / 32, 1);
  const run_copier own = {memory + warp * 2 * RUN_BYTES, mbarriers + warp * MBARRIER_BYTES, 0};
  return own;
}

// Before a barrier, this lets the copies that follow it see what this work-item has written to the cache.
INLINE void publish_to_copies(void) { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// The warp has read its room. `keys` is where the run begins in its page. What no other group wants is copied `once`.
INLINE void request_run(const run_copier *own, const ushort *keys, const bool once) {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  warp_barrier();
  if (local_id() % 32) return;
  arrive_expecting(own->mbarrier, 2 * RUN_BYTES);
  copy_bulk(local_address(own->room), (const uchar *)keys, RUN_BYTES, own->mbarrier, once);
  copy_bulk(local_address(own->room) + RUN_BYTES, (const uchar *)(keys + VALUE_AT(0, 0)), RUN_BYTES, own->mbarrier, once);
}

INLINE void await_run(run_copier *own) { await_mbarrier(own->mbarrier, own->copies++ % 2); }

// Eight neighbouring dimensions of a key of the run, or with `slot` from 16 on, of a value.
INLINE void copied_piece(uint *to, const run_copier *own, const int slot, const int dim) {
  const uint4 all = *(const uint4 *)(own->room + 2 * (slot * HEAD_DIM + dim));
  to[0] = all.x, to[1] = all.y, to[2] = all.z, to[3] = all.w;
}
