// One K block of one token, on its way into a stage.
#pragma once

#include "moe/few_tokens/params.h"
#include "sm90/block_part.cuh"

namespace octile::detail {

/// A lane's share, as e4m3. The rows are aligned, and their first `k` columns are whole Vec8s.
class TokenBlock {
  static constexpr int kVectors = 4;
  using Part = BlockPart<kVectors>;

 public:
  static constexpr int kLanes = Part::kLanes;

  OCTILE_DEVICE static TokenBlock copied(const QuantizedMatrix& tokens, int row, int k_block,
                                         int k) {
    TokenBlock block{};
    load(block.vectors_, tokens.data, row, k_block, k);
    if (k > 0) block.scale_ = tokens.scales.at(0, row, k_block);
    return block;
  }

  /// From 16 bits. All lanes call this.
  OCTILE_DEVICE static TokenBlock quantized(const Matrix& tokens, const ScaleRule& rule, int row,
                                            int k_block, int k) {
    uint4 halves[kVectors] = {};
    load(halves, tokens, row, k_block, k);
    Part part;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      tokens.dtype == DType::kBFloat16 ? unpack_halves<DType::kBFloat16>(halves[i], part.vectors[i])
                                       : unpack_halves<DType::kFloat16>(halves[i], part.vectors[i]);
    }
    TokenBlock block{};
    block.scale_ = part.divide_by_scale(rule);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) block.vectors_[i] = pack_e4m3(part.vectors[i]);
    return block;
  }

  /// The swizzle leaves a first row as it is.
  OCTILE_DEVICE void store(PieceStage& stage) const {
    uint8_t* own = stage.right[0] + Part::first_col_in_block();
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      *reinterpret_cast<uint2*>(own + i * Part::kStep) = vectors_[i];
    stage.right_scales[0] = scale_;
  }

 private:
  template <class Vector>
  OCTILE_DEVICE static void load(Vector (&vectors)[kVectors], const Matrix& tokens, int row,
                                 int k_block, int k) {
    const int col = k_block * kBlock + Part::first_col_in_block();
    const Vector* own =
        static_cast<const Vector*>(tokens.data) + (row * tokens.row_stride + col) / kVecSize;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (col + i * Part::kStep < k) vectors[i] = own[i * kLanes];
    }
  }

  uint2 vectors_[kVectors];
  float scale_;
};

}  // namespace octile::detail
