// A warp multiplies TILES tiles of 16 rows by OCTETS sets of 8 tokens, in the arithmetic of spans.cl. Lane 4 g + t
// has the sums of rows g and g + 8 for tokens 2 t and 2 t + 1, as NVIDIA's tensor cores give them. On other GPUs a
// warp is any 32 work-items, and each makes those same sums with dot4.
//
// With GATED, the tiles alternate between gate and up.

#define TOKENS (8 * OCTETS)
#define SUMS (TILES * OCTETS * 4)
#define WARPS (GROUP_SIZE / 32)
#define LANE (local_id() % 32)
#define WARP (local_id() / 32)
#define WARP_BYTES(f) (TILES * SPAN_BYTES(f))
#define X_BYTES(f) (SPAN_GROUPS(f) / 2 * PAIR_BYTES(TOKENS))

// Unless ORDERED, the bits need not be the GEMV's, and up to a third of the float arithmetic can be saved.
// Joined sides share one removal of the BIAS, which costs an error of about 1 in dot products of thousands.
#define JOINS_SIDES(f) (!ORDERED && TENSOR_CORES && GROUP_SCALES(f) == 2 && !HAS_MINIMUM(f) && CODE_BITS(f) >= 6)
#define FOLDED(f) (!ORDERED && NVIDIA >= 80 && HAS_MINIMUM(f) && GROUP_SCALES(f) == 1 && BLOCK_GROUPS(f) == 8)

// Of each side, a lane reads one quad for tensor cores, and else all four.
#define QUADS (TENSOR_CORES ? 1 : 4)

// An integer that is added to the bits of this float is added to its value too, which saves converting a dot product.
// A scale has few enough bits that its product with it is exact.
#define BIAS 12582912.0f

// Codes are multiplied shifted up by so many bits, which a smaller bias undoes. Those with a zero in the middle of their
// range then become signed by one flipped bit. Tensor cores also take unsigned bytes.
#define FLIPS(f) (2 * ZERO(f) == 1 << CODE_BITS(f))
#define RAISE(f, group) (FLIPS(f) ? 8 - CODE_BITS(f) : TENSOR_CORES ? RAISED_BITS(f, group) : 0)

// Adds the products of `sides` sides from `side` on. `left` is [side][row][quad]. `right` is [token][quad] of what
// layout.cl calls [group][side], and begins at the group.
INLINE void add_dots(const format f, int *dots, const uint *left, const uint *right, const int side, const int sides) {
#if NVIDIA >= 80
#define BOTH_SIDES(type)                                                                                                        \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3])                                                              \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if (sides == 2 && ZERO(f)) BOTH_SIDES("s8");
  else if (sides == 2) BOTH_SIDES("u8");
  else
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(dots[0]), "+r"(dots[1]), "+r"(dots[2]), "+r"(dots[3]) : "r"(left[2 * side]), "r"(left[2 * side + 1]), "r"(right[side]));
#else
  UNROLLED for (int at = 2 * side; at < 2 * (side + sides); at++) {
    int *two = dots + at % 2 * 2;
#if TENSOR_CORES
#define EIGHT_ROWS(type) \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." type ".s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(two[0]), "+r"(two[1]) : "r"(left[at]), "r"(right[at / 2]))
    if (ZERO(f)) EIGHT_ROWS("s8");
    else EIGHT_ROWS("u8");
#else
    UNROLLED for (int i = 0; i < 8; i++) two[i / 4] = dot4(left[4 * at + i % 4], right[4 * i + at / 2], two[i / 4]);
#endif
  }
#endif
}

// A multiply in TF32 drops 13 bits, and this makes up for what that takes on average.
#define TF32(value) as_uint((value) * 1.00035f)

// One group of one tile, as a lane needs it.
typedef struct {
  uint codes[4 * QUADS];
  float scale[2][2], minimum[2][2];  // [side][row]
  float bias;
} decoded;

INLINE void decode_group(const format f, decoded *to, __local const uchar *span, const int group) {
  UNROLLED for (int i = 0; i < 4; i++) {
    const int side = i / 2, within = group % BLOCK_GROUPS(f);
    const block b = {span + group / BLOCK_GROUPS(f) * TILE_BLOCK_BYTES(f), LANE / 4 + i % 2 * 8};
    UNROLLED for (int quad = 0; quad < QUADS; quad++) {
      const uint four = codes(f, b, within, side, TENSOR_CORES ? LANE % 4 : quad) << RAISE(f, within);
      to->codes[i * QUADS + quad] = ZERO(f) ? (four + EACH_BYTE((uint)(128 - (ZERO(f) << RAISE(f, within))))) ^ EACH_BYTE(128u) : four;
    }
    to->scale[side][i % 2] = scale(f, b, within, side), to->minimum[side][i % 2] = minimum(f, b, within, side);
  }
  to->bias = BIAS / (1 << RAISE(f, group % BLOCK_GROUPS(f)));
}

