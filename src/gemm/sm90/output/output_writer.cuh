// From a math warp's sums to global memory, through the bias, the scales and `Config::Epilogue`.
//
// There are two ways out. Where TMA can address the output, a warp converts chunks into its slots
// and moves on while they drain (see output_boxes.cuh). Everything else goes through a slot as
// floats, and is then stored by the warp itself, a row's worth of lanes at a time.
#pragma once

#include "gemm/sm90/output/output_boxes.cuh"
#include "gemm/sm90/output/output_slot.cuh"
#include "gemm/sm90/output/quantize_rows.cuh"

namespace octile::detail {

template <class Config>
class OutputWriter {
 public:
  using SlabSums = typename Config::SlabSums;

  OCTILE_DEVICE OutputWriter(const GemmParams& params, int warp)
      : params_(params), warp_(warp), slots_(slots_of<Config>(params, warp)) {}

  [[nodiscard]] OCTILE_DEVICE bool has_rows(const Tile& tile) const {
    return Config::first_left_row(warp_, 0) < Config::left_rows(tile);
  }

  OCTILE_DEVICE void store(const Tile& tile, typename Config::Sums& sums) const {
    const Descriptors& descriptors = Config::descriptors(params_, tile);
    const Output& output = descriptors.output;
    if constexpr (Config::kHasActivation) {
      finish_activated(output, tile, sums);
    } else {
      if constexpr (Config::template kCanStoreByTma<DType::kBFloat16>) {
        if (descriptors.is_plain_bf16 && descriptors.has_output_map)
          return store_by_tma<DType::kBFloat16>(descriptors, tile, sums);
      }
      const float out_scale = output.load_scale();
      output.has_column_terms() ? finish(output, tile, out_scale, sums) : scale(out_scale, sums);
    }
    if (!descriptors.has_output_map) return store_by_lanes(output, tile, sums);
    if (descriptors.adds_in_registers) add(output.addend(), tile, sums);

    const DType dtype = output.values.dtype;
    if (dtype == DType::kBFloat16) return store_by_tma<DType::kBFloat16>(descriptors, tile, sums);
    if (dtype == DType::kFloat16) return store_by_tma<DType::kFloat16>(descriptors, tile, sums);
    if (dtype == DType::kFloat32) return store_by_tma<DType::kFloat32>(descriptors, tile, sums);
    store_by_tma<DType::kFloat8E4M3>(descriptors, tile, sums);
  }

 private:
  static constexpr int kWidth = Config::kOutWidth;

  /// The part of the output that one of this warp's slabs covers.
  [[nodiscard]] OCTILE_DEVICE Patch patch(const Tile& tile, int slab) const {
    const int first = Config::first_left_row(warp_, slab);
    const int count = lesser(Config::left_rows(tile) - first, int{kWarpRows});
    return {tile.first_row + first, count, tile.first_col, tile.cols};
  }

  OCTILE_DEVICE static void scale(float out_scale, typename Config::Sums& sums) {
#pragma unroll
    for (SlabSums& slab : sums) {
#pragma unroll
      for (float& sum : slab) sum *= out_scale;
    }
  }

  /// Applies the column scales, the bias and the output scale. Each lane fetches one column's
  /// values, and hands them to the lanes that hold that column.
  OCTILE_DEVICE void finish(const Output& output, const Tile& tile, float out_scale,
                            typename Config::Sums& sums) const {
    constexpr int kCols = Config::kWidth;
    const int lane = lane_index();
    const Patch area = patch(tile, 0);
#pragma unroll
    for (int first = 0; first < kCols; first += kWarpSize) {
      const int half = Config::kParts > 1 && first >= kWidth ? params_.groups.extent.cols : 0;
      const int col = half + area.first_col + lesser(first % kWidth + lane, area.cols - 1);
      const float scales = output.column_scales.load_or(1.0F, tile.group, 0, col);
      const float biases = output.bias.load_or(0.0F, tile.group, 0, col);
      const int end = lesser(first + kWarpSize, int{kCols});
#pragma unroll
      for (int i = first / 2; i < end / 2; ++i) {
        const int source = i / 4 * 8 - first + lane % 4 * 2 + i % 2;
        const float scale = __shfl_sync(kAllLanes, scales, source);
        const float bias = __shfl_sync(kAllLanes, biases, source);
#pragma unroll
        for (SlabSums& slab : sums) slab[i] = finish_sum(slab[i], scale, bias, out_scale);
      }
    }
  }

