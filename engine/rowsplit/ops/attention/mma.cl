// Flash attention on NVIDIA's tensor cores, from sm_80. A warp attends 16 query rows that share a KV
// head to 16 keys at a time, straight from the cache: the order of dimensions within a product is free,
// so each lane loads whole 16-byte pieces and needs no local memory. Runs of keys start at multiples
// of 16, and a run that is masked for a row changes no bit of it, so a row's result does not depend on
// its neighbours.
//
// The sums of a large head do not fit a warp's registers, so a warp makes a slice of VALUE_DIM of them, and
// the warp of each slice scores the keys for itself. A head is padded to KEY_DIM with zeros in its query.

#define KEY_DIM (CEIL_DIV(HEAD_DIM, 32) * 32)
#define SLICES (KEY_DIM / VALUE_DIM)
#define IN_HEAD(dim) (KEY_DIM == HEAD_DIM || (dim) < HEAD_DIM)
#define PIECE (VALUE_DIM % 64 ? 4 : 8)  // neighbouring dimensions of a value that one lane loads
#define WARPS (GROUP_SIZE / 32)

typedef struct {
  uint query[KEY_DIM / 16][4];
  float top[2], total[2], sums[VALUE_DIM / 8][4];
} rows;

// Loads this lane's part of its row (0) or of its row eight further (1), or zeros, and starts it afresh.
INLINE void begin_row(rows *r, const int row, __global const float *q, const float scale) {
  UNROLLED for (int k = 0; k < KEY_DIM / 16; k++) {
    const int dim = k / 2 * 32 + local_id() % 4 * 8 + k % 2 * 4;
    const float4 four = q && IN_HEAD(dim) ? *(__global const float4 *)(q + dim) : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    r->query[k][row] = half_pair(four.x * scale, four.y * scale), r->query[k][row + 2] = half_pair(four.z * scale, four.w * scale);
  }
  UNROLLED for (int i = 0; i < VALUE_DIM / 8; i++) r->sums[i][2 * row] = r->sums[i][2 * row + 1] = 0.0f;
  r->top[row] = NO_SCORE, r->total[row] = 0.0f;
}

#if QUANTIZED
// A byte with its sign flipped, under the byte 0x64, is the half 1152 + its value.
INLINE void widen_codes(uint *to, const uint codes, const uint scales) {
  UNROLLED for (int i = 0; i < 2; i++) {
    uint pair = pick_bytes(codes ^ 0x80808080u, 0x64646464u, i ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480u));
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scales));
    to[i] = pair;
  }
}

INLINE void load_codes(uint *to, __global const signed char *from, const uint scale, const int count) {
  if (count == 8) {
    const uint2 all = *(__global const uint2 *)from;
    widen_codes(to, all.x, scale * 0x10001u), widen_codes(to + 2, all.y, scale * 0x10001u);
  } else {
    widen_codes(to, *(__global const uint *)from, scale * 0x10001u);
  }
}
#define LOAD_PIECE(to, page, WHAT, token, dim, count) load_codes(to, CODES(page) + WHAT##_AT(token, dim), page[WHAT##_SCALE_AT(token, dim)], count)
#else
#define LOAD_PIECE(to, page, WHAT, token, dim, count) load_piece(to, page + WHAT##_AT(token, dim), count)
INLINE void load_piece(uint *to, __global const ushort *from, const int halves) {
  if (halves == 8) {
    const uint4 all = *(__global const uint4 *)from;
    to[0] = all.x, to[1] = all.y, to[2] = all.z, to[3] = all.w;
  } else {
    const uint2 all = *(__global const uint2 *)from;
    to[0] = all.x, to[1] = all.y;
  }
}
#endif

