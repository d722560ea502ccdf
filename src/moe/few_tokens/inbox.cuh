// The sums of all a job's units, in the shared memory of its first CTA.
//
// `inbox_full[w]` says that math warp w of every CTA has delivered. The first CTA's warp arrives on
// it, and the others' bytes are counted. An inbox is used once.
#pragma once

#include "gemm/sm90/pipeline/pipeline.cuh"
#include "moe/few_tokens/params.h"

namespace octile::detail {

class Inbox {
 public:
  OCTILE_DEVICE explicit Inbox(const PieceParams& params)
      : params_(params), parts_(params.k_splits) {}

  /// For a math warp. The token is the first column of its wgmmas.
  OCTILE_DEVICE void send(int unit, int warp, const float* sums) const {
    if (lane_index() % 4 != 0) return;
    float2& place = units()[unit].lanes[warp * kLanesPerStrip + lane_index() / 4];
    const float2 pair{sums[0], sums[2]};
    if (cluster_rank() == 0) {
      place = pair;
    } else {
      store_remote(address_in_cta(&place, 0), pair, address_in_cta(&header().inbox_full[warp], 0));
    }
  }

  /// For a math warp that has sent all its units.
  OCTILE_DEVICE void close(int warp) const {
    if (cluster_rank() != 0) return;
    const int remote_units = params_.units - params_.units_of_rank[0].size();
    __syncwarp();
    if (lane_index() == 0) {
      arrive_expecting(header().inbox_full[warp],
                       remote_units * kLanesPerStrip * int{sizeof(float2)});
    }
  }

  // The rest is for the finishing warp.

  /// Which of a piece's columns the lane's `i`-th sum belongs to.
  OCTILE_DEVICE static int own_col(int i) {
    return own_strip() * kWarpRows + i * kLanesPerStrip + lane_index() % kLanesPerStrip;
  }

  /// It then applies any column scales and biases, for which `place_of(piece, i)` gives the expert
  /// and the column.
  template <class PlaceOf>
  OCTILE_DEVICE void wait_until_full(PlaceOf place_of) {
#pragma unroll
    for (int warp = 0; warp < kStrips; ++warp) wait_for_cluster(header().inbox_full[warp], 0);
    if (params_.gemm.descriptors.output.has_column_terms()) [[unlikely]]
      apply_column_terms(place_of);
  }

  /// Two for each of kPieces pieces, over the whole of K.
  template <int kPieces>
  OCTILE_DEVICE void read(int first_piece, float* sums) const {
    const bool starts_later = parts_ > 2 && own_strip() < params_.first_parts;
    const int first = starts_later ? own_strip() : 0;
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) sums[i] = -0.0F;  // which adds nothing
#pragma unroll 1
    for (int turn = 0; turn < parts_; ++turn) {
      const int part = turn == 0 ? first : turn - (turn <= first ? 1 : 0);
#pragma unroll
      for (int i = 0; i < 2 * kPieces; i += 2) {
        const float2 pair = own_pair(first_piece + i / 2, part);
        sums[i] += pair.x;
        sums[i + 1] += pair.y;
      }
    }
  }

 private:
  static constexpr int kStrips = kPieceCols / kWarpRows;
  static constexpr int kLanesPerStrip = kWarpSize / kStrips;

  OCTILE_DEVICE static int own_strip() { return lane_index() / kLanesPerStrip; }
  [[nodiscard]] OCTILE_DEVICE UnitSums* units() const {
    return reinterpret_cast<UnitSums*>(shared_base() + params_.gemm.shared.stages_end);
  }
  [[nodiscard]] OCTILE_DEVICE float2& own_pair(int piece, int part) const {
    return units()[piece * params_.k_splits + part].lanes[lane_index()];
  }

  /// Leaves each piece's results as its only part.
  template <class PlaceOf>
  OCTILE_DEVICE void apply_column_terms(PlaceOf place_of) {
    const Output& output = params_.gemm.descriptors.output;
#pragma unroll 1
    for (int piece = 0; piece * params_.k_splits < params_.units; ++piece) {
      float sums[2];
      read<1>(piece, sums);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto [expert, col] = place_of(piece, i);
        if (expert < 0) continue;
        sums[i] = finish_sum(sums[i], output.column_scales.load_or(1.0F, expert, 0, col),
                             output.bias.load_or(0.0F, expert, 0, col), 1.0F);
      }
      own_pair(piece, 0) = {sums[0], sums[1]};
    }
    parts_ = 1;
  }

  const PieceParams& params_;
  int parts_;
};

}  // namespace octile::detail
