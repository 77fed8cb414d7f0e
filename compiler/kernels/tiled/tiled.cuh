// A tiled kernel: a convolution as an implicit GEMM on the tensor cores (mma.sync), with a fused epilogue. The GEMM's M
// is the filters, its N the output positions, and its K, or depth, the taps times the channels.
//
// A block brings the patch of input under a tile of positions into shared memory, with all of its channels and its
// padding. Every tap then reads that patch at a fixed offset, so there is no im2col matrix. A transposed convolution
// has several phases, each of which has taps of its own and gives another output for each position. Pooling is like
// that, but the POOL_SIZE outputs of a window have the same taps, and a warp takes them in turn.
//
// An octet is 8 positions, a slab is SLAB filters, and a chunk is four vectors of depth.
// A block has ALONG x ACROSS warps. Each takes OCTETS octets of positions, and jobs: a phase of SLABS slabs of filters.
// SPLITS blocks share out the jobs of a tile. Filters come straight from global memory, AHEAD chunks at a time. They
// were packed at load in the order of mma's fragments (stencil.py), so there is no ldmatrix.
//
// Each of GROUPS groups is a convolution of its own, with blocks of its own. So no NaN passes from one to another.
//
// A warp's spare positions repeat a real one, result and all, so that nothing has to be skipped.
//
// source.py generates those numbers as `T`, and with them:
//   tile, patch      on each of the RANK axes, the batch first: the positions of a tile, and the inputs under it
//   spread           the outputs that a position gives along an axis, through phases or pooling
//   stride, step     the distance in the input from one position to the next, and between two outputs that are pooled
//   PATCH, VECTORS   the inputs of a patch, and the vectors of channels that each has
//   PITCH            the vectors from one input to the next in shared memory
//   MASK, mask       the elements of the epilogue's mask that a tile has, if there is one: in all, and on each axis
//   WHOLE_VECTORS    whether the input can be copied by aligned vectors
//   first_chunks     where each phase starts among all CHUNKS chunks
//   offsets          for each vector of depth, its distance in bytes from a position's first input
//   RAGGED           whether some phase leaves part of its last chunk empty
//   LANES            how many neighbouring filters the epilogue takes at once

#define INNERMOST_FIRST(axis) _Pragma("unroll") for (int axis = T::RANK - 1; axis >= 0; --axis)

// Where an element of the input lies in global memory.
template <typename T> struct Source {
  const T* address;
  bool exists;  // otherwise it is padding
};

