// The tables that the host writes before each step, as tables.py lays them out.

#define HEADER_WORDS 4
#define PAGE_TOKENS 32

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

// A layer's cache holds, for each KV head and page, the page's keys and then its values, in halves.
// Values go token by token. So do keys on a GPU; on a CPU they go dimension by dimension.
#define PAGE_HALVES (2 * PAGE_TOKENS * HEAD_DIM)
#define KEY_AT(token, dim) (KEYS_BY_DIM ? (dim) * PAGE_TOKENS + (token) : (token) * HEAD_DIM + (dim))
#define VALUE_AT(token, dim) ((PAGE_TOKENS + (token)) * HEAD_DIM + (dim))
