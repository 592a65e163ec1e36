// Two tokens and up on Hopper, for whole chunks of columns. The arithmetic is sm80.cl's.
//
// Work-groups are persistent: each does many jobs. In a job, each of CONSUMERS warpgroups multiplies an M-tile of
// 64 rows by the same tokens, over one split-K part of the columns. A part's `groups` count its M-tiles, so a job
// may cross from one matrix to the next. Two producer warps keep a ring of weights and a ring of activations filled.
// Producers and consumers meet only at mbarriers, so one warpgroup decodes while another multiplies.

#define WARPS (4 * CONSUMERS)
#define X_STAGE_BYTES (STEP * WIDTH * 2)
#define WEIGHT_STAGE_BYTES (WARPS * TILE_PITCH)
#define CHUNK_BYTES(f) (CHUNK / (GROUP * BLOCK_GROUPS(f)) * TILE_BLOCK_BYTES(f))

// With many parts, a work-group does a run of jobs, so that it has the parts of one sum one after another.
#define IN_RUNS (SPLIT_K > 2)

#define WEIGHT_RING (X_STAGES * X_STAGE_BYTES)
#define MBARRIER(number) (local_address(memory) + WEIGHT_RING + WEIGHT_STAGES * WEIGHT_STAGE_BYTES + (number) * MBARRIER_BYTES)
#define X_FULL(stage) MBARRIER(stage)
#define X_FREE(stage) MBARRIER(X_STAGES + (stage))
#define WEIGHTS_FULL(stage) MBARRIER(2 * X_STAGES + (stage))
#define WEIGHTS_FREE(stage) MBARRIER(2 * X_STAGES + WEIGHT_STAGES + (stage))

// A place in a ring of stages, and the parity of the lap.
typedef struct {
  int stage, parity;
} cursor;

INLINE void advance(cursor *at, const int stages) {
  if (++at->stage == stages) at->stage = 0, at->parity ^= 1;
}

typedef struct {
  int tile, tiles, split, first_m_tile, first_chunk, chunks;
} job;

// A job has up to WIDTH / TILE_TOKENS tiles of tokens. Those from `whole` on, which would leave half of the
// groups idle, are cut in two; the width of a multiply changes no bit. Neighbouring jobs read the same weights.
INLINE job job_of(int number, const int whole, const int tiles, const int columns) {
  const int most = WIDTH / TILE_TOKENS, runs = CEIL_DIV(tiles, most), cut = number - whole;
  if (most > 1 && cut >= 0) number = whole + cut / 2;
  const int split = (IN_RUNS ? number : number / runs) % SPLIT_K, run = (IN_RUNS ? number / SPLIT_K : number) % runs;
  const int tile = run * most + (most > 1 && cut >= 0 ? cut % 2 : 0), own_tiles = LEAST(cut >= 0 ? 1 : most, tiles - tile);
  const int each = CEIL_DIV(columns / CHUNK, SPLIT_K);
  const job found = {tile, own_tiles, split, number / runs / SPLIT_K * CONSUMERS, split * each, own_tiles ? LEAST(each, columns / CHUNK - split * each) : 0};
  return found;
}

INLINE void accumulate(const format f, float *sums, const int width, const int chunks, cursor *x, cursor *weights, const uchar *memory) {
  const bool leads = local_id() % 32 == 0;
  const int batch = width == 256 ? 2 : 4;  // wide multiplies leave registers for only two
  int x_before = -1;
  ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
    await_mbarrier(WEIGHTS_FULL(weights->stage), weights->parity);
    const uchar *tiles = memory + WEIGHT_RING + weights->stage * WEIGHT_STAGE_BYTES;
    scales cached[2];
    UNROLLED for (int first = 0; first < CHUNK / 16; first += batch) {
      uint left[16];
      UNROLLED for (int k = 0; k < batch; k++) decode_16(f, left + 4 * k, cached, tiles, TILE_PITCH, first + k);
      if (first % (STEP / 16) == 0) await_mbarrier(X_FULL(x->stage), x->parity);
      begin_batch(left, 4 * batch);
      UNROLLED for (int k = first; k < first + batch; k++)
        multiply_16(sums, left + 4 * (k - first), local_address(memory) + x->stage * X_STAGE_BYTES + k % (STEP / 16) / 4 * 128 * WIDTH, k % 4, width);
      end_batch();
      if (first % (STEP / 16) == 0) arrive_if(leads && (first || x_before >= 0), X_FREE(x_before));
      if ((first + batch) % (STEP / 16) == 0) x_before = x->stage, advance(x, X_STAGES);
    }
    arrive_if(leads, WEIGHTS_FREE(weights->stage));
    advance(weights, WEIGHT_STAGES);
  }
  await_multiplies(sums);
  arrive_if(leads && x_before >= 0, X_FREE(x_before));
}

