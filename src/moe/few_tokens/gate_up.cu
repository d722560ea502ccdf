// The first of the two kernels: from a token and one of its choices to a block of quantized
// activations, in the row with that choice's number.
#include "moe/few_tokens/piece_kernel.cuh"

namespace octile::detail {
namespace {

class GateUpJob {
 public:
  static constexpr bool kNeedsOnlyTokensFromPrevious = false;

  OCTILE_DEVICE explicit GateUpJob(const PieceParams& params)
      : params_(params), expert_(uniform(params.topk.expert(choice()))) {}

  [[nodiscard]] OCTILE_DEVICE Piece piece(int index) const {
    const int n = params_.gemm.groups.extent.cols;
    const int part = index / kPiecesPerBlock;
    const int col = first_col() + index % kPiecesPerBlock * kPieceCols;
    return {col < n ? expert_ : -1, static_cast<int>(params_.by_top_k.divide(choice()).quotient),
            part * n + col, part * params_.gemm.activation.up_scale_row + col,
            lesser(n - col, int{kPieceCols})};
  }

  OCTILE_DEVICE static TokenBlock read_token(const PieceParams& params, int row, int k_block,
                                             int k) {
    if (params.tokens.data.dtype == DType::kFloat8E4M3)
      return TokenBlock::copied(params.tokens, row, k_block, k);
    return TokenBlock::quantized(params.tokens.data, params.gemm.activation.rule, row, k_block, k);
  }

  OCTILE_DEVICE void finish() const {
    const int n = params_.gemm.groups.extent.cols;
    const auto place_of = [&](int piece, int i) {
      const int col = lesser(own_col(piece % kPiecesPerBlock * 2 + i), n - 1);
      return int2{expert_, piece / kPiecesPerBlock * n + col};
    };
    Inbox inbox(params_);
    inbox.wait_until_full(place_of);
    if (expert_ < 0) return;
    float values[kMostParts * kValues];
    inbox.read<kMostParts * kPiecesPerBlock>(0, values);
    Epilogues::with(params_.epilogue, [&]<class Epilogue>(Epilogue /*kind*/) {
      static_assert(Epilogue::kParts <= kMostParts);
      Epilogue::template apply<QuickMath, kValues>(params_.gemm.activation, values);
    });
    store_quantized(values, n);
  }

 private:
  static constexpr int kValues = kBlock / kWarpSize;
  static constexpr int kMostParts = 2;

  OCTILE_DEVICE static int choice() { return static_cast<int>(blockIdx.y); }
  OCTILE_DEVICE static int first_col() { return static_cast<int>(blockIdx.z) * kBlock; }
  /// Of the lane's `i`-th value.
  OCTILE_DEVICE static int own_col(int i) {
    return first_col() + i / 2 * kPieceCols + Inbox::own_col(i % 2);
  }

  /// The row has `cols` columns.
  OCTILE_DEVICE void store_quantized(const float* values, int cols) const {
    const ActivationParams& activation = params_.gemm.activation;
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (own_col(i) < cols) amax = greater(amax, magnitude_bits(values[i]));
    }
    const float scale = activation.rule.scale_for(__reduce_max_sync(kAllLanes, amax));
    const float inverse = 1.0F / scale;
    const Matrix& matrix = params_.gemm.descriptors.output.values;
    auto* row = static_cast<__nv_fp8_e4m3*>(matrix.data) + choice() * matrix.row_stride;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (own_col(i) < cols) row[own_col(i)] = __nv_fp8_e4m3(values[i] * inverse);
    }
    if (lane_index() == 0) activation.store_scale(0, choice(), first_col(), scale);
  }

  const PieceParams& params_;
  int expert_;
};

}  // namespace

const Kernel<PieceParams> kGateUpPiecesKernel =
    register_kernel(piece_kernel<GateUpJob>, SharedMemory::kDynamic);

}  // namespace octile::detail
