// The resident kernel for a large batch on sm_90: a warp-specialised pipeline, whose teams lie anywhere on the card.
// Read team.cuh first, and layout.cuh for the terms.
//
// A team takes its rows in ROUNDS rounds of ROWS, so that one round's state travels while the others are multiplied.
// GROUPS warpgroups hold the weights, multiply by wgmma and run the cells. The warps of one more only move data:
//   the sender     tells the team that this block's part of a round's state is in the mailbox
//   the receiver   waits until every block has said so, and copies the whole state into shared memory, in pieces
//   the fetchers   copy the step inputs there, and the output from there
//
// One product multiplies the state. There may be one more, whose operand is fed straight from a step input: then
// [x, h] is multiplied within the step, and no gates are stored. That half needs no state, and goes first. If the cell
// only adds up the gates of the two, they are JOINED, and share their sums.
//
// A warp has QUADS quads of 4 units. The 16 weight rows of one wgmma are a quad's gates, so a product has at most 4.
// Operands are counted in vectors, and a depth is the two that one wgmma takes, whatever the size of an element.
//
// source.py generates those numbers as a `Schedule`, and with them:
//   HELD                      how many fragments of weights a thread keeps in registers
//   PIECE_DEPTH               the depth of a piece of the state
//   PIECE_SLOTS, INPUT_SLOTS  how many pieces, and how many rounds of step inputs, shared memory has room for
//   REGISTERS, FEW_REGISTERS  those of a thread that multiplies, and of one that moves data

// A cell and a schedule, and the sizes and positions that follow from them. Both count vectors.
template <class C, class S> struct PipelineLayout : S {
  using Cell = C;
  using Operand = typename C::Operand;
  using Stored = typename C::Stored;
  static constexpr int ROWS = 8 * S::TILES, BLOCK_UNITS = 16 * S::GROUPS * S::QUADS;
  static constexpr int PER_VECTOR = sizeof(Vec16) / sizeof(Operand), STORED_PER_VECTOR = sizeof(Vec16) / sizeof(Stored);

  // The numbers of the two products. Without a fed one, FED_INPUT is negative.
  static constexpr int STATE = C::product(0).input >= 0, FED = C::PRODUCTS - 1 - STATE;
  static constexpr int FED_INPUT = C::product(FED).input;
  static constexpr int FED_VECTORS = FED_INPUT < 0 ? 0 : C::product(FED).width / PER_VECTOR;
  static constexpr int STATE_DEPTH = ceil_div(C::product(STATE).width, 2 * PER_VECTOR);
  static constexpr int FED_DEPTH = ceil_div(FED_VECTORS, 2), FRAGMENTS = S::QUADS * (STATE_DEPTH + FED_DEPTH);

  // The state lies by vector and row, so that a piece is one run, in the mailbox as in shared memory.
  static constexpr int STATE_VECTORS = 2 * STATE_DEPTH * ROWS, PIECE_VECTORS = 2 * S::PIECE_DEPTH * ROWS;
  static constexpr int PIECES = ceil_div(STATE_DEPTH, S::PIECE_DEPTH);
  // The mailbox has a count for each round, in a cache line of its own, and then the states of two steps. No block can
  // send for a step before all have sent for the last, which they do after receiving the one before.
  static constexpr int COUNT_VECTORS = 8, MAILBOX_VECTORS = S::ROUNDS * (COUNT_VECTORS + 2 * STATE_VECTORS);
  static __device__ int in_mailbox(int step, int round) {
    return S::ROUNDS * COUNT_VECTORS + ((step & 1) * S::ROUNDS + round) * STATE_VECTORS;
  }

  // The fed operand lies in panels of 8 vectors by ROWS, swizzled. Of the other step inputs a block has its own units.
  static constexpr int PANEL_VECTORS = 8 * ROWS, OPERAND_VECTORS = ceil_div(FED_VECTORS, 8) * PANEL_VECTORS;
  static constexpr int OWN_VECTORS = BLOCK_UNITS / STORED_PER_VECTOR, PITCH = OWN_VECTORS + 1;  // 1 against conflicts
  static constexpr int INPUT_VECTORS = (C::STEP_INPUTS - (FED_INPUT >= 0)) * ROWS * PITCH;
  static __device__ int own_inputs(int input, int row) {
    return ((input - (FED_INPUT >= 0 && input > FED_INPUT)) * ROWS + row) * PITCH;
  }

  // A row of the output has the block's units of each part, and AT_ONCE of its elements are stored together.
  static constexpr int RESULTS_PER_VECTOR = sizeof(Vec16) / sizeof(typename C::Result);
  static constexpr int OUTPUT_PITCH = C::PARTS * BLOCK_UNITS / RESULTS_PER_VECTOR + 1;
  static __device__ constexpr int widths(int parts) {
    return parts ? widths(parts - 1) | C::part(parts - 1).width : RESULTS_PER_VECTOR;
  }
  static constexpr int AT_ONCE = widths(C::PARTS) & -widths(C::PARTS);
};

