// NVIDIA's half-precision tensor-core multiply, from sm_80. Within a warp, lane 4 g + t holds, of the
// 16 x 16 left operand, rows g and g + 8 at positions 2 t, 2 t + 1, 2 t + 8 and 2 t + 9; of the 16 x 8
// right operand, those positions of column g; and of the sums, rows g and g + 8 of columns 2 t, 2 t + 1.

INLINE uint f16_pair(const float low, const float high) {
  uint pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

INLINE void mma(float *sums, const uint *left, const uint right_low, const uint right_high) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// Four blocks of 8 x 8 f16 values, each of whose rows one lane points to, as right operands of `mma`.
INLINE void load_blocks(uint *to, const uint address, const bool transposed) {
#define LOAD_BLOCKS(how)                                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address))
  if (transposed) LOAD_BLOCKS(".trans");
  else LOAD_BLOCKS("");
}

// Starts a copy of 16 bytes to local memory, or a fill with zeros.
INLINE void copy_16(const uint to, __global const uchar *from, const bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}
INLINE void end_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
