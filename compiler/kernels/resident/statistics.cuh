// Statistics of a row in a resident kernel, such as the mean and variance of a layer norm. Each unit gives a Partial,
// and those are merged: first within a warp, and after an exchange across the whole team.

enum class Fold { NONE, SUM, MAX, ARGMAX, MOMENTS };

// A statistic of some units. It fills a vector, so that it travels as an octet of an operand does.
//   SUM, MAX   the value
//   ARGMAX     the largest value, and its index
//   MOMENTS    a pivot, and the count, sum and sum of squares of the distances from it. The pivot is one of the values,
//              so a large mean costs the variance no digits.
using Partial = Pack<float, 4>;

// That of no unit. Its index comes after any real one, and a float holds them all.
__device__ __forceinline__ Partial no_partial(Fold fold) {
  return {fold == Fold::MAX || fold == Fold::ARGMAX ? -INF : 0, fold == Fold::ARGMAX ? 0x1p24f : 0};
}

// That of one unit, if it `exists`.
__device__ __forceinline__ Partial partial_of(Fold fold, bool exists, float value, int index) {
  return exists ? Partial{value, fold == Fold::ARGMAX ? float(index) : 1} : no_partial(fold);
}

// The same moments about another pivot.
__device__ __forceinline__ Partial about(float pivot, const Partial& p) {
  const float shift = p[1] == 0 ? 0 : p[0] - pivot, sum = p[2] + p[1] * shift;
  return {pivot, p[1], sum, p[3] + shift * (p[2] + sum)};
}

// Merges two partials. Moments have to share their pivot. It is commutative, so that all lanes get the same bits.
__device__ __forceinline__ Partial combined(Fold fold, const Partial& a, const Partial& b) {
  if (fold == Fold::SUM) return {a[0] + b[0]};
  if (fold == Fold::MAX) return {maximum(a[0], b[0])};
  if (fold == Fold::MOMENTS) return {a[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
  const bool is_tie = a[0] == b[0] || (a[0] != a[0] && b[0] != b[0]);
  const bool takes_a = is_tie ? a[1] < b[1] : a[0] > b[0] || a[0] != a[0];
  return {takes_a ? a[0] : b[0], takes_a ? a[1] : b[1]};
}

// Merges any two partials.
__device__ __forceinline__ Partial merged(Fold fold, const Partial& a, const Partial& b) {
  if (fold != Fold::MOMENTS) return combined(fold, a, b);
  const float pivot = a[1] == 0 ? b[0] : a[0];
  return combined(fold, {pivot, a[1], a[2], a[3]}, about(pivot, b));
}

// Merges the partials of COUNT lanes that are STRIDE apart. The first has a unit, unless none has.
template <int COUNT, int STRIDE> __device__ __forceinline__ Partial across_lanes(Fold fold, Partial own) {
  constexpr int WIDTH = COUNT * STRIDE;
  const int lane = threadIdx.x % WIDTH, words = fold == Fold::MOMENTS ? 4 : fold == Fold::ARGMAX ? 2 : 1;
  if (fold == Fold::MOMENTS && COUNT > 1) own = about(__shfl_sync(~0u, own[0], lane % STRIDE, WIDTH), own);
#pragma unroll
  for (int distance = STRIDE; distance < WIDTH; distance *= 2) {
    Partial other = own;
    UNROLLED(k, 4) {
      if (k < words && (k > 0 || fold != Fold::MOMENTS)) other[k] = __shfl_sync(~0u, own[k], lane ^ distance, WIDTH);
    }
    own = combined(fold, own, other);
  }
  return own;
}

// The mean of `count` values, and one over the root of their variance plus `eps`.
__device__ __forceinline__ float mean_of(const Partial& p, int count) { return p[0] + p[2] * (1.0f / count); }
__device__ __forceinline__ float scale_of(const Partial& p, int count, float eps) {
  const float shift = p[2] * (1.0f / count);
  return quick_rsqrt(maximum(p[3] * (1.0f / count) - shift * shift, 0.0f) + eps);
}
