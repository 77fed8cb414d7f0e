// Who computes what.
//
// A team of BLOCKS blocks runs one direction for some rows of the batch, and holds that direction's weights.
// Units go in octets, and rows in tiles of ROWS. A block has GROUPS groups of warps, each with OCTETS octets.
// The SPLIT warps of a group divide the depth of each product, and then share out the jobs: an octet of a tile each.
// In a job, lane 4 * u + r has unit u of rows r and r + 4, with all of their gates and states.
// A WGMMA schedule has the parts in wide.cuh.
// A step takes ROUNDS rounds of TILES tiles, so that one round's operands travel while another's are multiplied.

#define PRODUCTS_OF(number, STAGE) UNROLLED(number, L::Cell::PRODUCTS) if (L::Cell::product(number).stage == STAGE)

enum class SyncScope { BLOCK, CLUSTER, CARD };

template <class Cell> struct Arguments {
  int64 steps, batch, rows_per_team, first_team;
  Vec16* mailbox;
  Tensor tensors[Cell::DIRECTIONS][Cell::TENSORS];  // the step_inputs, the gates, the output, any lengths, and the rest
};

template <class C, class S> struct Layout : S {
  using Cell = C;
  using Operand = typename C::Operand;
  using Stored = typename C::Stored;

  static constexpr int WARPS = S::GROUPS * S::SPLIT;
  static constexpr int JOBS = divide_up(S::TILES * S::OCTETS, S::SPLIT);  // of a warp, in a round
  static constexpr int OWN_ROWS = S::ROWS / 4, ROUND_ROWS = S::TILES * S::ROWS;
  static constexpr int PER_PIECE = sizeof(Vec16) / sizeof(Operand);
  static constexpr int OCTET_PIECES = 8 / PER_PIECE;
  static constexpr int TEAM_UNITS = 8 * S::BLOCKS * S::GROUPS * S::OCTETS, TEAM_PIECES = TEAM_UNITS / PER_PIECE;

  using Operands = float[larger(C::PRODUCTS, 1)][OWN_ROWS];  // what a lane has of a job's

  // A chunk is four pieces of depth, one for each lane of a row. Across the card, the widest operand is awaited from
  // every block, so that none can fall behind.
  static __device__ constexpr int chunks(int product) {
    const int width = S::SCOPE == SyncScope::CARD && product == C::WIDEST ? C::UNITS : C::product(product).width;
    return divide_up(width, 4 * PER_PIECE * S::SPLIT);
  }
  // A strip is one gate of one octet. The tensor cores take two at once.
  static __device__ constexpr int strip_pairs(int product) {
    return divide_up(C::product(product).gates * S::OCTETS, 2);
  }
  static __device__ constexpr int fragments_before(int product) {
    return product ? fragments_before(product - 1) + 2 * chunks(product - 1) * strip_pairs(product - 1) : 0;
  }

  template <int P> static __device__ int fragment(int depth, int pair) {
    constexpr int FIRST = fragments_before(P);
    return FIRST + depth * strip_pairs(P) + pair;
  }
  static __device__ constexpr int products_in(int stage, int end = C::PRODUCTS) {
    return end ? products_in(stage, end - 1) + (C::product(end - 1).stage == stage) : 0;
  }
  // Counts the gates of a stage, before a product.
  static __device__ constexpr int gates_in(int stage, int end = C::PRODUCTS) {
    return end ? gates_in(stage, end - 1) + (C::product(end - 1).stage == stage) * C::product(end - 1).gates : 0;
  }

  static constexpr int MOST_CHUNKS = divide_up(C::UNITS, 4 * PER_PIECE * S::SPLIT);
  static constexpr int TILE_PIECES = 8 * larger(TEAM_PIECES, 4 * S::SPLIT * MOST_CHUNKS);
  static constexpr int STEP_PIECES = S::ROUNDS * C::PRODUCTS * S::TILES * TILE_PIECES;

  // Where operands lie among those of a step. The exclusive-or spreads a warp's reads over the banks.
  static __device__ int start(int round, int product) {
    return (round * C::PRODUCTS + product) * S::TILES * TILE_PIECES;
  }
  // In two buffers, which steps use in turn.
  static __device__ int buffered(int step, int round, int product) {
    return (step & 1) * STEP_PIECES + start(round, product);
  }
  static __device__ int position(int tile, int piece, int row) {
    return tile * TILE_PIECES + 8 * piece + (row ^ (piece & 3));
  }
  static __device__ Operand* element(Vec16* piece, int unit) {
    return reinterpret_cast<Operand*>(piece) + unit % PER_PIECE;
  }
};

