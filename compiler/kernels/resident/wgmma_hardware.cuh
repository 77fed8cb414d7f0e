// The instructions by which four warps multiply together. Only sm_90 has them.

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define QUARTET_INSTRUCTION asm volatile
#else
#define QUARTET_INSTRUCTION(...) __trap()
#endif

// Rows of two pieces in shared memory. Their first pieces lie one after another, and their second ones `stride` later.
struct Matrix {
  Word low;
  __device__ Matrix(const Vec16* first, int stride) : low(shared_address(first) / 16 % 16384 + (stride << 16)) {}
  __device__ Matrix operator+(int pieces) const {
    Matrix moved = *this;
    moved.low += pieces;
    return moved;
  }
  __device__ unsigned long long descriptor() const { return 8ull << 32 | low; }
};

// sums = weights * operand, plus the sums if it `adds`, in the background and across four warps: 64 rows of weights, in
// registers as for `multiply_add` or in shared memory, and 2 columns of operand for each of a thread's sums.
#define SUMS_4(k) "+f"(sums[k]), "+f"(sums[k + 1]), "+f"(sums[k + 2]), "+f"(sums[k + 3])
#define SUMS_8(k) SUMS_4(k), SUMS_4(k + 4)
#define SUMS_16(k) SUMS_8(k), SUMS_8(k + 8)
#define FIRST_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FIRST_12 FIRST_8 ", %8, %9, %10, %11"
#define FIRST_16 FIRST_12 ", %12, %13, %14, %15"
#define FIRST_20 FIRST_16 ", %16, %17, %18, %19"
#define FIRST_24 FIRST_20 ", %20, %21, %22, %23"
#define FIRST_32 FIRST_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA(kind, sums_text, adds_text, rest, outputs, ...)                                   \
  QUARTET_INSTRUCTION("{ .reg .pred p; setp.ne.b32 p, " adds_text ", 0; wgmma.mma_async.sync.aligned." kind \
                      " {" sums_text "}, " rest "; }" : outputs : "r"(int(adds)), "l"(operand.descriptor()), __VA_ARGS__)
#define LIST(...) __VA_ARGS__
#define OF_TYPE(kind, count, outputs, a, b, c, d, e, f, held_flags, shared_flags)                                      \
  if constexpr (same<Weights, Vec16>)                                                                                  \
    WGMMA(kind, FIRST_##count, "%" #a, "{%" #c ", %" #d ", %" #e ", %" #f "}, %" #b ", p, 1, 1" held_flags,            \
          LIST(outputs), "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]));                          \
  else WGMMA(kind, FIRST_##count, "%" #a, "%" #c ", %" #b ", p, 1, 1" shared_flags, LIST(outputs), "l"(weights.descriptor()));
#define OF_WIDTH(n, a, b, c, d, e, f, ...)                                                                             \
  if constexpr (COUNT == a && same<Operand, Half>) {                                                                   \
    OF_TYPE("m64n" #n "k16.f32.f16.f16", a, LIST(__VA_ARGS__), a, b, c, d, e, f, ", 0", ", 0, 0")                      \
  } else if constexpr (COUNT == a && same<Operand, BFloat>) {                                                          \
    OF_TYPE("m64n" #n "k16.f32.bf16.bf16", a, LIST(__VA_ARGS__), a, b, c, d, e, f, ", 0", ", 0, 0")                    \
  } else if constexpr (COUNT == a) {                                                                                   \
    OF_TYPE("m64n" #n "k8.f32.tf32.tf32", a, LIST(__VA_ARGS__), a, b, c, d, e, f, "", "")                              \
  }

template <typename Operand, int COUNT, typename Weights>
__device__ __forceinline__ void start_product(float (&sums)[COUNT], const Weights& weights, Matrix operand, bool adds) {
  OF_WIDTH(16, 8, 9, 10, 11, 12, 13, SUMS_8(0))
  OF_WIDTH(24, 12, 13, 14, 15, 16, 17, SUMS_8(0), SUMS_4(8))
  OF_WIDTH(32, 16, 17, 18, 19, 20, 21, SUMS_16(0))
  OF_WIDTH(40, 20, 21, 22, 23, 24, 25, SUMS_16(0), SUMS_4(16))
  OF_WIDTH(48, 24, 25, 26, 27, 28, 29, SUMS_16(0), SUMS_8(16))
  OF_WIDTH(64, 32, 33, 34, 35, 36, 37, SUMS_16(0), SUMS_16(16))
}
__device__ inline void begin_products() { QUARTET_INSTRUCTION("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void await_products() {
  QUARTET_INSTRUCTION("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}
// The compiler does not know that a sum is written in the background, and might read it before `await_products`.
__device__ inline float awaited(float& sum) {
  asm volatile("" : "+f"(sum)::"memory");
  return sum;
}
