// The exchange of a resident kernel: an all-gather, at every stage of every step, by which the operands that each warp
// computes reach all the warps of its team. There is one for each SyncScope, and wgmma.cuh has a fourth.
//
// A warp `send`s an octet of a tile for every product of a stage, and `flush`es after its last job. After `receive`,
// and `settle` for a tile, it can `read` every octet of that tile. It calls `pass` at each Moment, and `close` before
// it exits. In place of `read`, a statistic has `fetch`, for the partials that a lane merges.

// What a round has just done. An exchange may ask for the next round's operands at any of them.
enum class Moment { MULTIPLIED, ADDED_UP, SENT };

template <class L, SyncScope = L::SCOPE, bool = L::WGMMA> struct Exchange;

// Spins until `done`, or traps. Healthy waits last microseconds. Many seconds mean a fault, and a failed launch is
// better than a hung card. Tries are counted rather than timed, so that a kernel that was only paused goes on.
template <int MOST_TRIES, typename Done> __device__ __forceinline__ void wait_until(Done done) {
  for (int tries = 0; !done(); ++tries)
    if (tries == MOST_TRIES) __trap();
}

__device__ __forceinline__ void await_phase(Mbarrier* mbarrier, int parity) {
  wait_until<1 << 22>([&] { return mbarrier_try_wait(mbarrier, parity); });  // 4 us each
}
// Waits for a step's operands. Steps use two mbarriers in turn, so the parity of each flips every second step.
__device__ __forceinline__ void mbarrier_wait(Mbarrier* mbarrier, int step) { await_phase(mbarrier, step >> 1 & 1); }

// Transposes a job's values through shared memory, from a unit in each lane to whole vectors. Each lane gets one vector
// for each product: number `vector` of the octet, in row `row`. It has that row's partials already.
template <class L> struct Staging {
  static constexpr int VECTORS = L::ROWS * L::OCTET_VECTORS, ROOM = 16;
  using Shared = Vec16[L::WARPS][ROOM * L::Cell::PRODUCTS];
  using Vectors = Vec16[L::Cell::PRODUCTS];
  typename L::Operand* in;
  const Vec16* out;
  const int row, vector;

  __device__ Staging(const Thread<L>& me, Shared& shared)
      : row(me.lane % L::ROWS), vector(me.lane % VECTORS / L::ROWS) {
    in = pinned_shared(L::element(shared[me.warp] + me.unit / L::PER_VECTOR * L::ROWS + me.row, me.unit));
    out = pinned_shared(shared[me.warp] + me.lane % VECTORS);
  }
  template <int STAGE> __device__ void collect(const typename L::Operands& values, Vectors& vectors) {
    if constexpr (L::gates_in(STAGE) > 0) {
      __syncwarp();
      PRODUCTS_OF(product, STAGE)
        UNROLLED(j, L::OWN_ROWS) {
          if (product < L::Cell::MATRICES) in[(ROOM * product + 4 * j) * L::PER_VECTOR] = values.units[product][j];
        }
      __syncwarp();
    }
    PRODUCTS_OF(product, STAGE) {
      const Vec16* partials = values.partials[product];
      if (product < L::Cell::MATRICES) vectors[product] = out[ROOM * product];
      else UNROLLED(word, 4) vectors[product][word] = row < 4 ? partials[0][word] : partials[L::OWN_ROWS - 1][word];
    }
  }
  // Where that vector goes, if it is of an operand or else a partial.
  __device__ int position(Job job, bool is_partial) const {
    if (is_partial) return L::partial_position(job.tile, job.octet, row, vector);
    return L::position(job.tile, job.octet * L::OCTET_VECTORS + vector, row);
  }
};

// The reading side of an exchange whose operands arrive in shared memory, double-buffered.
template <class L> struct Buffers {
  using Shared = Vec16[2][larger(L::STEP_VECTORS, 1)];
  const Vec16* firsts[larger(L::Cell::PRODUCTS, 1)];
  const Vec16* current[larger(L::Cell::PRODUCTS, 1)];
  const Thread<L>& me;

  __device__ Buffers(const Thread<L>& me, Shared& shared) : me(me) {
    UNROLLED(product, L::Cell::PRODUCTS) firsts[product] = pinned_shared(shared[0] + me.operand_position(product));
  }
  // Points `read` at the operands of a step and round.
  template <int STAGE> __device__ void select(int step, int round) {
    PRODUCTS_OF(product, STAGE) current[product] = pinned_shared(firsts[product] + L::buffered(step, round, product));
  }
  template <int STAGE> __device__ void flush(int, int) {}
  template <int STAGE> __device__ void settle(int) {}
  __device__ Vec16 read(int product, int tile, int chunk) const {
    return current[product][L::position(tile, 4 * chunk, 0)];
  }
  __device__ void fetch(int, int, int product, int k, typename L::Partials& partials) const {
    UNROLLED(j, L::OWN_ROWS)
      UNROLLED(i, L::PARTIALS) {
        if (me.has_partial(i)) partials[j][i] = current[product][me.partial_offset(k, j, i)];
      }
  }
  __device__ void pass(Moment, int, int) {}
};

