// Quantizes a few 16-bit tokens straight into the stages, in place of a kernel of their own.
//
// The CTA has one tile, and a stage for each of its K blocks. So the math warps can do it all
// before they multiply, while the weights are on their way. Every CTA repeats the work.
#pragma once

#include <cuda/std/bit>

#include "gemm/sm90/pipeline/pipeline.cuh"
#include "sm90/block_part.cuh"
#include "sm90/packed_vec8.cuh"

namespace octile::detail {

template <class Config, DType kType>
class TokenQuantizer {
 public:
  OCTILE_DEVICE TokenQuantizer(const TokenRows& tokens, const Tile& tile)
      : tokens_(tokens), tile_(tile), row_shift_(cuda::std::bit_width(tile.rows - 1U)) {}

  OCTILE_DEVICE void run() const {
    const int own_unit = static_cast<int>(threadIdx.x) / Part::kLanes;
    const int units = tile_.k_blocks << row_shift_;
    Packed next = load(own_unit);
#pragma unroll 1
    for (int first = 0; first < units; first += kUnitsAtOnce) {
      Part part;
#pragma unroll
      for (int i = 0; i < kVectors; ++i) next.vectors[i].unpack(part.vectors[i]);
      next = load(first + own_unit + kUnitsAtOnce);
      store(first + own_unit, part.divide_by_scale(tokens_.rule), part);
    }
  }

 private:
  static constexpr int kVectors = 4;
  using Part = BlockPart<kVectors>;
  /// A unit is one K block of one token.
  static constexpr int kUnitsAtOnce = Config::kMathWarps * kWarpSize / Part::kLanes;

  struct Packed {
    PackedVec8<kType> vectors[kVectors];
  };

  [[nodiscard]] OCTILE_DEVICE int row_of(int unit) const { return unit & ((1 << row_shift_) - 1); }
  [[nodiscard]] OCTILE_DEVICE int block_of(int unit) const { return unit >> row_shift_; }
  [[nodiscard]] OCTILE_DEVICE bool exists(int unit) const {
    return row_of(unit) < tile_.rows && block_of(unit) < tile_.k_blocks;
  }

  [[nodiscard]] OCTILE_DEVICE Packed load(int unit) const {
    const int k = (tile_.first_k_block + block_of(unit)) * kBlock + Part::first_col_in_block();
    const int64_t offset =
        tokens_.values.offset(tile_.group, tile_.first_row + row_of(unit), 0) + k;
    Packed packed;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (exists(unit) && k + i * Part::kStep < tokens_.k)
        packed.vectors[i].load_vector(tokens_.values, offset + i * Part::kStep);
    }
    return packed;
  }

  OCTILE_DEVICE void store(int unit, float scale, const Part& part) const {
    if (!exists(unit)) return;
    auto& stage = reinterpret_cast<typename Config::Stage*>(&header() + 1)[block_of(unit)];
    const int row = row_of(unit);
    stage.right_scales[scale_position(row)] = scale;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int byte = swizzled(row, Part::first_col_in_block() + i * Part::kStep);
      *reinterpret_cast<uint2*>(&stage.right[row][byte]) = pack_e4m3(part.vectors[i]);
    }
  }

  const TokenRows& tokens_;
  Tile tile_;
  int row_shift_;  // the rows are counted up to a power of two
};

/// For all the math warps.
template <class Config>
OCTILE_DEVICE void quantize_tokens(const GemmParams& params, const Tile& tile) {
  static_assert(Config::kSwapped);
  const TokenRows& tokens = params.token_rows;
  tokens.values.dtype == DType::kBFloat16
      ? TokenQuantizer<Config, DType::kBFloat16>(tokens, tile).run()
      : TokenQuantizer<Config, DType::kFloat16>(tokens, tile).run();
  fence_shared_for_async_reads();
  sync_first_threads<Config::kMathWarps * kWarpSize>();
}

}  // namespace octile::detail
