// A warp multiplies 256 columns of a tile by ROWS tokens in halves, with the bits of gemm_mma/sm90.cl.

INLINE void add_chunk(const format f, float *sums, const uchar *tile, const uchar *x) {
  const int token = local_id() % 8 % ROWS, piece = local_id() % 32 / 8;
  scales cached[2];
  UNROLLED for (int k = 0; k < 16; k += 2) {
    uint left[8], right[4];
    load_blocks(right, local_address(x) + (k / 4 * ROWS + token) * 128 + ((2 * k % 8 + piece) ^ token) * 16, false);
    decode_16(f, left, cached, tile, 0, k), decode_16(f, left + 4, cached, tile, 0, k + 1);
    mma(sums, left, right[0], right[1]), mma(sums, left + 4, right[2], right[3]);
  }
}
