// A matrix's columns do not depend on each other. Group (head, run of COLUMNS columns, span) keeps its columns
// in registers for the whole span; PARTS neighbouring work-items share one, taking its rows in fours by turns.
// Inputs come through local memory, CHUNK tokens at a time.

#define COLUMNS (GROUP_SIZE / PARTS)
#define OWN_FOURS (HEAD_DIM / 4 / PARTS)
#define CHUNK (HEAD_DIM > 128 ? 8 : 16)

INLINE float column_sum(const float *sums) {
  float sum = sums[0] + sums[1] + (sums[2] + sums[3]);
#if PARTS > 1
  UNROLLED for (int mask = 1; mask < PARTS; mask *= 2) sum += swap(sum, mask);
#endif
  return sum;
}

INLINE void add_products(float *sums, const float4 a, const float4 b) {
  sums[0] = mul_add(a.x, b.x, sums[0]), sums[1] = mul_add(a.y, b.y, sums[1]);
  sums[2] = mul_add(a.z, b.z, sums[2]), sums[3] = mul_add(a.w, b.w, sums[3]);
}

KERNEL delta_rule(DELTA_ARGUMENTS) {
  LOCAL_ARRAY float4 queries[CHUNK][HEAD_DIM / 4], keys[CHUNK][HEAD_DIM / 4];
  LOCAL_ARRAY float values[CHUNK][COLUMNS], decays[CHUNK], moves[CHUNK];
  const int head = first_head + group_id(0), column = local_id() / PARTS, part = local_id() % PARTS;
  launch_next();
  if (group_id(2) >= span_count(step)) {
    if (!group_id(2)) await_previous();
    return;
  }
  const span s = span_at(step, group_id(2));
  const float rate = rates[head], bias = biases[head];
  const size_t at = (size_t)s.first * pitch + head * HEAD_DIM + group_id(1) * COLUMNS;
  out += at, v += at, qk += (size_t)s.first * qk_pitch + head / key_run % key_heads * HEAD_DIM;
  alpha += (size_t)s.first * gate_pitch + head, beta += (size_t)s.first * gate_pitch + head;
  recurrent += (size_t)group_id(0) * slots * MATRIX_FLOATS + group_id(1) * COLUMNS * HEAD_DIM;
#define KEPT(slot, i) ((__global float4 *)(recurrent + (size_t)(slot) * MATRIX_FLOATS))[(i) * GROUP_SIZE + local_id()]
  // An earlier step wrote the state, so it is fetched while the kernel before this one still runs.
  float4 own[OWN_FOURS];
  UNROLLED for (int i = 0; i < OWN_FOURS; i++) own[i] = s.source < 0 ? make_float4(0.0f, 0.0f, 0.0f, 0.0f) : KEPT(s.source, i);
  await_previous();

  for (int first = 0; first < s.count; first += CHUNK) {
    const int count = LEAST(CHUNK, s.count - first);
    group_barrier();
#pragma unroll 4
    for (int item = local_id(); item < count * (HEAD_DIM / 4); item += GROUP_SIZE) {
      const int token = item / (HEAD_DIM / 4), four = item % (HEAD_DIM / 4);
      __global const float4 *from = (__global const float4 *)(qk + (size_t)(first + token) * qk_pitch) + four;
      queries[token][four] = from[0], keys[token][four] = from[key_heads * (HEAD_DIM / 4)];
    }
    for (int item = local_id(); item < count * COLUMNS; item += GROUP_SIZE)
      values[item / COLUMNS][item % COLUMNS] = v[(size_t)(first + item / COLUMNS) * pitch + item % COLUMNS];
    for (int token = local_id(); token < count; token += GROUP_SIZE) {
      const float a = alpha[(first + token) * gate_pitch], b = beta[(first + token) * gate_pitch];
      decays[token] = decay_of(a + bias, rate), moves[token] = beta_of(b);
    }
    group_barrier();

    for (int token = 0; token < count; token++) {
      float known[4] = {0.0f}, answer[4] = {0.0f};
      UNROLLED for (int i = 0; i < OWN_FOURS; i++) add_products(known, own[i], keys[token][i * PARTS + part]);
      const float decay = decays[token], change = (values[token][column] - decay * column_sum(known)) * moves[token];
      UNROLLED for (int i = 0; i < OWN_FOURS; i++) {
        const float4 key = keys[token][i * PARTS + part];
        own[i] = make_float4(mul_add(key.x, change, own[i].x * decay), mul_add(key.y, change, own[i].y * decay),
                             mul_add(key.z, change, own[i].z * decay), mul_add(key.w, change, own[i].w * decay));
        add_products(answer, own[i], queries[token][i * PARTS + part]);
      }
      const float result = column_sum(answer) * scale;
      if (part == 0) out[(size_t)(first + token) * pitch + column] = result;
      const int snapshot = first + token + 1 - s.snapshot_tokens;
      if ((uint)snapshot < (uint)s.snapshots) {
        const int slot = snapshot_slot(s, snapshot);
        UNROLLED for (int i = 0; i < OWN_FOURS; i++) KEPT(slot, i) = own[i];
      }
    }
  }
  UNROLLED for (int i = 0; i < OWN_FOURS; i++) KEPT(s.target, i) = own[i];
}
