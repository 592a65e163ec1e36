// An exchange of many rows in three kernels, so that the device can compute while the link works.
//
// `pack_parcel` encodes this rank's rows into its parcel, a buffer on its own device. `carry_parcel` sends that through
// the slot, and fetches the peers' pieces into it. It alone waits for peers (see carry_parcel.cl).
// `unpack_parcel` decodes what came. All three take fused.cl's arguments, and give the results that it describes.
//
// A parcel and a slot have one layout: batches of `batch` rows, and in each a block for every rank's piece. A block is
// its rows, and then their exponents if the wire format is SCALED. With SUMS a batch has a block for each shard of each
// addend. Sizes are in 16-byte quads.
//
// Among more than two ranks a sum is SCATTERED: each rank's carrier sums a shard, in the place of its own addend, and
// sends that on. Two ranks would save no bytes so, and they swap whole addends and sum as they unpack.

#define PARCEL_ARGUMENTS FUSED_ARGUMENTS, __global uint4 *parcel, int batch
#define SCATTERED (SUMS && RANKS > 2)
#define LINE_QUADS 8
#define UNITS(i) ((edges[(i) + 1] - edges[i]) / UNIT)
#define ROW_QUADS(i) CEIL_DIV(UNITS(i) * UNIT_WORDS, 4)
#define BLOCK_QUADS(i) (starts[(i) + 1] - starts[i])
#define BLOCK(number, addend, i) ((SUMS ? (number) * RANKS + (addend) : (number)) * starts[RANKS] + starts[i])
#define EXPONENTS(block, i) ((__global int *)((block) + BLOCK_QUADS(i) - LINE_QUADS))

// Blocks are whole cachelines, which a link moves fastest.
#define FIND_BLOCKS                \
  const int edges[] = EDGES;       \
  int starts[RANKS + 1] = {0};     \
  EACH_RANK(i) starts[i + 1] = starts[i] + (CEIL_DIV(batch * ROW_QUADS(i), LINE_QUADS) + SCALED) * LINE_QUADS

// A work-group has a row.
KERNEL pack_parcel(PARCEL_ARGUMENTS) {
  LOCAL_ARRAY float scratch[GROUP_SCRATCH];
  FIND_BLOCKS;
  const int row = group_id(0), rows = counts[count_at];
  int first = 0, end = edges[RANKS];
  EACH_RANK(i) if (!SUMS && i == own) first = edges[i], end = edges[i + 1];
  launch_next();
  await_previous();
  if (row >= rows) return;
  buffer += (size_t)row * pitch + SUMS * own * (pitch / RANKS);
  const int exponent = exponent_of(buffer + first, end - first, scratch);
  EACH_RANK(i) if (SUMS || i == own) {
    __global uint4 *block = parcel + BLOCK(row / batch, own, i);
    if (SCALED && local_id() == 0) EXPONENTS(block, i)[row % batch] = exponent;
    EACH_UNIT(unit, edges[i + 1] - edges[i]) {
      float values[UNIT];
      uint words[UNIT_WORDS];
      read_floats(values, buffer + edges[i] + unit * UNIT);
      encode(words, values, exponent);
      send_unit((__global uchar *)(block + row % batch * ROW_QUADS(i)), UNITS(i), unit, words);
    }
  }
}

// Work-group (i, row) has the i-th of the pieces that this rank lacks.
KERNEL unpack_parcel(PARCEL_ARGUMENTS) {
  FIND_BLOCKS;
  const int piece = group_id(0) + (!SUMS && group_id(0) >= own), row = group_id(1), rows = counts[count_at];
  launch_next();
  await_previous();
  if (row >= rows) return;
  EACH_RANK(i) if (i == piece) EACH_UNIT(unit, edges[i + 1] - edges[i]) {
    const int at = edges[i] + unit * UNIT;
    float values[UNIT], sums[UNIT];
    uint words[UNIT_WORDS];
    UNROLLED for (int addend = 0; addend < (SUMS && !SCATTERED ? RANKS : 1); addend++) {
      __global uint4 *block = parcel + BLOCK(row / batch, SCATTERED ? i : addend, i);
      receive_unit(words, (__global uchar *)(block + row % batch * ROW_QUADS(i)), UNITS(i), unit);
      decode(values, words, SCALED ? EXPONENTS(block, i)[row % batch] : 0);
      UNROLLED for (int j = 0; j < UNIT; j++) sums[j] = addend ? sums[j] + values[j] : values[j];
    }
    if (SUMS && extra) {
      read_floats(values, extra + (size_t)row * extra_pitch + at);
      UNROLLED for (int j = 0; j < UNIT; j++) sums[j] = values[j] + sums[j];
    }
    write_floats(SUMS ? out + (size_t)row * (pitch / RANKS) + at : buffer + (size_t)row * pitch + at, sums);
  }
}
