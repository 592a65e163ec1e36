// Ordered loads and stores, and what a spinning wait needs, on NVIDIA's GPUs and on CPUs.
// FAR is 1 where a peer is outside this device, so that ordering must hold across the whole system.

#define SPINS_PER_CHECK 256

#if NVIDIA
#if FAR
#define SCOPE "sys"
#else
#define SCOPE "gpu"
#endif
INLINE void store_release(__global uint *at, uint value) {
  asm volatile("st.release." SCOPE ".global.u32 [%0], %1;" ::"l"(at), "r"(value) : "memory");
}
INLINE uint load_acquire(__global uint *at) {
  uint value;
  asm volatile("ld.acquire." SCOPE ".global.u32 %0, [%1];" : "=r"(value) : "l"(at) : "memory");
  return value;
}
INLINE void store_release_wide(__global ulong *at, ulong value) {
  asm volatile("st.release." SCOPE ".global.u64 [%0], %1;" ::"l"(at), "l"(value) : "memory");
}
INLINE ulong load_acquire_wide(__global ulong *at) {
  ulong value;
  asm volatile("ld.acquire." SCOPE ".global.u64 %0, [%1];" : "=l"(value) : "l"(at) : "memory");
  return value;
}
// Four words that no cache may keep, in no order with other accesses.
INLINE void store_uncached(__global uchar *at, const uint *words) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(at), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}
INLINE void load_uncached(uint *words, __global const uchar *at) {
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(at));
}
INLINE void give_way(void) {}
INLINE void pause_for(const uint nanoseconds) {
#if NVIDIA >= 70
  asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds) : "memory");
#endif
}
INLINE ulong now_ns(void) {
  ulong time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}
INLINE void add_to(__global ulong *at, ulong more) { asm volatile("red.global.add.u64 [%0], %1;" ::"l"(at), "l"(more)); }
#else
INLINE void store_release(__global uint *at, uint value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }
INLINE uint load_acquire(__global uint *at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
INLINE void store_release_wide(__global ulong *at, ulong value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }
INLINE ulong load_acquire_wide(__global ulong *at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
INLINE void store_uncached(__global uchar *at, const uint *words) { *(volatile __global uint4 *)at = make_uint4(words[0], words[1], words[2], words[3]); }
INLINE void load_uncached(uint *words, __global const uchar *at) {
  const uint4 four = *(volatile __global const uint4 *)at;
  words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
}
INLINE void pause_for(const uint nanoseconds) {}
// Without sched_yield, a peer that shares this core would wait out a whole time slice.
INLINE void give_way(void) {
#if X86_LINUX
  long call = 24;
  __asm__ volatile("syscall" : "+a"(call) : : "rcx", "r11", "memory");
#endif
}
INLINE ulong now_ns(void) {
  long time[2] = {0, 0};
#if X86_LINUX
  long call = 228;  // clock_gettime(CLOCK_MONOTONIC)
  __asm__ volatile("syscall" : "+a"(call) : "D"(1L), "S"(time) : "rcx", "r11", "memory");
#endif
  return time[0] * 1000000000 + time[1];
}
INLINE void add_to(__global ulong *at, ulong more) { *at += more; }
#endif
