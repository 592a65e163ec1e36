// What the fused exchanges share. In one kernel, RANKS neighbouring ranks from `first_rank` on each send their
// piece of every row, wait for the others', and copy them into their own buffer. The data carries its own fence.
//
// Rank i's piece is floats edges[i]..edges[i + 1] of a row. With SUMS, it is instead the i-th of RANKS addends that lie
// side by side, and `out` gets `extra` plus their sum in rank order; the edges then say who sums what.

#define MOST_RANKS 8
#define FUSED_ARGUMENTS                                                                                                        \
  __global float *buffer, int pitch, __global float *out, __global const float *extra, int extra_pitch, __global uchar *slot,   \
      __global uchar *flags, __global const ulong *inboxes, __global uint *fence_table, __global ulong *waited,                 \
      __global const int *counts, int count_at, int base_at, int index, int first_rank, int own, int edge1, int edge2,          \
      int edge3, int edge4, int edge5, int edge6, int edge7, int edge8
#define EDGES {0, edge1, edge2, edge3, edge4, edge5, edge6, edge7, edge8}

// Marks what belongs to this exchange. It is scrambled, so that no sequence number matches memory that is still blank.
#define TAG (((uint)counts[base_at] + index ^ 0x5bd1e995u) * 0x9e3779b1u)

#define EACH_RANK(i) UNROLLED for (int i = 0; i < RANKS; i++)

INLINE void load_four(uint *words, __global const uchar *at) {
  const uint4 four = *(__global const uint4 *)at;
  words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
}

// How far each rank's copy of a slot is from this rank's. Ranks may share one.
INLINE void find_copies(long *distances, __global const ulong *inboxes, const int first_rank, const int own) {
  EACH_RANK(i) distances[i] = INBOXES ? (long)(inboxes[first_rank + i] - inboxes[first_rank + own]) : 0;
}

// How far from this rank's copy of a slot member i's writes land. It needs a `detour` named `around`.
#define FROM(i) distance_from(around, first_rank + (i))

// Whether what goes to all peers must be written for peer i, and has not been for an earlier one.
INLINE bool needs_copy(const long *distances, const int i, const int own) {
  bool is_new = i != own;
  EACH_RANK(earlier) is_new &= earlier >= i || earlier == own || distances[earlier] != distances[i];
  return is_new;
}
