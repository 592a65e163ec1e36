// Norms (where there are weights) and rotates one token's queries and keys, and writes its keys and values to
// the cache.

#define PAIRS (HEAD_DIM / 2)
#define NORM_ITEMS LEAST(HEAD_ITEMS, 16)  // work-items that share a head's sum of squares

// An attention kernel that ROTATES for itself takes the queries in local memory, and after them the keys and values, as f16.
#if ROTATES
#define ROTATED_SPACE __local
#else
#define ROTATES 0
#define ROTATED_SPACE __global
#endif

#define ROTATION_ARGUMENTS                                                                                                  \
  __global const float *raw_q, __global const float *k, __global const float *v, __global const float *q_norm,              \
      __global const float *k_norm, int norm_values, float epsilon, __global const float *frequencies, __global const float *divisors, \
      int rotated_pairs, float magnitude, int neox
#define ROTATION raw_q, k, v, q_norm, k_norm, norm_values, epsilon, frequencies, divisors, rotated_pairs, magnitude, neox

// The local memory that the functions below are given: cosines, sines, the two norms' weights, sums of squares,
// heads to quantize, and last the query factor.
#define ROTATION_FLOATS (3 * HEAD_DIM + GROUP_HEADS * (NORM_ITEMS + QUANTIZED * HEAD_DIM) + (TEMPERATURE_TOKENS > 0))

// It reads only weights, so it may come before await_previous().
INLINE void prepare_angles(__local float *memory, const int position, ROTATION_ARGUMENTS) {
  if (TEMPERATURE_TOKENS && local_id() == 0) memory[ROTATION_FLOATS - 1] = query_factor(position);
  for (int at = local_id(); q_norm && at < 2 * HEAD_DIM; at += GROUP_SIZE) memory[HEAD_DIM + at] = (at < HEAD_DIM ? q_norm : k_norm)[at % HEAD_DIM];
  for (int pair = local_id(); pair < rotated_pairs; pair += GROUP_SIZE) {
    float cosine, sine;
    turn(phase_of(position, frequencies, divisors, pair), &cosine, &sine);
    memory[pair] = cosine * magnitude, memory[PAIRS + pair] = sine * magnitude;
  }
  if (NVIDIA) group_barrier();
}

// `heads` query heads, then `kv_heads` of keys and as many of values, are numbered in one run, and the functions below
// do `count` of them from `first` on. The pointers are to the first head of each kind; `page` is in its cache.
#define RUN_ARGUMENTS                                                                                                         \
  __local float *memory, ROTATED_SPACE float *out, __global ushort *page, const int slot, const int pages, const int heads, \
      const int kv_heads, const int first, const int count, ROTATION_ARGUMENTS
#define RUN_OF_HEADS memory, out, page, slot, pages, heads, kv_heads, first, count, ROTATION
#define KV_HEAD(head) ((head) - heads - ((head) < heads + kv_heads ? 0 : kv_heads))
#define SOURCE(head) (((head) < heads ? raw_q : (head) < heads + kv_heads ? k : v) + ((head) < heads ? (head) : KV_HEAD(head)) * HEAD_DIM)
#define PAGE(head) (page + (size_t)KV_HEAD(head) * pages * PAGE_F16S)
#define SQUARES (memory + 3 * HEAD_DIM)
#define STAGED (SQUARES + GROUP_HEADS * NORM_ITEMS)
#define HAS_NORM(head) (q_norm && ((head) < heads + kv_heads || norm_values))
#define IS_APART(pair) (neox && (pair) < rotated_pairs)
#define LOW_OF(pair) (IS_APART(pair) ? (pair) : 2 * (pair))
#define HIGH_OF(pair) (LOW_OF(pair) + (IS_APART(pair) ? rotated_pairs : 1))

// Finishes and stores a pair of the run's i-th head. `a` and `b` have been scaled by the norm's factor.
INLINE void finish_pair(float a, float b, const int i, const int pair, RUN_ARGUMENTS) {
  const int head = first + i, low = LOW_OF(pair), high = HIGH_OF(pair);
  const bool is_query = head < heads, is_value = head >= heads + kv_heads;
  if (q_norm && !is_value) a *= memory[(2 - is_query) * HEAD_DIM + low], b *= memory[(2 - is_query) * HEAD_DIM + high];
  if (!is_value && pair < rotated_pairs) {
    const float turned = mul_add(a, memory[pair], -(b * memory[PAIRS + pair]));
    b = mul_add(a, memory[PAIRS + pair], b * memory[pair]), a = turned;
  }
  if (TEMPERATURE_TOKENS && is_query) a *= memory[ROTATION_FLOATS - 1], b *= memory[ROTATION_FLOATS - 1];
  out += head * HEAD_DIM;
  if (is_query) {
    out[low] = a, out[high] = b;
  } else if (QUANTIZED) {
    STAGED[i * HEAD_DIM + low] = a, STAGED[i * HEAD_DIM + high] = b;
  } else {
    PAGE(head)[is_value ? VALUE_AT(slot, low) : KEY_AT(slot, low)] = to_half(a);
    PAGE(head)[is_value ? VALUE_AT(slot, high) : KEY_AT(slot, high)] = to_half(b);
    if (ROTATES) ((ROTATED_SPACE ushort *)out)[low] = to_half(a), ((ROTATED_SPACE ushort *)out)[high] = to_half(b);
  }
}

