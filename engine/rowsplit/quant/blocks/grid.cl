// For the formats whose fields are indices into a grid, each entry of which has the sizes of four or eight weights.

// CUDA's constant memory serves one address at a time, and every work-item wants another. Local memory is best at that,
// above all with a copy of the grid in each of its 32 banks. With GRID_COPIES, 1 or 32, load_grids() makes them.
#if GRID_COPIES
#define GRID_SPACE const
INLINE void load_grid(uint4 *to, const uint *from, const int words) {
  UNROLLED for (int first = 0; first < words * GRID_COPIES / 4; first += GROUP_SIZE) {
    const int at = first + local_id();
    if (at >= words * GRID_COPIES / 4) break;
    to[at] = GRID_COPIES == 1 ? ((const uint4 *)from)[at] : make_uint4(from[at / 8], from[at / 8], from[at / 8], from[at / 8]);
  }
}
#define GRID(name, words)                                               \
  static __device__ const __align__(16) uint name##_source[] = {words}; \
  __shared__ __align__(16) uint name[sizeof name##_source / 4 * GRID_COPIES];
#elif CUDA
#define GRID_SPACE const
#define GRID(name, words) static __device__ const uint name[] = {words};
#else
#define GRID_SPACE __constant
#define GRID(name, words) __constant uint name[] __attribute__((aligned(64))) = {words};
#endif

// With GRID_PLANES, a CPU searches a grid in registers, by AVX-512 VBMI's byte permutations. tables.py describes the planes.
#if GRID_PLANES
// Byte n of each lane is the 8 bits that begin at bit `first + n * step` of it. Bits from outside the lane mean nothing.
INLINE word bit_fields(const word packed, const int first, const int step) {
  const uint firsts = EACH_BYTE(64 + first) + 0x03020100u * step;
  const ulong8 of_two_lanes = (ulong8)(firsts | (ulong)(firsts + EACH_BYTE(32)) << 32);
  return CAST(__builtin_ia32_vpmultishiftqb512(CAST(of_two_lanes, x86_bytes), CAST(packed, x86_bytes)), word);
}

// The even bytes of two words in turns, or the `odd` ones.
INLINE word bytes_in_turns(const word first, const word second, const int odd) {
  return odd ? first >> 8 & 0x00ff00ffu | second & 0xff00ff00u : first & 0x00ff00ffu | second << 8 & 0xff00ff00u;
}

// Each byte from `set` if the top bit of that of `choices` is, and else from `clear`.
INLINE x86_bytes by_top_bits(const word choices, const x86_bytes clear, const x86_bytes set) {
  return __builtin_ia32_selectb_512(__builtin_ia32_cvtb2mask512(CAST(choices, x86_bytes)), set, clear);
}

// All four indices of every lane at once, in a table of bytes. One instruction searches 128 of those.
INLINE word look_up_plane(__constant word *plane, const word lows, const word highs, const int step, const int bits) {
  x86_bytes found[16];
  UNROLLED for (int run = 0; run < 2 << bits; run++)
    found[run] = __builtin_ia32_vpermi2varqi512(CAST(plane[2 * run], x86_bytes), CAST(lows, x86_bytes), CAST(plane[2 * run + 1], x86_bytes));
  UNROLLED for (int bit = 0; bit <= bits; bit++) {
    const word choices = bit ? bit_fields(highs, bit - 8, step) : lows;
    UNROLLED for (int run = 0; run < 1 << bits - bit; run++) found[run] = by_top_bits(choices, found[2 * run], found[2 * run + 1]);
  }
  return CAST(found[0], word);
}
#else
INLINE word look_up_grid(GRID_SPACE uint *grid, const word index) {
#if GRID_COPIES
  return grid[index * GRID_COPIES + local_id() % GRID_COPIES];
#elif !defined(LANES)
  return grid[index];
#elif AVX512
  return CAST(__builtin_ia32_gathersiv16si(CAST((word)0u, x86_ints), (const void *)(size_t)grid, CAST(index, x86_ints), (ushort)-1, 4), word);
#elif AVX2
  return CAST(__builtin_ia32_gatherd_d256(CAST((word)0u, x86_ints), (const int *)(size_t)grid, CAST(index, x86_ints), CAST((word)~0u, x86_ints), 4), word);
#else
  return (word)(grid[index.s0], grid[index.s1], grid[index.s2], grid[index.s3], grid[index.s4], grid[index.s5], grid[index.s6], grid[index.s7]);
#endif
}
#endif

// The entry for one of four indices, whose low bytes are in `lows`. Each has `bits` more in `highs`, `step` apart.
INLINE word look_up_one_of_four(GRID_SPACE uint *grid, const word lows, const word highs, const int step, const int bits, const int which) {
#if GRID_PLANES
  // Both planes are searched for all four indices, and the compiler shares that work among the four calls.
  __constant word *palette = (__constant word *)grid;
  const word first = look_up_plane(palette + 1, lows, highs, step, bits);
  const word second = look_up_plane(palette + 1 + (4 << bits), lows, highs, step, bits);
  const word pairs = bytes_in_turns(first, second, which & 1);
  return CAST(__builtin_ia32_permvarqi512(CAST(*palette, x86_bytes), CAST(bit_fields(pairs, 16 * (which >> 1), 4), x86_bytes)), word);
#else
  return look_up_grid(grid, lows >> 8 * which & 255u | (highs >> step * which & (1u << bits) - 1) << 8);
#endif
}

// The entry whose index has byte `low` of `lows` as its low 8 bits. The other `bits` come from byte `high` of `highs`, which is
// cut into fields of that size. They are in the one numbered `field`, which is at least `low`.
INLINE word look_up_by_bytes(GRID_SPACE uint *grid, const word lows, const int low, const word highs, const int high, const int bits,
                             const int field) {
#if GRID_COPIES
  // A dot product picks a byte, scales it and adds the address.
  uint at = __dp4a(lows, 4u * GRID_COPIES << 8 * low, (uint)__cvta_generic_to_shared(grid + local_id() % GRID_COPIES));
  const uint fields = highs & EACH_BYTE((1u << bits) - 1) << bits * field, factors = 1024u * GRID_COPIES >> bits * field << 16 * (high & 1);
  if (bits) at = high < 2 ? __dp2a_lo(factors, fields, at) : __dp2a_hi(factors, fields, at);
  return *(const uint *)__cvta_shared_to_generic(at);
#elif NVIDIA
  // The upper two bytes are filled with the top bit of a field's, which is 0.
  return look_up_grid(grid, bits ? pick_bytes(lows, byte_fields(highs, bits, field), 0xcc40u + 16 * high + low) : pick_bytes(lows, 0u, 0x4440u + low));
#else
  return look_up_one_of_four(grid, lows, highs >> (8 * high + bits * (field - low)), bits, bits, low);
#endif
}

INLINE word look_up_by_byte(GRID_SPACE uint *grid, const word indices, const int which) {
  return look_up_by_bytes(grid, indices, which, (word)0u, 0, 0, 0);
}

// Mirrors about the format's zero, a power of two, each code whose bit is set in the low nibble of `signs`.
INLINE word with_signs(const format f, const word positive, const word signs) {
#if GRID_PLANES
  const x86_bytes codes = CAST(positive, x86_bytes), mirror = CAST((word)EACH_BYTE(2u * ZERO(f)), x86_bytes);
  return CAST(by_top_bits(bit_fields(signs, -7, 1), codes, mirror - codes), word);
#else
  const word negative = (signs & 15u) * 0x00204081u & EACH_BYTE(1u);
  return (positive ^ negative * (uint)(2 * ZERO(f) - 1)) + negative;
#endif
}

// The same for one `nibble` of the signs, and odd codes, whose mirror images differ from them in every bit but the lowest.
INLINE word odd_with_signs(const format f, const word positive, const word all_signs, const int nibble) {
  const word signs = all_signs >> 4 * nibble;
#if NVIDIA
  // Each sign goes to the top of its byte, and fills it. Two nibbles share one shift.
  const uint tops = (all_signs >> 8 * (nibble >> 1) & 15u << 4 * (nibble & 1)) * (0x10204080u >> 4 * (nibble & 1));
  return positive ^ pick_bytes(tops, 0u, 0xba98u) & EACH_BYTE(2u * ZERO(f) - 2u);
#elif GRID_PLANES
  return with_signs(f, positive, signs);
#else
  return positive ^ ((signs & 15u) * 0x00204081u & EACH_BYTE(1u)) * (uint)(2 * ZERO(f) - 2);
#endif
}

#if NVIDIA
INLINE uint bit_count(const uint bits) {
  uint count;
  asm("popc.b32 %0, %1;" : "=r"(count) : "r"(bits));
  return count;
}
#endif

// The low seven bits, and an eighth sign that makes the number of negative weights even. Higher bits mean nothing.
INLINE word eight_signs(const word bits) {
#if GRID_PLANES
  // The eight signs for each of the 128 values of the seven, which the compiler works out.
  const word low = CAST(LANE_NUMBERS, word) * EACH_BYTE(4u) + 0x03020100u, pairs = low ^ low << 1, fours = pairs ^ pairs << 2;
  const word table = low | (fours ^ fours << 4) & EACH_BYTE(0x80u);
  return CAST(__builtin_ia32_vpermi2varqi512(CAST(table, x86_bytes), CAST(bits, x86_bytes), CAST(table ^ EACH_BYTE(0xc0u), x86_bytes)), word);
#else
  const word seven = bits & 127u, odd_nibbles = (word)0x6996u;  // bit n says whether n has an odd number of bits set
  return seven | odd_nibbles >> ((seven ^ seven >> 4) & 15u) << 7;
#endif
}

// with_signs for one of the two quads that share those seven bits.
INLINE word with_seven_signs(const format f, const word positive, const word bits, const int quad) {
#if NVIDIA
  // Each sign goes to the top of its byte.
  const uint seven = bits & 127u, tops = quad & 1 ? seven * 0x00020408u + (bit_count(seven) << 31) : seven * 0x10204080u;
  return positive - 2u * (positive & pick_bytes(tops, 0u, 0xba98u) & EACH_BYTE(ZERO(f) - 1u));
#else
  return with_signs(f, positive, eight_signs(bits) >> 4 * (quad & 1));
#endif
}

// One of the two quads of an IQ2 grid's entry, whose sizes are 8, 25 and 43. `signs` has 8 of them, or 7 as above.
INLINE word iq2_codes(const format f, const word entry, const word signs, const int count, const int quad) {
  const uint positive = EACH_BYTE(ZERO(f)) + 0x2b1908u, negative = EACH_BYTE(ZERO(f)) - 0x2b1908u;
#if NVIDIA
  // The entry has its nibbles in order, and each sign goes to bit 2 of its own. With 7, that of the last nibble makes the
  // entry's bits even (see tables.py), so counting them all gives the eighth.
  const uint even = (signs & 0x55u) * 0x00104104u, odd = (signs & (count == 8 ? 0xaau : 0x2au)) * 0x00820820u;
  uint nibbles = entry | even & EACH_BYTE(0x04u) | odd & EACH_BYTE(0x40u);
  if (count == 7) asm("lop3.b32 %0, %0, %1, 0x40000000, 0xd8;" : "+r"(nibbles) : "r"(bit_count(nibbles) << 30));
  return from_table(positive, negative, nibbles >> 16 * (quad & 1));
#else
  const word eight = count == 8 ? signs : eight_signs(signs);
#if GRID_PLANES
  // A rank and its sign are the low three bits of a choice, and the table repeats so that the others do not matter.
  const word choices = entry >> 4 * (quad & 1) & EACH_BYTE(3u) | bit_fields(eight, 4 * (quad & 1) - 2, 1) & ~EACH_BYTE(3u);
  return CAST(__builtin_ia32_permvarqi512(CAST((ulong8)(positive | (ulong)negative << 32), x86_bytes), CAST(choices, x86_bytes)), word);
#elif defined(LANES) && AVX2
  // Each sign goes to bit 2 of its weight's nibble.
  const word low = (eight & 0x0fu) * 0x00810204u & EACH_BYTE(0x04u), high = (eight & 0xf0u) * 0x00810204u & EACH_BYTE(0x40u);
  return look_up_nibbles(f, entry | low | high, quad & 1, positive, negative, 0u, 0u);
#else
  const word ranks = byte_fields(entry, 4, quad & 1);
  return with_signs(f, ranks * 17u + (ranks >> 1 & EACH_BYTE(1u)) + EACH_BYTE(8u + ZERO(f)), eight >> 4 * (quad & 1));
#endif
#endif
}

// One of the two quads of an IQ1 grid's entry, in eighths: -8, 0 or 8, plus 1, or minus 1 if bit 0 of `lower` is set.
INLINE word iq1_codes(const word entry, const word lower, const int quad) {
  return byte_fields(entry, 4, quad & 1) * 8u + (EACH_BYTE(9u) - (lower & 1u) * EACH_BYTE(2u));
}
