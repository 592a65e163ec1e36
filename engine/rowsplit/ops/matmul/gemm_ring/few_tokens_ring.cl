// Up to 8 tokens on Hopper's tensor cores, for whole chunks of 256 columns.
//
// In a round, each team of warps does one tile of rows. A warp has one matrix (gate or up) and one split-K part of the
// columns, of which it multiplies a chunk in each step; then the parts are added in order. One extra warp keeps a ring
// of weights filled, from before the activations are ready, and another a ring of packed activations. Only IN_FLIGHT_BYTES of
// weights are requested at once, or the activations would queue behind them.

#define WARPS (GROUP_SIZE / 32)
#define TEAM_WARPS ((1 + GATED) * SPLIT_K)
#define TEAMS (WARPS / TEAM_WARPS)
#define CHUNKS (COLUMNS / 256)
#define STEPS CEIL_DIV(CHUNKS, SPLIT_K)
#define CHUNK_BYTES(f) (8 / BLOCK_GROUPS(f) * TILE_BLOCK_BYTES(f))
#define STAGE_BYTES(f) (WARPS * CHUNK_BYTES(f))
#define STAGES(f) LEAST(16, RING_BYTES / STAGE_BYTES(f))
#define IN_FLIGHT(f) LEAST(STAGES(f), CEIL_DIV(IN_FLIGHT_BYTES, STAGE_BYTES(f)))
#define LATER_IN_FLIGHT(f) LEAST(STAGES(f), MOST(2, IN_FLIGHT(f)))  // With one, memory would rest between copies.
#define X_STAGE_BYTES (SPLIT_K * X_CHUNK_BYTES)
#define X_STAYS (X_STAGES == STEPS)  // The activations are then copied once, for all rounds.
#define X_AT(copy, split, step) (((split) * X_STAGES + (X_STAYS ? (step) : (copy) % X_STAGES)) * X_CHUNK_BYTES)
#define TOKEN_PITCH 20               // Of a warp's sums, which keeps its lanes in different banks.

// Local memory has the two rings, the warps' sums, and the mbarriers. A ring's copies count steps over all rounds.
#define RING (memory + X_STAGES * X_STAGE_BYTES)
#define PARTIAL ((float *)(RING + RING_BYTES))
#define MBARRIER(number) (local_address((const uchar *)(PARTIAL + WARPS * 8 * TOKEN_PITCH)) + (number) * MBARRIER_BYTES)
#define X_MBARRIERS (ROWS > 1 ? X_STAGES : 0)
#define X_FULL(copy) MBARRIER((copy) % X_STAGES)
#define FULL(copy) MBARRIER(X_MBARRIERS + (copy) % STAGES(f))
#define FREE(copy) MBARRIER(X_MBARRIERS + STAGES(f) + (copy) % STAGES(f))
#define X_FREE(copy) MBARRIER(X_STAGES + 2 * STAGES(f) + (copy) % X_STAGES)
#define LAP(copy) ((copy) / STAGES(f) % 2)
#define X_LAP(copy) ((copy) / X_STAGES % 2)

INLINE int tile_of(const part p, const int round, const int team) { return (round * TEAMS + team) * p.groups + p.group; }
INLINE bool has_round(const part p, const int round) { return tile_of(p, round, 0) * TILE_ROWS < p.rows; }
INLINE int chunk_of(const uint warp, const int step) { return warp % SPLIT_K * STEPS + step; }
INLINE bool has_chunk(const part p, const uint warp, const int round, const int step) {
  return tile_of(p, round, warp / TEAM_WARPS) * TILE_ROWS < p.rows && (CHUNKS % SPLIT_K == 0 || chunk_of(warp, step) < CHUNKS);
}

