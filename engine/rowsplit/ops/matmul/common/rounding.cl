// How a GPU's matmuls round their activations: to bytes in groups of 32, or to f16 by rows.

// Before either, a norm that is fused with quantized weights keeps 20 bits of each input, so that no more need cross a
// link. The value goes to the middle of what is dropped, which errs half as much as an f16 does. `wire_bits` counts on
// every kernel that rounds its activations for such weights to do so.
INLINE float coarsened(const float value) { return as_float((as_uint(value) & 0xfffff000u) | 0x800u); }
INLINE float4 coarsened_four(const float4 four) { return make_float4(coarsened(four.x), coarsened(four.y), coarsened(four.z), coarsened(four.w)); }

// `top` is the bits of the group's largest size. A group that is all under 1e-30 counts as zeros.
INLINE uint rounded_bytes(const float4 four, const uint top) {
  const float factor = as_float(top) < 1e-30f ? 0.0f : 127.0f / as_float(top);
#define ROUNDED(value) as_uint(mul_add(value, factor, ROUNDER))
#if CUDA
  return __byte_perm(__byte_perm(ROUNDED(four.x), ROUNDED(four.y), 0x40), __byte_perm(ROUNDED(four.z), ROUNDED(four.w), 0x40), 0x5410);
#else
  return (ROUNDED(four.x) & 255u) | (ROUNDED(four.y) & 255u) << 8 | (ROUNDED(four.z) & 255u) << 16 | ROUNDED(four.w) << 24;
#endif
}

// The power of two that brings a float with this biased exponent to 2^13, and its inverse.
INLINE float into_f16_range(const int exponent) { return as_float((uint)(127 + 127 + 13 - MOST(exponent, 32)) << 23); }
INLINE float out_of_f16_range(const int exponent) { return as_float((uint)(MOST(exponent, 32) - 13) << 23); }

// The next two make no difference between a row and that row already rounded to the precision of an f16.
INLINE int rounded_exponent(const uint top) { return (int)((top + 0x1000u) >> 23); }
INLINE float without_subnormals(const float scaled) { return (as_uint(scaled) & 0x7fffffffu) < 0x38fff000u ? 0.0f : scaled; }
