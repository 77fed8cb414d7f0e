// The resident kernel for the smallest cells, which would leave most of a tensor core idle. team.cuh explains the terms.
//
// A row belongs to ROW_LANES neighbouring lanes of one warp, or to a single thread. Its lane `l` has the units l,
// l + ROW_LANES and so on, with their rows of every matrix in registers, as floats. Operands pass between the lanes by
// shuffles, so no warp ever waits for another.

// A cell and a schedule, for Team.
template <class C, class S> struct LaneLayout : S {
  using Cell = C;
};

// The units of a cell's widest gate.
template <class Cell> __device__ constexpr int gate_units() {
  int most = 1;
  for (int gate = 0; gate < Cell::GATES; ++gate) most = larger(most, Cell::width(Cell::STEP_INPUTS + gate));
  return most;
}

// All that one thread keeps from step to step. A value that is narrower than the cell leaves some of these arrays
// unused, and the compiler drops that part.
template <class L> struct Lanes {
  using Cell = typename L::Cell;
  using Stored = typename Cell::Stored;
  static constexpr int OWN = ceil_div(Cell::UNITS, L::ROW_LANES);
  // Those that have rows of a matrix. Beside a wide input, rows for all would be too many for the compiler to drop.
  static constexpr int MULTIPLIED = ceil_div(gate_units<Cell>(), L::ROW_LANES);
  static constexpr int INPUTS = larger(Cell::STEP_INPUTS, 1), GATES = larger(Cell::GATES, 1);
  using Operands = float[OWN][larger(Cell::PRODUCTS, 1)];
  using Gates = float[OWN][GATES];
  using Inputs = float[OWN][INPUTS];
  // The step inputs of AHEAD steps, as the bits that were loaded. To convert one or to pack two would wait for them.
  struct Fetched {
    Word bits[L::AHEAD][OWN][INPUTS];
  };

  const Team<L>& team;
  const int lane = threadIdx.x % L::ROW_LANES, number = threadIdx.x / L::ROW_LANES;
  Cell cells[OWN];
  float weights[GATES][MULTIPLIED][Cell::UNITS];
  const Stored* next_inputs[INPUTS];
  typename Cell::Result* next_outputs[Cell::OUTPUTS];
  int length;

  // The body of the kernel.
  static __device__ __forceinline__ void launch(const Arguments<Cell>& arguments) {
    const Team<L> team(arguments);
    const bool warp_has_rows = int(threadIdx.x) / 32 * 32 / L::ROW_LANES < team.rows;
    if (warp_has_rows && !team.is_idle()) Lanes(team).run();
  }

  __device__ __forceinline__ Lanes(const Team<L>& team) : team(team) {
    length = number < team.rows ? team.length(number) : 0;
    UNROLLED(input, Cell::STEP_INPUTS) {
      const Tensor& tensor = team.tensors[input];
      next_inputs[input] = static_cast<const Stored*>(tensor.data) + team.offset(number, tensor) +
                           unit_in(0, Cell::width(input)) * tensor.unit;
    }
    UNROLLED(output, Cell::OUTPUTS) {
      const Tensor& tensor = team.tensors[Team<L>::OUTPUT + output];
      next_outputs[output] = static_cast<typename Cell::Result*>(tensor.data) + team.offset(number, tensor) + lane -
                             Cell::LAG * tensor.step;
    }
  }

  __device__ __forceinline__ void run() {
    Fetched ahead = fetch(0);
    load_weights_from<0>();
    UNROLLED(k, OWN) team.start(cells[k], number, unit(k));
#pragma unroll 1
    for (int first = 0; first < team.steps; first += L::AHEAD) {
      const Fetched now = ahead;
      ahead = fetch(first + L::AHEAD);
      UNROLLED(i, L::AHEAD) {
        if (first + i >= team.steps) break;
        Inputs inputs;
        Gates gates;
        UNROLLED(k, OWN)
          UNROLLED(input, Cell::STEP_INPUTS)
            inputs[k][input] = value_of(now.bits[i][Cell::width(input) == 1 ? 0 : k][input]);
        run_phases_from<0>(clock(first + i), inputs, gates);
        write_outputs(clock(first + i));
      }
    }
    share_narrow_states();
    UNROLLED(k, OWN) team.finish(cells[k], number, unit(k));
  }

  // Copies the states that are one wide from the first unit, or every unit would compute them just to hand them on.
  __device__ __forceinline__ void share_narrow_states() {
    float first[larger(Cell::STATES, 1)];
    cells[0].each_state([&](float& state, int which, int) { first[which] = state; });
    UNROLLED(k, OWN) cells[k].each_state([&](float& state, int which, int width) {
      if (width == 1) state = first[which];
    });
  }

  __device__ Clock clock(int step) const { return {team.first_step + step, length}; }
  __device__ int unit(int k) const { return lane + k * L::ROW_LANES; }
  // The same within a value of `width` units. One that is one wide stands for every unit.
  __device__ int unit_in(int k, int width) const { return width == 1 ? 0 : unit(k); }
  __device__ bool has_unit(int k, int width) const {
    return k * L::ROW_LANES < width && ((k + 1) * L::ROW_LANES <= width || unit(k) < width);
  }

  // Loads the step inputs from step `first` on. Steps must come in order.
  __device__ __forceinline__ Fetched fetch(int first) {
    Fetched fetched = {};
    UNROLLED(i, L::AHEAD)
      UNROLLED(input, Cell::STEP_INPUTS) {
        const Tensor& tensor = team.tensors[input];
        UNROLLED(k, OWN) {
          const bool exists = Cell::width(input) == 1 ? k == 0 : has_unit(k, Cell::width(input));
          if (exists && clock(first + i).is_real(0))
            fetched.bits[i][k][input] = bits_of(next_inputs[input][k * L::ROW_LANES * tensor.unit]);
        }
        next_inputs[input] += tensor.step;
      }
    return fetched;
  }

  static __device__ Word bits_of(const Stored& value) {
    if constexpr (same<Stored, float>) return __float_as_uint(value);
    else return value.bits;
  }
  static __device__ float value_of(Word bits) {
    if constexpr (same<Stored, float>) {
      return __uint_as_float(bits);
    } else {
      Stored value;
      value.bits = bits;
      return value;
    }
  }

  // Loads the weights of product P and those after it. Their rows are padded to whole octets.
  template <int P> __device__ __forceinline__ void load_weights_from() {
    if constexpr (P < Cell::MATRICES) {
      constexpr Product PRODUCT = Cell::product(P);
      UNROLLED(g, PRODUCT.gates)
        UNROLLED(k, MULTIPLIED) {
          const int gate = PRODUCT.first_gate + g, width = Cell::width(Cell::STEP_INPUTS + gate);
          const auto* row = static_cast<const typename Cell::Weight*>(team.tensors[Cell::STEP_INPUTS + gate].data) +
                            smaller(unit_in(k, width), width - 1) * (8 * ceil_div(PRODUCT.width, 8));
          UNROLLED(octet, ceil_div(PRODUCT.width, 8)) {
            const Pack<float, 8> values = load<float, 8>(row + 8 * octet);
            UNROLLED(i, 8) {
              if (8 * octet + i < PRODUCT.width) weights[gate][k][8 * octet + i] = values[i];
            }
          }
        }
      load_weights_from<P + 1>();
    }
  }

  // Runs a phase of the cell's arithmetic, the stage of products after it, and so on to the end of the step.
  template <int PHASE> __device__ __forceinline__ void run_phases_from(Clock now, const Inputs& inputs, Gates& gates) {
    Operands operands;
    UNROLLED(k, OWN) cells[k].run(Phase<PHASE>(), inputs[k], gates[k], operands[k], now);
    if constexpr (PHASE < Cell::STAGES) {
      multiply_from<PHASE, 0>(operands, gates);
      merge_statistics<PHASE>();
      run_phases_from<PHASE + 1>(now, inputs, gates);
    }
  }

  template <int STAGE> __device__ __forceinline__ void merge_statistics() {
    UNROLLED(product, Cell::PRODUCTS) {
      const Fold fold = Cell::product(product).fold;
      if (fold == Fold::NONE || Cell::product(product).stage != STAGE) continue;
      Partial own = cells[0].partial[product];
      UNROLLED(k, OWN - 1) own = merged(fold, own, cells[k + 1].partial[product]);
      own = across_lanes<L::ROW_LANES, 1>(fold, own);
      UNROLLED(k, OWN) cells[k].partial[product] = own;
    }
  }

  template <int STAGE, int P> __device__ __forceinline__ void multiply_from(const Operands& operands, Gates& gates) {
    if constexpr (P < Cell::MATRICES) {
      constexpr Product PRODUCT = Cell::product(P);
      if constexpr (PRODUCT.stage == STAGE) {
        UNROLLED(depth, PRODUCT.width) {
          float operand = operands[depth / L::ROW_LANES][P];
          if constexpr (L::ROW_LANES > 1) operand = __shfl_sync(~0u, operand, depth % L::ROW_LANES, L::ROW_LANES);
          UNROLLED(g, PRODUCT.gates)
            UNROLLED(k, MULTIPLIED) {
              const int gate = PRODUCT.first_gate + g;
              const float weight = weights[gate][k][depth];
              gates[k][gate] = depth == 0 ? weight * operand : gates[k][gate] + weight * operand;
            }
        }
        UNROLLED(g, PRODUCT.gates) {  // a gate that is one wide stands for the other units too
          const int gate = PRODUCT.first_gate + g;
          UNROLLED(k, OWN) gates[k][gate] = gates[k < MULTIPLIED ? k : 0][gate];
        }
      }
      multiply_from<STAGE, P + 1>(operands, gates);
    }
  }

  // Stores a step's outputs, and moves on to the next.
  __device__ __forceinline__ void write_outputs(Clock now) {
    UNROLLED(which, Cell::PARTS)
      UNROLLED(k, OWN) {
        const Part part = Cell::part(which);
        if (has_unit(k, part.width) && now.is_real(Cell::LAG))
          next_outputs[part.output][part.start + k * L::ROW_LANES] = cells[k].output[which];
      }
    UNROLLED(output, Cell::OUTPUTS) next_outputs[output] += team.tensors[Team<L>::OUTPUT + output].step;
  }
};
