// The kernel that moves a parcel over the link, beside other kernels. parcels.cl has the layout.
//
// Its work-groups are few and large, so that they keep few compute units from the arithmetic. Each is cut into teams of
// TEAM work-items, which take the batches in turn and go at their own pace. In each round a team sends a batch, and fetches
// the peers' parts of the one before. Its flag counts its rounds. It waits only for the same team of each peer to end an
// earlier round, so it needs no other work-group of its own kernel to be running.

#define IN_TEAM (local_id() % TEAM)
#if TEAM == GROUP_SIZE
#define team_barrier() group_barrier()
#else
#define team_barrier() asm volatile("bar.sync %0, %1;" ::"r"(local_id() / TEAM), "n"(TEAM) : "memory")
#endif

// A work-item has so many loads in flight, to cover the link's round trip.
#define DEPTH (SCATTERED ? 5 : 4)
#define EACH_RUN(first, quads) ROLLED for (int first = IN_TEAM; first < (quads); first += TEAM * DEPTH)
#define EACH_QUAD(i, at, first) UNROLLED for (int i = 0, at = first; i < DEPTH; i++, at += TEAM)
#define NO_QUAD make_uint4(0, 0, 0, 0)

INLINE void move_block(__global uint4 *to, __global const uint4 *from, const int quads) {
  EACH_RUN(first, quads) {
    uint4 held[DEPTH];
    EACH_QUAD(i, at, first) held[i] = at < quads ? from[at] : NO_QUAD;
    EACH_QUAD(i, at, first) if (at < quads) to[at] = held[i];
  }
}

// Two moves, one each way over the link. A read cannot pass an earlier write there, so they alternate.
INLINE void swap_blocks(__global uint4 *sent_to, __global const uint4 *sent, const int sent_quads, __global uint4 *fetched_to,
                        __global const uint4 *fetched, const int fetched_quads) {
  EACH_RUN(first, MOST(sent_quads, fetched_quads)) {
    uint4 leaving[DEPTH], arriving[DEPTH];
    EACH_QUAD(i, at, first) leaving[i] = at < sent_quads ? sent[at] : NO_QUAD;
    EACH_QUAD(i, at, first) {
      if (at < sent_quads) sent_to[at] = leaving[i];
      arriving[i] = at < fetched_quads ? fetched[at] : NO_QUAD;
    }
    EACH_QUAD(i, at, first) if (at < fetched_quads) fetched_to[at] = arriving[i];
  }
}

// A sum of up to MOST_RANKS addends stays in range at four times the scale of the largest, so nobody need search it.
INLINE int exponent_of_sum(__global const int *exponents, const int addend_quads) {
  int largest = 0;
  EACH_RANK(i) largest = MOST(largest, exponents[4 * i * addend_quads]);
  return largest + 2;
}

// Sums a shard's blocks, which lie `addend_quads` apart from `first` on, into `sum`, which is one of them.
INLINE void sum_blocks(__global uint4 *sum, __global uint4 *first, const int addend_quads, const int quads, const int row_quads, const int batch) {
  __global const int *exponents = (__global const int *)(first + quads - LINE_QUADS);
  for (int quad = IN_TEAM; quad < batch * row_quads; quad += TEAM) {
    const int row = quad / row_quads;
    float values[UNIT], sums[UNIT];
    uint words[UNIT_WORDS];
    EACH_RANK(i) {
      load_four(words, (__global const uchar *)(first + i * addend_quads + quad));
      decode(values, words, SCALED ? exponents[4 * i * addend_quads + row] : 0);
      UNROLLED for (int j = 0; j < UNIT; j++) sums[j] = i ? sums[j] + values[j] : values[j];
    }
    encode(words, sums, SCALED ? exponent_of_sum(exponents + row, addend_quads) : 0);
    sum[quad] = make_uint4(words[0], words[1], words[2], words[3]);
  }
  team_barrier();
  for (int row = IN_TEAM; SCALED && row < batch; row += TEAM)
    ((__global int *)(sum + quads - LINE_QUADS))[row] = exponent_of_sum(exponents + row, addend_quads);
  team_barrier();
}

// Waits until this team of every peer has ended `count` rounds.
INLINE void await_rounds(__global ulong *rounds, const int count, const ulong tag, const detour around, __global uint *fence_table,
                         const int first_rank, const int own) {
  for (int i = IN_TEAM; count && i < RANKS; i += TEAM) {
    for (uint spins = 1; i != own; spins++) {
      const ulong flag = load_acquire_wide(rounds + i + FROM(i) / 8);
      if ((flag >> 32 == tag && (int)flag >= count) || !keeps_waiting(spins, fence_table, first_rank + own, first_rank + i)) break;
    }
  }
  team_barrier();
}

