// OutputWriter's counterpart for tiles with the weights on the left. A warp then holds 16 columns
// of the output, for all the tile's tokens, and a lane holds two of those columns.
#pragma once

#include "gemm/sm90/output/output_boxes.cuh"
#include "gemm/sm90/output/output_slot.cuh"
#include "sm90/block_part.cuh"

namespace octile::detail {

template <class Config>
class SwappedWriter {
 public:
  OCTILE_DEVICE SwappedWriter(const GemmParams& params, int warp) : params_(params), warp_(warp) {}

  [[nodiscard]] OCTILE_DEVICE bool has_rows(const Tile& tile) const {
    return (Config::kWarpsShareBlocks ? 0 : first_col()) < Config::left_rows(tile);
  }

  OCTILE_DEVICE void store(const Tile& tile, const typename Config::Sums& sums) const {
    const Descriptors& descriptors = Config::descriptors(params_, tile);
    const Output& output = descriptors.output;
    if (!Config::kHasActivation && descriptors.is_plain_bf16)
      return store_bf16(output.values, tile, sums[0]);

    float values[Config::kParts * kValues];
    finish(output, tile, sums, values);
    OutputSlot& slot = *slots_of<Config>(params_, warp_);
#pragma unroll
    for (int first = 0; first < Config::kWidth; first += kChunkRows) {
      if (first >= tile.rows) break;
      if (first > 0) sync();
      fill_slot_transposed<kChunkRows>(slot, values + first / 2);
      sync();
      Patch area{tile.first_row + first, tile.rows - first, tile.first_col, tile.cols};
      if (Config::kHasActivation && params_.activation.quantizes()) {
        store_quantized(output.values, tile.group, area);
      } else {
        area.first_col += first_col();
        area.cols -= first_col();
        store_slot<kChunkRows, kWarpRows>(slot, output, tile.group, area);
      }
    }
  }

 private:
  static_assert(Config::kSlabs == Config::kParts);
  static constexpr int kValues = Config::kWidth / 2;
  static constexpr int kChunkRows = lesser(Config::kWidth, kSlotFloatCols);

  /// The warp's, in the tile.
  [[nodiscard]] OCTILE_DEVICE int first_col() const { return Config::first_left_row(warp_, 0); }

  // Where the thread's `i`-th sum belongs, in the tile.
  [[nodiscard]] OCTILE_DEVICE static int row_of(int i) {
    return lane_index() % 4 * 2 + i / 4 * 8 + i % 2;
  }
  [[nodiscard]] OCTILE_DEVICE int col_of(int i) const {
    return first_col() + lane_index() / 4 + i / 2 % 2 * 8;
  }

  OCTILE_DEVICE static void sync() {
    Config::kWarpsShareBlocks ? sync_first_threads<Config::kMathWarps * kWarpSize>() : __syncwarp();
  }

  /// So few values are out sooner one by one than by way of shared memory.
  OCTILE_DEVICE void store_bf16(const Matrix& matrix, const Tile& tile,
                                const typename Config::SlabSums& sums) const {
    __nv_bfloat16* own =
        static_cast<__nv_bfloat16*>(matrix.data) +
        matrix.offset(tile.group, tile.first_row + row_of(0), tile.first_col + col_of(0));
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (row_of(i) >= tile.rows || col_of(i) >= tile.cols) continue;
      own[matrix.offset(0, i / 4 * 8 + i % 2, i / 2 % 2 * 8)] = __float2bfloat16_rn(sums[i]);
    }
  }

  /// Leaves the results in the first kValues of `values`.
  OCTILE_DEVICE void finish(const Output& output, const Tile& tile,
                            const typename Config::Sums& sums, float* values) const {
#pragma unroll
    for (int i = 0; i < Config::kParts * kValues; ++i) values[i] = sums[i / kValues][i % kValues];
    if (output.has_column_terms()) {
#pragma unroll
      for (int column = 0; column < 2 * Config::kParts; ++column) {
        const int part = column / 2;
        const int first = column % 2 * 2;
        const int col = part * params_.groups.extent.cols + tile.first_col +
                        lesser(col_of(first), tile.cols - 1);
        const float scale = output.column_scales.load_or(1.0F, tile.group, 0, col);
        const float bias = output.bias.load_or(0.0F, tile.group, 0, col);
#pragma unroll
        for (int i = 0; i < kValues / 2; ++i) {
          float& value = values[part * kValues + i / 2 * 4 + first + i % 2];
          value = finish_sum(value, scale, bias, 1.0F);
        }
      }
    }
    Config::Epilogue::template apply<QuickMath, kValues>(params_.activation, values);
    const float out_scale = output.load_scale();
#pragma unroll
    for (int i = 0; i < kValues; ++i) values[i] *= out_scale;
  }

  /// The warps' slots together hold a block of each row. A few lanes take each of those.
  OCTILE_DEVICE void store_quantized(const Matrix& matrix, int group, const Patch& area) const {
    constexpr int kVectors =
        ceil_div(kChunkRows * kBlock / kVecSize, Config::kMathWarps * kWarpSize);
    using Part = BlockPart<kVectors>;
    const int row = static_cast<int>(threadIdx.x) / Part::kLanes;
    Part part;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int col = Part::first_col_in_block() + i * Part::kStep;
      read_vec8(*slots_of<Config>(params_, col / kWarpRows), row * kWarpRows + col % kWarpRows,
                part.vectors[i]);
    }
    part.zero_from(area.cols - Part::first_col_in_block());
    const ActivationParams& activation = params_.activation;
    const float scale = part.divide_by_scale(activation.rule);
    if (row >= area.rows) return;
    if (Part::first_col_in_block() == 0)
      activation.store_scale(group, area.first_row + row, area.first_col, scale);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int col = Part::first_col_in_block() + i * Part::kStep;
      const int count = area.cols - col;
      store_e4m3(static_cast<uint8_t*>(matrix.data) +
                     matrix.offset(group, area.first_row + row, area.first_col + col),
                 matrix.col_stride, pack_e4m3(part.vectors[i]), count,
                 count >= kVecSize && params_.descriptors.output.vectorized);
    }
  }

  const GemmParams& params_;
  int warp_;
};

}  // namespace octile::detail
