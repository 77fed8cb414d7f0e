// How generated kernels read and write tensors: bf16, vectorised loads and stores, padding modes and index checks.
// `T` is the type in memory, and `Compute` the type that arithmetic is done in, such as float for Half.

// The bf16 storage type: the upper half of a float, rounded to the nearest even.
struct BFloat {
  unsigned short bits;
  BFloat() = default;
  __device__ BFloat(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

// A thread works on LANES neighbouring elements at once, so that its loads and stores can be vectorised. These lanes
// are the elements of a Pack, not the threads of a warp.
#define FOR_LANES _Pragma("unroll") for (int l = 0; l < LANES; ++l)

// One element for each lane, aligned so that it moves in as few instructions as can be.
template <typename T, int LANES>
struct alignas(sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16) Pack {
  T lanes[LANES];
  __device__ T& operator[](int l) { return lanes[l]; }
  __device__ const T& operator[](int l) const { return lanes[l]; }
};

// Loads elements that are `stride` apart, one by one.
template <typename Compute, int LANES, typename T>
__device__ Pack<Compute, LANES> gather(const T* from, Index stride) {
  Pack<Compute, LANES> pack;
  FOR_LANES pack[l] = Compute(from[l * stride]);
  return pack;
}

// Loads neighbouring elements in one vectorised access. `from` must be aligned for their Pack.
template <typename Compute, int LANES, typename T>
__device__ Pack<Compute, LANES> load(const T* from) {
  const Pack<T, LANES> stored = *reinterpret_cast<const Pack<T, LANES>*>(from);
  return gather<Compute, LANES>(stored.lanes, 1);
}

// Like `load`, but gives zeros unless `wanted`. Only the access is conditional, so that several can be in flight.
template <typename Compute, int LANES, typename T>
__device__ Pack<Compute, LANES> load_if(bool wanted, const T* from) {
  if constexpr (sizeof(T) * LANES < sizeof(unsigned)) {
    return {wanted ? Compute(*from) : Compute(0)};
  } else {
    constexpr int WORDS = sizeof(T) * LANES / sizeof(unsigned);
    Pack<unsigned, WORDS> words = {};
    if (wanted) words = *reinterpret_cast<const Pack<unsigned, WORDS>*>(from);
    // Hides where the words came from, or the compiler would spend instructions on choosing each half apart.
    _Pragma("unroll") for (int k = 0; k < WORDS; ++k) asm("" : "+r"(words[k]));
    const union {
      Pack<unsigned, WORDS> words;
      T elements[LANES];
    } stored = {words};
    return gather<Compute, LANES>(stored.elements, 1);
  }
}

// Stores elements `stride` apart, one by one.
template <typename T, typename Compute, int LANES>
__device__ void scatter(T* to, Index stride, const Pack<Compute, LANES>& pack) {
  FOR_LANES to[l * stride] = T(pack[l]);
}

// Stores neighbouring elements in one vectorised access. `to` must be aligned for their Pack.
template <typename T, typename Compute, int LANES>
__device__ void store(T* to, const Pack<Compute, LANES>& pack) {
  Pack<T, LANES> stored;
  scatter(stored.lanes, 1, pack);
#ifdef __CUDA_ARCH__
  // Hides how a 64-bit offset came about, or the compiler works out one for each element, and stores them apart.
  if constexpr (sizeof(Index) == 8) asm("" : "+l"(to));
#endif
  *reinterpret_cast<Pack<T, LANES>*>(to) = stored;
}

// Where each padding mode finds position `i` of an axis of `size` elements.
__device__ inline Index pad_reflect(Index i, Index size) { return i < 0 ? -i : i < size ? i : 2 * (size - 1) - i; }
__device__ inline Index pad_replicate(Index i, Index size) { return i < 0 ? 0 : i < size ? i : size - 1; }
__device__ inline Index pad_circular(Index i, Index size) { return i < 0 ? i + size : i < size ? i : i - size; }

// Tells the host of an index outside its axis. A report that starts as -1 has no reader, so the launch fails instead.
__device__ inline void report_index(int64* report, int64 index) {
  assert(report[0] != -1 && "cgraph: a length or an index is out of range");
  report[0] = 1, report[1] = index;
}