// The exchange within one block: plain stores to shared memory, and __syncthreads.
template <class L> struct Exchange<L, SyncScope::BLOCK, false> : Buffers<L> {
  struct Shared {
    typename Buffers<L>::Shared operands;
  };
  typename L::Operand* places[L::JOBS];
  Vec16* partial_places[L::JOBS];

  __device__ Exchange(const Thread<L>& me, Shared& shared, Vec16*) : Buffers<L>(me, shared.operands) {
    UNROLLED(k, L::JOBS) {
      const int unit = 8 * me.job(k).octet + me.unit;
      Vec16* vector = shared.operands[0] + L::position(me.job(k).tile, unit / L::PER_VECTOR, me.row);
      places[k] = pinned_shared(L::element(vector, unit));
      if constexpr (L::KINDS > 1)
        partial_places[k] = pinned_shared(shared.operands[0] + L::partial_position(me.job(k).tile, unit / 8, me.row));
    }
  }
  template <int STAGE> __device__ void send(int step, int round, int k, const typename L::Operands& values) {
    PRODUCTS_OF(product, STAGE)
      UNROLLED(j, L::OWN_ROWS) {
        const int first = L::buffered(step, round, product);
        if (product < L::Cell::MATRICES) places[k][(first + 4 * j) * L::PER_VECTOR] = values.units[product][j];
        else partial_places[k][first + L::partial_position(0, 0, 4 * j)] = values.partials[product][j];
      }
  }
  template <int STAGE> __device__ void receive(int step, int round) {
    this->template select<STAGE>(step, round);
    if (round == 0 && L::Cell::PRODUCTS > 0) __syncthreads();
  }
  __device__ void close(int) {}
};

// The exchange within a thread block cluster, through distributed shared memory. A warp writes its vectors into every
// block by st.async, and each block waits on an mbarrier that counts the bytes.
// No block can send for a step before all have sent for the last, which they do after reading the one before. So two
// buffers are enough.
template <class L> struct Exchange<L, SyncScope::CLUSTER, false> : Buffers<L> {
  using Cell = typename L::Cell;
  static constexpr int MBARRIERS = L::ROUNDS * Cell::STAGES;
  static constexpr int AT_ONCE = 32 / Staging<L>::VECTORS, SENDS = ceil_div(L::BLOCKS, AT_ONCE);
  struct Shared {
    typename Buffers<L>::Shared operands;
    typename Staging<L>::Shared staging;
    Mbarrier mbarriers[2 * MBARRIERS];
  };
  Staging<L> staging;
  Mbarrier* mbarriers;
  Vec16* places[L::JOBS][L::KINDS];
  int rows_left[L::JOBS], distances[SENDS], bytes_left;
  const bool leads, sends_last;

  __device__ Exchange(const Thread<L>& me, Shared& shared, Vec16*)
      : Buffers<L>(me, shared.operands),
        staging(me, shared.staging),
        mbarriers(pinned_shared(shared.mbarriers)),
        leads(threadIdx.x == 0),
        sends_last((SENDS - 1) * AT_ONCE + me.lane / Staging<L>::VECTORS < L::BLOCKS) {
    UNROLLED(k, L::JOBS) {
      UNROLLED(kind, L::KINDS) places[k][kind] = pinned_shared(shared.operands[0] + staging.position(me.job(k), kind));
      rows_left[k] = pinned(me.rows_from(me.job(k).tile, staging.row));
    }
    UNROLLED(i, SENDS)
      distances[i] = pinned(distance_to(smaller(i * AT_ONCE + me.lane / Staging<L>::VECTORS, L::BLOCKS - 1)));
    bytes_left = pinned(me.rows * L::TEAM_VECTORS * int(sizeof(Vec16)));
    for (int k = threadIdx.x; k < 2 * MBARRIERS; k += 32 * L::WARPS) mbarrier_init(mbarriers + k, 1);
    sync_cluster();
  }

  template <int STAGE> __device__ void send(int step, int round, int k, const typename L::Operands& values) {
    typename Staging<L>::Vectors vectors;
    staging.template collect<STAGE>(values, vectors);
    PRODUCTS_OF(product, STAGE)
      UNROLLED(i, SENDS) {
        const bool wanted =
            rows_left[k] > round * L::ROUND_ROWS && (i + 1 < SENDS || L::BLOCKS % AT_ONCE == 0 || sends_last);
        Vec16* place = places[k][product >= Cell::MATRICES] + L::buffered(step, round, product);
        st_async_if(wanted, distances[i], place, vectors[product], mbarrier_for(step, round, STAGE));
      }
  }
  template <int STAGE> __device__ void receive(int step, int round) {
    constexpr int FULL = L::ROUND_ROWS * L::TEAM_VECTORS * sizeof(Vec16), PRODUCTS = L::products_in(STAGE);
    if (leads)
      mbarrier_expect_tx(mbarrier_for(step, round, STAGE),
                         PRODUCTS * smaller(larger(bytes_left - round * FULL, 0), FULL));
    this->template select<STAGE>(step, round);
    mbarrier_wait(mbarrier_for(step, round, STAGE), step);
  }

  // The last step sends operands for one more, and a block must not exit while any are on their way to it.
  __device__ void close(int steps) {
    UNROLLED(round, L::ROUNDS) receive<0>(steps, round);
    sync_cluster();
  }

  __device__ Mbarrier* mbarrier_for(int step, int round, int stage) const {
    return mbarriers + (step & 1) * MBARRIERS + round * Cell::STAGES + stage;
  }
};

