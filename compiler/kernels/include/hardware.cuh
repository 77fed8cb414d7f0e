// The instructions that resident and tiled kernels need, one to a function. Clusters need sm_90, and the rest sm_80.

__device__ inline Vec16* shared_memory() {
  extern __shared__ __align__(128) Vec16 all_of_it[];
  return all_of_it;
}

__device__ inline Word shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The compiler would rather compute an address anew at every step than keep it. It cannot see through these.
__device__ inline int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <typename T> __device__ T* pinned_shared(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(Word(pinned(shared_address(pointer)))));
}
template <typename T> __device__ T* pinned_global(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

__device__ inline void sync_warps(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

__device__ inline void signal_warps(int barrier, int warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

// sums += weights * operand, across a warp: 16 rows of weights and 8 columns of operand, each 32 bytes deep.
#define MMA(kind)                                                                                     \
  asm("mma.sync.aligned." kind ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                    \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(low), "r"(high))

template <typename Operand>
__device__ void multiply_add(float (&sums)[4], const Vec16& weights, Word low, Word high) {
  if constexpr (same<Operand, Half>) MMA("m16n8k16.row.col.f32.f16.f16");
  if constexpr (same<Operand, BFloat>) MMA("m16n8k16.row.col.f32.bf16.bf16");
  if constexpr (same<Operand, Tf32>) MMA("m16n8k8.row.col.f32.tf32.tf32");
}

#define APPROXIMATE(name, instruction)                    \
  __device__ inline float name(float x) {                 \
    asm(instruction ".f32 %0, %1;" : "=f"(x) : "f"(x));   \
    return x;                                             \
  }
APPROXIMATE(quick_tanh, "tanh.approx")
APPROXIMATE(quick_exp2, "ex2.approx.ftz")
APPROXIMATE(quick_log2, "lg2.approx.ftz")
APPROXIMATE(quick_reciprocal, "rcp.approx.ftz")

// One instruction under a predicate, where the compiler might spend a branch.
#define IF(condition, instruction) "{ .reg .pred p; setp.ne.b32 p, " condition ", 0; @p " instruction " }"

// Copies from global to shared memory that run in the background, and finish in the batches that they were started in.
__device__ inline void start_copy_if(bool wanted, Vec16* to, const void* from) {
  asm volatile(IF("%0", "cp.async.cg.shared.global.L2::128B [%1], [%2], 16;")
               :: "r"(int(wanted)), "r"(shared_address(to)), "l"(from) : "memory");
}
__device__ inline void end_batch_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int UNFINISHED> __device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
}

// Global memory as every block sees it. A piece is read or written whole, or not at all.
#define WHOLE(instruction)                                                                                  \
  "{ .reg .b128 all; .reg .b64 low, high; mov.b64 low, {%0, %1}; mov.b64 high, {%2, %3}; mov.b128 all, {low, high};" \
  IF("%4", instruction)
__device__ inline void load_whole_if(bool wanted, Vec16& piece, const Vec16* from) {
  asm volatile(WHOLE("ld.relaxed.gpu.global.b128 all, [%5];")
               "mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
               : "+r"(piece[0]), "+r"(piece[1]), "+r"(piece[2]), "+r"(piece[3])
               : "r"(int(wanted)), "l"(from) : "memory");
}
__device__ inline void store_whole_if(bool wanted, Vec16* to, const Vec16& piece) {
  asm volatile(WHOLE("st.relaxed.gpu.global.b128 [%5], all;") "}"
               :: "r"(piece[0]), "r"(piece[1]), "r"(piece[2]), "r"(piece[3]), "r"(int(wanted)), "l"(to) : "memory");
}
__device__ inline void fence_card() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// A counter in shared memory. Each of its phases ends when as many bytes have arrived as all its callers expect.
using Arrivals = unsigned long long;

#if __CUDA_ARCH__ >= 900
#define CLUSTER_INSTRUCTION asm volatile
#else
#define CLUSTER_INSTRUCTION(...) __trap()
#endif

__device__ inline void sync_cluster() {
  CLUSTER_INSTRUCTION("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;"
                      ::: "memory");
}
__device__ inline void start_counting(Arrivals* arrivals, int callers) {
  CLUSTER_INSTRUCTION("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(arrivals)), "r"(callers) : "memory");
}
__device__ inline void expect_bytes(Arrivals* arrivals, int bytes) {
  CLUSTER_INSTRUCTION("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                      :: "r"(shared_address(arrivals)), "r"(bytes) : "memory");
}
__device__ inline bool has_arrived(Arrivals* arrivals, int parity) {
  Word done = 0;
  CLUSTER_INSTRUCTION("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                      : "=r"(done) : "r"(shared_address(arrivals)), "r"(parity) : "memory");
  return done;
}

// From an address in this block's shared memory to the same place in another block's.
__device__ inline int distance_to(int block) {
  Word here = shared_address(shared_memory()), there = 0;
  CLUSTER_INSTRUCTION("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(here), "r"(block));
  return there - here;
}

// Writes a piece into another block, and counts it there.
__device__ inline void send_if(bool wanted, int distance, Vec16* to, const Vec16& piece, Arrivals* arrivals) {
  CLUSTER_INSTRUCTION(
      IF("%0", "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1], {%2, %3, %4, %5}, [%6];")
      :: "r"(int(wanted)), "r"(shared_address(to) + distance), "r"(piece[0]), "r"(piece[1]), "r"(piece[2]),
         "r"(piece[3]), "r"(shared_address(arrivals) + distance) : "memory");
}

// Copies pieces to the same place in another block, and counts them there.
__device__ inline void send_pieces(int distance, Vec16* pieces, int count, Arrivals* arrivals) {
  CLUSTER_INSTRUCTION("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                      :: "r"(shared_address(pieces) + distance), "r"(shared_address(pieces)), "r"(16 * count),
                         "r"(shared_address(arrivals) + distance) : "memory");
}

// Lets `send_pieces` and `start_product` see what this thread has written to shared memory.
__device__ inline void publish_shared() { CLUSTER_INSTRUCTION("fence.proxy.async.shared::cta;" ::: "memory"); }
