// One token on a GPU, with the norm and the quantizing of its activations fused in front.
//
// Slots (see tiling.cl) are summed in order, some rounds later, so that no barrier stalls the loading of
// weights. The norm's factor is applied last, which takes it off the path to the first multiply.
// Axis 0 is the item: an expert's slot, or with SEVERAL a token and a slot, each of which is then a GEMV of its own.
// So items with one expert read its rows at about the same time, and memory gives them once.

// Local memory has the staged activations, the slots' sums, a reduction's scratch, and then what the loader needs.
#define LOADER_MEMORY (memory + 4 * (PADDED_COLUMNS / GROUP * STAGED_WORDS + (ROUNDS * MATRICES + 1) * GROUP_SIZE))

// The row whose slots work-item `item` adds up and stores, counting from round `first`.
INLINE int row_of(const part p, const int first, const int item) {
  return tile_of(p, first + item / (TILE_ROWS * TEAMS), item / TILE_ROWS % TEAMS) * TILE_ROWS + item % TILE_ROWS;
}

INLINE void multiply(const format f, const part p, const part up, const int own_item, __global const float *residual,
                     __global const float *x, __global const float *norm, const float epsilon, __local uchar *memory NEXT_ARGUMENTS) {
  __local uint *staged = (__local uint *)memory;
  __local float *partial = (__local float *)(staged + PADDED_COLUMNS / GROUP * STAGED_WORDS);
  __local float *scratch = partial + ROUNDS * MATRICES * GROUP_SIZE;
  const int rounds = CEIL_DIV(CEIL_DIV(p.rows, TILE_ROWS) - p.group, TEAMS * p.groups);
  loader own;

  // What is needed first is requested first. With experts, the kernel before this one has ended.
  float4 quads[BATCH_QUADS], weights[BATCH_QUADS];
  if (NORMED) load_batch(weights, norm, 0);
  if (USED) load_batch(quads, x, 0);
  if (FETCH_EARLY && !start_loader(f, &own, p, up, LOADER_MEMORY NEXT)) return;
  load_grids();
  await_previous();
  // The experts' down projection starts later, since it would take memory's bandwidth from this kernel.
  if (!USED) launch_next();
  if (!USED) load_batch(quads, x, 0);
  const float squares = stage(SIDES_ALTERNATE(f), staged, quads, x, weights, norm);
  if (!FETCH_EARLY) start_loader(f, &own, p, up, LOADER_MEMORY NEXT);
  const float factor = norm_factor(squares, epsilon, scratch);

  for (int first = 0; first < rounds; first += ROUNDS) {
    const int count = LEAST(ROUNDS, rounds - first), items = count * TEAMS * TILE_ROWS;
    // Read now, so that the end of the kernel waits for no memory.
    float added = local_id() < items ? residual_of(p, residual, own_item, row_of(p, first, local_id())) : 0.0f;
    if (first) group_barrier();
    ROLLED for (int turn = first * MATRICES; turn < (first + count) * MATRICES; turn++) {
      if (USED && turn == rounds * MATRICES - 1) launch_next();
      partial[(turn - first * MATRICES) * GROUP_SIZE + local_id()] = turn_sum(f, &own, p, up, turn, staged);
    }
    group_barrier();
    for (int item = local_id(); item < items; item += GROUP_SIZE) {
      const int team = item / TILE_ROWS % TEAMS, round = item / (TILE_ROWS * TEAMS);
      __local const float *slots = partial + round * MATRICES * GROUP_SIZE + team * TEAM_SIZE + item % TILE_ROWS;
      float sum = 0.0f, up_sum = 0.0f;
      UNROLLED for (int i = 0; i < SLOTS; i++) sum += slots[i * TILE_ROWS], up_sum += slots[GATED * GROUP_SIZE + i * TILE_ROWS];
      if (SLOTS < ROUNDS && item >= GROUP_SIZE) added = residual_of(p, residual, own_item, row_of(p, first, item));
      epilogue(p, up, added, own_item, row_of(p, first, item), sum * factor, up_sum * factor);
    }
  }
}

#if SEVERAL
#define TOKEN_ARGUMENTS , int x_pitch, int routing_pitch, __global const int *counts, int count_at
#else
#define TOKEN_ARGUMENTS
#endif

#if ROUTES  // See route/in_gemv.py.
#define FIRST_ARGUMENTS ROUTE_ARGUMENTS, PARTS_ARGUMENTS
#else
#define FIRST_ARGUMENTS PARTS_ARGUMENTS
#endif

KERNEL matvec(FIRST_ARGUMENTS, __global const float *x, int x_first, __global const float *norm,
              float epsilon ONE_TOKEN_EXPERTS TOKEN_ARGUMENTS NEXT_ARGUMENTS) {
  LARGE_LOCAL(memory);
#if SEVERAL
  DEAL_GROUPS(own_item, number, counts[count_at] * MOST(USED, 1));
  const int token = own_item / MOST(USED, 1);
#else
  const int own_item = group_id(0), number = group_id(1), token = 0, x_pitch = 0, routing_pitch = 0;
#endif
  CHOOSE_PART(number);
  prepare_loader(LOADER_MEMORY);
  if (USED) await_previous();
#if ROUTES
  LOCAL_ARRAY ranking ranked;
  if (local_id() < GROUP_SIZE || !HELPERS) rank_experts(&ranked, token, ROUTE);
  if (number == 0 && own_item % USED == 0) store_routing(&ranked, token, ROUTE);
#if HELPERS
  __syncthreads();
#endif
  MOVE_TO_EXPERT(ranked.chosen[own_item % USED]);
#else
  MOVE_TO_SLOT(token * (routing_pitch - USED) + own_item);
#endif
  x += SPREAD_ROW(SOURCE_OF(own_item), x_pitch, X_SPREAD);
#define MULTIPLY(f) multiply(f, p, up, own_item, residual, x + x_first, norm, epsilon, memory NEXT)
  WITH_FORMAT(MULTIPLY);
}
