// Inline PTX for wgmma, the asynchronous matrix product of a warpgroup of four warps. Only sm_90a has it; for any other
// target these functions compile, but trap.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WGMMA_INSTRUCTION asm volatile
#else
#define WGMMA_INSTRUCTION(...) __trap()
#endif

// wgmma's descriptor of a matrix in shared memory. Each row is two vectors deep.
struct MatrixDescriptor {
  Word low, high = 8;
  // The rows' first vectors lie one after another, and their second ones `stride` vectors later.
  __device__ MatrixDescriptor(const Vec16* first, int stride)
      : low(shared_address(first) / 16 % 16384 + (stride << 16)) {}
  // Rows of 8 vectors lie one after another from a multiple of 1,024 bytes on, with vector v of row r at v ^ r % 8.
  static __device__ MatrixDescriptor swizzled(const Vec16* first) {
    MatrixDescriptor matrix(first, 1);
    matrix.high = 1 << 30 | 64;
    return matrix;
  }
  __device__ MatrixDescriptor operator+(int vectors) const {
    MatrixDescriptor moved = *this;
    moved.low += vectors;
    return moved;
  }
  __device__ unsigned long long descriptor() const { return (unsigned long long)high << 32 | low; }
};

// These macros spell out the instruction for each operand type and each width n. A thread has n / 2 sums, which come
// first among the asm operands, so `a` to `f` are the numbers of the six operands after them.
#define SUMS_4(k) "+f"(sums[k]), "+f"(sums[k + 1]), "+f"(sums[k + 2]), "+f"(sums[k + 3])
#define SUMS_8(k) SUMS_4(k), SUMS_4(k + 4)
#define SUMS_16(k) SUMS_8(k), SUMS_8(k + 8)
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_12 FIRST_8 ", %8, %9, %10, %11"
#define FIRST_16 FIRST_12 ", %12, %13, %14, %15"
#define FIRST_20 FIRST_16 ", %16, %17, %18, %19"
#define FIRST_24 FIRST_20 ", %20, %21, %22, %23"
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA(kind, sums_text, adds_text, rest, outputs, ...)                                                          \
  WGMMA_INSTRUCTION("{ .reg .pred p; setp.ne.b32 p, " adds_text ", 0; wgmma.mma_async.sync.aligned." kind              \
                    " {" sums_text "}, " rest "; }"                                                                    \
                    : outputs : "r"(int(adds)), "l"(operand.descriptor()), __VA_ARGS__)
#define LIST(...) __VA_ARGS__
#define OF_TYPE(kind, count, outputs, a, b, c, d, e, f, held_flags, shared_flags)                                      \
  if constexpr (same<Weights, Vec16>)                                                                                  \
    WGMMA(kind, FIRST_##count, "%" #a, "{%" #c ", %" #d ", %" #e ", %" #f "}, %" #b ", p, 1, 1" held_flags,            \
          LIST(outputs), "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]));                          \
  else WGMMA(kind, FIRST_##count, "%" #a, "%" #c ", %" #b ", p, 1, 1" shared_flags, LIST(outputs),                     \
             "l"(weights.descriptor()));
#define OF_WIDTH(n, a, b, c, d, e, f, ...)                                                                             \
  if constexpr (COUNT == a && same<Operand, Half>) {                                                                   \
    OF_TYPE("m64n" #n "k16.f32.f16.f16", a, LIST(__VA_ARGS__), a, b, c, d, e, f, ", 0", ", 0, 0")                      \
  } else if constexpr (COUNT == a && same<Operand, BFloat>) {                                                          \
    OF_TYPE("m64n" #n "k16.f32.bf16.bf16", a, LIST(__VA_ARGS__), a, b, c, d, e, f, ", 0", ", 0, 0")                    \
  } else if constexpr (COUNT == a) {                                                                                   \
    OF_TYPE("m64n" #n "k8.f32.tf32.tf32", a, LIST(__VA_ARGS__), a, b, c, d, e, f, "", "")                              \
  }

// wgmma.mma_async: starts sums = weights * operand, plus the old sums if it `adds`. There are 64 rows of weights, in
// registers as for `mma_sync` or in shared memory, and 2 columns of operand for each of a thread's sums.
template <typename Operand, int COUNT, typename Weights>
__device__ __forceinline__ void wgmma_async(float (&sums)[COUNT], const Weights& weights,
                                            MatrixDescriptor operand, bool adds) {
  OF_WIDTH(16, 8, 9, 10, 11, 12, 13, SUMS_8(0))
  OF_WIDTH(24, 12, 13, 14, 15, 16, 17, SUMS_8(0), SUMS_4(8))
  OF_WIDTH(32, 16, 17, 18, 19, 20, 21, SUMS_16(0))
  OF_WIDTH(40, 20, 21, 22, 23, 24, 25, SUMS_16(0), SUMS_4(16))
  OF_WIDTH(48, 24, 25, 26, 27, 28, 29, SUMS_16(0), SUMS_8(16))
  OF_WIDTH(64, 32, 33, 34, 35, 36, 37, SUMS_16(0), SUMS_16(16))
}
// Must come before a batch of `wgmma_async`.
__device__ inline void wgmma_fence() { WGMMA_INSTRUCTION("wgmma.fence.sync.aligned;" ::: "memory"); }
// Closes a batch.
__device__ inline void wgmma_commit() { WGMMA_INSTRUCTION("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits for every batch but the last UNFINISHED.
template <int UNFINISHED> __device__ void wgmma_wait() {
  WGMMA_INSTRUCTION("wgmma.wait_group.sync.aligned %0;" ::"n"(UNFINISHED) : "memory");
}
// Reads a sum after `wgmma_wait`. The compiler does not know that it is written in the background, and might
// read it earlier.
__device__ inline float awaited(float& sum) {
  asm volatile("" : "+f"(sum)::"memory");
  return sum;
}

// setmaxnreg: changes how many registers each thread of a warpgroup has. What one gives up, another can take.
template <int COUNT> __device__ void give_up_registers() {
  WGMMA_INSTRUCTION("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> __device__ void take_registers() {
  WGMMA_INSTRUCTION("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
