// Flash attention for decode steps on NVIDIA's tensor cores, from sm_80.
//
// Group (slice of a batch of HEADS query heads, token, split) has a part of the context (split-KV), and the last group
// merges them. Warps take runs of 16 keys in turn, straight from the cache: the order of dimensions within a product
// is free, so each lane loads whole 16-byte pieces. Keys and dimensions are the rows of the multiplies, and the heads are
// their 8 columns.
//
// The sums of a large head do not fit a warp's registers, so a group makes a slice of VALUE_DIM of them, and
// scores the keys for itself. A head is padded to KEY_DIM with zeros in its query.
//
// With ROTATES, which is for one token, each group first does the part of rope that it needs. Groups that
// need the same head all write it, with the same bits. With COPIES too, all runs but a warp's first come as in copy_runs.cl.

#define KEY_DIM (CEIL_DIV(HEAD_DIM, 32) * 32)
#define SLICES CEIL_DIV(OUT_DIM, VALUE_DIM)
#define PIECE (VALUE_DIM % 64 ? 4 : 8)  // neighbouring dimensions of a value that one lane loads
#define EARLY_RUNS MOST(2, AHEAD_RUNS)
#define WARPS (GROUP_SIZE / 32)
#define PADDED(dim) (KEY_DIM != HEAD_DIM && !IN_HEAD(dim))

// A partial result is the slice's sums in fours, and then a four that begins with its top and total.
#define FOURS (VALUE_DIM / 4)
#define PARTIAL_FOURS (FOURS + 1)

// Lane 4 g + t has a part of the query of head g, and of the results of heads 2 t and 2 t + 1.
typedef struct {
  uint query[KEY_DIM / 8];
  float top[2], total[2], sums[VALUE_DIM / 16][4];
} batch;

#if ROTATES
#define QUERY_SPACE __local
#else
#define QUERY_SPACE __global
#endif

INLINE void begin_batch(batch *b, QUERY_SPACE const float *q, const float scale) {
  UNROLLED for (int k = 0; k < KEY_DIM / 16; k++) {
    const int dim = k / 2 * 32 + local_id() % 4 * 8 + k % 2 * 4;
    const float4 four = !PADDED(dim) ? *(QUERY_SPACE const float4 *)(q + dim) : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    b->query[2 * k] = f16_pair(four.x * scale, four.y * scale), b->query[2 * k + 1] = f16_pair(four.z * scale, four.w * scale);
  }
  UNROLLED for (int i = 0; i < VALUE_DIM / 4; i++) b->sums[i / 4][i % 4] = 0.0f;
  b->top[0] = b->top[1] = NO_SCORE, b->total[0] = b->total[1] = 0.0f;
}

