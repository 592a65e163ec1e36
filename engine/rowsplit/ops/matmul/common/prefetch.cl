// A kernel that has filled its ring of weights goes on to bring some of the next matmul's into the L2 cache, so that memory
// stays busy between kernels. prefetch.py chooses the pieces. Axis 1 of the grid numbers the work-groups that share them.

#define NEXT_ARGUMENTS , const uchar *next, int next_pieces, int next_stride
#define NEXT , next, next_pieces, next_stride
#define PIECE_CYCLES 400
#define LAST_PIECES 16

// For the work-item that has requested so many `copies`. It requests pieces at memory's pace while the kernel lasts,
// and then a few for the gap after it. The ring has `mbarriers` for full stages, and then as many for free ones.
INLINE void prefetch_pieces(const uint first_mbarrier, const int mbarriers, const int copies, const int in_flight, const int copy_bytes NEXT_ARGUMENTS) {
  int sent = 0;
#define SEND() prefetch_bulk(next + (size_t)(sent++ * group_count(1) + group_id(1)) * next_stride, PIECE_BYTES)
  ROLLED for (uint copy = copies - LEAST(copies, in_flight); copy < copies && sent < next_pieces; copy++) {
    await_mbarrier(first_mbarrier + copy % mbarriers * MBARRIER_BYTES, copy / mbarriers % 2);
    ROLLED for (int i = 0; i < copy_bytes / PIECE_BYTES && sent < next_pieces; i++) SEND();
  }
  const uint last = copies - 1, last_free = first_mbarrier + (mbarriers + last % mbarriers) * MBARRIER_BYTES;
  ROLLED for (uint since = clock(); sent < next_pieces && !phase_ended(last_free, last / mbarriers % 2);)
    if ((uint)clock() - since >= PIECE_CYCLES) since += PIECE_CYCLES, SEND();
  ROLLED for (const int end = LEAST(next_pieces, sent + LAST_PIECES); sent < end;) SEND();
}
