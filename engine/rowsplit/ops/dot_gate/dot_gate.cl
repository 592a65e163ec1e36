// out = sigmoid(weights . x) * y, for columns first..end. Group (0, row) has a row.

KERNEL dot_gate(__global float *out, __global const float *x, __global const float *weights, __global const float *y, int width,
                int x_pitch, int first, int end, int pitch, __global const int *counts, int count_at) {
  LOCAL_ARRAY float scratch[GROUP_SCRATCH];
  launch_next();
  await_previous();
  if (group_id(1) >= counts[count_at]) return;
  const size_t row = group_id(1);
  float sum = 0.0f;
#pragma unroll 4
  for (int at = local_id(); at < width; at += GROUP_SIZE) sum = mul_add(x[row * x_pitch + at], weights[at], sum);
  const float gate = times_sigmoid(1.0f, group_sum(sum, scratch));
  for (int at = first + local_id(); at < end; at += GROUP_SIZE) out[row * pitch + at] = y[row * pitch + at] * gate;
}
