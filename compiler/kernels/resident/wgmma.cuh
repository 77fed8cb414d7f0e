// The parts of a resident kernel for many rows, on sm_90. Four warps, a warpgroup, multiply together by `wgmma`, which
// reads operands straight from shared memory. Quartets take turns, so that one multiplies while another runs its cells.

template <class L> struct Quartet {
  static constexpr int COUNT = L::WARPS / 4, FIRST_TURN = 1, FIRST_MEETING = FIRST_TURN + COUNT;
  static_assert(L::SPLIT == 1 && L::ROWS == 8 && L::WARPS % 4 == 0);

  static __device__ int number() { return COUNT == 1 ? 0 : threadIdx.x / 128; }
  static __device__ void meet() { sync_warps(FIRST_MEETING + number(), 4); }
  static __device__ void await_turn() {
    if constexpr (COUNT > 1) sync_warps(FIRST_TURN + number(), 8);
  }
  static __device__ void pass_turn() {
    if constexpr (COUNT > 1) signal_warps(FIRST_TURN + (number() + 1) % COUNT, 8);
  }
};

// Operands lie by piece, tile and row, so a warp's are all together. It writes them in its own block, and copies them to
// the others. Two buffers are enough, as for any cluster.
template <class L, SyncScope SCOPE> struct Exchange<L, SCOPE, true> {
  using Cell = typename L::Cell;
  static constexpr int COUNTERS = L::ROUNDS * Cell::STAGES, PIECE_STRIDE = 8 * L::TILES;
  static constexpr int WARP_PIECES = L::OCTETS * L::OCTET_PIECES * PIECE_STRIDE;
  struct Shared {
    Vec16 operands[2 * L::STEP_PIECES];
    Arrivals arrivals[2 * COUNTERS];
  };
  const Thread<L>& me;
  Shared& shared;
  typename L::Operand* place;

  __device__ Exchange(const Thread<L>& me, Shared& shared, Vec16*) : me(me), shared(shared) {
    place = pinned_shared(L::element(own() + me.unit / L::PER_PIECE * PIECE_STRIDE + 2 * me.row, me.unit));
    if (threadIdx.x < 2 * COUNTERS) start_counting(shared.arrivals + threadIdx.x, L::WARPS);
    publish_shared();
    sync_cluster();
  }

  template <int STAGE> __device__ void send(int step, int round, int k, const typename L::Operands& values) {
    const int first = k % L::OCTETS * L::OCTET_PIECES * PIECE_STRIDE + 8 * (k / L::OCTETS);
    PRODUCTS_OF(product, STAGE)
      UNROLLED(j, 2) place[(L::buffered(step, round, product) + first + j) * L::PER_PIECE] = values[product][j];
  }
  template <int STAGE> __device__ void flush(int step, int round) {
    constexpr int BYTES = L::products_in(STAGE) * (L::BLOCKS - 1) * WARP_PIECES * sizeof(Vec16);
    publish_shared();
    __syncwarp();
    if (me.lane == me.block) {
      expect_bytes(counter(step, round, STAGE), BYTES);
    } else if (me.lane < L::BLOCKS) {
      PRODUCTS_OF(product, STAGE)
        send_pieces(distance_to(me.lane), own() + L::buffered(step, round, product), WARP_PIECES,
                    counter(step, round, STAGE));
    }
    __syncwarp();
  }
  template <int STAGE> __device__ void receive(int step, int round) {
    await_arrival(counter(step, round, STAGE), step);
  }
  __device__ Matrix operand(int step, int round, int product) const {
    return Matrix(shared.operands + L::buffered(step, round, product), PIECE_STRIDE);
  }
  __device__ void pass(Moment, int, int) {}
  __device__ void close(int steps) {
    UNROLLED(round, L::ROUNDS) receive<0>(steps, round);
    sync_cluster();
  }

  __device__ Vec16* own() const { return shared.operands + me.first_octet * L::OCTET_PIECES * PIECE_STRIDE; }
  __device__ Arrivals* counter(int step, int round, int stage) const {
    return shared.arrivals + (step & 1) * COUNTERS + round * Cell::STAGES + stage;
  }
};

