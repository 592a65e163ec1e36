// Arithmetic on one value per work-item. simd.cl gives the same names to a CPU's vectors.

typedef uint word;
typedef float real;

#define from_bits(bits) as_float(bits)
#define to_bits(value) as_uint(value)
#define real_mul_add mul_add
INLINE real byte_value(const word bytes, const int index) {
#if NVIDIA  // Set into the mantissa of 2^23, which takes less of the integer unit than a conversion does.
  uint bits;
  asm("prmt.b32 %0, 0x4b000000, %1, %2;" : "=r"(bits) : "r"(bytes), "r"(0x3004 + index));
  return as_float(bits) - 8388608.0f;
#else
  return (float)(int)(bytes >> 8 * index & 255u);
#endif
}
INLINE real signed_byte_value(const word bytes, const int index) {
  return (float)((int)(bytes << (24 - 8 * index)) >> 24);
}

#if NVIDIA
INLINE real from_half(const word bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((ushort)bits));
  return value;
}
INLINE ushort to_half(const real value) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#define fast_exp2 exp2_by_hardware
INLINE real fast_exp2(const real power) {
  float value;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(power));
  return value;
}
#else
#if CLANG
#define LOAD_HALF(at) __builtin_load_halff((const half *)(at))
#define STORE_HALF(value, at) __builtin_store_halff(value, (half *)(at))
#else
#define LOAD_HALF(at) vload_half(0, (const half *)(at))
#define STORE_HALF(value, at) vstore_half_rte(value, 0, (half *)(at))
#endif
INLINE real from_half(const word bits) {
  const ushort low = (ushort)bits;
  return LOAD_HALF(&low);
}
INLINE ushort to_half(const real value) {
  ushort bits;
  STORE_HALF(value, &bits);
  return bits;
}
#if !CLANG
#define fast_exp2 exp2
#endif
#endif

#if NVIDIA
// Each of the low four nibbles of `choice` picks a byte: 0 to 3 from `a`, 4 to 7 from `b`.
INLINE uint pick_bytes(const uint a, const uint b, const uint choice) {
  uint picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(a), "r"(b), "r"(choice));
  return picked;
}
#endif
