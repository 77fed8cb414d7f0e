// What a generated cell is written against. One instance of a cell computes one hidden unit of one batch row.

// Strides count elements.
struct Tensor {
  void* data;
  int64 step, row, unit;
};

// Matrices, or gates, that multiply the same operand. A stage's operands depend on the results of earlier stages.
struct Product {
  int stage, first_gate, gates, width;
};

template <int NUMBER> struct Phase {};

// A value that is one unit wide stands for every unit, as in broadcasting.
struct Place {
  const Tensor* tensors;
  int64 row;
  int unit;
  bool row_exists;

  template <typename Wide, typename T, int WIDTH, bool BY_ROW> __device__ Wide read(int number) const {
    const Tensor& tensor = tensors[number];
    const int own = WIDTH == 1 ? 0 : unit;
    if (own >= WIDTH || (BY_ROW && !row_exists)) return 0;
    return Wide(static_cast<const T*>(tensor.data)[(BY_ROW ? row * tensor.row : 0) + own * tensor.unit]);
  }

  template <typename T, int WIDTH> __device__ void write(int number, float value) const {
    const Tensor& tensor = tensors[number];
    if (unit < WIDTH && row_exists) static_cast<T*>(tensor.data)[row * tensor.row + unit * tensor.unit] = T(value);
  }
};

// Inside a cell these hide the functions of math.cuh. They are as accurate as TF32, in their tails too.
struct QuickMath {
  static constexpr float LOG2_E = 1.4426950408889634f;

  static __device__ float tanh(float x) { return quick_tanh(x); }
  static __device__ float sigmoid(float x) { return quick_reciprocal(1 + quick_exp2(-LOG2_E * x)); }
  static __device__ float softplus(float x, float beta, float threshold) {
    const float scaled = beta * x, e = quick_exp2(-LOG2_E * fabs(scaled));
    const float log1p_e = e < 0.01f ? e * (1 - e / 2) : quick_log2(1 + e) * (1 / LOG2_E);
    return scaled > threshold ? x : ((scaled > 0 ? scaled : 0) + log1p_e) * (1 / beta);
  }
};
