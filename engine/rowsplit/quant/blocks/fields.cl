// Bit fields that several formats share.
//
// A decoder is written once over `word` and `real`, which hold one row on a GPU and a row per vector
// lane on a CPU. A group's 32 weights are two sides of four quads; `codes` gives one quad, a byte each.

#define EACH_BYTE(byte) (0x01010101u * (byte))

// Field `index` of each byte, for fields of `bits` bits.
INLINE word byte_fields(const word packed, const int bits, const int index) {
  return packed >> bits * index & EACH_BYTE((1u << bits) - 1);
}

// The same, moved up to begin at bit 4.
INLINE word high_fields(const word packed, const int bits, const int index) {
  const int shift = bits * index - 4;
  return (shift < 0 ? packed << -shift : packed >> shift) & EACH_BYTE(((1u << bits) - 1) << 4);
}

// Four neighbouring bits, each moved to bit 4 of a byte of its own.
INLINE word spread_bits(const word packed, const int first) {
  return (packed >> first & 15u) * 0x02040810u & EACH_BYTE(16u);
}

// Q4_K and Q5_K pack eight 6-bit scales (which = 0) and eight minimums (1) into bytes 4 to 15.
// This gives four of them, of which byte `group & 3` is the group's.
INLINE word six_bit_fields(const format f, const block b, const int group, const int which) {
  const word low = word_at(f, b, 4 + 4 * which);
  return group < 4 ? low & EACH_BYTE(63u) : byte_fields(word_at(f, b, 12), 4, which) | high_fields(low, 2, 3);
}

INLINE real six_bit(const format f, const block b, const int group, const int which) {
  return byte_value(six_bit_fields(f, b, group, which), group & 3);
}

// The byte that ends a block of odd size. It is a unit of its own, so no word or half holds it in memory.
INLINE word last_byte(const format f, const block b) {
#if defined(LANES)
  return CONVERT(*(__global const VECTOR(uchar) *)(b.tile + tiled_offset(f, BLOCK_BYTES(f) - 1, b.row)), word, uint);
#elif defined(BLOCK_SPACE)
  return b.tile[tiled_offset(f, BLOCK_BYTES(f) - 1, b.row)];
#else
  return word_at(f, b, BLOCK_BYTES(f) - 1);
#endif
}
