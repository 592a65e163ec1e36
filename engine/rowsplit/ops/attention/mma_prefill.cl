// Flash attention for many tokens, or for the many heads of a latent cache, on NVIDIA's tensor cores from sm_80.
//
// The rows of a KV head are its (token, query head) pairs. A work-group has up to 16 of them for each team of warps,
// all of one sequence, and brings their keys and values to local memory in runs of WIDTH. Runs start at
// multiples of WIDTH, and one that is masked for a row changes no bit of it, so a row's result does not depend
// on its neighbours. A group makes a slice of VALUE_DIM of a large head's sums; axis 2 is the slice.
//
// A team is one warp, except for a large latent. Then each of its TEAM_WARPS has a part of the queries' dimensions and
// a slice of the sums, and they add their scores in local memory. The values are read from the keys.
//
// With BY_TOKEN a group has rows of one token, and axis 2 is its part of the context (split-KV).
// With SEGMENT_KEYS, a row's bits do not depend on that either (see segments.cl).

#define ROWS (GROUP_SIZE / 2 / TEAM_WARPS)
#define QUERY_STEPS (HEAD_DIM / 16 / TEAM_WARPS)
#define IN_TEAM (local_id() / 32 % TEAM_WARPS)
#define SCORE_BYTES (TEAM_WARPS > 1 ? GROUP_SIZE * WIDTH * 2 : 0)
#define KEY_SLABS CEIL_DIV(HEAD_DIM, 64)
#define VALUE_SLABS (VALUE_DIM / 64)
#define SLAB_BYTES (WIDTH * 128)
#define SLABS (KEY_SLABS + (LATENT ? 0 : VALUE_SLABS))
#define STAGE_BYTES (SLABS * SLAB_BYTES)
#define STAGES ((LARGE_LOCAL_BYTES - SCORE_BYTES) / STAGE_BYTES)
#define KEYS_AT_ONCE (GROUP_SIZE / 8)

// Keys outside the range may hold anything, a NaN too, so they become zeros.
INLINE void fetch_run(__local uchar *to, __global const ushort *cache, const key_range keys, const int first, const int slice) {
  const int own_key = local_id() / 8, own_dim = local_id() % 8 * 8;
  to += own_key * 128 + (local_id() ^ own_key) % 8 * 16;
  UNROLLED for (int skipped = 0; skipped < WIDTH; skipped += KEYS_AT_ONCE) {
    const int key = first + skipped + own_key;
    const bool present = key < keys.end && (!WINDOW || key >= keys.lowest);
    const key_place lies = place_of(cache, keys, SCATTERED ? key : first + (skipped & -PAGE_TOKENS));
    __global const ushort *page = lies.page;
    const int slot = SCATTERED ? lies.slot : (skipped + own_key) % PAGE_TOKENS;
    UNROLLED for (int slab = 0; slab < SLABS; slab++) {
      const bool is_key = slab < KEY_SLABS;
      const int dim = own_dim + (is_key ? 64 * slab : slice * VALUE_DIM + 64 * (slab - KEY_SLABS));
      const bool wanted = present && (HEAD_DIM % VALUE_DIM == 0 || IN_HEAD(dim));
      __local uchar *piece = to + slab * SLAB_BYTES + skipped * 128;
#if QUANTIZED
      uint words[4] = {0, 0, 0, 0};
      if (wanted && is_key) LOAD_PIECE(words, page, KEY, slot, dim, 8);
      if (wanted && !is_key) LOAD_PIECE(words, page, VALUE, slot, dim, 8);
      *(__local uint4 *)piece = make_uint4(words[0], words[1], words[2], words[3]);
#else
      const int held = HEAD_DIM % VALUE_DIM == 0 || IN_HEAD(dim) ? dim : 0;
      copy_16(local_address(piece), (__global const uchar *)(page + (is_key ? KEY_AT(slot, held) : VALUE_AT(slot, held))), wanted);
#endif
    }
  }
  end_copies();
}

// Lane 4 g + t has parts of the warp's rows g and g + 8.
typedef struct {
  uint query[4 * QUERY_STEPS];
  float top[2], total[2], sums[VALUE_DIM / 2];
} rows;

