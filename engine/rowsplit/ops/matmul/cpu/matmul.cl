// Matmul on a CPU. Each vector lane has a row, so a row's sum never crosses lanes: four activations are
// broadcast and meet four codes of every row in one int8 dot product. A work-group is one work-item
// with a run of tiles. `matvec` stages its one token itself; `matmul` takes them from `stage_tokens`.
// Float weights are decoded again for each BATCH of tokens, and quantized ones once for BLOCK_TOKENS.

#define BATCH (AVX512 ? 8 : 4)
#define GROUP_VECTORS (GROUP / LANES)
#define PAIR_BATCH (AVX512 ? 6 : 3)
#define TAIL_BATCH (AVX512 ? 2 : 1)
#define UNPACK_TOKENS 2  // unpacking takes about as long as multiplying by so many
#define BLOCK_TOKENS 96
#define CHUNK_GROUPS (192 / LANES)  // 18 KB unpacked, which leaves room in the first-level cache
#define NEAR_BYTES 2048
#define FAR_BYTES 8192

INLINE real load_columns(__global const float *row, const int at, const int columns) {
  const real all = from_bits(LOAD_WORDS(row + SPREAD_COLUMN(at, X_SPREAD)));
  return at + LANES <= columns ? all : LANE_NUMBERS < columns - at ? all : (real)0.0f;
}

OUTLINED void stage_token(__global uint *staged, __global const float *x, __global const float *norm, const float epsilon,
                          const int columns) {
  float factor = 1.0f;
  if (norm) {
    real squares = (real)0.0f;
    for (int at = 0; at < columns; at += LANES) squares = real_mul_add(load_columns(x, at, columns), load_columns(x, at, columns), squares);
    factor = 1.0f / root(lanes_sum(squares) / columns + epsilon);
  }
  for (int group = 0; group * GROUP < columns; group++) {
    __global uint *to = staged + group * STAGED_WORDS;
    real values[GROUP_VECTORS];
    word sizes = (word)0u;
    UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
      values[i] = load_columns(x, group * GROUP + i * LANES, columns);
      if (norm) values[i] = values[i] * factor * load_columns(norm, group * GROUP + i * LANES, columns);
      sizes = MOST(sizes, to_bits(values[i]) & 0x7fffffffu);  // as bits, so that a NaN is the largest
      if (!QUANTIZED) ((__global real *)to)[i] = values[i];
    }
    if (!QUANTIZED) continue;
    const float top = as_float(lanes_most_bits(sizes)), up = 127.0f / MOST(top, 1e-30f), step = top * (1.0f / 127.0f);
    real sums[2] = {(real)0.0f, (real)0.0f};
    UNROLLED for (int i = 0; i < GROUP_VECTORS; i++) {
      const real shifted = real_mul_add(values[i], (real)up, (real)ROUNDER);
      ((__global int8s *)to)[i] = CONVERT(to_signed(to_bits(shifted)), int8s, char);
      sums[i * LANES / 16] += shifted - ROUNDER;
    }
    const float low = lanes_sum(sums[0]), high = lanes_sum(sums[1]);
    ((__global float4 *)to)[2] = (float4)(step, step * low, step * high, step * (low + high));
  }
}

INLINE void add_group(const format f, real *sums, const int tokens, const block b, const int group,
                      __global const uint **staged, const size_t at) {
  if (!QUANTIZED) {
    // One token alone would wait on a single chain of adds, so each group starts a new one. Several must do so too, for the same bits.
    real chains[BATCH];
    UNROLLED for (int t = 0; t < tokens; t++) chains[t] = (real)0.0f;
    UNROLLED for (int i = 0; i < GROUP; i++) {
      const real w = weight(f, b, 0, i / 16, i / 4 % 4, i % 4);
      UNROLLED for (int t = 0; t < tokens; t++) chains[t] = real_mul_add(w, (real)as_float(staged[t][at + i]), chains[t]);
    }
    UNROLLED for (int t = 0; t < tokens; t++) sums[t] += chains[t];
    return;
  }
  unpacked w;
  unpack_group(f, &w, b, group);
  add_unpacked(f, sums, &w, 1, staged, tokens, at);
}

