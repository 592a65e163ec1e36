// Stages one token's activations in a GPU's local memory, as args.cl lays them out, but with sums that are not scaled.

// The hidden units of INTERLEAVED experts are staged as they lie, group by group (see activation_layout.cl).
#ifndef INTERLEAVED
#define INTERLEAVED 1
#endif
#define PADDED_COLUMNS (CEIL_DIV(COLUMNS, 256) * 256 * INTERLEAVED)

// Work-items that share the quantizing of one group. Sharing takes shuffles, so it is only to keep them all busy.
#define QUANTIZERS (!NVIDIA ? 1 : !QUANTIZED || PADDED_COLUMNS <= 2048 ? 8 : 4)
#define SHARED_QUADS (8 / QUANTIZERS)
#define STAGE_BATCH LEAST(MOST(1, STAGE_QUADS / SHARED_QUADS), CEIL_DIV(STAGE_ITEMS, GROUP_SIZE))
#define STAGE_ITEMS (PADDED_COLUMNS / GROUP * QUANTIZERS)

// A quad in the order of SIDES_ALTERNATE (see format.cl). The same quad of the other side is with another work-item.
INLINE uint alternated(const uint bytes, const int side) {
#if NVIDIA
  return pick_bytes(bytes, swap_bits(bytes, QUANTIZERS / 2), side ? 0x3726u : 0x5140u);
#else
  return bytes;
#endif
}

INLINE void stage_quads(const bool alternates, __local uint *group, const int first_quad, const float4 *quads) {
  if (!QUANTIZED) {
    UNROLLED for (int i = 0; i < SHARED_QUADS; i++) ((__local float4 *)group)[first_quad + i] = quads[i];
    return;
  }
  uint top = 0;
  UNROLLED for (int i = 0; i < SHARED_QUADS; i++) top = largest_bits(quads[i], top);
#if NVIDIA
  UNROLLED for (int mask = 1; mask < QUANTIZERS; mask *= 2) top = max(top, swap_bits(top, mask));
#endif
  const float step = as_float(top) * (1.0f / 127.0f);
  int sums[2] = {0, 0};
  UNROLLED for (int i = 0; i < SHARED_QUADS; i++) {
    const uint bytes = rounded_bytes(quads[i], top);
    group[first_quad + i] = alternates ? alternated(bytes, first_quad / 4) : bytes;
    sums[i / 4] = dot4(0x01010101u, bytes, sums[i / 4]);
  }
#if NVIDIA
  UNROLLED for (int mask = 1; mask < QUANTIZERS / 2; mask *= 2) sums[0] += (int)swap_bits(sums[0], mask);
  sums[1] = (int)swap_bits(sums[0], QUANTIZERS / 2);
#endif
  if (first_quad == 0)
    ((__local float4 *)group)[2] = make_float4(step, (float)sums[0], (float)sums[1], (float)(sums[0] + sums[1]));
}

// A work-item's batch of a row: of the activations, or of the norm's weights.
#define BATCH_QUADS (STAGE_BATCH * SHARED_QUADS)
INLINE void load_batch(float4 *quads, __global const float *row, const int first) {
  UNROLLED for (int i = 0; i < BATCH_QUADS; i++)
    quads[i] = four_columns(row, 4 * ((first + i / SHARED_QUADS * GROUP_SIZE + local_id()) * SHARED_QUADS + i % SHARED_QUADS), COLUMNS * INTERLEAVED);
}

// Stages the activations, and returns this work-item's part of their sum of squares. The caller has loaded the first
// batch of `quads`, and of `weights` if NORMED, as early as it could.
INLINE float stage(const bool alternates, __local uint *staged, float4 *quads, __global const float *x, float4 *weights, __global const float *norm) {
  float squares = 0.0f;
  UNROLLED for (int first = 0; first < STAGE_ITEMS; first += STAGE_BATCH * GROUP_SIZE) {
    if (first) load_batch(quads, x, first);
    if (first && NORMED) load_batch(weights, norm, first);
    UNROLLED for (int i = 0; i < BATCH_QUADS * NORMED; i++) {
      const float4 four = QUANTIZED ? coarsened_four(quads[i]) : quads[i];
      squares = add_squares(four, squares), quads[i] = times(four, weights[i]);
    }
    UNROLLED for (int i = 0; i < STAGE_BATCH; i++) {
      const int item = first + i * GROUP_SIZE + local_id();
      if (item < STAGE_ITEMS) stage_quads(alternates, staged + item / QUANTIZERS * STAGED_WORDS, item % QUANTIZERS * SHARED_QUADS, quads + i * SHARED_QUADS);
    }
  }
  return squares;
}

// What a norm multiplies the results by. Every work-item calls it, and then sees all that was staged.
INLINE float norm_factor(const float squares, const float epsilon, __local float *scratch) {
  if (NORMED) return 1.0f / root(group_sum(squares, scratch) / COLUMNS + epsilon);
  group_barrier();
  return 1.0f;
}