struct Job {
  bool exists;
  int tile, octet;
};

template <class L> struct Thread {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, block = blockIdx.x % L::BLOCKS;
  const int unit = lane / 4, row = lane % 4;
  const int group = L::GROUPS == 1 ? 0 : L::SPLIT == 1 ? warp : warp % L::GROUPS;
  const int split = L::SPLIT == 1 ? 0 : warp / L::GROUPS;
  const int first_octet = (block * L::GROUPS + group) * L::OCTETS;
  int direction, rows;
  int64 first_row;

  __device__ Thread(const Arguments<typename L::Cell>& arguments) {
    const int team = arguments.first_team + blockIdx.x / L::BLOCKS;
    direction = L::Cell::DIRECTIONS == 1 ? 0 : team % L::Cell::DIRECTIONS;
    first_row = team / L::Cell::DIRECTIONS * arguments.rows_per_team;
    rows = minimum(arguments.rows_per_team, arguments.batch - first_row);
  }

  __device__ Job job(int k) const {
    const int number = split + k * L::SPLIT;
    return {(k + 1) * L::SPLIT <= L::TILES * L::OCTETS || number < L::TILES * L::OCTETS,
            L::TILES == 1 ? 0 : number / L::OCTETS, first_octet + number % L::OCTETS};
  }

  __device__ int64 batch_row(int round, int tile, int row) const {
    return first_row + round * L::ROUND_ROWS + tile * L::ROWS + row;
  }
  // The team's rows from this one of the first round on.
  __device__ int rows_from(int tile, int row) const { return rows - tile * L::ROWS - row; }

  // What this lane first gives to the tensor cores, so that their results land as described above.
  __device__ int operand_row() const { return lane / 8 + (lane & 4); }
  __device__ int operand_piece(int product) const { return 4 * split * L::chunks(product) + lane % 4; }
  __device__ int operand_position(int product) const { return L::position(0, operand_piece(product), operand_row()); }

  // Of this lane's row in a strip. Rows are padded with zeros to whole pieces.
  template <int P> __device__ const Vec16* weights_at(const Tensor* tensors, int strip, int piece) const {
    using Cell = typename L::Cell;
    constexpr Product PRODUCT = Cell::product(P);
    const int gate = Cell::STEP_INPUTS + PRODUCT.first_gate + strip % PRODUCT.gates, octet = strip / PRODUCT.gates;
    const int own = Cell::width(gate) == 1 ? 0 : 8 * (first_octet + octet) + unit;
    if (octet >= L::OCTETS || own >= Cell::width(gate) || piece * L::PER_PIECE >= PRODUCT.width) return nullptr;
    return static_cast<const Vec16*>(tensors[gate].data) + (own * int(tensors[gate].row / L::PER_PIECE) + piece);
  }
  template <int P> __device__ Vec16 weights(const Tensor* tensors, int strip, int piece) const {
    const Vec16* from = weights_at<P>(tensors, strip, piece);
    return from ? rounded<typename L::Operand>(*from) : Vec16{};
  }
  template <int P> __device__ Word weights(const Tensor* tensors, int strip, int piece, int word) const {
    const Vec16* from = weights_at<P>(tensors, strip, piece);
    return from ? rounded<typename L::Operand>(Vec16{(*from)[word]})[0] : 0;
  }
};
