// A block brings the patch of input under a tile of positions into shared memory, with all of its channels and its
// padding. Every tap then reads that patch at a fixed offset. A transposed convolution has several phases, each of which
// has taps of its own and gives another output for each position. Pooling is like that, but its WINDOW parts have the
// same taps, and a warp takes them in turn.
//
// A block has ALONG x ACROSS warps. Each takes OCTETS octets of positions, and jobs: a phase of SLABS slabs of filters.
// SPLITS blocks share out the jobs of a tile. Filters come straight from global memory, AHEAD chunks at a time.
//
// A warp's spare positions repeat a real one, result and all, so that nothing has to be skipped.

#define INNERMOST_FIRST(axis) _Pragma("unroll") for (int axis = T::RANK - 1; axis >= 0; --axis)

template <typename T> struct Source {
  const T* address;
  bool exists;  // otherwise it is padding
};

template <class T> struct Tiled {
  using Stored = typename T::Stored;
  using Operand = typename T::Operand;
  using Position = Index[T::RANK];
  static constexpr int THREADS = 32 * T::ALONG * T::ACROSS, PER_PIECE = sizeof(Vec16) / sizeof(Stored);
  static constexpr int STRIPS = T::SLABS * T::SLAB / 16;  // the tensor cores take 16 filters at once
  static constexpr int GROUPS = divide_up(T::FILTERS, T::SLABS * T::SLAB), JOBS = T::PHASES * GROUPS;
  static constexpr int PART = 16;  // chunks that are summed apart from the others, with SUMS_IN_PARTS
  static constexpr int FIRST_PIECE = 8;  // of the patch; piece 0 holds zeros, for what fills up a phase's last chunk

  static constexpr int OWN = T::SLAB / 8, PACKS = divide_up(smaller(OWN, T::FILTERS), T::LANES);  // of a lane's filters
  using Kept = Pack<float, T::LANES>[T::SLABS][PACKS][2 * T::OCTETS];
  struct Chunk {
    Vec16 weights[2][STRIPS];
    int offset;
  };
  const Position& sizes;  // of the convolution's output
  const Vec16* filters;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_position = warp % T::ALONG * 8 * T::OCTETS;
  Position origin;
  Chunk next[T::AHEAD];

  template <class Locate, class Finish>
  static __device__ __forceinline__ void launch(const Position& sizes, const void* filters, Locate locate, Finish finish) {
    Tiled{sizes, static_cast<const Vec16*>(filters) + threadIdx.x % 32}.run(locate, finish);
  }

  template <class Locate, class Finish> __device__ __forceinline__ void run(Locate locate, Finish finish) {
    Index tile = blockIdx.x / T::SPLITS;
    INNERMOST_FIRST(axis) {
      const int extent = T::tile(axis) * T::spread(axis);
      const Index tiles = (sizes[axis] + extent - 1) / extent;
      origin[axis] = (axis ? tile % tiles : tile) * T::tile(axis);
      tile /= tiles;
    }
    int job = blockIdx.x % T::SPLITS * T::ACROSS + (T::ACROSS == 1 ? 0 : warp / T::ALONG);
    fetch(smaller(job, JOBS - 1));
    if (threadIdx.x == 0) shared_memory()[0] = {};
    if constexpr (T::WHOLE_PIECES) copy_patch(locate);
    else gather_patch(locate);
    __syncthreads();
#pragma unroll 1
    for (; job < JOBS; job += T::SPLITS * T::ACROSS) {
      Kept kept = {};
#pragma unroll 1
      for (int part = 0; part < T::WINDOW; ++part) {
        const Phase phase = phase_for(phase_of(job) + part);
        float sums[T::OCTETS][STRIPS][4] = {};
        if (phase.exists) multiply(job, phase, sums);
        const int following = part + 1 < T::WINDOW ? job : job + T::SPLITS * T::ACROSS;
        if (following < JOBS) fetch(following);
        if (phase.exists) store(job, phase, part, sums, kept, finish);
      }
      if constexpr (JOBS <= T::SPLITS * T::ACROSS) break;
    }
  }

  // On each axis: the output of the tile's first position, and the last position that has one.
  struct Phase {
    Position first;
    int last[T::RANK];
    bool exists = true;

    __device__ int position(Word number, int axis) const {
      UNROLLED(inner, T::RANK) number /= inner > axis ? T::tile(inner) : 1;
      return T::tile(axis) == 1 ? 0 : smaller(number % T::tile(axis), last[axis]);
    }
  };
  __device__ __forceinline__ Phase phase_for(Word number) const {
    Phase phase;
    INNERMOST_FIRST(axis) {
      phase.first[axis] = origin[axis] * T::spread(axis) + number % T::spread(axis);
      phase.last[axis] = minimum<Index>((sizes[axis] - 1 - phase.first[axis]) / T::spread(axis), T::tile(axis) - 1);
      phase.exists &= T::spread(axis) == 1 || phase.first[axis] < sizes[axis];
      number /= T::spread(axis);
    }
    return phase;
  }

  // Neighbouring threads read what lies together in the input.
  template <int UNROLL, class Visit> __device__ __forceinline__ void each_piece(Visit visit) const {
#pragma unroll UNROLL
    for (Word k = threadIdx.x; k < T::PATCH * T::PIECES; k += THREADS) {
      const Word place = T::CHANNELS_LAST ? k / T::PIECES : k % T::PATCH;
      const Word piece = T::CHANNELS_LAST ? k % T::PIECES : k / T::PATCH;
      Position at;
      Word rest = place;
      INNERMOST_FIRST(axis) {
        at[axis] = origin[axis] * T::stride(axis) + (axis ? rest % T::patch(axis) : rest);
        rest /= T::patch(axis);
      }
      visit(shared_memory() + FIRST_PIECE + place * T::PITCH + piece, at, piece * PER_PIECE);
    }
  }

  template <class Locate> __device__ __forceinline__ void copy_patch(Locate locate) const {
    each_piece<2>([&](Vec16* to, const Position& at, Word channel) {
      const Source<Stored> from = locate(at, channel);
      start_copy_if(from.exists, to, from.address);
      if (!from.exists) *to = {};
    });
    end_batch_of_copies();
    await_copies<0>();
    if constexpr (same<Operand, Tf32>) each_piece<4>([](Vec16* to, const Position&, Word) { *to = rounded<Operand>(*to); });
  }

  template <class Locate> __device__ __forceinline__ void gather_patch(Locate locate) const {
    each_piece<2>([&](Vec16* to, const Position& at, Word channel) {
      union {
        Stored elements[PER_PIECE];
        Vec16 piece = {};
      } gathered;
      UNROLLED(k, PER_PIECE) {
        const Source<Stored> from = locate(at, (T::PIECES == 1 ? 0 : channel) + k);
        if (from.exists) gathered.elements[k] = *from.address;
      }
      *to = rounded<Operand>(gathered.piece);
    });
  }

  static __device__ int first_chunk(int phase) { return T::PHASES == 1 ? phase * T::CHUNKS : T::first_chunks()[phase]; }
  static __device__ int phase_of(int job) { return T::PHASES == 1 ? 0 : job / GROUPS; }

  __device__ __forceinline__ void fetch(int job, int skipped = 0) {
    constexpr int SLAB_STRIPS = T::SLAB / 16;
    UNROLLED(ahead, T::AHEAD) {
      const int chunk = smaller(first_chunk(phase_of(job)) + skipped + ahead, T::CHUNKS - 1);
      const Vec16* first = filters + (job % GROUPS * T::SLABS * T::CHUNKS + chunk) * 2 * SLAB_STRIPS * 32;
      next[ahead].offset = T::offsets()[4 * chunk + lane % 4];
      UNROLLED(half, 2)
        UNROLLED(strip, STRIPS)
          next[ahead].weights[half][strip] =
              first[((strip / SLAB_STRIPS * T::CHUNKS * 2 + half) * SLAB_STRIPS + strip % SLAB_STRIPS) * 32];
    }
  }

  __device__ __forceinline__ void multiply(int job, const Phase& phase, float (&sums)[T::OCTETS][STRIPS][4]) {
    int places[T::OCTETS];
    UNROLLED(octet, T::OCTETS) {
      int place = 0;
      UNROLLED(axis, T::RANK)
        place = place * T::patch(axis) + phase.position(first_position + 8 * octet + lane / 4, axis) * T::stride(axis) +
                (T::WINDOW > 1 ? int(phase.first[axis] % T::spread(axis)) * T::step(axis) : 0);
      places[octet] = pinned((FIRST_PIECE + place * T::PITCH) * sizeof(Vec16));
    }
    const auto add = [&](const Chunk& chunk) {
      UNROLLED(octet, T::OCTETS) {
        const int place = T::RAGGED ? larger(places[octet] + chunk.offset, 0) : places[octet] + chunk.offset;
        const Vec16 operand = *reinterpret_cast<const Vec16*>(reinterpret_cast<const char*>(shared_memory()) + place);
        UNROLLED(half, 2)
          UNROLLED(strip, STRIPS)
            multiply_add<Operand>(sums[octet][strip], chunk.weights[half][strip], operand[2 * half], operand[2 * half + 1]);
      }
    };
    const int chunks = first_chunk(phase_of(job) + 1) - first_chunk(phase_of(job));
    int done = 0;
    float earlier[T::OCTETS][STRIPS][4] = {};  // a long sum in one piece would drift by more than f32 may
    if constexpr (T::MOST_CHUNKS > T::AHEAD) {
#pragma unroll 1
      while (done + T::AHEAD < chunks) {
        Chunk current[T::AHEAD];
        UNROLLED(ahead, T::AHEAD) current[ahead] = next[ahead];
        fetch(job, done += T::AHEAD);
        UNROLLED(ahead, T::AHEAD) add(current[ahead]);
        if (T::SUMS_IN_PARTS && done % PART == 0) move_sums(sums, earlier);
      }
    }
    UNROLLED(ahead, T::AHEAD) {
      if (done + ahead < chunks) add(next[ahead]);
    }
    if (T::SUMS_IN_PARTS) move_sums(earlier, sums);
  }

  static __device__ __forceinline__ void move_sums(float (&from)[T::OCTETS][STRIPS][4], float (&to)[T::OCTETS][STRIPS][4]) {
    UNROLLED(octet, T::OCTETS)
      UNROLLED(strip, STRIPS)
        UNROLLED(k, 4) to[octet][strip][k] += from[octet][strip][k], from[octet][strip][k] = 0;
  }

  // The filters of a slab were shuffled at load, so that a lane now holds neighbouring ones.
  template <class Finish>
  __device__ __forceinline__ void store(int job, const Phase& phase, int part, const float (&sums)[T::OCTETS][STRIPS][4],
                                        Kept& kept, Finish finish) const {
    UNROLLED(slab, T::SLABS)
      UNROLLED(pack, PACKS) {
        const int filter = (job % GROUPS * T::SLABS + slab) * T::SLAB + lane / 4 * OWN + pack * T::LANES;
        if (T::FILTERS % T::SLAB != 0 && filter >= T::FILTERS) continue;
        UNROLLED(k, 2 * T::OCTETS) {
          const int number = first_position + 8 * (k / 2) + 2 * (lane % 4) + k % 2;
          Position at;
          UNROLLED(axis, T::RANK) at[axis] = phase.first[axis] + phase.position(number, axis) * T::spread(axis);
          Pack<float, T::LANES> own;
          UNROLLED(l, T::LANES) {
            const int row = slab * OWN + pack * T::LANES + l;
            own[l] = sums[k / 2][row / 2][row % 2 * 2 + k % 2];
          }
          finish(at, filter, own, kept[slab][pack][k], part);
        }
      }
  }
};
