// Fast Fourier transforms of a few rows, by one block of threads and in place. `CooleyTukey` takes short rows whose
// size has small factors, and `Bluestein` any. Both go forwards: the inverse is the same result read backwards.

// The real part, then the imaginary one.
template <typename T> using Complex = Pack<T, 2>;

template <typename T> __device__ Complex<T> operator+(Complex<T> a, Complex<T> b) { return {a[0] + b[0], a[1] + b[1]}; }
template <typename T> __device__ Complex<T> operator-(Complex<T> a, Complex<T> b) { return {a[0] - b[0], a[1] - b[1]}; }
template <typename T> __device__ Complex<T> operator*(Complex<T> a, Complex<T> b) {
  return {a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]};
}
template <typename T> __device__ Complex<T> conjugate(Complex<T> z) { return {z[0], -z[1]}; }
template <typename T> __device__ Complex<T> times_i(Complex<T> z) { return {-z[1], z[0]}; }

// A twiddle factor: exp(-2 pi i k / n).
template <typename T> __device__ Complex<T> twiddle(Index k, Index n) {
  Complex<T> z;
  sincospi(T(k) * (T(-2) / T(n)), &z[1], &z[0]);
  return z;
}

// The twiddle factors of a small size, from the exponential's series, so that the compiler knows them.
template <int N> struct Twiddles {
  double parts[N][2] = {};
  __device__ constexpr Twiddles() {
    for (int k = 0; k < N; ++k) {
      const double angle = -6.283185307179586 * (2 * k < N ? k : k - N) / N;
      double term = 1;
      for (int power = 0; power < 32; ++power) {
        parts[k][power % 2] += power % 4 < 2 ? term : -term;
        term *= angle / (power + 1);
      }
    }
  }
};

// z times twiddle(k, N), for a `k` that is a constant once loops are unrolled. Quarter turns cost nothing.
template <int N, typename T> __device__ __forceinline__ Complex<T> turned(Complex<T> z, int k) {
  constexpr Twiddles<N> twiddles;
  k %= N;
  if (4 * k % N) return z * Complex<T>{T(twiddles.parts[k][0]), T(twiddles.parts[k][1])};
  if (4 * k / N % 2) z = {z[1], -z[0]};
  return 2 * k < N ? z : Complex<T>{-z[0], -z[1]};
}

__device__ constexpr int least_factor(int n, int from = 2) { return n % from ? least_factor(n, from + 1) : from; }

// The transform of a few points in registers.
template <int N, typename T> __device__ __forceinline__ void butterfly(Complex<T> (&x)[N]) {
  constexpr int P = least_factor(N), Q = N / P;
  Complex<T> y[P][Q];
  _Pragma("unroll") for (int p = 0; p < P; ++p) {
    _Pragma("unroll") for (int q = 0; q < Q; ++q) {
      Complex<T> sum = x[q];
      _Pragma("unroll") for (int s = 1; s < P; ++s) sum = sum + turned<N>(x[q + Q * s], p * s * Q);
      y[p][q] = turned<N>(sum, p * q);
    }
    if constexpr (Q > 1) butterfly(y[p]);
  }
  _Pragma("unroll") for (int k = 0; k < N; ++k) x[k] = y[k % P][k / P];
}

#define FOR_BLOCK(i, count) for (Index i = threadIdx.x; i < (count); i += Index(blockDim.x))

// One pass of butterflies over a transform's rows of `size` points. Each butterfly takes RADIX points from a run of
// `span`. Passes that decimate in frequency, with the span falling to RADIX, leave a row in digit-reversed
// order. Those that decimate IN_TIME, with the span rising, take it in that order.
template <int RADIX, bool IN_TIME, typename Transform>
__device__ __forceinline__ void fourier_pass(const Transform& transform, Index rows, Index size, Index span) {
  using T = typename Transform::Real;
  const Index stride = span / RADIX, per_row = size / RADIX;
  FOR_BLOCK(i, rows * per_row) {
    const Index row = i / per_row, within = i % stride, first = i % per_row / stride * span + within;
    Complex<T> x[RADIX], w[RADIX];
    if (stride > 1) w[1] = twiddle<T>(within, span);
    _Pragma("unroll") for (int r = 0; r < RADIX; ++r) {
      x[r] = transform.at(row, first + r * stride);
      if (stride > 1 && r > 1) w[r] = w[r / 2] * w[r - r / 2];
      if (stride > 1 && r > 0 && IN_TIME) x[r] = x[r] * w[r];
    }
    butterfly(x);
    _Pragma("unroll") for (int r = 0; r < RADIX; ++r)
      transform.at(row, first + r * stride) = stride > 1 && r > 0 && !IN_TIME ? x[r] * w[r] : x[r];
  }
  __syncthreads();
}

// Point `k` of one of ROWS rows in shared memory. A row has room for one more than SIZE, as a half spectrum needs.
template <typename T, int ROWS, int SIZE> __device__ Complex<T>& shared_point(Index row, Index k) {
  constexpr int POINTS = ROWS * (SIZE + 1);
  // The gaps spread strides that are powers of two over the banks.
  static __shared__ Complex<T> points[POINTS + POINTS / 16 + POINTS / 256];
  const unsigned place = row * (SIZE + 1) + k;
  return points[place + place / 16 + place / 256];
}

