// Two tokens and up on NVIDIA's tensor cores, from sm_80. Weights become halves in registers.
//
// A work-group has a tile of 16 rows for each warp, and TOKENS tokens. With GATED a warp has 8 rows of
// gate and the same 8 of up instead. Copies run AHEAD steps before the multiplies, in two rings:
// activations by steps of STEP columns, weights by chunks of whole blocks. Groups along axis 2 share
// out the columns, and the last to finish adds their sums in order.

#define WARPS (GROUP_SIZE / 32)
#define X_STAGE_BYTES (STEP * TOKENS * 2)
#define X_STAGES (AHEAD + 1 + WARPGROUPS)
#define CHUNK(f) MOST(MOST(STEP, 128), GROUP * BLOCK_GROUPS(f))
#define CHUNK_STEPS(f) (CHUNK(f) / STEP)
#define CHUNKS_AHEAD(f) CEIL_DIV(AHEAD, CHUNK_STEPS(f))
#define TILE_CHUNK_BYTES(f) (CHUNK(f) / (GROUP * BLOCK_GROUPS(f)) * TILE_BLOCK_BYTES(f))

INLINE uint local_address(__local const uchar *at) {
#if CUDA
  return (uint)__cvta_generic_to_shared(at);
#else
  return (uint)(size_t)at;
#endif
}

// Starts a copy of 16 bytes, or a fill with zeros.
INLINE void copy_16(const uint to, __global const uchar *from, const bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}
INLINE void end_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }

INLINE void copy_weights(const format f, const uint to, __global const uchar *tile, const int tile_bytes, const int chunk) {
  UNROLLED for (int first = 0; first < TILE_CHUNK_BYTES(f); first += 512) {
    const int at = first + local_id() % 32 * 16, from = chunk * TILE_CHUNK_BYTES(f) + at;
    if (at < TILE_CHUNK_BYTES(f)) copy_16(to + at, tile + (from < tile_bytes ? from : 0), from < tile_bytes);
  }
}

// A work-item copies the same pieces of every 64 columns. Each is swizzled for its token's place in the
// packed activations, and must be for its place in the tile.
#define OWN_PIECES CEIL_DIV(8 * TOKENS, GROUP_SIZE)

INLINE void find_pieces(int *pieces, TILE_PARAMETERS) {
  UNROLLED for (int i = 0; i < OWN_PIECES; i++) {
    const int piece = (i * GROUP_SIZE + local_id()) % (8 * TOKENS), source = SOURCE_OF(ITEM(piece / 8));
    pieces[i] = USED ? 128 * source + 16 * ((piece ^ piece / 8 ^ source) & 7) : 128 * first_item + 16 * piece;
  }
}

INLINE void copy_activations(const uint to, __global const uchar *packed, const int *pieces, const int capacity, const int step) {
  UNROLLED for (int first = 0; first < X_STAGE_BYTES; first += 16 * GROUP_SIZE) {
    const int at = first + 16 * local_id(), slab = step * (STEP / 64) + at / (128 * TOKENS);
    if (at < X_STAGE_BYTES) copy_16(to + at, packed + (size_t)slab * capacity * 128 + pieces[first / (16 * GROUP_SIZE) % OWN_PIECES], true);
  }
}

// Two codes, already set into the mantissas of 1024.0, as two weights.
INLINE uint weight_pair(const format f, uint pair, const uint scales, const uint minimums) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64006400u + 0x10001u * ZERO(f)));
  if (HAS_MINIMUM(f)) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(scales), "r"(minimums));
  else asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scales));
  return pair;
}