// The mbarriers of a ring of slots in shared memory, which some warps fill and others empty.
template <int SLOTS> struct Ring {
  Mbarrier full[SLOTS], empty[SLOTS];

  // One warp's way round the ring. It asks for the slots in order.
  struct Cursor {
    Ring& ring;
    int slot = -1, lap = 0;

    __device__ int next_full() { return next(ring.full, 0); }
    __device__ int next_empty() { return next(ring.empty, 1); }
    __device__ int next(Mbarrier* mbarriers, int laps_ahead) {
      if (++slot == SLOTS) slot = 0, lap ^= 1;
      await_phase(mbarriers + slot, lap ^ laps_ahead);
      return slot;
    }
  };

  __device__ void init(int fillers, int emptiers) {
    UNROLLED(slot, SLOTS) mbarrier_init(full + slot, fillers), mbarrier_init(empty + slot, emptiers);
  }
};

// Arrives once for the whole warp.
__device__ inline void warp_arrives(Mbarrier* mbarrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) mbarrier_arrive(mbarrier);
}

// A block's shared memory. What a cell does not need takes one vector.
template <class L> struct PipelineShared {
  Vec16 operands[larger(L::INPUT_SLOTS * L::OPERAND_VECTORS, 8)];  // first, since the swizzle goes by the address
  Vec16 pieces[L::PIECE_SLOTS * L::PIECE_VECTORS];
  Vec16 fragments[L::GROUPS][larger(128 * (L::FRAGMENTS - L::HELD), 8)];
  Vec16 inputs[larger(L::INPUT_SLOTS * L::INPUT_VECTORS, 8)];
  Vec16 outputs[L::INPUT_SLOTS][L::ROWS][L::OUTPUT_PITCH];
  Ring<L::PIECE_SLOTS> piece_ring;
  Ring<L::INPUT_SLOTS> input_ring;
  Mbarrier written[L::ROUNDS];  // this block's part of a round's state, to the mailbox
};