// A warpgroup past the last M-tile repeats it, and stores nothing.
#define CHOOSE_M_TILE(warp)                         \
  const int m_tile = own.first_m_tile + (warp) / 4;   \
  CHOOSE_PART(LEAST(m_tile, m_tiles - 1));            \
  TAKE_TILE(own.tile, TILE_TOKENS)

KERNEL matmul(PARTS_ARGUMENTS, const uchar *packed, const float *factors, int capacity, int columns, float4 *partials,
              uint *counters, const int *counts, int count_at SORTED_EXPERTS) {
  LARGE_LOCAL(memory);
  const int warp = __shfl_sync(~0u, local_id() / 32, 0), lane = local_id() % 32, m_tiles = groups0 + groups1 + groups2;
#if USED
  await_previous();
  const int tiles = moe_tiles[0];
#else
  const int tiles = CEIL_DIV(counts[count_at], TILE_TOKENS);
#endif
  const int uncut = CEIL_DIV(tiles, WIDTH / TILE_TOKENS) * SPLIT_K * CEIL_DIV(m_tiles, CONSUMERS);
  const int last_round = uncut % group_count(0), cut = WIDTH > TILE_TOKENS && !IN_RUNS && 2 * last_round <= group_count(0) ? last_round : 0;
  const int jobs = uncut + cut, own_jobs = CEIL_DIV(jobs, group_count(0));
  const int first_job = IN_RUNS ? group_id(0) * own_jobs : group_id(0), end_job = IN_RUNS ? LEAST(jobs, first_job + own_jobs) : jobs;
#define OWN_JOBS int number = first_job; number < end_job; number += IN_RUNS ? 1 : group_count(0)
  init_mbarriers(MBARRIER(0), 2 * (X_STAGES + WEIGHT_STAGES), X_STAGES, WARPS);

  if (warp >= WARPS) {
#if WIDTH == 256  // The producers are then a whole warpgroup, which hands most of its 168 registers to the other two.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
#endif
    cursor at = {0, 1}, landed = {0, 0};
    if (warp == WARPS && lane < WARPS) {  // A lane copies for the warp of its number.
      int copied = 0;
      for (OWN_JOBS) {
        const job own = job_of(number, uncut - cut, tiles, columns);
        CHOOSE_M_TILE(lane);
        const int bytes = which == 0 ? CHUNK_BYTES(FORMAT_0) : which == 1 ? CHUNK_BYTES(FORMAT_1) : CHUNK_BYTES(FORMAT_2);
        const int tile = LEAST((4 * p.group + lane % 4) >> GATED, (p.rows - 1) / TILE_ROWS);
        const uchar *from = (GATED && lane % 2 ? up.weights : p.weights) + ((size_t)tile * (columns / CHUNK) + own.first_chunk) * bytes;
        ROLLED for (int chunk = 0; chunk < own.chunks; chunk++, from += bytes, advance(&at, WEIGHT_STAGES)) {
          if (copied == WEIGHT_STAGES) await_previous();
          if (copied++ >= IN_FLIGHT && IN_FLIGHT < WEIGHT_STAGES) await_mbarrier(WEIGHTS_FULL(landed.stage), landed.parity), advance(&landed, WEIGHT_STAGES);
          await_mbarrier(WEIGHTS_FREE(at.stage), at.parity);
          arrive_expecting(WEIGHTS_FULL(at.stage), bytes);
          copy_bulk(local_address(memory) + WEIGHT_RING + at.stage * WEIGHT_STAGE_BYTES + lane * TILE_PITCH, from, bytes,
                    WEIGHTS_FULL(at.stage), WIDTH <= 128);
        }
      }
    } else if (warp == WARPS + 1 && lane == 0) {
      await_previous();
      for (OWN_JOBS) {
        const job own = job_of(number, uncut - cut, tiles, columns);
        CHOOSE_M_TILE(0);
        const int slab_bytes = 128 * (USED ? item_count : own.tiles * TILE_TOKENS);
        const uchar *from = packed + ((size_t)own.first_chunk * (CHUNK / 64) * capacity + own.tile * TILE_TOKENS) * 128;
        ROLLED for (int step = 0; step < own.chunks * (CHUNK / STEP); step++, advance(&at, X_STAGES)) {
          await_mbarrier(X_FREE(at.stage), at.parity);
          arrive_expecting(X_FULL(at.stage), STEP / 64 * slab_bytes);
          UNROLLED for (int slab = 0; slab < STEP / 64; slab++, from += capacity * 128)
            copy_bulk(local_address(memory) + at.stage * X_STAGE_BYTES + slab * 128 * WIDTH, from, slab_bytes, X_FULL(at.stage), false);
        }
      }
    }
    return;
  }

#if WIDTH == 256
  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
#endif
  await_previous();
  launch_next();
  cursor x = {0, 0}, weights = {0, 0};
  ROLLED for (OWN_JOBS) {
    const job own = job_of(number, uncut - cut, tiles, columns);
    CHOOSE_M_TILE(warp);
    float sums[WIDTH / 2];
    UNROLLED for (int i = 0; i < WIDTH / 2; i++) sums[i] = 0.0f;
    const int first_row = (4 * p.group + warp % 4) * WARP_ROWS, all_items = own.tiles == 1 ? item_count : LEAST(own.tiles * TILE_TOKENS, counts[count_at] - first_item);
    for (int item = lane; RESIDUAL && own.split == 0 && first_row < p.rows && item < all_items; item += 32)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(residual + OUT_AT(p, first_item + item, first_row)));
    const bool narrow = WIDTH > TILE_TOKENS && own.tiles < 2;
#define ACCUMULATE(f) \
  (narrow ? accumulate(f, sums, WIDTH / 2, own.chunks, &x, &weights, memory) : accumulate(f, sums, WIDTH, own.chunks, &x, &weights, memory))
    WITH_FORMAT(ACCUMULATE);
    // Two groups that end a job's parts together take its two tiles in opposite orders, so that each adds up one.
    const bool swaps = WIDTH > TILE_TOKENS && SPLIT_K > 1 && own.tiles == 2 && (IN_RUNS ? group_id(0) : own.split) % 2;
    UNROLLED for (int i = 0; i < TILE_TOKENS / 2 && WIDTH > TILE_TOKENS && SPLIT_K > 1; i++) {
      const float first = sums[i], second = sums[WIDTH / 4 + i];
      sums[i] = swaps ? second : first, sums[WIDTH / 4 + i] = swaps ? first : second;
    }
    UNROLLED for (int turn = 0; turn < WIDTH / TILE_TOKENS; turn++) {
      float *tile_sums = sums + turn * TILE_TOKENS / 2;
      const int i = turn ^ swaps, place = (m_tile * tiles + own.tile + i) * 4 + warp % 4;
      if (m_tile >= m_tiles || i >= own.tiles) break;
      if (SPLIT_K > 1 && !reduce_split_k(tile_sums, partials, counters, place, own.split, WIDTH == 256 && (turn || own.split > 2))) continue;
      warp_epilogue(tile_sums, p, up, residual, factors + (own.tile + i) * TILE_TOKENS, first_row, items, first_item + i * TILE_TOKENS,
                  LEAST(TILE_TOKENS, all_items - i * TILE_TOKENS));
    }
  }
}