// This lane's quad of one row and side, into left[0] and left[2].
INLINE void decode_quad(const format f, uint *left, const block b, const int group, const int side) {
  const int quad = local_id() & 3;
#ifdef F16
  if (f == F16) {
    const uint2 four = *(__local const uint2 *)(b.tile + tiled_offset(f, 32 * side + 8 * quad, b.row));
    left[0] = four.x, left[2] = four.y;
    return;
  }
#endif
  if (!QUANTIZED) {
    left[0] = half_pair(weight(f, b, 0, side, quad, 0), weight(f, b, 0, side, quad, 1));
    left[2] = half_pair(weight(f, b, 0, side, quad, 2), weight(f, b, 0, side, quad, 3));
    return;
  }
  const uint four = codes(f, b, group, side, quad);
  const float factor = scale(f, b, group, side), less = -minimum(f, b, group, side);
  const uint scales = half_pair(factor, factor), minimums = half_pair(less, less);
  left[0] = weight_pair(f, pick_bytes(four, EACH_BYTE(0x64u), 0x4140), scales, minimums);
  left[2] = weight_pair(f, pick_bytes(four, EACH_BYTE(0x64u), 0x4342), scales, minimums);
}

INLINE void accumulate(const format f, float *sums, const part p, const part up, __global const uchar *packed,
                       const int *pieces, const int capacity, const int columns, __local uchar *memory) {
  const int warp = local_id() / 32, lane_row = local_id() % 32 / 4;
  const int share = CEIL_DIV(CEIL_DIV(columns, CHUNK(f)), group_count(2)), first_chunk = group_id(2) * share;
  const int chunks = LEAST(share, CEIL_DIV(columns, CHUNK(f)) - first_chunk), steps = chunks * CHUNK_STEPS(f);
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
    if (step < steps) copy_activations(x_ring + step * X_STAGE_BYTES, packed, pieces, capacity, first_chunk * CHUNK_STEPS(f) + step);
    end_copies();
  }

  int x_stage = 0, weight_stage = 0;
  ROLLED for (int chunk = 0; chunk < chunks; chunk++) {
    __local const uchar *tiles = weight_ring + weight_stage * stage_bytes + (warp & ~GATED) * TILE_CHUNK_BYTES(f);
    UNROLLED for (int part_step = 0; part_step < CHUNK_STEPS(f); part_step++) {
      const int step = chunk * CHUNK_STEPS(f) + part_step;
      asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
#if WARPGROUPS
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
      group_barrier();
      if (step + AHEAD < steps)
        copy_activations(x_ring + (x_stage + AHEAD - (x_stage + AHEAD < X_STAGES ? 0 : X_STAGES)) * X_STAGE_BYTES, packed, pieces, capacity,
                         first_chunk * CHUNK_STEPS(f) + step + AHEAD);
      if (part_step == 0 && chunk + CHUNKS_AHEAD(f) < chunks)
        copy_weights(f, own_tile + (weight_stage ? weight_stage - 1 : weight_stages - 1) * stage_bytes, source, tile_bytes,
                     first_chunk + chunk + CHUNKS_AHEAD(f));
      end_copies();

      UNROLLED for (int slab = 0; slab < STEP / 64; slab++) {
        uint left[16];
        UNROLLED for (int i = 0; i < 8; i++) {
          const int group = (part_step * STEP + slab * 64) / GROUP + i / 4, second = i % 2;
          const block b = {tiles + GATED * second * TILE_CHUNK_BYTES(f) + group / BLOCK_GROUPS(f) * TILE_BLOCK_BYTES(f),
                           lane_row + 8 * (GATED ? warp % 2 : second)};
          decode_quad(f, left + i / 2 * 4 + second, b, group % BLOCK_GROUPS(f), i / 2 % 2);
        }
        multiply_64(sums, left, x_ring + x_stage * X_STAGE_BYTES + slab * 128 * TOKENS);
      }
      x_stage = x_stage + 1 < X_STAGES ? x_stage + 1 : 0;
    }
    weight_stage = weight_stage + 1 < weight_stages ? weight_stage + 1 : 0;
  }
  settle(sums);
}

