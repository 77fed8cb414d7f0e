// The matrix products of a resident kernel, by mma.sync. wgmma.cuh has the version for warpgroups.
//
// A sum does not care in which order its depth is taken. So a lane takes a whole vector of each weight row and of each
// operand row, rather than the pairs that the instruction's layout names, and needs no ldmatrix.

// Holds a warp's share of the weights, and multiplies by it. The first HELD fragments are in registers, and the rest in
// shared memory.
template <class L, bool = L::WGMMA> struct Products {
  using Cell = typename L::Cell;
  static constexpr int GATES = larger(Cell::GATES, 1);
  static constexpr int FRAGMENTS = L::fragments_before(Cell::PRODUCTS), HELD = smaller(L::HELD, FRAGMENTS);
  static constexpr int SUM_VECTORS = ceil_div(Cell::MOST_GATES * L::OWN_ROWS, 4);
  static constexpr int JOB_SUMS = 32 * SUM_VECTORS, WARP_SUMS = L::TILES * L::OCTETS * JOB_SUMS;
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

  // Loads the weights of product P and those after it, once for the whole sequence.
  template <int P> __device__ __forceinline__ void load_from(const Tensor* tensors) {
    if constexpr (P < Cell::MATRICES) {
      UNROLLED(chunk, L::chunks(P))
        UNROLLED(pair, L::strip_pairs(P)) {
          const Vec16 upper = me.template weights<P>(tensors, 2 * pair, me.operand_vector(P) + 4 * chunk);
          const Vec16 lower = me.template weights<P>(tensors, 2 * pair + 1, me.operand_vector(P) + 4 * chunk);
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

  // Waits for a round's operands, runs a stage's products on them, and gives the gates of this warp's jobs.
  template <int STAGE>
  __device__ __forceinline__ void run_stage(Exchange<L>& exchange, int step, int round, Gates& gates) {
    constexpr int VECTORS = ceil_div(L::gates_in(STAGE) * L::OWN_ROWS, 4);
    exchange.template receive<STAGE>(step, round);
    if constexpr (VECTORS == 0) return;
    Sums sums[L::TILES * L::OCTETS][SUM_VECTORS] = {};
    UNROLLED(tile, L::TILES) {
      exchange.template settle<STAGE>(tile);
      multiply_from<STAGE, 0>(exchange, tile, sums + tile * L::OCTETS);
      if constexpr (L::SPLIT > 1)
        UNROLLED(octet, L::OCTETS)
          UNROLLED(k, VECTORS) {
            const int job = tile * L::OCTETS + octet;
            own_sums[turn + job * JOB_SUMS + 32 * k] = sums[job][k];
          }
    }
    exchange.pass(Moment::MULTIPLIED, step, round);
    if constexpr (L::SPLIT > 1) add_up<VECTORS>(sums);
    exchange.pass(Moment::ADDED_UP, step, round);
    UNROLLED(job, L::JOBS) collect_from<STAGE, 0>(sums[job], gates[job]);
  }

  // Multiplies one tile for the stage's products from P on. A job's sums are those of its stage's gates in turn, each
  // for the lane's rows.
  template <int STAGE, int P>
  __device__ __forceinline__ void multiply_from(const Exchange<L>& exchange, int tile, Sums (*jobs)[SUM_VECTORS]) {
    if constexpr (P < Cell::MATRICES) {
      constexpr Product PRODUCT = Cell::product(P);
      if constexpr (PRODUCT.stage == STAGE) {
        constexpr int PAIRS = L::strip_pairs(P), FIRST = L::gates_in(STAGE, P);
        // The tensor cores need four independent sums to stay busy, from this warp or from its neighbours.
        constexpr int OTHERS = ceil_div(L::gates_in(STAGE) * L::OCTETS, 2) * L::TILES;
        constexpr int CHAINS = smaller(ceil_div(L::WARPS > 4 ? 2 : 4, OTHERS), L::chunks(P));
        float sums[CHAINS][PAIRS][4] = {};
        UNROLLED(chunk, L::chunks(P)) {
          const Vec16 operand = exchange.read(P, tile, chunk);
          UNROLLED(half, 2)
            UNROLLED(pair, PAIRS) {
              const int k = L::template fragment<P>(2 * chunk + half, pair);
              const Vec16 weights = k < HELD ? held[k] : spilled(k);
              mma_sync<typename L::Operand>(sums[(2 * chunk + half) % CHAINS][pair], weights, operand[2 * half],
                                                operand[2 * half + 1]);
            }
        }
        UNROLLED(octet, L::octets_in(P))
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

  // The split-K reduction: adds up, through shared memory, the partial sums that the group's warps have for this warp's
  // jobs.
  template <int VECTORS> __device__ void add_up(Sums (*jobs)[SUM_VECTORS]) {
    sync_warps(L::GROUPS == 1 ? 1 : barrier, L::SPLIT);
    UNROLLED(job, L::JOBS)
      UNROLLED(k, VECTORS) {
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

  // Moves a job's sums for the stage's products from P on to their places among all the cell's gates.
  template <int STAGE, int P>
  static __device__ __forceinline__ void collect_from(const Sums* sums, float (&gates)[L::OWN_ROWS][GATES]) {
    if constexpr (P < Cell::MATRICES) {
      constexpr Product PRODUCT = Cell::product(P);
      constexpr int FIRST = L::gates_in(STAGE, P) * L::OWN_ROWS;
      if constexpr (PRODUCT.stage == STAGE)
        UNROLLED(k, PRODUCT.gates * L::OWN_ROWS)
          gates[k % L::OWN_ROWS][PRODUCT.first_gate + k / L::OWN_ROWS] = sums[(FIRST + k) / 4][(FIRST + k) % 4];
      collect_from<STAGE, P + 1>(sums, gates);
    }
  }

  // Fragment `k`, if it is one of those in shared memory.
  __device__ Vec16& spilled(int k) const { return others[(k - HELD) * L::WARPS * 32]; }
};