// Adds keys first, first + stride, ... in runs of 16, below `end`; row i sees keys lowest[i] to last[i].
INLINE void attend_keys(rows *r, const int live_rows, __global const ushort *cache, __global const int *table, int first,
                        const int end, const int stride, const int *lowest, const int *last, const int slice) {
  const int g = local_id() % 32 / 4, t = local_id() % 4;
  int page_number = first < end ? table[first / PAGE_TOKENS] : 0;
  ROLLED for (; first < end; first += stride) {
    __global const ushort *page = cache + (size_t)page_number * PAGE_HALVES + (QUANTIZED ? 0 : first % PAGE_TOKENS * HEAD_DIM);
    const int skipped = QUANTIZED ? first % PAGE_TOKENS : 0;
    page_number = table[LEAST(first + stride, end - 1) / PAGE_TOKENS];
    // Slots past the end may hold anything, a NaN too, so the last key is read in their place.
    const int final = end - 1 - first;
    uint keys[2][KEY_DIM / 8], values[4][VALUE_DIM / 16];
    UNROLLED for (int i = 0; i < KEY_DIM / 16; i++) {
      const int key = skipped + LEAST(i % 2 * 8 + g, final), dim = i / 2 * 32 + 8 * t;
      LOAD_PIECE(keys[i % 2] + i / 2 * 4, page, KEY, key, IN_HEAD(dim) ? dim : 0, 8);
    }
    UNROLLED for (int i = 0; i < VALUE_DIM / (2 * PIECE); i++) {
      const int key = skipped + LEAST(2 * t + i % 2 + i / 2 % 2 * 8, final), dim = slice * VALUE_DIM + (i / 4 * 8 + g) * PIECE;
      LOAD_PIECE(values[i % 4] + i / 4 * (PIECE / 2), page, VALUE, key, IN_HEAD(dim) ? dim : 0, PIECE);
    }

    float scores[2][4] = {{0.0f}};
    UNROLLED for (int i = 0; i < KEY_DIM / 8; i++) mma(scores[i % 2], r->query[i / 2], keys[i % 2][i & -2], keys[i % 2][i | 1]);

    uint weights[4] = {0, 0, 0, 0};
    UNROLLED for (int row = 0; row < live_rows; row++) {
      float own[4], top = r->top[row];
      UNROLLED for (int i = 0; i < 4; i++) {
        const int key = first + i / 2 * 8 + 2 * t + i % 2;
        own[i] = key <= last[row] && (!WINDOW || key >= lowest[row]) ? scores[i / 2][2 * row + i % 2] : -INFINITY;
        top = larger(top, own[i]);
      }
      top = larger(top, swap(top, 1)), top = larger(top, swap(top, 2));
      const float fade = two_to(r->top[row] - top);
      UNROLLED for (int i = 0; i < 4; i++) own[i] = two_to(own[i] - top);
      r->top[row] = top, r->total[row] = mul_add(r->total[row], fade, own[0] + own[1] + (own[2] + own[3]));
      weights[row] = half_pair(own[0], own[1]), weights[row + 2] = half_pair(own[2], own[3]);
      UNROLLED for (int i = 0; i < VALUE_DIM / 4; i++) r->sums[i / 2][2 * row + i % 2] *= fade;
    }
    UNROLLED for (int i = 0; i < VALUE_DIM / 8; i++) {
      const uint choice = i % 2 ? 0x7632 : 0x5410;
      mma(r->sums[i], weights, pick_bytes(values[0][i / 2], values[1][i / 2], choice), pick_bytes(values[2][i / 2], values[3][i / 2], choice));
    }
  }
  UNROLLED for (int row = 0; row < live_rows; row++) {
    r->total[row] += swap(r->total[row], 1);
    r->total[row] += swap(r->total[row], 2);
  }
}

// This lane's i-th four of a row's sums, of VALUE_DIM / 16, and where those lie in the slice, in fours.
INLINE float4 four_sums(const rows *r, const int row, const int i, const float factor) {
  const int first = i / 2 * 4, at = 2 * row + i % 2;
  return make_float4(r->sums[first][at] * factor, r->sums[first + 1][at] * factor, r->sums[first + 2][at] * factor, r->sums[first + 3][at] * factor);
}
INLINE int four_place(const int i) {
  const int first = i / 2 * 4;
  return (first / PIECE * 8 * PIECE + (local_id() % 4 * 2 + i % 2) * PIECE + first % PIECE) / 4;
}

