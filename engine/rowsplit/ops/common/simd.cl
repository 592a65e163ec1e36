// Arithmetic on a CPU's vectors, under the names that scalar.cl gives to single values.
//
// An old PoCL may compile for a lesser CPU than it runs on, so AVX-512 is asked for function by function.
// A kernel's entry cannot carry that request: it hands its work to one OUTLINED function.

#if AVX512
#define LANES 16
#if GRID_PLANES  // See quant/blocks/grid.cl.
#define WIDE __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi"), min_vector_width(512)))
#elif VNNI
#define WIDE __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"), min_vector_width(512)))
#else
#define WIDE __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"), min_vector_width(512)))
#endif
#define VECTOR(type) type##16
#else
#define LANES 8
#define WIDE
#define VECTOR(type) type##8
#endif
#undef INLINE
#define INLINE static inline __attribute__((always_inline)) WIDE
#define OUTLINED static __attribute__((noinline)) WIDE

typedef VECTOR(uint) word;
typedef VECTOR(int) whole;
typedef VECTOR(float) real;
typedef VECTOR(ushort) f16s;
typedef VECTOR(char) int8s;

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#if CLANG
// A plain "unroll" lets clang unroll in part before inlining has shown the count, and then never in full.
#undef UNROLLED
#define UNROLLED _Pragma("clang loop unroll(full)")
#define CAST(value, type) __builtin_astype(value, type)
#define CONVERT(value, type, element) __builtin_convertvector(value, type)
#define PREFETCH(at, level) __builtin_prefetch((const void *)(size_t)(at), 0, 4 - (level))
typedef word unaligned_word __attribute__((aligned(1)));
typedef f16s unaligned_f16s __attribute__((aligned(1)));
#define LOAD_WORDS(at) (*(__global const unaligned_word *)(at))
#define LOAD_F16S(at) (*(__global const unaligned_f16s *)(at))
#define from_bits(bits) CAST(bits, real)
#define to_bits(value) CAST(value, word)
#define to_signed(bits) CAST(bits, whole)
#else
#define CONVERT(value, type, element) JOIN(convert_, VECTOR(element))(value)
#define PREFETCH(at, level) ((void)0)
#define LOAD_WORDS(at) vload8(0, (__global const uint *)(at))
#define LOAD_F16S(at) vload8(0, (__global const ushort *)(at))
#define from_bits as_float8
#define to_bits as_uint8
#define to_signed as_int8
#endif
#define to_real(value) CONVERT(value, real, float)

#if AVX2
// x86 builtins take GCC's kind of vector.
typedef float x86_floats __attribute__((vector_size(4 * LANES)));
typedef int x86_ints __attribute__((vector_size(4 * LANES)));
typedef short x86_shorts __attribute__((vector_size(4 * LANES)));
typedef char x86_bytes __attribute__((vector_size(4 * LANES)));
typedef short x86_f16s __attribute__((vector_size(2 * LANES)));
#define X86(value) CAST(value, x86_floats)
#endif

INLINE real real_mul_add(const real a, const real b, const real c) {
#if AVX512
  return CAST(__builtin_ia32_vfmaddps512_mask(X86(a), X86(b), X86(c), (ushort)-1, 4), real);
#elif AVX2
  return CAST(__builtin_ia32_vfmaddps256(X86(a), X86(b), X86(c)), real);
#else
  return fma(a, b, c);
#endif
}

INLINE real widen(const f16s bits) {
#if AVX512
  return CAST(__builtin_ia32_vcvtph2ps512_mask(CAST(bits, x86_f16s), X86((real)0.0f), (ushort)-1, 4), real);
#elif AVX2
  return CAST(__builtin_ia32_vcvtph2ps256(CAST(bits, x86_f16s)), real);
#else
  return vload_half8(0, (const half *)&bits);
#endif
}

INLINE real from_half(const word bits) { return widen(CONVERT(bits, f16s, ushort)); }
INLINE real byte_value(const word bytes, const int index) { return to_real(to_signed(bytes >> 8 * index & 255u)); }
INLINE real signed_byte_value(const word bytes, const int index) {
  return to_real(to_signed(bytes << (24 - 8 * index)) >> 24);
}

#if LANES == 16
#define LANE_NUMBERS ((whole)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
#define EIGHT(how, all) how((all).lo, (all).hi)
#else
#define LANE_NUMBERS ((whole)(0, 1, 2, 3, 4, 5, 6, 7))
#define EIGHT(how, all) (all)
#endif
#define PLUS(a, b) ((a) + (b))
#define FOLD(name, type, element, how)                    \
  INLINE element name(const type all) {                   \
    const element##8 eight = EIGHT(how, all);             \
    const element##4 four = how(eight.lo, eight.hi);      \
    const element##2 two = how(four.lo, four.hi);         \
    return how(two.x, two.y);                             \
  }
FOLD(lanes_sum, real, float, PLUS)
FOLD(lanes_most, real, float, MOST)
FOLD(lanes_most_bits, word, uint, MOST)
