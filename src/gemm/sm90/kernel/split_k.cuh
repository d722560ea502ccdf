// Adds up the sums of a cluster whose CTAs each took a part of K.
//
// Math warp w's outputs belong to the CTA that took part w % k_splits, or to the first if the warps
// must meet to quantize them. The others send their sums from registers straight into that CTA's
// inbox, and its warp adds them to its own by rank, so the bits are the same on every run. An inbox
// is used once: a grid that splits K has a cluster for every job.
#pragma once

#include "gemm/sm90/pipeline/pipeline.cuh"

namespace octile::detail {

template <class Config>
class SplitK {
 public:
  using Sums = typename Config::Sums;

  OCTILE_DEVICE SplitK(const GemmParams& params, int warp)
      : params_(params), splits_(Config::plan(params).cluster.k_splits), warp_(warp) {}

  /// Returns whether this warp now holds whole sums.
  OCTILE_DEVICE bool reduce(const Tile& tile, Sums& sums) const {
    if (!Config::kCanSplitK || splits_ == 1) return true;
    int owner = warp_;
    float4* inbox = reinterpret_cast<float4*>(shared_base() + Config::shared(params_).stages_end) +
                    lane_index();
    const int owners = Config::kWarpsShareBlocks ? 1 : splits_;
    for (; owner >= owners; owner -= owners) inbox += (splits_ - 1) * kMessageQuads;

    const ClusterShape cluster = Config::plan(params_).cluster;
    const auto [row, col, split] = cluster.place_of(cluster_rank());
    const int lanes = lanes_with_rows(tile);
    if (split != owner) {
      if (lane_index() >= lanes) return false;
      send(sums, inbox + (split < owner ? split : split - 1) * kMessageQuads,
           cluster.rank_of({row, col, owner}));
      return false;
    }
    receive(sums, inbox, lanes);
    return true;
  }

 private:
  static constexpr int kSlabQuads = Config::kWidth / 8;
  static constexpr int kQuads = Config::kSlabs * kSlabQuads;
  static constexpr int kMessageQuads = kQuads * kWarpSize;

  /// Only these send. The others add up whatever their inbox holds, and nothing stores that.
  [[nodiscard]] OCTILE_DEVICE int lanes_with_rows(const Tile& tile) const {
    const int rows = Config::left_rows(tile) - Config::first_left_row(warp_, 0);
    constexpr int kLanesPerRow = 4;
    return clamp(rows * kLanesPerRow, 0, int{kWarpSize});
  }

  OCTILE_DEVICE static float* quad(Sums& sums, int index) {
    return &sums[index / kSlabQuads][index % kSlabQuads * 4];
  }

  OCTILE_DEVICE void send(Sums& sums, const float4* message, int owner) const {
    const uint32_t address = address_in_cta(message, owner);
    const uint32_t barrier = address_in_cta(&header().inbox_full[warp_], owner);
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float* sum = quad(sums, i);
      store_remote(address + i * kWarpSize * sizeof(float4),
                   float4{detached(sum[0]), detached(sum[1]), detached(sum[2]), detached(sum[3])},
                   barrier);
    }
  }

  OCTILE_DEVICE void receive(Sums& sums, const float4* inbox, int lanes) const {
    Barrier& full = header().inbox_full[warp_];
    if (lane_index() == 0) arrive_expecting(full, (splits_ - 1) * kQuads * lanes * sizeof(float4));
    wait_for_cluster(full, 0);
#pragma unroll 1
    for (int sender = 0; sender < splits_ - 1; ++sender, inbox += kMessageQuads) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float4 part = inbox[i * kWarpSize];
        float* sum = quad(sums, i);
        sum[0] += part.x;
        sum[1] += part.y;
        sum[2] += part.z;
        sum[3] += part.w;
      }
    }
  }

  const GemmParams& params_;
  int splits_;
  int warp_;
};

}  // namespace octile::detail