// The warps that move data.
template <class L> struct Movers {
  using Cell = typename L::Cell;
  using Stored = typename Cell::Stored;
  using Result = typename Cell::Result;
  static constexpr int FETCHERS = 2;
  struct Round {
    int step = 0, number = 0;
    __device__ void advance() {
      if (++number == L::ROUNDS) number = 0, ++step;
    }
  };
  const Team<L>& me;
  PipelineShared<L>& shared;
  Vec16* const mailbox;

  __device__ __forceinline__ void run() {
    const int thread = threadIdx.x % 128;
    if (thread < 32 * FETCHERS) fetch_and_store(thread);
    else if (thread == 32 * FETCHERS) send();
    else if (thread == 32 * FETCHERS + 32) receive();
  }

  __device__ int* count(int round) const { return reinterpret_cast<int*>(mailbox + round * L::COUNT_VECTORS); }

  // A release waits until the stores have landed, which is too long for a warp that multiplies.
  __device__ __forceinline__ void send() {
    for (int step = 0; step < me.steps; ++step)
      UNROLLED(round, L::ROUNDS) await_phase(shared.written + round, step & 1), increment_release(count(round));
  }

  __device__ __forceinline__ void receive() {
    typename Ring<L::PIECE_SLOTS>::Cursor ring{shared.piece_ring};
    Word all_sent = ~0u;  // the host sets every bit of the mailbox
    for (int step = 0; step < me.steps; ++step) {
      all_sent += L::BLOCKS;
      UNROLLED(round, L::ROUNDS) {
        wait_until<1 << 25>([&] { return int(load_acquire(count(round)) - all_sent) >= 0; });
        fence_proxy_async_global();
        UNROLLED(piece, L::PIECES) {
          const int slot = ring.next_empty(), first = piece * L::PIECE_VECTORS;
          const int vectors = smaller(L::PIECE_VECTORS, L::STATE_VECTORS - first);
          mbarrier_expect_tx(shared.piece_ring.full + slot, vectors * sizeof(Vec16));
          cp_async_bulk(shared.pieces + slot * L::PIECE_VECTORS, mailbox + L::in_mailbox(step, round) + first, vectors,
                        shared.piece_ring.full + slot);
        }
      }
    }
  }

  // A slot that is empty of step inputs holds that round's output.
  __device__ __forceinline__ void fetch_and_store(int thread) {
    typename Ring<L::INPUT_SLOTS>::Cursor ring{shared.input_ring};
    Round fetched, stored;
    for (int ahead = 0; stored.step < me.steps;) {
      const int last = ring.slot, slot = ring.next_empty();
      cp_async_wait<0>();
      fence_proxy_async();
      if (ahead > 0) warp_arrives(shared.input_ring.full + last);
      if (fetched.step < me.steps) UNROLLED(input, Cell::STEP_INPUTS) fetch(input, fetched, slot, thread);
      cp_async_commit(), fetched.advance();
      if (ahead < L::INPUT_SLOTS) ++ahead;
      else store(stored, slot, thread), stored.advance();
    }
  }

  __device__ __forceinline__ void fetch(int input, Round round, int slot, int thread) {
    const Tensor& tensor = me.tensors[input];
    const int vectors = ceil_div(Cell::width(input), L::STORED_PER_VECTOR);
    if (input == L::FED_INPUT) {
      Vec16* to = shared.operands + slot * L::OPERAND_VECTORS + (thread ^ thread / 8);
      each_row<const Stored, 8>(tensor, round, thread, [&](bool exists, int rows_on, const Stored* row) {
        UNROLLED(panel, ceil_div(L::FED_VECTORS, 8))
          cp_async_if(exists && (8 * panel + 8 <= vectors || 8 * panel + thread % 8 < vectors),
                      to + panel * L::PANEL_VECTORS + 8 * rows_on,
                      reinterpret_cast<const Vec16*>(row) + 8 * panel + thread % 8);
      });
    } else {
      const int own = thread % L::OWN_VECTORS, vector = own + (Cell::width(input) == 1 ? 0 : me.block * L::OWN_VECTORS);
      Vec16* to = shared.inputs + slot * L::INPUT_VECTORS + L::own_inputs(input, thread / L::OWN_VECTORS) + own;
      each_row<const Stored, L::OWN_VECTORS>(tensor, round, thread, [&](bool exists, int rows_on, const Stored* row) {
        cp_async_if(exists && vector < vectors, to + rows_on * L::PITCH, reinterpret_cast<const Vec16*>(row) + vector);
      });
    }
  }

  __device__ __forceinline__ void store(Round round, int slot, int thread) {
    using Results = Pack<Result, L::AT_ONCE>;
    constexpr int PACKS = L::BLOCK_UNITS / L::AT_ONCE;
    const int pack = me.block * PACKS + thread % PACKS;
    UNROLLED(output, Cell::OUTPUTS) {
      const Tensor& tensor = me.tensors[Team<L>::OUTPUT + output];
      each_row<Result, PACKS>(tensor, round, thread, [&](bool exists, int rows_on, Result* row) {
        if (!exists) return;
        const auto* from = reinterpret_cast<const Results*>(shared.outputs[slot][thread / PACKS + rows_on]);
        UNROLLED(number, Cell::PARTS) {
          const Part part = Cell::part(number);
          if (part.output == output && pack * L::AT_ONCE < part.width)
            reinterpret_cast<Results*>(row + part.start)[pack] = from[number * PACKS + thread % PACKS];
        }
      });
    }
  }

  // Visits a thread's rows of a round, if SHARING threads share each. `visit` is told whether the row has this step,
  // how far it is from the thread's first, and where it starts.
  template <typename T, int SHARING, class Visit>
  __device__ __forceinline__ void each_row(const Tensor& tensor, Round round, int thread, Visit visit) const {
    constexpr int AT_ONCE = 32 * FETCHERS / SHARING, PASSES = ceil_div(L::ROWS, AT_ONCE);
    T* const now = static_cast<T*>(tensor.data) + round.step * tensor.step;
    constexpr int GROUP = Cell::HAS_LENGTHS && PASSES > 8 ? 4 : PASSES;  // more addresses would spill
#pragma unroll 1
    for (int first = 0; first < PASSES; first += GROUP) {
      T* rows[GROUP];  // found first, since the compiler would not move a read of the table past a copy
      bool exists[GROUP];
      UNROLLED(pass, GROUP) {
        const int row = thread / SHARING + (first + pass) * AT_ONCE;
        const bool is_within = L::ROWS % (GROUP * AT_ONCE) == 0 || row < L::ROWS;
        const int number = round.number * L::ROWS + (is_within || !Cell::HAS_LENGTHS ? row : 0);
        exists[pass] = is_within && (Cell::HAS_LENGTHS ? round.step < me.steps_to_read(number) : number < me.rows);
        rows[pass] = pass && !Cell::HAS_LENGTHS ? rows[pass - 1] + AT_ONCE * tensor.row : now + me.offset(number, tensor);
      }
      UNROLLED(pass, GROUP) visit(exists[pass], (first + pass) * AT_ONCE, rows[pass]);
    }
  }
};

