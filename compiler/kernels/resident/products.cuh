// Holds a warp's share of the weights, and multiplies by it: the first HELD fragments in registers, and the rest in
// shared memory.
//
// A sum does not care in which order its depth is taken. So a lane takes a whole piece of each weight row and of each
// operand row, rather than the pairs that the instruction's layout names.
template <class L, bool = L::WGMMA> struct Products {
  using Cell = typename L::Cell;
  static constexpr int GATES = larger(Cell::GATES, 1);
  static constexpr int FRAGMENTS = L::fragments_before(Cell::PRODUCTS), HELD = smaller(L::HELD, FRAGMENTS);
  static constexpr int SUM_PIECES = divide_up(Cell::MOST_GATES * L::OWN_ROWS, 4);
  static constexpr int JOB_SUMS = 32 * SUM_PIECES, WARP_SUMS = L::TILES * L::OCTETS * JOB_SUMS;
  using Sums = Pack<float, 4>;
  using Gates = float[L::JOBS][L::OWN_ROWS][GATES];
  struct Shared {
    Vec16 fragments[larger((FRAGMENTS - HELD) * L::WARPS * 32, 1)];
    Sums partial[L::SPLIT > 1 ? 2 * L::WARPS * WARP_SUMS : 1];
  };
  const Thread<L>& me;
  Vec16 held[larger(HELD, 1)];
  Vec16* others;
  Sums *own_sums, *own_jobs;
  int barrier, turn = 0;  // partial sums go to two buffers in turn, since a warp may still be reading the last ones

  __device__ Products(const Thread<L>& me, Shared& shared, const Tensor* tensors)
      : me(me), barrier(pinned(1 + me.group)) {
    others = pinned_shared(shared.fragments + threadIdx.x);
    own_sums = pinned_shared(shared.partial + (me.group * L::SPLIT + me.split) * WARP_SUMS + me.lane);
    own_jobs = pinned_shared(shared.partial + me.group * L::SPLIT * WARP_SUMS + me.split * JOB_SUMS + me.lane);
    load_from<0>(tensors);
  }

  __device__ void close() {}

  template <int P> __device__ __forceinline__ void load_from(const Tensor* tensors) {
    if constexpr (P < Cell::PRODUCTS) {
      UNROLLED(chunk, L::chunks(P))
        UNROLLED(pair, L::strip_pairs(P)) {
          const Vec16 upper = me.template weights<P>(tensors, 2 * pair, me.operand_piece(P) + 4 * chunk);
          const Vec16 lower = me.template weights<P>(tensors, 2 * pair + 1, me.operand_piece(P) + 4 * chunk);
          UNROLLED(half, 2) {
            const Vec16 fragment = {upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]};
            const int k = L::template fragment<P>(2 * chunk + half, pair);
            if (k < HELD) held[k] = fragment;
            else spilled(k) = fragment;
          }
        }
      load_from<P + 1>(tensors);
    }
  }

  template <int STAGE>
  __device__ __forceinline__ void run_stage(Exchange<L>& exchange, int step, int round, Gates& gates) {
    constexpr int PIECES = divide_up(L::gates_in(STAGE) * L::OWN_ROWS, 4);
    exchange.template receive<STAGE>(step, round);
    Sums sums[L::TILES * L::OCTETS][SUM_PIECES] = {};
    UNROLLED(tile, L::TILES) {
      exchange.template settle<STAGE>(tile);
      multiply_from<STAGE, 0>(exchange, tile, sums + tile * L::OCTETS);
      if constexpr (L::SPLIT > 1)
        UNROLLED(octet, L::OCTETS)
          UNROLLED(k, PIECES) {
            const int job = tile * L::OCTETS + octet;
            own_sums[turn + job * JOB_SUMS + 32 * k] = sums[job][k];
          }
    }
    exchange.pass(Moment::MULTIPLIED, step, round);
    if constexpr (L::SPLIT > 1) add_up<PIECES>(sums);
    exchange.pass(Moment::ADDED_UP, step, round);
    UNROLLED(job, L::JOBS) name_from<STAGE, 0>(sums[job], gates[job]);
  }

  // A job's sums are those of its stage's gates in turn, each for the lane's rows.
  template <int STAGE, int P>
  __device__ __forceinline__ void multiply_from(const Exchange<L>& exchange, int tile, Sums (*jobs)[SUM_PIECES]) {
    if constexpr (P < Cell::PRODUCTS) {
      constexpr Product PRODUCT = Cell::product(P);
      if constexpr (PRODUCT.stage == STAGE) {
        constexpr int PAIRS = L::strip_pairs(P), FIRST = L::gates_in(STAGE, P);
        // The tensor cores need four independent sums to stay busy, from this warp or from its neighbours.
        constexpr int OTHERS = divide_up(L::gates_in(STAGE) * L::OCTETS, 2) * L::TILES;
        constexpr int CHAINS = smaller(divide_up(L::WARPS > 4 ? 2 : 4, OTHERS), L::chunks(P));
        float sums[CHAINS][PAIRS][4] = {};
        UNROLLED(chunk, L::chunks(P)) {
          const Vec16 operand = exchange.read(P, tile, chunk);
          UNROLLED(half, 2)
            UNROLLED(pair, PAIRS) {
              const int k = L::template fragment<P>(2 * chunk + half, pair);
              const Vec16 weights = k < HELD ? held[k] : spilled(k);
              multiply_add<typename L::Operand>(sums[(2 * chunk + half) % CHAINS][pair], weights, operand[2 * half],
                                                operand[2 * half + 1]);
            }
        }
        UNROLLED(octet, L::OCTETS)
          UNROLLED(gate, PRODUCT.gates)
            UNROLLED(j, L::OWN_ROWS) {
              const int strip = octet * PRODUCT.gates + gate, k = (FIRST + gate) * L::OWN_ROWS + j;
              float sum = sums[0][strip / 2][strip % 2 * 2 + j];
              UNROLLED(chain, CHAINS - 1) sum += sums[chain + 1][strip / 2][strip % 2 * 2 + j];
              jobs[octet][k / 4][k % 4] = sum;
            }
      }
      multiply_from<STAGE, P + 1>(exchange, tile, jobs);
    }
  }

  template <int PIECES> __device__ void add_up(Sums (*jobs)[SUM_PIECES]) {
    sync_warps(L::GROUPS == 1 ? 1 : barrier, L::SPLIT);
    UNROLLED(job, L::JOBS)
      UNROLLED(k, PIECES) {
        if (!me.job(job).exists) continue;
        Sums terms[L::SPLIT];
        UNROLLED(split, L::SPLIT)
          terms[split] = own_jobs[turn + split * WARP_SUMS + job * L::SPLIT * JOB_SUMS + 32 * k];
        UNROLLED(n, L::SPLIT - 1)
          UNROLLED(i, 4) terms[(L::SPLIT - 2 - n) / 2][i] += terms[L::SPLIT - 1 - n][i];  // as a tree
        jobs[job][k] = terms[0];
      }
    turn ^= L::WARPS * WARP_SUMS;
  }

  template <int STAGE, int P>
  static __device__ __forceinline__ void name_from(const Sums* sums, float (&gates)[L::OWN_ROWS][GATES]) {
    if constexpr (P < Cell::PRODUCTS) {
      constexpr Product PRODUCT = Cell::product(P);
      constexpr int FIRST = L::gates_in(STAGE, P) * L::OWN_ROWS;
      if constexpr (PRODUCT.stage == STAGE)
        UNROLLED(k, PRODUCT.gates * L::OWN_ROWS)
          gates[k % L::OWN_ROWS][PRODUCT.first_gate + k / L::OWN_ROWS] = sums[(FIRST + k) / 4][(FIRST + k) % 4];
      name_from<STAGE, P + 1>(sums, gates);
    }
  }

  __device__ Vec16& spilled(int k) const { return others[(k - HELD) * L::WARPS * 32]; }
};
