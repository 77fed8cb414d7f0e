// Statistics of a row in a resident kernel, such as the mean and variance of a layer norm. Each unit gives a Partial,
// and those are merged: first within a warp, and after an exchange across the whole team.

enum class Fold { NONE, SUM, MAX, ARGMAX, POWERS, MOMENTS };

// A statistic of some units. It fills a vector, so that it travels as an octet of an operand does.
//   SUM, MAX   the value
//   ARGMAX     the largest value, and its index. A NaN counts as infinity, at an index that is NAN_LEAD earlier.
//   POWERS     the sum, and the sum of squares. A large mean costs the variance digits, though fewer than rounding
//              the values to a half would. Any two sums also travel as one of these.
//   MOMENTS    a pivot, and the count, sum and sum of squares of the distances from it. The pivot is one of the values,
//              so a large mean costs the variance no digits.
using Partial = Pack<float, 4>;
constexpr float NAN_LEAD = 0x1p23f;  // more than any index, and a float holds them all

// That of no unit.
__device__ __forceinline__ Partial no_partial(Fold fold) {
  return {fold == Fold::MAX || fold == Fold::ARGMAX ? -INF : 0, fold == Fold::ARGMAX ? NAN_LEAD : 0};
}

// That of one unit, if it `exists`.
__device__ __forceinline__ Partial partial_of(Fold fold, bool exists, float value, int index) {
  if (!exists) return no_partial(fold);
  if (fold == Fold::ARGMAX) return value != value ? Partial{INF, index - NAN_LEAD} : Partial{value, float(index)};
  return {value, fold == Fold::POWERS ? value * value : 1};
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
  if (fold == Fold::POWERS) return {a[0] + b[0], a[1] + b[1]};
  if (fold == Fold::MOMENTS) return {a[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]};
  const bool takes_a = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]));
  return {takes_a ? a[0] : b[0], takes_a ? a[1] : b[1]};
}

// Merges any two partials.
__device__ __forceinline__ Partial merged(Fold fold, const Partial& a, const Partial& b) {
  if (fold != Fold::MOMENTS) return combined(fold, a, b);
  const float pivot = a[1] == 0 ? b[0] : a[0];
  return combined(fold, {pivot, a[1], a[2], a[3]}, about(pivot, b));
}

// Merges COUNT partials as a tree, whose branches do not wait for one another.
template <int COUNT> __device__ __forceinline__ Partial merged(Fold fold, const Partial* each) {
  if constexpr (COUNT == 1) return each[0];
  else return merged(fold, merged<COUNT / 2>(fold, each), merged<COUNT - COUNT / 2>(fold, each + COUNT / 2));
}

// Merges the partials of COUNT lanes that are STRIDE apart. The first has a unit, unless none has.
template <int COUNT, int STRIDE> __device__ __forceinline__ Partial across_lanes(Fold fold, Partial own) {
  constexpr int WIDTH = COUNT * STRIDE;
  const int words = fold == Fold::MOMENTS ? 4 : fold == Fold::ARGMAX || fold == Fold::POWERS ? 2 : 1;
  if (fold == Fold::MOMENTS && COUNT > 1) own = about(__shfl_sync(~0u, own[0], threadIdx.x % STRIDE, WIDTH), own);
#pragma unroll
  for (int distance = STRIDE; distance < WIDTH; distance *= 2) {
    Partial other = own;
    UNROLLED(k, 4) {
      if (k < words && (k > 0 || fold != Fold::MOMENTS)) other[k] = __shfl_xor_sync(~0u, own[k], distance);
    }
    own = combined(fold, own, other);
  }
  return own;
}

// A partial as it is sent. Its first word is never all ones, which marks an empty slot in exchange.cuh.
__device__ __forceinline__ Vec16 packed(const Partial& p) {
  return {Tf32x3(p[0]).bits, __float_as_uint(p[1]), __float_as_uint(p[2]), __float_as_uint(p[3])};
}

// The index of the largest value.
__device__ __forceinline__ float index_of(const Partial& p) { return p[1] < 0 ? p[1] + NAN_LEAD : p[1]; }

// The mean of `count` values, and one over the root of their variance plus `eps`.
__device__ __forceinline__ float mean_of(Fold fold, const Partial& p, int count) {
  return fold == Fold::POWERS ? p[0] * (1.0f / count) : p[0] + p[2] * (1.0f / count);
}
__device__ __forceinline__ float scale_of(Fold fold, const Partial& p, int count, float eps) {
  const int first = fold == Fold::POWERS ? 0 : 2;
  const float shift = p[first] * (1.0f / count);
  return quick_rsqrt(maximum(p[first + 1] * (1.0f / count) - shift * shift, 0.0f) + eps);
}
