// The exchange, step inputs and products of a WGMMA schedule, which suits a large batch on sm_90. The four warps of a
// warpgroup multiply together by wgmma, which reads operands straight from shared memory. Warpgroups take turns
// (ping-pong), so that one multiplies while another runs its cells.

// The calling thread's warpgroup, and its named barriers: one to take turns at the tensor cores, and one of its own.
template <class L, int GROUPS = L::WARPS / 4> struct Warpgroup {
  static constexpr int COUNT = GROUPS, FIRST_TURN = 1, FIRST_SYNC = FIRST_TURN + COUNT;

  static __device__ int number() { return COUNT == 1 ? 0 : threadIdx.x / 128; }
  static __device__ void sync() { sync_warps(FIRST_SYNC + number(), 4); }
  static __device__ void await_turn() {
    if constexpr (COUNT > 1) sync_warps(FIRST_TURN + number(), 8);
  }
  static __device__ void pass_turn() {
    if constexpr (COUNT > 1) signal_warps(FIRST_TURN + (number() + 1) % COUNT, 8);
  }
  // The first turn comes from the last warpgroup, and its last pass has to be taken.
  static __device__ void open_turns() {
    if (number() == COUNT - 1) pass_turn();
  }
  static __device__ void close_turns() {
    if (number() == 0) await_turn();
  }
};

// The exchange within a block or a cluster, in the layout that wgmma reads. Operands lie by vector, tile and row, so a
// warp's are all together. It writes them in its own block, and cp.async.bulk copies them to the others through
// distributed shared memory. Two buffers are enough, as for any cluster.
template <class L, SyncScope SCOPE> struct Exchange<L, SCOPE, true> {
  using Cell = typename L::Cell;
  static constexpr int MBARRIERS = L::ROUNDS * Cell::STAGES, VECTOR_STRIDE = 8 * L::TILES;
  static constexpr int WARP_VECTORS = L::OCTETS * L::OCTET_VECTORS * VECTOR_STRIDE;
  struct Shared {
    Vec16 operands[2 * L::STEP_VECTORS];
    Mbarrier mbarriers[2 * MBARRIERS];
  };
  const Thread<L>& me;
  Shared& shared;
  typename L::Operand* place;

  __device__ Exchange(const Thread<L>& me, Shared& shared, Vec16*) : me(me), shared(shared) {
    place = pinned_shared(L::element(own() + me.unit / L::PER_VECTOR * VECTOR_STRIDE + 2 * me.row, me.unit));
    if (threadIdx.x < 2 * MBARRIERS) mbarrier_init(shared.mbarriers + threadIdx.x, L::WARPS);
    fence_proxy_async();
    sync_cluster();
  }

  template <int STAGE> __device__ void send(int step, int round, int k, const typename L::Operands& values) {
    const int first = k % L::OCTETS * L::OCTET_VECTORS * VECTOR_STRIDE + 8 * (k / L::OCTETS);
    PRODUCTS_OF(product, STAGE)
      UNROLLED(j, 2) place[(L::buffered(step, round, product) + first + j) * L::PER_VECTOR] = values.units[product][j];
  }
  template <int STAGE> __device__ void flush(int step, int round) {
    constexpr int BYTES = L::products_in(STAGE) * (L::BLOCKS - 1) * WARP_VECTORS * sizeof(Vec16);
    fence_proxy_async();
    __syncwarp();
    if (me.lane == me.block) {
      mbarrier_expect_tx(mbarrier_for(step, round, STAGE), BYTES);
    } else if (me.lane < L::BLOCKS) {
      PRODUCTS_OF(product, STAGE)
        cp_async_bulk(distance_to(me.lane), own() + L::buffered(step, round, product), WARP_VECTORS,
                    mbarrier_for(step, round, STAGE));
    }
    __syncwarp();
  }
  template <int STAGE> __device__ void receive(int step, int round) {
    mbarrier_wait(mbarrier_for(step, round, STAGE), step);
  }
  // A product's operand for a whole round, as wgmma's B matrix.
  __device__ MatrixDescriptor operand(int step, int round, int product) const {
    return MatrixDescriptor(shared.operands + L::buffered(step, round, product), VECTOR_STRIDE);
  }
  __device__ void pass(Moment, int, int) {}
  __device__ void close(int steps) {
    UNROLLED(round, L::ROUNDS) receive<0>(steps, round);
    sync_cluster();
  }

  // Where this warp's operands start in the first buffer.
  __device__ Vec16* own() const { return shared.operands + me.first_octet * L::OCTET_VECTORS * VECTOR_STRIDE; }
  __device__ Mbarrier* mbarrier_for(int step, int round, int stage) const {
    return shared.mbarriers + (step & 1) * MBARRIERS + round * Cell::STAGES + stage;
  }
};

