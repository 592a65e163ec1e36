// pack_row.cl for each token of a step. With experts, a token is written COPIES times, to the places that moe_sort.cl
// gave to its items.

KERNEL pack_f16(__global uint2 *packed, __global float *factors, __global const float *x, int x_first, int x_pitch,
                __global const float *norm, float epsilon, int capacity, __global const int *places,
                __global const int *counts, int count_at) {
  LOCAL_ARRAY float scratch[ROW_SCRATCH];
  const int token = group_id(0), tokens = counts[count_at] * X_SPREAD;
  float4 quads[ROW_QUADS], weights[ROW_QUADS];
  launch_next();
  if (NORMED) load_row(weights, norm);
  await_previous();
  if (token >= tokens) return;

  int own_places[MOST(COPIES, 1)] = {token};
  UNROLLED for (int i = 0; i < COPIES; i++) own_places[i] = places[token * COPIES + i];
  load_row(quads, x + SPREAD_ROW(token, x_pitch, X_SPREAD) + x_first);
  const float factor = scale_row(quads, weights, epsilon, scratch);
  UNROLLED for (int i = 0; i < MOST(COPIES, 1); i++) {
    store_row(packed, capacity, own_places[i], quads);
    if (local_id() == 0) factors[own_places[i]] = factor;
  }
}
