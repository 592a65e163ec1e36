// Loads the weights of matvec.cl on any GPU: a work-item always has its next span on the way to its registers.

#define NEXT_ARGUMENTS
#define NEXT
#define prepare_loader(memory)

typedef struct {
  uint words[SPAN_WORDS];
  __global const uchar *tile;
  bool busy;
} loader;

// Requests the first span. Returns whether this work-item multiplies, which here all do.
INLINE bool start_loader(const format f, loader *own, const part p, const part up, __local uchar *memory) {
  own->tile = turn_weights(f, p, up, 0), own->busy = OWN_SLOT < SPANS(f) && has_tile(p, 0);
  if (own->busy) fetch_span(f, own->words, own->tile + OWN_SLOT * SPAN_BYTES(f), OWN_SLOT);
  return true;
}

// This work-item's part of its row's sum, for one turn (see tiling.cl).
INLINE float turn_sum(const format f, loader *own, const part p, const part up, const int turn, __local const uint *staged) {
  float sum = 0.0f;
  ROLLED for (int span = OWN_SLOT; own->busy;) {
    sum = add_span(f, own->words, span, staged, sum);
    const bool ends_row = (span += SLOTS) >= SPANS(f);
    if (ends_row) own->tile = turn_weights(f, p, up, turn + 1), own->busy = has_tile(p, turn + 1), span = OWN_SLOT;
    if (own->busy) fetch_span(f, own->words, own->tile + span * SPAN_BYTES(f), span);
    if (ends_row) break;
  }
  return sum;
}