#if NVIDIA
// A warp holds a head in its registers, so it reads the head once and passes no barrier.
#define OWN_PAIRS CEIL_DIV(PAIRS, 32)
#define HEADS_AT_ONCE (GROUP_SIZE / 32)
#define ROTATION_BATCH LEAST(MOST(1, 8 / OWN_PAIRS), CEIL_DIV(GROUP_HEADS, HEADS_AT_ONCE))
#define EACH_OWN_PAIR(j, pair) UNROLLED for (int j = 0, pair = local_id() % 32; j < OWN_PAIRS; j++, pair += 32)

INLINE void turn_heads(RUN_ARGUMENTS) {
  ROLLED for (int batch = from_lane(local_id() / 32, 0, 32); batch < count; batch += ROTATION_BATCH * HEADS_AT_ONCE) {
    // All of a batch's loads come before its stores, which might alias them.
    float lows[ROTATION_BATCH][OWN_PAIRS], highs[ROTATION_BATCH][OWN_PAIRS];
    UNROLLED for (int n = 0; n < ROTATION_BATCH; n++) {
      const int head = first + LEAST(batch + n * HEADS_AT_ONCE, count - 1);
      __global const float *x = SOURCE(head);
      EACH_OWN_PAIR(j, pair) lows[n][j] = pair < PAIRS ? x[LOW_OF(pair)] : 0.0f, highs[n][j] = pair < PAIRS ? x[HIGH_OF(pair)] : 0.0f;
    }
    float factors[ROTATION_BATCH];
    UNROLLED for (int n = 0; n < ROTATION_BATCH; n++) factors[n] = 1.0f;
    if (q_norm) {
      UNROLLED for (int n = 0; n < ROTATION_BATCH; n++) {
        float sum = 0.0f, factor;
        EACH_OWN_PAIR(j, pair) sum = mul_add(highs[n][j], highs[n][j], mul_add(lows[n][j], lows[n][j], sum));
        UNROLLED for (int mask = 16; mask; mask >>= 1) sum += swap(sum, mask);
        asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(factor) : "f"(mul_add(sum, 1.0f / HEAD_DIM, epsilon)));
        if (HAS_NORM(first + batch + n * HEADS_AT_ONCE)) factors[n] = factor;
      }
    }
    UNROLLED for (int n = 0; n < ROTATION_BATCH; n++) {
      const int i = batch + n * HEADS_AT_ONCE;
      if (i >= count) break;
      EACH_OWN_PAIR(j, pair) if (pair < PAIRS) finish_pair(lows[n][j] * factors[n], highs[n][j] * factors[n], i, pair, RUN_OF_HEADS);
    }
  }
}
#else
#define HEADS_AT_ONCE (GROUP_SIZE / HEAD_ITEMS)

INLINE void turn_heads(RUN_ARGUMENTS) {
  for (int item = local_id(); q_norm && item < count * NORM_ITEMS; item += GROUP_SIZE) {
    __global const float *x = SOURCE(first + item / NORM_ITEMS);
    float even = 0.0f, odd = 0.0f;
#pragma unroll 4
    for (int pair = item % NORM_ITEMS; pair < PAIRS; pair += NORM_ITEMS) {
      const float2 two = ((__global const float2 *)x)[pair];
      even = mul_add(two.x, two.x, even), odd = mul_add(two.y, two.y, odd);
    }
    SQUARES[item] = even + odd;
  }
  group_barrier();

  for (int i = local_id() / HEAD_ITEMS; i < count; i += HEADS_AT_ONCE) {
    __global const float *x = SOURCE(first + i);
    float factor = 1.0f;
    if (HAS_NORM(first + i)) {
      float sum = 0.0f;
      UNROLLED for (int item = 0; item < NORM_ITEMS; item++) sum += SQUARES[i * NORM_ITEMS + item];
      factor = 1.0f / root(sum / HEAD_DIM + epsilon);
    }
    for (int pair = local_id() % HEAD_ITEMS; pair < PAIRS; pair += HEAD_ITEMS)
      finish_pair(x[LOW_OF(pair)] * factor, x[HIGH_OF(pair)] * factor, i, pair, RUN_OF_HEADS);
  }
}
#endif

INLINE void rotate_heads(RUN_ARGUMENTS) {
  turn_heads(RUN_OF_HEADS);
#if QUANTIZED
  group_barrier();
  for (int item = local_id(); item < count * HEAD_BLOCKS; item += GROUP_SIZE) {
    const int head = first + item / HEAD_BLOCKS;
    if (head >= heads) quantize(PAGE(head), head >= heads + kv_heads, slot, item % HEAD_BLOCKS * BLOCK_DIMS, STAGED + item / HEAD_BLOCKS * HEAD_DIM);
  }
#endif
}
