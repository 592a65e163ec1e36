// Scales each run of `width` columns to a mean square of one, then by the weights. Group (run, row) has one.

KERNEL rms_norm(__global float *out, __global const float *x, __global const float *weights, float epsilon, int first_run,
                int width, int pitch, __global const int *counts, int count_at) {
  LOCAL_ARRAY float scratch[GROUP_SCRATCH];
  launch_next();
  await_previous();
  if (group_id(1) >= counts[count_at]) return;
  const size_t run = (size_t)group_id(1) * pitch + (first_run + group_id(0)) * width;
  float squares = 0.0f;
  for (int at = local_id(); at < width; at += GROUP_SIZE) squares = mul_add(x[run + at], x[run + at], squares);
  const float factor = 1.0f / root(group_sum(squares, scratch) / width + epsilon);
  for (int at = local_id(); at < width; at += GROUP_SIZE) out[run + at] = x[run + at] * factor * weights[at];
}