// A warpgroup shares a ring, so that it reads longer runs of each row.
template <class L> struct StepInputs<L, true> {
  using Cell = typename L::Cell;
  using Stored = typename L::Stored;
  static constexpr int COUNT = larger(Cell::STEP_INPUTS, 1), PER_PIECE = sizeof(Vec16) / sizeof(Stored);
  static constexpr int OCTET_PIECES = 8 / PER_PIECE, ROW_PIECES = 4 * L::OCTETS * OCTET_PIECES;
  static constexpr int ROWS = L::ROUNDS * L::ROUND_ROWS, ROWS_AT_ONCE = 128 / ROW_PIECES;
  static constexpr int PIECE_STRIDE = ROWS + 2, STREAM_PIECES = ROW_PIECES * PIECE_STRIDE;  // the 2 spreads the banks
  struct Shared {
    Vec16 rings[Quartet<L>::COUNT][L::DEPTH * COUNT * STREAM_PIECES];
  };
  const Tensor* tensors;
  const int steps;
  Vec16* in;
  const Stored *own_unit, *first_unit, *next[COUNT];
  int rows_left, unit;

  __device__ StepInputs(const Thread<L>& me, Shared& shared, const Tensor* tensors, int steps)
      : tensors(tensors), steps(steps) {
    Vec16* ring = shared.rings[Quartet<L>::number()];
    const int own_piece = me.warp % 4 * L::OCTETS * OCTET_PIECES + me.unit / PER_PIECE;
    first_unit = reinterpret_cast<Stored*>(ring + me.row);
    own_unit = pinned_shared(first_unit + own_piece * PIECE_STRIDE * PER_PIECE + me.unit % PER_PIECE);
    const int piece = threadIdx.x % ROW_PIECES, row = threadIdx.x % 128 / ROW_PIECES;
    in = pinned_shared(ring + piece * PIECE_STRIDE + row);
    unit = 8 * (me.first_octet - me.warp % 4 * L::OCTETS) + piece * PER_PIECE;
    rows_left = pinned(me.rows - row);
    UNROLLED(stream, Cell::STEP_INPUTS)
      next[stream] = static_cast<const Stored*>(tensors[stream].data) + (me.first_row + row) * tensors[stream].row +
                     (Cell::width(stream) == 1 ? 0 : unit);
#pragma unroll 1
    for (int step = 0; step < L::DEPTH - 1; ++step) fetch(step);
  }

  // Afterwards `step` and the next can be read, and the last can not.
  __device__ void advance(int step) {
    await();
    fetch(step + L::DEPTH - 1);
  }
  __device__ void await() {
    await_copies<L::DEPTH - 3>();
    Quartet<L>::meet();
  }

  __device__ void read(int step, int round, int k, float (&values)[2][COUNT]) const {
    UNROLLED(j, 2)
      UNROLLED(stream, Cell::STEP_INPUTS) {
        const int piece = start(step, stream) + round * L::ROUND_ROWS + 8 * (k / L::OCTETS) + 4 * j;
        if (Cell::width(stream) == 1) values[j][stream] = first_unit[piece * PER_PIECE];
        else values[j][stream] = own_unit[(piece + k % L::OCTETS * OCTET_PIECES * PIECE_STRIDE) * PER_PIECE];
      }
  }

  __device__ void fetch(int step) {
    UNROLLED(stream, Cell::STEP_INPUTS) {
      const int width = Cell::width(stream);
      const bool wanted = step < steps && (width == 1 || width >= L::TEAM_UNITS || unit < width);
      UNROLLED(pass, divide_up(ROWS, ROWS_AT_ONCE)) {
        const int row = pass * ROWS_AT_ONCE;
        start_copy_if(wanted && row < rows_left, in + start(step, stream) + row, next[stream] + row * tensors[stream].row);
      }
      next[stream] += tensors[stream].step;
    }
    end_batch_of_copies();
  }
  static __device__ int start(Word step, int stream) { return (step % L::DEPTH * COUNT + stream) * STREAM_PIECES; }
};

// A fragment is two pieces deep. In shared memory, a warpgroup's lies by piece, warp, strip and unit.
template <class L> struct Products<L, true> {
  using Cell = typename L::Cell;
  static constexpr int GATES = Cell::GATES;
  static constexpr int FRAGMENTS = L::fragments_before(Cell::PRODUCTS), HELD = smaller(L::HELD, FRAGMENTS);
  using Gates = float[L::JOBS][2][GATES];
  using Sums = float[Cell::PRODUCTS][divide_up(Cell::MOST_GATES * L::OCTETS, 2)][4 * L::TILES];
  struct alignas(128) Shared {
    Vec16 fragments[Quartet<L>::COUNT][larger(FRAGMENTS - HELD, 1) * 128];
  };
  const Thread<L>& me;
  Vec16 held[larger(HELD, 1)];
  Vec16* others;

  __device__ Products(const Thread<L>& me, Shared& shared, const Tensor* tensors)
      : me(me), others(shared.fragments[Quartet<L>::number()]) {
    load_from<0>(tensors);
    if (Quartet<L>::number() == Quartet<L>::COUNT - 1) Quartet<L>::pass_turn();
  }
  __device__ void close() {
    if (Quartet<L>::number() == 0) Quartet<L>::await_turn();
  }

  template <int P> __device__ __forceinline__ void load_from(const Tensor* tensors) {
    if constexpr (P < Cell::PRODUCTS) {
      UNROLLED(depth, 2 * L::chunks(P))
        UNROLLED(pair, L::strip_pairs(P)) {
          const int k = L::template fragment<P>(depth, pair), piece = me.lane % 2, lower = me.lane / 2 % 2;
          if (k < HELD) {
            UNROLLED(word, 4)
              held[k][word] = me.template weights<P>(tensors, 2 * pair + word % 2, 2 * depth + word / 2, me.lane % 4);
          } else {
            Vec16& to = others[128 * (k - HELD) + 64 * piece + 16 * (me.warp % 4) + 8 * lower + me.unit];
            UNROLLED(strip, 2) {
              if (strip == lower) to = me.template weights<P>(tensors, 2 * pair + strip, 2 * depth + piece);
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
    Quartet<L>::await_turn();
    begin_products();
    multiply_from<STAGE, 0>(exchange, step, round, sums);
    Quartet<L>::pass_turn();
    await_products();
    collect_from<STAGE, 0>(sums, gates);
  }

  template <int STAGE, int P>
  __device__ __forceinline__ void multiply_from(Exchange<L>& exchange, int step, int round, Sums& sums) {
    if constexpr (P < Cell::PRODUCTS) {
      if constexpr (Cell::product(P).stage == STAGE) {
        const Matrix operand = exchange.operand(step, round, P), weights(others, 64);
        UNROLLED(depth, 2 * L::chunks(P))
          UNROLLED(pair, L::strip_pairs(P)) {
            const int k = L::template fragment<P>(depth, pair);
            const Matrix part = operand + 2 * depth * Exchange<L>::PIECE_STRIDE;
            if (k < HELD) start_product<typename L::Operand>(sums[P][pair], held[k], part, depth > 0);
            else start_product<typename L::Operand>(sums[P][pair], weights + 128 * (k - HELD), part, depth > 0);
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