// A thread that multiplies. Lane 8 * u + 4 * j + r has unit u of each quad, in row 2 * r + j of each tile.
template <class L> struct Pipeline {
  using Cell = typename L::Cell;
  using Shared = PipelineShared<L>;
  using Sums = float[L::QUADS][4 * L::TILES];
  static constexpr int GROUP_WARPS = 4 * L::GROUPS, INPUTS = larger(Cell::STEP_INPUTS, 1);
  static_assert(sizeof(Shared) + Team<L>::TABLE_BYTES <= L::SHARED_BYTES);

  const Team<L>& me;
  Shared& shared;
  const int lane = threadIdx.x % 32, warp = warp_number(), row = lane % 4 * 2 + lane / 4 % 2;
  const int own_unit = 4 * L::QUADS * warp + lane / 8, unit = me.block * L::BLOCK_UNITS + own_unit;  // in quad 0
  Vec16* const others = shared.fragments[warp / 4];
  typename Ring<L::PIECE_SLOTS>::Cursor pieces{shared.piece_ring};
  typename Ring<L::INPUT_SLOTS>::Cursor inputs{shared.input_ring};
  typename L::Operand* in_mailbox;
  const typename L::Stored* in_inputs;
  typename Cell::Result* in_outputs;
  Vec16 held[L::HELD];
  Cell cells[L::ROUNDS][L::TILES][L::QUADS];

  // The body of the kernel.
  static __device__ __forceinline__ void launch(const Arguments<Cell>& arguments) {
    Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
    // Padding is multiplied by zero weights, so it must not be NaN.
    for (int k = threadIdx.x; k < L::INPUT_SLOTS * L::OPERAND_VECTORS; k += 32 * L::WARPS) shared.operands[k] = {};
    if (threadIdx.x == 0) {
      shared.piece_ring.init(1, GROUP_WARPS), shared.input_ring.init(Movers<L>::FETCHERS, GROUP_WARPS);
      UNROLLED(round, L::ROUNDS) mbarrier_init(shared.written + round, GROUP_WARPS);
    }
    fence_proxy_async();
    __syncthreads();
    // Even an idle team goes on. After a return here, ptxas would not use the registers that a warpgroup takes.
    const Team<L> me(arguments);
    Vec16* mailbox = arguments.mailbox + int64(blockIdx.x / L::BLOCKS) * L::MAILBOX_VECTORS;
    if (warp_number() < GROUP_WARPS) {
      take_registers<L::REGISTERS>();
      Pipeline(me, shared, mailbox).run();
    } else {
      give_up_registers<L::FEW_REGISTERS>();
      Movers<L>{me, shared, mailbox}.run();
    }
  }

  // Finds this lane's places for its first cell. Those of the others are at fixed distances.
  __device__ __forceinline__ Pipeline(const Team<L>& me, Shared& shared, Vec16* mailbox) : me(me), shared(shared) {
    Vec16* vector = mailbox + unit / L::PER_VECTOR * L::ROWS + row;
    in_mailbox = pinned_global(reinterpret_cast<typename L::Operand*>(vector) + unit % L::PER_VECTOR);
    in_inputs = pinned_shared(reinterpret_cast<typename L::Stored*>(shared.inputs + row * L::PITCH) + own_unit);
    in_outputs = pinned_shared(reinterpret_cast<typename Cell::Result*>(shared.outputs[0][row]) + own_unit);
  }

#define EACH_CELL(tile, quad) UNROLLED(tile, L::TILES) UNROLLED(quad, L::QUADS)

  __device__ __forceinline__ void run() {
    // With no store between them, the compiler sees that the cells of a unit share their constants.
    UNROLLED(round, L::ROUNDS)
      EACH_CELL(tile, quad) me.start(cells[round][tile][quad], number(round, tile), unit + 4 * quad);
    UNROLLED(round, L::ROUNDS) send(0, round);
    load_weights<L::STATE, L::STATE_DEPTH>(0), load_weights<L::FED, L::FED_DEPTH>(L::STATE_DEPTH);
    fence_proxy_async();
    Warpgroup<L, L::GROUPS>::sync();
    Warpgroup<L, L::GROUPS>::open_turns();
#pragma unroll 1
    for (int step = 0; step < me.steps; ++step) UNROLLED(round, L::ROUNDS) run_round(step, round);
    Warpgroup<L, L::GROUPS>::close_turns();
    UNROLLED(round, L::ROUNDS)
      EACH_CELL(tile, quad) me.finish(cells[round][tile][quad], number(round, tile), unit + 4 * quad);
  }

  // The team's number for this lane's row.
  __device__ int number(int round, int tile) const { return round * L::ROWS + 8 * tile + row; }

  // Loads a product's weights, whose fragments are numbered from the depth `first` on. Beyond the matrix they are zero.
  template <int P, int DEPTH> __device__ __forceinline__ void load_weights(int first) {
    constexpr Product PRODUCT = Cell::product(P);
    constexpr int FIRST_MATRIX = Cell::STEP_INPUTS + PRODUCT.first_gate;
    UNROLLED(quad, L::QUADS)
      UNROLLED(lower, 2) {
        const int gate = lane / 4 % 2 * 2 + lower;
        int width = 0;
        UNROLLED(k, PRODUCT.gates) width = k == gate ? Cell::width(FIRST_MATRIX + k) : width;
        const Tensor& matrix = me.tensors[FIRST_MATRIX + smaller(gate, PRODUCT.gates - 1)];
        const int own = width == 1 ? 0 : unit + 4 * quad;
        const Word* from = static_cast<const Word*>(matrix.data) + own * (4 * matrix.row / L::PER_VECTOR) + lane % 4;
        Vec16* to = others + 16 * (warp % 4) + 8 * lower + lane / 4;
        UNROLLED(vector, 2 * DEPTH) {
          const bool exists = own < width && vector * L::PER_VECTOR < PRODUCT.width;
          const Word word = rounded<typename L::Operand>(Vec16{exists ? from[4 * vector] : 0})[0];
          const int k = (first + vector / 2) * L::QUADS + quad;
          if (k < L::HELD) held[k][vector % 2 * 2 + lower] = word;
          else to[128 * (k - L::HELD) + 64 * (vector % 2)][lane % 4] = word;
        }
      }
  }

  __device__ __forceinline__ void run_round(int step, int round) {
    Sums sums, apart;
    if constexpr (L::FED_INPUT >= 0) inputs.next_full();
    multiply(Cell::JOINED ? sums : apart, sums);
    const int slot = L::FED_INPUT >= 0 ? inputs.slot : inputs.next_full();
    EACH_CELL(tile, quad) {
      float values[INPUTS] = {}, gates[Cell::GATES], operands[Cell::PRODUCTS];
      UNROLLED(input, Cell::STEP_INPUTS) {
        if (input == L::FED_INPUT) continue;
        const int vector = slot * L::INPUT_VECTORS + L::own_inputs(input, 8 * tile);
        values[input] = in_inputs[vector * L::STORED_PER_VECTOR + (Cell::width(input) == 1 ? -own_unit : 4 * quad)];
      }
      UNROLLED(gate, Cell::GATES) gates[gate] = -0.0f;  // adding that takes no instruction
      collect<L::STATE>(sums[quad] + 4 * tile, gates);
      if constexpr (L::FED_INPUT >= 0 && !Cell::JOINED) collect<L::FED>(apart[quad] + 4 * tile, gates);
      cells[round][tile][quad].run(Phase<1>(), values, gates, operands, clock(step, round, tile));
    }
    send(step + 1, round);
    EACH_CELL(tile, quad)
      UNROLLED(part, Cell::PARTS) {
        const int first = (slot * L::ROWS + 8 * tile) * L::OUTPUT_PITCH * L::RESULTS_PER_VECTOR;
        in_outputs[first + part * L::BLOCK_UNITS + 4 * quad] = cells[round][tile][quad].output[part];
      }
    warp_arrives(shared.input_ring.empty + slot);
  }

  // The warpgroups take turns at the state, so that one multiplies while the other runs its cells. So the ring must
  // have room for all of it.
  __device__ __forceinline__ void multiply(Sums& fed_sums, Sums& sums) {
    if constexpr (L::FED_INPUT >= 0) wgmma_fence();
    const MatrixDescriptor weights(pinned_shared(others), 64);
    const auto fed = MatrixDescriptor::swizzled(shared.operands + inputs.slot * L::OPERAND_VECTORS);
    UNROLLED(depth, L::FED_DEPTH)
      add(fed_sums, weights, L::STATE_DEPTH + depth, fed + (depth / 4 * L::PANEL_VECTORS + depth % 4 * 2), depth > 0);
    if constexpr (L::FED_INPUT >= 0) wgmma_commit();
    Warpgroup<L, L::GROUPS>::await_turn();
    UNROLLED(piece, L::PIECES) {
      const int last = pieces.slot, first = piece * L::PIECE_DEPTH;
      const MatrixDescriptor state(shared.pieces + pieces.next_full() * L::PIECE_VECTORS, L::ROWS);
      wgmma_fence();
      UNROLLED(depth, smaller(L::PIECE_DEPTH, L::STATE_DEPTH - first))
        add(sums, weights, first + depth, state + 2 * depth * L::ROWS, Cell::JOINED || first + depth > 0);
      wgmma_commit();
      if (piece + 1 == L::PIECES) Warpgroup<L, L::GROUPS>::pass_turn();
      if (piece > 0) wgmma_wait<1>(), warp_arrives(shared.piece_ring.empty + last);
    }
    wgmma_wait<0>();
    warp_arrives(shared.piece_ring.empty + pieces.slot);
  }
  __device__ __forceinline__ void add(Sums& sums, MatrixDescriptor weights, int depth, MatrixDescriptor operand,
                                      bool adds) {
    UNROLLED(quad, L::QUADS) {
      const int k = depth * L::QUADS + quad;
      if (k < L::HELD) wgmma_async<typename L::Operand>(sums[quad], held[k], operand, adds);
      else wgmma_async<typename L::Operand>(sums[quad], weights + 128 * (k - L::HELD), operand, adds);
    }
  }

  // A lane has two of a unit's gates for two rows. It swaps with its neighbour, to have all four for one.
  template <int P> __device__ __forceinline__ void collect(float* own, float (&gates)[Cell::GATES]) const {
    constexpr Product PRODUCT = Cell::product(P);
    const bool is_second = lane & 4;
    UNROLLED(k, smaller(PRODUCT.gates, 2)) {
      const float first = awaited(own[2 * k]), second = awaited(own[2 * k + 1]);
      const float swapped = __shfl_sync(~0u, is_second ? first : second, lane ^ 4, 32);
      gates[PRODUCT.first_gate + k] = is_second ? swapped : first;
      if (k + 2 < PRODUCT.gates) gates[PRODUCT.first_gate + k + 2] = is_second ? second : swapped;
    }
  }

  // Writes a round's operand for a step to the mailbox. It depends on the states alone.
  __device__ __forceinline__ void send(int step, int round) {
    constexpr int WIDTH = Cell::product(L::STATE).width;
    typename L::Operand* to = in_mailbox + L::in_mailbox(step, round) * L::PER_VECTOR;
    EACH_CELL(tile, quad) {
      float values[INPUTS] = {}, operands[Cell::PRODUCTS];
      cells[round][tile][quad].run(Phase<0>(), values, nullptr, operands, clock(step, round, tile));
      const int own = unit + 4 * quad, vector = 4 * quad / L::PER_VECTOR * L::ROWS + 8 * tile;
      if (is_within(own, 2 * L::STATE_DEPTH * L::PER_VECTOR))
        to[vector * L::PER_VECTOR + 4 * quad % L::PER_VECTOR] = is_within(own, WIDTH) ? operands[L::STATE] : 0;
    }
    warp_arrives(shared.written + round);
  }

  __device__ Clock clock(int step, int round, int tile) const {
    return {me.first_step + step, me.length(number(round, tile))};
  }
  static __device__ bool is_within(int unit, int width) { return width >= L::BLOCKS * L::BLOCK_UNITS || unit < width; }
};
