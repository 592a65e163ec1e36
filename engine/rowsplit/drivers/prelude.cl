// Comes before every kernel, and makes one source serve OpenCL C 1.2 and CUDA.
//
// The driver defines CUDA, NVIDIA (the compute capability, or 0), DP4A, CLANG, AVX2, AVX512, VNNI, X86_LINUX,
// and a Kernel's GROUP_SIZE, HELPERS, RESIDENT_GROUPS and LARGE_LOCAL_BYTES. Kernels that may run under CUDA
// use vector types only for loads and stores. Contraction is off: a fused multiply-add is written as mul_add.

#if CUDA
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long long ulong;
#define __global
#define __local
#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP_SIZE + HELPERS, RESIDENT_GROUPS)
#define INLINE static __device__ __forceinline__
#define LOCAL_ARRAY __shared__
#define LARGE_LOCAL(name) extern __shared__ __align__(1024) uchar name[]
#define local_id() ((int)(threadIdx.x & 1023u))  // The mask shows the compiler that it is not negative.
#define group_id(axis) ((int)((axis) == 0 ? blockIdx.x : (axis) == 1 ? blockIdx.y : blockIdx.z))
#define group_count(axis) ((int)((axis) == 0 ? gridDim.x : (axis) == 1 ? gridDim.y : gridDim.z))
#if HELPERS
#define group_barrier() asm volatile("bar.sync 1, %0;" ::"n"(GROUP_SIZE) : "memory")
#else
#define group_barrier() __syncthreads()
#endif
#define atomic_add atomicAdd
#define as_float(x) __uint_as_float(x)
#define as_uint(x) __float_as_uint(x)
#define mul_add fmaf
#define larger fmaxf
#define root sqrtf
#define INFINITY __uint_as_float(0x7f800000u)
#else
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define LARGE_LOCAL(name) __local uchar name[LARGE_LOCAL_BYTES] __attribute__((aligned(128)))
#ifdef CALL  // The entry is a plain function (see pocl_x86_function.cl), and only it may ask for its group.
#define __local
#define group_id(axis) place[axis]
#define group_count(axis) place[3 + (axis)]
#undef atomic_add
#define atomic_add(at, more) ((*(at) += (more)) - (more))
#else
#define group_id(axis) ((int)get_group_id(axis))
#define group_count(axis) ((int)get_num_groups(axis))
#endif
#define LOCAL_ARRAY __local
#define make_float4(x, y, z, w) ((float4)(x, y, z, w))
#define make_uint4(x, y, z, w) ((uint4)(x, y, z, w))
#if GROUP_SIZE == 1
#define local_id() 0
#define group_barrier()
#else
#define local_id() ((int)get_local_id(0))
#define group_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif
#if CLANG  // PoCL 3.0 calls its library where Clang's builtins would inline.
#define mul_add __builtin_fmaf
#define larger __builtin_fmaxf
#define root __builtin_sqrtf
#else
#define mul_add fma
#define larger fmax
#define root sqrt
#endif
#endif

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define LOG2_E 1.44269504f

// From sm_90 a kernel may start while the one before it still runs. Until await_previous() it may read
// only weights, the step's tables and earlier steps' keys, and write nothing. Some group must call it.
#if CUDA && NVIDIA >= 90
INLINE void launch_next(void) { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void await_previous(void) { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
#define launch_next()
#define await_previous()
#endif
