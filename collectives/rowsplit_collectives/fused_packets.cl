// The fused exchange of a few rows, which is bound by latency: it takes one write and one read, and no fence.
//
// A packet is three floats and a check word, made of them and of the exchange's tag. A reader polls the packet until
// the check holds, so neither an old packet nor one that has half arrived is taken. A packet is one store, which
// hardware does not tear; in a wider one, tears would be so common that some would pass the check. Axis 1 is the row.
//
// Where ranks sum through memory that they share, every rank reading every addend may fill the link. Then they take turns
// to sum a run of packets, and the others read only that sum, which takes a second trip and changes no bit.

#define MOST_ADDEND_READS 24  // by all ranks, of all rows
#define PAUSE_NS 3000         // about what a write takes to reach host memory
#define RETRY_NS 2000
#define LINE_PACKETS 8
#define LINES(floats) CEIL_DIV((floats) / 3, LINE_PACKETS)

// A work-group takes every group_count(0)-th RUN of packets. So ranks with unlike work-groups agree on whose turn each is.
#define EACH_PACKET(k, floats) \
  for (int k = first; 3 * k < (floats); k += GROUP_SIZE + (k % RUN + GROUP_SIZE < RUN ? 0 : (group_count(0) - 1) * RUN))

INLINE uint check_of(const uint *packet, const uint tag) { return tag ^ packet[0] * 0x85ebca6bu + packet[1] * 0xc2b2ae35u + packet[2] * 0x27d4eb2fu; }

KERNEL exchange_packets(FUSED_ARGUMENTS) {
  const int edges[] = EDGES, row = group_id(1), first = group_id(0) * RUN + local_id();
  const uint tag = TAG;
  const detour around = detour_of(inboxes);
  const bool is_live = row < counts[count_at];
  int starts[RANKS], lengths[RANKS], own_start = 0, own_length = 0, longest = 0;
  long distances[RANKS];
  EACH_RANK(i) {
    starts[i] = SUMS ? i * (pitch / RANKS) : edges[i], lengths[i] = SUMS ? edges[RANKS] : edges[i + 1] - edges[i];
    if (i == own) own_start = starts[i], own_length = lengths[i];
    longest = MOST(longest, lengths[i]);
  }
  find_copies(distances, inboxes, first_rank, own);
  buffer += (size_t)row * pitch, slot += (size_t)row * (LINES(pitch) + RANKS) * LINE_PACKETS * 16;
  const bool is_crowded = RANKS > 2 && (!INBOXES || inboxes[IS_ANY_SHARED]);
  const bool takes_turns = SUMS && is_crowded && RANKS * (RANKS - 1) * counts[count_at] > MOST_ADDEND_READS;
  const int summer = takes_turns ? group_id(0) % RANKS : own;
#define IS_AWAITED(i) ((i) != own && (summer == own || summer == (i)))
  launch_next();
  await_previous();
  if (!is_live) return;

#define PACKET(start, rank, k) (slot + ((LINES(start) + (rank)) * LINE_PACKETS + (k)) * 16)
#define ARRIVAL(i, k) (PACKET(starts[i], i, k) + FROM(i))
  EACH_PACKET(k, takes_turns && summer == own ? 0 : own_length) {
    uint packet[4];
    UNROLLED for (int j = 0; j < 3; j++) packet[j] = as_uint(buffer[own_start + LEAST(3 * k + j, own_length - 1)]);
    packet[3] = check_of(packet, tag);
    EACH_RANK(i) if (needs_copy(distances, i, own)) store_uncached(PACKET(own_start, own, k) + distances[i], packet);
  }

  const ulong began = first + row == 0 ? now_ns() : 0;
  // In memory that they share, the polls of many ranks would hold up the very writes that they wait for. So they pause
  // before each, and try an ordinary load first, which is cheaper. With several rows, one work-item polls for each peer.
  const bool polls_gently = is_crowded && GROUP_SIZE > 1 && !(takes_turns && summer == own);
  if (polls_gently) pause_for(PAUSE_NS);
  if (polls_gently && counts[count_at] > 1) {
    EACH_RANK(i) if (local_id() == 32 * i && IS_AWAITED(i) && 3 * (first - local_id()) < lengths[i]) {
      uint packet[4], spins = 0;
      for (const int last = LEAST(first - local_id() + GROUP_SIZE, CEIL_DIV(lengths[i], 3)) - 1;; pause_for(PAUSE_NS)) {
        load_uncached(packet, ARRIVAL(i, last));
        if (packet[3] == check_of(packet, tag) || !keeps_waiting(++spins, fence_table, first_rank + own, first_rank + i)) break;
      }
    }
    group_barrier();
  }
  EACH_PACKET(k, longest) {
    uint packets[RANKS][4], missing = 0;
    float added[3], own_addend[3];
    UNROLLED for (int j = 0; j < 3 * SUMS; j++) {
      const int at = LEAST(3 * k + j, longest - 1);
      added[j] = extra ? extra[(size_t)row * extra_pitch + at] : -0.0f, own_addend[j] = buffer[own_start + at];
    }
    EACH_RANK(i) missing |= (uint)(IS_AWAITED(i) && 3 * k < lengths[i]) << i;
    for (uint spins = 1; missing; spins++) {
      int peer = 0;
      EACH_RANK(i) {
        if (!(missing >> i & 1)) continue;
        if (polls_gently && spins == 1) load_four(packets[i], ARRIVAL(i, k));
        else load_uncached(packets[i], ARRIVAL(i, k));
      }
      EACH_RANK(i) if (missing >> i & 1 && packets[i][3] == check_of(packets[i], tag)) missing ^= 1u << i;
      EACH_RANK(i) if (missing >> i & 1) peer = i;
      if (missing && !keeps_waiting(spins, fence_table, first_rank + own, first_rank + peer)) return;
      if (missing && polls_gently) pause_for(RETRY_NS);
    }
    uint sums[4];
    UNROLLED for (int j = 0; j < 3; j++) {
      float sum = -0.0f;
      EACH_RANK(i) {
        if (SUMS) sum += IS_AWAITED(i) ? as_float(packets[i][j]) : summer == own ? own_addend[j] : -0.0f;
        else if (i != own && 3 * k + j < lengths[i]) buffer[starts[i] + 3 * k + j] = as_float(packets[i][j]);
      }
      if (SUMS && 3 * k + j < longest) out[(size_t)row * (pitch / RANKS) + 3 * k + j] = added[j] + sum;
      sums[j] = as_uint(sum);
    }
    sums[3] = check_of(sums, tag);
    EACH_RANK(i) if (takes_turns && summer == own && needs_copy(distances, i, own)) store_uncached(PACKET(own_start, own, k) + distances[i], sums);
  }
  if (first + row == 0) add_to(waited, now_ns() - began);
}