// Gives each warp of a team the sum of their scores, in one order. `memory` has WIDTH / 8 fours for each work-item.
INLINE void sum_over_team(float *scores, __local float4 *memory) {
  memory += local_id();
  UNROLLED for (int i = 0; i < WIDTH / 8; i++) memory[i * GROUP_SIZE] = make_float4(scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]);
  group_barrier();
  UNROLLED for (int i = 0; i < WIDTH / 2; i++) scores[i] = 0.0f;
  UNROLLED for (int i = 0; i < WIDTH / 8 * TEAM_WARPS; i++) {
    const float4 four = memory[i / TEAM_WARPS * GROUP_SIZE + (i % TEAM_WARPS - IN_TEAM) * 32];
    float *sums = scores + i / TEAM_WARPS * 4;
    sums[0] += four.x, sums[1] += four.y, sums[2] += four.z, sums[3] += four.w;
  }
}

// Row i sees the run's keys up to last[i], and with a window only the latest seen[i] of them.
INLINE void add_run(rows *r, __local uchar *memory, const uint stage, const int *last, const int *seen, const bool sees_all, const uint zero) {
  // NVRTC 13.0 may give the registers of a multiply's operand to another if a loop never changes them.
  UNROLLED for (int i = 0; i < (WARPGROUPS ? HEAD_DIM / 4 : 0); i++) r->query[i] ^= zero;
  float scores[WIDTH / 2];
  UNROLLED for (int i = 0; i < WIDTH / 2; i++) scores[i] = 0.0f;
  pin_sums(scores);
  begin_batch(r->query, 0);
  UNROLLED for (int i = 0; i < QUERY_STEPS; i++) {
    const int k = IN_TEAM * QUERY_STEPS + i;
    multiply_16(scores, r->query + 4 * i, stage + k / 4 * SLAB_BYTES, k % 4, WIDTH);
  }
  end_batch();
  await_multiplies(scores);
  if (TEAM_WARPS > 1) sum_over_team(scores, (__local float4 *)(memory + STAGES * STAGE_BYTES));
  if (!sees_all) {
    UNROLLED for (int i = 0; i < WIDTH / 2; i++) {
      const int behind = last[i / 2 % 2] - (i / 4 * 8 + local_id() % 4 * 2 + i % 2);
      if (behind < 0 || (WINDOW && behind >= seen[i / 2 % 2])) scores[i] = -INFINITY;
    }
  }

  uint weights[WIDTH / 4];
  UNROLLED for (int row = 0; row < 2; row++) {
    float top = r->top[row], total = 0.0f;
    UNROLLED for (int i = 2 * row; i < WIDTH / 2; i += 4) top = larger(top, larger(scores[i], scores[i + 1]));
    top = larger(top, swap(top, 1)), top = larger(top, swap(top, 2));
    const float rescale = fast_exp2(r->top[row] - top);
    UNROLLED for (int i = 2 * row; i < WIDTH / 2; i += 4) {
      const float low = fast_exp2(scores[i] - top), high = fast_exp2(scores[i + 1] - top);
      total += low + high, weights[i / 2] = f16_pair(low, high);
    }
    r->top[row] = top, r->total[row] = mul_add(r->total[row], rescale, total);
    UNROLLED for (int i = 2 * row; i < VALUE_DIM / 2; i += 4) r->sums[i] *= rescale, r->sums[i + 1] *= rescale;
  }
  UNROLLED for (int slab = 0; slab < VALUE_SLABS; slab++) pin_sums(r->sums + 32 * slab);
  begin_batch(weights, WIDTH / 4);
  UNROLLED for (int i = 0; i < WIDTH / 16 * VALUE_SLABS; i++) {
    const int k = i / VALUE_SLABS, slab = i % VALUE_SLABS;
    multiply_16_transposed(r->sums + 32 * slab, weights + 4 * k, stage + ((LATENT ? IN_TEAM * VALUE_SLABS : KEY_SLABS) + slab) * SLAB_BYTES, k);
  }
  end_batch();
  UNROLLED for (int slab = 0; slab < VALUE_SLABS; slab++) await_multiplies(r->sums + 32 * slab);
}

INLINE float row_total(const rows *r, const int row) {
  const float pair = r->total[row] + swap(r->total[row], 1);
  return pair + swap(pair, 2);
}

// Along axis 1, a group for each span but the first has its rows up to a multiple of ROWS. Then come
// `tiles` groups that each begin at such a multiple, the last first, since those have the most keys.
// With BY_TOKEN, each token has `tiles` groups instead. The result is the first row and the end, or two zeros.
INLINE void find_rows(int *first, int *end, __global const int *step, const int tile, const int tiles, const int served) {
  *first = *end = 0;
  if (BY_TOKEN) {
    const int token = tile / tiles, skipped = tile % tiles * ROWS;
    if (token < token_count(step) && skipped < served) *first = token * served + skipped, *end = token * served + LEAST(skipped + ROWS, served);
    return;
  }
  int row = tile * ROWS;
  if (tile >= tiles) row = tile - tiles + 1 < span_count(step) ? span_at(step, tile - tiles + 1).first * served : 0;
  if (tile >= tiles ? row % ROWS == 0 : row >= token_count(step) * served) return;
  const span whole = span_before(pages_of(step, row / served));
  *first = row, *end = LEAST((row / ROWS + 1) * ROWS, (whole.first + whole.count) * served);
}

