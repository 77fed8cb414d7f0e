// Inline PTX for resident and tiled kernels, one instruction to a function: named barriers, mma, cp.async, relaxed
// loads and stores, mbarrier, and distributed shared memory. wgmma is in resident/wgmma_hardware.cuh. Everything from
// Mbarrier on needs sm_90; the rest needs sm_80.
//
// The tests replace this file with tests/support/host_hardware.h, to run the same kernels on a CPU.

// The block's dynamic shared memory.
__device__ inline Vec16* shared_memory() {
  extern __shared__ __align__(1024) Vec16 dynamic_shared[];
  return dynamic_shared;
}

// The 32-bit address by which PTX names a place in shared memory.
__device__ inline Word shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Pinning keeps a value in a register, by hiding from the compiler where it came from. The compiler would rather
// compute an address anew at every step than keep it.
__device__ inline int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <typename T> __device__ T* pinned_shared(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(Word(pinned(shared_address(pointer)))));
}
template <typename T> __device__ T* pinned_global(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// The number of this warp, in such a way that the compiler knows it to be the same in every lane.
__device__ inline int warp_number() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Waits at a named barrier until `warps` warps have reached it.
__device__ inline void sync_warps(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

// Arrives at a named barrier without waiting.
__device__ inline void signal_warps(int barrier, int warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(32 * warps) : "memory");
}

#define MMA(kind)                                                                                     \
  asm("mma.sync.aligned." kind ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                    \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(low), "r"(high))

// mma.sync: sums += weights * operand, across a warp. The A fragment is 16 rows of `weights`, and the B fragment, `low`
// and `high`, is 8 columns of operand. Both are 32 bytes deep.
// Neither kernel needs ldmatrix. A sum does not care in which order its depth is taken, so a lane loads a whole vector
// of operand and feeds it to two instructions, and the weights are arranged to match beforehand.
template <typename Operand>
__device__ void mma_sync(float (&sums)[4], const Vec16& weights, Word low, Word high) {
  if constexpr (same<Operand, Half>) MMA("m16n8k16.row.col.f32.f16.f16");
  if constexpr (same<Operand, BFloat>) MMA("m16n8k16.row.col.f32.bf16.bf16");
  if constexpr (same<Operand, Tf32>) MMA("m16n8k8.row.col.f32.tf32.tf32");
}

// One instruction under a predicate, where the compiler might spend a branch.
#define IF(condition, instruction) "{ .reg .pred p; setp.ne.b32 p, " condition ", 0; @p " instruction " }"

// cp.async: starts to copy one vector from global to shared memory, in the background.
__device__ inline void cp_async_if(bool wanted, Vec16* to, const void* from) {
  asm volatile(IF("%0", "cp.async.cg.shared.global.L2::128B [%1], [%2], 16;")
               :: "r"(int(wanted)), "r"(shared_address(to)), "l"(from) : "memory");
}
// Closes a group of copies. Groups finish in order.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until all of this thread's groups have landed, but for the last UNFINISHED.
template <int UNFINISHED> __device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(UNFINISHED) : "memory");
}

// Relaxed 128-bit loads and stores of global memory, as every block sees it. They are atomic: a vector is read or
// written whole, or not at all.
#define RELAXED_128(instruction)                                                                                  \
  "{ .reg .b128 all; .reg .b64 low, high; mov.b64 low, {%0, %1}; mov.b64 high, {%2, %3}; mov.b128 all, {low, high};" \
  IF("%4", instruction)
__device__ inline void load_relaxed_if(bool wanted, Vec16& vector, const Vec16* from) {
  asm volatile(RELAXED_128("ld.relaxed.gpu.global.b128 all, [%5];")
               "mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
               : "+r"(vector[0]), "+r"(vector[1]), "+r"(vector[2]), "+r"(vector[3])
               : "r"(int(wanted)), "l"(from) : "memory");
}
__device__ inline void store_relaxed_if(bool wanted, Vec16* to, const Vec16& vector) {
  asm volatile(RELAXED_128("st.relaxed.gpu.global.b128 [%5], all;") "}"
               :: "r"(vector[0]), "r"(vector[1]), "r"(vector[2]), "r"(vector[3]), "r"(int(wanted)), "l"(to) : "memory");
}
// Adds 1 to a count in global memory. Whoever reads that by `load_acquire` sees all that this thread had seen.
__device__ inline void increment_release(int* count) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(count) : "memory");
}
__device__ inline int load_acquire(const int* count) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  return value;
}
// Orders this thread's memory accesses, as seen from anywhere on the card.
__device__ inline void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// An mbarrier in shared memory. Each of its phases ends when all its callers have arrived, and so have all the bytes
// that they expect.
using Mbarrier = unsigned long long;

