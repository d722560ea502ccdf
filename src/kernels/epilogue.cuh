// From a math warp's sums to global memory.
//
// There are two ways out. Where TMA can address the output, a warp converts chunks into its slots
// and moves on while they drain (see output_boxes.cuh). Everything else goes through a slot as
// floats, and is then stored by the warp itself, a row's worth of lanes at a time.
#pragma once

#include "kernels/output_boxes.cuh"
#include "kernels/output_slot.cuh"
#include "kernels/quantize_rows.cuh"

namespace octile::detail {

template <class Config>
class Epilogue {
 public:
  using SlabSums = typename Config::SlabSums;

  OCTILE_DEVICE Epilogue(const GemmParams& params, int warp)
      : params_(params), warp_(warp), slots_(slots_of<Config>(params, warp)) {}

  /// Until the slots are free: of the last tile's output, or of operands that others still read.
  OCTILE_DEVICE void wait_for_buffer(int tiles_done) const {
    if (Config::plan(params_).output_buffer == OutputBuffer::kInStages) {
      sync_first_threads<Config::kMathWarps * kWarpSize>();
    }
    if (feeder_stores<Config>(params_)) wait(header().output_slots_empty, ~tiles_done & 1);
    wait_for_slots();
  }

  [[nodiscard]] OCTILE_DEVICE bool has_rows(const Tile& tile) const {
    return Config::first_left_row(warp_, 0) < Config::left_rows(tile);
  }

  OCTILE_DEVICE void store(const Tile& tile, typename Config::Sums& sums) const {
    const Binding& binding = Config::binding(params_, tile);
    const Output& output = binding.output;
    if constexpr (Config::kEpilogue != EpilogueKind::kPlain) {
      finish_activated(output, tile, sums);
    } else {
      if constexpr (Config::template kCanStoreByTma<DType::kBFloat16>) {
        if (binding.is_plain_bf16) return store_by_tma<DType::kBFloat16>(binding, tile, sums);
      }
      const float out_scale = output.load_scale();
      output.has_column_terms() ? finish(output, tile, out_scale, sums) : scale(out_scale, sums);
    }
    if (Config::kSwapped || !binding.has_output_map) return store_by_lanes(output, tile, sums);

    const DType dtype = output.values.dtype;
    if (dtype == DType::kBFloat16) return store_by_tma<DType::kBFloat16>(binding, tile, sums);
    if (dtype == DType::kFloat16) return store_by_tma<DType::kFloat16>(binding, tile, sums);
    if (dtype == DType::kFloat32) return store_by_tma<DType::kFloat32>(binding, tile, sums);
    store_by_tma<DType::kFloat8E4M3>(binding, tile, sums);
  }

 private:
  static constexpr int kWidth = Config::kOutWidth;

  /// The part of the output that one of this warp's slabs covers.
  struct Patch {
    int first_row;
    int rows;
    int first_col;
    int cols;
  };