// Transforms ROWS rows, whose size is the product of the RADICES.
template <typename T, int ROWS, int... RADICES> struct CooleyTukey {
  using Real = T;
  static constexpr int SIZE = (1 * ... * RADICES);

  __device__ Complex<T>& at(Index row, Index k) const { return shared_point<T, ROWS, SIZE>(row, k); }

  __device__ void run() const {
    int span = SIZE;
    ((fourier_pass<RADICES, false>(*this, ROWS, SIZE, span), span /= RADICES), ...);
  }

  // Point `k` of a row's transform, after `run`.
  __device__ Complex<T> result(Index row, unsigned k) const {
    unsigned place = 0;
    ((place = place * RADICES + k % RADICES, k /= RADICES), ...);
    return at(row, place);
  }
};

// Transforms rows of any size, as a convolution with a chirp, which transforms of a `padded` power of two can do.
// If that is SHARED, ROWS rows lie in shared memory. If SHARED is 0, one row lies in global memory.
template <typename T, int ROWS, int SHARED> struct Bluestein {
  using Real = T;
  Complex<T>*chirp, *filter, *points;
  Index size, padded = SHARED ? SHARED : 2;

  // `memory` is the block's own, with room for the chirp, its padded transform, and any row.
  __device__ __forceinline__ Bluestein(T* memory, Index size)
      : chirp(reinterpret_cast<Complex<T>*>(memory)), size(size) {
    while (padded < 2 * size - 1) padded *= 2;
    filter = chirp + size, points = filter + padded;
    FOR_BLOCK(k, size) chirp[k] = twiddle<T>(int64(k) * k % (2 * size), 2 * size);
    __syncthreads();
    FOR_BLOCK(k, padded) {
      const Index distance = 2 * k < padded ? k : padded - k;
      at(0, k) = distance < size ? conjugate(chirp[distance]) * Complex<T>{1 / T(padded), 0} : Complex<T>{};
    }
    to_frequency(1);
    FOR_BLOCK(k, padded) filter[k] = at(0, k);
    __syncthreads();
  }

  __device__ Complex<T>& at(Index row, Index k) const {
    if constexpr (SHARED) return shared_point<T, ROWS, SHARED>(row, k);
    else return points[k];
  }

  __device__ __forceinline__ void run() const {
    for (int row = 0; row < ROWS; ++row)
      FOR_BLOCK(k, padded) at(row, k) = k < size ? at(row, k) * chirp[k] : Complex<T>{};
    Index span = to_frequency(ROWS);
    for (int row = 0; row < ROWS; ++row) FOR_BLOCK(k, padded) at(row, k) = at(row, k) * filter[k];
    __syncthreads();
    if (span == 2) fourier_pass<2, true>(*this, ROWS, padded, span);
    if (span == 4) fourier_pass<4, true>(*this, ROWS, padded, span);
    _Pragma("unroll") for (; span < padded; span *= 8) fourier_pass<8, true>(*this, ROWS, padded, 8 * span);
  }

  __device__ Complex<T> result(Index row, Index k) const { return at(row, k ? padded - k : 0) * chirp[k]; }

  // Transforms padded rows into digit-reversed order. Gives the span that was left after the passes of 8.
  __device__ __forceinline__ Index to_frequency(int rows) const {
    __syncthreads();
    Index span = padded;
    _Pragma("unroll") for (; span >= 8; span /= 8) fourier_pass<8, false>(*this, rows, padded, span);
    if (span == 2) fourier_pass<2, false>(*this, rows, padded, span);
    if (span == 4) fourier_pass<4, false>(*this, rows, padded, span);
    return span;
  }
};

// A real row of an even size is transformed as a complex one of `half` the size, with the odd samples as its imaginary
// parts. This gives twice bin `k` of the real row's spectrum, for `k` up to `half`, after the transform has run.
template <typename Transform, typename T = typename Transform::Real>
__device__ Complex<T> real_bin(const Transform& transform, Index row, Index k, Index half) {
  const Complex<T> a = transform.result(row, k < half ? k : 0), b = conjugate(transform.result(row, k ? half - k : 0));
  return a + b - times_i(twiddle<T>(k, 2 * half) * (a - b));
}

// The reverse of `real_bin`, in place: turns the bins up to `half` into the spectrum of that complex row.
template <typename Transform, typename T = typename Transform::Real>
__device__ void join_bins(const Transform& transform, Index rows, Index half) {
  FOR_BLOCK(i, rows * (half / 2 + 1)) {
    const Index row = i / (half / 2 + 1), k = i % (half / 2 + 1);
    const Complex<T> a = transform.at(row, k), b = conjugate(transform.at(row, half - k));
    const Complex<T> odd = times_i(conjugate(twiddle<T>(k, 2 * half)) * (a - b));
    transform.at(row, half - k) = conjugate(a + b - odd);
    transform.at(row, k) = a + b + odd;
  }
  __syncthreads();
}
