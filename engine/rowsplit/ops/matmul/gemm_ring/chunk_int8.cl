// A warp multiplies 256 columns of a tile by 8 tokens in bytes, as gemm_int8/pack_int8.cl lays them out BY_CHUNK.
//
// Every dot product needs its row's scale times its token's step. The tensor cores make those factors too, in TF32, so
// each lane works out the scales of only a quarter of the groups. They also multiply the minimums by the tokens' sums.

// Lane 4 g + t gives rows g and g + 8 at position t, and that position of token g.
INLINE void add_tf32(float *sums, const uint *left, const uint right) {
  asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(left[0]), "r"(left[1]), "r"(right));
}

INLINE void add_chunk(const format f, float *sums, const uchar *tile, const uchar *x) {
  const int sides = 2 / GROUP_SCALES(f), own = LANE % 4;
  x += LANE / 4 * TOKEN_CHUNK_BYTES;
  UNROLLED for (int first = 0; first < 8; first += 4) {
    const float2 step_and_sum = ((const float2 *)(x + 256))[first + own];
    uint scales[2][2], minimums[2];
    UNROLLED for (int row = 0; row < 2; row++) {
      const block b = {tile + (first + own) / BLOCK_GROUPS(f) * TILE_BLOCK_BYTES(f), LANE / 4 + 8 * row};
      UNROLLED for (int side = 0; side < GROUP_SCALES(f); side++) scales[side][row] = TF32(scale(f, b, (first + own) % BLOCK_GROUPS(f), side));
      minimums[row] = TF32(minimum(f, b, (first + own) % BLOCK_GROUPS(f), 0));
    }
    if (HAS_MINIMUM(f)) add_tf32(sums, minimums, TF32(-step_and_sum.x * step_and_sum.y));
    UNROLLED for (int group = first; group < first + 4; group++) {
      const uint4 pair = ((const uint4 *)x)[group / 2 * 4 + own];
      const uint right[2] = {group % 2 ? pair.z : pair.x, group % 2 ? pair.w : pair.y};
      decoded w;
      decode_group(f, &w, tile, group);
      UNROLLED for (int side = 0; side < 2; side += sides) {
        float factors[4] = {0.0f, 0.0f, 0.0f, 0.0f};
        int dots[4];
        UNROLLED for (int i = 0; i < 4; i++) dots[i] = (int)as_uint(w.bias);
        add_tf32(factors, scales[side], own == group % 4 ? TF32(step_and_sum.x) : 0);
        add_dots(f, dots, w.codes, right, side, sides);
        UNROLLED for (int i = 0; i < 4; i++) sums[i] = mul_add(as_float((uint)dots[i]) - w.bias, factors[i], sums[i]);
      }
    }
  }
}
