// Approximate activations, on the special function unit, for the epilogues and cells of tensor-core kernels. A kernel's
// using-declaration makes them hide the accurate functions of math.cuh.

// Each is within 4e-5 of the value, far below TF32's rounding.
namespace quick {
constexpr float LOG2_E = 1.4426950408889634f;

__device__ inline float tanh(float x) {
  const float far = 1 - 2 * quick_reciprocal(1 + quick_exp2(2 * LOG2_E * x));
  return fabs(x) < 0.06f ? x * (1 - x * x * (1.0f / 3)) : far;
}
__device__ inline float sigmoid(float x) { return quick_reciprocal(1 + quick_exp2(-LOG2_E * x)); }
__device__ inline float softplus(float x, float beta, float threshold) {
  const float scaled = beta * x, e = quick_exp2(-LOG2_E * fabs(scaled));
  const float log1p_e = e < 0.01f ? e * (1 - e / 2) : quick_log2(1 + e) * (1 / LOG2_E);
  return scaled > threshold ? x : ((scaled > 0 ? scaled : 0) + log1p_e) * (1 / beta);
}
__device__ inline float logsigmoid(float x) { return -softplus(-x, 1.0f, INF); }
// Without the branch of `/`, whose slow side even a zero takes. A correction keeps an exact quotient exact.
__device__ inline float divide(float a, float b) {
  const float rough = quick_quotient(a, b), rest = fmaf(-b, rough, a), fine = fmaf(rest, quick_reciprocal(b), rough);
  return rest != 0 && fabs(fine) < INF ? fine : rough;
}
__device__ inline float elu(float x, float alpha) {
  const float expm1_x = x > -0.01f ? x * (1 + x / 2) : quick_exp2(LOG2_E * x) - 1;
  return x > 0 ? x : alpha * expm1_x;
}
}  // namespace quick

// For f16 and bf16 kernels: one instruction, and only as accurate as f16.
namespace quicker {
__device__ inline float tanh(float x) { return quick_tanh(x); }
}  // namespace quicker
