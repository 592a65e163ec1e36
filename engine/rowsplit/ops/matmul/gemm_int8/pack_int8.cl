// Quantizes each row of activations as the GEMV would, and lays it out for the 8-bit GEMMs. A work-group has COLUMNS
// columns of a row, which are all of them if there is a norm. `factors` gets what the norm multiplies its results by.

KERNEL pack_int8(__global uchar *packed, __global float *factors, int capacity, __global const float *x, int x_first, int x_pitch,
                 __global const float *norm, float epsilon, __global const int *counts, int count_at) {
  LARGE_LOCAL(memory);
  LOCAL_ARRAY float scratch[GROUP_SCRATCH];
  __local uint *staged = (__local uint *)memory;
  const int source = group_id(0), sources = counts[count_at] * X_SPREAD;
  // A matmul of experts starts only once the kernels before this one have ended, so it may read the routing at once.
  if (!USED) launch_next();
  float4 quads[BATCH_QUADS], weights[BATCH_QUADS];
  if (NORMED) load_batch(weights, norm, 0);
  await_previous();
  if (USED) launch_next();
  if (source >= sources) return;

  x += SPREAD_ROW(source, x_pitch, X_SPREAD) + x_first + SPREAD_COLUMN(group_id(1) * COLUMNS, X_SPREAD);
  packed += (size_t)group_id(1) * (COLUMNS / 64) * PAIR_BYTES(capacity);
  load_batch(quads, x, 0);
  const float factor = norm_factor(stage(false, staged, quads, x, weights, norm), epsilon, scratch);
  if (local_id() + group_id(1) == 0) factors[source] = factor;
  for (int item = local_id(); item < PADDED_COLUMNS / 16; item += GROUP_SIZE) {
    __local const uint *first = staged + item / 4 * 2 * STAGED_WORDS, *second = first + STAGED_WORDS;
    __global uchar *pair = packed + (size_t)(item / 4) * PAIR_BYTES(capacity);
    const int quad = item % 4;
    __global uchar *chunk = packed + ((size_t)(item / 16) * capacity + source) * TOKEN_CHUNK_BYTES;
    const uint4 codes = make_uint4(first[quad], first[4 + quad], second[quad], second[4 + quad]);
    *(BY_CHUNK ? (__global uint4 *)chunk + item % 16 : (__global uint4 *)(pair + CODES_AT(source)) + quad) = codes;
    if (quad) continue;
    if (BY_CHUNK) ((__global uint4 *)chunk)[16 + item / 4 % 4] = make_uint4(first[8], first[11], second[8], second[11]);
    else *(__global uint4 *)(pair + SCALES_AT(source, capacity)) = make_uint4(first[8], second[8], first[11], second[11]);
  }
}
