// Group (head, token) convolves one head, and a work-item has channels of its own. The state holds, for each
// head and slot, the last EARLIER inputs. It is read and written by one group alone, that of the span's first
// token, which therefore does all the tokens that need it.

#define EARLIER ((TAPS - 1) * DILATION)
#define OWN_DIMS CEIL_DIV(HEAD_DIM, GROUP_SIZE)
#define OWN_DIM(i) LEAST((i) * GROUP_SIZE + local_id(), HEAD_DIM - 1)
#define IS_OWN(i) (HEAD_DIM % GROUP_SIZE == 0 || (i) * GROUP_SIZE + local_id() < HEAD_DIM)

// The input at `offset` tokens into the span, which may be before it.
INLINE float input_at(__global const float *x, __global const float *recurrent, const span s, const int pitch, const int offset, const int dim) {
  if (offset >= 0) return x[(size_t)offset * pitch + dim];
  return s.source < 0 ? 0.0f : recurrent[(s.source * EARLIER + EARLIER + offset) * HEAD_DIM + dim];
}

INLINE void keep(__global const float *x, __global float *recurrent, const span s, const int pitch, const int slot, const int tokens) {
  for (int dim = local_id(); dim < HEAD_DIM; dim += GROUP_SIZE) {
    float inputs[EARLIER];
    UNROLLED for (int tap = 0; tap < EARLIER; tap++) inputs[tap] = input_at(x, recurrent, s, pitch, tokens - EARLIER + tap, dim);
    UNROLLED for (int tap = 0; tap < EARLIER; tap++) recurrent[(slot * EARLIER + tap) * HEAD_DIM + dim] = inputs[tap];
  }
}

KERNEL conv(__global float *out, __global const float *x, __global const float *weights, __global float *recurrent, int unit_heads,
            float epsilon, int first_head, int slots, int pitch, __global const int *step) {
  LOCAL_ARRAY float scratch[GROUP_SCRATCH];
  const int token = group_id(1), head = first_head + group_id(0);
  launch_next();
  if (token >= token_count(step)) {
    await_previous();
    return;
  }
  const span s = span_before(pages_of(step, token));
  const int first = token - s.first, end = !first ? LEAST(EARLIER, s.count) : first < EARLIER ? first : first + 1;
  const size_t at = (size_t)s.first * pitch + head * HEAD_DIM;
  x += at, out += at, weights += head * HEAD_DIM * TAPS, recurrent += (size_t)group_id(0) * slots * EARLIER * HEAD_DIM;
  await_previous();

  for (int offset = first; offset < end; offset++) {
    float values[OWN_DIMS], squares = 0.0f;
    for (int i = 0; i < OWN_DIMS; i++) {
      float sum = 0.0f;
      UNROLLED for (int tap = 0; tap < TAPS; tap++)
        sum = mul_add(input_at(x, recurrent, s, pitch, offset - EARLIER + tap * DILATION, OWN_DIM(i)), weights[OWN_DIM(i) * TAPS + tap], sum);
      values[i] = IS_OWN(i) ? times_sigmoid(sum, sum) : 0.0f;
    }
    for (int i = 0; i < OWN_DIMS; i++) squares = mul_add(values[i], values[i], squares);
    squares = group_sum(squares, scratch);
    const float factor = unit_heads ? 1.0f / root(squares + epsilon) : 1.0f;
    for (int i = 0; i < OWN_DIMS; i++)
      if (IS_OWN(i)) out[(size_t)offset * pitch + OWN_DIM(i)] = values[i] * factor;
  }
  if (first) return;
  for (int i = 0; i < s.snapshots; i++) keep(x, recurrent, s, pitch, snapshot_slot(s, i), s.snapshot_tokens + i);
  keep(x, recurrent, s, pitch, s.target, s.count);
}
