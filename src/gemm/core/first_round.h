// The tiles that a grid starts with, when all groups have one extent. A whole CTA waits for its
// first tile, so the host does the divisions that the scheduler would.
#pragma once

#include "gemm/core/tile.h"

namespace octile::detail {

inline constexpr int kMaxClusters = 1 << 15;

/// Divides numbers below kMaxClusters with one multiplication.
class Divisor {
 public:
  Divisor() = default;
  explicit constexpr Divisor(int value)
      : value_(clamp(value, 1, kMaxClusters)), multiplier_(ceil_div(1U << 31, value_)) {}

  struct Result {
    unsigned quotient;
    unsigned remainder;
  };

  [[nodiscard]] OCTILE_PORTABLE Result divide(unsigned number) const {
    const auto quotient = static_cast<unsigned>(uint64_t{2 * number} * multiplier_ >> 32);
    return {quotient, number - quotient * value_};
  }

 private:
  unsigned value_ = 1;
  unsigned multiplier_ = 0;
};

class FirstRound {
 public:
  /// It has no tiles.
  FirstRound() = default;

  FirstRound(int groups, const Extent& extent, const Tiling& tiling, int clusters)
      : extent_(extent), job_cols_(tiling.job_cols(extent)), clusters_(clusters) {
    const int job_rows = tiling.job_rows(extent);
    const int64_t jobs = int64_t{groups} * job_rows * job_cols_;
    if (jobs == 0) return;
    jobs_ = static_cast<int>(lesser<int64_t>(jobs, int64_t{2} * kMaxClusters));
    row_units_ = tiling.row_units(extent);
    k_blocks_ = EvenShares::of(extent.k_blocks, tiling.cluster.k_splits);
    band_rows_ = lesser(tiling.band, job_rows);
    whole_bands_ = job_rows / band_rows_;
    group_jobs_ = Divisor(job_rows * job_cols_);
    band_jobs_ = Divisor(band_rows_ * job_cols_);
    band_height_ = Divisor(band_rows_);
    last_band_height_ = Divisor(job_rows % band_rows_);
  }

  /// `tiling` is the constructor's, of which a kernel knows a part when it is compiled.
  [[nodiscard]] OCTILE_PORTABLE Tile tile(const Tiling& tiling, int cluster, int rank) const {
    if (cluster >= jobs_) return {};
    const auto [group, in_group] = group_jobs_.divide(cluster);
    const auto [band, in_band] = band_jobs_.divide(in_group);
    const Divisor height = band < whole_bands_ ? band_height_ : last_band_height_;
    const auto [step, row] = height.divide(in_band);
    const JobPosition job = JobPosition::in_band(band, band * band_rows_ + row, step, job_cols_);
    Tile tile = tile_at(tiling, static_cast<int>(group), tiling.place_of(job, rank));
    tile.is_last = cluster + clusters_ >= jobs_;
    return tile;
  }

  /// `place` counts through all the tiles of the group.
  [[nodiscard]] OCTILE_PORTABLE Tile tile_at(const Tiling& tiling, int group, Place place) const {
    return tiling.tile_at({.index = group, .extent = extent_},
                          tiling.rows_of(extent_, row_units_[place.row]), place.col,
                          k_blocks_[place.split]);
  }

 private:
  Extent extent_;
  EvenShares row_units_{};
  EvenShares k_blocks_{};
  int job_cols_ = 0;
  int clusters_ = 0;
  int jobs_ = 0;  // as far as two rounds reach
  int band_rows_ = 0;
  unsigned whole_bands_ = 0;
  Divisor group_jobs_;
  Divisor band_jobs_;
  Divisor band_height_;
  Divisor last_band_height_;
};

}  // namespace octile::detail
