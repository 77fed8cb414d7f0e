// The special function unit's approximations, which quick.cuh builds on.

#define APPROXIMATE(name, instruction)                    \
  __device__ inline float name(float x) {                 \
    asm(instruction ".f32 %0, %1;" : "=f"(x) : "f"(x));   \
    return x;                                             \
  }
APPROXIMATE(quick_tanh, "tanh.approx")
APPROXIMATE(quick_exp2, "ex2.approx.ftz")
APPROXIMATE(quick_log2, "lg2.approx.ftz")
APPROXIMATE(quick_rsqrt, "rsqrt.approx")
APPROXIMATE(quick_reciprocal, "rcp.approx.ftz")
// Within two units in the last place, over the whole range.
__device__ inline float quick_quotient(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
