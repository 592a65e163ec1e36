// A key is made of the latest RING_ROWS inputs. A slot of the ring has position p in row p % RING_ROWS: its
// input of WIDTH, and then its gates' logits. `keep_inputs` runs after `compress`, which reads the rings as they were.

#define RING_ROWS (STRIDE * WIDTH / HEAD_DIM)
#define RING_PITCH (WIDTH * (1 + HAS_LOGITS))
#define COMPRESS_ARGUMENTS                                                                                                  \
  __global float *out, __global const float *x, __global const float *logits, __global const float *bias, __global float *ring, \
      __global ushort *cache, HEAD_ARGUMENTS

// The inputs, or logits, of a position in the span that begins at `start`, or of one before it.
INLINE __global const float *inputs_at(__global const float *rows, __global const float *ring, const span s, const int start, const int position) {
  return position >= start ? rows + (size_t)(s.first + position - start) * X_PITCH : ring + ((size_t)s.source * RING_ROWS + position % RING_ROWS) * RING_PITCH;
}

// A group has a token.
KERNEL compress(COMPRESS_ARGUMENTS, float epsilon, __global const int *step) {
  LOCAL_ARRAY float key[HEAD_DIM], scratch[GROUP_SCRATCH];
  const int token = group_id(0);
  launch_next();
  await_previous();
  if (token >= token_count(step)) return;
  const span s = span_before(pages_of(step, token));
  const int position = position_of(step, token), start = position - (token - s.first), first = position + 1 - STRIDE;
  const bool ends_run = (position + 1) % STRIDE == 0;
  const int oldest = ends_run ? MOST(position + 1 - RING_ROWS, 0) : position;
  for (int dim = local_id(); dim < HEAD_DIM; dim += GROUP_SIZE) {
    float top = -INFINITY, total = 0.0f, sum = 0.0f;
#pragma unroll 4
    for (int other = oldest; other <= position; other++) {
      const int column = dim + (other < first ? 0 : WIDTH - HEAD_DIM);
      const float logit = HAS_LOGITS ? (inputs_at(logits, ring + WIDTH, s, start, other)[column] + bias[other % STRIDE * WIDTH + column]) * LOG2_E : 0.0f;
      const float new_top = larger(top, logit), rescale = fast_exp2(top - new_top), weight = fast_exp2(logit - new_top);
      sum = mul_add(sum, rescale, weight * inputs_at(x, ring, s, start, other)[column]), total = mul_add(total, rescale, weight), top = new_top;
    }
    key[dim] = sum / total;
  }
  norm_and_rotate(key, scratch, first, epsilon, HEAD);

  __global ushort *page = cache + (size_t)(WINDOW ? window_pages_of(step, token) : pages_of(step, token))[position / PAGE_TOKENS] * PAGE_F16S;
  for (int dim = local_id(); dim < HEAD_DIM; dim += GROUP_SIZE) {
    out[(size_t)token * OUT_PITCH + dim] = ends_run ? key[dim] : 0.0f;
#if QUANTIZED
    if (HAS_SLOT(position) && dim % BLOCK_DIMS == 0) quantize(page, false, SLOT_OF(position), dim, key);
#else
    if (HAS_SLOT(position)) page[KEY_AT(SLOT_OF(position), dim)] = to_half(key[dim]);
#endif
  }
  group_barrier();  // Without it, PoCL 3 runs the loop above for work-items that are past its end.
}

// Writes a row of the ring as it is after so many of the span's tokens.
INLINE void keep_row(__global const float *x, __global const float *logits, __global float *ring, const span s, const int start,
                     const int tokens, const int slot, const int row) {
  const int last = start + tokens - 1, position = last - (last + RING_ROWS - row) % RING_ROWS;
  if (position < 0 || (position < start && slot == s.source)) return;
  __global float *to = ring + ((size_t)slot * RING_ROWS + row) * RING_PITCH;
  for (int column = local_id(); column < WIDTH; column += GROUP_SIZE) {
    to[column] = inputs_at(x, ring, s, start, position)[column];
    if (HAS_LOGITS) to[WIDTH + column] = inputs_at(logits, ring + WIDTH, s, start, position)[column];
  }
}

// Group (row, span) has one row of the span's ring, and of its snapshots.
KERNEL keep_inputs(COMPRESS_ARGUMENTS, __global const int *step) {
  launch_next();
  await_previous();
  if (group_id(1) >= span_count(step)) return;
  const span s = span_at(step, group_id(1));
  for (int i = 0; i < s.snapshots; i++) keep_row(x, logits, ring, s, position_of(step, s.first), s.snapshot_tokens + i, snapshot_slot(s, i), group_id(0));
  keep_row(x, logits, ring, s, position_of(step, s.first), s.count, s.target, group_id(0));
}
