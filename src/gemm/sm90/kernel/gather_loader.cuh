// The operand loader for tokens that are picked by index. Weights still come through TMA, but the
// warp copies the tokens itself, four rows with each instruction.
#pragma once

#include "gemm/sm90/kernel/tma_loader.cuh"
#include "sm90/copy.cuh"

namespace octile::detail {

/// A tile's tokens. For a whole warp.
template <class Config>
class GatheredRows {
 public:
  OCTILE_DEVICE GatheredRows(const TokenRows& tokens, const Tile& tile)
      : tokens_(tokens), first_row_(tile.first_row), rows_(uniform(tile.rows)) {
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) starts_[i] = start_of(i * kWarpSize + lane_index());
  }

  /// Every lane arrives on the stage's `full` barrier when its copies have landed.
  OCTILE_DEVICE void load(typename Config::Stage& stage, int k) const {
    const uint32_t place = shared_address(Config::kSwapped ? stage.right : stage.left);
    const int own_k = k + own_byte();
    const auto* column =
        reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(tokens_.values.data) + own_k);
    if (k + kStageRowBytes <= tokens_.k) {
      load_whole_block(place, column);
    } else {
      load_last_block(place, column, clamp(tokens_.k - own_k, 0, int{kCopyBytes}));
    }
    arrive_after_copies(stage.full);
  }

 private:
  static constexpr int kLanesPerRow = kStageRowBytes / kCopyBytes;
  static constexpr int kRowsAtOnce = kWarpSize / kLanesPerRow;
  static constexpr int kRowsPerLane = ceil_div(Config::kTileRows, kWarpSize);
  static constexpr uint32_t kAbsent = ~0U;

  OCTILE_DEVICE static int own_row() { return lane_index() / kLanesPerRow; }
  OCTILE_DEVICE static int own_byte() { return lane_index() % kLanesPerRow * kCopyBytes; }
  /// Where this lane's copy goes, among the rows from `first` on.
  OCTILE_DEVICE static uint32_t own_offset(int first) {
    const int row = first % kSwizzleRows + own_row();
    return first / kSwizzleRows * kSwizzleBytes + row * kStageRowBytes + swizzled(row, own_byte());
  }

  /// In units of a copy, which spares the loop a multiplication in 64 bits.
  [[nodiscard]] OCTILE_DEVICE uint32_t start_of(int row) const {
    const int token = row < rows_ ? tokens_.gather.token(first_row_ + row) : -1;
    return token < 0 ? kAbsent
                     : token * static_cast<uint32_t>(tokens_.values.row_stride / kCopyBytes);
  }

  OCTILE_DEVICE void load_whole_block(uint32_t place, const uint4* column) const {
    constexpr int kRowsAtLeast = lesser(Config::kTileRows, kWarpSize);
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      if (i > 0 && i * kWarpSize >= rows_) break;
      uint32_t starts[kRowsAtLeast / kRowsAtOnce];
#pragma unroll
      for (int row = 0; row < kRowsAtLeast; row += kRowsAtOnce) {
        starts[row / kRowsAtOnce] = __shfl_sync(kAllLanes, starts_[i], row + own_row());
      }
#pragma unroll
      for (int row = 0; row < kRowsAtLeast; row += kRowsAtOnce) {
        const uint32_t start = starts[row / kRowsAtOnce];
        start_copy(place + own_offset(i * kWarpSize + row), column + start, start == kAbsent);
      }
    }
  }

  OCTILE_DEVICE void load_last_block(uint32_t place, const uint4* column, int bytes) const {
#pragma unroll 1
    for (int row = 0; row < rows_; row += kRowsAtOnce) {
      const uint32_t start = start_of(row + own_row());
      const bool reads = start != kAbsent && bytes > 0;
      start_partial_copy(place + own_offset(row), reads ? column + start : tokens_.values.data,
                         reads ? bytes : 0);
    }
  }

  const TokenRows& tokens_;
  int first_row_;
  int rows_;
  uint32_t starts_[kRowsPerLane];  // of rows `lane`, `lane + 32` and so on
};

struct GatherLoader : TmaLoader {
  static constexpr int kStageArrivals = 1 + kWarpSize;

  template <class Config>
  OCTILE_DEVICE static void run(const GemmParams& params, const Tiles<Config>& tiles, bool pdl) {
    Config::plan(params).cluster.rows > 1 ? fill_stages<Config, true>(params, tiles, pdl)
                                          : fill_stages<Config, false>(params, tiles, pdl);
  }

 private:
  template <class Config, bool kSharesWeights>
  OCTILE_DEVICE static void fill_stages(const GemmParams& params, TileCursor tiles, bool pdl) {
    StageCursor<typename Config::Stage> stage(Config::shared(params));
    wait_for_headers<Config>(params);
    wait_for_previous_kernel();
    if (lane_index() == 0) arrive(header().loader_started);
    for (Tile tile = tiles.front(); uniform(tile.exists()); tile = tiles.front()) {
      tiles.pop_as_warp();
      const GatheredRows<Config> tokens(params.token_rows, tile);
      const WeightBoxes<Config, kSharesWeights> weights(params, tile);
      const int blocks = Config::k_blocks(tile);
      const int handover_block = greater(blocks - Config::plan(params).handover_blocks, 0);
#pragma unroll 1
      for (int block = 0; block < blocks; ++block, stage.advance()) {
        const int k = k_of<Config>(tile, block);
        let_next_kernel_start(pdl && tile.is_last && block == handover_block);
        stage.wait_until_empty();
        if (elect_one()) {
          arrive_expecting(stage->full, weights.bytes());
          weights.load(Config::kSwapped ? stage->left : stage->right, k, stage->full);
        }
        __syncwarp();
        tokens.load(*stage, k);
      }
    }
    let_next_kernel_start(pdl);
    wait_for_copies();
    if (kSharesWeights) outlive_partners<Config>(params, stage);
  }
};

}  // namespace octile::detail
