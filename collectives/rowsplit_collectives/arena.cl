// The arena transport: kernels copy their pieces and pass their fences in memory that all ranks map.
// INBOXES is 1 where each rank has a fence table and slots of its own, in its device's memory. Peers write their
// pieces and fences there, at the addresses in `inboxes`, so that nobody reads or spins across a link.

// Work-item i waits for rank i, if its bit is set. `fences` is `fence_table`, or a copy nearer to the device.
KERNEL fence(__global uint *fences, __global uint *fence_table, __global const uint *base, int base_at, int index,
             int rank, int peers_low, int peers_high
#if INBOXES
             , __global const ulong *inboxes
#endif
) {
  const uint sequence = base[base_at] + index;
  const ulong peers = (ulong)(uint)peers_high << 32 | (uint)peers_low;
#if INBOXES
  const detour around = detour_of(inboxes);
#endif
  launch_next();
  await_previous();
#if INBOXES
  for (int peer = local_id(); peer < 63 && peers >> peer != 0; peer += GROUP_SIZE)
    if (peers >> peer & 1) store_release((__global uint *)inboxes[peer] + (1 + rank) * LINE_WORDS + SEQUENCE, sequence);
  // No work-item may spin while another of its warp has yet to publish.
  group_barrier();
#else
  if (local_id() == 0) store_release(fences + (1 + rank) * LINE_WORDS + SEQUENCE, sequence);
#endif
  const ulong began = now_ns();
  for (int peer = local_id(); peer < 63 && peers >> peer != 0; peer += GROUP_SIZE) {
    if (!(peers >> peer & 1)) continue;
    __global uint *theirs = fences + (1 + peer) * LINE_WORDS + SEQUENCE;
#if INBOXES
    theirs += distance_from(around, peer) / 4;
#endif
    for (uint spins = 1; (int)(load_acquire(theirs) - sequence) < 0 && keeps_waiting(spins, fence_table, rank, peer); spins++) {}
  }
  group_barrier();
  if (local_id() == 0) add_to((__global ulong *)(fences + (1 + rank) * LINE_WORDS + WAITED_NS), now_ns() - began);
}

// Copies 16-byte units start..stop of each row. Group (i, row) takes every group_count(0)-th run of them.
KERNEL copy_rows(__global uint4 *to, __global const uint4 *from, __global const int *counts, int count_at,
                 int start, int stop, int pitch) {
  launch_next();
  await_previous();
  if (group_id(1) >= counts[count_at]) return;
  const size_t row = (size_t)group_id(1) * pitch;
  for (int at = start + group_id(0) * GROUP_SIZE + local_id(); at < stop; at += group_count(0) * GROUP_SIZE)
    to[row + at] = from[row + at];
}

#if INBOXES
// As copy_rows, to the slot that begins `slot` units into the inbox of each rank whose bit is set.
KERNEL push_rows(__global const ulong *inboxes, __global const uint4 *from, __global const int *counts, int count_at,
                 int start, int stop, int pitch, int slot, int peers_low, int peers_high) {
  const ulong peers = (ulong)(uint)peers_high << 32 | (uint)peers_low;
  launch_next();
  await_previous();
  if (group_id(1) >= counts[count_at]) return;
  const size_t row = (size_t)group_id(1) * pitch;
  for (int peer = 0; peers >> peer != 0; peer++) {
    if (!(peers >> peer & 1)) continue;
    __global uint4 *to = (__global uint4 *)inboxes[peer] + slot;
    for (int at = start + group_id(0) * GROUP_SIZE + local_id(); at < stop; at += group_count(0) * GROUP_SIZE)
      to[row + at] = from[row + at];
  }
}

// As copy_rows, from what `sender` has pushed to a slot.
KERNEL pull_rows(__global uint4 *to, __global const uint4 *slot, __global const int *counts, int count_at,
                 int start, int stop, int pitch, __global const ulong *inboxes, int sender) {
  slot += distance_from(detour_of(inboxes), sender) / 16;
  launch_next();
  await_previous();
  if (group_id(1) >= counts[count_at]) return;
  const size_t row = (size_t)group_id(1) * pitch;
  for (int at = start + group_id(0) * GROUP_SIZE + local_id(); at < stop; at += group_count(0) * GROUP_SIZE)
    to[row + at] = slot[row + at];
}
#endif