// One group's part of what lies ahead, so that memory never rests; `first` counts the groups of earlier blocks.
// With 16 lanes, lines come to the second-level cache, which can await more of them, and later to the first.
// With 8 lanes a tile takes two passes, which fetch both halves of the next tile at once: such a core reads two
// streams faster than one.
INLINE void prefetch(const format f, __global const uchar *tile, const size_t groups, const size_t pass, const size_t first,
                     const int group) {
  const int piece_bytes = TILE_BLOCK_BYTES(f) / BLOCK_GROUPS(f) * LANES / TILE_ROWS;
  if (LANES == TILE_ROWS) {
    tile += first * piece_bytes;
    UNROLLED for (int line = CEIL_DIV(group * piece_bytes, 64) * 64; line < (group + 1) * piece_bytes; line += 64) {
      PREFETCH(tile + line + FAR_BYTES, 2);
      PREFETCH(tile + line + NEAR_BYTES, 1);
    }
    return;
  }
  const size_t stream = BLOCK_GROUPS(f) == 1 ? first % 2 : group % 2;
  tile += ((2 + stream) * groups + (pass * groups + first) / 2) * piece_bytes + group / 2 * piece_bytes;
  UNROLLED for (int line = 0; line < piece_bytes; line += 64) PREFETCH(tile + line, 1);
}

INLINE void dot_rows(const format f, real *result, const int tokens, __global const uchar *weights, const int row,
                     __global const uint **staged, const int columns) {
  const int blocks = row_blocks(f, columns);
  __global const uchar *tile = weights + (size_t)(row / TILE_ROWS) * blocks * TILE_BLOCK_BYTES(f);
  block b = {tile, row % TILE_ROWS};
  real sums[BATCH];
  UNROLLED for (int t = 0; t < tokens; t++) sums[t] = (real)0.0f;
  ROLLED for (size_t at = 0; at < blocks; at++, b.tile += TILE_BLOCK_BYTES(f)) {
    UNROLLED for (int group = 0; group < BLOCK_GROUPS(f); group++) {
      if (tokens == 1) prefetch(f, tile, blocks * BLOCK_GROUPS(f), b.row / LANES, at * BLOCK_GROUPS(f), group);
      add_group(f, sums, tokens, b, group, staged, at * BLOCK_GROUPS(f) * STAGED_WORDS + group * STAGED_WORDS);
    }
  }
  UNROLLED for (int t = 0; t < tokens; t++) result[t] = sums[t];
}

INLINE void store_rows(const part *p, const part *up, __global const float *residual, const int item, const int row,
                       real sum, const real up_sum) {
  const size_t at = OUT_AT(*p, item, row);
  if (p->bias) sum += from_bits(LOAD_WORDS(p->bias + p->first + row));
  if (GATED) sum = gated(sum, up->bias ? up_sum + from_bits(LOAD_WORDS(up->bias + p->first + row)) : up_sum);
  if (residual) sum = from_bits(LOAD_WORDS(residual + at)) + sum;
  if (row + LANES <= p->rows) *(__global real *)(p->out + at) = sum;
  else for (int i = 0; row + i < p->rows; i++) p->out[at + i] = ((const float *)&sum)[i];
}

INLINE void multiply(const int batch, const part *p, const part *up, const int which, __global const float *residual,
                     __global const uint *staged, const int columns, TILE_PARAMETERS) {
  const int tiles = CEIL_DIV(p->rows, TILE_ROWS), end = LEAST(p->rows, (p->group + 1) * tiles / p->groups * TILE_ROWS);
  for (int row = p->group * tiles / p->groups * TILE_ROWS; row < end; row += LANES) {
    for (int first = 0; first < item_count; first += batch) {
      __global const uint *x[BATCH];
      UNROLLED for (int t = 0; t < batch; t++)
        x[t] = batch == 1 ? staged : staged + (size_t)SOURCE_OF(ITEM(first + t)) * CEIL_DIV(columns, GROUP) * STAGED_WORDS;
      real sums[1 + GATED][BATCH];
      ROLLED for (int matrix = 0; matrix <= GATED; matrix++) {
#define DOT_ROWS(f) dot_rows(f, sums[matrix], batch, (matrix ? up : p)->weights, row, x, columns)
        WITH_FORMAT(DOT_ROWS);
      }
      for (int t = 0; t < LEAST(batch, item_count - first); t++)
        store_rows(p, up, residual, batch == 1 ? first_item : ITEM(first + t), row, sums[0][t], sums[GATED][t]);
    }
  }
}

// The weights that the next chunk will read, and how many bytes of each vector of rows have been asked for.
typedef struct {
  __global const uchar *from[2];
  int asked, due;
} lookahead;

// So many more bytes of each set off for the cache.
INLINE void fetch_ahead(lookahead *next, const int bytes) {
  ROLLED for (next->due += bytes; next->asked < next->due; next->asked += 64)
    PREFETCH(next->from[0] + next->asked, 1), PREFETCH(next->from[1] + next->asked, 1);
}

