// Which rows and time steps a team of a resident kernel serves. Read this file first. Then layout.cuh and
// recurrence.cuh have the kernel that multiplies on the tensor cores, lanes.cuh that for the smallest cells, and
// pipeline.cuh that for a large batch.
//
// A row is one sequence of the batch. A team of BLOCKS blocks of WARPS warps runs one direction for up to CAPACITY
// rows, and holds that direction's weights. Heads that share no value count as directions.
//
// Given lengths, every row starts at its own first real step, in either direction, and a team stops at its longest row.
// The batch may also run as a relay of several launches, or legs. Rows then go in order of length, and a leg ends once
// all but the rows of the next have ended. So later legs have fewer rows, and take quicker steps.

// The kernel's one parameter, which launches.py fills in.
template <class Cell> struct Arguments {
  int64 steps, batch;
  int64 leg_rows, next_leg_rows;    // without a relay, the batch and 0
  int64 rows_per_team, first_team;  // a leg may take several launches
  Vec16* mailbox;                   // through which teams across the card exchange operands
  const int64* order;               // in a relay: the rows, longest first
  float* handed_on;                 // in a relay: the states between legs, as [direction, row, state, unit]
  Tensor tensors[Cell::DIRECTIONS][Cell::TENSORS];  // step inputs, gates' weights, outputs, any lengths, and the rest
};

// One of a team's rows, in a layer with lengths. A row that the team lacks has a length of 0.
struct alignas(16) Row {
  int index;  // in the batch
  int start;  // the step of the tensors at which it starts in this leg
  int length;
  int64 output;  // its `offset` in any output, counted in rows
};

