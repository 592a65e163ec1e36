// What every matmul kernel is given: up to three matrices that multiply the same activations. Each has
// a run of work-groups of its own, so a group meets one format. With GATED, the first two are gate and
// up, one run of groups serves both, and the result goes to the first one's output.

typedef struct {
  __global const uchar *weights;
  __global const float *bias;
  __global float *out;
  int first;  // where this slice's rows begin in the bias, the residual and the output
  int rows, pitch;
  int group, groups;  // this work-group's number within the matrix's run, and the run's length
} part;

#define PART_ARGUMENTS(n) \
  __global const uchar *weights##n, __global const float *bias##n, __global float *out##n, int first##n, int rows##n, int pitch##n, int groups##n
#define PARTS_ARGUMENTS PART_ARGUMENTS(0), PART_ARGUMENTS(1), PART_ARGUMENTS(2), __global const float *residual
#define PART(n, group) {weights##n, bias##n, out##n, first##n, rows##n, pitch##n, group, groups##n}

// Declares `p`, the part that work-group `number` serves, its index `which`, and `up`.
#define CHOOSE_PART(number)                                                                          \
  const int which = (number) < groups0 ? 0 : (number) < groups0 + groups1 ? 1 : 2;                   \
  const part third = PART(2, (number) - groups0 - groups1);                                          \
  part p = PART(0, number), up = PART(1, (number) - groups0);                                        \
  if (which == 1) p = up;                                                                            \
  if (which == 2) p = third

// Runs `call(format)` with the part's format as a constant, once for each format that differs.
#define WITH_FORMAT(call)                                                                           \
  if (FORMAT_1 != FORMAT_0 && (which == 1 || (which == 2 && FORMAT_2 == FORMAT_1))) call(FORMAT_1); \
  else if (FORMAT_2 != FORMAT_0 && FORMAT_2 != FORMAT_1 && which == 2) call(FORMAT_2);              \
  else call(FORMAT_0)

// With USED, the matrices are stacks of EXPERTS, and a token uses USED of them. An item is then a
// (token, slot) pair and not a token. One token's experts are read from `routing`. More tokens come sorted by
// moe_sort.cl, as `moe_tiles`: the number of tiles, and for each its expert, its item count, and `size` items.
// With CACHED the experts are not in order, and `expert_places` says where each one is.
#if USED
#if CACHED
#define CACHE_ARGUMENTS , __global const int *expert_places
#define PLACE_OF(expert) expert_places[expert]
#else
#define CACHE_ARGUMENTS
#define PLACE_OF(expert) expert
#endif
#define ONE_TOKEN_EXPERTS , __global const float *routing, int expert_bytes, int bias_pitch CACHE_ARGUMENTS
#define SORTED_EXPERTS , __global const int *moe_tiles, int expert_bytes, int bias_pitch CACHE_ARGUMENTS
#define MOVE_PART(p, expert) (p).weights += (size_t)(PLACE_OF(expert)) * expert_bytes, (p).bias += (p).bias ? (expert) * bias_pitch : 0
#define MOVE_TO_EXPERT(expert) MOVE_PART(p, expert), MOVE_PART(up, expert)
// The routing holds no expert's number yet when a batch is only warmed up.
#define EXPERT_AT(slot) ((int)LEAST((uint)(int)routing[slot], EXPERTS - 1u))
#define MOVE_TO_SLOT(slot) MOVE_TO_EXPERT(EXPERT_AT(slot))
#define HAS_TILE(tile, size) ((tile) < moe_tiles[0])
#define TAKE_TILE(tile, size)                                           \
  __global const int *items = moe_tiles + 3 + (tile) * (2 + (size));       \
  const int first_item = 0, item_count = items[-1];                     \
  MOVE_TO_EXPERT(items[-2])
#else
#define ONE_TOKEN_EXPERTS
#define SORTED_EXPERTS
#define MOVE_TO_SLOT(slot)
#define HAS_TILE(tile, size) ((tile) * (size) < counts[count_at])
#define TAKE_TILE(tile, size) \
  __global const int *items = 0; \
  const int first_item = (tile) * (size), item_count = LEAST(size, counts[count_at] - first_item)
#endif

// The tile's i-th item, or its last if it has fewer; and the item whose activations it multiplies.
#define ITEM(i) (USED ? items[LEAST(i, item_count - 1)] : first_item + LEAST(i, item_count - 1))
#define SOURCE_OF(item) (INWARD ? (item) / MOST(USED, 1) : (item))
#define TILE_PARAMETERS __global const int *items, const int first_item, const int item_count
#define TILE items, first_item, item_count

// INWARD, the outputs are experts' hidden units, which go in groups of 32, with a token's slots side by side within each.
#define OUT_SPREAD (INWARD ? USED : 1)
#if OUT_HEAD_PITCH
#define OUT_AT(p, item, row) ((size_t)((item) / USED) * (p).pitch + (item) % USED * OUT_HEAD_PITCH + (p).first + (row))
#else
#define OUT_AT(p, item, row) (SPREAD_ROW(item, (p).pitch, OUT_SPREAD) + SPREAD_COLUMN((p).first + (row), OUT_SPREAD))
#endif

#define QUANTIZED (CODE_BITS(FORMAT_0) > 0)

// Activations are staged in groups of 32. For float weights a group is 32 floats. For quantized ones
// it is 32 signed bytes and four floats: their scale, then the scaled sums of each side and of both.
#define STAGED_WORDS (QUANTIZED ? 12 : 32)