// Prefetches the step inputs as in step_inputs.cuh, but a warpgroup shares a ring, so that it reads longer runs of each
// row.
template <class L> struct StepInputs<L, true> {
  using Cell = typename L::Cell;
  using Stored = typename L::Stored;
  static constexpr int COUNT = larger(Cell::STEP_INPUTS, 1), PER_VECTOR = sizeof(Vec16) / sizeof(Stored);
  static constexpr int OCTET_VECTORS = 8 / PER_VECTOR, ROW_VECTORS = 4 * L::OCTETS * OCTET_VECTORS;
  static constexpr int ROWS = L::ROUNDS * L::ROUND_ROWS, ROWS_AT_ONCE = 128 / ROW_VECTORS;
  static constexpr int VECTOR_STRIDE = ROWS + 2;  // the 2 avoids bank conflicts
  static constexpr int INPUT_VECTORS = ROW_VECTORS * VECTOR_STRIDE;
  struct Shared {
    Vec16 rings[Warpgroup<L>::COUNT][L::RING_STEPS * COUNT * INPUT_VECTORS];
  };
  static constexpr int PASSES = ceil_div(ROWS, ROWS_AT_ONCE), APART = Cell::HAS_LENGTHS ? PASSES : 1;
  const Thread<L>& me;
  Vec16* in;
  const Stored *own_unit, *first_unit, *next[COUNT][APART];
  int left[APART], unit;

  __device__ StepInputs(const Thread<L>& me, Shared& shared) : me(me) {
    Vec16* ring = shared.rings[Warpgroup<L>::number()];
    const int own_vector = me.warp % 4 * L::OCTETS * OCTET_VECTORS + me.unit / PER_VECTOR;
    first_unit = reinterpret_cast<Stored*>(ring + me.row);
    own_unit = pinned_shared(first_unit + own_vector * VECTOR_STRIDE * PER_VECTOR + me.unit % PER_VECTOR);
    const int vector = threadIdx.x % ROW_VECTORS, row = threadIdx.x % 128 / ROW_VECTORS;
    in = pinned_shared(ring + vector * VECTOR_STRIDE + row);
    unit = 8 * (me.first_octet - me.warp % 4 * L::OCTETS) + vector * PER_VECTOR;
    UNROLLED(pass, APART) {
      const bool exists = row + pass * ROWS_AT_ONCE < me.rows;
      const int number = exists || !Cell::HAS_LENGTHS ? row + pass * ROWS_AT_ONCE : 0;
      left[pass] = pinned(!Cell::HAS_LENGTHS ? me.rows - row : exists ? me.steps_to_read(number) : 0);
      UNROLLED(input, Cell::STEP_INPUTS)
        next[input][pass] = static_cast<const Stored*>(me.tensors[input].data) + me.offset(number, me.tensors[input]) +
                            (Cell::width(input) == 1 ? 0 : unit);
    }
#pragma unroll 1
    for (int step = 0; step < L::RING_STEPS - 1; ++step) fetch(step);
  }

  // Moves the ring on. Afterwards `step` and the next can be read, and the one before cannot.
  __device__ void advance(int step) {
    await();
    fetch(step + L::RING_STEPS - 1);
  }
  __device__ void await() {
    cp_async_wait<L::RING_STEPS - 3>();
    Warpgroup<L>::sync();
  }

  __device__ void read(int step, int round, int k, float (&values)[2][COUNT]) const {
    UNROLLED(j, 2)
      UNROLLED(input, Cell::STEP_INPUTS) {
        const int vector = start(step, input) + round * L::ROUND_ROWS + 8 * (k / L::OCTETS) + 4 * j;
        if (Cell::width(input) == 1) values[j][input] = first_unit[vector * PER_VECTOR];
        else values[j][input] = own_unit[(vector + k % L::OCTETS * OCTET_VECTORS * VECTOR_STRIDE) * PER_VECTOR];
      }
  }

  __device__ void fetch(int step) {
    UNROLLED(input, Cell::STEP_INPUTS) {
      const int width = Cell::width(input);
      const Tensor& tensor = me.tensors[input];
      const bool has_unit = width == 1 || width >= L::TEAM_UNITS || unit < width;
      UNROLLED(pass, PASSES) {
        const int own = pass % APART, row = pass * ROWS_AT_ONCE;
        const bool wanted = Cell::HAS_LENGTHS ? step < left[own] : step < int(me.arguments.steps) && row < left[own];
        const Stored* from = next[input][own] + (pass - own) * ROWS_AT_ONCE * tensor.row;
        cp_async_if(wanted && has_unit, in + start(step, input) + row, from);
      }
      UNROLLED(pass, APART) next[input][pass] += tensor.step;
    }
    cp_async_commit();
  }
  static __device__ int start(Word step, int input) { return (step % L::RING_STEPS * COUNT + input) * INPUT_VECTORS; }
};

