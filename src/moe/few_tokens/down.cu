// The second of the two kernels: from the activations of a token's choices to their weighted sum.
// It rounds and adds as `grouped_gemm` and `moe_combine` would.
#include "moe/few_tokens/piece_kernel.cuh"

namespace octile::detail {
namespace {

class DownJob {
 public:
  /// The first kernel lets this one start only when all before it have ended.
  static constexpr bool kNeedsOnlyTokensFromPrevious = true;

  OCTILE_DEVICE explicit DownJob(const PieceParams& params)
      : params_(params),
        lane_expert_(lane_index() < params.topk.top_k ? params.topk.expert(choice(lane_index()))
                                                      : -1) {}

  /// All lanes call this.
  [[nodiscard]] OCTILE_DEVICE Piece piece(int slot) const {
    return {__shfl_sync(kAllLanes, lane_expert_, slot), choice(slot), first_col(), first_col(),
            lesser(params_.combination.hidden - first_col(), int{kPieceCols})};
  }

  OCTILE_DEVICE static TokenBlock read_token(const PieceParams& params, int row, int k_block,
                                             int k) {
    return TokenBlock::copied(params.tokens, row, k_block, k);
  }

  OCTILE_DEVICE void finish() const {
    const Combination& job = params_.combination;
    const float lane_weight = lane_expert_ >= 0 ? job.weights.load(0, token(), lane_index()) : 0.0F;
    int cols[2];
    float residuals[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      cols[i] = lesser(first_col() + Inbox::own_col(i), job.hidden - 1);
      residuals[i] = job.residual.load_or(-0.0F, 0, token(), cols[i]);  // which adds nothing
    }
    wait_for_previous_kernel();  // which may be reading the output's memory

    const auto place_of = [&](int slot, int i) { return int2{piece(slot).expert, cols[i]}; };
    Inbox inbox(params_);
    inbox.wait_until_full(place_of);
    float totals[2] = {};
    add_choices(inbox, lane_weight, totals);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first_col() + Inbox::own_col(i) < job.hidden)
        job.output.store(0, token(), cols[i], totals[i] + residuals[i]);
    }
  }

 private:
  OCTILE_DEVICE static int token() { return static_cast<int>(blockIdx.y); }
  OCTILE_DEVICE static int first_col() { return static_cast<int>(blockIdx.z) * kPieceCols; }
  [[nodiscard]] OCTILE_DEVICE int choice(int slot) const {
    return token() * params_.topk.top_k + slot;
  }

  OCTILE_DEVICE void add_choices(const Inbox& inbox, float lane_weight, float (&totals)[2]) const {
    const bool rounds = params_.combination.input.dtype == DType::kBFloat16;
    const unsigned is_kept = __ballot_sync(kAllLanes, lane_expert_ >= 0);
#pragma unroll 1
    for (int first = 0; first < params_.topk.top_k; first += kPiecesAtOnce) {
      float sums[2 * kPiecesAtOnce];
      inbox.read<kPiecesAtOnce>(first, sums);
#pragma unroll
      for (int i = 0; i < 2 * kPiecesAtOnce; i += 2) {
        const int slot = first + i / 2;
        const float weight = __shfl_sync(kAllLanes, lane_weight, slot);
        const float2 rounded =
            unpack_pair<DType::kBFloat16>(pack_pair<DType::kBFloat16>(sums[i], sums[i + 1]));
        const bool adds = (is_kept >> slot & 1) != 0;
        totals[0] = adds ? fmaf(weight, rounds ? rounded.x : sums[i], totals[0]) : totals[0];
        totals[1] = adds ? fmaf(weight, rounds ? rounded.y : sums[i + 1], totals[1]) : totals[1];
      }
    }
  }

  const PieceParams& params_;
  int lane_expert_;  // of the token's choice in that slot
};

}  // namespace

const Kernel<PieceParams> kDownPiecesKernel =
    register_kernel(piece_kernel<DownJob>, SharedMemory::kDynamic);

}  // namespace octile::detail
