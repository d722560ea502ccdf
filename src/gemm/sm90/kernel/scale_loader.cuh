// The two warps that put each K block's scales into its stage. They go through registers, so they
// may lie in any strides and type, and no kernel has to rearrange them first.
//
// wgmma leaves shared memory few free cycles, and L1 is the same hardware. Copying floats one by
// one with `cp.async` takes too many of them. So a round of several K blocks is loaded at once, as
// a vector where the scales are row-major, while the round before it is stored.
#pragma once

#include "gemm/sm90/kernel/prefetch.cuh"
#include "gemm/sm90/output/zero_fill.cuh"
#include "gemm/sm90/pipeline/start.cuh"
#include "sm90/wgmma.cuh"

namespace octile::detail {

inline constexpr int kScaleLanes = kScaleWarps * kWarpSize;

/// How scales are read.
enum class ScaleAccess { kVectors, kFloats, kAnyType };

/// What an operand without scales reads, with strides of 0.
__device__ const float4 kUnitScales = {1.0F, 1.0F, 1.0F, 1.0F};

template <bool kIsLeft>
OCTILE_DEVICE void put_scale(float& place, float scale) {
  place = scale;
}

/// TF32 has 11 bits, so a scale is split in two, and each part meets both parts of the other
/// side's.
template <bool kIsLeft>
OCTILE_DEVICE void put_scale(ScaleTerms& place, float scale) {
  if (kIsLeft) scale *= 0.5F;  // the wgmma reads every term twice
  const float high = tf32_part(scale);
  const float low = scale - high;
  place = kIsLeft ? ScaleTerms{high, high, low, low} : ScaleTerms{high, low, high, low};
}

/// One lane's part in gathering an operand's scales for a tile: kCount of them, kStep rows apart.
/// Rows past the tile's edge get stale scales, which meet only outputs that are never stored.
template <int kCount, int kStep, int kRound, bool kIsIndexed = false>
class ScaleGather {
  static constexpr int kPasses = ceil_div(kCount, kScaleLanes);

 public:
  struct alignas(kRound * sizeof(float)) Vector {
    uint32_t bits[kRound];
  };
  struct Round {
    Vector passes[kPasses];
  };

  /// `indices` counts only with kIsIndexed.
  OCTILE_DEVICE ScaleGather(const ScaleSource& source, int group, int first_row, int rows,
                            int first_block, const RowGather& indices = {})
      : source_(source), lane_rows_(rows - lane() * kStep) {
    const void* data = source.data != nullptr ? source.data : &kUnitScales;
#pragma unroll
    for (int pass = 0; pass < lesser(int{kPasses}, 2); ++pass) {
      int row = first_row + (pass * kScaleLanes + lane()) * kStep;
      if constexpr (kIsIndexed) {
        // A row of zeros keeps the scale of 0 that a Round starts with.
        row = has_row(pass) ? indices.token(row) : -1;
        if (row < 0) absent_passes_ |= 1 << pass;
      }
      row >>= source.row_shift;
      next_[pass] = static_cast<const uint8_t*>(data) + group * source.group_bytes +
                    row * source.row_bytes + first_block * source.block_bytes;
    }
  }

