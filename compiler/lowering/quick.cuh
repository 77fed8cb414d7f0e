// Beside the tensor cores, these hide the functions of math.cuh. They are as accurate as f16, in their tails too.
// `sigmoid` is as accurate as f32.
namespace quick {
constexpr float LOG2_E = 1.4426950408889634f;

__device__ inline float tanh(float x) { return quick_tanh(x); }
__device__ inline float sigmoid(float x) { return quick_reciprocal(1 + quick_exp2(-LOG2_E * x)); }
__device__ inline float softplus(float x, float beta, float threshold) {
  const float scaled = beta * x, e = quick_exp2(-LOG2_E * fabs(scaled));
  const float log1p_e = e < 0.01f ? e * (1 - e / 2) : quick_log2(1 + e) * (1 / LOG2_E);
  return scaled > threshold ? x : ((scaled > 0 ? scaled : 0) + log1p_e) * (1 / beta);
}
__device__ inline float elu(float x, float alpha) {
  const float expm1_x = x > -0.01f ? x * (1 + x / 2) : quick_exp2(LOG2_E * x) - 1;
  return x > 0 ? x : alpha * expm1_x;
}
}  // namespace quick

#define USE_QUICK_MATH using quick::tanh, quick::sigmoid, quick::softplus, quick::elu