#if SPLITS_SEGMENTS
#define SEGMENT_ARGUMENTS , __global float4 *partials, __global uint *counters, int most_segments
#define AXIS_SLICES (LATENT ? 1 : SLICES)
#else
#define SEGMENT_ARGUMENTS
#define AXIS_SLICES group_count(2)
#endif

KERNEL attend(ATTENTION_ARGUMENTS, int tiles SEGMENT_ARGUMENTS) {
  LARGE_LOCAL(memory);
  SERVED_HEADS(group_id(0));
  const int tile = group_count(1) - 1 - group_id(1), slice = LATENT ? IN_TEAM : SPLITS_SEGMENTS ? group_id(2) % AXIS_SLICES : group_id(2);
  int first_row, end_row;
  launch_next();
  find_rows(&first_row, &end_row, step, tile, tiles, served);
  if (end_row == 0) {
    if (tile == 0) await_previous();
    return;
  }
  const int first_token = first_row / served, last_token = (end_row - 1) / served, shift = position_of(step, first_token) - first_token;
  key_range keys = keys_seen(step, selected, first_token, last_token);
  int begin = keys.lowest & -WIDTH;
  // Every row sees the keys between these two.
  const int all_from = KEYS_BEFORE(LOWEST_KEY(shift + last_token)), all_to = SELECTED ? keys.end : KEYS_BEFORE(shift + first_token + 1);
#if SPLITS_SEGMENTS
  const int first_segment = keys.lowest / SEGMENT_KEYS, segments = CEIL_DIV(keys.end, SEGMENT_KEYS) - first_segment;
  const int each = MOST(1, CEIL_DIV(segments, group_count(2) / AXIS_SLICES)), used = MOST(1, CEIL_DIV(segments, each));
  const int own_split = group_id(2) / AXIS_SLICES, own_first = (first_segment + own_split * each) * SEGMENT_KEYS;
  if (own_split >= used) return;
  begin = MOST(begin, own_first), keys.end = LEAST(keys.end, own_first + each * SEGMENT_KEYS);
#define STORED(number, slice) \
  (partials + (size_t)(((number) / served * heads + served_first - first_head + (number) % served) * SLICES + (slice)) * most_segments * PARTIAL_FOURS)
#endif
  if (BY_TOKEN && !SEGMENT_KEYS) {
    const int split = CEIL_DIV(keys.end - begin, WIDTH * group_count(2)) * WIDTH;
    begin += group_id(2) * split, keys.end = LEAST(keys.end, begin + split);
    out += (size_t)group_id(2) * (OUT_PITCH / group_count(2));
  }
  // A lone token waits for little but its keys. The second-level cache stays coherent, so it may have them early.
  for (int i = local_id(); SPLITS_SEGMENTS && !SCATTERED && !QUANTIZED && !LATENT && i < 2 * WIDTH && begin + i < keys.end; i += GROUP_SIZE) {
    const key_place key = place_of(cache, keys, begin + i);
    UNROLLED for (int dim = 0; dim < HEAD_DIM; dim += 64)
      asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(key.page + KEY_AT(key.slot, dim)), "l"(key.page + VALUE_AT(key.slot, dim)));
  }
  await_previous();
  if (begin < keys.end) fetch_run(memory, cache, keys, begin, slice);

  rows r;
  int positions[2], ends[2], seen[2], at[2];
  const int own_row = first_row + local_id() / 32 / TEAM_WARPS * 16 + local_id() % 32 / 4;
  UNROLLED for (int row = 0; row < 2; row++) {
    const int number = LEAST(own_row + 8 * row, end_row - 1);
    positions[row] = shift + number / served, ends[row] = SELECTED ? all_to : KEYS_BEFORE(positions[row] + 1);
    seen[row] = SCATTERED ? ends[row] - KEYS_BEFORE(LOWEST_KEY(positions[row])) : WINDOW;
    at[row] = number / served * pitch + (served_first + number % served) * HEAD_DIM + local_id() % 4 * 2;
    UNROLLED for (int i = 0; i < 2 * QUERY_STEPS; i++) {
      const float2 two = *(__global const float2 *)(q + at[row] + 16 * QUERY_STEPS * IN_TEAM + 8 * i);
      r.query[2 * i + row] = f16_pair(two.x * scale, two.y * scale);
    }
    r.top[row] = NO_SCORE, r.total[row] = 0.0f;
  }
  UNROLLED for (int i = 0; i < VALUE_DIM / 2; i++) r.sums[i] = 0.0f;
  float tops[2] = {NO_SCORE, NO_SCORE}, totals[2] = {0.0f, 0.0f};

  ROLLED for (int first = begin, stage = 0; first < keys.end; first += WIDTH, stage = (stage + 1) % STAGES) {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
    fence_async_proxy();
    group_barrier();
    const bool more = first + WIDTH < keys.end;
    if (STAGES > 1 && more) fetch_run(memory + (1 - stage) * STAGE_BYTES, cache, keys, first + WIDTH, slice);
    const int last[2] = {ends[0] - 1 - first, ends[1] - 1 - first};
    const bool sees_all = first + WIDTH <= all_to && first >= all_from;
    add_run(&r, memory, local_address(memory) + stage * STAGE_BYTES, last, seen, sees_all, (uint)(positions[0] & last[0]) >> 31);
    if (STAGES == 1 && more) {
      group_barrier();
      fetch_run(memory, cache, keys, first + WIDTH, slice);
    }
#if SEGMENT_KEYS
    if (more && (first + WIDTH) % SEGMENT_KEYS) continue;
    UNROLLED for (int row = 0; row < 2; row++) {
      const bool is_row = own_row + 8 * row < end_row;
      const float total = row_total(&r, row);
#if SPLITS_SEGMENTS
      if (segments != 1) {
        if (is_row) store_segment(STORED(own_row + 8 * row, slice) + (first / SEGMENT_KEYS - first_segment) * PARTIAL_FOURS, r.sums + 2 * row, r.top[row], total);
      } else
#endif
      {
        float by[2];
        const bool is_first = SPLITS_SEGMENTS || first / SEGMENT_KEYS == begin / SEGMENT_KEYS;
        fold_scales(by, tops + row, totals + row, r.top[row], total);
        fold_in_output(r.sums + 2 * row, is_row ? out + OUT_AT(at[row]) + slice * VALUE_DIM : 0, slice * VALUE_DIM, by, is_first, SPLITS_SEGMENTS || !more);
      }
      r.top[row] = more ? NO_SCORE : tops[row], r.total[row] = 0.0f;
    }
    UNROLLED for (int i = 0; i < VALUE_DIM / 2; i++) r.sums[i] = more ? 0.0f : r.sums[i];
#endif
  }