  /// Starts loading the next round, of which the first `blocks` K blocks are wanted.
  template <ScaleAccess kAccess>
  OCTILE_DEVICE void load(Round& round, int blocks) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (kIsIndexed ? absent_passes_ >> pass & 1 : !has_row(pass)) continue;
      // Two passes cover 128 rows, so this step is right for 1x128 and for 128x128 scales.
      const uint8_t* address = next_[pass % 2] + pass / 2 * source_.bytes_per_128_rows;
      Vector& vector = round.passes[pass];
      if constexpr (kAccess == ScaleAccess::kVectors) {
        vector = *reinterpret_cast<const Vector*>(address);
      } else {
#pragma unroll
        for (int i = 0; i < kRound; ++i, address += source_.block_bytes) {
          if (i >= blocks) continue;
          vector.bits[i] =
              is_e8m0<kAccess>() ? *address : *reinterpret_cast<const uint32_t*>(address);
        }
      }
    }
    for (const uint8_t*& address : next_) address += kRound * source_.block_bytes;
  }

  template <ScaleAccess kAccess, bool kIsLeft, class Scale>
  OCTILE_DEVICE void store(const Round& round, int block, Scale* stage_scales) const {
    constexpr bool kPairsRows = kStep == 1 && sizeof(Scale) == sizeof(float);
    Scale* place = stage_scales + (kPairsRows ? scale_position(lane()) : lane());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t bits = round.passes[pass].bits[block];
      const float scale = is_e8m0<kAccess>() ? decode_e8m0(bits) : __uint_as_float(bits);
      if (pass * kScaleLanes + lane() < kCount)
        put_scale<kIsLeft>(place[pass * kScaleLanes], scale);
    }
  }

  OCTILE_DEVICE void prefetch() const {
    if (lane_rows_ > 0) prefetch_to_l2(next_[0]);
  }

 private:
  static_assert(kPasses <= 2 || (2 * kScaleLanes * kStep == kBlock && !kIsIndexed));

  OCTILE_DEVICE static int lane() { return static_cast<int>(threadIdx.x % kScaleLanes); }
  [[nodiscard]] OCTILE_DEVICE bool has_row(int pass) const {
    return pass * kScaleLanes * kStep < lane_rows_;
  }

  template <ScaleAccess kAccess>
  [[nodiscard]] OCTILE_DEVICE bool is_e8m0() const {
    return kAccess == ScaleAccess::kAnyType && source_.is_e8m0;
  }

  const ScaleSource& source_;
  int lane_rows_;          // from this lane's first row to the tile's edge
  int absent_passes_ = 0;  // a bit for each
  const uint8_t* next_[lesser(kPasses, 2)];
};

template <class Config>
class TileScales {
 public:
  using Stage = typename Config::Stage;

  // Rounds start on multiples of their length, to keep vectors aligned.
  OCTILE_DEVICE TileScales(const GemmParams& params, const Tile& tile)
      : descriptors_(Config::descriptors(params, tile)),
        skipped_(uniform(tile.k_blocks > 0 ? tile.first_k_block % kRound : 0)),
        blocks_(uniform(skipped_ + tile.k_blocks)),
        tokens_(descriptors_.token_scales, tile.group, tile.first_row, tile.rows,
                tile.first_k_block - skipped_, params.token_rows.gather),
        weights_(gather_weights(tile, 0)),
        up_(gather_weights(tile, params.activation.up_scale_row)) {}

  /// Fills in a stage for each of the tile's K blocks.
  OCTILE_DEVICE void fill(StageCursor<Stage>& stage) {
    const ScaleSource& tokens = descriptors_.token_scales;
    const ScaleSource& weights = descriptors_.weight_scales;
    if (blocks_ == 0) return;
    if (kRound > 1 && tokens.has_vectors && weights.has_vectors) {
      fill_by<ScaleAccess::kVectors>(stage);
    } else if (!tokens.is_e8m0 && !weights.is_e8m0) {
      fill_by<ScaleAccess::kFloats>(stage);
    } else {
      fill_by<ScaleAccess::kAnyType>(stage);
    }
  }

  OCTILE_DEVICE void prefetch_weight_scales() const { weights_.prefetch(); }

 private:
  static constexpr bool kSwapped = Config::kSwapped;
  static constexpr int kRowsPerWeightScale = kSwapped ? 1 : Config::kRowsPerRightScale;
  static constexpr int kPartScales = Config::kTileCols / kRowsPerWeightScale;
  static constexpr int kPasses = ceil_div(Config::kTileRows, kScaleLanes) +
                                 Config::kParts * ceil_div(kPartScales, kScaleLanes);
  /// Two rounds are in registers at a time. Addresses and counters take about 22 registers, and
  /// making ScaleTerms 6 more.
  static constexpr int kSpareRegisters = Config::kProducerRegisters - (Config::kIsOuter ? 28 : 22);
  static constexpr int kLongestRound = kSpareRegisters / (2 * kPasses);
  static constexpr int kRound = kLongestRound >= 4 ? 4 : kLongestRound >= 2 ? 2 : 1;
  using Tokens = ScaleGather<Config::kTileRows, 1, kRound, Config::kGathers>;
  using Weights = ScaleGather<kPartScales, kRowsPerWeightScale, kRound>;

