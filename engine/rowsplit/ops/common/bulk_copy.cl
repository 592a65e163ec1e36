// Hopper's asynchronous bulk copies (TMA), from sm_90 under CUDA. A copy into local memory reports to an
// mbarrier there. An mbarrier's phase ends once all of its arrivals and bytes have come, and the next one begins.

#define MBARRIER_BYTES 8

// A wait traps after this many tries, which is far longer than any kernel takes. So before await_previous(),
// which may last much longer, a kernel may wait only for copies of weights.
#define MOST_TRIES (1 << 24)

// Sets up `count` mbarriers, of which the first `lone` await one arrival. A warp does one at a time, so all warps take some.
INLINE void init_mbarriers(const uint first, const int count, const int lone, const int arrivals) {
  const int warps = (GROUP_SIZE + HELPERS) / 32, warp = __shfl_sync(~0u, local_id() / 32, 0);
  UNROLLED for (int done = 0; done < count; done += warps) {
    const int own = LEAST(done + warp, count - 1);
    if (local_id() % 32 == 0 && done + warp < count)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(first + own * MBARRIER_BYTES), "r"(own < lone ? 1 : arrivals) : "memory");
  }
  __syncthreads();
}

INLINE void arrive_if(const bool arrives, const uint mbarrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(mbarrier), "r"((uint)arrives) : "memory");
}

INLINE void arrive_expecting(const uint mbarrier, const int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(mbarrier), "r"(bytes) : "memory");
}

// Whether the phase with this parity has ended.
INLINE bool phase_ended(const uint mbarrier, const int parity) {
  uint open;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(open) : "r"(mbarrier), "r"(parity) : "memory");
  return open;
}

// Waits for the end of the phase with this parity.
INLINE void await_mbarrier(const uint mbarrier, const int parity) {
  asm volatile(
      "{ .reg .pred p; .reg .u32 tries;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni OPEN; mov.u32 tries, 0;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra.uni OPEN;\n"
      "add.u32 tries, tries, 1; setp.lt.u32 p, tries, %2; @p bra.uni AGAIN; trap;\n"
      "OPEN: }" ::"r"(mbarrier), "r"(parity), "n"(MOST_TRIES) : "memory");
}

// Addresses and sizes are multiples of 16. What is read `once` is the first to leave the second-level cache.
INLINE void copy_bulk(const uint to, const uchar *from, const int bytes, const uint mbarrier, const bool once) {
#define COPY_BULK "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
  if (once) {
    asm volatile(COPY_BULK ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to), "l"(from), "r"(bytes), "r"(mbarrier), "l"(evict_first()) : "memory");
  } else {
    asm volatile(COPY_BULK " [%0], [%1], %2, [%3];" ::"r"(to), "l"(from), "r"(bytes), "r"(mbarrier) : "memory");
  }
}

INLINE void prefetch_bulk(const uchar *from, const int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