// Leaves the whole sums with the last group of those that share this tile, and says whether it is this one.
INLINE bool combine(float *sums, __global float4 *shares, __global uint *counters, __local float *scratch) {
  const int tile = group_id(1) * group_count(0) + group_id(0), share_quads = TOKENS / 8 * GROUP_SIZE;
  shares += (size_t)tile * group_count(2) * share_quads + local_id();
  UNROLLED for (int i = 0; i < TOKENS / 8; i++)
    shares[group_id(2) * share_quads + i * GROUP_SIZE] = make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
  if (!arrives_last(counters + tile, group_count(2), scratch)) return false;
  UNROLLED for (int i = 0; i < TOKENS / 2; i++) sums[i] = 0.0f;
#pragma unroll 2
  for (int share = 0; share < group_count(2); share++) {
    UNROLLED for (int i = 0; i < TOKENS / 8; i++) {
      const float4 four = read_fresh(shares + share * share_quads + i * GROUP_SIZE);
      sums[4 * i] += four.x, sums[4 * i + 1] += four.y, sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
    }
  }
  return true;
}

// The fused tail. Each batch of tokens has all its loads before its stores, which might alias them.
INLINE void finish_all(float *sums, const part p, const part up, __global const float *residual,
                       __global const float *factors, TILE_PARAMETERS) {
  const int row = (p.group * WARPS + local_id() / 32) * (GATED ? 8 : 16) + local_id() % 32 / 4;
  const int rows[2] = {LEAST(row, p.rows - 1), LEAST(row + 8, p.rows - 1)};
  const float biases[2] = {p.bias ? p.bias[p.first + rows[0]] : -0.0f,
                           GATED ? (up.bias ? up.bias[p.first + rows[0]] : -0.0f) : p.bias ? p.bias[p.first + rows[1]] : -0.0f};
  const int batch = LEAST(TOKENS / 2, 32);
  UNROLLED for (int first = 0; first < TOKENS / 2; first += batch) {
    UNROLLED for (int i = first; i < first + batch; i++) {
      const int item = ITEM(i / 4 * 8 + local_id() % 4 * 2 + i % 2);
      sums[i] = sums[i] * factors[SOURCE_OF(item)] + biases[i / 2 % 2];
      if (RESIDUAL) sums[i] = residual[item * p.pitch + p.first + rows[i / 2 % 2]] + sums[i];
    }
    UNROLLED for (int i = first; i < first + batch; i++) {
      const int place = i / 4 * 8 + local_id() % 4 * 2 + i % 2, own_row = row + 8 * (i / 2 % 2);
      if (place >= item_count || own_row >= p.rows || (GATED && i / 2 % 2)) continue;
      p.out[(uint)OUT_AT(p, USED ? items[place] : first_item + place, own_row)] = GATED ? gated(sums[i], sums[i | 2]) : sums[i];
    }
  }
}

KERNEL matmul(PARTS_ARGUMENTS, __global const uchar *packed, __global const float *factors, int capacity, int columns,
              __global float4 *shares, __global uint *counters, __global const int *counts, int count_at LINED_UP_EXPERTS) {
  LARGE_LOCAL(memory);
  CHOOSE_PART(group_id(1));
  if (USED) await_previous();
  if (!HAS_TILE(group_id(0), TOKENS)) {
    await_previous();
    return;
  }
  TAKE_TILE(group_id(0), TOKENS);
  int pieces[OWN_PIECES];
  find_pieces(pieces, TILE);
  float sums[TOKENS / 2];
  UNROLLED for (int i = 0; i < TOKENS / 2; i++) sums[i] = 0.0f;
#define ACCUMULATE(f) accumulate(f, sums, p, up, packed, pieces, capacity, columns, memory)
  WITH_FORMAT(ACCUMULATE);
  if (group_count(2) > 1 && !combine(sums, shares, counters, (__local float *)memory)) return;
  finish_all(sums, p, up, residual, factors, TILE);
}
