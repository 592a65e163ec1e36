// out = residual + the weighted sum of a token's experts' results, in the order of their slots, for
// `count` columns. Group (i, token) takes every group_count(0)-th run of GROUP_SIZE columns.

KERNEL mix_experts(__global float *out, int out_first, int out_pitch, __global const float *results, int first, int count, int pitch,
                   __global const float *routing, int routing_pitch, __global const float *residual,
                   __global const int *counts, int count_at) {
  const size_t token = group_id(1), tokens = counts[count_at];
  launch_next();
  await_previous();
  if (token >= tokens) return;
  for (int at = group_id(0) * GROUP_SIZE + local_id(); at < count; at += group_count(0) * GROUP_SIZE) {
    float sum = 0.0f;
    UNROLLED for (int slot = 0; slot < USED; slot++)
      sum = mul_add(routing[token * routing_pitch + USED + slot], results[(token * USED + slot) * pitch + first + at], sum);
    out[token * out_pitch + out_first + at] = residual ? residual[token * pitch + first + at] + sum : sum;
  }
}