  OCTILE_DEVICE void finish_activated(const Output& output, const Tile& tile,
                                      typename Config::Sums& sums) const {
    const ActivationParams& activation = params_.activation;
    if (output.has_column_terms()) finish(output, tile, 1.0F, sums);
    Config::Epilogue::template apply<QuickMath, kWidth / 2>(activation, sums[0]);
    if (output.changes_sums()) scale(output.load_scale(), sums);
    if (!activation.quantizes()) return;
    const float2 scales = quantize_rows(activation.rule, tile.cols, sums[0]);
    // Of the four lanes that hold a pair of rows, two store a scale each.
    const Patch area = patch(tile, 0);
    const int part = lane_index() % 4;
    const int row = lane_index() / 4 + part * 8;
    if (row < area.rows) {
      activation.store_scale(tile.group, area.first_row + row, tile.first_col,
                             part == 0 ? scales.x : scales.y);
    }
  }

  OCTILE_DEVICE void add(const Matrix& addend, const Tile& tile,
                         typename Config::Sums& sums) const {
#pragma unroll
    for (int slab = 0; slab < Config::kSlabs; ++slab) {
      add_patch<kWidth>(sums[slab], addend, tile.group, patch(tile, slab), *slots_);
    }
  }

  template <DType kType>
  OCTILE_DEVICE void store_by_tma(const Descriptors& descriptors, const Tile& tile,
                                  const typename Config::Sums& sums) const {
    if constexpr (Config::template kCanStoreByTma<kType>) {
      using Chunks = OutputChunks<Config, kType>;
      if (element_bytes(kType) <= 2 && feeder_stores<Config>(params_))
        return leave_to_feeder<kType>(sums);
      const bool has_one_slot = Config::plan(params_).output_buffer == OutputBuffer::kOneSlot;
      const OutputBoxes<Config> boxes(descriptors, tile);
      if (Config::kIsList) acquire_map(descriptors.output_map);
#pragma unroll
      for (int chunk = 0; chunk < Chunks::kCount; ++chunk) {
        const int slot = has_one_slot ? 0 : chunk % Config::kSlotsPerTile;
        if (chunk > 0 && slot == 0) wait_for_own_slots();
        // Columns that TMA adds a second time must be zeros then.
        fill<kType>(slot, chunk, sums,
                    Chunks::are_added(descriptors) ? Chunks::repeated_cols(chunk) : 0);
        fence_shared_for_async_reads();
        __syncwarp();
        if (elect_one()) {
          boxes.template send<kType>(warp_, chunk, slots_[slot]);
          commit_stores();
        }
        __syncwarp();
      }
    }
  }

  /// Popping the tile then tells the feeder.
  template <DType kType>
  OCTILE_DEVICE void leave_to_feeder(const typename Config::Sums& sums) const {
#pragma unroll
    for (int chunk = 0; chunk < OutputChunks<Config, kType>::kCount; ++chunk) {
      fill<kType>(chunk, chunk, sums);
    }
    fence_shared_for_async_reads();
  }

  template <DType kType>
  OCTILE_DEVICE void fill(int slot, int chunk, const typename Config::Sums& sums,
                          int zero_cols = 0) const {
    using Chunks = OutputChunks<Config, kType>;
    fill_slot<kType, Chunks::kCols>(
        slots_[slot], sums[Chunks::slab(chunk)] + Chunks::first_col(chunk) / 2, zero_cols);
  }

  OCTILE_DEVICE void store_by_lanes(const Output& output, const Tile& tile,
                                    const typename Config::Sums& sums) const {
    constexpr int kChunks = ceil_div(kWidth, kSlotFloatCols);
    // Not unrolled, so that the code to store a slot exists once.
#pragma unroll 1
    for (int index = 0; index < Config::kSlabs * kChunks; ++index) {
      Patch area = patch(tile, index / kChunks);
      const int chunk = index % kChunks * kSlotFloatCols;
      area.first_col += chunk;
      area.cols -= chunk;
      if (area.rows <= 0 || area.cols <= 0) continue;
      __syncwarp();
      fill_chunk(index, sums);
      __syncwarp();
      store_slot<kWarpRows, kSlotFloatCols>(*slots_, output, tile.group, area);
    }
  }

  /// Registers cannot be indexed, so this finds the chunk among all of them.
  template <int kIndex = 0>
  OCTILE_DEVICE void fill_chunk(int index, const typename Config::Sums& sums) const {
    constexpr int kChunks = ceil_div(kWidth, kSlotFloatCols);
    if constexpr (kIndex < Config::kSlabs * kChunks) {
      constexpr int kFirst = kIndex % kChunks * kSlotFloatCols;
      constexpr int kCols = lesser(kWidth - kFirst, kSlotFloatCols);
      if (index != kIndex) return fill_chunk<kIndex + 1>(index, sums);
      fill_slot<DType::kFloat32, kCols>(*slots_, sums[kIndex / kChunks] + kFirst / 2);
    }
  }

  const GemmParams& params_;
  int warp_;
  OutputSlot* slots_;
};

}  // namespace octile::detail