#if !SHARES_CONTEXT
// Many tokens. The rows of a KV head are its (token, query head) pairs, and each warp has 16 of them.
// Where those belong to several sequences, it takes one sequence after the other. The third axis is the slice.
KERNEL attend(ATTENTION_ARGUMENTS) {
  SERVED_HEADS(group_id(0));
  // The last tokens have the most keys, so they start first.
  const int first_row = ((group_count(1) - 1 - group_id(1)) * WARPS + local_id() / 32) * 16, own_row = first_row + local_id() % 32 / 4;
  const int end_token = LEAST(token_count(step), (first_row + 15) / served + 1), slice = SLICES > 1 ? group_id(2) : 0;
  await_previous();
  launch_next();
  for (int token = first_row / served, next; token < end_token; token = next) {
    __global const int *table = TABLE_OF(token);
    for (next = token + 1; next < end_token && TABLE_OF(next) == table;) next++;
    rows r;
    int lowest[2], last[2], at[2];
    UNROLLED for (int row = 0; row < 2; row++) {
      const int own_token = (own_row + 8 * row) / served;
      last[row] = own_token >= token && own_token < next ? position_of(step, own_token) : -1;
      lowest[row] = LOWEST_KEY(last[row]);
      at[row] = own_token * pitch + (served_first + (own_row + 8 * row) % served) * HEAD_DIM;
      begin_row(&r, row, last[row] < 0 ? 0 : q + at[row], scale);
    }
    attend_keys(&r, 2, cache, table, LOWEST_KEY(position_of(step, token)) & -16, position_of(step, next - 1) + 1, 16, lowest, last, slice);
    UNROLLED for (int row = 0; row < 2; row++) {
      if (last[row] < 0) continue;
      if (SINKS) r.total[row] += two_to(sinks[served_first + (own_row + 8 * row) % served] * LOG2_E - r.top[row]);
      UNROLLED for (int i = 0; i < VALUE_DIM / 16; i++)
        if (IN_HEAD(4 * four_place(i)))
          ((__global float4 *)(out + at[row] + slice * VALUE_DIM))[four_place(i)] = four_sums(&r, row, i, 1.0f / r.total[row]);
    }
  }
}
#else
// A partial result is the slice's sums in fours, and then a four that begins with its top and total.
#define FOURS (VALUE_DIM / 4)
#define PARTIAL_FOURS (FOURS + 1)

INLINE void merge(float4 *sums, float4 *scales, const float4 more, const float4 more_scales) {
  const float top = larger(scales->x, more_scales.x), a = two_to(scales->x - top), b = two_to(more_scales.x - top);
  *sums = make_float4(mul_add(sums->x, a, more.x * b), mul_add(sums->y, a, more.y * b), mul_add(sums->z, a, more.z * b), mul_add(sums->w, a, more.w * b));
  *scales = make_float4(top, mul_add(scales->y, a, more_scales.y * b), 0.0f, 0.0f);
}

// Writes a four of a head's slice. `out` and `sinks` begin at the group's first head.
INLINE void finish(__global float *out, __global const float *sinks, const int head, const int four, const float4 sums, const float4 scales) {
  const float total = SINKS ? scales.y + two_to(sinks[head] * LOG2_E - scales.x) : scales.y;
  if (IN_HEAD(4 * four)) ((__global float4 *)(out + head * HEAD_DIM))[four] = make_float4(sums.x / total, sums.y / total, sums.z / total, sums.w / total);
}

