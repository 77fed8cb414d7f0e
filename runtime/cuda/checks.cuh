// From -2 to 2. An int may be a row's length, so it goes from 0 to 1,023.
template <typename T> __device__ void make_up(T& element, unsigned long long bits) { element = T(float(bits >> 40) / (1 << 22) - 2); }
__device__ inline void make_up(int& element, unsigned long long bits) { element = bits >> 54; }

// Fills a buffer with numbers that depend only on their position.
template <typename T> __device__ void fill(T* data, Index count, Index seed) {
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    unsigned long long bits = (i + 1ull + (1ull * seed << 40)) * 0x9e3779b97f4a7c15ull;
    bits = (bits ^ bits >> 29) * 0xbf58476d1ce4e5b9ull;
    make_up(data[i], bits);
  }
}

// Raises worst[0] to the largest difference, and worst[1] to the largest expected size, both as the bits of doubles.
// A NaN or an infinity on one side only is an infinite difference.
template <typename T> __device__ void compare(const T* found, const T* expected, unsigned long long* worst, Index count) {
  double difference = 0, size = 0;
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const double a = found[i], b = expected[i];
    if (isfinite(b)) size = fmax(size, fabs(b));
    if (a != b && !(isnan(a) && isnan(b))) difference = fmax(difference, isfinite(a - b) ? fabs(a - b) : double(INF));
  }
  difference = team_maximum(difference);
  size = team_maximum(size);
  if (threadIdx.x == 0) {
    atomicMax(worst, (unsigned long long)__double_as_longlong(difference));
    atomicMax(worst + 1, (unsigned long long)__double_as_longlong(size));
  }
}
