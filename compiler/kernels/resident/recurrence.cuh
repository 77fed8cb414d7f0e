// The main loop of a resident (persistent) kernel, which runs a cell over a whole sequence. layout.cuh explains the
// terms.
//
// A step alternates between the cell's phases of pointwise arithmetic and its stages of products: phase 0, stage 0,
// phase 1, ... The last phase updates the states. The loop is rotated, so that the next step's operands leave before
// this one's output. In a stack of layers, each is a step behind the one before, so the last is LAG steps late.

// All that one thread keeps from step to step. It has a Cell for each of its rows `j`, in each job `k` of each round.
template <class L> struct Recurrence {
  using Cell = typename L::Cell;
  using Inputs = float[L::OWN_ROWS][StepInputs<L>::COUNT];
  using Gates = float[L::OWN_ROWS][Products<L>::GATES];
  struct Zeroed {
    typename Exchange<L>::Shared exchange;
    typename StepInputs<L>::Shared step_inputs;
  };
  struct Shared : Zeroed {
    typename Products<L>::Shared products;
  };
  static_assert(sizeof(Shared) <= L::SHARED_BYTES);

  const Thread<L>& me;
  const Tensor* tensors;
  const int steps;
  StepInputs<L> step_inputs;
  Products<L> products;
  Exchange<L> exchange;
  Output<L> output;
  Cell cells[L::ROUNDS][L::JOBS][L::OWN_ROWS];
  int lengths[L::ROUNDS][L::JOBS][L::OWN_ROWS];

  // The body of the kernel.
  static __device__ __forceinline__ void launch(const Arguments<Cell>& arguments) {
    // Padding is multiplied by zero weights, so it must not be NaN.
    for (int k = threadIdx.x; k < sizeof(Zeroed) / sizeof(Vec16); k += 32 * L::WARPS) shared_memory()[k] = {};
    __syncthreads();
    const Thread<L> me(arguments);
    Recurrence(me, arguments, *reinterpret_cast<Shared*>(shared_memory())).run();
  }

  __device__ __forceinline__ Recurrence(const Thread<L>& me, const Arguments<Cell>& arguments, Shared& shared)
      : me(me),
        tensors(arguments.tensors[me.direction]),
        steps(arguments.steps),
        step_inputs(me, shared.step_inputs, tensors, steps),
        products(me, shared.products, tensors),
        exchange(me, shared.exchange, arguments.mailbox),
        output(me, tensors[Cell::STEP_INPUTS + Cell::GATES]) {}

  __device__ __forceinline__ void run() {
    start();
#pragma unroll 1
    for (int step = 0; step < steps + Cell::LAG; ++step) run_stages_from<0>(step);
    UNROLLED(round, L::ROUNDS)
      UNROLLED(k, L::JOBS)
        UNROLLED(j, L::OWN_ROWS) {
          if (me.job(k).exists) cells[round][k][j].finish(place(round, k, j));
        }
    products.close();
    exchange.close(steps + Cell::LAG);
  }

  // The prologue of the loop: loads the initial states, and sends the first step's operands.
  __device__ __forceinline__ void start() {
    UNROLLED(round, L::ROUNDS)
      UNROLLED(k, L::JOBS)
        UNROLLED(j, L::OWN_ROWS) {
          cells[round][k][j].start(place(round, k, j));
          if constexpr (Cell::HAS_LENGTHS)
            lengths[round][k][j] =
                place(round, k, j).template read<int, int, 1, true>(Cell::STEP_INPUTS + Cell::GATES + 1);
        }
    step_inputs.await();
    UNROLLED(round, L::ROUNDS) {
      UNROLLED(k, L::JOBS) {
        Inputs inputs;
        step_inputs.read(0, round, k, inputs);
        if (me.job(k).exists) run_phase<0>(0, round, k, inputs, Gates{});
      }
      exchange.template flush<0>(0, round);
    }
  }

  template <int STAGE> __device__ __forceinline__ void run_stages_from(int step) {
    UNROLLED(round, L::ROUNDS) run_stage<STAGE>(step, round);
    if constexpr (STAGE + 1 < Cell::STAGES) run_stages_from<STAGE + 1>(step);
  }

  // Runs a stage's products for one round, and the phase after them. The last stage goes on to phase 0 of the next
  // step, and then stores the output.
  template <int STAGE> __device__ __forceinline__ void run_stage(int step, int round) {
    constexpr bool LAST = STAGE + 1 == Cell::STAGES;
    // Step inputs are fetched where the warp would be idle: while operands travel, or else while the tensor cores work.
    constexpr bool FETCHES_FIRST = L::WGMMA || L::SCOPE != SyncScope::BLOCK;
    const bool fetches = STAGE == 0 && round == 0;
    if (fetches && FETCHES_FIRST) step_inputs.advance(step);
    Inputs inputs[L::JOBS], next_inputs[L::JOBS];
    const auto read = [&](int k) {
      step_inputs.read(step, round, k, inputs[k]);
      if constexpr (LAST) step_inputs.read(step + 1, round, k, next_inputs[k]);
    };
    if constexpr (!L::WGMMA) UNROLLED(k, L::JOBS) read(k);
    Gates gates[L::JOBS];
    products.template run_stage<STAGE>(exchange, step, round, gates);
    if (fetches && !FETCHES_FIRST) step_inputs.advance(step);
    if constexpr (L::WGMMA) UNROLLED(k, L::JOBS) read(k);  // there are no registers to keep them in meanwhile
    UNROLLED(k, L::JOBS) {
      if (!me.job(k).exists) continue;
      run_phase<STAGE + 1>(step, round, k, inputs[k], gates[k]);
      if constexpr (LAST) run_phase<0>(step + 1, round, k, next_inputs[k], gates[k]);
    }
    exchange.template flush<LAST ? 0 : STAGE + 1>(step + LAST, round);
    exchange.pass(Moment::SENT, step, round);
    if constexpr (LAST)
      UNROLLED(k, L::JOBS)
        UNROLLED(j, L::OWN_ROWS) {
          const bool real = !Cell::HAS_LENGTHS || clock(step, round, k, j).is_real(Cell::LAG);
          if (me.job(k).exists) output.write(step, round, k, j, cells[round][k][j].output, real);
        }
  }

  // Runs a phase for one job, and sends the operands of the stage that follows it.
  template <int PHASE>
  __device__ __forceinline__ void run_phase(int step, int round, int k, const Inputs& inputs, const Gates& gates) {
    float operands[L::OWN_ROWS][larger(Cell::PRODUCTS, 1)];
    UNROLLED(j, L::OWN_ROWS)
      cells[round][k][j].run(Phase<PHASE>(), inputs[j], gates[j], operands[j], clock(step, round, k, j));
    typename L::Operands values;
    PRODUCTS_OF(product, PHASE)
      UNROLLED(j, L::OWN_ROWS)
        values[product][j] = output.is_within(k, Cell::product(product).width) ? operands[j][product] : 0;
    exchange.template send<PHASE>(step, round, k, values);
  }

  __device__ Place place(int round, int k, int j) const {
    const Job job = me.job(k);
    const int row = me.row + 4 * j;
    const bool exists = me.rows_from(job.tile, row) > round * L::ROUND_ROWS;
    return {tensors, me.batch_row(round, job.tile, row), 8 * job.octet + me.unit, exists};
  }

  // Where a row stands in its sequence. A reversed direction is given flipped tensors, so a short row's padding comes
  // first.
  __device__ Clock clock(int step, int round, int k, int j) const {
    if constexpr (!Cell::HAS_LENGTHS) return {step, steps};
    else return {step - (Cell::reversed(me.direction) ? steps - lengths[round][k][j] : 0), lengths[round][k][j]};
  }
};