  struct Round {
    typename Tokens::Round tokens;
    typename Weights::Round weights;
    typename Weights::Round up;
  };

  [[nodiscard]] OCTILE_DEVICE Weights gather_weights(const Tile& tile, int row_offset) const {
    return {descriptors_.weight_scales, tile.group, tile.first_col + row_offset, tile.cols,
            tile.first_k_block - skipped_};
  }

  template <ScaleAccess kAccess>
  OCTILE_DEVICE void load(Round& round, int blocks) {
    if constexpr (!Config::kQuantizesTokens) tokens_.template load<kAccess>(round.tokens, blocks);
    weights_.template load<kAccess>(round.weights, blocks);
    if constexpr (Config::kParts > 1) up_.template load<kAccess>(round.up, blocks);
  }

  template <ScaleAccess kAccess>
  OCTILE_DEVICE void store(const Round& round, int block, Stage& stage) const {
    auto* token_scales = kSwapped ? stage.right_scales : stage.left_scales;
    auto* weight_scales = kSwapped ? stage.left_scales : stage.right_scales;
    if constexpr (!Config::kQuantizesTokens)
      tokens_.template store<kAccess, !kSwapped>(round.tokens, block, token_scales);
    weights_.template store<kAccess, kSwapped>(round.weights, block, weight_scales);
    if constexpr (Config::kParts > 1)
      up_.template store<kAccess, kSwapped>(round.up, block, weight_scales + kPartScales);
  }

  template <ScaleAccess kAccess>
  OCTILE_DEVICE void fill_by(StageCursor<Stage>& stage) {
    Round next{};
    load<kAccess>(next, blocks_);
#pragma unroll 1
    for (int first = skipped_, remaining = blocks_; remaining > 0; first = 0, remaining -= kRound) {
      const Round round = next;
      if (remaining > kRound) load<kAccess>(next, remaining - kRound);
      const unsigned wanted = (1U << lesser(remaining, int{kRound})) - (1U << first);
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        if (kRound > 1 && (wanted >> i & 1) == 0) continue;
        stage.wait_until_empty();
        store<kAccess>(round, i, *stage);
        if (Config::kIsOuter) fence_shared_for_async_reads();
        __syncwarp();
        if (lane_index() == 0) arrive(stage->full);
        stage.advance();
      }
    }
  }

  const Descriptors& descriptors_;
  int skipped_;  // K blocks at the start of the first round that are not the tile's
  int blocks_;   // those, and the tile's
  Tokens tokens_;
  Weights weights_;
  Weights up_;  // in a gated tile, where `weights_` is the gate's
};

template <class Config>
OCTILE_DEVICE void load_scales(const GemmParams& params, Tiles<Config> tiles, int warp) {
  StageCursor<typename Config::Stage> stage(Config::shared(params));
  for (bool is_first = true;; is_first = false) {
    const Tile& tile = tiles.front();
    TileScales<Config> scales(params, tile);
    if (is_first) wait_for_headers<Config>(params);
    if (!Config::kHasOneTile && !uniform(tile.exists())) break;
    if (is_first) {
      scales.prefetch_weight_scales();
      wait_for_previous_kernel();
    }
    scales.fill(stage);
    // These warps are a few stages ahead of the math, and have the time.
    const Output& output = Config::descriptors(params, tile).output;
    if (output.adds()) prefetch_addend<Config, kScaleLanes>(output, tile);
    if (Config::kScaleWarpsZeroRows) zero_padding<Config, kScaleWarps>(params, tile, warp);
    if (Config::kHasOneTile) break;
    tiles.pop_as_warp();
  }
  if constexpr (Config::kScaleWarpsZeroRows) {
    zero_unused_rows<Config, kScaleWarps>(params, tiles.current(), warp);
  }
}

}  // namespace octile::detail
