// Writes each token's id and the EARLIER ones before it to `ngrams`, with no padding. A group has a span.

// The id at `offset` tokens into the span, which may be before it.
INLINE float id_at(__global const float *ids, __global const float *recurrent, const span s, const int offset, const float end_of_text) {
  if (offset >= 0) return ids[(size_t)(s.first + offset) * IDS_PITCH];
  return s.source < 0 ? end_of_text : recurrent[(s.source + 1) * EARLIER + offset];
}

// Oldest first, so that in its own slot an id is read before it is overwritten.
INLINE void keep(__global const float *ids, __global float *recurrent, const span s, const int slot, const int tokens, const float end_of_text) {
  UNROLLED for (int i = 0; i < EARLIER; i++) recurrent[slot * EARLIER + i] = id_at(ids, recurrent, s, tokens - EARLIER + i, end_of_text);
}

KERNEL list_ngrams(__global float *out, __global const float *ids, __global float *recurrent, __global float *ngrams, float end_of_text,
                   __global const int *step) {
  launch_next();
  await_previous();
  if (group_id(0) >= span_count(step)) return;
  const span s = span_at(step, group_id(0));
  for (int offset = local_id(); offset < s.count; offset += GROUP_SIZE) {
    bool ended = false;
    UNROLLED for (int back = 0; back <= EARLIER; back++) {
      const float id = ended ? end_of_text : id_at(ids, recurrent, s, offset - back, end_of_text);
      ngrams[(s.first + offset) * (EARLIER + 1) + back] = id, ended = back && id == end_of_text;
    }
  }
  group_barrier();
  if (local_id() == 0) {
    for (int i = 0; i < s.snapshots; i++) keep(ids, recurrent, s, snapshot_slot(s, i), s.snapshot_tokens + i, end_of_text);
    keep(ids, recurrent, s, s.target, s.count, end_of_text);
  }
  group_barrier();  // Without it, PoCL 3 runs the lines above for every work-item.
}
