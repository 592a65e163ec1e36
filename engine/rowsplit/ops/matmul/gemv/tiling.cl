// How matvec.cl divides a matrix among work-items. A team of 16 x SLOTS work-items serves one tile of 16 rows at a
// time: each has a row and a slot (see spans.cl). In a round, each team of the work-group does one tile.

#define TEAM_SIZE (TILE_ROWS * SLOTS)
#define TEAMS (GROUP_SIZE / TEAM_SIZE)
#define MATRICES (1 + GATED)
#define SPAN_WORDS 56
#define OWN_SLOT (local_id() / TILE_ROWS % SLOTS)

// The grid has room for a whole bucket's items along axis 0. This gives a work-group an `item` among the `live` ones and a
// `number` along axis 1, or ends it. Those with no work come last, where they keep no other from starting.
#define DEAL_GROUPS(item, number, live)                                            \
  const int dealt = group_id(1) * group_count(0) + group_id(0), items = live;      \
  if (dealt >= items * group_count(1)) {                                           \
    if (dealt == 0) await_previous();                                              \
    return;                                                                        \
  }                                                                                \
  const int item = dealt % items, number = dealt / items

// `from` is where the span begins.
INLINE void fetch_span(const format f, uint *words, WEIGHT_SPACE const uchar *from, const int span) {
  const int blocks = row_blocks(f, COLUMNS);
  UNROLLED for (int i = 0; i < SPAN_BLOCKS(f); i++) {
    // Past the row's end the staged activations are zero, so any finite block will do.
    const int at = blocks % SPAN_BLOCKS(f) ? LEAST(i, blocks - 1 - span * SPAN_BLOCKS(f)) : i;
    fetch_words(f, words + i * BLOCK_WORDS(f), 0, from + at * TILE_BLOCK_BYTES(f), local_id() % TILE_ROWS);
  }
}

// dp4a also takes unsigned bytes. Elsewhere codes of eight bits are centred first, and narrower ones are signed as they are.
#define CENTRED_FIRST(f) (!NVIDIA && CODE_BITS(f) == 8)

INLINE int dot_codes(const format f, const uint four, const uint x, int sum) {
#if NVIDIA
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(four), "r"(x));
  return sum;
#else
  return dot4(CENTRED_FIRST(f) ? four ^ EACH_BYTE(128u) : four, x, sum);
#endif
}

INLINE float add_group(const format f, const block b, const int group, __local const uint *staged, float sum) {
  if (!QUANTIZED) {
    UNROLLED for (int quad = 0; quad < 8; quad++) {
      const float4 x = ((__local const float4 *)staged)[quad];
      sum = mul_add(weight(f, b, 0, quad / 4, quad % 4, 0), x.x, sum);
      sum = mul_add(weight(f, b, 0, quad / 4, quad % 4, 1), x.y, sum);
      sum = mul_add(weight(f, b, 0, quad / 4, quad % 4, 2), x.z, sum);
      sum = mul_add(weight(f, b, 0, quad / 4, quad % 4, 3), x.w, sum);
    }
    return sum;
  }
  const float4 scales = ((__local const float4 *)staged)[2];
  int dot = 0;
  UNROLLED for (int side = 0; side < 2; side++) {
    const uint4 x = ((__local const uint4 *)staged)[side];
    const uint each[4] = {x.x, x.y, x.z, x.w};
    UNROLLED for (int quad = 0; quad < 4; quad++) dot = dot_codes(f, codes(f, b, group, side, quad) << RAISED_BITS(f, group), each[quad], dot);
    if (GROUP_SCALES(f) == 1 && side == 0) continue;
    dot >>= RAISED_BITS(f, group);
    const float x_sum = GROUP_SCALES(f) == 1 ? scales.w : side ? scales.z : scales.y;
    const float centred = ZERO(f) && !CENTRED_FIRST(f) ? mul_add((float)-ZERO(f), x_sum, (float)dot) : (float)dot;
    sum = add_scaled_dot(f, scale(f, b, group, side) * centred, minimum(f, b, group, side), x_sum, scales.x, sum);
    dot = 0;
  }
  return sum;
}

INLINE float add_span(const format f, const uint *words, const int span, __local const uint *staged, float sum) {
  UNROLLED for (int group = 0; group < SPAN_GROUPS(f); group++)
    sum = add_group(f, words + group / BLOCK_GROUPS(f) * BLOCK_WORDS(f), group % BLOCK_GROUPS(f),
                    staged + (span * SPAN_GROUPS(f) + group) * INTERLEAVED * STAGED_WORDS, sum);
  return sum;
}

INLINE int tile_of(const part p, const int round, const int team) { return (round * TEAMS + team) * p.groups + p.group; }

// A turn is one matrix (gate or up) of one round. A null pointer may not stand for a turn with no tile: NVRTC 13.0 can
// then test the pointer before its zero has been written.
INLINE int turn_tile(const part p, const int turn) { return tile_of(p, turn / MATRICES, local_id() / TEAM_SIZE); }
INLINE bool has_tile(const part p, const int turn) { return turn_tile(p, turn) * TILE_ROWS < p.rows; }

INLINE __global const uchar *turn_weights(const format f, const part p, const part up, const int turn) {
  const size_t tile_bytes = row_blocks(f, COLUMNS) * TILE_BLOCK_BYTES(f);
  return (turn % MATRICES ? up.weights : p.weights) + turn_tile(p, turn) * tile_bytes;
}