// Before sm_90 these functions compile, but trap.
#if __CUDA_ARCH__ >= 900
#define CLUSTER_INSTRUCTION asm volatile
#else
#define CLUSTER_INSTRUCTION(...) __trap()
#endif

// A barrier for every thread of the cluster. It also makes newly initialised mbarriers visible to the other blocks.
__device__ inline void sync_cluster() {
  CLUSTER_INSTRUCTION("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;"
                      ::: "memory");
}
__device__ inline void mbarrier_init(Mbarrier* mbarrier, int callers) {
  CLUSTER_INSTRUCTION("mbarrier.init.shared::cta.b64 [%0], %1;"
                      :: "r"(shared_address(mbarrier)), "r"(callers) : "memory");
}
__device__ inline void mbarrier_arrive(Mbarrier* mbarrier) {
  CLUSTER_INSTRUCTION("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(mbarrier)) : "memory");
}
// Arrives, and adds `bytes` to what the current phase waits for.
__device__ inline void mbarrier_expect_tx(Mbarrier* mbarrier, int bytes) {
  CLUSTER_INSTRUCTION("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                      :: "r"(shared_address(mbarrier)), "r"(bytes) : "memory");
}
// Whether the phase of that parity has ended. It may wait a little first.
__device__ inline bool mbarrier_try_wait(Mbarrier* mbarrier, int parity) {
  Word done = 0;
  CLUSTER_INSTRUCTION("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                      : "=r"(done) : "r"(shared_address(mbarrier)), "r"(parity) : "memory");
  return done;
}

// What to add to an address in this block's shared memory to reach the same place in another block of the cluster,
// through distributed shared memory.
__device__ inline int distance_to(int block) {
  Word here = shared_address(shared_memory()), there = 0;
  CLUSTER_INSTRUCTION("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(here), "r"(block));
  return there - here;
}

// st.async: writes a vector into the block at `distance`, and counts its bytes on that block's mbarrier.
__device__ inline void st_async_if(bool wanted, int distance, Vec16* to, const Vec16& vector, Mbarrier* mbarrier) {
  CLUSTER_INSTRUCTION(
      IF("%0", "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%1], {%2, %3, %4, %5}, [%6];")
      :: "r"(int(wanted)), "r"(shared_address(to) + distance), "r"(vector[0]), "r"(vector[1]), "r"(vector[2]),
         "r"(vector[3]), "r"(shared_address(mbarrier) + distance) : "memory");
}

// cp.async.bulk: copies vectors to the same place in the block at `distance`, and counts their bytes on its mbarrier.
__device__ inline void cp_async_bulk(int distance, Vec16* vectors, int count, Mbarrier* mbarrier) {
  CLUSTER_INSTRUCTION("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                      :: "r"(shared_address(vectors) + distance), "r"(shared_address(vectors)), "r"(16 * count),
                         "r"(shared_address(mbarrier) + distance) : "memory");
}
// The same from global memory into this block.
__device__ inline void cp_async_bulk(Vec16* to, const Vec16* from, int count, Mbarrier* mbarrier) {
  CLUSTER_INSTRUCTION("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                      :: "r"(shared_address(to)), "l"(from), "r"(16 * count), "r"(shared_address(mbarrier)) : "memory");
}

// Lets `cp_async_bulk` and `wgmma_async` see what this thread has written to shared memory.
__device__ inline void fence_proxy_async() { CLUSTER_INSTRUCTION("fence.proxy.async.shared::cta;" ::: "memory"); }
// Lets `cp_async_bulk` see what this thread sees of global memory.
__device__ inline void fence_proxy_async_global() { CLUSTER_INSTRUCTION("fence.proxy.async.global;" ::: "memory"); }
