// Scales each run of `width` columns to a mean square of one, then by the weights. Group (run, row) has one.
// A work-item loads its first HELD columns and their weights at once, so that they do not wait for each other.

#define EACH_HELD(i, at) UNROLLED for (int i = 0, at = local_id(); i < HELD; i++, at += GROUP_SIZE)
#define EACH_OTHER(at) for (int at = HELD * GROUP_SIZE + local_id(); at < width; at += GROUP_SIZE)

KERNEL rms_norm(__global float *out, __global const float *x, __global const float *weights, float epsilon, int first_run,
                int width, int pitch, __global const int *counts, int count_at) {
  LOCAL_ARRAY float scratch[GROUP_SCRATCH];
  const int rows = counts[count_at];
  float values[HELD], factors[HELD], squares = 0.0f;
  launch_next();
  EACH_HELD(i, at) factors[i] = weights[LEAST(at, width - 1)];
  await_previous();
  if (group_id(1) >= rows) return;
  const size_t run = (size_t)group_id(1) * pitch + (first_run + group_id(0)) * width;
  EACH_HELD(i, at) values[i] = at < width ? x[run + at] : 0.0f;
  EACH_HELD(i, at) squares = mul_add(values[i], values[i], squares);
  EACH_OTHER(at) squares = mul_add(x[run + at], x[run + at], squares);
  const float factor = 1.0f / root(group_sum(squares, scratch) / width + epsilon);
  EACH_HELD(i, at) if (at < width) out[run + at] = values[i] * factor * factors[i];
  EACH_OTHER(at) out[run + at] = x[run + at] * factor * weights[at];
}
