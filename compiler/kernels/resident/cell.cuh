// The types that a generated `Cell` is written against. A Cell is a resident kernel's epilogue: the pointwise
// arithmetic around the products of a step, for one hidden unit of one batch row. recurrence/lowering/cell_source.py
// writes it:
//   start(Place)     loads the constants and the initial states
//   run(Phase, ...)  takes step inputs and the last stage's gates, and gives the next stage's operands
//   finish(Place)    stores the final states
//   each_state(f)    calls f with each float state, its number and its width
//   partial[k]       for a statistic: its unit's share after one phase, and the whole row's before the next

// A tensor of [step, row, unit] in global memory. Strides count elements.
struct Tensor {
  void* data;
  int64 step, row, unit;
};

// The matrices, one for each of its `gates`, that multiply the same operand of `width` units. The products of a stage
// are independent of one another, and their operands depend on the results of earlier stages. If the operand is a step
// input that nothing else reads, `input` is its number, and otherwise -1.
// The first `rows` units have rows of the matrices, which are `depth` wide. If that is less than the operand, they are
// block-diagonal: each `block` rows multiply its next part. A statistic is a product with a `fold`, and no gates.
// Statistics come last, after a Cell's first MATRICES products.
struct Product {
  int stage, first_gate, gates, width, input, depth, rows, block;
  Fold fold;
};

// The `width` units of an output from `start` on, which one value of the cell gives.
struct Part {
  int output, start, width;
};

// One unit's column of a table of ROWS rows.
template <typename T, int ROWS, bool NEGATIVE> struct Table {
  const T* first;
  int stride;
  __device__ float operator[](int64 index) const {
    if (NEGATIVE && index < 0) index += ROWS;
    return index >= 0 && index < ROWS ? float(first[index * stride]) : NOT_A_NUMBER;
  }
};

// A tag that picks an overload of Cell::run. Phase k comes before stage k, and the last phase after the last stage.
template <int NUMBER> struct Phase {};

// The current step, counted from a row's first real one, and the row's length. Over padding, a state is kept as it is.
// `delay` is how many steps late a layer of a stack runs.
struct Clock {
  int step, length;
  __device__ bool is_real(int delay) const { return Word(step - delay) < Word(length); }
};

// The row and unit of one Cell, through which it reads and writes the tensor of a given `number`. A value that is one
// unit wide stands for every unit, as in broadcasting.
struct Place {
  const Tensor* tensors;
  int64 row;
  int unit;
  bool row_exists;

  template <typename Compute, typename T, int WIDTH, bool BY_ROW> __device__ Compute read(int number) const {
    const Tensor& tensor = tensors[number];
    const int own = WIDTH == 1 ? 0 : unit;
    if (BY_ROW && !row_exists) return 0;
    // Under a condition, the compiler would keep a constant once for each row.
    const int64 offset = (BY_ROW ? row * tensor.row : 0) + smaller(own, WIDTH - 1) * tensor.unit;
    const Compute value = Compute(static_cast<const T*>(tensor.data)[offset]);
    return own < WIDTH ? value : 0;
  }

  template <typename T, int ROWS, bool NEGATIVE>
  __device__ void open(Table<T, ROWS, NEGATIVE>& table, int number, int width) const {
    const Tensor& tensor = tensors[number];
    table = {static_cast<const T*>(tensor.data) + smaller(unit, width - 1) * tensor.unit, int(tensor.row)};
  }

  template <typename T, int WIDTH, typename Compute> __device__ void write(int number, Compute value) const {
    const Tensor& tensor = tensors[number];
    if (unit < WIDTH && row_exists) static_cast<T*>(tensor.data)[row * tensor.row + unit * tensor.unit] = T(value);
  }
};
