// One token on a GPU, with the norm and the quantizing of its activations fused in front.
//
// A team of 16 x SLOTS work-items serves one tile at a time: each has a row and every SLOTS-th span of
// its columns, and always has its next span on the way from memory. Slots are summed in order, some
// rounds later, so that no barrier stalls the loads. A row's bits depend on COLUMNS and SLOTS alone.
// The norm's factor is applied last, which takes it off the path to the first multiply.
// For experts, axis 1 is the slot.

#define TEAM_SIZE (TILE_ROWS * SLOTS)
#define TEAMS (GROUP_SIZE / TEAM_SIZE)
#define MATRICES (1 + GATED)
#define SPAN_BLOCKS(f) (BLOCK_BYTES(f) > 68 ? 1 : BLOCK_BYTES(f) > 34 ? 2 : BLOCK_BYTES(f) > 18 ? 4 : 8)
#define SPAN_WORDS 56
#define PADDED_COLUMNS (CEIL_DIV(COLUMNS, 256) * 256)

// Work-items that share the quantizing of one group, which takes shuffles.
#define SHARERS (NVIDIA ? 8 : 1)
#define SHARED_QUADS (8 / SHARERS)
#define STAGE_ITEMS (PADDED_COLUMNS / GROUP * SHARERS)

INLINE int dot4(const uint codes, const uint signed_bytes, int sum) {
#if NVIDIA
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(codes), "r"(signed_bytes));
#else
  UNROLLED for (int at = 0; at < 32; at += 8) sum += (int)(codes >> at & 255u) * ((int)(signed_bytes << (24 - at)) >> 24);
#endif
  return sum;
}

INLINE uint rounded_byte(const float value, const float factor) { return as_uint(mul_add(value, factor, ROUNDER)) & 255u; }

INLINE void stage_quads(__local uint *group, const int first_quad, const float4 *quads) {
  if (!QUANTIZED) {
    UNROLLED for (int i = 0; i < SHARED_QUADS; i++) ((__local float4 *)group)[first_quad + i] = quads[i];
    return;
  }
  uint top = 0;
  UNROLLED for (int i = 0; i < SHARED_QUADS; i++) top = largest_bits(quads[i], top);
#if NVIDIA
  UNROLLED for (int mask = 1; mask < 8; mask *= 2) top = max(top, swap_bits(top, mask));
#endif
  const float factor = 127.0f / larger(as_float(top), 1e-30f), step = as_float(top) * (1.0f / 127.0f);
  int sums[2] = {0, 0};
  UNROLLED for (int i = 0; i < SHARED_QUADS; i++) {
    const uint bytes = rounded_byte(quads[i].x, factor) | rounded_byte(quads[i].y, factor) << 8 |
                       rounded_byte(quads[i].z, factor) << 16 | rounded_byte(quads[i].w, factor) << 24;
    group[first_quad + i] = bytes;
    sums[i / 4] = dot4(EACH_BYTE(1u), bytes, sums[i / 4]);
  }
#if NVIDIA
  UNROLLED for (int mask = 1; mask < 4; mask *= 2) sums[0] += (int)swap_bits(sums[0], mask);
  sums[1] = (int)swap_bits(sums[0], 4);
#endif
  if (first_quad == 0)
    ((__local float4 *)group)[2] = make_float4(step, step * sums[0], step * sums[1], step * (sums[0] + sums[1]));
}

// Stages the activations, and returns this work-item's part of their sum of squares.
INLINE float stage(__local uint *staged, __global const float *x, __global const float *norm) {
  float squares = 0.0f;
  UNROLLED for (int first = 0; first < STAGE_ITEMS; first += STAGE_BATCH * GROUP_SIZE) {
    float4 quads[STAGE_BATCH * SHARED_QUADS];
    UNROLLED for (int i = 0; i < STAGE_BATCH * SHARED_QUADS; i++) {
      const int at = 4 * ((first + i / SHARED_QUADS * GROUP_SIZE + local_id()) * SHARED_QUADS + i % SHARED_QUADS);
      quads[i] = four_columns(x, at, COLUMNS);
      if (NORMED) squares = add_squares(quads[i], squares), quads[i] = times(quads[i], four_columns(norm, at, COLUMNS));
    }
    UNROLLED for (int i = 0; i < STAGE_BATCH; i++) {
      const int item = first + i * GROUP_SIZE + local_id();
      if (item < STAGE_ITEMS) stage_quads(staged + item / SHARERS * STAGED_WORDS, item % SHARERS, quads + i * SHARED_QUADS);
    }
  }
  return squares;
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
    dot = dot4(codes(f, b, group, side, 0), x.x, dot4(codes(f, b, group, side, 1), x.y, dot));
    dot = dot4(codes(f, b, group, side, 2), x.z, dot4(codes(f, b, group, side, 3), x.w, dot));
    if (GROUP_SCALES(f) == 1 && side == 0) continue;
    const float x_sum = GROUP_SCALES(f) == 1 ? scales.w : side ? scales.z : scales.y;
    const float centred = ZERO(f) ? mul_add((float)-ZERO(f), x_sum, scales.x * dot) : scales.x * dot;
    sum = mul_add(scale(f, b, group, side), centred, sum);
    if (HAS_MINIMUM(f)) sum = mul_add(minimum(f, b, group, side), -x_sum, sum);
    dot = 0;
  }
  return sum;
}