// Adds `groups` unpacked groups for `batch` tokens, and fetches `step` bytes with each.
INLINE void add_batch(const format f, const int batch, real *sums, const unpacked *w, const int first, const int groups,
                      __global const uint **staged, lookahead *next, const int step) {
  real own[2 * PAIR_BATCH];
  __global const uint *x[PAIR_BATCH];
  UNROLLED for (int i = 0; i < 2 * batch; i++) own[i] = sums[i], x[i / 2] = staged[i / 2];
  ROLLED for (size_t group = 0; group < groups; group++) {
    fetch_ahead(next, step);
    add_unpacked(f, own, w + 2 * group, 2, x, batch, (first + group) * STAGED_WORDS);
  }
  UNROLLED for (int i = 0; i < 2 * batch; i++) sums[i] = own[i];
}

// Adds a chunk of the columns, from group `first` on, of two vectors of rows. `sums` is [token][2].
// Fetching the next chunk is spread over all of the arithmetic, so that a few tokens cost little more than one.
INLINE void add_chunk(const format f, real *sums, const block *rows, const int first, const int groups,
                      __global const uint **staged, const int tokens, lookahead next) {
  unpacked w[CHUNK_GROUPS * 2];
  const int blocks = groups / BLOCK_GROUPS(f), per_token = CEIL_DIV(TILE_BLOCK_BYTES(f) / BLOCK_GROUPS(f), tokens + UNPACK_TOKENS);
  ROLLED for (int at = 0; at < 2 * blocks; at++) {
    const block b = {rows[at % 2].tile + (size_t)(first / BLOCK_GROUPS(f) + at / 2) * TILE_BLOCK_BYTES(f), rows[at % 2].row};
    UNROLLED for (int group = 0; group < BLOCK_GROUPS(f); group++) {
      if (group % 2 == 0) fetch_ahead(&next, LEAST(2, BLOCK_GROUPS(f)) * UNPACK_TOKENS * per_token / 2);
      unpack_group(f, &w[2 * (at / 2 * BLOCK_GROUPS(f) + group) + at % 2], b, group);
    }
  }
  int token = 0;
  ROLLED for (; token + PAIR_BATCH <= tokens; token += PAIR_BATCH)
    add_batch(f, PAIR_BATCH, sums + 2 * token, w, first, groups, staged + token, &next, PAIR_BATCH * per_token);
  ROLLED for (; token < tokens; token += TAIL_BATCH)
    add_batch(f, TAIL_BATCH, sums + 2 * token, w, first, groups, staged + token, &next, TAIL_BATCH * per_token);
}

// Many tokens by quantized weights. Each broadcast of activations serves two vectors of rows: gate and up, or neighbours.
INLINE void multiply_pairs(const format f, const part *p, const part *up, __global const float *residual,
                           __global const uint *staged, const int columns, TILE_PARAMETERS) {
  const int tiles = CEIL_DIV(p->rows, TILE_ROWS), end = LEAST(p->rows, (p->group + 1) * tiles / p->groups * TILE_ROWS);
  const size_t tile_bytes = row_blocks(f, columns) * TILE_BLOCK_BYTES(f), groups = columns / GROUP;
  for (int first = 0; first < item_count; first += BLOCK_TOKENS) {
    const int tokens = LEAST(BLOCK_TOKENS, item_count - first), padded = CEIL_DIV(tokens, TAIL_BATCH) * TAIL_BATCH;
    __global const uint *x[BLOCK_TOKENS];
    for (int t = 0; t < padded; t++) x[t] = staged + SOURCE_OF(ITEM(first + t)) * groups * STAGED_WORDS;
    for (int row = p->group * tiles / p->groups * TILE_ROWS; row < end; row += GATED ? LANES : 2 * LANES) {
      const int second = GATED || row + LANES >= end ? row : row + LANES;
      const block rows[2] = {{p->weights + row / TILE_ROWS * tile_bytes, row % TILE_ROWS},
                             {(GATED ? up : p)->weights + second / TILE_ROWS * tile_bytes, second % TILE_ROWS}};
      real sums[2 * BLOCK_TOKENS];
      for (int i = 0; i < 2 * padded; i++) sums[i] = (real)0.0f;
      const int chunk = CHUNK_GROUPS / BLOCK_GROUPS(f) * BLOCK_GROUPS(f);
      for (int group = 0; group < groups; group += chunk) {
        const int row_step = GATED ? LANES : 2 * LANES, tiles_on = (row + row_step) / TILE_ROWS - row / TILE_ROWS;
        const size_t ahead = group + chunk < groups ? (size_t)(group + chunk) * (TILE_BLOCK_BYTES(f) / BLOCK_GROUPS(f)) : tiles_on * tile_bytes;
        const lookahead next = {{rows[0].tile + ahead, rows[1].tile + ahead}, 0, 0};
        add_chunk(f, sums, rows, group, LEAST(chunk, (int)groups - group), x, padded, next);
      }
      for (int t = 0; t < tokens; t++) {
        store_rows(p, up, residual, ITEM(first + t), row, sums[2 * t], sums[2 * t + 1]);
        if (second != row) store_rows(p, up, residual, ITEM(first + t), second, sums[2 * t + 1], (real)0.0f);
      }
    }
  }
}

