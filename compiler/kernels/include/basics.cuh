// Small types and helpers that the tensor-core kernels, resident and tiled, share.

// One 32-bit register.
using Word = unsigned;
// A vector: the 16 bytes that a thread moves in one instruction. Most sizes in these kernels count vectors.
using Vec16 = Pack<Word, 4>;

// A fully unrolled loop of `i` from 0 to below `count`.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

// std::is_same_v, since NVRTC has no standard headers.
template <typename A, typename B> constexpr bool same = false;
template <typename A> constexpr bool same<A, A> = true;

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
__device__ constexpr int larger(int a, int b) { return a > b ? a : b; }
__device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

// A float rounded to TF32. The tensor cores would truncate it instead.
struct Tf32 {
  Word bits;
  __device__ Tf32(float value) : bits((value != value ? 0x7fffe000 : __float_as_uint(value) + 0x1000) & 0xffffe000) {}
};

// Rounds a vector of floats to TF32 if that is the operand type. Other types pass unchanged.
template <typename Operand> __device__ Vec16 rounded(Vec16 vector) {
  if constexpr (same<Operand, Tf32>) UNROLLED(k, 4) vector[k] = Tf32(__uint_as_float(vector[k])).bits;
  return vector;
}
