// Turns a warp's weights, in local memory, into the left operands of tensor-core multiplies.
//
// A warp has a tile of 16 rows. With HALF_TILES it has 8 rows of gate and the same 8 of up instead, and shares
// those two tiles with its neighbour. The four lanes of a row work out the scales of a group each.

// Under OpenCL, Q4_K's shortcuts make the whole kernel slower. They change no bit.
#define IS_Q4_K(f) (CUDA && CODE_BITS(f) == 4 && BLOCK_GROUPS(f) == 8 && HAS_MINIMUM(f))

typedef struct {
  uint own[2], shared[2];
} scales;

// Group `group` of a chunk, for this lane's first or second row.
INLINE block block_of(const format f, __local const uchar *tiles, const int tile_pitch, const int group, const int second) {
  const int warp = local_id() / 32;
  const block b = {tiles + (HALF_TILES ? (warp & -2) + second : warp) * tile_pitch + (BLOCK_GROUPS(f) < 8 ? group / BLOCK_GROUPS(f) * TILE_BLOCK_BYTES(f) : 0),
                   local_id() % 32 / 4 + 8 * (HALF_TILES ? warp % 2 : second)};
  return b;
}

INLINE uint both_lanes(const uint pair, const int high) {
  uint both;
  if (high) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(both) : "r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(both) : "r"(pair));
  return both;
}

// Two f16 values: the scale and the negated minimum, or, in a format with no minimum, the scales of both sides.
INLINE uint packed_scales(const format f, const block b, const int group, const int side) {
  // Q4_K's and Q5_K's are worked out as a pair, with the same bits. The fields go in the mantissas of 1024 and -1024.
  if (CUDA && HAS_MINIMUM(f) && BLOCK_GROUPS(f) == 8 && GROUP_SCALES(f) == 1) {
    uint pair = pick_bytes(six_bit_fields(f, b, group, 0), six_bit_fields(f, b, group, 1), 0xc480u + 0x0101u * (group & 3)) | 0xe4006400u;
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0xe4006400u));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(word_at(f, b, 0)));
    return pair;
  }
#ifdef Q6_K
  // And so are Q6_K's signed bytes, which are raised by 128 first.
  if (f == Q6_K) {
    uint pair = pick_bytes(word_at(f, b, 192 + 4 * (group >> 1)) ^ EACH_BYTE(128u), EACH_BYTE(0x64u), 0x4140u + 0x0202u * (group & 1));
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480u));
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(both_lanes(*(__local const ushort *)byte_at(f, b, 208), 0)));
    return pair;
  }
#endif
  return f16_pair(scale(f, b, group, side), HAS_MINIMUM(f) ? -minimum(f, b, group, side) : scale(f, b, group, GROUP_SCALES(f) - 1));
}

// The even or the `odd` two of four codes as weights. They are set into the mantissas of 1024.0, or of 64.0 if they are raised.
INLINE uint weight_pair(const format f, const uint four, const uint nibbles, const int odd, const int group, const uint packed, const int side) {
  const uint high_byte = RAISED_BITS(f, group) ? 0x54u : 0x64u, raised = four << RAISED_BITS(f, group);
  uint pair = pick_bytes(raised, EACH_BYTE(high_byte), odd ? 0x4341 : 0x4240);
  // Q4_K's codes are bare `nibbles`, a word as it lies in the block, so one instruction both masks and sets them.
  const uint mask = 0x000f000fu << RAISED_BITS(f, group);
  if (IS_Q4_K(f)) asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(nibbles >> 8 * odd), "r"(mask), "r"(0x01000100u * high_byte));
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x10001u * ((high_byte << 8) + ZERO(f))));
  if (HAS_MINIMUM(f)) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(both_lanes(packed, 0)), "r"(both_lanes(packed, 1)));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(both_lanes(packed, side)));
  return pair;
}

// This lane's quad of one row and side, into left[0] and left[2].
INLINE void decode_quad(const format f, uint *left, const block b, const int group, const int side, const uint packed) {
  const int quad = local_id() & 3;
#ifdef F16
  if (f == F16) {
    const uint2 four = *(__local const uint2 *)byte_at(f, b, 32 * side + 8 * quad);
    left[0] = four.x, left[2] = four.y;
    return;
  }
#endif
  if (!QUANTIZED) {
    left[0] = f16_pair(weight(f, b, 0, side, quad, 0), weight(f, b, 0, side, quad, 1));
    left[2] = f16_pair(weight(f, b, 0, side, quad, 2), weight(f, b, 0, side, quad, 3));
    return;
  }
  const uint four = codes(f, b, group, side, quad);
  const uint nibbles = IS_Q4_K(f) ? word_at(f, b, 16 + 32 * (group >> 1) + 16 * side + 4 * quad) : 0;
  left[0] = weight_pair(f, four, nibbles, 0, group, packed, side);
  left[2] = weight_pair(f, four, nibbles, 1, group, packed, side);
}

// The k-th 16 columns of a chunk, which must be decoded in order. `cached` carries two rows' scales along.
INLINE void decode_16(const format f, uint *left, scales *cached, __local const uchar *tiles, const int tile_pitch, const int k) {
  const int group = k / 2, own_group = group + local_id() % 4, words = HAS_MINIMUM(f) ? GROUP_SCALES(f) : 1;
  UNROLLED for (int second = 0; second < 2; second++) {
    UNROLLED for (int i = 0; i < (QUANTIZED ? words : 0); i++) {
      if (k % 8 == 0) cached[second].own[i] = packed_scales(f, block_of(f, tiles, tile_pitch, own_group, second), own_group % BLOCK_GROUPS(f), i);
      if (k % 2 == 0) cached[second].shared[i] = from_lane(cached[second].own[i], group % 4, 4);
    }
    decode_quad(f, left + second, block_of(f, tiles, tile_pitch, group, second), group % BLOCK_GROUPS(f), k % 2,
                QUANTIZED ? cached[second].shared[k % words] : 0);
  }
}
