// Who computes what in a resident kernel that multiplies on the tensor cores. It is a persistent kernel, which runs every
// time step of a recurrent layer with the recurrent weights held in registers and shared memory. Read team.cuh first,
// and recurrence.cuh next.
//
// A unit is one hidden unit. A product multiplies an operand, such as the state h, by the matrices of one or more gates.
// Its depth is the GEMM's K, the operand's width.
//
// Units go in octets of 8, and rows in tiles of ROWS. A block has GROUPS groups of warps, each with OCTETS octets.
// The SPLIT warps of a group divide the depth of each product (split-K), and then share out the jobs: an octet of a
// tile each. In a job, lane 4 * u + r has unit u of rows r and r + 4, with all of their gates and states.
// A step takes ROUNDS rounds of TILES tiles, so that one round's operands travel while another's are multiplied.
//
// source.py generates those numbers as a `Schedule`, and with them:
//   SCOPE       how far a team reaches, which decides its exchange (exchange.cuh)
//   WGMMA       whether warpgroups multiply by wgmma (wgmma.cuh), rather than warps by mma (products.cuh)
//   OCTET_STRIDE  the distance between a group's octets: 1, or the team's groups, which then take them in turn
//   HELD        how many fragments of weights a thread keeps in registers
//   RING_STEPS  how many steps of inputs are buffered in shared memory (step_inputs.cuh)
//   SLOTS       how many steps of operands the mailbox of a team across the card holds

// A loop over the numbers of one stage's products.
#define PRODUCTS_OF(number, STAGE) UNROLLED(number, L::Cell::PRODUCTS) if (L::Cell::product(number).stage == STAGE)

// What a team is: one block, a thread block cluster, or blocks anywhere on the card.
enum class SyncScope { BLOCK, CLUSTER, CARD };

// A cell and a schedule, and the sizes and positions that follow from them. Every other template takes it as `L`.
template <class C, class S> struct Layout : S {
  using Cell = C;
  using Operand = typename C::Operand;
  using Stored = typename C::Stored;

  static constexpr int JOBS = ceil_div(S::TILES * S::OCTETS, S::SPLIT);  // of a warp, in a round
  static constexpr int OWN_ROWS = S::ROWS / 4, ROUND_ROWS = S::TILES * S::ROWS;
  static constexpr int PER_VECTOR = sizeof(Vec16) / sizeof(Operand);
  static constexpr int OCTET_VECTORS = 8 / PER_VECTOR;
  static constexpr int TEAM_UNITS = 8 * S::BLOCKS * S::GROUPS * S::OCTETS, TEAM_VECTORS = TEAM_UNITS / PER_VECTOR;

  static constexpr int KINDS = C::MATRICES < C::PRODUCTS ? 2 : 1;  // of what is sent: operands, and any partials
  static constexpr int PARTIALS = ceil_div(TEAM_UNITS, 64);  // that a lane merges, of a row's statistic

  using Partials = Vec16[OWN_ROWS][PARTIALS];
  // What a lane has to send for each product and row of a job: its unit of an operand, or its octet's partial.
  struct Operands {
    float units[larger(C::PRODUCTS, 1)][OWN_ROWS];
    Vec16 partials[larger(C::PRODUCTS, 1)][OWN_ROWS];
  };

  // The chunks of a product that one warp multiplies. A chunk is four vectors of depth, one for each lane of a row.
  // Across the card, the widest operand is awaited from every block, so that none can fall behind.
  static __device__ constexpr int chunks(int product) {
    const int width = S::SCOPE == SyncScope::CARD && product == C::WIDEST ? C::UNITS : C::product(product).depth;
    return ceil_div(width, 4 * PER_VECTOR * S::SPLIT);
  }
  // How many of a group's octets have rows of a product's matrices.
  static __device__ constexpr int octets_in(int product) {
    return S::OCTET_STRIDE == 1 ? S::OCTETS : ceil_div(C::product(product).rows, 8 * S::OCTET_STRIDE);
  }
  // A strip is the 8 weight rows of one gate of one octet. An mma takes a pair of them at once.
  static __device__ constexpr int strip_pairs(int product) {
    return ceil_div(C::product(product).gates * octets_in(product), 2);
  }
  // A fragment is a lane's weights for one mma: a pair of strips, half a chunk deep. They are numbered through all
  // products.
  static __device__ constexpr int fragments_before(int product) {
    return product ? fragments_before(product - 1) + 2 * chunks(product - 1) * strip_pairs(product - 1) : 0;
  }

  // The number of a fragment of product P. `depth` counts half chunks.
  template <int P> static __device__ int fragment(int depth, int pair) {
    constexpr int FIRST = fragments_before(P);
    return FIRST + depth * strip_pairs(P) + pair;
  }
  // How many products a stage has, among those before product `end`.
  static __device__ constexpr int products_in(int stage, int end = C::PRODUCTS) {
    return end ? products_in(stage, end - 1) + (C::product(end - 1).stage == stage) : 0;
  }
  // How many gates a stage has, in the products before `end`.
  static __device__ constexpr int gates_in(int stage, int end = C::PRODUCTS) {
    return end ? gates_in(stage, end - 1) + (C::product(end - 1).stage == stage) * C::product(end - 1).gates : 0;
  }

  static constexpr int MOST_CHUNKS = ceil_div(C::UNITS, 4 * PER_VECTOR * S::SPLIT);
  static constexpr int TILE_VECTORS = 8 * larger(TEAM_VECTORS, 4 * S::SPLIT * MOST_CHUNKS);
  static constexpr int STEP_VECTORS = S::ROUNDS * C::PRODUCTS * S::TILES * TILE_VECTORS;

  // Where a round's operand for a product starts among those of a step, in vectors.
  static __device__ int start(int round, int product) {
    return (round * C::PRODUCTS + product) * S::TILES * TILE_VECTORS;
  }
  // The same, with double buffering: steps use two buffers in turn.
  static __device__ int buffered(int step, int round, int product) {
    return (step & 1) * STEP_VECTORS + start(round, product);
  }
  // Where a vector of a row lies within an operand. The exclusive-or is a swizzle, against bank conflicts.
  static __device__ int position(int tile, int vector, int row) {
    return tile * TILE_VECTORS + 8 * vector + (row ^ (vector & 3));
  }
  // The same for an octet's partial of a statistic. Those that a warp reads at once lie side by side. If an octet is
  // two vectors, the second is sent only so that every product takes as many bytes.
  static __device__ int partial_position(int tile, int octet, int row, int vector = 0) {
    return tile * TILE_VECTORS + (2 * vector + row / 4) * (TEAM_UNITS / 2) + 4 * octet + row % 4;
  }
  // A unit's place in the vector that holds it.
  static __device__ Operand* element(Vec16* vector, int unit) {
    return reinterpret_cast<Operand*>(vector) + unit % PER_VECTOR;
  }
};

