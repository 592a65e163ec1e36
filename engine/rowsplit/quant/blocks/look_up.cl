// For the formats whose fields are indices into a table of codes. tables.py defines the tables, as words.

#if NVIDIA
// pick_bytes() for a table of constants. The assembler would copy `first` to a register again for every look-up, so it is
// disguised as the work-item's own: work-groups have one dimension, and the second coordinate is 0.
INLINE uint from_table(const uint first, const uint second, const uint choice) {
  uint zero;
  asm("mov.u32 %0, %%tid.y;" : "=r"(zero));
  return pick_bytes(first + zero, second, choice);
}

// The low four nibbles, through a table of 16 codes. Those are all below 128, or else the last eight are all above it.
// A choice of 8 or more fills a byte with the top bit of the one it picks, which here is 0. So a nibble counts in one half only.
INLINE uint look_up_four(const uint nibbles, const uint t0, const uint t1, const uint t2, const uint t3) {
  const uint middle = EACH_BYTE(128u), others = nibbles ^ 0x8888u;
  if (t2 & middle) return middle - from_table(middle - t0, middle - t1, nibbles) + from_table(t2 - middle, t3 - middle, others);
  return from_table(t0, t1, nibbles) + from_table(t2, t3, others);
}
#endif

// The low (side 0) or high nibble of each byte, through a table of 16 bytes.
INLINE word look_up_nibbles(const format f, const word packed, const int side, const uint t0, const uint t1, const uint t2, const uint t3) {
#if NVIDIA
  // All eight nibbles are looked up where they lie, so the two sides share all but the last instruction.
  const uint first = look_up_four(packed, t0, t1, t2, t3), second = look_up_four(packed >> 16, t0, t1, t2, t3);
  return SIDES_ALTERNATE(f) ? side ? second : first : pick_bytes(first, second, side ? 0x7531u : 0x6420u);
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
