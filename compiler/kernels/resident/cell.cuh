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

// A step, counted from a row's first real one. A state is kept as it is over the others.
struct Clock {
  int step, length;
  __device__ bool is_real(int delay) const { return Word(step - delay) < Word(length); }
};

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