// Publishes all that the team sent before its last barrier.
INLINE void publish_rounds(__global ulong *rounds, const int count, const ulong tag, const long *distances, const int own) {
  for (int i = IN_TEAM; i < RANKS; i += TEAM)
    if (needs_copy(distances, i, own)) store_release_wide(rounds + own + distances[i] / 8, tag << 32 | count);
}

#define IS_BATCH(number) ((number) >= 0 && (number) < batches)
#define EACH_PEER(i) ROLLED for (int i = 0; i < RANKS; i++) if (i != own)
#define SLOT_TO(i) ((__global uint4 *)(slot + distances[i]))
#define SLOT_FROM(i) ((__global const uint4 *)(slot + FROM(i)))
// What rank i gives to all of its peers: its piece, its shard of the sum, or its whole addend.
#define GIVEN(number, i) BLOCK(number, i, SUMS && !SCATTERED ? 0 : i)
#define GIVEN_QUADS(i) (SUMS && !SCATTERED ? starts[RANKS] : BLOCK_QUADS(i))

KERNEL carry_parcel(PARCEL_ARGUMENTS) {
  FIND_BLOCKS;
  const int teams = group_count(0) * (GROUP_SIZE / TEAM), team = local_id() / TEAM * group_count(0) + group_id(0);
  // Even no rows take a batch: a slot may be written again only once all ranks have begun the next exchange.
  const int batches = MOST(1, CEIL_DIV(counts[count_at], batch));
  const ulong tag = TAG;
  const detour around = detour_of(inboxes);
  __global ulong *rounds = (__global ulong *)flags + team * 2 * RANKS;
  long distances[RANKS];
  find_copies(distances, inboxes, first_rank, own);
  await_previous();
  if (team >= batches) return;

  ROLLED for (int round = 0, sent = team; sent - (1 + SCATTERED) * teams < batches; round++, sent += teams) {
    const int fetched = sent - (1 + SCATTERED) * teams;
#if SCATTERED
    // A batch takes three rounds: its addends are sent, their sums are sent, and those are fetched.
    const int summed = sent - teams;
    if (IS_BATCH(sent)) EACH_PEER(i) move_block(SLOT_TO(i) + BLOCK(sent, own, i), parcel + BLOCK(sent, own, i), BLOCK_QUADS(i));
    await_rounds(rounds, round, tag, around, fence_table, first_rank, own);
    if (IS_BATCH(summed)) {
      EACH_PEER(i) move_block(parcel + BLOCK(summed, i, own), SLOT_FROM(i) + BLOCK(summed, i, own), BLOCK_QUADS(own));
      team_barrier();
      sum_blocks(parcel + GIVEN(summed, own), parcel + BLOCK(summed, 0, own), starts[RANKS], BLOCK_QUADS(own), ROW_QUADS(own), batch);
      EACH_PEER(i) if (needs_copy(distances, i, own)) move_block(SLOT_TO(i) + GIVEN(summed, own), parcel + GIVEN(summed, own), GIVEN_QUADS(own));
      team_barrier();
    }
    if (summed < batches) publish_rounds(rounds, round + 1, tag, distances, own);
    if (IS_BATCH(fetched)) EACH_PEER(i) move_block(parcel + GIVEN(fetched, i), SLOT_FROM(i) + GIVEN(fetched, i), GIVEN_QUADS(i));
#else
    await_rounds(rounds, round, tag, around, fence_table, first_rank, own);
    EACH_PEER(i) {
      const int sent_quads = IS_BATCH(sent) && needs_copy(distances, i, own) ? GIVEN_QUADS(own) : 0;
      swap_blocks(SLOT_TO(i) + GIVEN(sent, own), parcel + GIVEN(sent, own), sent_quads,
                  parcel + GIVEN(fetched, i), SLOT_FROM(i) + GIVEN(fetched, i), IS_BATCH(fetched) ? GIVEN_QUADS(i) : 0);
    }
    team_barrier();
    if (IS_BATCH(sent)) publish_rounds(rounds, round + 1, tag, distances, own);
#endif
    // No work-item may spin while another of its warp has yet to publish.
    team_barrier();
  }
}
