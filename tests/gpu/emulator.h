// Just enough of CUDA C to run the generated kernels on the host, one block after another.
// Each thread is a fiber that runs until it must wait at a barrier or a shuffle. Threads take their
// turns in ascending or descending order, so a missing barrier gives a wrong value in one of them.
// Kernels see only declarations, which keeps them quick to compile; emulator.cpp has the rest.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Place { unsigned x; };
extern Place threadIdx, blockIdx, gridDim;

void __syncthreads();
void __syncwarp();
unsigned long long exchange(unsigned long long bits, int distance);
float half_to_float(unsigned short bits);
unsigned short float_to_half(float x);

template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits = exchange(bits, distance);
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}

#define __int_as_float(x) __builtin_bit_cast(float, x)
#define __float_as_int(x) __builtin_bit_cast(int, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#define __double_as_longlong(x) __builtin_bit_cast(long long, x)

#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
extern "C" {
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(trunc)
UNARY(exp) UNARY(expm1) UNARY(log) UNARY(log1p) UNARY(erf) UNARY(erfc)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(pow) BINARY(atan2) BINARY(fmod) BINARY(copysign)
double fma(double, double, double);
float fmaf(float, float, float);
}