// One thread's part in computing a tile.
template <class T> struct Tiled {
  using Stored = typename T::Stored;
  using Operand = typename T::Operand;
  using Position = Index[T::RANK];
  static constexpr int THREADS = 32 * T::ALONG * T::ACROSS, PER_VECTOR = sizeof(Vec16) / sizeof(Stored);
  static constexpr int STRIPS = T::SLABS * T::SLAB / 16;  // the tensor cores take 16 filters at once
  static constexpr int PHASE_JOBS = ceil_div(T::FILTERS, T::SLABS * T::SLAB), JOBS = T::PHASES * PHASE_JOBS;
  static constexpr int PART = 16;  // chunks that are summed apart from the others, with SUMS_IN_PARTS
  static constexpr int FIRST_VECTOR = 8;  // of the patch; vector 0 holds zeros, for what fills up a phase's last chunk

  static constexpr int OWN = T::SLAB / 8, PACKS = ceil_div(smaller(OWN, T::FILTERS), T::LANES);  // of a lane's filters
  using Pooled = Pack<float, T::LANES>[T::SLABS][PACKS][2 * T::OCTETS];  // the pooling so far
  // A lane's filters for one chunk, and the offset in the patch of the input that they multiply.
  struct Chunk {
    Vec16 weights[2][STRIPS];
    int offset;
  };
  const Position& sizes;  // of the convolution's output
  const Vec16* filters;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_position = warp % T::ALONG * 8 * T::OCTETS;
  Position origin;  // the tile's first position
  Chunk next[T::AHEAD];

  // The body of the kernel. kernel.py generates its functions. `locate(at, channel)` gives the Source of an input.
  // `epilogue(at, filter, sums, pooled, pool_index)` finishes the sums of LANES filters at one output, and stores them.
  // `is_kept(at)` is false where the epilogue masks an output.
  template <class Locate, class Epilogue, class IsKept>
  static __device__ __forceinline__ void launch(const Position& sizes, const void* filters, Locate locate,
                                                Epilogue epilogue, IsKept is_kept) {
    Tiled{sizes, static_cast<const Vec16*>(filters) + threadIdx.x % 32}.run(locate, epilogue, is_kept);
  }

  template <class Locate, class Epilogue, class IsKept>
  __device__ __forceinline__ void run(Locate locate, Epilogue epilogue, IsKept is_kept) {
    const Word block = blockIdx.x / T::GROUPS;  // neighbouring blocks take the groups of a tile, which share cache lines
    Word tile = block / T::SPLITS;
    INNERMOST_FIRST(axis) {
      const int extent = T::tile(axis) * T::spread(axis);
      const Word tiles = (sizes[axis] + extent - 1) / extent;
      origin[axis] = Index(axis ? tile % tiles : tile) * T::tile(axis);
      tile /= tiles;
    }
    int job = block % T::SPLITS * T::ACROSS + (T::ACROSS == 1 ? 0 : warp / T::ALONG);
    fetch_filters(smaller(job, JOBS - 1));
    if (threadIdx.x == 0) shared_memory()[0] = {};
    const bool needs_sums = T::MASK == 0 || keeps_any(is_kept);
    if (needs_sums) {
      if constexpr (T::WHOLE_VECTORS) copy_patch(locate);
      else gather_patch(locate);
    }
    __syncthreads();
#pragma unroll 1
    for (; job < JOBS; job += T::SPLITS * T::ACROSS) {
      Pooled pooled = {};
#pragma unroll 1
      for (int pool_index = 0; pool_index < T::POOL_SIZE; ++pool_index) {
        const Phase phase = phase_for(phase_of(job) + pool_index);
        float sums[T::OCTETS][STRIPS][4] = {};
        if (phase.exists && needs_sums) multiply(job, phase, sums);
        const int following = pool_index + 1 < T::POOL_SIZE ? job : job + T::SPLITS * T::ACROSS;
        if (following < JOBS) fetch_filters(following);
        if (phase.exists) run_epilogue(job, phase, pool_index, sums, pooled, epilogue);
      }
      if constexpr (JOBS <= T::SPLITS * T::ACROSS) break;
    }
  }

  // Whether the mask keeps any output of this tile. Every warp finds out for itself, which takes no barrier.
  template <class IsKept> __device__ __forceinline__ bool keeps_any(IsKept is_kept) const {
    bool any = false;
    UNROLLED(round, ceil_div(T::MASK, 32)) {
      Position at;
      Word rest = 32 * round + lane;
      INNERMOST_FIRST(axis) {
        at[axis] = minimum<Index>(origin[axis] * T::spread(axis) + rest % T::mask(axis) * T::pool(axis), sizes[axis] - 1);
        rest /= T::mask(axis);
      }
      any |= is_kept(at);
    }
    return __any_sync(~0u, any);
  }

  // One phase of this tile. On each axis: the output of the tile's first position, and the last position with one.
  struct Phase {
    Position first;
    int last[T::RANK];
    bool exists = true;

    // Where the tile's position `number` lies on an axis.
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

  // Visits this thread's share of the patch: each vector's place in shared memory, input position and first channel.
  // Neighbouring threads read what lies together in the input, so that loads coalesce.
  template <int UNROLL, class Visit> __device__ __forceinline__ void each_vector(Visit visit) const {
    // A thread takes both of just two vectors, so that the compiler knows each channel. They may be unfolded taps.
    constexpr int OWN = !T::CHANNELS_LAST && T::VECTORS == 2 ? 2 : 1;
#pragma unroll(ceil_div(UNROLL, OWN))
    for (Word k = threadIdx.x; k < T::PATCH * T::VECTORS / OWN; k += THREADS) {
      const Word place = T::CHANNELS_LAST ? k / T::VECTORS : k % T::PATCH;
      const Word first = T::VECTORS == OWN ? 0 : T::CHANNELS_LAST ? k % T::VECTORS : k / T::PATCH;
      Position at;
      Word rest = place;
      INNERMOST_FIRST(axis) {
        at[axis] = origin[axis] * T::stride(axis) + (axis ? rest % T::patch(axis) : rest);
        rest /= T::patch(axis);
      }
      UNROLLED(own, OWN)
        visit(shared_memory() + FIRST_VECTOR + place * T::PITCH + first + own, at, (first + own) * PER_VECTOR);
    }
  }

  // Loads the patch by cp.async, a vector at a time.
  template <class Locate> __device__ __forceinline__ void copy_patch(Locate locate) const {
    each_vector<2>([&](Vec16* to, const Position& at, Word channel) {
      const Source<Stored> from = locate(at, channel);
      cp_async_if(from.exists, to, from.address);
      if (!from.exists) *to = {};
    });
    cp_async_commit();
    cp_async_wait<0>();
    if constexpr (same<Operand, Tf32>)
      each_vector<4>([](Vec16* to, const Position&, Word) { *to = rounded<Operand>(*to); });
  }

  // Loads the patch an element at a time, which serves any layout.
  template <class Locate> __device__ __forceinline__ void gather_patch(Locate locate) const {
    each_vector<2>([&](Vec16* to, const Position& at, Word channel) {
      union {
        Stored elements[PER_VECTOR];
        Vec16 vector = {};
      } gathered;
      UNROLLED(k, PER_VECTOR) {
        const Source<Stored> from = locate(at, channel + k);
        if (from.exists) gathered.elements[k] = *from.address;
      }
      *to = rounded<Operand>(gathered.vector);
    });
  }

  static __device__ int first_chunk(int phase) { return T::PHASES == 1 ? phase * T::CHUNKS : T::first_chunks()[phase]; }
  static __device__ int phase_of(int job) { return T::PHASES == 1 ? 0 : job / PHASE_JOBS; }

  // Prefetches into `next` the AHEAD chunks of a job that follow its first `skipped`.
  __device__ __forceinline__ void fetch_filters(int job, int skipped = 0) {
    constexpr int SLAB_STRIPS = T::SLAB / 16;
    UNROLLED(ahead, T::AHEAD) {
      const int chunk = smaller(first_chunk(phase_of(job)) + skipped + ahead, T::CHUNKS - 1);
      const Vec16* first = filters + (job % PHASE_JOBS * T::SLABS * T::CHUNKS + chunk) * 2 * SLAB_STRIPS * 32;
      next[ahead].offset = T::offsets()[4 * chunk + lane % 4];
      UNROLLED(half, 2)
        UNROLLED(strip, STRIPS)
          next[ahead].weights[half][strip] =
              first[((strip / SLAB_STRIPS * T::CHUNKS * 2 + half) * SLAB_STRIPS + strip % SLAB_STRIPS) * 32];
    }
  }

  // The GEMM's main loop, over a job's chunks. The first of them must be in `next` already.
  __device__ __forceinline__ void multiply(int job, const Phase& phase, float (&sums)[T::OCTETS][STRIPS][4]) {
    int places[T::OCTETS];
    UNROLLED(octet, T::OCTETS) {
      int place = 0;
      UNROLLED(axis, T::RANK)
        place = place * T::patch(axis) + phase.position(first_position + 8 * octet + lane / 4, axis) * T::stride(axis) +
                (T::POOL_SIZE > 1 ? int(phase.first[axis] % T::spread(axis)) * T::step(axis) : 0);
      places[octet] = pinned((FIRST_VECTOR + place * T::PITCH) * sizeof(Vec16));
    }
    const auto add = [&](const Chunk& chunk) {
      UNROLLED(octet, T::OCTETS) {
        const int place = T::RAGGED ? larger(places[octet] + chunk.offset, 0) : places[octet] + chunk.offset;
        const Vec16 operand = *reinterpret_cast<const Vec16*>(reinterpret_cast<const char*>(shared_memory()) + place);
        UNROLLED(half, 2)
          UNROLLED(strip, STRIPS)
            mma_sync<Operand>(sums[octet][strip], chunk.weights[half][strip], operand[2 * half], operand[2 * half + 1]);
      }
    };
    const int chunks = first_chunk(phase_of(job) + 1) - first_chunk(phase_of(job));
    int done = 0;
    float earlier[T::OCTETS][STRIPS][4] = {};  // one long running sum would drift by more than f32 may
    if constexpr (T::MOST_CHUNKS > T::AHEAD) {
#pragma unroll 1
      while (done + T::AHEAD < chunks) {
        Chunk current[T::AHEAD];
        UNROLLED(ahead, T::AHEAD) current[ahead] = next[ahead];
        fetch_filters(job, done += T::AHEAD);
        UNROLLED(ahead, T::AHEAD) add(current[ahead]);
        if (T::SUMS_IN_PARTS && done % PART == 0) move_sums(sums, earlier);
      }
    }
    UNROLLED(ahead, T::AHEAD) {
      if (done + ahead < chunks) add(next[ahead]);
    }
    if (T::SUMS_IN_PARTS) move_sums(earlier, sums);
  }

  // Adds `from` to `to`, and clears it.
  static __device__ __forceinline__ void move_sums(float (&from)[T::OCTETS][STRIPS][4],
                                                   float (&to)[T::OCTETS][STRIPS][4]) {
    UNROLLED(octet, T::OCTETS)
      UNROLLED(strip, STRIPS)
        UNROLLED(k, 4) to[octet][strip][k] += from[octet][strip][k], from[octet][strip][k] = 0;
  }

  // Hands each of this lane's sums to the epilogue, with its output position and filter. The filters of a slab were
  // shuffled at load, so that a lane holds neighbouring ones.
  template <class Epilogue>
  __device__ __forceinline__ void run_epilogue(int job, const Phase& phase, int pool_index,
                                               const float (&sums)[T::OCTETS][STRIPS][4], Pooled& pooled,
                                               Epilogue epilogue) const {
    UNROLLED(slab, T::SLABS)
      UNROLLED(pack, PACKS) {
        const int filter = (job % PHASE_JOBS * T::SLABS + slab) * T::SLAB + lane / 4 * OWN + pack * T::LANES;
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
          epilogue(at, filter, own, pooled[slab][pack][k], pool_index);
        }
      }
  }
};
