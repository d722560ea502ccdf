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

  /// Memory would otherwise idle until the second kernel has started.
  OCTILE_DEVICE void after_weights() const {
    if (expert_ < 0 || lane_index() != 0) return;
    params_.next_weights.with_chunk(expert_, static_cast<int>(blockIdx.z * gridDim.x + blockIdx.x),
                                    prefetch_range_to_l2);
  }

  OCTILE_DEVICE void finish(const Inbox& inbox) const {
    Inbox::wait_until_full();
    if (expert_ < 0) return;
    float values[kValues];
    Epilogues::with(params_.epilogue,
                    [&]<class Epilogue>(Epilogue /*kind*/) { activate<Epilogue>(inbox, values); });
    store_quantized(values);
  }

 private:
  static constexpr int kValues = kBlock / kWarpSize;

  OCTILE_DEVICE static int choice() { return static_cast<int>(blockIdx.y); }
  OCTILE_DEVICE static int first_col() { return static_cast<int>(blockIdx.z) * kBlock; }
  /// Of the lane's `i`-th value.
  OCTILE_DEVICE static int own_col(int i) {
    return first_col() + i / 2 * kPieceCols + Inbox::own_col(i % 2);
  }

  template <class Epilogue>
  OCTILE_DEVICE void activate(const Inbox& inbox, float (&values)[kValues]) const {
    const int n = params_.gemm.groups.extent.cols;
    const Output& output = params_.gemm.descriptors.output;
    float sums[Epilogue::kParts * kValues];
#pragma unroll
    for (int i = 0; i < Epilogue::kParts * kValues; i += 2) {
      const UnitSums::Pair pair = inbox.sums_of(i / 2);
      sums[i] = pair.sums[0];
      sums[i + 1] = pair.sums[1];
    }
    if (output.has_column_terms()) {
#pragma unroll
      for (int i = 0; i < Epilogue::kParts * kValues; ++i) {
        const int col = i / kValues * n + lesser(own_col(i % kValues), n - 1);
        sums[i] = with_column_terms(sums[i], output, expert_, col);
      }
    }
    Epilogue::template apply<QuickMath, kValues>(params_.gemm.activation, sums);
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] = own_col(i) < n ? sums[i] : 0.0F;
  }

  OCTILE_DEVICE void store_quantized(const float (&values)[kValues]) const {
    const ActivationParams& activation = params_.gemm.activation;
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) amax = greater(amax, magnitude_bits(values[i]));
    const float scale = activation.rule.scale_for(__reduce_max_sync(kAllLanes, amax));
    const float inverse = 1.0F / scale;
    const Matrix& matrix = params_.gemm.descriptors.output.values;
    auto* row = static_cast<__nv_fp8_e4m3*>(matrix.data) + matrix.offset(0, choice(), 0);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (own_col(i) < params_.gemm.groups.extent.cols)
        row[own_col(i)] = __nv_fp8_e4m3(values[i] * inverse);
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
