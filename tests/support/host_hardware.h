// An emulator that stands in for hardware.cuh and wgmma_hardware.cuh on the CPU. Those files say what each function
// does.
// Each thread of a launch is a coroutine, and they take turns in a random order. Copies by cp.async land as late as
// they may, and shared memory starts as NaN, so that a missing wait shows.
// It uses nothing of the C++ library, which would take as long to compile and link as the kernel.

// A barrier for any number of threads. Its `phase` goes up each time that all of them have arrived.
struct Barrier {
  int waiting = 0, phase = 0;
};
// What the lanes of a warp show one another, for mma and votes.
struct Warp {
  Barrier barrier;
  Vec16 weights[32];
  Word operand[32][2];
  bool votes[32];
  float shuffled[32];
};
struct Block {
  char* shared;
  Barrier barriers[16], cluster;  // a cluster meets at its first block
  Warp warps[32];
};
// One cp.async, and the number of its group.
struct Copy {
  Vec16* to;
  const void* from;
  int group;
};
// One CUDA thread, as a coroutine.
struct Fiber {
  int thread, block, group, phase, copies_started, copies_landed;
  bool done;
  const Barrier* waits_at;  // until it has left `phase`
  Copy* copies;
  void* stack;
  jmp_buf place;
};

inline Block* blocks;
inline Fiber* fiber;
inline jmp_buf scheduler;
inline int block_size, cluster_size;
inline bool trapped;
inline void (*kernel)(const void*);
inline const void* kernel_arguments;
inline unsigned seed;

struct Coordinate {
  unsigned x;
};
#define threadIdx \
  Coordinate { unsigned(fiber->thread) }
#define blockIdx \
  Coordinate { unsigned(fiber->block) }

inline void yield() {
  if (!_setjmp(fiber->place)) _longjmp(scheduler, 1);
}
// Waits until `threads` threads have reached the barrier.
inline void meet(Barrier& barrier, int threads) {
  if (++barrier.waiting == threads) barrier = {0, barrier.phase + 1};
  else fiber->waits_at = &barrier, fiber->phase = barrier.phase, yield(), fiber->waits_at = nullptr;
}
inline Block* own_cluster() { return blocks + fiber->block / cluster_size * cluster_size; }
inline Warp& own_warp() { return blocks[fiber->block].warps[fiber->thread / 32]; }

inline void __trap() { trapped = true, yield(); }
#undef __syncwarp
inline void __syncwarp() { meet(own_warp().barrier, 32); }
#undef __syncthreads
inline void __syncthreads() { meet(blocks[fiber->block].barriers[0], block_size); }
inline void sync_warps(int barrier, int warps) { meet(blocks[fiber->block].barriers[barrier], 32 * warps); }
inline void signal_warps(int number, int warps) {
  Barrier& barrier = blocks[fiber->block].barriers[number];
  if (++barrier.waiting == 32 * warps) barrier = {0, barrier.phase + 1};
}
inline void sync_cluster() { meet(own_cluster()->cluster, cluster_size * block_size); }
inline bool __any_sync(Word, bool vote) {
  own_warp().votes[fiber->thread % 32] = vote;
  __syncwarp();
  const bool any = memchr(own_warp().votes, true, 32);
  __syncwarp();
  return any;
}

#undef __shfl_sync
#undef __shfl_xor_sync
#define __shfl_xor_sync(mask, value, distance) __shfl_sync(mask, value, fiber->thread % 32 ^ (distance), 32)
inline float __shfl_sync(Word, float value, int from, int width) {
  const int lane = fiber->thread % 32;
  own_warp().shuffled[lane] = value;
  __syncwarp();
  value = own_warp().shuffled[lane / width * width + from];
  __syncwarp();
  return value;
}

inline Vec16* shared_memory() { return (Vec16*)blocks[fiber->block].shared; }

inline int warp_number() { return fiber->thread / 32; }
inline int pinned(int value) { return value; }
template <typename T> T* pinned_shared(T* pointer) { return pointer; }
template <typename T> T* pinned_global(T* pointer) { return pointer; }