OUTLINED void multiply_one(const part *p, const part *up, const int which, __global const float *residual,
                           __global const uint *staged, const int columns, const int item) {
  multiply(1, p, up, which, residual, staged, columns, 0, item, 1);
}

OUTLINED void multiply_many(const part *p, const part *up, const int which, __global const float *residual,
                            __global const uint *staged, const int columns, TILE_PARAMETERS) {
#define MULTIPLY_PAIRS(f) multiply_pairs(f, p, up, residual, staged, columns, TILE)
  if (!QUANTIZED) multiply(BATCH, p, up, which, residual, staged, columns, TILE);
  else WITH_FORMAT(MULTIPLY_PAIRS);
}

// `staged` has room for one token per work-group. For experts, axis 1 is the slot.
KERNEL matvec(PARTS_ARGUMENTS, __global const float *x, int x_first, __global const float *norm, float epsilon, int columns,
              __global uint *staged, __global const int *counts, int count_at ONE_TOKEN_EXPERTS) {
  CHOOSE_PART(group_id(0));
  if (!counts[count_at]) return;
  MOVE_TO_SLOT(group_id(1));
  staged += (size_t)(group_id(1) * group_count(0) + group_id(0)) * CEIL_DIV(columns, 256) * 8 * STAGED_WORDS;
  stage_token(staged, x + SPREAD_ROW(SOURCE_OF(group_id(1)), 0, X_SPREAD) + x_first, norm, epsilon, columns);
  multiply_one(&p, &up, which, residual, staged, columns, group_id(1));
}

#if USED
// One token, for only the slots whose expert's number is not negative. The groups divide those slots' tiles evenly.
KERNEL matvec_some_slots(PARTS_ARGUMENTS, __global const float *x, int x_first, __global const float *norm, float epsilon, int columns,
                         __global uint *staged, __global const int *counts, int count_at ONE_TOKEN_EXPERTS) {
  if (!counts[count_at]) return;
  const int tiles = CEIL_DIV(rows0, TILE_ROWS);
  int slots[USED], count = 0;
  for (int slot = 0; slot < USED; slot++) if (routing[slot] >= 0.0f) slots[count++] = slot;
  staged += (size_t)group_id(0) * CEIL_DIV(columns, 256) * 8 * STAGED_WORDS;
  const int first = group_id(0) * count * tiles / group_count(0), end = (group_id(0) + 1) * count * tiles / group_count(0);
  for (int at = first; at < end; at++) {
    const int slot = slots[at / tiles];
    part p = PART(0, at % tiles), up = PART(1, at % tiles);
    p.groups = tiles;
    MOVE_TO_SLOT(slot);
    if (at == first || (!GATED && at % tiles == 0))
      stage_token(staged, x + SPREAD_ROW(SOURCE_OF(slot), 0, X_SPREAD) + x_first, norm, epsilon, columns);
    multiply_one(&p, &up, 0, residual, staged, columns, slot);
  }
}
#endif

KERNEL stage_tokens(__global uint *staged, __global const float *x, int x_first, int x_pitch, __global const float *norm,
                    float epsilon, int columns, __global const int *counts, int count_at) {
  for (int item = group_id(0); item < counts[count_at] * X_SPREAD; item += group_count(0))
    stage_token(staged + (size_t)item * CEIL_DIV(columns, GROUP) * STAGED_WORDS, x + SPREAD_ROW(item, x_pitch, X_SPREAD) + x_first, norm, epsilon, columns);
}

// Items go in tiles whose staged activations fit the second-level cache.
KERNEL matmul(PARTS_ARGUMENTS, __global const uint *staged, int columns, int tile_size, __global const int *counts,
              int count_at SORTED_EXPERTS) {
  for (int tile = 0; HAS_TILE(tile, tile_size); tile++) {
    CHOOSE_PART(group_id(0));
    TAKE_TILE(tile, tile_size);
    // An expert often has a single item, for which a whole batch would be wasted. Integer sums keep the bits alike.
    if (USED && QUANTIZED && item_count == 1)
      multiply_one(&p, &up, which, residual, staged + (size_t)SOURCE_OF(ITEM(0)) * CEIL_DIV(columns, GROUP) * STAGED_WORDS, columns, ITEM(0));
    else multiply_many(&p, &up, which, residual, staged, columns, TILE);
  }
}