  [[nodiscard]] OCTILE_DEVICE Patch patch(const Tile& tile, int slab) const {
    const int first = Config::first_left_row(warp_, slab);
    const int count = lesser(Config::left_rows(tile) - first, int{kWarpRows});
    if (Config::kSwapped) return {tile.first_row, tile.rows, tile.first_col + first, count};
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
    static_assert(!Config::kSwapped || Config::kSlabs == 1);
    constexpr int kCols = Config::kSwapped ? kWarpRows : Config::kWidth;
    const int lane = lane_index();
    const Patch area = patch(tile, 0);
#pragma unroll
    for (int first = 0; first < kCols; first += kWarpSize) {
      const int half = Config::kParts > 1 && first >= kWidth ? params_.groups.extent.cols : 0;
      const int col = half + area.first_col + lesser(first % kWidth + lane, area.cols - 1);
      const float scales = output.column_scales.load_or(1.0F, tile.group, 0, col);
      const float biases = output.bias.load_or(0.0F, tile.group, 0, col);
      const int end = Config::kSwapped ? kWidth : lesser(first + kWarpSize, int{kCols});
#pragma unroll
      for (int i = first / 2; i < end / 2; ++i) {
        const int source =
            Config::kSwapped ? lane / 4 + i / 2 % 2 * 8 : i / 4 * 8 - first + lane % 4 * 2 + i % 2;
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
    with_epilogue(Config::kEpilogue, [&]<class Kind>(Kind /*kind*/) {
      Kind::template apply<QuickMath, kWidth / 2>(activation, sums[0]);
    });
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

  template <DType kType>
  OCTILE_DEVICE void store_by_tma(const Binding& binding, const Tile& tile,
                                  const typename Config::Sums& sums) const {
    if constexpr (Config::template kCanStoreByTma<kType>) {
      using Chunks = OutputChunks<Config, kType>;
      if (element_bytes(kType) <= 2 && feeder_stores<Config>(params_))
        return leave_to_feeder<kType>(sums);
      const bool has_one_slot = Config::plan(params_).output_buffer == OutputBuffer::kOneSlot;
      const OutputBoxes<Config> boxes(binding, tile);
      if (Config::kIsList) acquire_map(binding.output_map);
#pragma unroll
      for (int chunk = 0; chunk < Chunks::kCount; ++chunk) {
        const int slot = has_one_slot ? 0 : chunk % Config::kSlotsPerTile;
        if (chunk > 0 && slot == 0) wait_for_slots();
        // Columns that TMA adds a second time must be zeros then.
        fill<kType>(slot, chunk, sums,
                    Chunks::are_added(binding) ? Chunks::repeated_cols(chunk) : 0);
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

  OCTILE_DEVICE static void wait_for_slots() {
    wait_for_box_reads();
    __syncwarp();
  }

  OCTILE_DEVICE void store_by_lanes(const Output& output, const Tile& tile,
                                    const typename Config::Sums& sums) const {
    constexpr int kChunks = ceil_div(kWidth, kSlotFloatCols);
    // Not unrolled, so that the code to store a slot exists once.
#pragma unroll 1
    for (int index = 0; index < Config::kSlabs * kChunks; ++index) {
      Patch area = patch(tile, index / kChunks);
      const int chunk = index % kChunks * kSlotFloatCols;
      (Config::kSwapped ? area.first_row : area.first_col) += chunk;
      (Config::kSwapped ? area.rows : area.cols) -= chunk;
      if (area.rows <= 0 || area.cols <= 0) continue;
      __syncwarp();
      fill_chunk(index, sums);
      __syncwarp();
      store_slot(output, tile.group, area);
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
      const float* chunk = sums[kIndex / kChunks] + kFirst / 2;
      Config::kSwapped ? fill_slot_transposed<kCols>(*slots_, chunk)
                       : fill_slot<DType::kFloat32, kCols>(*slots_, chunk);
    }
  }

  OCTILE_DEVICE void store_slot(const Output& output, int group, const Patch& area) const {
    constexpr int kCols = Config::kSwapped ? kWarpRows : kSlotFloatCols;
    constexpr int kFloats = kWarpRows * (Config::kSwapped ? lesser(kWidth, 32) : kSlotFloatCols);
    const Matrix& matrix = output.values;
#pragma unroll 1
    for (int index = lane_index() * kOctet; index < kFloats; index += kWarpSize * kOctet) {
      const int row = area.first_row + index / kCols;
      const int col = area.first_col + index % kCols;
      const int count = index / kCols < area.rows ? area.cols - index % kCols : 0;
      if (output.vectorized && count >= kOctet) {
        Octet values;
        unpack_quads(reinterpret_cast<float4&>(slot_float(*slots_, index)),
                     reinterpret_cast<float4&>(slot_float(*slots_, index + 4)), values);
        const int64_t offset = matrix.offset(group, row, 0) + output.column(col);
        if (output.accumulate) {
          Octet old;
          load_octet(matrix.data, offset, matrix.dtype, old);
#pragma unroll
          for (int i = 0; i < kOctet; ++i) values[i] += old[i];
        }
        store_octet(matrix.data, offset, matrix.dtype, values);
      } else {
#pragma unroll 1
        for (int i = 0; i < lesser(count, int{kOctet}); ++i) {
          output.store(group, row, col + i, slot_float(*slots_, index + i));
        }
      }
    }
  }

  const GemmParams& params_;
  int warp_;
  OutputSlot* slots_;
};

}  // namespace octile::detail