// The float for every 16-bit pattern. Converting each operand anew would be most of a kernel's time.
template <typename Half> struct Widened {
  float of[1 << 16];
  Widened() {
    for (int bits = 0; bits < 1 << 16; ++bits) of[bits] = float(__builtin_bit_cast(Half, short(bits)));
  }
};
template <typename Half> inline const Widened<Half> widened;
// The dot product of two words: one TF32 number each, or two halves.
template <typename Operand> float dot(Word a, Word b) {
  if constexpr (same<Operand, Tf32>) return __uint_as_float(a & 0xffffe000) * __uint_as_float(b & 0xffffe000);
  else {
    const float* of = widened<Operand>.of;
    return of[a & 0xffff] * of[b & 0xffff] + of[a >> 16] * of[b >> 16];
  }
}
template <typename Operand> void mma_sync(float (&sums)[4], const Vec16& weights, Word low, Word high) {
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

inline void cp_async_if(bool wanted, Vec16* to, const void* from) {
  if (!wanted) return;
  memset(to, 0xff, sizeof(Vec16));
  fiber->copies = (Copy*)realloc(fiber->copies, ++fiber->copies_started * sizeof(Copy));
  fiber->copies[fiber->copies_started - 1] = {to, from, fiber->group};
}
inline void cp_async_commit() { ++fiber->group; }
template <int UNFINISHED> void cp_async_wait() {
  const Copy* copies = fiber->copies;
  for (int& k = fiber->copies_landed; k < fiber->copies_started && copies[k].group < fiber->group - UNFINISHED; ++k)
    *copies[k].to = *static_cast<const Vec16*>(copies[k].from);
}

inline void load_relaxed_if(bool wanted, Vec16& vector, const Vec16* from) { vector = wanted ? *from : vector; }
inline void store_relaxed_if(bool wanted, Vec16* to, const Vec16& vector) {
  if (wanted) *to = vector;
}
inline void increment_release(int* count) { ++*count; }
inline int load_acquire(const int* count) { return yield(), *count; }
inline void fence_gpu() {}

struct Mbarrier {
  int bytes;
  char callers, called;
  bool parity;
  void count(int change) {
    if (!(bytes += change) && called == callers) called = 0, parity = !parity;
  }
};
inline void mbarrier_init(Mbarrier* mbarrier, int callers) { *mbarrier = {0, char(callers)}; }
inline void mbarrier_expect_tx(Mbarrier* mbarrier, int bytes) { ++mbarrier->called, mbarrier->count(bytes); }
inline void mbarrier_arrive(Mbarrier* mbarrier) { mbarrier_expect_tx(mbarrier, 0); }
inline bool mbarrier_try_wait(Mbarrier* mbarrier, int parity) { return yield(), mbarrier->parity != parity; }
inline int distance_to(int block) { return block; }
inline void st_async_if(bool wanted, int block, Vec16* to, const Vec16& vector, Mbarrier* mbarrier) {
  if (!wanted) return;
  char* there = own_cluster()[block].shared;
  *(Vec16*)(there + ((char*)to - (char*)shared_memory())) = vector;
  ((Mbarrier*)(there + ((char*)mbarrier - (char*)shared_memory())))->count(-int(sizeof(Vec16)));
}

inline void cp_async_bulk(int block, Vec16* vectors, int count, Mbarrier* mbarrier) {
  for (int k = 0; k < count; ++k) st_async_if(true, block, vectors + k, vectors[k], mbarrier);
}
inline void cp_async_bulk(Vec16* to, const Vec16* from, int count, Mbarrier* mbarrier) {
  memset(to, 0xff, count * sizeof(Vec16));
  yield();
  memcpy(to, from, count * sizeof(Vec16));
  mbarrier->count(-count * int(sizeof(Vec16)));
}
inline void fence_proxy_async() {}
inline void fence_proxy_async_global() {}

struct MatrixDescriptor {
  const Vec16* first;
  int stride;  // 0 if it is swizzled
  MatrixDescriptor(const Vec16* first, int stride) : first(first), stride(stride) {}
  static MatrixDescriptor swizzled(const Vec16* first) { return {first, 0}; }
  MatrixDescriptor operator+(int vectors) const { return {first + vectors, stride}; }
  Word word(int row, int depth) const {
    if (stride) return first[row + depth / 4 * stride][depth % 4];
    const int place = first - shared_memory() + 8 * row + depth / 4;
    return shared_memory()[place ^ place / 8 % 8][depth % 4];
  }
};
template <typename Operand, int COUNT, typename Weights>
void wgmma_async(float (&sums)[COUNT], const Weights& weights, MatrixDescriptor operand, bool adds) {
  Warp& warp = own_warp();
  const int lane = fiber->thread % 32;
  if constexpr (same<Weights, Vec16>) warp.weights[lane] = weights;
  else UNROLLED(k, 4)
    warp.weights[lane][k] = weights.word(fiber->thread / 32 % 4 * 16 + k % 2 * 8 + lane / 4, k / 2 * 4 + lane % 4);
  __syncwarp();
  for (int k = 0; k < COUNT; ++k) {
    if (!adds) sums[k] = 0;
    for (int depth = 0; depth < 8; ++depth)
      sums[k] += dot<Operand>(warp.weights[lane / 4 * 4 + depth % 4][k / 2 % 2 + depth / 4 * 2],
                              operand.word(k / 4 * 8 + lane % 4 * 2 + k % 2, depth));
  }
  __syncwarp();
}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int> void wgmma_wait() {}
template <int> void give_up_registers() {}
template <int> void take_registers() {}
inline float awaited(float sum) { return sum; }

// Runs one launch, and gives whether every thread finished, rather than trapped or hung.
inline bool run_threads(void (*body)(const void*), const void* arguments, int block_count, int threads, int cluster,
                        int shared_bytes) {
  constexpr int STACK = 1 << 16, MOST_ROUNDS = 200000;
  kernel = body, kernel_arguments = arguments, block_size = threads, cluster_size = cluster, trapped = false;
  const int count = block_count * threads, bytes = ceil_div(shared_bytes, 128) * 128;
  blocks = (Block*)calloc(block_count, sizeof(Block));
  for (int k = 0; k < block_count; ++k) memset(blocks[k].shared = (char*)aligned_alloc(128, bytes), 0xff, bytes);
  Fiber* const fibers = (Fiber*)calloc(count, sizeof(Fiber));
  static int round, left, warp, lane, first_lane;  // statics survive a longjmp
  left = count;
  for (round = 0; left && !trapped && round < MOST_ROUNDS; ++round)
    for (warp = 0; warp < count / 32; ++warp) {
      if ((warp + round / 64) * 2654435761u >> 30 == 0) continue;  // some warps fall well behind for a while
      for (lane = 0, first_lane = (seed = seed * 1103515245 + 12345) >> 16; lane < 32; ++lane) {
        const int number = 32 * warp + (unsigned(first_lane) + lane) % 32;
        fiber = &fibers[number];
        if (fiber->done || (fiber->waits_at && fiber->waits_at->phase == fiber->phase)) continue;
        if (_setjmp(scheduler)) continue;
        if (fiber->stack) _longjmp(fiber->place, 1);
        fiber->thread = number % threads, fiber->block = number / threads, fiber->stack = malloc(STACK);
        ucontext_t start;
        getcontext(&start);
        start.uc_stack = {fiber->stack, 0, STACK};
        makecontext(&start, [] { kernel(kernel_arguments), fiber->done = true, --left, yield(); }, 0);
        setcontext(&start);
      }
    }
  for (int k = 0; k < count; ++k) free(fibers[k].stack), free(fibers[k].copies);
  for (int k = 0; k < block_count; ++k) free(blocks[k].shared);
  free(fibers), free(blocks);
  return !left;
}