INLINE void fetch_span(const format f, uint *words, __global const uchar *tile, const int span) {
  const int blocks = row_blocks(f, COLUMNS);
  UNROLLED for (int i = 0; i < SPAN_BLOCKS(f); i++) {
    // Past the row's end the staged activations are zero, so any finite block will do.
    const int at = span * SPAN_BLOCKS(f) + i;
    fetch_block(f, words + i * BLOCK_WORDS(f), tile + (blocks % SPAN_BLOCKS(f) ? LEAST(at, blocks - 1) : at) * TILE_BLOCK_BYTES(f),
                local_id() % TILE_ROWS);
  }
}

INLINE int tile_of(const part p, const int round, const int team) { return (round * TEAMS + team) * p.groups + p.group; }

// A turn is one matrix of one round. A null pointer may not stand for a turn with no tile: NVRTC 13.0 can
// then test the pointer before its zero has been written.
INLINE int turn_tile(const part p, const int turn) { return tile_of(p, turn / MATRICES, local_id() / TEAM_SIZE); }
INLINE bool has_tile(const part p, const int turn) { return turn_tile(p, turn) * TILE_ROWS < p.rows; }

INLINE __global const uchar *turn_weights(const format f, const part p, const part up, const int turn) {
  const size_t tile_bytes = row_blocks(f, COLUMNS) * TILE_BLOCK_BYTES(f);
  return (turn % MATRICES ? up.weights : p.weights) + turn_tile(p, turn) * tile_bytes;
}

INLINE void multiply(const format f, const part p, const part up, __global const float *residual,
                     __global const float *x, __global const float *norm, const float epsilon,
                     __local uint *staged, __local float *partial, __local float *scratch) {
  const int slot = local_id() / TILE_ROWS % SLOTS, spans = CEIL_DIV(row_blocks(f, COLUMNS), SPAN_BLOCKS(f));
  const int rounds = CEIL_DIV(CEIL_DIV(p.rows, TILE_ROWS) - p.group, TEAMS * p.groups);
  uint words[SPAN_WORDS];
  __global const uchar *tile = turn_weights(f, p, up, 0);
  bool busy = slot < spans && has_tile(p, 0);

  if (FETCH_EARLY && busy) fetch_span(f, words, tile, slot);
  await_previous();
  const float squares = stage(staged, x, norm);
  if (!FETCH_EARLY && busy) fetch_span(f, words, tile, slot);
  float factor = 1.0f;
  if (NORMED) factor = 1.0f / root(group_sum(squares, scratch) / COLUMNS + epsilon);
  else group_barrier();

  for (int first = 0; first < rounds; first += ROUNDS) {
    const int count = LEAST(ROUNDS, rounds - first);
    if (first) group_barrier();
    ROLLED for (int turn = first * MATRICES; turn < (first + count) * MATRICES; turn++) {
      float sum = 0.0f;
      if (turn == rounds * MATRICES - 1) launch_next();
      ROLLED for (int span = slot; busy;) {
        UNROLLED for (int group = 0; group < SPAN_BLOCKS(f) * BLOCK_GROUPS(f); group++)
          sum = add_group(f, words + group / BLOCK_GROUPS(f) * BLOCK_WORDS(f), group % BLOCK_GROUPS(f),
                          staged + (span * SPAN_BLOCKS(f) * BLOCK_GROUPS(f) + group) * STAGED_WORDS, sum);
        const bool ends_row = (span += SLOTS) >= spans;
        if (ends_row) tile = turn_weights(f, p, up, turn + 1), busy = has_tile(p, turn + 1), span = slot;
        if (busy) fetch_span(f, words, tile, span);
        if (ends_row) break;
      }
      partial[(turn - first * MATRICES) * GROUP_SIZE + local_id()] = sum;
    }
    group_barrier();
    for (int item = local_id(); item < count * TEAMS * TILE_ROWS; item += GROUP_SIZE) {
      const int row = item % TILE_ROWS, team = item / TILE_ROWS % TEAMS, round = item / (TILE_ROWS * TEAMS);
      __local const float *slots = partial + round * MATRICES * GROUP_SIZE + team * TEAM_SIZE + row;
      float sum = 0.0f, up_sum = 0.0f;
      UNROLLED for (int i = 0; i < SLOTS; i++) sum += slots[i * TILE_ROWS], up_sum += slots[GATED * GROUP_SIZE + i * TILE_ROWS];
      finish(p, up, residual, group_id(1), tile_of(p, first + round, team) * TILE_ROWS + row, sum * factor, up_sum * factor);
    }
  }
}

KERNEL matvec(PARTS_ARGUMENTS, __global const float *x, int x_first, __global const float *norm, float epsilon ONE_TOKEN_EXPERTS) {
  LARGE_LOCAL(memory);
  __local uint *staged = (__local uint *)memory;
  __local float *partial = (__local float *)(staged + PADDED_COLUMNS / GROUP * STAGED_WORDS);
  CHOOSE_PART(group_id(0));
  if (USED) await_previous();
  MOVE_TO_SLOT(group_id(1));
  x += SPREAD_ROW(SOURCE_OF(group_id(1)), 0, X_SPREAD);
#define MULTIPLY(f) multiply(f, p, up, residual, x + x_first, norm, epsilon, staged, partial, partial + ROUNDS * MATRICES * GROUP_SIZE)
  WITH_FORMAT(MULTIPLY);
}