INLINE uint transposed(uint pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A run's keys and values, as this lane's parts of left operands.
typedef struct {
  uint keys[2][KEY_DIM / 8], values[4][VALUE_DIM / 16];
} run;

// The i-th key of a run. Slots past the range may hold anything, a NaN too, so its last is read in their place.
INLINE key_place in_run(__global const ushort *cache, const key_range keys, const int page, const int first, const int i) {
  if (SCATTERED) return place_of(cache, keys, first + i);
  const int skipped = first % PAGE_TOKENS;
  const key_place found = {cache + (size_t)page * PAGE_F16S + (QUANTIZED ? 0 : skipped * HEAD_DIM), (QUANTIZED ? skipped : 0) + LEAST(i, keys.end - 1 - first)};
  return found;
}

// `page` is that of the run, unless the keys are scattered.
INLINE void load_run(run *r, __global const ushort *cache, const key_range keys, const int page, const int first, const int slice) {
  const int g = local_id() % 32 / 4, t = local_id() % 4;
  UNROLLED for (int i = 0; i < KEY_DIM / 16; i++) {
    const key_place key = in_run(cache, keys, page, first, i % 2 * 8 + g);
    const int dim = i / 2 * 32 + 8 * t;
    LOAD_PIECE(r->keys[i % 2] + i / 2 * 4, key.page, KEY, key.slot, PADDED(dim) ? 0 : dim, 8);
  }
  UNROLLED for (int i = 0; i < VALUE_DIM / (2 * PIECE); i++) {
    const key_place key = in_run(cache, keys, page, first, 2 * t + i % 2 + i / 2 % 2 * 8);
    const int dim = slice * VALUE_DIM + (i / 4 * 8 + g) * PIECE;
    LOAD_PIECE(r->values[i % 4] + i / 4 * (PIECE / 2), key.page, VALUE, key.slot, PADDED(dim) ? 0 : dim, PIECE);
  }
}

#if COPIES
// As load_run, for a run with its `last` key in the range.
INLINE void take_run(run *r, run_copier *copier, const int last) {
  const int g = local_id() % 32 / 4, t = local_id() % 4;
  await_run(copier);
  UNROLLED for (int i = 0; i < KEY_DIM / 16; i++) copied_piece(r->keys[i % 2] + i / 2 * 4, copier, i % 2 * 8 + g, i / 2 * 32 + 8 * t);
  UNROLLED for (int i = 0; i < VALUE_DIM / 16; i++)
    copied_piece(r->values[i % 4] + i / 4 * 4, copier, 16 + LEAST(2 * t + i % 2 + i / 2 % 2 * 8, last), (i / 4 * 8 + g) * 8);
}
#endif

INLINE void patch_piece(uint *to, const bool patches, __local const float *head, const int dim, const int count) {
  __local const uint4 *from = (__local const uint4 *)((__local const ushort *)head + (PADDED(dim) ? 0 : dim));
  if (patches && count == 8) to[0] = from->x, to[1] = from->y, to[2] = from->z, to[3] = from->w;
  if (patches && count == 4) to[0] = ((__local const uint2 *)from)->x, to[1] = ((__local const uint2 *)from)->y;
}

// Mends a run that was loaded before its `last` key and value were written. `fresh` has those two.
INLINE void patch_run(run *r, __local const float *fresh, const int last, const int slice) {
  const int g = local_id() % 32 / 4, t = local_id() % 4;
  UNROLLED for (int i = 0; i < KEY_DIM / 16; i++) patch_piece(r->keys[i % 2] + i / 2 * 4, i % 2 * 8 + g >= last, fresh, i / 2 * 32 + 8 * t, 8);
  UNROLLED for (int i = 0; i < VALUE_DIM / (2 * PIECE); i++) {
    const int dim = slice * VALUE_DIM + (i / 4 * 8 + g) * PIECE;
    patch_piece(r->values[i % 4] + i / 4 * (PIECE / 2), 2 * t + i % 2 + i / 2 % 2 * 8 >= last, fresh + HEAD_DIM, dim, PIECE);
  }
}

INLINE void prefetch_run(__global const ushort *cache, __global const int *table, const int first, const int end) {
  if (SCATTERED || first >= end) return;
  cache += (size_t)table[first / PAGE_TOKENS] * PAGE_F16S + (first % PAGE_TOKENS * HEAD_DIM >> QUANTIZED);
  for (int i = local_id() % 32 * 64; i < LEAST(16, end - first) * HEAD_DIM >> QUANTIZED; i += 32 * 64)
    asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(cache + i), "l"(cache + (VALUE_AT(0, 0) >> QUANTIZED) + i));
}

