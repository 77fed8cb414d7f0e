// A product with f32's accuracy on the tensor cores, known as 3xTF32. Each factor is split into a high and a low part,
// which both fit TF32, and the three products that matter are added up.

// An operand of 3xTF32: a float with all its bits. Its NaN is never all ones, which marks an empty slot in
// exchange.cuh.
struct Tf32x3 {
  Word bits;
  __device__ Tf32x3(float value) : bits(value != value ? 0x7fffffff : __float_as_uint(value)) {}
};

// A float split into its high and low parts. What is not finite, or might round to infinity, is all in the low part,
// which would otherwise be infinity less infinity.
struct Parts {
  Word high, low;
  __device__ Parts(Word bits) {
    const float value = __uint_as_float(bits);
    high = fabs(value) < 0x1p127f ? (bits + 0x1000) & 0xffffe000 : 0;
    low = __float_as_uint(value - __uint_as_float(high));
  }
};

// The mma of 3xTF32: low * high + high * low + high * high. The tensor cores truncate their sums rather than round
// them, so the running sum is kept outside.
template <> __device__ inline void mma_sync<Tf32x3>(float (&sums)[4], const Vec16& weights, Word first, Word second) {
  const Parts a(first), b(second);
  Vec16 high, low;
  UNROLLED(k, 4) high[k] = Parts(weights[k]).high, low[k] = Parts(weights[k]).low;
  float product[4] = {};
  mma_sync<Tf32>(product, low, a.high, b.high);
  mma_sync<Tf32>(product, high, a.low, b.low);
  mma_sync<Tf32>(product, high, a.high, b.high);
  UNROLLED(k, 4) sums[k] += product[k];
}