// An octet of units for a tile of rows. A warp's last job may not exist, if they do not share out evenly.
struct Job {
  bool exists;
  int tile, octet;
};

// The calling thread's place in the layout.
template <class L> struct Thread : Team<L> {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int unit = lane / 4, row = lane % 4;
  const int group = L::GROUPS == 1 ? 0 : L::SPLIT == 1 ? warp : warp % L::GROUPS;
  const int split = L::SPLIT == 1 ? 0 : warp / L::GROUPS;
  const int first_octet = (this->block * L::GROUPS + group) * (L::OCTET_STRIDE == 1 ? L::OCTETS : 1);

  __device__ __forceinline__ Thread(const Arguments<typename L::Cell>& arguments) : Team<L>(arguments) {}

  // This warp's job number `k`.
  __device__ Job job(int k) const {
    const int number = split + k * L::SPLIT;
    return {(k + 1) * L::SPLIT <= L::TILES * L::OCTETS || number < L::TILES * L::OCTETS,
            L::TILES == 1 ? 0 : number / L::OCTETS, first_octet + number % L::OCTETS * L::OCTET_STRIDE};
  }

  // The team's number for this lane's row `j`, in job `k` of a round.
  __device__ int row_number(int round, int k, int j) const {
    return round * L::ROUND_ROWS + (job(k).exists ? job(k).tile * L::ROWS : 0) + row + 4 * j;
  }
  // How many of the team's rows there are from this row of the first round on. The row exists if that is positive.
  __device__ int rows_from(int tile, int row) const { return this->rows - tile * L::ROWS - row; }

  // The row and first vector of an operand that this lane gives to mma, so that the results land as described above.
  __device__ int operand_row() const { return lane / 8 + (lane & 4); }
  __device__ int operand_vector(int product) const { return 4 * split * L::chunks(product) + lane % 4; }
  __device__ int operand_position(int product) const {
    const Product p = L::Cell::product(product);
    if (p.fold != Fold::NONE) return L::partial_position(0, unit, row);
    const int skipped = p.block ? 8 * first_octet / p.block % (p.width / p.depth) * p.depth : 0;
    return L::position(0, skipped / L::PER_VECTOR + operand_vector(product), operand_row());
  }
  // Whether this lane has a partial number `i` to merge, and how far that is from its first for row `j` of job `k`.
  __device__ bool has_partial(int i) const { return 64 * i + 64 <= L::TEAM_UNITS || 64 * i + 8 * unit < L::TEAM_UNITS; }
  __device__ int partial_offset(int k, int j, int i) const { return L::partial_position(job(k).tile, 8 * i, 4 * j); }

  // The address of a vector of this lane's weight row in a strip, or null beyond the matrix. Rows are padded with zeros
  // to whole vectors.
  template <int P> __device__ const Vec16* weights_at(const Tensor* tensors, int strip, int vector) const {
    using Cell = typename L::Cell;
    constexpr Product PRODUCT = Cell::product(P);
    const int gate = Cell::STEP_INPUTS + PRODUCT.first_gate + strip % PRODUCT.gates, octet = strip / PRODUCT.gates;
    const int own = Cell::width(gate) == 1 ? 0 : 8 * (first_octet + octet * L::OCTET_STRIDE) + unit;
    if (octet >= L::octets_in(P) || own >= Cell::width(gate) || vector * L::PER_VECTOR >= PRODUCT.depth) return nullptr;
    return static_cast<const Vec16*>(tensors[gate].data) + (own * int(tensors[gate].row / L::PER_VECTOR) + vector);
  }
  // That vector, or one word of it, rounded for the tensor cores. Beyond the matrix it is zero.
  template <int P> __device__ Vec16 weights(const Tensor* tensors, int strip, int vector) const {
    const Vec16* from = weights_at<P>(tensors, strip, vector);
    return from ? rounded<typename L::Operand>(*from) : Vec16{};
  }
  template <int P> __device__ Word weights(const Tensor* tensors, int strip, int vector, int word) const {
    const Vec16* from = weights_at<P>(tensors, strip, vector);
    return from ? rounded<typename L::Operand>(Vec16{(*from)[word]})[0] : 0;
  }
};
