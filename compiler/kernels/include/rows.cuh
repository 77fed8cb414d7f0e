// Teams of threads that share a row. kernels/teams.py chooses their size, and says what each number means.
// Every thread of a block has to make the same calls of `reduce`, `scan` and `sync`, even if its team has no row.

// The last argument of a row kernel.
struct Teams {
  enum { WHOLE, MEASURE, MERGE };  // the values of `phase`
  void* partials;
  int64 phase, busy, size_bits, spacing_bits, pieces, piece_length;
};

// The value of the thread in this warp whose number differs by the bits of `distance`.
template <typename T> __device__ T swapped(T value, int distance) {
  return T(__shfl_xor_sync(0xffffffff, value, distance));
}
template <typename T, int LANES> __device__ Pack<T, LANES> swapped(Pack<T, LANES> pack, int distance) {
  FOR_LANES pack[l] = swapped(pack[l], distance);
  return pack;
}

// Shows a value to the whole block, and gives those of all its threads.
template <typename T> __device__ const T* shown(T value) {
  __shared__ T values[256];
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  return values;
}

// The function of two packs that applies `combine` to each lane.
template <typename Combine> struct Lanewise {
  Combine combine;
  template <typename T, int LANES> __device__ Pack<T, LANES> operator()(Pack<T, LANES> a, Pack<T, LANES> b) const {
    FOR_LANES a[l] = combine(a[l], b[l]);
    return a;
  }
};

// `size` threads of a block, `spacing` apart. They shuffle within a warp, and go through shared memory between warps.
// The calling thread is their `member`, and theirs is the team at `place` of the `in_block` that the block has.
struct RowTeam {
  int size, spacing, span, member, place, in_block;

  __device__ RowTeam(int size_bits, int spacing_bits)
      : size(1 << size_bits), spacing(1 << spacing_bits), span(size * spacing),
        member(threadIdx.x >> spacing_bits & (size - 1)),
        place((threadIdx.x & (spacing - 1)) + ((threadIdx.x & -span) >> size_bits)), in_block(blockDim.x >> size_bits) {}

  __device__ bool spans_warps() const { return size > 1 && span > 32; }
  // The distance between members in different warps, and the first of those that are a multiple of it from this one.
  __device__ int warp_step() const { return maximum(spacing, 32); }
  __device__ int in_first_warp() const { return threadIdx.x & ~(span - warp_step()); }

  __device__ void sync() const {
    if (spans_warps()) __syncthreads();
    else __syncwarp();
  }

  // Gives every member the combination of all their values.
  template <typename T, typename Combine> __device__ T reduce(T value, Combine combine) const {
    _Pragma("unroll 1") for (int distance = spacing; distance < minimum(span, 32); distance *= 2)
      value = combine(value, swapped(value, distance));
    if (!spans_warps()) return value;
    const T* values = shown(value) + in_first_warp();
    value = values[0];
    _Pragma("unroll 1") for (int k = warp_step(); k < span; k += warp_step()) value = combine(value, values[k]);
    return value;
  }

  // Gives each member `carry` combined with the values of those before it. `carry` then takes in all the values.
  template <typename T, typename Combine> __device__ T scan(T value, T& carry, Combine combine) const {
    T before = carry;
    _Pragma("unroll 1") for (int distance = spacing; distance < minimum(span, 32); distance *= 2) {
      const T other = swapped(value, distance);
      if (threadIdx.x & distance) before = combine(before, other);
      value = combine(value, other);
    }
    if (!spans_warps()) return carry = combine(carry, value), before;
    const T* values = shown(value) + in_first_warp();
    _Pragma("unroll 1") for (int k = 0; k < span; k += warp_step()) {
      if (in_first_warp() + k < threadIdx.x) before = combine(before, values[k]);
      carry = combine(carry, values[k]);
    }
    return before;
  }

  // These two take packs. The first ALONG lanes are elements of one row, or with none each lane has a row of its own.
  template <int ALONG, typename T, int LANES, typename Combine>
  __device__ Pack<T, LANES> reduce_packs(Pack<T, LANES> pack, Combine combine) const {
    if constexpr (ALONG == 0) return reduce(pack, Lanewise<Combine>{combine});
    FOR_LANES if (0 < l && l < ALONG) pack[0] = combine(pack[0], pack[l]);
    const T total = reduce(pack[0], combine);
    return gather<T, LANES>(&total, 0);
  }

  // Unlike `scan`, it includes each element itself.
  template <int ALONG, typename T, int LANES, typename Combine>
  __device__ Pack<T, LANES> scan_packs(Pack<T, LANES> pack, Pack<T, LANES>& carry, Combine combine) const {
    const Lanewise<Combine> lanewise{combine};
    if constexpr (ALONG == 0) return lanewise(scan(pack, carry, lanewise), pack);
    FOR_LANES if (l > 0) pack[l] = combine(pack[l - 1], pack[l]);
    const T before = scan(pack[LANES - 1], carry[0], combine);
    FOR_LANES pack[l] = combine(before, pack[l]);
    return pack;
  }
};

// What the team of a given `number` works on: the packs from `first` to before `stop`, which are one piece of a row.
// A team beyond the last is not `real`, and has no packs.
struct Share {
  bool real;
  Index row, piece, first, stop;

  __device__ Share(const Teams& teams, Index number, Index rows, Index length) : real(number < Index(teams.busy)) {
    piece = real && teams.pieces > 1 ? number / rows : 0;
    row = real ? number - piece * rows : 0;
    first = piece * Index(teams.piece_length);
    stop = real ? minimum(first + Index(teams.piece_length), length) : 0;
  }
};
