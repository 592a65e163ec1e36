// The fused exchange of many rows, which is bound by the link. A work-group takes one row at a time, and each row has
// flags of its own, so some rows are read while others are written and the link works in both directions.
//
// With SUMS it is a reduce-scatter and an all-gather: each rank sums its shard of the addends, and sends that on.
// A flag also carries the exponent of a SCALED wire format (see row_units.cl).

#define PHASES 2
#define FLAG(phase, rank) ((__global ulong *)flags + ((size_t)row * PHASES + (phase)) * RANKS + (rank))

// Publishes all that the work-group has sent for this row, and waits until every peer has too. A release takes
// microseconds, so those for all peers are one instruction of neighbouring work-items.
#define MEET(phase, exponent)                                                                                                     \
  {                                                                                                                               \
    group_barrier();                                                                                                              \
    const ulong began = group_id(0) + local_id() == 0 ? now_ns() : 0;                                                             \
    for (int i = local_id(); i < RANKS; i += GROUP_SIZE) {                                                                        \
      long distance = 0;                                                                                                          \
      bool tells = false;                                                                                                         \
      EACH_RANK(peer) if (peer == i) distance = distances[peer], tells = needs_copy(distances, peer, own);                        \
      if (tells) store_release_wide(FLAG(phase, own) + distance / 8, (ulong)tag << 32 | (exponent));                              \
    }                                                                                                                             \
    group_barrier();                                                                                                              \
    for (int i = local_id(); i < RANKS; i += GROUP_SIZE) {                                                                        \
      ulong flag = exponent;                                                                                                      \
      for (uint spins = 1; i != own && (flag = load_acquire_wide(FLAG(phase, i) + FROM(i) / 8)) >> 32 != tag; spins++)            \
        if (!keeps_waiting(spins, fence_table, first_rank + own, first_rank + i)) break;                                          \
      exponents[i] = (int)flag;                                                                                                   \
    }                                                                                                                             \
    group_barrier();                                                                                                              \
    if (began) add_to(waited, now_ns() - began);                                                                                  \
  }

KERNEL exchange_rows(FUSED_ARGUMENTS) {
  LOCAL_ARRAY float scratch[GROUP_SCRATCH];
  LOCAL_ARRAY int exponents[RANKS];
  const int edges[] = EDGES, rows = counts[count_at], addend_pitch = SUMS ? pitch / RANKS : 0;
  const uint tag = TAG;
  const detour around = detour_of(inboxes);
  int own_start = 0, own_length = 0;
  long distances[RANKS];
  EACH_RANK(i) if (i == own) own_start = edges[i], own_length = edges[i + 1] - edges[i];
  find_copies(distances, inboxes, first_rank, own);
  launch_next();
  await_previous();

  for (int row = group_id(0); row < rows; row += group_count(0)) {
    __global float *own_row = buffer + (size_t)row * pitch + own * addend_pitch;
    __global uchar *sent = slot + (size_t)row * pitch * 4;
    float values[UNIT];
    uint words[RANKS][UNIT_WORDS];
#define PIECE(sender, start) (sent + ((sender) * addend_pitch + (start)) * 4)
#if SUMS
    const int addend_exponent = exponent_of(own_row, edges[RANKS], scratch);
    EACH_RANK(i) EACH_UNIT(unit, i == own ? 0 : edges[i + 1] - edges[i]) {
      read_floats(values, own_row + edges[i] + unit * UNIT);
      encode(words[0], values, addend_exponent);
      send_unit(PIECE(own, edges[i]) + distances[i], (edges[i + 1] - edges[i]) / UNIT, unit, words[0]);
    }
    MEET(0, addend_exponent);
    // The shard's sum takes the place of this rank's addend.
    EACH_UNIT(unit, own_length) {
      float sums[UNIT];
      EACH_RANK(i) if (i != own) receive_unit(words[i], PIECE(i, own_start) + FROM(i), own_length / UNIT, unit);
      EACH_RANK(i) {
        if (i == own) read_floats(values, own_row + own_start + unit * UNIT);
        else decode(values, words[i], exponents[i]);
        UNROLLED for (int j = 0; j < UNIT; j++) sums[j] = i ? sums[j] + values[j] : values[j];
      }
      write_floats(own_row + own_start + unit * UNIT, sums);
    }
#endif
    const int exponent = exponent_of(own_row + own_start, own_length, scratch);
    EACH_UNIT(unit, own_length) {
      read_floats(values, own_row + own_start + unit * UNIT);
      encode(words[0], values, exponent);
      EACH_RANK(i) if (needs_copy(distances, i, own)) send_unit(PIECE(own, own_start) + distances[i], own_length / UNIT, unit, words[0]);
    }
    MEET(1, exponent);
    int longest = 0;
    EACH_RANK(i) longest = MOST(longest, edges[i + 1] - edges[i]);
    EACH_UNIT(unit, longest) {
#define HAS(i) (unit * UNIT < edges[(i) + 1] - edges[i])
      EACH_RANK(i) if (i != own && HAS(i)) receive_unit(words[i], PIECE(i, edges[i]) + FROM(i), (edges[i + 1] - edges[i]) / UNIT, unit);
      EACH_RANK(i) {
        const int at = edges[i] + unit * UNIT;
        if (!HAS(i) || (i == own && !SUMS)) continue;
        // Every rank must end with the same sum, so this one's own goes through the wire format too.
        if (i == own) read_floats(values, own_row + at), encode(words[i], values, exponent);
        decode(values, words[i], exponents[i]);
        if (SUMS && extra) {
          float added[UNIT];
          read_floats(added, extra + (size_t)row * extra_pitch + at);
          UNROLLED for (int j = 0; j < UNIT; j++) values[j] = added[j] + values[j];
        }
        write_floats(SUMS ? out + (size_t)row * addend_pitch + at : own_row + at, values);
      }
    }
  }
}
