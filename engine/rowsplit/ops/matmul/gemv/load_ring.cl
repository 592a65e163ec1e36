// Loads the weights of matvec.cl on Hopper. An extra warp fills a ring buffer in local memory with bulk copies,
// each of which holds the spans of some neighbouring slots (see tiling.cl). The ring holds more than registers
// could, so memory stays busy while the activations are awaited and quantized. Only IN_FLIGHT_BYTES are requested
// at once, or the activations would queue behind them.

#define COPY_SPANS LEAST(SLOTS, MOST_COPY_SPANS)
#define COPY_BYTES(f) (COPY_SPANS * SPAN_BYTES(f))
// A warp's copies are at most two steps apart, so with so many mbarriers it cannot wait a whole lap ahead. More take longer to set up.
#define MBARRIERS (4 * GROUP_SIZE / (TILE_ROWS * COPY_SPANS))
#define STAGES(f) LEAST(MBARRIERS, RING_BYTES / COPY_BYTES(f))
#define IN_FLIGHT(f) LEAST(LEAST(STAGES(f), MBARRIERS / 2), CEIL_DIV(IN_FLIGHT_BYTES, COPY_BYTES(f)))
#define FULL(copy) (local_address(ring + RING_BYTES) + (copy) % MBARRIERS * MBARRIER_BYTES)
#define FREE(copy) (FULL(copy) + MBARRIERS * MBARRIER_BYTES)
#define LAP(copy) ((copy) / MBARRIERS % 2)

typedef struct {
  const uchar *ring;
  uint copies;
} loader;

// Copies go by turn, step, team and slot. These are the teams that have a tile, and each one's copies in a step.
INLINE int busy_teams(const part p, const int turn) {
  int teams = 0;
  UNROLLED for (int team = 0; team < TEAMS; team++) teams += tile_of(p, turn / MATRICES, team) * TILE_ROWS < p.rows;
  return teams;
}
INLINE int team_copies(const format f, const int first_span) { return CEIL_DIV(LEAST(SLOTS, SPANS(f) - first_span), COPY_SPANS); }

// Returns the number of copies.
INLINE uint copy_all(const format f, const uchar *ring, const part p, const part up) {
  const size_t tile_bytes = row_blocks(f, COLUMNS) * TILE_BLOCK_BYTES(f);
  uint copy = 0;
  ROLLED for (int turn = 0, teams; (teams = busy_teams(p, turn)); turn++) {
    ROLLED for (int first = 0; first < SPANS(f); first += SLOTS) {
      ROLLED for (int team = 0; team < teams; team++) {
        const uchar *tile = (turn % MATRICES ? up.weights : p.weights) + tile_of(p, turn / MATRICES, team) * tile_bytes;
        ROLLED for (int span = first; span < LEAST(first + SLOTS, SPANS(f)); span += COPY_SPANS, copy++) {
          if (copy == STAGES(f)) await_previous();
          if (copy >= STAGES(f)) await_mbarrier(FREE(copy - STAGES(f)), LAP(copy - STAGES(f)));
          if (copy >= IN_FLIGHT(f)) await_mbarrier(FULL(copy - IN_FLIGHT(f)), LAP(copy - IN_FLIGHT(f)));
          const int bytes = LEAST(COPY_SPANS * SPAN_BLOCKS(f), row_blocks(f, COLUMNS) - span * SPAN_BLOCKS(f)) * TILE_BLOCK_BYTES(f);
          arrive_expecting(FULL(copy), bytes);
          copy_bulk(local_address(ring) + copy % STAGES(f) * COPY_BYTES(f), tile + span * SPAN_BYTES(f), bytes, FULL(copy), true);
        }
      }
    }
  }
  return copy;
}

INLINE void prepare_loader(uchar *ring) { init_mbarriers(FULL(0), 2 * MBARRIERS, MBARRIERS, COPY_SPANS / 2); }

// Returns whether this work-item multiplies: the extra warp only copies.
INLINE bool start_loader(const format f, loader *own, const part p, const part up, uchar *ring NEXT_ARGUMENTS) {
  own->ring = ring, own->copies = 0;
  if (local_id() == GROUP_SIZE) {
    const int copies = copy_all(f, ring, p, up);
    prefetch_pieces(FULL(0), MBARRIERS, copies, IN_FLIGHT(f), COPY_BYTES(f) NEXT);
  }
  return local_id() < GROUP_SIZE;
}

// This work-item's part of its row's sum, for one turn (see tiling.cl).
INLINE float turn_sum(const format f, loader *own, const part p, const part up, const int turn, const uint *staged) {
  const uchar *ring = own->ring;
  const int team = local_id() / TEAM_SIZE, own_copy = OWN_SLOT / COPY_SPANS, teams = busy_teams(p, turn);
  float sum = 0.0f;
  ROLLED for (int first = 0; first < SPANS(f); own->copies += teams * team_copies(f, first), first += SLOTS) {
    if (team >= teams || own_copy >= team_copies(f, first)) continue;
    const uint copy = own->copies + team * team_copies(f, first) + own_copy;
    const int span = first + OWN_SLOT;
    await_mbarrier(FULL(copy), LAP(copy));
    if (SPANS(f) % COPY_SPANS == 0 || span < SPANS(f)) {
      uint words[SPAN_WORDS];
      fetch_span(f, words, ring + copy % STAGES(f) * COPY_BYTES(f) + OWN_SLOT % COPY_SPANS * SPAN_BYTES(f), span);
      sum = add_span(f, words, span, staged, sum);
    }
    warp_barrier();
    arrive_if(local_id() % 32 == 0, FREE(copy));
  }
  return sum;
}
