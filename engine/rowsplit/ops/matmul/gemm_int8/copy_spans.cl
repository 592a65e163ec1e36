// Brings spans of weights and of activations to local memory.

// Starts to copy a span of the warp's tiles, the first of which is `first_tile`. Blocks past a row's end become zeros.
INLINE void copy_weights(const format f, __local uchar *to, const part p, const part up, const int first_tile, const int span) {
  const int tile_bytes = row_blocks(f, COLUMNS) * TILE_BLOCK_BYTES(f);
  UNROLLED for (int r = 0; r < TILES; r++) {
    const int tile = LEAST(first_tile + (r >> GATED), (p.rows - 1) / TILE_ROWS);
    __global const uchar *from = (GATED && r % 2 ? up.weights : p.weights) + (size_t)tile * tile_bytes + span * SPAN_BYTES(f);
    UNROLLED for (int first = 0; first < SPAN_BYTES(f); first += 512) {
      const int at = first + 16 * LANE;
      const bool present = tile_bytes % SPAN_BYTES(f) == 0 || span * SPAN_BYTES(f) + at < tile_bytes;
      if (at < SPAN_BYTES(f)) copy_piece(to + r * SPAN_BYTES(f) + at, from + (present ? at : 0), present);
    }
  }
}

// Starts to copy a span of the tokens' activations. The caller is number `copier` of `copiers` who do.
INLINE void copy_activations(const format f, __local uchar *to, __global const uchar *packed, const int capacity,
                             __local const int *own_items, const int span, const int copier, const int copiers) {
  packed += (size_t)span * (SPAN_GROUPS(f) / 2) * PAIR_BYTES(capacity);
  // In each pair of groups, a token has four pieces of codes and one of scales.
  UNROLLED for (int first = 0; first < 4 * TOKENS; first += copiers) {
    const int piece = first + copier, n = piece / 4;
    if (4 * TOKENS % copiers && n >= TOKENS) continue;
    __global const uchar *from = packed + CODES_AT(SOURCE_AT(n)) + piece % 4 * 16;
    UNROLLED for (int pair = 0; pair < SPAN_GROUPS(f) / 2; pair++)
      copy_piece(to + pair * PAIR_BYTES(TOKENS) + CODES_AT(n) + piece % 4 * 16, from + pair * PAIR_BYTES(capacity), true);
    if (piece % 4 < SPAN_GROUPS(f) / 2)
      copy_piece(to + piece % 4 * PAIR_BYTES(TOKENS) + SCALES_AT(n, TOKENS), packed + piece % 4 * PAIR_BYTES(capacity) + SCALES_AT(SOURCE_AT(n), capacity), true);
  }
}
