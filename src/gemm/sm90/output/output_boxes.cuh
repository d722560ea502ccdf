// From the math warps' slots to global memory, by TMA.
//
// TMA queues only a few boxes, and keeps whoever has more waiting. So with
// OutputBuffer::kForFeeder the math warps fill their slots and move on, and the feeder does the
// asking.
#pragma once

#include "gemm/sm90/pipeline/pipeline.cuh"
#include "sm90/tma.cuh"

namespace octile::detail {

template <class Config>
OCTILE_DEVICE bool feeder_stores(const GemmParams& params) {
  return Config::kFeederCanStore && Config::plan(params).output_buffer == OutputBuffer::kForFeeder;
}

template <class Config>
OCTILE_DEVICE OutputSlot* slots_of(const GemmParams& params, int warp) {
  const SharedLayout& layout = Config::shared(params);
  return reinterpret_cast<OutputSlot*>(shared_base() + layout.outputs_begin +
                                       warp / kWarpsPerWarpgroup * layout.warpgroup_output_stride +
                                       warp % kWarpsPerWarpgroup * layout.warp_output_stride);
}

/// Until TMA has read all that this warp gave it.
OCTILE_DEVICE void wait_for_own_slots() {
  wait_for_box_reads();
  __syncwarp();
}

/// Until the slots are free: of the last tile's output, or of operands that others still read.
template <class Config>
OCTILE_DEVICE void wait_for_output_buffer(const GemmParams& params, int tiles_done) {
  if (Config::kWarpsShareBlocks || Config::plan(params).output_buffer == OutputBuffer::kInStages) {
    sync_first_threads<Config::kMathWarps * kWarpSize>();
  }
  if (feeder_stores<Config>(params)) wait(header().output_slots_empty, ~tiles_done & 1);
  Config::kSwapped ? __syncwarp() : wait_for_own_slots();
}

/// How a warp's share of a tile is cut into slots of kType.
template <class Config, DType kType>
struct OutputChunks {
  static constexpr int kCols = OutputSlot::kRowBytes / element_bytes(kType);
  static constexpr int kPerSlab = ceil_div(Config::kOutWidth, kCols);
  static constexpr int kCount = Config::kSlabs * kPerSlab;

  OCTILE_DEVICE static int slab(int chunk) { return chunk / kPerSlab; }
  /// A last, narrower chunk steps back, and stores some columns a second time.
  OCTILE_DEVICE static int first_col(int chunk) {
    return lesser(chunk % kPerSlab * kCols, Config::kOutWidth - kCols);
  }
  OCTILE_DEVICE static int repeated_cols(int chunk) {
    return chunk % kPerSlab * kCols - first_col(chunk);
  }
  OCTILE_DEVICE static bool are_added(const Descriptors& descriptors) {
    return kType == DType::kFloat32 && descriptors.output.accumulate;
  }
};

/// Where a warpgroup's share of a tile goes.
template <class Config>
class OutputBoxes {
 public:
  OCTILE_DEVICE OutputBoxes(const Descriptors& descriptors, const Tile& share)
      : descriptors_(descriptors),
        group_(share.group * descriptors.output_group_step),
        first_row_(share.first_row),
        rows_(Config::left_rows(share)),
        first_col_(descriptors.output.column(share.first_col)),
        policy_(descriptors.streams_output ? CachePolicy::kEvictFirst : CachePolicy::kNormal) {}

  /// For one thread, when `slot` holds that chunk of that warp's share.
  template <DType kType>
  OCTILE_DEVICE void send(int warp, int chunk, const OutputSlot& slot) const {
    using Chunks = OutputChunks<Config, kType>;
    const int row = Config::first_left_row(warp, Chunks::slab(chunk));
    const int rows = lesser(rows_ - row, int{kWarpRows});
    if (rows <= 0) return;
    const int origin[] = {first_col_ + Chunks::first_col(chunk), kWarpRows - rows,
                          first_row_ + row + rows, group_};
    Chunks::are_added(descriptors_) ? add_box(descriptors_.output_map, origin, &slot)
                                    : store_box(descriptors_.output_map, origin, &slot, policy_);
  }

 private:
  const Descriptors& descriptors_;
  int group_;
  int first_row_;
  int rows_;
  int first_col_;
  CachePolicy policy_;
};

template <class Config, DType kType>
OCTILE_DEVICE void send_all_slots(const GemmParams& params, const Tile& tile) {
#pragma unroll 1
  for (int first = 0; first < Config::kMathWarps; first += kWarpsPerWarpgroup) {
    const OutputBoxes<Config> boxes(Config::descriptors(params, tile),
                                    Config::share_of(tile, first));
    const OutputSlot* slots = slots_of<Config>(params, first);
#pragma unroll
    for (int warp = 0; warp < kWarpsPerWarpgroup; ++warp) {
#pragma unroll
      for (int chunk = 0; chunk < OutputChunks<Config, kType>::kCount; ++chunk) {
        boxes.template send<kType>(first + warp, chunk,
                                   slots[warp * Config::kSlotsPerTile + chunk]);
      }
    }
  }
}

/// For one thread of the feeder, once the math warps are done with the tile. Floats do not fit in
/// the slots at once, so those warps have stored them, as they have anything that TMA cannot.
template <class Config>
OCTILE_DEVICE void store_for_math_warps(const GemmParams& params, const Tile& tile) {
  const Descriptors& descriptors = Config::descriptors(params, tile);
  const int bytes = element_bytes(descriptors.output.values.dtype);
  if (descriptors.has_output_map && bytes <= 2) {
    if (Config::kIsList) acquire_map(descriptors.output_map);
    // Only the elements' size matters here, so BF16 stands for FP16 too.
    bytes == 2 ? send_all_slots<Config, DType::kBFloat16>(params, tile)
               : send_all_slots<Config, DType::kFloat8E4M3>(params, tile);
    commit_stores();
    wait_for_box_reads();
  }
  arrive(header().output_slots_empty);
}

/// For the feeder: stores tiles as the math warps finish them, up to the position `end`.
template <class Config>
OCTILE_DEVICE void store_tiles(const GemmParams& params, TileCursor& oldest, int end) {
  if constexpr (Config::kFeederCanStore) {
    if (!feeder_stores<Config>(params)) return;
#pragma unroll 1
    for (; oldest.position() < end && oldest.current().exists(); oldest.skip()) {
      oldest.wait_until_popped();
      if (elect_one()) store_for_math_warps<Config>(params, oldest.current());
      __syncwarp();
    }
  }
}

}  // namespace octile::detail
