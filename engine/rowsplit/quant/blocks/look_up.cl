// For the formats whose fields are indices into a table of codes. formats.py defines the tables, as words.

#if NVIDIA
// Each of the low four nibbles of `choice` picks a byte: 0 to 3 from `a`, 4 to 7 from `b`.
INLINE uint permuted(const uint a, const uint b, const uint choice) {
  uint picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(a), "r"(b), "r"(choice));
  return picked;
}
#endif

// The low (side 0) or high nibble of each byte, through a table of 16 bytes.
INLINE word look_up_nibbles(const word packed, const int side, const uint t0, const uint t1, const uint t2, const uint t3) {
#if NVIDIA
  // All eight nibbles are looked up where they lie, so the two sides share all but the last instruction.
  const uint within = packed & 0x77777777u, which = packed >> 1 & 0x44444444u | 0x32103210u;
  const uint first = permuted(permuted(t0, t1, within), permuted(t2, t3, within), which);
  const uint second = permuted(permuted(t0, t1, within >> 16), permuted(t2, t3, within >> 16), which >> 16);
  return permuted(first, second, side ? 0x7531u : 0x6420u);
#elif defined(LANES) && AVX2
  const uint4 table = (uint4)(t0, t1, t2, t3);
  const x86_bytes nibbles = CAST(byte_fields(packed, 4, side), x86_bytes);
#if AVX512
  return CAST(__builtin_ia32_pshufb512(CAST((word)(table, table, table, table), x86_bytes), nibbles), word);
#else
  return CAST(__builtin_ia32_pshufb256(CAST((word)(table, table), x86_bytes), nibbles), word);
#endif
#else
  word found = (word)0u;
  UNROLLED for (int at = 0; at < 32; at += 8) {
    const word nibble = packed >> (at + 4 * side) & 15u;
    const word four = nibble < 8u ? (nibble < 4u ? (word)t0 : (word)t1) : (nibble < 12u ? (word)t2 : (word)t3);
    found |= (four >> (nibble & 3u) * 8u & 255u) << at;
  }
  return found;
#endif
}

// The same for 4-bit floats, all of whose codes are below 128.
INLINE word look_up_floats(const word packed, const int side, const uint t0, const uint t1, const uint t2, const uint t3) {
#if NVIDIA
  // A choice of 8 or more gives the top bit of a code, which is 0. So each nibble gives its code in only one of two look-ups.
  const uint negated = packed ^ 0x88888888u;
  const uint first = permuted(t0, t1, packed) + permuted(t2, t3, negated);
  const uint second = permuted(t0, t1, packed >> 16) + permuted(t2, t3, negated >> 16);
  return permuted(first, second, side ? 0x7531u : 0x6420u);
#else
  return look_up_nibbles(packed, side, t0, t1, t2, t3);
#endif
}

INLINE word byte_of(const word packed, const int index) {
#if NVIDIA
  return permuted(packed, 0u, 0x4440u + index);
#else
  return packed >> 8 * index & 255u;
#endif
}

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
#define GRID(name, words) __constant uint name[] = {words};
#endif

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

// The entry that byte `which` of `indices` picks.
INLINE word look_up_by_byte(GRID_SPACE uint *grid, const word indices, const int which) {
#if GRID_COPIES
  // One dot product picks the byte, scales it and adds the address.
  const uint first = (uint)__cvta_generic_to_shared(grid + local_id() % GRID_COPIES);
  return *(const uint *)__cvta_shared_to_generic(__dp4a(indices, 4u * GRID_COPIES << 8 * which, first));
#else
  return look_up_grid(grid, byte_of(indices, which));
#endif
}

// Mirrors about the format's zero, a power of two, each code whose bit is set in the low nibble of `signs`.
INLINE word with_signs(const format f, const word positive, const word signs) {
  const word negative = (signs & 15u) * 0x00204081u & EACH_BYTE(1u);
  return (positive ^ negative * (uint)(2 * ZERO(f) - 1)) + negative;
}

// The same for odd codes, whose mirror images differ from them in every bit but the lowest.
INLINE word odd_with_signs(const format f, const word positive, const word signs) {
#if NVIDIA
  // A choice of 8 or more fills a byte with the top bit of the one it picks.
  return positive ^ permuted((signs & 15u) * 0x10204080u, 0u, 0xba98u) & EACH_BYTE(2u * ZERO(f) - 2u);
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
  const word seven = bits & 127u, odd_nibbles = (word)0x6996u;  // bit n says whether n has an odd number of bits set
  return seven | odd_nibbles >> ((seven ^ seven >> 4) & 15u) << 7;
}

// with_signs for one of the two quads that share those seven bits.
INLINE word with_seven_signs(const format f, const word positive, const word bits, const int quad) {
#if NVIDIA
  // Each sign goes to the top of its byte.
  const uint seven = bits & 127u, tops = quad & 1 ? seven * 0x00020408u + (bit_count(seven) << 31) : seven * 0x10204080u;
  return positive - 2u * (positive & permuted(tops, 0u, 0xba98u) & EACH_BYTE(ZERO(f) - 1u));
#else
  return with_signs(f, positive, eight_signs(bits) >> 4 * (quad & 1));
#endif
}

// One of the two quads of an IQ2 grid's entry, whose sizes are 8, 25 and 43. `signs` has 8 of them, or 7 as above.
INLINE word iq2_codes(const format f, const word entry, const word signs, const int count, const int quad) {
  const uint positive = EACH_BYTE(ZERO(f)) + 0x2b1908u, negative = EACH_BYTE(ZERO(f)) - 0x2b1908u;
#if NVIDIA
  // The entry has its nibbles in order, and each sign goes to bit 2 of its own. With 7, that of the last nibble makes the
  // entry's bits even (see formats.py), so counting them all gives the eighth.
  const uint even = (signs & 0x55u) * 0x00104104u, odd = (signs & (count == 8 ? 0xaau : 0x2au)) * 0x00820820u;
  uint nibbles = entry | even & EACH_BYTE(0x04u) | odd & EACH_BYTE(0x40u);
  if (count == 7) asm("lop3.b32 %0, %0, %1, 0x40000000, 0xd8;" : "+r"(nibbles) : "r"(bit_count(nibbles) << 30));
  return permuted(positive, negative, nibbles >> 16 * (quad & 1));
#else
  const word eight = count == 8 ? signs : eight_signs(signs);
#if defined(LANES) && AVX2
  // Each sign goes to bit 2 of its weight's nibble.
  const word low = (eight & 0x0fu) * 0x00810204u & EACH_BYTE(0x04u), high = (eight & 0xf0u) * 0x00810204u & EACH_BYTE(0x40u);
  return look_up_nibbles(entry | low | high, quad & 1, positive, negative, 0u, 0u);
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