#if SPLITS_SEGMENTS
  if (segments != 1) {
    if (!group_arrives_last(counters + (group_id(0) * group_count(1) + tile) * AXIS_SLICES + group_id(2) % AXIS_SLICES, used, (__local float *)memory)) return;
    for (int item = local_id(); item < (end_row - first_row) * TEAM_WARPS * FOURS; item += GROUP_SIZE) {
      const int number = first_row + item / (TEAM_WARPS * FOURS), own_slice = LATENT ? item / FOURS % TEAM_WARPS : slice, head = served_first + number % served;
      const int head_at = number / served * pitch + head * HEAD_DIM;
      fold_stored(out + OUT_AT(head_at), sinks + head, STORED(number, own_slice), segments, own_slice, item % FOURS);
    }
    return;
  }
#endif
  UNROLLED for (int row = 0; row < 2; row++) {
    float total = SEGMENT_KEYS ? totals[row] : row_total(&r, row);
    if (own_row + 8 * row >= end_row) continue;
    if (SINKS) total += fast_exp2(sinks[served_first + (own_row + 8 * row) % served] * LOG2_E - r.top[row]);
    if (slice == 0) store_log_total(out + OUT_AT(at[row]) - local_id() % 4 * 2, r.top[row], total, local_id() % 4, 4);
    // The merge reads no more than that of a split that has no keys.
    if (BY_TOKEN && !SEGMENT_KEYS && group_count(2) > 1 && begin >= keys.end) continue;
    const float by = 1.0f / divisor_of(total);
    UNROLLED for (int i = 0; i < VALUE_DIM / 8; i++) {
      float2 two;
      two.x = r.sums[4 * i + 2 * row] * by, two.y = r.sums[4 * i + 2 * row + 1] * by;
      if (HEAD_DIM % VALUE_DIM == 0 || IN_HEAD(slice * VALUE_DIM + 8 * i)) *(__global float2 *)(out + OUT_AT(at[row]) + slice * VALUE_DIM + 8 * i) = two;
    }
  }
}
