// Norms (where there are weights) and rotates one token's queries and keys, and writes its keys and values to
// the cache.

#define PAIRS (HEAD_DIM / 2)
#define NORM_ITEMS LEAST(HEAD_ITEMS, 16)  // work-items that share a head's sum of squares
#define HEADS_AT_ONCE (GROUP_SIZE / HEAD_ITEMS)
#define ROTATION_BATCH (GROUP_SIZE == 1 ? 1 : LEAST(6, CEIL_DIV(GROUP_HEADS, HEADS_AT_ONCE)))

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
}

// `heads` query heads, then `kv_heads` of keys and as many of values, are numbered in one run, and this does
// `count` of them from `first` on. The pointers are to the first head of each kind; `page` is in its cache.
INLINE void rotate_heads(__local float *memory, __global float *out, __global ushort *page, const int slot, const int pages,
                         const int heads, const int kv_heads, const int first, const int count, ROTATION_ARGUMENTS) {
  __local float *squares = memory + 3 * HEAD_DIM, *staged = squares + GROUP_HEADS * NORM_ITEMS;
#define KV_HEAD(head) ((head) - heads - ((head) < heads + kv_heads ? 0 : kv_heads))
#define SOURCE(head) ((head) < heads ? raw_q + (head) * HEAD_DIM : ((head) < heads + kv_heads ? k : v) + KV_HEAD(head) * HEAD_DIM)
#define PAGE(head) (page + (size_t)KV_HEAD(head) * pages * PAGE_F16S)
  for (int item = local_id(); q_norm && item < count * NORM_ITEMS; item += GROUP_SIZE) {
    __global const float *x = SOURCE(first + item / NORM_ITEMS);
    float even = 0.0f, odd = 0.0f;
#pragma unroll 4
    for (int pair = item % NORM_ITEMS; pair < PAIRS; pair += NORM_ITEMS) {
      const float2 two = ((__global const float2 *)x)[pair];
      even = mul_add(two.x, two.x, even), odd = mul_add(two.y, two.y, odd);
    }
    squares[item] = even + odd;
  }
  group_barrier();

  for (int batch = local_id() / HEAD_ITEMS; batch < count; batch += ROTATION_BATCH * HEADS_AT_ONCE) {
    float factors[ROTATION_BATCH];
    UNROLLED for (int n = 0; n < ROTATION_BATCH; n++) {
      const int i = LEAST(batch + n * HEADS_AT_ONCE, count - 1);
      factors[n] = 1.0f;
      if (!q_norm || (first + i >= heads + kv_heads && !norm_values)) continue;
      float sum = 0.0f;
      UNROLLED for (int item = 0; item < NORM_ITEMS; item++) sum += squares[i * NORM_ITEMS + item];
      factors[n] = 1.0f / root(sum / HEAD_DIM + epsilon);
    }
    for (int pair = local_id() % HEAD_ITEMS; pair < PAIRS; pair += HEAD_ITEMS) {
      const bool apart = neox && pair < rotated_pairs;
      const int low = apart ? pair : 2 * pair, high = low + (apart ? rotated_pairs : 1);
      // All of a batch's loads come before its stores, which might alias them.
      float lows[ROTATION_BATCH], highs[ROTATION_BATCH];
      UNROLLED for (int n = 0; n < ROTATION_BATCH; n++) {
        __global const float *x = SOURCE(first + LEAST(batch + n * HEADS_AT_ONCE, count - 1));
        lows[n] = x[low], highs[n] = x[high];
      }
      UNROLLED for (int n = 0; n < ROTATION_BATCH; n++) {
        const int i = batch + n * HEADS_AT_ONCE, head = first + i;
        if (i >= count) break;
        const bool is_query = head < heads, is_value = head >= heads + kv_heads;
        float a = lows[n] * factors[n], b = highs[n] * factors[n];
        if (q_norm && !is_value) a *= memory[(2 - is_query) * HEAD_DIM + low], b *= memory[(2 - is_query) * HEAD_DIM + high];
        if (!is_value && pair < rotated_pairs) {
          const float turned = mul_add(a, memory[pair], -(b * memory[PAIRS + pair]));
          b = mul_add(a, memory[PAIRS + pair], b * memory[pair]), a = turned;
        }
        if (TEMPERATURE_TOKENS && is_query) a *= memory[ROTATION_FLOATS - 1], b *= memory[ROTATION_FLOATS - 1];
        if (is_query) out[head * HEAD_DIM + low] = a, out[head * HEAD_DIM + high] = b;
        else if (QUANTIZED) staged[i * HEAD_DIM + low] = a, staged[i * HEAD_DIM + high] = b;
        else if (is_value) PAGE(head)[VALUE_AT(slot, low)] = to_half(a), PAGE(head)[VALUE_AT(slot, high)] = to_half(b);
        else PAGE(head)[KEY_AT(slot, low)] = to_half(a), PAGE(head)[KEY_AT(slot, high)] = to_half(b);
      }
    }
  }
#if QUANTIZED
  group_barrier();
  for (int item = local_id(); item < count * HEAD_BLOCKS; item += GROUP_SIZE) {
    const int head = first + item / HEAD_BLOCKS;
    if (head >= heads) quantize(PAGE(head), head >= heads + kv_heads, slot, item % HEAD_BLOCKS * BLOCK_DIMS, staged + item / HEAD_BLOCKS * HEAD_DIM);
  }
#endif
}
