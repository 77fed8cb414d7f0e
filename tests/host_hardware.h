// Stands in for hardware.cuh on the CPU. Each thread of a launch is a coroutine, and they take turns in a random order.
// Background copies land as late as they may, and shared memory starts as NaN, so that a missing wait shows.

struct Barrier {
  int waiting = 0, phase = 0;
};
struct Warp {
  Barrier barrier;
  Piece weights[32];
  Word operand[32][2];
  bool votes[32];
};
struct Block {
  std::vector<Piece> shared;
  Barrier barriers[16];
  Warp warps[32];
};
struct Copy {
  Piece* to;
  const void* from;
  int batch;
};
struct Fiber {
  int thread, block, batch = 0;
  bool started = false, done = false;
  std::vector<Copy> copies;
  std::unique_ptr<char[]> stack;
  jmp_buf place;
};

inline std::vector<Block> blocks;
inline std::vector<Barrier> clusters;
inline Fiber* fiber;
inline jmp_buf scheduler;
inline int block_size, cluster_size;
inline bool trapped;
inline std::function<void()> kernel;

struct Position {
  unsigned x;
};
#define threadIdx \
  Position { unsigned(fiber->thread) }
#define blockIdx \
  Position { unsigned(fiber->block) }

inline void yield() {
  if (!_setjmp(fiber->place)) _longjmp(scheduler, 1);
}
inline void meet(Barrier& barrier, int threads) {
  const int phase = barrier.phase;
  if (++barrier.waiting == threads) barrier = {0, phase + 1};
  while (barrier.phase == phase) yield();
}
inline Warp& own_warp() { return blocks[fiber->block].warps[fiber->thread / 32]; }

inline void __trap() { trapped = true, yield(); }
inline void __syncwarp() { meet(own_warp().barrier, 32); }
#undef __syncthreads
inline void __syncthreads() { meet(blocks[fiber->block].barriers[0], block_size); }
inline void sync_warps(int barrier, int warps) { meet(blocks[fiber->block].barriers[barrier], 32 * warps); }
inline void sync_cluster() { meet(clusters[fiber->block / cluster_size], cluster_size * block_size); }
inline bool __any_sync(Word, bool vote) {
  own_warp().votes[fiber->thread % 32] = vote;
  __syncwarp();
  const bool any = std::count(own_warp().votes, own_warp().votes + 32, true);
  __syncwarp();
  return any;
}

inline Piece* shared_memory() { return blocks[fiber->block].shared.data(); }

inline int pinned(int value) { return value; }
template <typename T> T* pinned_shared(T* pointer) { return pointer; }
template <typename T> T* pinned_global(T* pointer) { return pointer; }

template <typename Operand> float dot(Word a, Word b) {
  if constexpr (same<Operand, Tf32>) return __uint_as_float(a & 0xffffe000) * __uint_as_float(b & 0xffffe000);
  else {
    const auto x = __builtin_bit_cast(Pack<Operand, 2>, a), y = __builtin_bit_cast(Pack<Operand, 2>, b);
    return float(x[0]) * float(y[0]) + float(x[1]) * float(y[1]);
  }
}
template <typename Operand> void multiply_add(float (&sums)[4], const Piece& weights, Word low, Word high) {
  Warp& warp = own_warp();
  const int lane = fiber->thread % 32;
  warp.weights[lane] = weights, warp.operand[lane][0] = low, warp.operand[lane][1] = high;
  __syncwarp();
  for (int k = 0; k < 4; ++k)
    for (int depth = 0; depth < 8; ++depth) {
      const int row = lane / 4, column = lane % 4 * 2 + k % 2;
      sums[k] += dot<Operand>(warp.weights[4 * row + depth % 4][k / 2 + depth / 4 * 2],
                              warp.operand[4 * column + depth % 4][depth / 4]);
    }
  __syncwarp();
}

inline float quick_tanh(float x) { return __builtin_tanhf(x); }
inline float quick_exp2(float x) { return __builtin_exp2f(x); }
inline float quick_log2(float x) { return __builtin_log2f(x); }
inline float quick_reciprocal(float x) { return 1 / x; }

inline void start_copy_if(bool wanted, Piece* to, const void* from) {
  if (!wanted) return;
  std::memset(to, 0xff, sizeof(Piece));
  fiber->copies.push_back({to, from, fiber->batch});
}
inline void end_batch_of_copies() { ++fiber->batch; }
template <int UNFINISHED> void await_copies() {
  auto& copies = fiber->copies;
  for (; !copies.empty() && copies[0].batch < fiber->batch - UNFINISHED; copies.erase(copies.begin()))
    *copies[0].to = *static_cast<const Piece*>(copies[0].from);
}

inline void load_whole_if(bool wanted, Piece& piece, const Piece* from) { piece = wanted ? *from : piece; }
inline void store_whole_if(bool wanted, Piece* to, const Piece& piece) {
  if (wanted) *to = piece;
}
inline void fence_card() {}

struct Arrivals {
  int bytes;
  bool expecting, parity;
  void count(int change) {
    if (!(bytes += change) && expecting) expecting = false, parity = !parity;
  }
};
inline void start_counting(Arrivals* arrivals) { *arrivals = {}; }
inline void expect_bytes(Arrivals* arrivals, int bytes) { arrivals->expecting = true, arrivals->count(bytes); }
inline bool has_arrived(Arrivals* arrivals, int parity) { return yield(), arrivals->parity != parity; }
inline int distance_to(int block) { return block; }
inline void send_if(bool wanted, int block, Piece* to, const Piece& piece, Arrivals* arrivals) {
  if (!wanted) return;
  char* there = (char*)blocks[fiber->block / cluster_size * cluster_size + block].shared.data();
  *(Piece*)(there + ((char*)to - (char*)shared_memory())) = piece;
  ((Arrivals*)(there + ((char*)arrivals - (char*)shared_memory())))->count(-int(sizeof(Piece)));
}

// Gives whether every thread finished.
inline bool run_threads(std::function<void()> body, int block_count, int threads, int cluster, int shared_bytes) {
  constexpr int STACK = 1 << 16, MOST_ROUNDS = 200000;
  kernel = body, block_size = threads, cluster_size = cluster, trapped = false;
  blocks.assign(block_count, {std::vector<Piece>(shared_bytes / sizeof(Piece), {~0u, ~0u, ~0u, ~0u})});
  clusters.assign(block_count, {});
  std::vector<Fiber> fibers(block_count * threads);
  static int round, left, warp, lane, first_lane;  // statics survive a longjmp
  left = fibers.size();
  for (round = 0; left && !trapped && round < MOST_ROUNDS; ++round)
    for (warp = 0; warp < fibers.size() / 32; ++warp) {
      if ((warp + round / 64) * 2654435761u >> 30 == 0) continue;  // some warps fall well behind for a while
      for (lane = 0, first_lane = std::rand(); lane < 32; ++lane) {
        const int number = 32 * warp + (unsigned(first_lane) + lane) % 32;
        fiber = &fibers[number];
        if (fiber->done || _setjmp(scheduler)) continue;
        if (fiber->started) _longjmp(fiber->place, 1);
        fiber->thread = number % threads, fiber->block = number / threads, fiber->started = true;
        fiber->stack.reset(new char[STACK]);
        ucontext_t start;
        getcontext(&start);
        start.uc_stack = {fiber->stack.get(), 0, STACK};
        makecontext(&start, [] { kernel(), fiber->done = true, --left, yield(); }, 0);
        setcontext(&start);
      }
    }
  return !left;
}
