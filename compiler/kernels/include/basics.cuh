using Word = unsigned;
using Vec16 = Pack<Word, 4>;  // the 16 bytes that a thread moves at once

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

template <typename A, typename B> constexpr bool same = false;
template <typename A> constexpr bool same<A, A> = true;

__device__ constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }
__device__ constexpr int larger(int a, int b) { return a > b ? a : b; }
__device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }

// A float rounded to the bits that the tensor cores read.
struct Tf32 {
  Word bits;
  __device__ Tf32(float value) : bits((value != value ? 0x7fffe000 : __float_as_uint(value) + 0x1000) & 0xffffe000) {}
};

template <typename Operand> __device__ Vec16 rounded(Vec16 piece) {
  if constexpr (same<Operand, Tf32>) UNROLLED(k, 4) piece[k] = Tf32(__uint_as_float(piece[k])).bits;
  return piece;
}