// A lane copies for the warp of its number.
INLINE void copy_weights(const format f, const part p, const part up, const uchar *memory NEXT_ARGUMENTS) {
  const uint lane = local_id() % 32;
  uint copy = 0;
  ROLLED for (int round = 0; has_round(p, round); round++) {
    const uchar *tile = (GATED && lane / SPLIT_K % 2 ? up.weights : p.weights) + (size_t)tile_of(p, round, lane / TEAM_WARPS) * CHUNKS * CHUNK_BYTES(f);
    ROLLED for (int step = 0; step < STEPS; step++, copy++) {
      const bool copies = lane < WARPS && has_chunk(p, lane, round, step);
      const int bytes = __popc(__ballot_sync(~0u, copies)) * CHUNK_BYTES(f);
      if (copy == STAGES(f)) await_previous();
      if (copy >= STAGES(f)) await_mbarrier(FREE(copy), LAP(copy) ^ 1);
      const uint in_flight = copy < STAGES(f) ? IN_FLIGHT(f) : LATER_IN_FLIGHT(f);
      if (copy >= in_flight) await_mbarrier(FULL(copy - in_flight), LAP(copy - in_flight));
      warp_barrier();
      if (lane == 0) arrive_expecting(FULL(copy), bytes);
      warp_barrier();
      const uint to = local_address(RING) + copy % STAGES(f) * STAGE_BYTES(f) + lane * CHUNK_BYTES(f);
      if (copies) copy_bulk(to, tile + chunk_of(lane, step) * CHUNK_BYTES(f), CHUNK_BYTES(f), FULL(copy), true);
    }
  }
  if (lane == 0) prefetch_pieces(FULL(0), STAGES(f), copy, IN_FLIGHT(f), STAGE_BYTES(f) NEXT);
}

INLINE void copy_activations(const format f, const part p, const uchar *packed, const int tokens, const uchar *memory) {
  const int bytes = BY_CHUNK ? X_CHUNK_BYTES / ROWS * MOST(tokens, 1) : X_CHUNK_BYTES;
  await_previous();
  uint copy = 0;
  ROLLED for (int round = 0; has_round(p, round) && !(X_STAYS && round); round++) {
    ROLLED for (int step = 0; step < STEPS; step++, copy++) {
      const int splits = CEIL_DIV(CHUNKS - step, STEPS);
      if (copy >= X_STAGES) await_mbarrier(X_FREE(copy), X_LAP(copy) ^ 1);
      arrive_expecting(X_FULL(copy), splits * bytes);
      UNROLLED for (int split = 0; split < SPLIT_K; split++) {
        const uint to = local_address(memory) + X_AT(copy, split, step);
        if (split < splits) copy_bulk(to, packed + chunk_of(split, step) * X_CHUNK_BYTES, bytes, X_FULL(copy), false);
      }
    }
  }
}

// A lone token is packed by each work-group for itself, which is sooner than a kernel could do it.
#if ROWS == 1
#define X_ARGUMENTS const float *x, int x_first, const float *norm, float epsilon
#define X_VALUES x, x_first, norm, epsilon
#else
#define X_ARGUMENTS const uchar *packed, const float *factors
#define X_VALUES packed, factors
#endif

// A round's outputs go by team, token and row.
#define OUTPUTS (TEAMS * ROWS * TILE_ROWS)
#define OWN_OUTPUTS CEIL_DIV(OUTPUTS, GROUP_SIZE)
#define OUTPUT(i) ((uint)((i) * GROUP_SIZE + local_id()))
#define TEAM_OF(i) (OUTPUT(i) / (ROWS * TILE_ROWS))
#define TOKEN_OF(i) (OUTPUT(i) / TILE_ROWS % ROWS)
#define ROW_OF(i) (tile_of(p, round, TEAM_OF(i)) * TILE_ROWS + (int)(OUTPUT(i) % TILE_ROWS))
#define IS_LIVE(i) (OUTPUT(i) < OUTPUTS && TOKEN_OF(i) < tokens)

