// Chooses each token's USED best experts, and writes their numbers and then their weights. A whole work-group
// has a token. The choice uses only comparisons and exactly rounded arithmetic, so unlike devices make the same one.

#define GROUP_EXPERTS (EXPERTS / GROUPS)

// Devices round exp, log, roots and division in their own ways, so these take series and Newton's steps instead.
// This is for an x from 1 to 2.
INLINE float inverse_of(const float x) {
  float inverse = mul_add(x, -8.0f / 17.0f, 24.0f / 17.0f);
  UNROLLED for (int i = 0; i < 3; i++) inverse = mul_add(inverse, mul_add(-x, inverse, 1.0f), inverse);
  return inverse;
}

// The sigmoid, or else the root of log(1 + e^x).
INLINE float own_weight(const float x) {
  const float small = exp2_by_series(LOG2_E * (x < 0.0f ? x : -x));
  if (SIGMOID) return (x < 0.0f ? small : 1.0f) * inverse_of(1.0f + small);
  // log(1 + small) is 2 atanh(z).
  const float z = 0.5f * small * inverse_of(mul_add(small, 0.5f, 1.0f)), terms[7] = {2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
  float series = 0.0f;
  UNROLLED for (int i = 0; i < 7; i++) series = mul_add(series, z * z, terms[i]);
  const float softplus = mul_add(series, z, x < 0.0f ? 0.0f : x);
  float inverse_root = as_float(0x5f3759dfu - (as_uint(softplus) >> 1));
  UNROLLED for (int i = 0; i < 3; i++) inverse_root *= mul_add(-0.5f * softplus * inverse_root, inverse_root, 1.5f);
  return softplus * inverse_root;
}

// How many of the scores are better than number `own`. Of equal ones the first is the best.
INLINE int rank_of(__local const float *scores, const int count, const int own) {
  const float score = scores[own];
  int rank = 0;
#pragma unroll 32
  for (int other = 0; other < count; other++) rank += (scores[other] > score) | (scores[other] == score & other < own);
  return rank;
}

#define ROUTE_ARGUMENTS                                                                                                  \
  __global float *route_out, int route_pitch, __global const float *logits, int logits_pitch, __global const float *expert_scales, \
      __global const float *choice_bias, __global const float *ids, __global const float *table, float route_factor
#define ROUTE route_out, route_pitch, logits, logits_pitch, expert_scales, choice_bias, ids, table, route_factor

// Experts are first ranked within runs of 32, and the best of each run are the candidates.
#define RUNS CEIL_DIV(EXPERTS, 32)
#define RUN_CANDIDATES LEAST(USED, 32)
#define CANDIDATES (RUNS * RUN_CANDIDATES)

// `best` and `chosen` are the chosen experts' scores and numbers, best first.
typedef struct {
  float scores[32 * RUNS], merits[GROUPS], candidate_scores[CANDIDATES], best[USED];
  int candidates[CANDIDATES], chosen[USED];
} ranking;

// It ends with a barrier.
INLINE void rank_experts(__local ranking *r, const int token, ROUTE_ARGUMENTS) {
  __local float *scores = r->scores;
  logits += (size_t)token * logits_pitch;
  for (int expert = local_id(); expert < 32 * RUNS; expert += GROUP_SIZE) {
    const float score = expert >= EXPERTS ? -INFINITY : !SOFTMAX ? own_weight(logits[expert]) + (choice_bias ? choice_bias[expert] : 0.0f) : logits[expert];
    scores[expert] = score == score ? score : INFINITY;  // A NaN ranks first, and then spoils the weights as it should.
  }
  group_barrier();
#if USED_GROUPS < GROUPS
  __local float *merits = r->merits;
  for (int group = local_id(); group < GROUPS; group += GROUP_SIZE) {
    float first = -INFINITY, second = -INFINITY;
    for (int i = 0; i < GROUP_EXPERTS; i++) {
      const float score = scores[group * GROUP_EXPERTS + i];
      second = MOST(second, LEAST(first, score)), first = MOST(first, score);
    }
    merits[group] = !SOFTMAX ? first + second : first;
  }
  group_barrier();
  for (int expert = local_id(); expert < EXPERTS; expert += GROUP_SIZE)
    if (rank_of(merits, GROUPS, expert / GROUP_EXPERTS) >= USED_GROUPS) scores[expert] = -INFINITY;
  group_barrier();
#endif
#if !IDS_PITCH
  for (int expert = local_id(); expert < 32 * RUNS; expert += GROUP_SIZE) {
    const int rank = rank_of(scores + (expert & -32), 32, expert % 32), at = expert / 32 * RUN_CANDIDATES + rank;
    if (rank < RUN_CANDIDATES) r->candidate_scores[at] = scores[expert], r->candidates[at] = expert;
  }
  group_barrier();
#endif
  for (int item = local_id(); item < (IDS_PITCH ? USED : CANDIDATES); item += GROUP_SIZE) {
    const int listed = IDS_PITCH ? (int)table[MOST((int)ids[(size_t)token * IDS_PITCH], 0) * USED + item] : r->candidates[item];
    const int expert = MOST(0, LEAST(listed, EXPERTS - 1)), rank = IDS_PITCH ? item : rank_of(r->candidate_scores, CANDIDATES, item);
    if (rank < USED) r->best[rank] = !SOFTMAX ? own_weight(logits[expert]) : scores[expert], r->chosen[rank] = expert;
  }
  group_barrier();
}

INLINE void store_routing(__local const ranking *r, const int token, ROUTE_ARGUMENTS) {
  __local const float *best = r->best;
  __global float *out = route_out + (size_t)token * route_pitch;
  logits += (size_t)token * logits_pitch;
#define WEIGHT(value) (!SOFTMAX ? (value) : fast_exp2(((value) - best[0]) * LOG2_E))
  for (int slot = local_id(); slot < USED; slot += GROUP_SIZE) {
    float total = SOFTMAX ? 0.0f : NORMALIZED ? 1e-20f : 1.0f;
    if (NORMALIZED) for (int other = 0; other < USED; other++) total += WEIGHT(best[other]);
    else if (SOFTMAX) for (int expert = 0; expert < EXPERTS; expert++) total += WEIGHT(logits[expert]);
    const float weight = WEIGHT(best[slot]) / total * route_factor;
    out[slot] = r->chosen[slot], out[USED + slot] = expert_scales ? weight * expert_scales[r->chosen[slot]] : weight;
  }
}
