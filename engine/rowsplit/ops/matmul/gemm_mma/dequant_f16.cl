// Turns a warp's weights, in local memory, into the left operands of tensor-core multiplies.
//
// A warp has a tile of 16 rows. With HALF_TILES it has 8 rows of gate and the same 8 of up instead, and shares
// those two tiles with its neighbour. The four lanes of a row work out the scales of a group each.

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

// Two f16 values: the scale and the negated minimum, or, in a format with no minimum, the scales of both sides.
INLINE uint packed_scales(const format f, const block b, const int group, const int side) {
  return f16_pair(scale(f, b, group, side), HAS_MINIMUM(f) ? -minimum(f, b, group, side) : scale(f, b, group, GROUP_SCALES(f) - 1));
}

INLINE uint both_lanes(const uint pair, const int high) {
  uint both;
  if (high) asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }" : "=r"(both) : "r"(pair));
  else asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }" : "=r"(both) : "r"(pair));
  return both;
}

// Two of four codes as weights. They are set into the mantissas of 1024.0, or of 64.0 if they are raised.
INLINE uint weight_pair(const format f, const uint four, const uint choice, const int group, const uint packed, const int side) {
  const uint high_byte = RAISED_BITS(f, group) ? 0x54u : 0x64u;
  uint pair = pick_bytes(four << RAISED_BITS(f, group), EACH_BYTE(high_byte), choice);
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
  left[0] = weight_pair(f, four, 0x4140, group, packed, side);
  left[2] = weight_pair(f, four, 0x4342, group, packed, side);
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