// Adds the run's keys from `lowest` to `final`.
INLINE void add_run(batch *b, const run *r, const int lowest, const int final) {
  float chains[2][4] = {{0.0f}}, scores[4];
  UNROLLED for (int k = 0; k < KEY_DIM / 16; k++) {
    const uint left[4] = {r->keys[0][2 * k], r->keys[1][2 * k], r->keys[0][2 * k + 1], r->keys[1][2 * k + 1]};
    mma(chains[k % 2], left, b->query[2 * k], b->query[2 * k + 1]);
  }
  UNROLLED for (int i = 0; i < 4; i++) {
    const int key = local_id() % 32 / 4 + i / 2 * 8;
    scores[i] = key <= final && (!WINDOW || key >= lowest) ? chains[0][i] + chains[1][i] : -INFINITY;
  }
  float tops[2] = {larger(b->top[0], larger(scores[0], scores[2])), larger(b->top[1], larger(scores[1], scores[3]))};
  UNROLLED for (int i = 0; i < 6; i++) tops[i % 2] = larger(tops[i % 2], swap(tops[i % 2], 4 << i / 2));
  UNROLLED for (int head = 0; head < 2; head++) {
    const float rescale = fast_exp2(b->top[head] - tops[head]);
    scores[head] = fast_exp2(scores[head] - tops[head]), scores[head + 2] = fast_exp2(scores[head + 2] - tops[head]);
    b->top[head] = tops[head], b->total[head] = mul_add(b->total[head], rescale, scores[head] + scores[head + 2]);
    UNROLLED for (int i = 0; i < VALUE_DIM / 8; i++) b->sums[i / 2][i % 2 * 2 + head] *= rescale;
  }
  const uint low = transposed(f16_pair(scores[0], scores[1])), high = transposed(f16_pair(scores[2], scores[3]));
  UNROLLED for (int i = 0; i < VALUE_DIM / 16; i++) {
    uint left[4];
    UNROLLED for (int j = 0; j < 4; j++) left[j] = pick_bytes(r->values[j & 2][i], r->values[j | 1][i], j % 2 ? 0x7632 : 0x5410);
    mma(b->sums[i], left, low, high);
  }
}

INLINE void store_partial(__local float4 *to, batch *b, const int count) {
  const int g = local_id() % 32 / 4;
  UNROLLED for (int i = 0; i < 6; i++) b->total[i % 2] += swap(b->total[i % 2], 4 << i / 2);
  UNROLLED for (int own = 0; own < 2; own++) {
    const int head = local_id() % 4 * 2 + own;
    if (head >= count) continue;
    UNROLLED for (int i = 0; i < VALUE_DIM / 16; i += 2)
      to[head * PARTIAL_FOURS + (i / (PIECE / 2) * 8 + g) * (PIECE / 4) + i % (PIECE / 2) / 2] =
          make_float4(b->sums[i][own], b->sums[i][2 + own], b->sums[i + 1][own], b->sums[i + 1][2 + own]);
    if (g == 0) to[head * PARTIAL_FOURS + FOURS] = make_float4(b->top[own], b->total[own], 0.0f, 0.0f);
  }
}

// Adds `count` more partial results, of which those from `live` on are left out.
INLINE void merge(float4 *sums, float4 *scales, const float4 *more, const float4 *more_scales, const int count, const int live) {
  float top = scales->x;
  UNROLLED for (int i = 0; i < count; i++) top = larger(top, more_scales[i].x);
  const float rescale = fast_exp2(scales->x - top);
  *sums = make_float4(sums->x * rescale, sums->y * rescale, sums->z * rescale, sums->w * rescale);
  *scales = make_float4(top, scales->y * rescale, 0.0f, 0.0f);
  UNROLLED for (int i = 0; i < count; i++) {
    const float by = i < live ? fast_exp2(more_scales[i].x - top) : 0.0f;
    *sums = make_float4(mul_add(more[i].x, by, sums->x), mul_add(more[i].y, by, sums->y), mul_add(more[i].z, by, sums->z), mul_add(more[i].w, by, sums->w));
    scales->y = mul_add(more_scales[i].y, by, scales->y);
  }
}

// Writes a four of a head. `out` and `sinks` begin at the group's first head.
INLINE void store_result(__global float *out, __global const float *sinks, const int head, const int four, const float4 sums, const float4 scales) {
  const float by = 1.0f / (SINKS ? scales.y + fast_exp2(sinks[head] * LOG2_E - scales.x) : divisor_of(scales.y));
  if (!PADDED(4 * four)) ((__global float4 *)(out + head * OUT_HEAD))[four] = make_float4(sums.x * by, sums.y * by, sums.z * by, sums.w * by);
  if (four < 8) store_log_total(out + head * OUT_HEAD, scales.x, scales.y, four, 8);
}

// A work-group's token, and its number among the `splits` groups of that token.
typedef struct {
  int token, own_split, splits;
} share;

