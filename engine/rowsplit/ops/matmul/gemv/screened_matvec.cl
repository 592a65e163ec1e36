// One token's logits for a draft, from a Q6_K output matrix, reading only the top two bits of most weights.
//
// A team of 16 work-items estimates a tile's logits from those bits and the scales, which are 82 of a block's 210 bytes.
// Then the work-group multiplies its best tile in full. Its other logits are lowered, since an estimate that is too high
// would else be drafted. A work-group's tiles lie far apart, since tokens that compete are often neighbours.

#define LOW_BITS_WORDS 32
#define MIDDLE_NIBBLES 0x88888888u
#define LOWERED_BY 32.0f

INLINE float estimate(__global const uchar *tile, __local const uint *staged) {
  float sum = 0.0f;
  ROLLED for (int span = 0; span < SPANS(Q6_K); span++) {
    uint words[SPAN_WORDS];
    UNROLLED for (int at = 0; at < LOW_BITS_WORDS; at++) words[at] = MIDDLE_NIBBLES;
    fetch_words(Q6_K, words, LOW_BITS_WORDS, tile + span * SPAN_BYTES(Q6_K), local_id() % TILE_ROWS);
    sum = add_span(Q6_K, words, span, staged, sum);
  }
  return sum;
}

KERNEL screened_matvec(PARTS_ARGUMENTS, __global const float *x, int x_first, __global const float *norm, float epsilon) {
  LARGE_LOCAL(memory);
  __local uint *staged = (__local uint *)memory;
  __local float *partial = (__local float *)(staged + PADDED_COLUMNS / GROUP * STAGED_WORDS), *scratch = partial + GROUP_SIZE;
  const part p = PART(0, group_id(0));
  const size_t tile_bytes = SPANS(Q6_K) * SPAN_BYTES(Q6_K);
  const int teams = GROUP_SIZE / TILE_ROWS, team = local_id() / TILE_ROWS;
  const int own_tile = team * p.groups + p.group, row = own_tile * TILE_ROWS + local_id() % TILE_ROWS;
  float4 quads[BATCH_QUADS], weights[BATCH_QUADS];
  if (NORMED) load_batch(weights, norm, 0);
  await_previous();
  launch_next();
  load_batch(quads, x + x_first, 0);
  const float factor = norm_factor(stage(false, staged, quads, x + x_first, weights, norm), epsilon, scratch);

  const float estimated = row < p.rows ? estimate(p.weights + own_tile * tile_bytes, staged) : -INFINITY;
  const float top = group_most(estimated, scratch);
  const int best_tile = (int)group_most(row < p.rows && estimated == top ? (float)own_tile : (float)p.group, scratch);

  float sum = 0.0f;
  ROLLED for (int span = team; span < SPANS(Q6_K); span += teams) {
    uint words[SPAN_WORDS];
    fetch_span(Q6_K, words, p.weights + best_tile * tile_bytes + span * SPAN_BYTES(Q6_K), span);
    sum = add_span(Q6_K, words, span, staged, sum);
  }
  partial[local_id()] = sum;
  group_barrier();
  sum = 0.0f;
  UNROLLED for (int other = 0; other < teams; other++) sum += partial[other * TILE_ROWS + local_id() % TILE_ROWS];
  if (row < p.rows) p.out[p.first + row] = own_tile == best_tile ? sum * factor : estimated * factor - LOWERED_BY;
}
