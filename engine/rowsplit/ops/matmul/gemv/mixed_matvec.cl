// The down projection of a token's experts and their weighted sum, with the bits of matvec.cl followed by experts/mix.cl.
//
// Group (token, tile) holds that tile of every expert in local memory. A unit takes 16 work-items, and is one of an expert's
// BUSY_SLOTS slots that have a span (see spans.cl). The kernel before this one is usually the experts' gate and up, so the
// routing is already there, and the weights are requested while that kernel runs. If it then changes, they are requested again.

#define UNITS (USED * BUSY_SLOTS)
#define TURNS CEIL_DIV(UNITS * TILE_ROWS, GROUP_SIZE)
#define UNIT(turn) (((turn) * GROUP_SIZE + local_id()) / TILE_ROWS)

KERNEL mixed_matvec(__global float *out, int out_first, int out_pitch, __global const uchar *weights, __global const float *bias, int first,
                    int rows, __global const float *residual, int pitch, __global const float *x, int x_first, int x_pitch,
                    __global const volatile float *routing, int routing_pitch, int expert_bytes, int bias_pitch,
                    __global const int *counts, int count_at) {
  LARGE_LOCAL(memory);
  __local uint *staged = (__local uint *)(memory + USED * TILE_BYTES);
  __local float *partial = (__local float *)(staged + PADDED_COLUMNS / GROUP * STAGED_WORDS), *shares = partial + UNITS * TILE_ROWS;
  DEAL_GROUPS(token, tile, SEVERAL ? counts[count_at] : 1);
  const int row = tile * TILE_ROWS + local_id();
  x += (size_t)token * x_pitch + x_first, routing += token * routing_pitch, weights += (size_t)tile * TILE_BYTES;
  expert_tiles own;
  request_tiles(&own, memory, weights, routing, expert_bytes);
  load_grids();
  await_previous();
  launch_next();

  float4 quads[BATCH_QUADS];
  load_batch(quads, x, 0);
  read_routing_again(&own, routing);
  const bool stores = local_id() < TILE_ROWS && row < rows;
  const float added = stores && residual ? residual[token * pitch + first + row] : -0.0f;
  const float share = routing[USED + LEAST(local_id(), USED - 1)];
  stage(SIDES_ALTERNATE(FORMAT_0), staged, quads, x, quads, x);
  if (local_id() < USED) shares[local_id()] = share;
  await_tiles(&own, memory, weights, expert_bytes);
  group_barrier();

  UNROLLED for (int turn = 0; turn < TURNS; turn++) {
    const int slot = UNIT(turn) / BUSY_SLOTS;
    float sum = 0.0f;
    ROLLED for (int span = UNIT(turn) % BUSY_SLOTS; span < SPANS(FORMAT_0) && slot < USED; span += SLOTS) {
      uint words[SPAN_WORDS];
      fetch_span(FORMAT_0, words, memory + slot * TILE_BYTES + span * SPAN_BYTES(FORMAT_0), span);
      sum = add_span(FORMAT_0, words, span, staged + slot * STAGED_WORDS, sum);
    }
    if (slot < USED) partial[turn * GROUP_SIZE + local_id()] = sum;
  }
  group_barrier();
  if (!stores) return;
  float mixed = 0.0f;
  UNROLLED for (int slot = 0; slot < USED; slot++) {
    float sum = 0.0f;
    UNROLLED for (int i = 0; i < BUSY_SLOTS; i++) sum += partial[(slot * BUSY_SLOTS + i) * TILE_ROWS + local_id()];
    if (bias) sum += bias[EXPERT_AT(slot) * bias_pitch + first + row];
    mixed = mul_add(shares[slot], sum, mixed);
  }
  out[token * out_pitch + out_first + row] = added + mixed;
}
