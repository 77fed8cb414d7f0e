// The kernels of the test bench in bench.py: they make up a kernel's inputs, and compare two of its results.

// Makes up one element from a hash. A float is from -2 to 2, or if `large` from 0 to 24, which suits `log` too.
// An integer may be an index or a row's length, and is at most `longest`.
template <typename T> __device__ void make_up(T& element, unsigned long long hash, bool large, double jitter, Index) {
  const double share = double(hash >> 40) / (1 << 24), noise = double(hash >> 24 & 0xffff) / (1 << 15) - 1;
  element = T((large ? 24 * share + 0.01 : 4 * share - 2) * (1 + jitter * noise));
}
__device__ inline void make_up(int& element, unsigned long long hash, bool, double, Index longest) {
  element = minimum<Index>((hash >> 33) % (2ull * longest + 1), longest);
}
__device__ inline void make_up(int64& element, unsigned long long, bool, double, Index) { element = 0; }
__device__ inline void make_up(bool& element, unsigned long long hash, bool, double, Index) { element = hash >> 62; }

#define EACH_ELEMENT(i) for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

// Fills a buffer with numbers that depend only on their position. Unless `bits` is 0, only that many
// leading bits of each are kept, and the rest are noise.
template <typename T> __device__ void fill(T* data, Index count, Index seed, bool large, Index bits, Index longest) {
  EACH_ELEMENT(i) {
    const unsigned long long hash = (i + 1ull + (1ull * seed << 40)) * 0x9e3779b97f4a7c15ull;
    make_up(data[i], (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9ull, large, bits ? 1.0 / (1ull << bits) : 0, longest);
  }
}

// Raises tally[0] to the largest finite size, as the bits of a double, and adds to tally[2] how many elements are finite.
template <typename T> __device__ void measure(const T* expected, unsigned long long* tally, Index count) {
  double size = 0;
  unsigned long long finite = 0;
  EACH_ELEMENT(i) if (isfinite(double(expected[i]))) size = fmax(size, fabs(double(expected[i]))), ++finite;
  const RowTeam block(8, 0);
  size = block.reduce(size, [](double a, double b) { return maximum(a, b); });
  finite = block.reduce(finite, [](unsigned long long a, unsigned long long b) { return a + b; });
  if (threadIdx.x == 0) atomicMax(tally, (unsigned long long)__double_as_longlong(size)), atomicAdd(tally + 2, finite);
}

// Adds to tally[1] how many elements differ within the first `bits` of that size, or in being NaN or infinite.
template <typename T>
__device__ void compare(const T* found, const T* expected, unsigned long long* tally, Index count, Index bits) {
  const double allowed = __longlong_as_double(tally[0]) / (1ull << bits);
  unsigned long long strays = 0;
  EACH_ELEMENT(i) {
    const double a = found[i], b = expected[i];
    strays += a != b && !(isnan(a) && isnan(b)) && !(fabs(a - b) <= allowed);
  }
  if (strays) atomicAdd(tally + 1, strays);
}
