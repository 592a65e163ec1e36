// For the formats whose fields are indices into a table of codes. tables.py defines the tables, as words.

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
