// Draws a token from each row of logits. step_metadata.py lays out `sample_params`.
//
// `edit_logits` is shared among many groups. It applies the edits and the mask, and finds the peak of each block
// of tokens. In `sample` one group has a whole row, so it reads only the blocks whose peaks show that they matter.
//
// Nothing is sorted. A token's depth is how far its tempered logit lies below the best, in fixed point,
// and each filter is a greatest depth, found from two histograms of integers. The draw is the token that
// is best after Gumbel noise, so it depends neither on the order of a sum nor on the rest of the batch.

#define SAMPLING_WORDS 12
#define BINS 2048
#define DEPTH_STEPS 131072.0f  // per nat, which puts the last depth 32 nats down
#define DEEPEST (BINS * BINS - 1)
#define OWN_BINS (BINS / SCANNERS)
#define SCANNERS LEAST(GROUP_SIZE, 64)
#define WEIGHTLESS ((int)(22 * DEPTH_STEPS))  // deeper than this, a chance times 2^30 rounds to 0
#define LOADS (GROUP_SIZE == 1 ? 1 : 4)       // in flight together
#define RUN (GROUP_SIZE == 1024 ? 8 : 32)     // neighbouring logits whose peak one work-item finds
#define SAMPLE_ARGUMENTS                                                                                                  \
  __global float *out, int out_pitch, __global float *logits, int pitch, int vocab, __global const float *suppressed, \
      int suppressed_count, __global float *all_peaks, __global const int *sample_params

// Runs the statements with `token` and `depth` for each of this work-item's tokens up to the depth `deepest`, in
// rising order.
#define FOR_TOKENS(deepest, statements)                                                                  \
  for (int start = 4 * local_id(); start < vocab; start += LOADS * 4 * GROUP_SIZE) {                     \
    float4 fours[LOADS];                                                                                 \
    bool wanted_fours[LOADS];                                                                            \
    UNROLLED for (int load = 0; load < LOADS; load++) {                                                  \
      const int first = start + load * 4 * GROUP_SIZE;                                                   \
      wanted_fours[load] = first < vocab && depth_of(peaks[first / BLOCK], best, steps) <= (deepest);    \
      fours[load] = wanted_fours[load] ? *(__global const float4 *)(logits + first) : make_float4(0.0f, 0.0f, 0.0f, 0.0f); \
    }                                                                                                    \
    UNROLLED for (int load = 0; load < LOADS; load++) {                                                  \
      if (!wanted_fours[load]) continue;                                                                 \
      const float each[4] = {fours[load].x, fours[load].y, fours[load].z, fours[load].w};                \
      UNROLLED for (int i = 0; i < 4; i++) {                                                             \
        const int token = start + load * 4 * GROUP_SIZE + i, depth = depth_of(each[i], best, steps);     \
        if (token < vocab && depth <= (deepest)) { statements; }                                         \
      }                                                                                                  \
    }                                                                                                    \
  }

INLINE int depth_of(const float logit, const float best, const float steps) { return (int)LEAST((best - logit) * steps, DEEPEST + 1.0f); }
INLINE float chance_at(const int depth) { return fast_exp2(depth * (-LOG2_E / DEPTH_STEPS)); }

