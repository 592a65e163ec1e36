// Two tokens and up on NVIDIA's tensor cores, from sm_80. Weights become f16 in registers.
//
// A work-group has 16 rows for each warp, and WIDTH tokens. Copies run AHEAD steps before the multiplies,
// in two rings: activations by steps of STEP columns, weights by chunks of whole blocks. Groups along
// axis 2 each take a part of the columns (split-K).

#define WARPS (GROUP_SIZE / 32)
#define X_STAGE_BYTES (STEP * WIDTH * 2)
#define X_STAGES (AHEAD + 1 + WARPGROUPS)
#define CHUNK(f) MOST(MOST(STEP, 128), GROUP * BLOCK_GROUPS(f))
#define CHUNK_STEPS(f) (CHUNK(f) / STEP)
#define CHUNKS_AHEAD(f) CEIL_DIV(AHEAD, CHUNK_STEPS(f))
#define TILE_CHUNK_BYTES(f) (CHUNK(f) / (GROUP * BLOCK_GROUPS(f)) * TILE_BLOCK_BYTES(f))

INLINE void copy_weights(const format f, const uint to, __global const uchar *tile, const int tile_bytes, const int chunk) {
  UNROLLED for (int first = 0; first < TILE_CHUNK_BYTES(f); first += 512) {
    const int at = first + local_id() % 32 * 16, from = chunk * TILE_CHUNK_BYTES(f) + at;
    if (at < TILE_CHUNK_BYTES(f)) copy_16(to + at, tile + (from < tile_bytes ? from : 0), from < tile_bytes);
  }
}

// `packed` begins at the tile.
INLINE void copy_activations(const uint to, __global const uchar *packed, const int item_count, const int capacity, const int step) {
  UNROLLED for (int first = 0; first < X_STAGE_BYTES; first += 16 * GROUP_SIZE) {
    const int at = first + 16 * local_id(), slab = step * (STEP / 64) + at / (128 * WIDTH), within = at % (128 * WIDTH);
    if (at < X_STAGE_BYTES) copy_16(to + at, packed + (size_t)slab * capacity * 128 + within, !USED || within < 128 * item_count);
  }
}

INLINE void accumulate(const format f, float *sums, const part p, const part up, __global const uchar *packed,
                       const int item_count, const int capacity, const int columns, __local uchar *memory) {
  const int warp = local_id() / 32;
  const int split = CEIL_DIV(CEIL_DIV(columns, CHUNK(f)), SPLIT_K), first_chunk = group_id(2) * split;
  const int chunks = LEAST(split, CEIL_DIV(columns, CHUNK(f)) - first_chunk), steps = chunks * CHUNK_STEPS(f);
  const int tile_bytes = row_blocks(f, columns) * TILE_BLOCK_BYTES(f);
  const int tile = LEAST((p.group * WARPS + warp) >> GATED, (p.rows - 1) / TILE_ROWS);
  __global const uchar *source = (GATED && warp % 2 ? up.weights : p.weights) + (size_t)tile * tile_bytes;

  __local const uchar *weight_ring = memory + X_STAGES * X_STAGE_BYTES;
  const int weight_stages = CHUNKS_AHEAD(f) + 1, stage_bytes = WARPS * TILE_CHUNK_BYTES(f);
  const uint x_ring = local_address(memory), own_tile = local_address(weight_ring) + warp * TILE_CHUNK_BYTES(f);

  UNROLLED for (int chunk = 0; chunk < CHUNKS_AHEAD(f); chunk++)
    if (chunk < chunks) copy_weights(f, own_tile + chunk * stage_bytes, source, tile_bytes, first_chunk + chunk);
  await_previous();
  launch_next();
  UNROLLED for (int step = 0; step < AHEAD; step++) {
    if (step < steps) copy_activations(x_ring + step * X_STAGE_BYTES, packed, item_count, capacity, first_chunk * CHUNK_STEPS(f) + step);
    end_copies();
  }

  int x_stage = 0, weight_stage = 0;
  pin_sums(sums);
  ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
    __local const uchar *tiles = weight_ring + weight_stage * stage_bytes;
    scales cached[2];
    UNROLLED for (int part_step = 0; part_step < CHUNK_STEPS(f); part_step++) {
      const int step = chunk * CHUNK_STEPS(f) + part_step;
      asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
      fence_async_proxy();
      group_barrier();
      if (step + AHEAD < steps)
        copy_activations(x_ring + (x_stage + AHEAD - (x_stage + AHEAD < X_STAGES ? 0 : X_STAGES)) * X_STAGE_BYTES, packed, item_count, capacity,
                         first_chunk * CHUNK_STEPS(f) + step + AHEAD);
      if (part_step == 0 && chunk + CHUNKS_AHEAD(f) < chunks)
        copy_weights(f, own_tile + (weight_stage ? weight_stage - 1 : weight_stages - 1) * stage_bytes, source, tile_bytes,
                     first_chunk + chunk + CHUNKS_AHEAD(f));
      end_copies();

      UNROLLED for (int slab = 0; slab < STEP / 64; slab++) {
        uint left[16];
        UNROLLED for (int k = 0; k < 4; k++) decode_16(f, left + 4 * k, cached, tiles, TILE_CHUNK_BYTES(f), part_step * STEP / 16 + 4 * slab + k);
        begin_batch(left, 16);
        UNROLLED for (int k = 0; k < 4; k++) multiply_16(sums, left + 4 * k, x_ring + x_stage * X_STAGE_BYTES + slab * 128 * WIDTH, k, WIDTH);
        end_batch();
      }
      x_stage = x_stage + 1 < X_STAGES ? x_stage + 1 : 0;
    }
    weight_stage = weight_stage + 1 < weight_stages ? weight_stage + 1 : 0;
  }
  await_multiplies(sums);
}

KERNEL matmul(PARTS_ARGUMENTS, __global const uchar *packed, __global const float *factors, int capacity, int columns,
              __global float4 *partials, __global uint *counters, __global const int *counts, int count_at SORTED_EXPERTS) {
  LARGE_LOCAL(memory);
  CHOOSE_PART(group_id(1));
  if (USED) await_previous();
  if (!HAS_TILE(group_id(0), WIDTH)) {
    await_previous();
    return;
  }
  TAKE_TILE(group_id(0), WIDTH);
  packed += group_id(0) * WIDTH * 128, factors += group_id(0) * WIDTH;
  float sums[WIDTH / 2];
  UNROLLED for (int i = 0; i < WIDTH / 2; i++) sums[i] = 0.0f;
#define ACCUMULATE(f) accumulate(f, sums, p, up, packed, item_count, capacity, columns, memory)
  WITH_FORMAT(ACCUMULATE);
  const int warp = local_id() / 32, place = (group_id(1) * group_count(0) + group_id(0)) * WARPS + warp;
  if (SPLIT_K == 1 || reduce_split_k(sums, partials, counters, place, group_id(2), false))
    warp_epilogue(sums, p, up, residual, factors, (p.group * WARPS + warp) * WARP_ROWS, TILE);
}
