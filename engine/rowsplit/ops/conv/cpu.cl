// Group (head, span) has a whole head, whose size is a multiple of LANES. A lane is a channel. The state is laid
// out as in conv.cl.

#define EARLIER ((TAPS - 1) * DILATION)
#define STRIPS (HEAD_DIM / LANES)

typedef union {
  real whole;
  float each[LANES];
} lanes;

// A strip of the input at `offset` tokens into the span, which may be before it.
INLINE real input_at(__global const float *x, __global const real *recurrent, const span s, const int pitch, const int offset, const int strip) {
  if (offset >= 0) return ((__global const real *)(x + (size_t)offset * pitch))[strip];
  return s.source < 0 ? (real)0.0f : recurrent[(s.source * EARLIER + EARLIER + offset) * STRIPS + strip];
}

// Oldest first, so that in its own slot an input is read before it is overwritten.
INLINE void keep(__global const float *x, __global real *recurrent, const span s, const int pitch, const int slot, const int tokens) {
  for (int i = 0; i < EARLIER; i++)
    for (int strip = 0; strip < STRIPS; strip++)
      recurrent[(slot * EARLIER + i) * STRIPS + strip] = input_at(x, recurrent, s, pitch, tokens - EARLIER + i, strip);
}

OUTLINED void convolve(__global float *out, __global const float *x, __global const float *weights, __global real *recurrent,
                       __global const int *pages, const int unit_heads, const float epsilon, const int pitch) {
  const span s = span_before(pages);
  lanes taps[STRIPS][TAPS];
  for (int dim = 0; dim < HEAD_DIM; dim++)
    for (int tap = 0; tap < TAPS; tap++) taps[dim / LANES][tap].each[dim % LANES] = weights[dim * TAPS + tap];
  for (int token = 0; token < s.count; token++) {
    __global real *row = (__global real *)(out + (size_t)token * pitch);
    lanes squares = {(real)0.0f};
    for (int strip = 0; strip < STRIPS; strip++) {
      real sum = (real)0.0f;
      UNROLLED for (int tap = 0; tap < TAPS; tap++)
        sum = real_mul_add(input_at(x, recurrent, s, pitch, token - EARLIER + tap * DILATION, strip), taps[strip][tap].whole, sum);
      const real value = row[strip] = times_sigmoid(sum, sum);
      squares.whole = real_mul_add(value, value, squares.whole);
    }
    if (!unit_heads) continue;
    float sum = 0.0f;
    for (int lane = 0; lane < LANES; lane++) sum += squares.each[lane];
    const float factor = 1.0f / root(sum + epsilon);
    for (int strip = 0; strip < STRIPS; strip++) row[strip] *= factor;
  }
  for (int i = 0; i < s.snapshots; i++) keep(x, recurrent, s, pitch, snapshot_slot(s, i), s.snapshot_tokens + i);
  keep(x, recurrent, s, pitch, s.target, s.count);
}

KERNEL conv(__global float *out, __global const float *x, __global const float *weights, __global float *recurrent, int unit_heads,
            float epsilon, int first_head, int slots, int pitch, __global const int *step) {
  if (group_id(1) >= span_count(step)) return;
  const span s = span_at(step, group_id(1));
  const int head = first_head + group_id(0);
  const size_t at = (size_t)s.first * pitch + head * HEAD_DIM;
  recurrent += (size_t)group_id(0) * slots * EARLIER * HEAD_DIM;
  convolve(out + at, x + at, weights + head * HEAD_DIM * TAPS, (__global real *)recurrent, s.pages, unit_heads, epsilon, pitch);
}
