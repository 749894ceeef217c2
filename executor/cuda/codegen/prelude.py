"""The CUDA C that every module of kernels begins with. It includes no header."""

import hashlib
from collections.abc import Sequence

# A plain template serves the integers; overloads serve bools and floats. Integers wrap around, so
# their arithmetic is unsigned.
PRELUDE = r"""
#define DEVICE static __device__ __forceinline__
typedef long long i64;
typedef unsigned long long u64;

struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack { T at[N]; };
#define LANES(count) _Pragma("unroll") for (int k = 0; k < count; ++k)

// A kernel may be launched while those before it still run. A load of constant data could be moved
// above the wait, but not above a branch on the clock.
DEVICE bool earlier_kernels_have_ended() {
  u64 clock = 1;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u64 %0, %%clock64;"
               : "=l"(clock) : : "memory");
#endif
  return clock != ~0ULL;
}

#ifdef __CUDACC_RTC__
DEVICE float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
DEVICE unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif
DEVICE float widen(float16 x) { return half_to_float(x.bits); }
DEVICE float widen(bfloat16 x) { return __int_as_float((int)((unsigned)x.bits << 16)); }
DEVICE float16 to_float16(float x) { return {float_to_half(x)}; }
DEVICE bfloat16 to_bfloat16(float x) {
  unsigned bits = (unsigned)__float_as_int(x);
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(bits) : "f"(x));
  return {(unsigned short)bits};
#else
  return {(unsigned short)(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16)};
#endif
}
template <class T> DEVICE i64 to_integer(T x) {
  return x < (T)0x1p63 && x > (T)-0x1p63 ? (i64)x : (i64)(1ULL << 63);
}

template <class T> DEVICE T op_add(T x, T y) { return (T)((u64)x + (u64)y); }
template <class T> DEVICE T op_subtract(T x, T y) { return (T)((u64)x - (u64)y); }
template <class T> DEVICE T op_multiply(T x, T y) { return (T)((u64)x * (u64)y); }
template <class T> DEVICE T op_negative(T x) { return (T)(0 - (u64)x); }
template <class T> DEVICE T op_abs(T x) { return x > 0 ? x : op_negative(x); }
template <class T> DEVICE T op_maximum(T x, T y) { return y > x || y != y ? y : x; }
template <class T> DEVICE T op_minimum(T x, T y) { return y < x || y != y ? y : x; }
template <class T> DEVICE T op_bitwise_not(T x) { return (T)~x; }
DEVICE bool op_bitwise_not(bool x) { return !x; }
template <class T> DEVICE T op_shift_right_logical(T x, T y) {
  return (T)(((u64)x & ~0ULL >> (64 - 8 * sizeof(T))) >> y);
}
template <class T> DEVICE T op_bitwise_left_shift(T x, T y) {
  return (u64)y < 8 * sizeof(T) ? (T)((u64)x << y) : (T)0;
}
template <class T> DEVICE T op_bitwise_right_shift(T x, T y) {
  return (T)((i64)x >> ((u64)y < 63 ? (int)y : 63));
}
template <class T> DEVICE bool is_trivial_divisor(T y) { return y == 0 || (i64)y == -1; }
template <class T> DEVICE T op_fmod(T x, T y) { return is_trivial_divisor(y) ? (T)0 : (T)(x % y); }
template <class T> DEVICE bool overshoots(T rest, T y) {
  return rest != 0 && (rest > 0) != (y > 0);
}
template <class T> DEVICE T op_remainder(T x, T y) {
  T rest = op_fmod(x, y);
  return overshoots(rest, y) ? (T)(rest + y) : rest;
}
template <class T> DEVICE T op_floor_divide(T x, T y) {
  return is_trivial_divisor(y) ? op_multiply(x, y) : (T)(x / y - overshoots((T)(x % y), y));
}
template <class T> DEVICE T op_pow(T x, T y) {
  if ((i64)y < 0 && x != 1 && (i64)x != -1) return 0;
  T result = 1;
  for (u64 bits = (u64)y; bits; bits >>= 1, x = op_multiply(x, x))
    if (bits & 1) result = op_multiply(result, x);
  return result;
}

#define FLOAT_FUNCTIONS(T, f) \
  DEVICE T op_add(T x, T y) { return x + y; } \
  DEVICE T op_subtract(T x, T y) { return x - y; } \
  DEVICE T op_multiply(T x, T y) { return x * y; } \
  DEVICE T op_divide(T x, T y) { return x / y; } \
  DEVICE T op_negative(T x) { return -x; } \
  DEVICE T op_remainder(T x, T y) { \
    T rest = fmod##f(x, y); \
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest; \
  } \
  DEVICE T op_floor_divide(T x, T y) { \
    if (y == 0) return x / y; \
    T rest = fmod##f(x, y), exact = (x - rest) / y; \
    if (rest != 0 && (rest < 0) != (y < 0)) exact -= 1; \
    if (exact == 0) return copysign##f((T)0, x / y); \
    T whole = floor##f(exact); \
    return exact - whole > (T)0.5 ? whole + 1 : whole; \
  }
FLOAT_FUNCTIONS(float, f)
FLOAT_FUNCTIONS(double, )

// Combines x over TEAM threads of a warp, or over a block, in a fixed order. All get the result.
template <int TEAM, class T, class Combine> DEVICE T across(T x, Combine combine) {
  for (int distance = TEAM < 32 ? TEAM / 2 : 16; distance; distance >>= 1)
    x = combine(x, (T)__shfl_xor_sync(0xffffffffu, +x, distance));
  if constexpr (TEAM > 32) {
    __shared__ T of_warp[TEAM / 32];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    x = of_warp[0];
    for (int warp = 1; warp < TEAM / 32; ++warp) x = combine(x, of_warp[warp]);
    __syncthreads();
  }
  return x;
}

// Shared memory that all callers of one size use in turn, so that it does not grow with them.
template <int BYTES>
DEVICE void* common_room() {
  __shared__ u64 room[BYTES / 8];
  return room;
}

// Combines x over the threads of the same rank in all teams. The first team gets the result.
template <int TEAM, int TEAMS, class T, int N, class Combine>
DEVICE void across_teams(T (&x)[N], Combine combine) {
  for (int distance = TEAM; distance < 32; distance *= 2)
    LANES(N) x[k] = combine(x[k], (T)__shfl_xor_sync(0xffffffffu, +x[k], distance));
  auto of_warp = (T(*)[N][32])common_room<TEAM * TEAMS * N * sizeof(T)>();
  LANES(N) of_warp[threadIdx.x / 32][k][threadIdx.x % 32] = x[k];
  __syncthreads();
  if (threadIdx.x < TEAM)
    for (int warp = 1; warp < TEAM * TEAMS / 32; ++warp)
      LANES(N) x[k] = combine(x[k], of_warp[warp][k][threadIdx.x]);
  __syncthreads();
}
"""


def module_text(kernels: Sequence[str]) -> tuple[str, list[str]]:
    """One module of several definitions of KERNEL, and the names that they have in it."""
    names = [f"kernel_{hashlib.sha256(text.encode()).hexdigest()[:12]}" for text in kernels]
    named = (text.replace("KERNEL", name, 1) for text, name in zip(kernels, names, strict=True))
    return "\n".join([PRELUDE, *named]), names
