// A block that one work-item has fetched whole, with the widest loads, before it decodes any of it.

typedef const uint *block;

#if LOCAL_WEIGHTS
#define WEIGHT_SPACE __local
#else
#define WEIGHT_SPACE __global
#endif

#define BLOCK_WORDS(f) CEIL_DIV(BLOCK_BYTES(f), 4)

INLINE word word_at(const format f, const block b, const int offset) { return b[offset / 4]; }
INLINE real half_at(const format f, const block b, const int offset) { return from_half(b[offset / 4] >> 8 * (offset & 2)); }

// A weight is read once a step, so it should not push the activations out of the first-level cache.
// With LOCAL_WEIGHTS it comes from local memory.
INLINE uint4 read_once(WEIGHT_SPACE const uchar *at) {
#if NVIDIA >= 70 && !LOCAL_WEIGHTS
  uint x, y, z, w;
  // Not `ld.global.nc`, which the assembler may move behind await_previous().
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(at));
  return make_uint4(x, y, z, w);
#else
  return *(WEIGHT_SPACE const uint4 *)at;
#endif
}

// A row's block, from word `first` on.
INLINE void fetch_words(const format f, uint *words, const int first, WEIGHT_SPACE const uchar *tile, const int row) {
  UNROLLED for (int at = first; at < BLOCK_WORDS(f); at++) {
    WEIGHT_SPACE const uchar *from = tile + tiled_offset(f, 4 * at, row);
    if (unit_at(f, 4 * at) == 16) {
      if (at % 4) continue;
      const uint4 unit = read_once(from);
      words[at] = unit.x, words[at + 1] = unit.y, words[at + 2] = unit.z, words[at + 3] = unit.w;
    } else if (unit_at(f, 4 * at) == 4) {
      words[at] = *(WEIGHT_SPACE const uint *)from;
    } else {
      words[at] = unit_at(f, 4 * at) == 2 ? *(WEIGHT_SPACE const ushort *)from : *from;
    }
  }
}
