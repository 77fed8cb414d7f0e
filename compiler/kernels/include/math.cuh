// The accurate math that generated kernels call: activations, Python's integer arithmetic, and what folds combine by.
// quick.cuh has approximations for tensor-core kernels.

#define INF __uint_as_float(0x7f800000)
#define NOT_A_NUMBER __uint_as_float(0x7fffffff)

// The slope of some steps of a recurrence, times a state or another slope. A slope that has overflowed leaves 0 alone.
template <typename T> __device__ T times(T slope, T x) { return x == 0 ? x : slope * x; }

// Unlike fmax and fmin, these pass NaN on.
template <typename T> __device__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> __device__ T minimum(T a, T b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800  // one instruction, not three
template <> __device__ inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
template <> __device__ inline float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <typename T> __device__ T divide(T a, T b) { return a / b; }
template <typename T> __device__ T sigmoid(T x) { return 1 / (1 + exp(-x)); }
template <typename T> __device__ T hardsigmoid(T x) { return minimum(maximum(x + 3, T(0)), T(6)) / 6; }
template <typename T> __device__ T elu(T x, T alpha) { return x > 0 ? x : alpha * expm1(x); }
template <typename T> __device__ T selu(T x) { return T(1.0507009873554805) * elu(x, T(1.6732632423543772)); }
template <typename T> __device__ T mish(T x) { return x * tanh(log1p(exp(x))); }
template <typename T> __device__ T gelu_none(T x) { return x * erfc(x * T(-0.7071067811865476)) / 2; }
template <typename T> __device__ T gelu_tanh(T x) {
  return x * sigmoid(T(1.5957691216057308) * (x + T(0.044715) * x * x * x));
}
template <typename T> __device__ T softplus(T x, T beta, T threshold) {
  const T scaled = beta * x;
  return scaled > threshold ? x : (maximum(scaled, T(0)) + log1p(exp(-fabs(scaled)))) / beta;
}
template <typename T> __device__ T logsigmoid(T x) { return minimum(x, T(0)) - log1p(exp(-fabs(x))); }
// The weight, in bicubic interpolation, of a sample at a distance `d` from 0 to 2.
template <typename T> __device__ T cubic_weight(T d) {
  return d <= 1 ? (T(1.25) * d - T(2.25)) * d * d + 1 : T(-0.75) * (d - 1) * (d - 2) * (d - 2);
}

template <typename T> constexpr bool is_integer = T(1) / 2 == 0;

// floor and rint, which leave an integer as it is.
template <typename T> __device__ T whole_below(T x) { if constexpr (is_integer<T>) return x; else return floor(x); }
template <typename T> __device__ T whole_nearest(T x) { if constexpr (is_integer<T>) return x; else return rint(x); }

// Python's `%` and `//`. An integer divided by zero gives zero.
template <typename T> __device__ T modulo(T a, T b) {
  T rest;
  if constexpr (is_integer<T>) rest = b == 0 || b == -1 ? 0 : a % b;
  else rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename T> __device__ T floor_divide(T a, T b) {
  if constexpr (is_integer<T>) {
    return b == 0 ? 0 : b == -1 ? -a : a / b - (a % b != 0 && (a < 0) != (b < 0));
  } else {
    const T rest = fmod(a, b);
    return b == 0 ? a / b : rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
  }
}

// pow. Integers go by repeated squaring, and a negative exponent gives 0 unless the base is 1 or -1.
template <typename T> __device__ T power(T base, T exponent) {
  if constexpr (is_integer<T>) {
    if (exponent < 0 && base != 1 && base != -1) return 0;
    unsigned long long result = 1, square = base;
    for (; exponent != 0; exponent /= 2, square *= square)
      if (exponent % 2) result *= square;
    return T(result);
  } else {
    return exponent == 2 ? base * base : pow(base, exponent);
  }
}

template <typename T> __device__ T add(T a, T b) { return a + b; }
template <typename T> __device__ T multiply(T a, T b) { return a * b; }
// A scan calls it in many places, and would take seconds to compile with a copy in each.
template <typename T> __device__ __noinline__ T logaddexp(T a, T b) {
  return a == b ? a + T(0.6931471805599453) : maximum(a, b) + log1p(exp(-fabs(a - b)));
}
