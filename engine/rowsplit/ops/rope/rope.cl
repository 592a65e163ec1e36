// Norms (where there are weights) and rotates queries and keys, and writes keys and values to the cache.
//
// A session's query, key and value heads are numbered in one run, and group (i, token) has GROUP_HEADS
// of them. Angles are 32-bit fractions of a turn, so they wrap exactly at any position.

#define PAIRS (HEAD_DIM / 2)

INLINE void turn(const uint phase, float *cosine, float *sine) {
  const uint quadrant = (phase + 0x20000000u) >> 30;
  const float x = (float)(int)(phase - (quadrant << 30)) * 1.46291808e-9f, xx = x * x;
  const float s = x * mul_add(xx, mul_add(xx, mul_add(xx, mul_add(xx, 1.0f / 362880, -1.0f / 5040), 1.0f / 120), -1.0f / 6), 1.0f);
  const float c = mul_add(xx, mul_add(xx, mul_add(xx, mul_add(xx, 1.0f / 40320, -1.0f / 720), 1.0f / 24), -0.5f), 1.0f);
  *cosine = quadrant == 0 ? c : quadrant == 1 ? -s : quadrant == 2 ? -c : s;
  *sine = quadrant == 0 ? s : quadrant == 1 ? c : quadrant == 2 ? -s : -c;
}

KERNEL rope(__global float *out, __global const float *q, __global const float *k, __global const float *v, __global ushort *cache,
            __global const float *q_norm, __global const float *k_norm, float epsilon, __global const float *turns,
            __global const float *divisors, int rotated_pairs, float magnitude, int halved, int first_head, int heads,
            int first_kv_head, int kv_heads, int q_pitch, int kv_pitch, int pages, __global const int *step) {
  LOCAL_ARRAY float cosines[PAIRS], sines[PAIRS], factors[GROUP_HEADS];
  const int token = group_id(1), first = group_id(0) * GROUP_HEADS, count = LEAST(GROUP_HEADS, heads + 2 * kv_heads - first);
  launch_next();
  if (token >= token_count(step)) {
    await_previous();
    return;
  }
  const int position = position_of(step, token), slot = position % PAGE_TOKENS;
  cache += (size_t)pages_of(step, token)[position / PAGE_TOKENS] * PAGE_HALVES;
  for (int pair = local_id(); pair < rotated_pairs; pair += GROUP_SIZE) {
    float cosine, sine;
    turn(position * (uint)((divisors ? turns[pair] / divisors[pair] : turns[pair]) * 4294967296.0f), &cosine, &sine);
    cosines[pair] = cosine * magnitude, sines[pair] = sine * magnitude;
  }
  await_previous();

  const size_t q_at = (size_t)token * q_pitch + first_head * HEAD_DIM, kv_at = (size_t)token * kv_pitch + first_kv_head * HEAD_DIM;
#define SOURCE(head) \
  ((head) < heads ? q + q_at + (head) * HEAD_DIM : ((head) < heads + kv_heads ? k : v) + kv_at + ((head) - heads) % kv_heads * HEAD_DIM)
  for (int i = local_id(); q_norm && i < count; i += GROUP_SIZE) {
    __global const float *x = SOURCE(first + i);
    float even = 0.0f, odd = 0.0f;
#pragma unroll 16
    for (int pair = 0; pair < PAIRS; pair++) {
      const float2 two = ((__global const float2 *)x)[pair];
      even = mul_add(two.x, two.x, even), odd = mul_add(two.y, two.y, odd);
    }
    factors[i] = 1.0f / root((even + odd) / HEAD_DIM + epsilon);
  }
  group_barrier();

  for (int i = local_id() / HEAD_ITEMS; i < count; i += GROUP_SIZE / HEAD_ITEMS) {
    const int head = first + i;
    const bool is_query = head < heads, is_value = head >= heads + kv_heads;
    __global const float *x = SOURCE(head), *norm = is_value ? 0 : is_query ? q_norm : k_norm;
    __global ushort *page = cache + (is_query ? 0 : (size_t)((head - heads) % kv_heads) * pages * PAGE_HALVES);
    for (int pair = local_id() % HEAD_ITEMS; pair < PAIRS; pair += HEAD_ITEMS) {
      const bool apart = halved && pair < rotated_pairs;
      const int low = apart ? pair : 2 * pair, high = low + (apart ? rotated_pairs : 1);
      float a = x[low], b = x[high];
      if (norm) a = a * factors[i] * norm[low], b = b * factors[i] * norm[high];
      if (!is_value && pair < rotated_pairs) {
        const float turned = mul_add(a, cosines[pair], -(b * sines[pair]));
        b = mul_add(a, sines[pair], b * cosines[pair]), a = turned;
      }
      if (is_query) out[q_at + head * HEAD_DIM + low] = a, out[q_at + head * HEAD_DIM + high] = b;
      else if (is_value) page[VALUE_AT(slot, low)] = to_half(a), page[VALUE_AT(slot, high)] = to_half(b);
      else page[KEY_AT(slot, low)] = to_half(a), page[KEY_AT(slot, high)] = to_half(b);
    }
  }
}
