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
  static_assert(sizeof(Shared) + Team<L>::TABLE_BYTES <= L::SHARED_BYTES);

  const Thread<L>& me;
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
    if (!me.is_idle()) Recurrence(me, *reinterpret_cast<Shared*>(shared_memory())).run();
  }

  __device__ __forceinline__ Recurrence(const Thread<L>& me, Shared& shared)
      : me(me),
        step_inputs(me, shared.step_inputs),
        products(me, shared.products, me.tensors),
        exchange(me, shared.exchange, me.arguments.mailbox),
        output(me, me.tensors + Team<L>::OUTPUT) {}

  __device__ __forceinline__ void run() {
    start();
#pragma unroll 1
    for (int step = 0; step < me.steps; ++step) run_stages_from<0>(step);
    UNROLLED(round, L::ROUNDS)
      UNROLLED(k, L::JOBS)
        UNROLLED(j, L::OWN_ROWS) {
          if (me.job(k).exists) me.finish(cells[round][k][j], me.row_number(round, k, j), unit(k));
        }
    products.close();
    exchange.close(me.steps);
  }

  // The prologue of the loop: loads the initial states, and sends the first step's operands.
  __device__ __forceinline__ void start() {
    UNROLLED(round, L::ROUNDS)
      UNROLLED(k, L::JOBS)
        UNROLLED(j, L::OWN_ROWS) {
          me.start(cells[round][k][j], me.row_number(round, k, j), unit(k));
          lengths[round][k][j] = me.length(me.row_number(round, k, j));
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
      if constexpr (Cell::MATRICES < Cell::PRODUCTS) merge_statistics<STAGE>(step, round, k);
      run_phase<STAGE + 1>(step, round, k, inputs[k], gates[k]);
      if constexpr (LAST) run_phase<0>(step + 1, round, k, next_inputs[k], gates[k]);
    }
    exchange.template flush<LAST ? 0 : STAGE + 1>(step + LAST, round);
    exchange.pass(Moment::SENT, step, round);
    if constexpr (LAST) {
      int64 offsets[L::JOBS][L::OWN_ROWS];  // all read first, since the compiler would not move them past a store
      UNROLLED(k, L::JOBS)
        UNROLLED(j, L::OWN_ROWS) offsets[k][j] = output.offset(round, k, j);
      UNROLLED(k, L::JOBS)
        UNROLLED(j, L::OWN_ROWS) {
          if (me.job(k).exists)
            output.write(clock(step, round, k, j), round, k, j, offsets[k][j], cells[round][k][j].output);
        }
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
      UNROLLED(j, L::OWN_ROWS) {
        const Product p = Cell::product(product);
        if (p.gates) values.units[product][j] = output.is_within(k, p.width) ? operands[j][product] : 0;
        else values.partials[product][j] = packed(across_lanes<8, 4>(p.fold, cells[round][k][j].partial[product]));
      }
    exchange.template send<PHASE>(step, round, k, values);
  }

  // Gives a job's cells the statistics of a stage, from the partials that all the team's octets have sent.
  template <int STAGE> __device__ __forceinline__ void merge_statistics(int step, int round, int k) {
    PRODUCTS_OF(product, STAGE) {
      const Fold fold = Cell::product(product).fold;
      if (fold == Fold::NONE) continue;
      typename L::Partials partials;
      exchange.fetch(step, round, product, k, partials);
      UNROLLED(j, L::OWN_ROWS) {
        Partial own[L::PARTIALS];
        UNROLLED(i, L::PARTIALS) {
          own[i] = no_partial(fold);
          if (me.has_partial(i)) UNROLLED(word, 4) own[i][word] = __uint_as_float(partials[j][i][word]);
        }
        cells[round][k][j].partial[product] = across_lanes<8, 4>(fold, merged<L::PARTIALS>(fold, own));
      }
    }
  }

  __device__ Clock clock(int step, int round, int k, int j) const {
    return {me.first_step + step, lengths[round][k][j]};
  }
  __device__ int unit(int k) const { return 8 * me.job(k).octet + me.unit; }
};