// Few tokens. Group (share, slice of a batch of HEADS query heads, token) has a share of the context, whose
// size depends on its length alone, and its warps take runs of keys in turn. The last group merges the shares.
KERNEL attend(ATTENTION_ARGUMENTS, __global float4 *shares, __global uint *counters) {
  LOCAL_ARRAY float4 partial[WARPS][HEADS][PARTIAL_FOURS];
  LOCAL_ARRAY float scratch[1];
  const int token = group_id(2), batches = CEIL_DIV(fan_out, HEADS), skipped = group_id(1) / SLICES % batches * HEADS;
  const int slice = group_id(1) % SLICES;
  SERVED_HEADS(group_id(1) / SLICES / batches);
  const int count = LEAST(HEADS, served - skipped), warp = local_id() / 32, own_head = local_id() % 32 / 4;
  const int length = token < token_count(step) ? position_of(step, token) + 1 : 0;
  const int lowest[2] = {LOWEST_KEY(length - 1), 0}, begin = lowest[0] & -16;
  const int share = MOST(LEAST_SHARE, CEIL_DIV(length - begin, 16 * WARPS * group_count(0)) * 16 * WARPS), used = CEIL_DIV(length - begin, share);
  const bool idle = count <= 0 || group_id(0) >= used;
  __global const int *table = idle ? step : TABLE_OF(token);
  const int first = begin + group_id(0) * share + 16 * warp, end = LEAST(length, begin + (group_id(0) + 1) * share);
  launch_next();
  // The cache is warmed while the kernel before this one ends; a line that it then writes stays coherent.
  if (!idle && first < end) {
    __global const ushort *page = cache + (size_t)table[first / PAGE_TOKENS] * PAGE_HALVES + (first % PAGE_TOKENS * HEAD_DIM >> QUANTIZED);
    for (int at = local_id() % 32 * 64; at < 16 * HEAD_DIM >> QUANTIZED; at += 32 * 64)
      asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(page + at), "l"(page + (VALUE_AT(0, 0) >> QUANTIZED) + at));
  }
  await_previous();
  if (idle) return;

  const size_t at = (size_t)token * pitch + (served_first + skipped) * HEAD_DIM;
  const int last[2] = {end - 1, -1};
  rows r;
  begin_row(&r, 0, own_head < count ? q + at + own_head * HEAD_DIM : 0, scale);
  begin_row(&r, 1, 0, scale);
  attend_keys(&r, 1, cache, table, first, end, 16 * WARPS, lowest, last, slice);
  out += at + slice * VALUE_DIM, sinks += served_first + skipped;
  if (own_head < count) {
    UNROLLED for (int i = 0; i < VALUE_DIM / 16; i++) partial[warp][own_head][four_place(i)] = four_sums(&r, 0, i, 1.0f);
    if (local_id() % 4 == 0) partial[warp][own_head][FOURS] = make_float4(r.top[0], r.total[0], 0.0f, 0.0f);
  }
  group_barrier();

  const int batch = token * group_count(1) + group_id(1);
  shares += (size_t)batch * group_count(0) * HEADS * PARTIAL_FOURS;
  for (int item = local_id(); item < count * FOURS; item += GROUP_SIZE) {
    const int head = item / FOURS, four = item % FOURS;
    float4 sums = partial[0][head][four], scales = partial[0][head][FOURS];
    UNROLLED for (int other = 1; other < WARPS; other++) merge(&sums, &scales, partial[other][head][four], partial[other][head][FOURS]);
    __global float4 *to = shares + (group_id(0) * HEADS + head) * PARTIAL_FOURS;
    if (used == 1) finish(out, sinks, head, four, sums, scales);
    else to[four] = sums;
    if (used > 1 && four == 0) to[FOURS] = scales;
  }
  if (used == 1 || !arrives_last(counters + batch, used, scratch)) return;
  for (int item = local_id(); item < count * FOURS; item += GROUP_SIZE) {
    __global const float4 *from = shares + item / FOURS * PARTIAL_FOURS;
    float4 sums = make_float4(0.0f, 0.0f, 0.0f, 0.0f), scales = make_float4(NO_SCORE, 0.0f, 0.0f, 0.0f);
    for (int first_share = 0; first_share < used; first_share += 8) {
      float4 more[8], more_scales[8];
      UNROLLED for (int i = 0; i < 8; i++) {
        __global const float4 *one = from + LEAST(first_share + i, used - 1) * HEADS * PARTIAL_FOURS;
        more[i] = read_fresh(one + item % FOURS), more_scales[i] = read_fresh(one + FOURS);
      }
      UNROLLED for (int i = 0; i < 8; i++) if (first_share + i < used) merge(&sums, &scales, more[i], more_scales[i]);
    }
    finish(out, sinks, item / FOURS, item % FOURS, sums, scales);
  }
}
#endif