// With SHARING_TOKENS, the bucket's size, the groups along axis 2 are dealt out: one to each token of the step, and the
// rest by the lengths of their contexts. A group that is left over gets no token.
INLINE share own_share(__global const int *step) {
  share own = {group_id(1), group_id(2), group_count(2)};
#if SHARING_TOKENS
  const int tokens = token_count(step);
  int runs[SHARING_TOKENS], all_runs = 0;
  UNROLLED for (int token = 0; token < SHARING_TOKENS; token++) {
    const int position = token < tokens ? position_of(step, token) : 0;
    all_runs += runs[token] = token < tokens ? (position - LOWEST_KEY(position)) / LEAST_SPLIT + 1 : 0;
  }
  const float each = (group_count(2) - tokens + 0.25f) / all_runs;
  int first = 0;
  own.token = tokens;
  UNROLLED for (int token = 0; token < SHARING_TOKENS; token++) {
    const int splits = 1 + (int)(runs[token] * each);
    if (token < tokens && group_id(2) >= first && group_id(2) < first + splits) own.token = token, own.own_split = group_id(2) - first, own.splits = splits;
    first += splits;
  }
#endif
  return own;
}

#if ROTATES
KERNEL attend(ATTENTION_ARGUMENTS, __global float4 *partials, __global uint *counters, ROTATION_ARGUMENTS, int first_kv_head) {
  LOCAL_ARRAY float rotation[ROTATION_FLOATS];
#else
KERNEL attend(ATTENTION_ARGUMENTS, __global float4 *partials, __global uint *counters) {
#endif
  // It holds the rotated heads before the warps' results.
  LOCAL_ARRAY float4 partial[WARPS][MOST(HEADS * PARTIAL_FOURS, ROTATES * CEIL_DIV(GROUP_HEADS * HEAD_DIM / 4, WARPS))];
  LOCAL_ARRAY float scratch[1];
  launch_next();
  const share own = own_share(step);
  const int token = own.token, batches = CEIL_DIV(fan_out, HEADS), skipped = group_id(0) / SLICES % batches * HEADS;
  const int slice = group_id(0) % SLICES, kv_head = group_id(0) / SLICES / batches, own_split = own.own_split;
  SERVED_HEADS(kv_head);
  const int count = LEAST(HEADS, served - skipped), warp = local_id() / 32, own_head = LEAST(local_id() % 32 / 4, count - 1);
  const bool is_present = token < token_count(step);
  key_range keys = {step, 0, 0, selected};
  if (is_present) keys = keys_seen(step, selected, token, token);
  const int length = keys.end, lowest = keys.lowest, begin = lowest & -16;
  const int split = MOST(LEAST_SPLIT, CEIL_DIV(length - begin, 16 * WARPS * own.splits) * 16 * WARPS);
  const int used = MOST(CEIL_DIV(length - begin, split), SCATTERED && is_present);
  if (count <= 0 || own_split >= used) {
    if (group_id(0) + group_id(1) + group_id(2) == 0) await_previous();
    return;
  }
  __global const int *table = keys.table;
  const int end = keys.end = LEAST(length, begin + (own_split + 1) * split);
  const size_t at = (size_t)token * pitch + (served_first + skipped) * HEAD_DIM;
  int first = begin + own_split * split + 16 * warp, page = SCATTERED ? 0 : table[LEAST(first, end - 1) / PAGE_TOKENS];
  batch b;
  run r;
  // Earlier tokens' keys need not wait for the kernel before this one. Where that may write some, they are
  // only brought to the second-level cache, which stays coherent.
#if ROTATES
  __global ushort *last_page = (__global ushort *)cache + (size_t)table[(length - 1) / PAGE_TOKENS] * PAGE_F16S;
  prepare_angles(rotation, length - 1, ROTATION);
  if (first < end) load_run(&r, cache, keys, page, first, slice);
#endif
  UNROLLED for (int runs = ROTATES; runs < EARLY_RUNS; runs++) prefetch_run(cache, table, first + runs * 16 * WARPS, end);
#if COPIES
  LARGE_LOCAL(memory);
  run_copier copier = open_copier(memory);
#endif
#if ROTATES
  await_previous();
  raw_q += at, k += (first_kv_head + kv_head) * HEAD_DIM, v += (first_kv_head + kv_head) * HEAD_DIM;
  __local float *rotated = (__local float *)partial;
  rotate_heads(rotation, rotated, last_page, (length - 1) % PAGE_TOKENS, 0, count, 1, 0, count + (end == length ? 2 : 0), ROTATION);
#if COPIES
  if (end == length) publish_to_copies();
#endif
  group_barrier();
  if (first < end && first + 16 >= length) {
    if (QUANTIZED) load_run(&r, cache, keys, page, first, slice);
    else patch_run(&r, rotated + count * HEAD_DIM, length - 1 - first, slice);
  }
  begin_batch(&b, rotated + own_head * HEAD_DIM, scale);
  group_barrier();
#else
  await_previous();
  if (first < end) load_run(&r, cache, keys, page, first, slice);
  begin_batch(&b, q + at + own_head * HEAD_DIM, scale);
#endif
#if COPIES
  page = table[LEAST(first + 16 * WARPS, end - 1) / PAGE_TOKENS];
  ROLLED while (first < end) {
    const int next = first + 16 * WARPS;
    if (next < end) request_run(&copier, in_run(cache, keys, page, next, 0).page, batches == 1);
    page = table[LEAST(next + 16 * WARPS, end - 1) / PAGE_TOKENS];
    add_run(&b, &r, lowest - first, end - 1 - first);
    if ((first = next) < end) take_run(&r, &copier, end - 1 - first);
  }
#else
  ROLLED while (first < end) {
    if (!SCATTERED) page = table[LEAST(first + 16 * WARPS, end - 1) / PAGE_TOKENS];
    if (AHEAD_RUNS) prefetch_run(cache, table, first + AHEAD_RUNS * 16 * WARPS, end);
    add_run(&b, &r, lowest - first, end - 1 - first);
    if ((first += 16 * WARPS) < end) load_run(&r, cache, keys, page, first, slice);
  }
#endif
  store_partial(partial[warp], &b, count);
  group_barrier();

  const int place = token * group_count(0) + group_id(0);
  out += OUT_AT(at), sinks += served_first + skipped;
  partials += ((size_t)(group_id(1) * group_count(0) + group_id(0)) * group_count(2) + group_id(2) - own_split) * HEADS * PARTIAL_FOURS;
  for (int item = local_id(); item < count * FOURS; item += GROUP_SIZE) {
    const int head = item / FOURS, four = item % FOURS;
    float4 sums = make_float4(0.0f, 0.0f, 0.0f, 0.0f), scales = make_float4(NO_SCORE, 0.0f, 0.0f, 0.0f), more[WARPS], more_scales[WARPS];
    UNROLLED for (int i = 0; i < WARPS; i++) more[i] = partial[i][head * PARTIAL_FOURS + four], more_scales[i] = partial[i][head * PARTIAL_FOURS + FOURS];
    merge(&sums, &scales, more, more_scales, WARPS, WARPS);
    __global float4 *to = partials + (own_split * HEADS + head) * PARTIAL_FOURS;
    if (used == 1) store_result(out, sinks, head, slice * FOURS + four, sums, scales);
    else to[four] = sums;
    if (used > 1 && four == 0) to[FOURS] = scales;
  }
  if (used == 1 || !group_arrives_last(counters + place, used, scratch)) return;
  for (int item = local_id(); item < count * FOURS; item += GROUP_SIZE) {
    __global const float4 *from = partials + item / FOURS * PARTIAL_FOURS;
    float4 sums = make_float4(0.0f, 0.0f, 0.0f, 0.0f), scales = make_float4(NO_SCORE, 0.0f, 0.0f, 0.0f);
    for (int first_split = 0; first_split < used; first_split += 8) {
      float4 more[8], more_scales[8];
      UNROLLED for (int i = 0; i < 8; i++) {
        __global const float4 *one = from + LEAST(first_split + i, used - 1) * HEADS * PARTIAL_FOURS;
        more[i] = read_fresh(one + item % FOURS), more_scales[i] = read_fresh(one + FOURS);
      }
      merge(&sums, &scales, more, more_scales, 8, used - first_split);
    }
    store_result(out, sinks, item / FOURS, slice * FOURS + item % FOURS, sums, scales);
  }
}
