// What a resident kernel reads from and writes to global memory at each step: the step inputs, and the outputs.
// A step input is whatever a cell reads anew at each step, such as one gate's share of the hoisted input product.

// Prefetches the step inputs by cp.async, several steps ahead, into a ring in shared memory. Each warp has its own
// ring.
template <class L, bool = L::WGMMA> struct StepInputs {
  using Cell = typename L::Cell;
  using Stored = typename L::Stored;
  static constexpr int COUNT = larger(Cell::STEP_INPUTS, 1);
  static constexpr int PER_VECTOR = sizeof(Vec16) / sizeof(Stored), ROW_VECTORS = 8 / PER_VECTOR;
  static constexpr int JOB_VECTORS = COUNT * L::ROWS * ROW_VECTORS, COPIES = ceil_div(JOB_VECTORS, 32);
  static constexpr int RINGS = L::GROUPS * smaller(L::SPLIT, L::TILES* L::OCTETS);  // the warps that have jobs
  struct Shared {
    Vec16 rings[RINGS][L::RING_STEPS * L::ROUNDS * L::JOBS * JOB_VECTORS];
  };
  // Rows lie evenly spaced, so one pointer serves every round, unless they have lengths.
  static constexpr int APART = Cell::HAS_LENGTHS ? L::ROUNDS : 1;
  const int steps;
  Vec16* in;
  const Stored *own_unit, *first_unit;
  const Stored* next[COPIES][L::JOBS][APART];
  int left[COPIES][L::JOBS][APART];  // the rows from the pointer's on, or with lengths the steps of its own
  int64 step_strides[COPIES], round_strides[COPIES];

  __device__ StepInputs(const Thread<L>& me, Shared& shared) : steps(me.arguments.steps) {
    Vec16* ring = shared.rings[me.warp % RINGS];
    in = pinned_shared(ring + me.lane);
    first_unit = reinterpret_cast<Stored*>(ring) + 8 * me.row;
    own_unit = pinned_shared(first_unit + me.unit);
    UNROLLED(copy, COPIES) {
      const int vector = 32 * copy + me.lane, input = vector / (L::ROWS * ROW_VECTORS),
                row = vector / ROW_VECTORS % L::ROWS;
      int width = 0;
      UNROLLED(k, Cell::STEP_INPUTS) width = k == input ? Cell::width(k) : width;
      const Tensor& tensor = me.tensors[smaller(input, COUNT - 1)];
      step_strides[copy] = tensor.step;
      round_strides[copy] = L::ROUND_ROWS * tensor.row;
      UNROLLED(k, L::JOBS) {
        const Job job = me.job(k);
        const int unit = (width == 1 ? 0 : 8 * job.octet) + vector % ROW_VECTORS * PER_VECTOR;
        UNROLLED(round, APART) {
          const int number = job.exists ? round * L::ROUND_ROWS + job.tile * L::ROWS + row : 0;
          const int count = Cell::HAS_LENGTHS ? me.steps_to_read(number) : me.rows_from(job.tile, row);
          left[copy][k][round] = pinned(job.exists && unit < width ? count : 0);
          next[copy][k][round] = static_cast<const Stored*>(tensor.data) + me.offset(number, tensor) + unit;
        }
      }
    }
#pragma unroll 1
    for (int step = 0; step < L::RING_STEPS - 1; ++step) fetch(step);
  }

  // Moves the ring on. Afterwards `step` and the next two can be read, and the one before cannot.
  __device__ void advance(int step) {
    __syncwarp();
    fetch(step + L::RING_STEPS - 1);
    await();
  }
  __device__ void await() {
    cp_async_wait<L::RING_STEPS - 3>();
    __syncwarp();
  }

  // This lane's step inputs for job `k`, in each of its rows.
  __device__ void read(int step, int round, int k, float (&values)[L::OWN_ROWS][COUNT]) const {
    UNROLLED(j, L::OWN_ROWS)
      UNROLLED(input, Cell::STEP_INPUTS) {
        const Stored* unit = Cell::width(input) == 1 ? first_unit : own_unit;
        values[j][input] = unit[start(step, round, k) * PER_VECTOR + 8 * (input * L::ROWS + 4 * j)];
      }
  }

  // Starts the copies for one step, as one cp.async group. Steps must come in order.
  __device__ void fetch(int step) {
    UNROLLED(copy, COPIES)
      UNROLLED(k, L::JOBS) {
        UNROLLED(round, L::ROUNDS) {
          const int own = round % APART, count = left[copy][k][own];
          const bool wanted = Cell::HAS_LENGTHS ? step < count : step < steps && count > round * L::ROUND_ROWS;
          const Stored* from = next[copy][k][own] + (round - own) * round_strides[copy];
          cp_async_if(wanted, in + start(step, round, k) + 32 * copy, from);
        }
        UNROLLED(round, APART) next[copy][k][round] += step_strides[copy];
      }
    cp_async_commit();
  }
  // Where a job's step inputs start in the ring, in vectors.
  static __device__ int start(Word step, int round, int k) {
    return ((step % L::RING_STEPS * L::ROUNDS + round) * L::JOBS + k) * JOB_VECTORS;
  }
};