// `steps` are (step, sum) of both of the lane's tokens.
INLINE void add_group(const format f, float *sums, const decoded *w, const uint *right, const float *steps) {
  const int sides = 2 / GROUP_SCALES(f);
  if (JOINS_SIDES(f)) {
    int dots[8];
    UNROLLED for (int i = 0; i < 8; i++) dots[i] = (int)as_uint(w->bias);
    add_dots(f, dots, w->codes, right, 0, 1), add_dots(f, dots + 4, w->codes, right, 1, 1);
    UNROLLED for (int i = 0; i < 4; i++) {
      const float low = w->scale[0][i / 2], high = w->scale[1][i / 2];
      const float both = mul_add(as_float((uint)dots[4 + i]), high, mul_add(as_float((uint)dots[i]), low, -w->bias * (low + high)));
      sums[i] = mul_add(steps[i % 2 * 2], both, sums[i]);
    }
    return;
  }
  UNROLLED for (int side = 0; side < 2; side += sides) {
    int dots[4], x_sums[4];
    UNROLLED for (int i = 0; i < 4; i++) dots[i] = (int)as_uint(w->bias), x_sums[i] = (int)as_uint(BIAS);
    add_dots(f, dots, w->codes, right, side, sides);
    if (sides == 1 && HAS_MINIMUM(f)) {
      uint ones[4 * QUADS];
      UNROLLED for (int i = 0; i < 4 * QUADS; i++) ones[i] = EACH_BYTE(1u);
      add_dots(f, x_sums, ones, right, side, 1);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
      const float by = w->scale[side][i / 2], x_sum = sides == 1 ? as_float((uint)x_sums[i % 2]) - BIAS : steps[i % 2 * 2 + 1];
      const float scaled = mul_add(as_float((uint)dots[i]), by, -w->bias * by), step = steps[i % 2 * 2];
      sums[i] = FOLDED(f) ? mul_add(step, scaled, sums[i]) : add_scaled_dot(f, scaled, w->minimum[side][i / 2], x_sum, step, sums[i]);
    }
  }
}

// With FOLDED, the minimums of a span are multiplied by the activations' sums on the tensor cores, in TF32.
INLINE void subtract_minimums(const format f, float *sums, __local const uchar *tiles, __local const uchar *x) {
#if NVIDIA >= 80
  uint left[TILES][4], right[2];
  UNROLLED for (int i = 0; i < 4 * TILES; i++) {
    const block b = {tiles + i / 4 * SPAN_BYTES(f), LANE / 4 + i % 2 * 8};
    left[i / 4][i % 4] = TF32(minimum(f, b, i / 2 % 2 * 4 + LANE % 4, 0));
  }
  UNROLLED for (int octet = 0; octet < OCTETS; octet++) {
    UNROLLED for (int i = 0; i < 2; i++) {
      __local const float *own = (__local const float *)(x + (2 * i + LANE / 2 % 2) * PAIR_BYTES(TOKENS) + SCALES_AT(8 * octet + LANE / 4, TOKENS));
      right[i] = TF32(-own[LANE % 2] * own[2 + LANE % 2]);
    }
    UNROLLED for (int r = 0; r < TILES; r++) {
      float *own = sums + (r * OCTETS + octet) * 4;
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(own[0]), "+f"(own[1]), "+f"(own[2]), "+f"(own[3])
          : "r"(left[r][0]), "r"(left[r][1]), "r"(left[r][2]), "r"(left[r][3]), "r"(right[0]), "r"(right[1]));
    }
  }
#endif
}

// `sums` is [tile][octet][4]. `x` has the span's activations for TOKENS tokens.
INLINE void add_span(const format f, float *sums, __local const uchar *tiles, __local const uchar *x) {
  if (FOLDED(f)) subtract_minimums(f, sums, tiles, x);
  UNROLLED for (int pair = 0; pair < SPAN_GROUPS(f) / 2; pair++, x += PAIR_BYTES(TOKENS)) {
    decoded w[2 * TILES];
    UNROLLED for (int i = 0; i < 2 * TILES; i++) decode_group(f, w + i, tiles + i % TILES * SPAN_BYTES(f), 2 * pair + i / TILES);
    UNROLLED for (int octet = 0; octet < OCTETS; octet++) {
      const int own = 8 * octet + LANE % 4 * 2;
      uint right[32];
      UNROLLED for (int i = 0; i < (TENSOR_CORES ? 1 : 8); i++) {
        const uint4 four = ((__local const uint4 *)(x + CODES_AT(TENSOR_CORES ? 8 * octet : own + i / 4)))[TENSOR_CORES ? LANE : i % 4];
        right[4 * i] = four.x, right[4 * i + 1] = four.y, right[4 * i + 2] = four.z, right[4 * i + 3] = four.w;
      }
      const float4 a = *(__local const float4 *)(x + SCALES_AT(own, TOKENS)), b = *(__local const float4 *)(x + SCALES_AT(own + 1, TOKENS));
      const float steps[8] = {a.x, a.z, b.x, b.z, a.y, a.w, b.y, b.w};
      UNROLLED for (int i = 0; i < 2 * TILES; i++)
        add_group(f, sums + (i % TILES * OCTETS + octet) * 4, w + i, right + i / TILES * 2, steps + i / TILES * 4);
    }
  }
}
