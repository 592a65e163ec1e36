// Brings 16 bytes to local memory: in the background from sm_80, and else at once.

#if NVIDIA >= 80
#define await_copies(pending) asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory")
#define copy_piece(to, from, present) copy_16(local_address(to), from, present)
#else
#define await_copies(pending)
#define end_copies()
INLINE void copy_piece(__local uchar *to, __global const uchar *from, const bool present) {
  *(__local uint4 *)to = present ? *(__global const uint4 *)from : make_uint4(0, 0, 0, 0);
}
#endif