// Stores each step's outputs. The parts of each lie side by side, in rows of a length that the cell knows.
template <class L> struct Output {
  using Cell = typename L::Cell;
  static constexpr int BASES = L::SPLIT == 1 ? 1 : L::JOBS;  // a warp that has all the jobs knows how they lie
  const Thread<L>& me;
  typename Cell::Result* next[Cell::OUTPUTS][BASES];
  int rows_left[BASES], units[BASES];
  int64 step_strides[Cell::OUTPUTS];

  __device__ Output(const Thread<L>& me, const Tensor* tensors) : me(me) {
    UNROLLED(output, Cell::OUTPUTS) step_strides[output] = tensors[output].step;
    UNROLLED(k, BASES) {
      const Job job = me.job(k);
      units[k] = pinned(8 * job.octet + me.unit);
      rows_left[k] = pinned(me.rows_from(job.tile, me.row));
      const int64 row = Cell::HAS_LENGTHS ? 0 : me.first_row + job.tile * L::ROWS + me.row;
      UNROLLED(output, Cell::OUTPUTS)
        next[output][k] = static_cast<typename Cell::Result*>(tensors[output].data) + row * Cell::output_row(output) +
                          units[k] - Cell::LAG * step_strides[output];
    }
  }
  static __device__ int units_after(int k) { return 8 * L::OCTET_STRIDE * (k / BASES % L::OCTETS); }
  // Whether this lane's unit in job `k` exists in a value of `width` units.
  __device__ bool is_within(int k, int width) const {
    return width >= L::TEAM_UNITS || units[k % BASES] + units_after(k) < width;
  }
  // How many rows after its pointer's this lane's row `j` of job `k` is: in the team, and in the outputs.
  static __device__ int rows_after(int round, int k, int j) {
    return round * L::ROUND_ROWS + k / BASES / L::OCTETS * L::ROWS + 4 * j;
  }
  __device__ int64 offset(int round, int k, int j) const {
    if constexpr (Cell::HAS_LENGTHS) return me.table[me.row_number(round, k, j)].output;
    else return rows_after(round, k, j);
  }
  // Stores that row, unless it has ended. A step's last calls move on to the next step.
  __device__ void write(Clock now, int round, int k, int j, int64 offset, const float* parts) {
    const bool has_begun = Cell::LAG == 0 || now.step >= Cell::LAG;
    const bool wanted =
        Cell::HAS_LENGTHS ? now.is_real(Cell::LAG) : has_begun && rows_left[k % BASES] > rows_after(round, k, j);
    UNROLLED(number, Cell::PARTS) {
      const Part part = Cell::part(number);
      auto* to = next[part.output][k % BASES] + offset * Cell::output_row(part.output);
      if (wanted && is_within(k, part.width)) to[units_after(k) + part.start] = parts[number];
    }
    if (round + 1 == L::ROUNDS && j + 1 == L::OWN_ROWS && k >= L::JOBS - BASES)
      UNROLLED(output, Cell::OUTPUTS) next[output][k % BASES] += step_strides[output];
  }
};