// Holds a warpgroup's share of the weights, and multiplies by it, with the same methods as in products.cuh. A fragment
// is two vectors deep. In shared memory, a warpgroup's lies by vector, warp, strip and unit.
template <class L> struct Products<L, true> {
  using Cell = typename L::Cell;
  static_assert(L::SPLIT == 1 && L::ROWS == 8 && L::WARPS % 4 == 0);
  static constexpr int GATES = Cell::GATES;
  static constexpr int FRAGMENTS = L::fragments_before(Cell::PRODUCTS), HELD = smaller(L::HELD, FRAGMENTS);
  using Gates = float[L::JOBS][2][GATES];
  using Sums = float[Cell::PRODUCTS][ceil_div(Cell::MOST_GATES * L::OCTETS, 2)][4 * L::TILES];
  struct alignas(128) Shared {
    Vec16 fragments[Warpgroup<L>::COUNT][larger(FRAGMENTS - HELD, 1) * 128];
  };
  const Thread<L>& me;
  Vec16 held[larger(HELD, 1)];
  Vec16* others;

  __device__ Products(const Thread<L>& me, Shared& shared, const Tensor* tensors)
      : me(me), others(shared.fragments[Warpgroup<L>::number()]) {
    load_from<0>(tensors);
    Warpgroup<L>::open_turns();
  }
  __device__ void close() { Warpgroup<L>::close_turns(); }

  template <int P> __device__ __forceinline__ void load_from(const Tensor* tensors) {
    if constexpr (P < Cell::PRODUCTS) {
      UNROLLED(depth, 2 * L::chunks(P))
        UNROLLED(pair, L::strip_pairs(P)) {
          const int k = L::template fragment<P>(depth, pair), vector = me.lane % 2, lower = me.lane / 2 % 2;
          if (k < HELD) {
            UNROLLED(word, 4)
              held[k][word] = me.template weights<P>(tensors, 2 * pair + word % 2, 2 * depth + word / 2, me.lane % 4);
          } else {
            Vec16& to = others[128 * (k - HELD) + 64 * vector + 16 * (me.warp % 4) + 8 * lower + me.unit];
            UNROLLED(strip, 2) {
              if (strip == lower) to = me.template weights<P>(tensors, 2 * pair + strip, 2 * depth + vector);
            }
          }
        }
      load_from<P + 1>(tensors);
    }
  }

  template <int STAGE>
  __device__ __forceinline__ void run_stage(Exchange<L>& exchange, int step, int round, Gates& gates) {
    Sums sums;
    exchange.template receive<STAGE>(step, round);
    Warpgroup<L>::await_turn();
    wgmma_fence();
    multiply_from<STAGE, 0>(exchange, step, round, sums);
    Warpgroup<L>::pass_turn();
    wgmma_commit();
    wgmma_wait<0>();
    collect_from<STAGE, 0>(sums, gates);
  }

  template <int STAGE, int P>
  __device__ __forceinline__ void multiply_from(Exchange<L>& exchange, int step, int round, Sums& sums) {
    if constexpr (P < Cell::PRODUCTS) {
      if constexpr (Cell::product(P).stage == STAGE) {
        const MatrixDescriptor operand = exchange.operand(step, round, P), weights(others, 64);
        UNROLLED(depth, 2 * L::chunks(P))
          UNROLLED(pair, L::strip_pairs(P)) {
            const int k = L::template fragment<P>(depth, pair);
            const MatrixDescriptor part = operand + 2 * depth * Exchange<L>::VECTOR_STRIDE;
            if (k < HELD) wgmma_async<typename L::Operand>(sums[P][pair], held[k], part, depth > 0);
            else wgmma_async<typename L::Operand>(sums[P][pair], weights + 128 * (k - HELD), part, depth > 0);
          }
      }
      multiply_from<STAGE, P + 1>(exchange, step, round, sums);
    }
  }

  template <int STAGE, int P> __device__ __forceinline__ void collect_from(Sums& sums, Gates& gates) {
    if constexpr (P < Cell::PRODUCTS) {
      constexpr Product PRODUCT = Cell::product(P);
      if constexpr (PRODUCT.stage == STAGE)
        UNROLLED(job, L::JOBS)
          UNROLLED(gate, PRODUCT.gates)
            UNROLLED(j, 2) {
              const int strip = job % L::OCTETS * PRODUCT.gates + gate;
              float& sum = sums[P][strip / 2][job / L::OCTETS * 4 + strip % 2 * 2 + j];
              gates[job][j][PRODUCT.first_gate + gate] = awaited(sum);
            }
      collect_from<STAGE, P + 1>(sums, gates);
    }
  }
};
