#include "gemm/cpu/tile_product.h"

#include <algorithm>
#include <array>
#include <functional>

#include "runtime/vectorized.h"

namespace octile::detail::cpu {
namespace {

constexpr size_t kLanes = 8;
using Vector = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(4), may_alias));

// The dot products that fit in AVX2's registers.
constexpr size_t kPanelRows = 2 * kLanes;
constexpr size_t kPanelCols = 4;

/// Without branches or tables, so that it vectorizes.
inline float decode_e4m3(uint8_t byte) {
  const int magnitude = byte & 0x7F;
  const int normal = (magnitude << 20) + (120 << 23);
  const int subnormal = bit_cast<int>(static_cast<float>(magnitude) * 0x1p-9F);
  const int is_subnormal = -static_cast<int>(magnitude < 8);
  const int nan = -static_cast<int>(magnitude == 0x7F) & 0x7FC00000;
  const int bits = (subnormal & is_subnormal) | (normal & ~is_subnormal) | nan;
  return bit_cast<float>(static_cast<uint32_t>(bits) | (byte & 0x80U) << 24);
}

OCTILE_VECTORIZED void decode_row(const Matrix& matrix, int64_t offset, int depth,
                                  float* __restrict values) {
  if (matrix.dtype != DType::kFloat8E4M3) {
    for (int k = 0; k < depth; ++k) {
      values[k] = load_float(matrix.data, offset + k * matrix.col_stride, matrix.dtype);
    }
    return;
  }
  const uint8_t* bytes = static_cast<const uint8_t*>(matrix.data) + offset;
  if (matrix.col_stride == 1) {
    for (int k = 0; k < depth; ++k) values[k] = decode_e4m3(bytes[k]);
  } else {
    for (int k = 0; k < depth; ++k) values[k] = decode_e4m3(bytes[k * matrix.col_stride]);
  }
}

struct Panel {
  const float* tokens;
  const float* weights;
  const float* token_scales;
  const float* weight_scales;
  float* sums;
  size_t sums_stride;
};

/// Products of two operands are exact in FP32, so fusing them or not gives the same bits.
OCTILE_VECTORIZED void multiply_panel(const Panel& panel, size_t depth) {
  Vector dots[kPanelCols][2] = {};
  for (size_t k = 0; k < depth; ++k) {
    const auto* tokens = reinterpret_cast<const Vector*>(panel.tokens + k * kPanelRows);
    for (size_t col = 0; col < kPanelCols; ++col) {
      const float weight = panel.weights[col * kBlock + k];
      dots[col][0] += tokens[0] * weight;
      dots[col][1] += tokens[1] * weight;
    }
  }
  float values[kPanelCols][kPanelRows];
  memcpy(values, dots, sizeof(values));
  for (size_t col = 0; col < kPanelCols; ++col) {
    float* __restrict sums = panel.sums + col * panel.sums_stride;
    const float weight_scale = panel.weight_scales[col];
    for (size_t row = 0; row < kPanelRows; ++row) {
      sums[row] = add_block(sums[row], values[col][row], panel.token_scales[row] * weight_scale);
    }
  }
}

}  // namespace

TileProduct::TileProduct(const KernelShape& shape, int up_scale_row)
    : halves_(shape.parts()),
      up_scale_row_(up_scale_row),
      padded_rows_(round_up<size_t>(shape.tile().rows, kPanelRows)),
      tokens_(padded_rows_ * kBlock),
      weights_(round_up<size_t>(shape.weight_rows(), kPanelCols) * kBlock),
      token_scales_(padded_rows_),
      weight_scales_(weights_.size() / kBlock),
      sums_(padded_rows_ * weight_scales_.size()) {}

void TileProduct::compute(const Problem& problem, const Tile& tile) {
  std::ranges::fill(sums_, 0.0F);
  const int block_depth = k_per_stage(problem.tokens.dtype);
  for (int block = tile.first_k_block; block < tile.first_k_block + tile.k_blocks; ++block) {
    const int depth = std::min(block_depth, problem.k - block * block_depth);
    load_block(problem, tile, block, depth);
    for (size_t row = 0; row < static_cast<size_t>(tile.rows); row += kPanelRows) {
      for (size_t col = 0; col < static_cast<size_t>(halves_) * tile.cols; col += kPanelCols) {
        multiply_panel({&tokens_[row * kBlock], &weights_[col * kBlock], &token_scales_[row],
                        &weight_scales_[col], &sums_[col * padded_rows_ + row], padded_rows_},
                       depth);
      }
    }
  }
}

void TileProduct::add(const TileProduct& other) {
  std::ranges::transform(sums_, other.sums_, sums_.begin(), std::plus{});
}

void TileProduct::load_block(const Problem& problem, const Tile& tile, int k_block, int depth) {
  const int first_k = k_block * k_per_stage(problem.tokens.dtype);
  std::array<float, kBlock> values{};
  for (int i = 0; i < tile.rows; ++i) {
    const int row = tile.first_row + i;
    const int token = problem.gather.is_used() ? problem.gather.token(row) : row;
    if (token < 0) {
      values = {};
    } else {
      decode_row(problem.tokens, problem.tokens.offset(tile.group, token, first_k), depth,
                 values.data());
    }
    float* lane = &tokens_[i / kPanelRows * kPanelRows * kBlock + i % kPanelRows];
    for (int k = 0; k < depth; ++k) lane[k * kPanelRows] = values[k];
    token_scales_[i] = token < 0 ? 0.0F : problem.token_scales.at(tile.group, token, k_block);
  }
  for (int i = 0; i < halves_ * tile.cols; ++i) {
    const int half = i / tile.cols;
    const int row = tile.first_col + i % tile.cols;
    decode_row(problem.weights, problem.weights.offset(tile.group, half * problem.n + row, first_k),
               depth, &weights_[static_cast<size_t>(i) * kBlock]);
    weight_scales_[i] = problem.weight_scales.at(tile.group, half * up_scale_row_ + row, k_block);
  }
}

}  // namespace octile::detail::cpu
