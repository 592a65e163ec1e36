// The tables that the host writes before each step, as step_metadata.py lays them out.

#define HEADER_WORDS 4
#define PAGE_TOKENS 32
#define SPAN_WORDS 7

INLINE int token_count(__global const int *step) { return step[0]; }
INLINE int output_count(__global const int *step) { return step[1]; }
INLINE int token_id(__global const int *step, const int token) { return step[HEADER_WORDS + 2 * token]; }
INLINE int position_of(__global const int *step, const int token) { return step[HEADER_WORDS + 2 * token + 1]; }

// The pages of a token's sequence. Tokens of one span share the pointer.
INLINE __global const int *pages_of(__global const int *step, const int token) {
  return step + step[HEADER_WORDS + 2 * token_count(step) + token];
}

INLINE int output_token(__global const int *step, const int output) {
  return step[HEADER_WORDS + 3 * token_count(step) + output];
}

// The same for a layer with a sliding window, whose pages are in a pool of their own.
INLINE __global const int *window_pages_of(__global const int *step, const int token) {
  return pages_of(step, token) + pages_of(step, token)[-1];
}

// A span's tokens, and the slots of its recurrent state (see StateSlots). A negative source means zeros.
// The first of its snapshots is of the state after `snapshot_tokens` tokens, and each other one a token later.
typedef struct {
  int first, count, source, target, snapshots, snapshot_tokens;
  __global const int *pages;
} span;

INLINE span span_before(__global const int *pages) {
  const span found = {pages[-7], pages[-6], pages[-5], pages[-4], pages[-3], pages[-2], pages};
  return found;
}
INLINE int snapshot_slot(const span s, const int snapshot) { return s.pages[-8 - snapshot]; }

// The slot of the snapshot after so many of the span's tokens, or -1 if there is none.
INLINE int snapshot_after(const span s, const int tokens) {
  return tokens >= s.snapshot_tokens && tokens < s.snapshot_tokens + s.snapshots ? snapshot_slot(s, tokens - s.snapshot_tokens) : -1;
}

INLINE int span_count(__global const int *step) { return step[3]; }
INLINE span span_at(__global const int *step, const int index) {
  return span_before(step + step[HEADER_WORDS + 3 * token_count(step) + output_count(step) + index]);
}