// The exchange across the card, through the mailbox: a ring of slots in global memory, served from L2, which readers
// poll. There is no flag or grid-wide barrier. The host fills the ring with EMPTY, a NaN that rounding never gives, and
// a vector has arrived once it starts with anything else.
// A sender also empties the slot of two steps ago, which everyone has read. Before that slot is polled again, the
// sender passes a fence, sends more, and the reader passes a fence, so the old operands cannot be seen.
template <class L> struct Exchange<L, SyncScope::CARD, false> {
  using Cell = typename L::Cell;
  static constexpr Word EMPTY = 0xffffffff;
  static constexpr int STEPS_PER_FENCE = L::SLOTS / 2 - 2;
  static constexpr bool LOADS_AHEAD = Cell::STAGES == 1 && L::ROUNDS > 1;
  static_assert(L::GROUPS == 1 && L::SPLIT > 1);
  struct Shared {
    typename Staging<L>::Shared staging;
  };
  Staging<L> staging;
  Vec16* places[L::JOBS][L::KINDS];
  const Vec16* firsts[Cell::PRODUCTS];
  const Vec16* current[Cell::PRODUCTS];
  int rows_to_send[L::JOBS], rows_to_read, vectors_left[Cell::PRODUCTS], fence_at = STEPS_PER_FENCE;
  const bool has_jobs;
  Word emptying;  // all ones in the lanes that empty a slot, and zero in those that fill one
  Vec16 inbox[Cell::PRODUCTS][L::TILES][L::MOST_CHUNKS];
  const Thread<L>& me;

  __device__ Exchange(const Thread<L>& me, Shared& shared, Vec16* mailbox)
      : staging(me, shared.staging),
        has_jobs(me.job(0).exists),
        me(me) {
    Vec16* ring = mailbox + int64(blockIdx.x / L::BLOCKS) * L::SLOTS * L::STEP_VECTORS;
    UNROLLED(k, L::JOBS) {
      UNROLLED(kind, L::KINDS) places[k][kind] = pinned_global(ring + staging.position(me.job(k), kind));
      rows_to_send[k] = pinned(me.lane % 16 < Staging<L>::VECTORS ? me.rows_from(me.job(k).tile, staging.row) : 0);
    }
    UNROLLED(product, Cell::PRODUCTS) {
      firsts[product] = pinned_global(ring + me.operand_position(product));
      vectors_left[product] = pinned(L::TEAM_VECTORS - me.operand_vector(product));
    }
    rows_to_read = pinned(me.operand_row() < L::ROWS ? me.rows_from(0, me.operand_row()) : 0);
    emptying = pinned(me.lane < 16 ? 0 : -1);
    if constexpr (LOADS_AHEAD) request<0>(0, 0);
  }

  template <int STAGE> __device__ void send(int step, int round, int k, const typename L::Operands& values) {
    typename Staging<L>::Vectors vectors;
    staging.template collect<STAGE>(values, vectors);
    PRODUCTS_OF(product, STAGE) {
      vectors[product][0] |= emptying;
      Vec16* place = places[k][product >= Cell::MATRICES] + start(step + 2 * emptying, round, product);
      store_relaxed_if(rows_to_send[k] > round * L::ROUND_ROWS, place, vectors[product]);
    }
  }
  template <int STAGE> __device__ void flush(int, int) {}
  template <int STAGE> __device__ void receive(int step, int round) {
    if (STAGE == 0 && round == 0 && step == fence_at) {
      fence_gpu();
      fence_at += STEPS_PER_FENCE;
    }
    // Warps without a job would otherwise crowd L2 with polls that cannot succeed yet.
    if (L::ROUNDS == 1 && L::TILES * L::OCTETS < L::SPLIT) __syncthreads();
    if constexpr (!LOADS_AHEAD) request<STAGE>(step, round);
  }
  // Polls until a tile's operands have all arrived. Each try also reloads what later tiles lack.
  template <int STAGE> __device__ void settle(int tile) {
    wait_until<1 << 25>([&] {
      bool missing = false;
      PRODUCTS_OF(product, STAGE)
        UNROLLED(chunk, L::MOST_CHUNKS) missing |= inbox[product][tile][chunk][0] == EMPTY;
      if (!__any_sync(0xffffffff, missing)) return true;
      UNROLLED(later, L::TILES)
        PRODUCTS_OF(product, STAGE)
          UNROLLED(chunk, L::MOST_CHUNKS) {
            if (later >= tile) load(inbox[product][later][chunk][0] == EMPTY, product, later, chunk);
          }
      return false;
    });
  }
  __device__ Vec16 read(int product, int tile, int chunk) const { return inbox[product][tile][chunk]; }
  __device__ void fetch(int step, int round, int product, int k, typename L::Partials& partials) const {
    UNROLLED(j, L::OWN_ROWS)
      UNROLLED(i, L::PARTIALS) partials[j][i] = {me.has_partial(i) && me.row_number(round, k, j) < me.rows ? EMPTY : 0};
    wait_until<1 << 25>([&] {
      bool missing = false;
      UNROLLED(j, L::OWN_ROWS)
        UNROLLED(i, L::PARTIALS) {
          const Vec16* from = firsts[product] + start(step, round, product) + me.partial_offset(k, j, i);
          load_relaxed_if(partials[j][i][0] == EMPTY, partials[j][i], from);
        }
      UNROLLED(j, L::OWN_ROWS)
        UNROLLED(i, L::PARTIALS) missing |= partials[j][i][0] == EMPTY;
      return !__any_sync(0xffffffff, missing);
    });
  }
  // Prefetches the next round's operands at the best moment. Loads hold up the shared memory traffic behind them, and
  // with two rounds most would come too early.
  __device__ void pass(Moment moment, int step, int round) {
    const Moment best = L::ROUNDS == 2 ? Moment::SENT : has_jobs ? Moment::ADDED_UP : Moment::MULTIPLIED;
    if constexpr (LOADS_AHEAD) {
      if (moment == best) request<0>(step + (round + 1) / L::ROUNDS, (round + 1) % L::ROUNDS);
    }
  }
  __device__ void close(int) {}

  // Loads a round's operands into `inbox`, whether or not they have arrived. What nobody sends is zero.
  template <int STAGE> __device__ void request(int step, int round) {
    PRODUCTS_OF(product, STAGE) current[product] = pinned_global(firsts[product] + start(step, round, product));
    UNROLLED(tile, L::TILES)
      PRODUCTS_OF(product, STAGE)
        UNROLLED(chunk, L::MOST_CHUNKS) {
          const bool is_sent =
              4 * L::SPLIT * L::chunks(product) <= L::TEAM_VECTORS || vectors_left[product] > 4 * chunk;
          inbox[product][tile][chunk] = {};
          if (chunk < L::chunks(product))
            load(is_sent && rows_to_read > round * L::ROUND_ROWS + tile * L::ROWS, product, tile, chunk);
        }
  }
  __device__ void load(bool wanted, int product, int tile, int chunk) {
    load_relaxed_if(wanted, inbox[product][tile][chunk], current[product] + L::position(tile, 4 * chunk, 0));
  }
  // Where a round's operand for a product starts in the ring.
  static __device__ Word start(Word step, int round, int product) {
    return step % L::SLOTS * L::STEP_VECTORS + L::start(round, product);
  }
};
