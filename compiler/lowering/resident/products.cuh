// Holds a warp's share of the weights, and multiplies by it: the first HELD fragments in registers, and the rest in
// shared memory.
//
// A sum does not care in which order its depth is taken. So a lane takes a whole piece of each weight row and of each
// operand row, rather than the pairs that the instruction's layout names.
template <class L> struct Products {
  using Cell = typename L::Cell;
  static constexpr int GATES = larger(Cell::GATES, 1);
  static constexpr int FRAGMENTS = L::fragments_before(Cell::PRODUCTS), HELD = smaller(L::HELD, FRAGMENTS);
  static constexpr int SUM_PIECES = divide_up(Cell::MOST_GATES * L::OWN_ROWS, 4);
  static constexpr int JOB_SUMS = 32 * SUM_PIECES, WARP_SUMS = L::TILES * L::OCTETS * JOB_SUMS;
  using Sums = Pack<float, 4>;
  using Gates = float[L::JOBS][L::OWN_ROWS][GATES];
  struct Shared {
    Piece fragments[larger((FRAGMENTS - HELD) * L::WARPS * 32, 1)];
    Sums partial[L::SPLIT > 1 ? 2 * L::WARPS * WARP_SUMS : 1];
  };
  const Thread<L>& me;
  Piece held[larger(HELD, 1)];
  Piece* others;
  Sums *own_sums, *own_jobs;
  int barrier, turn = 0;  // partial sums go to two buffers in turn, since a warp may still be reading the last ones

  __device__ Products(const Thread<L>& me, Shared& shared, const Tensor* tensors)
      : me(me), barrier(pinned(1 + me.group)) {
    others = pinned_shared(shared.fragments + threadIdx.x);
    own_sums = pinned_shared(shared.partial + (me.group * L::SPLIT + me.split) * WARP_SUMS + me.lane);
    own_jobs = pinned_shared(shared.partial + me.group * L::SPLIT * WARP_SUMS + me.split * JOB_SUMS + me.lane);
    load_from<0>(tensors);
  }

  template <int P> __device__ __forceinline__ void load_from(const Tensor* tensors) {
    if constexpr (P < Cell::PRODUCTS) {
      UNROLLED(chunk, L::chunks(P))
        UNROLLED(pair, L::strip_pairs(P)) {
          const Piece upper = load<P>(tensors, 2 * pair, chunk), lower = load<P>(tensors, 2 * pair + 1, chunk);
          UNROLLED(half, 2) {
            const Piece fragment = {upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]};
            const int k = number<P>(chunk, half, pair);
            if (k < HELD) held[k] = fragment;
            else spilled(k) = fragment;
          }
        }
      load_from<P + 1>(tensors);
    }
  }

  template <int STAGE, int P = 0>
  __device__ __forceinline__ void run_stage(Exchange<L>& exchange, int step, int round, Gates& gates) {
    if constexpr (P < Cell::PRODUCTS) {
      if constexpr (Cell::product(P).stage == STAGE) multiply<P>(exchange, step, round, gates);
      run_stage<STAGE, P + 1>(exchange, step, round, gates);
    }
  }

  template <int P> __device__ __forceinline__ void multiply(Exchange<L>& exchange, int step, int round, Gates& gates) {
    constexpr Product PRODUCT = Cell::product(P);
    constexpr int PAIRS = L::strip_pairs(P);
    // The tensor cores need four independent sums to stay busy, from this warp or from its neighbours.
    constexpr int CHAINS = smaller(divide_up(L::WARPS > 4 ? 2 : 4, PAIRS * L::TILES), L::chunks(P));
    exchange.receive(step, round, P);
    UNROLLED(tile, L::TILES) {
      exchange.settle(tile);
      float sums[CHAINS][PAIRS][4] = {};
      UNROLLED(chunk, L::chunks(P)) {
        const Piece operand = exchange.read(tile, chunk);
        UNROLLED(half, 2)
          UNROLLED(pair, PAIRS) {
            const int k = number<P>(chunk, half, pair);
            const Piece weights = k < HELD ? held[k] : spilled(k);
            multiply_add<typename L::Operand>(sums[(2 * chunk + half) % CHAINS][pair], weights, operand[2 * half],
                                              operand[2 * half + 1]);
          }
      }
      UNROLLED(octet, L::OCTETS) {
        const int job = tile * L::OCTETS + octet;
        Sums packed[SUM_PIECES] = {};
        UNROLLED(gate, PRODUCT.gates)
          UNROLLED(j, L::OWN_ROWS) {
            const int strip = octet * PRODUCT.gates + gate, k = gate * L::OWN_ROWS + j;
            float sum = sums[0][strip / 2][strip % 2 * 2 + j];
            UNROLLED(chain, CHAINS - 1) sum += sums[chain + 1][strip / 2][strip % 2 * 2 + j];
            if constexpr (L::SPLIT == 1) gates[job][j][PRODUCT.first_gate + gate] = sum;
            else packed[k / 4][k % 4] = sum;
          }
        if constexpr (L::SPLIT > 1)
          UNROLLED(k, divide_up(PRODUCT.gates * L::OWN_ROWS, 4)) own_sums[turn + job * JOB_SUMS + 32 * k] = packed[k];
      }
    }
    exchange.release(step, round);
    if constexpr (L::SPLIT > 1) add_up<P>(gates);
  }

  template <int P> __device__ void add_up(Gates& gates) {
    constexpr Product PRODUCT = Cell::product(P);
    sync_warps(L::GROUPS == 1 ? 1 : barrier, L::SPLIT);
    UNROLLED(job, L::JOBS)
      UNROLLED(k, divide_up(PRODUCT.gates * L::OWN_ROWS, 4)) {
        if (!me.job(job).exists) continue;
        Sums terms[L::SPLIT];
        UNROLLED(split, L::SPLIT)
          terms[split] = own_jobs[turn + split * WARP_SUMS + job * L::SPLIT * JOB_SUMS + 32 * k];
        UNROLLED(n, L::SPLIT - 1)
          UNROLLED(i, 4) terms[(L::SPLIT - 2 - n) / 2][i] += terms[L::SPLIT - 1 - n][i];  // as a tree
        UNROLLED(i, smaller(4, PRODUCT.gates * L::OWN_ROWS - 4 * k)) {
          gates[job][i % L::OWN_ROWS][PRODUCT.first_gate + (4 * k + i) / L::OWN_ROWS] = terms[0][i];
        }
      }
    turn ^= L::WARPS * WARP_SUMS;
  }

  // Rows of weights are padded with zeros to whole pieces.
  template <int P> __device__ Piece load(const Tensor* tensors, int strip, int chunk) const {
    constexpr Product PRODUCT = Cell::product(P);
    const int gate = Cell::STREAMS + PRODUCT.first_gate + strip % PRODUCT.gates, octet = strip / PRODUCT.gates;
    const int unit = Cell::width(gate) == 1 ? 0 : 8 * (me.first_octet + octet) + me.unit;
    const int piece = me.operand_piece(P) + 4 * chunk;
    if (octet >= L::OCTETS || unit >= Cell::width(gate) || piece * L::PER_PIECE >= PRODUCT.width) return {};
    Piece weights = static_cast<const Piece*>(tensors[gate].data)[unit * int(tensors[gate].row / L::PER_PIECE) + piece];
    if constexpr (same<typename L::Operand, Tf32>)
      UNROLLED(k, 4) weights[k] = Tf32(__uint_as_float(weights[k])).bits;
    return weights;
  }
  template <int P> static __device__ int number(int chunk, int half, int pair) {
    constexpr int FIRST = L::fragments_before(P);
    return FIRST + (2 * chunk + half) * L::strip_pairs(P) + pair;
  }
  __device__ Piece& spilled(int k) const { return others[(k - HELD) * L::WARPS * 32]; }
};
