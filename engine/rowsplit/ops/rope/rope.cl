// Norms (where there are weights) and rotates queries and keys, and writes keys and values to the cache.
//
// A session's query, key and value heads are numbered in one run, and group (i, token) has GROUP_HEADS
// of them. Angles are 32-bit fractions of a turn, so they wrap exactly at any position.

#define PAIRS (HEAD_DIM / 2)
#define NORM_ITEMS LEAST(HEAD_ITEMS, 16)  // work-items that share a head's sum of squares

#if QUANTIZED
// Writes the block of a key or a value that begins at dimension `first`.
INLINE void quantize(__global ushort *page, const bool is_value, const int slot, const int first, __local const float *head) {
  const int end = LEAST(first + BLOCK_DIMS, HEAD_DIM);
  float most = 0.0f, poison = 0.0f;
  for (int dim = first; dim < end; dim++) most = larger(most, larger(head[dim], -head[dim])), poison += head[dim] * 0.0f;
  const float scale = most / 127.0f, inverse = 1.0f / larger(scale, 1e-30f);
  // A byte cannot be a NaN, so the scale carries it on.
  page[is_value ? VALUE_SCALE_AT(slot, first) : KEY_SCALE_AT(slot, first)] = to_half(scale + poison);
  for (int dim = first; dim < end; dim++)
    ((__global uchar *)page)[is_value ? VALUE_AT(slot, dim) : KEY_AT(slot, dim)] = (uchar)as_uint(head[dim] * inverse + ROUNDER);
}
#endif

INLINE void turn(const uint phase, float *cosine, float *sine) {
  const uint quadrant = (phase + 0x20000000u) >> 30;
  const float x = (float)(int)(phase - (quadrant << 30)) * 1.46291808e-9f, xx = x * x;
  const float s = x * mul_add(xx, mul_add(xx, mul_add(xx, mul_add(xx, 1.0f / 362880, -1.0f / 5040), 1.0f / 120), -1.0f / 6), 1.0f);
  const float c = mul_add(xx, mul_add(xx, mul_add(xx, mul_add(xx, 1.0f / 40320, -1.0f / 720), 1.0f / 24), -0.5f), 1.0f);
  *cosine = quadrant == 0 ? c : quadrant == 1 ? -s : quadrant == 2 ? -c : s;
  *sine = quadrant == 0 ? s : quadrant == 1 ? c : quadrant == 2 ? -s : -c;
}

KERNEL rope(__global float *out, __global const float *q, __global const float *k, __global const float *v, __global ushort *cache,
            __global const float *q_norm, __global const float *k_norm, int norm_values, float epsilon, __global const float *turns,
            __global const float *divisors, int rotated_pairs, float magnitude, int halved, int first_head, int heads,
            int first_kv_head, int kv_heads, int q_pitch, int kv_pitch, int pages, int window, __global const int *step) {
  LOCAL_ARRAY float cosines[PAIRS], sines[PAIRS], squares[GROUP_HEADS][NORM_ITEMS];
#if QUANTIZED
  LOCAL_ARRAY float staged[GROUP_HEADS][HEAD_DIM];
#endif
  const int token = group_id(1), first = group_id(0) * GROUP_HEADS, count = LEAST(GROUP_HEADS, heads + 2 * kv_heads - first);
  launch_next();
  if (token >= token_count(step)) {
    await_previous();
    return;
  }
  const int position = position_of(step, token), slot = position % PAGE_TOKENS;
  cache += (size_t)(window ? window_pages_of(step, token) : pages_of(step, token))[position / PAGE_TOKENS] * PAGE_HALVES;
  for (int pair = local_id(); pair < rotated_pairs; pair += GROUP_SIZE) {
    float cosine, sine;
    turn(position * (uint)((divisors ? turns[pair] / divisors[pair] : turns[pair]) * 4294967296.0f), &cosine, &sine);
    cosines[pair] = cosine * magnitude, sines[pair] = sine * magnitude;
  }
  await_previous();

  const size_t q_at = (size_t)token * q_pitch + first_head * HEAD_DIM, kv_at = (size_t)token * kv_pitch + first_kv_head * HEAD_DIM;
#define SOURCE(head) \
  ((head) < heads ? q + q_at + (head) * HEAD_DIM : ((head) < heads + kv_heads ? k : v) + kv_at + ((head) - heads) % kv_heads * HEAD_DIM)
#define PAGE(head) (cache + (size_t)(((head) - heads) % kv_heads) * pages * PAGE_HALVES)
  for (int item = local_id(); q_norm && item < count * NORM_ITEMS; item += GROUP_SIZE) {
    __global const float *x = SOURCE(first + item / NORM_ITEMS);
    float even = 0.0f, odd = 0.0f;
#pragma unroll 4
    for (int pair = item % NORM_ITEMS; pair < PAIRS; pair += NORM_ITEMS) {
      const float2 two = ((__global const float2 *)x)[pair];
      even = mul_add(two.x, two.x, even), odd = mul_add(two.y, two.y, odd);
    }
    squares[item / NORM_ITEMS][item % NORM_ITEMS] = even + odd;
  }
  group_barrier();

  for (int i = local_id() / HEAD_ITEMS; i < count; i += GROUP_SIZE / HEAD_ITEMS) {
    const int head = first + i;
    const bool is_query = head < heads, is_value = head >= heads + kv_heads;
    __global const float *x = SOURCE(head), *norm = is_value ? 0 : is_query ? q_norm : k_norm;
    __global ushort *page = is_query ? cache : PAGE(head);
    float factor = 1.0f;
    if (is_value ? norm_values != 0 : norm != 0) {
      float sum = 0.0f;
      UNROLLED for (int item = 0; item < NORM_ITEMS; item++) sum += squares[i][item];
      factor = 1.0f / root(sum / HEAD_DIM + epsilon);
    }
    for (int pair = local_id() % HEAD_ITEMS; pair < PAIRS; pair += HEAD_ITEMS) {
      const bool apart = halved && pair < rotated_pairs;
      const int low = apart ? pair : 2 * pair, high = low + (apart ? rotated_pairs : 1);
      float a = x[low] * factor, b = x[high] * factor;
      if (norm) a *= norm[low], b *= norm[high];
      if (!is_value && pair < rotated_pairs) {
        const float turned = mul_add(a, cosines[pair], -(b * sines[pair]));
        b = mul_add(a, sines[pair], b * cosines[pair]), a = turned;
      }
      if (is_query) out[q_at + head * HEAD_DIM + low] = a, out[q_at + head * HEAD_DIM + high] = b;
#if QUANTIZED
      else staged[i][low] = a, staged[i][high] = b;
#else
      else if (is_value) page[VALUE_AT(slot, low)] = to_half(a), page[VALUE_AT(slot, high)] = to_half(b);
      else page[KEY_AT(slot, low)] = to_half(a), page[KEY_AT(slot, high)] = to_half(b);
#endif
    }
  }
#if QUANTIZED
  group_barrier();
  for (int item = local_id(); item < count * HEAD_BLOCKS; item += GROUP_SIZE) {
    const int head = first + item / HEAD_BLOCKS;
    if (head >= heads) quantize(PAGE(head), head >= heads + kv_heads, slot, item % HEAD_BLOCKS * BLOCK_DIMS, staged[item / HEAD_BLOCKS]);
  }
#endif
}