// The calling thread's team. It serves `rows` rows from `first_row` on, for `steps` steps from `first_step` on. `block`
// counts within it.
template <class L> struct Team {
  using Cell = typename L::Cell;
  static constexpr int OUTPUT = Cell::STEP_INPUTS + Cell::GATES, LENGTHS = OUTPUT + Cell::OUTPUTS;
  static constexpr int TABLE_BYTES = Cell::HAS_LENGTHS ? L::CAPACITY * sizeof(Row) : 0;

  const Arguments<Cell>& arguments;
  const int block = blockIdx.x % L::BLOCKS;
  Row* const table = reinterpret_cast<Row*>(shared_memory() + (L::SHARED_BYTES - TABLE_BYTES) / sizeof(Vec16));
  const Tensor* tensors;
  int direction, rows, first_step = 0, steps;
  int64 first_row;

  // Every thread of the block has to call it.
  __device__ __forceinline__ Team(const Arguments<Cell>& arguments) : arguments(arguments) {
    const int team = arguments.first_team + blockIdx.x / L::BLOCKS;
    direction = Cell::DIRECTIONS == 1 ? 0 : team % Cell::DIRECTIONS;
    tensors = arguments.tensors[direction];
    first_row = team / Cell::DIRECTIONS * arguments.rows_per_team;
    rows = minimum(arguments.rows_per_team, arguments.leg_rows - first_row);
    steps = arguments.steps + Cell::LAG;
    if constexpr (Cell::HAS_LENGTHS) {
      if (!is_first_leg()) first_step = length_at(arguments.leg_rows) + Cell::LAG;
      fill_table();
      int longest = 0;
      for (int number = 0; number < rows; ++number) longest = larger(longest, table[number].length);
      if (arguments.next_leg_rows) longest = smaller(longest, length_at(arguments.next_leg_rows));
      steps = longest + Cell::LAG - first_step;
      if (is_first_leg()) zero_padding_from<0>();
    }
  }

  __device__ bool is_first_leg() const { return !Cell::HAS_LENGTHS || arguments.leg_rows == arguments.batch; }
  // Whether earlier legs have left it nothing to do.
  __device__ bool is_idle() const { return !is_first_leg() && steps == 0; }

  // The length of the team's row `number`, and the steps of this leg at which it has step inputs to read.
  __device__ int length(int number) const { return Cell::HAS_LENGTHS ? table[number].length : int(arguments.steps); }
  __device__ int steps_to_read(int number) const { return smaller(length(number) - first_step, steps); }
  // Where that row starts in a tensor that changes with time, in elements.
  __device__ int64 offset(int number, const Tensor& tensor) const {
    if constexpr (Cell::HAS_LENGTHS) return table[number].index * tensor.row + table[number].start * tensor.step;
    else return (first_row + number) * tensor.row;
  }

  // Gives the Cell of a row and unit its constants and states.
  __device__ __forceinline__ void start(Cell& cell, int number, int unit) const {
    cell.start(place(number, unit));
    if (!is_first_leg()) each_handed_on(cell, number, unit, [](float& state, float& stored) { state = stored; });
  }
  // Stores its final states, which a later leg may overwrite.
  __device__ __forceinline__ void finish(Cell& cell, int number, int unit) const {
    cell.finish(place(number, unit));
    if (Cell::HAS_LENGTHS && first_row + number < arguments.next_leg_rows)
      each_handed_on(cell, number, unit, [](float& state, float& stored) { stored = state; });
  }

  __device__ Place place(int number, int unit) const {
    const bool exists = number < rows;
    return {tensors, Cell::HAS_LENGTHS && exists ? int64(table[number].index) : first_row + number, unit, exists};
  }

  // Pairs each state of a Cell with its place between legs. Every unit has its own copy of a state that is one wide.
  template <class Visit>
  __device__ __forceinline__ void each_handed_on(Cell& cell, int number, int unit, Visit visit) const {
    const int64 row = direction * arguments.batch + first_row + number;
    float* first = arguments.handed_on + row * Cell::STATES * Cell::UNITS + unit;
    cell.each_state([&](float& state, int k, int width) {
      if (number < rows && unit < (width == 1 ? Cell::UNITS : width)) visit(state, first[k * Cell::UNITS]);
    });
  }

  // The index and the length of the row at a position in the order. A bad length is reported elsewhere.
  __device__ int64 index_at(int64 position) const { return arguments.order ? arguments.order[position] : position; }
  __device__ int length_at(int64 position) const {
    const int given = static_cast<const int*>(tensors[LENGTHS].data)[index_at(position) * tensors[LENGTHS].row];
    return smaller(larger(given, 0), arguments.steps);
  }

  // A reversed direction is given flipped tensors, so a short row's padding comes first.
  __device__ void fill_table() const {
    for (int number = threadIdx.x; number < L::CAPACITY; number += 32 * L::WARPS) {
      Row row = {};
      if (number < rows) {
        row.index = index_at(first_row + number), row.length = length_at(first_row + number);
        row.start = first_step + (Cell::reversed(direction) ? arguments.steps - row.length : 0);
        row.output = row.index + row.start * (tensors[OUTPUT].step / Cell::output_row(0));
      }
      table[number] = row;
    }
    __syncthreads();
  }

  // Writes the zeros past the end of each row, in output K and those after it, as many at once as its width allows.
  template <int K> __device__ void zero_padding_from() const {
    constexpr int ROW = Cell::output_row(K), WIDTH = ROW / Cell::DIRECTIONS;
    constexpr int AT_ONCE = smaller(WIDTH & -WIDTH, sizeof(Vec16) / sizeof(typename Cell::Result));
    using Zeros = Pack<typename Cell::Result, AT_ONCE>;
    constexpr int PACKS = WIDTH / AT_ONCE;
    const Tensor& output = tensors[OUTPUT + K];
    for (int number = threadIdx.x / 32; number < rows; number += L::WARPS) {
      const Row row = table[number];
      auto* first = static_cast<typename Cell::Result*>(output.data) + int64(row.index) * ROW;
      if (!Cell::reversed(direction)) first += row.length * output.step;
      for (int64 k = 32 * block + threadIdx.x % 32; k < (arguments.steps - row.length) * PACKS; k += 32 * L::BLOCKS)
        reinterpret_cast<Zeros*>(first + k / PACKS * output.step)[k % PACKS] = Zeros{};
    }
    if constexpr (K + 1 < Cell::OUTPUTS) zero_padding_from<K + 1>();
  }
};
