// Multiplies 64 columns: a warp's 16 rows of weights, in registers, by TOKENS tokens in local memory
// as pack_halves.cl lays them out. With WARPGROUPS (sm_90a) four warps issue it together and it runs
// behind them: it may still be reading its operands until the next call returns, or `settle` does.

#if WARPGROUPS
#define SUMS_8(n) "+f"(s[n]), "+f"(s[n + 1]), "+f"(s[n + 2]), "+f"(s[n + 3]), "+f"(s[n + 4]), "+f"(s[n + 5]), "+f"(s[n + 6]), "+f"(s[n + 7])
#define SUMS_16(n) SUMS_8(n), SUMS_8(n + 8)
#define SUMS_32(n) SUMS_16(n), SUMS_16(n + 16)
#define SUMS_64(n) SUMS_32(n), SUMS_32(n + 32)
#define DECADE(d) ", %" #d "0, %" #d "1, %" #d "2, %" #d "3, %" #d "4, %" #d "5, %" #d "6, %" #d "7, %" #d "8, %" #d "9"
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_30 FIRST_8 ", %8, %9" DECADE(1) DECADE(2)
#define FIRST_60 FIRST_30 DECADE(3) DECADE(4) DECADE(5)
#if TOKENS == 16
#define SHAPE "m64n16k16.f32.f16.f16 {" FIRST_8 "}, {%8, %9, %10, %11}, %12"
#define SUMS SUMS_8(0)
#elif TOKENS == 32
#define SHAPE "m64n32k16.f32.f16.f16 {" FIRST_8 ", %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20"
#define SUMS SUMS_16(0)
#elif TOKENS == 64
#define SHAPE "m64n64k16.f32.f16.f16 {" FIRST_30 ", %30, %31}, {%32, %33, %34, %35}, %36"
#define SUMS SUMS_32(0)
#elif TOKENS == 128
#define SHAPE "m64n128k16.f32.f16.f16 {" FIRST_60 ", %60, %61, %62, %63}, {%64, %65, %66, %67}, %68"
#define SUMS SUMS_64(0)
#else
#define SHAPE                                                                                              \
  "m64n256k16.f32.f16.f16 {" FIRST_60 DECADE(6) DECADE(7) DECADE(8) DECADE(9) DECADE(10) DECADE(11)       \
  ", %120, %121, %122, %123, %124, %125, %126, %127}, {%128, %129, %130, %131}, %132"
#define SUMS SUMS_64(0), SUMS_64(64)
#endif

// Rows of 128 swizzled bytes, with 1024 bytes from one eight of them to the next.
INLINE ulong describe(const uint address) { return 1ull << 62 | 64ull << 32 | 1u << 16 | address >> 4; }

INLINE void multiply_64(float *s, uint *left, const uint right) {
  UNROLLED for (int i = 0; i < 16; i++) asm volatile("" : "+r"(left[i]));
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLLED for (int k = 0; k < 4; k++)
    asm volatile("wgmma.mma_async.sync.aligned." SHAPE ", 1, 1, 1, 0;"
                 : SUMS
                 : "r"(left[4 * k]), "r"(left[4 * k + 1]), "r"(left[4 * k + 2]), "r"(left[4 * k + 3]), "l"(describe(right + 32 * k)));
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

INLINE void settle(float *s) { asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS : : "memory"); }
#else
INLINE void multiply_64(float *sums, uint *left, const uint right) {
  const int lane = local_id() % 32, token = lane % 8 + lane / 16 * 8;
  UNROLLED for (int k = 0; k < 4; k++) {
    const uint address = right + token * 128 + ((2 * k + lane / 8 % 2) ^ lane % 8) * 16;
    UNROLLED for (int pair = 0; pair < TOKENS / 16; pair++) {
      uint a, b, c, d;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address + pair * 2048));
      mma(sums + 8 * pair, left + 4 * k, a, b);
      mma(sums + 8 * pair + 4, left + 4 * k, c, d);
    }
  }
}

INLINE void settle(float *sums) {}
#endif
