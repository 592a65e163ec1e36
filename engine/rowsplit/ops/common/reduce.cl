// Reductions across a work-group, in an order that depends on GROUP_SIZE alone. Every work-item calls
// them, gets the result, and has passed a barrier. `scratch` holds GROUP_SCRATCH floats.

#if NVIDIA
#define GROUP_SCRATCH (GROUP_SIZE / 32)

INLINE uint swap_bits(const uint value, const int lane_mask) {
  uint other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(other) : "r"(value), "r"(lane_mask));
  return other;
}
INLINE float swap(const float value, const int lane_mask) { return as_float(swap_bits(as_uint(value), lane_mask)); }

// The value of lane `which` among each `lanes` neighbours.
INLINE uint from_lane(const uint value, const int which, const int lanes) {
  uint other;
  asm volatile("shfl.sync.idx.b32 %0, %1, %2, %3, -1;" : "=r"(other) : "r"(value), "r"(which), "r"((32 - lanes) << 8 | 31));
  return other;
}

INLINE void warp_barrier(void) { asm volatile("bar.warp.sync -1;" ::: "memory"); }

INLINE uint local_address(__local const uchar *at) {
#if CUDA
  return (uint)__cvta_generic_to_shared(at);
#else
  return (uint)(size_t)at;
#endif
}

#if NVIDIA >= 80
// The cache policy for what is read once a step. It then pushes nothing else out of the second-level cache.
INLINE ulong evict_first(void) {
  ulong policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}
#endif

#define GROUP_REDUCTION(name, how)                                           \
  INLINE float name(float value, __local float *scratch) {                   \
    UNROLLED for (int mask = 16; mask; mask >>= 1) {                         \
      const float other = swap(value, mask);                                 \
      value = how(value, other);                                             \
    }                                                                        \
    group_barrier();                                                         \
    if (local_id() % 32 == 0) scratch[local_id() / 32] = value;              \
    group_barrier();                                                         \
    value = scratch[0];                                                      \
    UNROLLED for (int warp = 1; warp < GROUP_SCRATCH; warp++) value = how(value, scratch[warp]); \
    return value;                                                            \
  }

// Whether the caller is the last of `count` to get here; if so it may read what the others wrote, with
// read_fresh. The counter is left at zero.
INLINE bool counts_last(__global uint *counter, const int count) {
  uint before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
  return before == count - 1;
}
INLINE bool group_arrives_last(__global uint *counter, const int groups, __local float *scratch) {
  group_barrier();
  if (local_id() == 0) scratch[0] = counts_last(counter, groups);
  group_barrier();
  return scratch[0] != 0.0f;
}
INLINE bool warp_arrives_last(__global uint *counter, const int warps) {
  warp_barrier();
  const bool last = from_lane(local_id() % 32 == 0 && counts_last(counter, warps), 0, 32);
  warp_barrier();
  return last;
}
// Whether all the others have arrived. Only then does the warp count as having arrived too.
INLINE bool warp_finds_last(__global uint *counter, const int warps) {
  uint before;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(before) : "l"(counter) : "memory");
  const bool last = from_lane(before == warps - 1, 0, 32);
  warp_barrier();
  if (last && local_id() % 32 == 0) *counter = 0;
  return last;
}
INLINE float4 read_fresh_if(const bool reads, __global const float4 *at, const float4 otherwise) {
  float x = otherwise.x, y = otherwise.y, z = otherwise.z, w = otherwise.w;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4]; }"
               : "+f"(x), "+f"(y), "+f"(z), "+f"(w) : "l"(at), "r"((uint)reads));
  return make_float4(x, y, z, w);
}
INLINE float4 read_fresh(__global const float4 *at) {
  float x, y, z, w;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "l"(at));
  return make_float4(x, y, z, w);
}
#else
#define GROUP_SCRATCH GROUP_SIZE
#define GROUP_REDUCTION(name, how)                                           \
  INLINE float name(const float value, __local float *scratch) {             \
    group_barrier();                                                         \
    scratch[local_id()] = value;                                             \
    group_barrier();                                                         \
    for (int reach = GROUP_SIZE / 2; reach; reach >>= 1) {                   \
      if (local_id() < reach) scratch[local_id()] = how(scratch[local_id()], scratch[local_id() + reach]); \
      group_barrier();                                                       \
    }                                                                        \
    return scratch[0];                                                       \
  }
#endif

#define ADDED(a, b) ((a) + (b))
GROUP_REDUCTION(group_sum, ADDED)
GROUP_REDUCTION(group_most, larger)
