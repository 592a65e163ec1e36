// Group (head, token) convolves one head, and a work-item has channels of its own. The state holds, for each
// head and slot, the last EARLIER inputs. The source is read, and the target written, by one group alone: that
// of the span's first token, which therefore does all the tokens that need the source. A snapshot is never the
// source, so the group of its last token writes it.
//
// A step of a few tokens is bound by latency, so a work-item asks for all of a channel's inputs at once.

#define EARLIER ((TAPS - 1) * DILATION)
#define KEPT(slot, tap) recurrent[((slot) * EARLIER + (tap)) * HEAD_DIM + dim]
#define ONE_DIM_EACH (HEAD_DIM <= GROUP_SIZE)

KERNEL conv(__global float *out, __global const float *x, __global const float *weights, __global float *recurrent, int unit_heads,
            float epsilon, int first_head, int slots, int pitch, __global const int *step) {
  LOCAL_ARRAY float scratch[GROUP_SCRATCH];
  const int token = group_id(1), head = first_head + group_id(0);
  launch_next();
  if (token >= token_count(step)) {
    if (!token) await_previous();
    return;
  }
  const span s = span_before(pages_of(step, token));
  const int first = token - s.first, tokens = !first ? LEAST(EARLIER, s.count) : first >= EARLIER;
  const size_t at = (size_t)token * pitch + head * HEAD_DIM;
  x += at, out += at, weights += head * HEAD_DIM * TAPS, recurrent += (size_t)group_id(0) * slots * EARLIER * HEAD_DIM;

  int snapshots[EARLIER];
  float values[EARLIER], squares[EARLIER];
  UNROLLED for (int i = 0; i < EARLIER; i++) snapshots[i] = i < tokens ? snapshot_after(s, first + i + 1) : -1, values[i] = squares[i] = 0.0f;
  for (int dim = tokens ? local_id() : HEAD_DIM; dim < HEAD_DIM; dim += GROUP_SIZE) {
    // `inputs` begins EARLIER tokens before the group's first. An earlier step wrote the state.
    float taps[TAPS], inputs[2 * EARLIER], last[EARLIER];
    UNROLLED for (int tap = 0; tap < TAPS; tap++) taps[tap] = weights[dim * TAPS + tap];
    UNROLLED for (int i = 0; i < EARLIER; i++) inputs[i] = !first && s.source >= 0 ? KEPT(s.source, i) : 0.0f;
    await_previous();
    UNROLLED for (int i = 0; i < EARLIER; i++) {
      if (first) inputs[i] = x[(i - EARLIER) * pitch + dim];
      inputs[EARLIER + i] = i < tokens ? x[i * pitch + dim] : 0.0f;
      last[i] = !first && s.count > EARLIER ? x[(size_t)(s.count - EARLIER + i) * pitch + dim] : 0.0f;
    }
    UNROLLED for (int i = 0; i < EARLIER; i++) {
      if (i >= tokens) continue;
      float sum = 0.0f;
      UNROLLED for (int tap = 0; tap < TAPS; tap++) sum = mul_add(inputs[i + tap * DILATION], taps[tap], sum);
      values[i] = times_sigmoid(sum, sum), squares[i] = mul_add(values[i], values[i], squares[i]);
      if (!unit_heads || !ONE_DIM_EACH) out[i * pitch + dim] = values[i];
      UNROLLED for (int tap = 0; tap < EARLIER; tap++) {
        if (snapshots[i] >= 0) KEPT(snapshots[i], tap) = inputs[i + 1 + tap];
        if (i + 1 == s.count) last[tap] = inputs[i + 1 + tap];
      }
    }
    UNROLLED for (int tap = 0; tap < EARLIER; tap++)
      if (!first) KEPT(s.target, tap) = last[tap];
  }

  for (int i = 0; i < tokens * unit_heads; i++) {
    const float factor = 1.0f / root(group_sum(squares[0], scratch) + epsilon);
    for (int dim = local_id(); dim < HEAD_DIM; dim += GROUP_SIZE) out[i * pitch + dim] = (ONE_DIM_EACH ? values[0] : out[i * pitch + dim]) * factor;
    // They move down, since an array that is indexed at run time cannot stay in registers.
    UNROLLED for (int next = 1; next < EARLIER; next++) values[next - 1] = values[next], squares[next - 1] = squares[next];
    group_barrier();  // Without it, PoCL 3 runs the loop above for work-items that are past its end.
  }
}
