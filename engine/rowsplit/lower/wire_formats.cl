// How activations cross a link in fused_rows.cl. WIRE is the bits of one.
//
// The narrow formats round as a matmul's packing does. Packing what was decoded gives what packing the original
// would have, so a matmul that is all that reads the value, perhaps through a norm, gives the same bits.

#define SCALED (WIRE == 16)
#define UNIT (WIRE == 8 ? 32 : WIRE == 32 ? 4 : 8)
#define UNIT_WORDS (WIRE == 8 ? 9 : UNIT * WIRE / 32)

#if WIRE == 32
INLINE void encode(uint *words, const float *values, const int exponent) { UNROLLED for (int i = 0; i < 4; i++) words[i] = as_uint(values[i]); }
INLINE void decode(float *values, const uint *words, const int exponent) { UNROLLED for (int i = 0; i < 4; i++) values[i] = as_float(words[i]); }
#elif WIRE == 20
// What a fused norm keeps of its input: the high half of each float, and then the next nibble of each.
INLINE void encode(uint *words, const float *values, const int exponent) {
  UNROLLED for (int i = 0; i < 4; i++) words[i] = as_uint(values[2 * i]) >> 16 | (as_uint(values[2 * i + 1]) & 0xffff0000u);
  words[4] = 0;
  UNROLLED for (int i = 0; i < 8; i++) words[4] |= (as_uint(values[i]) >> 12 & 15u) << 4 * i;
}
INLINE void decode(float *values, const uint *words, const int exponent) {
  UNROLLED for (int i = 0; i < 8; i++) values[i] = coarsened(as_float(words[i / 2] >> i % 2 * 16 << 16 | (words[4] >> 4 * i & 15u) << 12));
}
#elif WIRE == 16
INLINE void encode(uint *words, const float *values, const int exponent) {
  const float up = into_f16_range(exponent);
  UNROLLED for (int i = 0; i < 4; i++) words[i] = to_half(values[2 * i] * up) | (uint)to_half(values[2 * i + 1] * up) << 16;
}
INLINE void decode(float *values, const uint *words, const int exponent) {
  UNROLLED for (int i = 0; i < 8; i++) values[i] = from_half(words[i / 2] >> i % 2 * 16) * out_of_f16_range(exponent);
}
#else
// A group's bytes, and then its largest size, which comes back exactly.
INLINE void encode(uint *words, const float *values, const int exponent) {
  uint top = 0;
  UNROLLED for (int i = 0; i < 32; i++) top = MOST(top, as_uint(values[i]) & 0x7fffffffu);
  UNROLLED for (int i = 0; i < 8; i++) words[i] = rounded_bytes(make_float4(values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]), top);
  words[8] = top;
}
INLINE void decode(float *values, const uint *words, const int exponent) {
  const float top = as_float(words[8]);
  UNROLLED for (int i = 0; i < 32; i++) {
    const float code = signed_byte_value(words[i / 4], i % 4);
    values[i] = code == 127.0f ? top : code == -127.0f ? -top : code * (top * (1.0f / 127.0f));
  }
}
#endif
