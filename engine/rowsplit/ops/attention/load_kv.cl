// Reads neighbouring dimensions of a key or a value from the cache, as pairs of f16, on NVIDIA's GPUs.

#define IN_HEAD(dim) ((dim) < HEAD_DIM)

#if QUANTIZED
// A byte with its sign flipped, under the byte 0x64, is the f16 1152 + its value.
INLINE void widen_codes(uint *to, const uint codes, const uint scales) {
  UNROLLED for (int i = 0; i < 2; i++) {
    uint pair = pick_bytes(codes ^ 0x80808080u, 0x64646464u, i ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480u));
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scales));
    to[i] = pair;
  }
}

INLINE void load_codes(uint *to, __global const signed char *from, const uint scale, const int count) {
  if (count == 8) {
    const uint2 all = *(__global const uint2 *)from;
    widen_codes(to, all.x, scale * 0x10001u), widen_codes(to + 2, all.y, scale * 0x10001u);
  } else {
    widen_codes(to, *(__global const uint *)from, scale * 0x10001u);
  }
}
#define LOAD_PIECE(to, page, WHAT, token, dim, count) load_codes(to, CODES(page) + WHAT##_AT(token, dim), page[WHAT##_SCALE_AT(token, dim)], count)
#else
#define LOAD_PIECE(to, page, WHAT, token, dim, count) load_piece(to, page + WHAT##_AT(token, dim), count)
INLINE void load_piece(uint *to, __global const ushort *from, const int f16_count) {
  if (f16_count == 8) {
    // A warp asks for a key in several loads, and memory gives it sooner in one piece.
    asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "l"(from));
  } else {
    const uint2 all = *(__global const uint2 *)from;
    to[0] = all.x, to[1] = all.y;
  }
}
#endif