INLINE uint mixed(uint bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

// The lowest token among those with the highest score.
INLINE int group_best(const float score, const int token, __local float *scratch) {
  const float best = group_most(score, scratch);
  return (int)-group_most(score == best ? (float)-token : -INFINITY, scratch);
}

// The least depth, up to `limit`, at which the tokens so far weigh `wanted`. A token weighs 1 if `unit`
// is 0, and else its chance times `unit`.
INLINE int depth_holding(__global const float *logits, __local const float *peaks, const int vocab, const float best, const float steps,
                         const int limit, const float unit, uint wanted, __local uint *bins) {
  int found = 0;
  for (int shift = 11; shift >= 0; shift -= 11) {
    group_barrier();
    for (int bin = local_id(); bin < BINS; bin += GROUP_SIZE) bins[bin] = 0;
    group_barrier();
    const int deepest = LEAST(LEAST(limit, unit != 0.0f ? WEIGHTLESS : DEEPEST), shift ? DEEPEST : found * BINS + BINS - 1);
    FOR_TOKENS(deepest, if (shift || depth / BINS == found) {
      const uint weight = unit != 0.0f ? (uint)mul_add(chance_at(depth), unit, 0.5f) : 1u;
      if (GROUP_SIZE == 1) bins[depth >> shift & (BINS - 1)] += weight;
      else atomic_add(bins + (depth >> shift & (BINS - 1)), weight);
    })
    group_barrier();
    if (local_id() < SCANNERS) {
      uint sum = 0;
      for (int i = 0; i < OWN_BINS; i++) sum += bins[local_id() * OWN_BINS + (i + local_id()) % OWN_BINS];
      bins[BINS + local_id()] = sum;
    }
    group_barrier();
    int bin = 0;
    while (bin < BINS - OWN_BINS && bins[BINS + bin / OWN_BINS] < wanted) wanted -= bins[BINS + bin / OWN_BINS], bin += OWN_BINS;
    while (bin < BINS - 1 && bins[bin] < wanted) wanted -= bins[bin++];
    found = found * BINS + bin;
  }
  return LEAST(found, limit);
}

// Group (part, row) has PART tokens of a row. A peak is infinite if its block holds a NaN.
KERNEL edit_logits(SAMPLE_ARGUMENTS) {
  LOCAL_ARRAY float run_peaks[PART / RUN];
  const int row = group_id(1), first = group_id(0) * PART;
  launch_next();
  if (row >= output_count(sample_params)) {
    if (!row) await_previous();
    return;
  }
  __global const int *draw = sample_params + HEADER_WORDS + row * SAMPLING_WORDS, *edits = sample_params + draw[6];
  const int edit_count = draw[7], mask_at = draw[8], logits_row = draw[9];
  await_previous();
  // A row that names no logits keeps its token. It goes through the barriers, since a return here crashes PoCL 7.
  const int end = logits_row < 0 ? first : LEAST(first + PART, vocab);
  logits += (size_t)MOST(logits_row, 0) * pitch;

  for (int i = local_id(); i < suppressed_count; i += GROUP_SIZE) {
    const int token = (int)suppressed[i];
    if (token >= first && token < end) logits[token] += -INFINITY;
  }
  group_barrier();
  for (int i = local_id(); i < edit_count; i += GROUP_SIZE) {
    if (edits[i] < first || edits[i] >= end) continue;
    const float logit = logits[edits[i]], penalty = as_float((uint)edits[edit_count + i]);
    logits[edits[i]] = (logit > 0.0f ? logit / penalty : logit * penalty) + as_float((uint)edits[2 * edit_count + i]);
  }
  group_barrier();
  // Adding -inf leaves a NaN or +inf as a NaN, so a mask does not hide one.
  for (int token = first + local_id(); mask_at && token < end; token += GROUP_SIZE)
    if (!(sample_params[mask_at + token / 32] >> token % 32 & 1)) logits[token] += -INFINITY;
  group_barrier();

  for (int run = local_id(); run < PART / RUN; run += GROUP_SIZE) {
    float peak = -INFINITY;
    UNROLLED for (int quad = 0; quad < RUN / 4; quad++) {
      const int at = first + RUN * run + 4 * quad;
      const float4 four = *(__global const float4 *)(logits + (at < end ? at : 0));
      const float each[4] = {four.x, four.y, four.z, four.w};
      UNROLLED for (int i = 0; i < 4; i++) {
        const float logit = at + i >= end ? -INFINITY : each[i] < INFINITY ? each[i] : INFINITY;
        peak = MOST(peak, logit);
      }
    }
    run_peaks[run] = peak;
  }
  group_barrier();
  for (int block = local_id(); block < PART / BLOCK; block += GROUP_SIZE) {
    float peak = -INFINITY;
    UNROLLED for (int run = 0; run < BLOCK / RUN; run++) peak = MOST(peak, run_peaks[block * (BLOCK / RUN) + run]);
    all_peaks[(row * group_count(0) + group_id(0)) * (PART / BLOCK) + block] = peak;
  }
  group_barrier();  // Without it, PoCL 3 runs the loop above for work-items that are past its end.
}

// A group has a row.
KERNEL sample(SAMPLE_ARGUMENTS) {
  LOCAL_ARRAY float scratch[GROUP_SCRATCH], peaks[MOST_BLOCKS];
  LOCAL_ARRAY uint bins[BINS + SCANNERS];
  const int row = group_id(0);
  launch_next();
  if (row >= output_count(sample_params)) {
    if (!row) await_previous();
    return;
  }
  __global const int *draw = sample_params + HEADER_WORDS + row * SAMPLING_WORDS;
  __global const float *numbers = (__global const float *)draw;
  const float temperature = numbers[0], top_p = numbers[2], min_p_nats = numbers[3];
  const int top_k = draw[1], logits_row = draw[9];
  const bool keeps = logits_row < 0;
  await_previous();
  all_peaks += row * CEIL_DIV(vocab, PART) * (PART / BLOCK);
  logits += (size_t)MOST(logits_row, 0) * pitch;

  float score = -INFINITY;
  int choice = 0;
  for (int block = local_id(); block * BLOCK < vocab; block += GROUP_SIZE) {
    const float peak = peaks[block] = all_peaks[block];
    if (peak > score) score = peak, choice = block;
  }
  const float best = group_most(score, scratch);
  const int best_block = (int)-group_most(score == best ? (float)-choice : -INFINITY, scratch);
  const bool usable = best > -INFINITY && best < INFINITY;
  score = -INFINITY;
  for (int token = best_block * BLOCK + local_id(); token < LEAST(best_block * BLOCK + BLOCK, vocab); token += GROUP_SIZE)
    if (logits[token] > score) score = logits[token], choice = token;

  if (usable && temperature > 0.0f) {
    const float steps = LEAST(DEPTH_STEPS / temperature, 1e30f);
    int limit = DEEPEST;
    if (top_k > 0 && top_k < vocab) limit = depth_holding(logits, peaks, vocab, best, steps, limit, 0.0f, top_k, bins);
    if (top_p < 1.0f) {
      float total = 0.0f;
      FOR_TOKENS(limit, total += chance_at(depth))
      const float unit = 1073741824.0f / group_sum(total, scratch);
      limit = depth_holding(logits, peaks, vocab, best, steps, limit, unit, (uint)(top_p * 1073741824.0f), bins);
    }
    limit = LEAST(limit, depth_of(-min_p_nats, 0.0f, DEPTH_STEPS));
    // The best after Gumbel noise is the one with the most chance per exponential variate.
    score = -INFINITY;
    FOR_TOKENS(limit, {
      const float uniform = ((mixed(mixed(token ^ draw[4]) + draw[5]) >> 9) + 0.5f) * (1.0f / 8388608.0f);
      const float chance = chance_at(depth);
      if (chance > score * uniform) {  // the variate is at least `uniform`, so most need no logarithm
        const float own = chance / -log1p(-uniform);
        if (own > score) (score = own, choice = token);
      }
    })
  }
  choice = group_best(score, choice, scratch);
  if (local_id() == 0 && !keeps) out[row * out_pitch] = usable ? choice : -1.0f;
}