INLINE void multiply(const format f, const part p, const part up, const float *residual, X_ARGUMENTS, const int tokens, uchar *memory NEXT_ARGUMENTS) {
  const uint warp = __shfl_sync(~0u, local_id() / 32, 0), lane = local_id() % 32;
  init_mbarriers(MBARRIER(0), 2 * STAGES(f) + (X_STAYS ? 1 : 2) * X_MBARRIERS, X_MBARRIERS + STAGES(f), WARPS);
  if (warp == WARPS) copy_weights(f, p, up, memory NEXT);
#if ROWS == 1
  if (warp >= WARPS) return;
  float4 quads[ROW_QUADS], weights[ROW_QUADS];
  if (NORMED) load_row(weights, norm);
  await_previous();
  launch_next();
  load_row(quads, x + x_first);
  const float factors[1] = {scale_row(quads, weights, epsilon, PARTIAL)};
  store_row((uint2 *)memory, 1, 0, quads);
  group_barrier();
#else
  if (warp == WARPS + 1 && lane == 0) copy_activations(f, p, packed, tokens, memory);
  if (warp >= WARPS) return;
  await_previous();
  launch_next();
#endif

  uint copy = 0;
  ROLLED for (int round = 0; has_round(p, round); round++) {
    // Read now, so that the end of the round waits for no memory.
    float added[OWN_OUTPUTS], factor[OWN_OUTPUTS], sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    UNROLLED for (int i = 0; i < OWN_OUTPUTS; i++)
      if (IS_LIVE(i)) added[i] = residual_of(p, residual, TOKEN_OF(i), ROW_OF(i)), factor[i] = factors[TOKEN_OF(i)];
    ROLLED for (int step = 0; step < STEPS; step++, copy++) {
      await_mbarrier(FULL(copy), LAP(copy));
      if (ROWS > 1) await_mbarrier(X_FULL(copy), X_STAYS ? 0 : X_LAP(copy));
      const uchar *tile = RING + copy % STAGES(f) * STAGE_BYTES(f) + warp * CHUNK_BYTES(f), *own_x = memory + X_AT(copy, warp % SPLIT_K, step);
      if (has_chunk(p, warp, round, step)) add_chunk(f, sums, tile, own_x);
      warp_barrier();
      arrive_if(lane == 0, FREE(copy));
      if (!X_STAYS) arrive_if(lane == 0, X_FREE(copy));
    }
    if (round) group_barrier();
    UNROLLED for (int i = 0; i < 4; i++) PARTIAL[(warp * 8 + lane % 4 * 2 + i % 2) * TOKEN_PITCH + lane / 4 + i / 2 * 8] = sums[i];
    group_barrier();
    UNROLLED for (int i = 0; i < OWN_OUTPUTS; i++) {
      if (!IS_LIVE(i)) continue;
      const float *parts = PARTIAL + (TEAM_OF(i) * TEAM_WARPS * 8 + TOKEN_OF(i)) * TOKEN_PITCH + OUTPUT(i) % TILE_ROWS;
      float totals[2] = {0.0f, 0.0f};
      UNROLLED for (int n = 0; n < TEAM_WARPS; n++) totals[n / SPLIT_K] = n % SPLIT_K ? totals[n / SPLIT_K] + parts[n * 8 * TOKEN_PITCH] : parts[n * 8 * TOKEN_PITCH];
      epilogue(p, up, added[i], TOKEN_OF(i), ROW_OF(i), totals[0] * factor[i], totals[1] * factor[i]);
    }
  }
}

KERNEL few_tokens_ring(PARTS_ARGUMENTS, X_ARGUMENTS, const int *counts, int count_at NEXT_ARGUMENTS) {
  LARGE_LOCAL(memory);
  CHOOSE_PART(group_id(1));
  const int tokens = counts[count_at];
#define MULTIPLY(f) multiply(f, p, up, residual, X_VALUES, tokens, memory NEXT)
  WITH_FORMAT(MULTIPLY);
}
