// The unit of work, and how a group is cut into such units.
#pragma once

#include "core/groups.h"

namespace octile::detail {

/// What one CTA computes next: a rectangle of one group's output, over a range of K.
///
/// Where a cluster hangs over the edge of a group, a tile has no rows or no columns. Its CTA still
/// walks the K range, because its partner counts on it.
struct Tile {
  int group = -1;
  int first_row = 0;
  int rows = 0;
  int first_col = 0;
  int cols = 0;
  int first_k_block = 0;
  int k_blocks = 0;
  int padding_rows = 0;  // rows below the tile that are to be zeroed
  bool is_last = false;  // known to be this CTA's last tile

  [[nodiscard]] OCTILE_PORTABLE bool exists() const { return group >= 0; }
};

struct TileShape {
  int rows;
  int cols;
  int row_unit;  // a tile's cost grows in steps of this many rows
};

/// How the CTAs of a cluster divide their work. At most one of the three is more than 1.
struct ClusterShape {
  int rows = 1;      // tiles one above another, which share weights
  int cols = 1;      // tiles side by side, which share tokens
  int k_splits = 1;  // parts of one tile's K range

  [[nodiscard]] OCTILE_PORTABLE int size() const { return rows * cols * k_splits; }
  /// How many CTAs read what a multicast load brings.
  [[nodiscard]] OCTILE_PORTABLE int sharers() const { return rows * cols; }
  friend bool operator==(const ClusterShape&, const ClusterShape&) = default;
};

/// Part `index` of `total` things dealt into `parts` runs that differ by at most one.
OCTILE_PORTABLE Span even_share(unsigned total, unsigned parts, unsigned index) {
  const unsigned least = total / parts;
  const unsigned larger_parts = total - least * parts;
  const unsigned begin = index * least + lesser(index, larger_parts);
  return {static_cast<int>(begin), static_cast<int>(begin + least + (index < larger_parts))};
}

/// One of a group's jobs.
struct Job {
  int in_group;
  int overall;    // counting through all groups
  int per_round;  // how many jobs are dealt out at a time
};

/// Cuts groups into jobs. A job is one tile for each CTA of a cluster.
struct Tiling {
  TileShape tile;
  ClusterShape cluster;
  /// Jobs go down a band of this many job rows before they move right, so that those in flight
  /// together cover a compact rectangle and find each other's operands in L2.
  int band;

  [[nodiscard]] OCTILE_PORTABLE int job_rows(const Extent& extent) const {
    return pair_up(ceil_div(extent.rows, tile.rows), cluster.rows);
  }
  [[nodiscard]] OCTILE_PORTABLE int job_cols(const Extent& extent) const {
    return pair_up(ceil_div(extent.cols, tile.cols), cluster.cols);
  }
  [[nodiscard]] OCTILE_PORTABLE int jobs(const Extent& extent) const {
    return job_rows(extent) * job_cols(extent);
  }

  /// A group's rows are shared out evenly, so that no tile is left with a sliver.
  [[nodiscard]] OCTILE_PORTABLE Span rows_of(const Extent& extent, int tile_row) const {
    const Span units =
        even_share(ceil_div(extent.rows, tile.row_unit), job_rows(extent) * cluster.rows, tile_row);
    return {lesser(units.begin * tile.row_unit, extent.rows),
            lesser(units.end * tile.row_unit, extent.rows)};
  }

  /// The tile of one of a group's jobs that falls to the CTA of rank `rank`.
  [[nodiscard]] OCTILE_PORTABLE Tile tile_of(const Group& group, Job job, int rank) const {
    const Extent& extent = group.extent;
    const Position position = locate(job, job_rows(extent), job_cols(extent));
    const int tile_row = position.row * cluster.rows + (cluster.rows > 1 ? rank : 0);
    const int tile_col = position.col * cluster.cols + (cluster.cols > 1 ? rank : 0);

    const auto [first_row, end_row] = rows_of(extent, tile_row);
    const bool ends_group = first_row < end_row && end_row == extent.rows;
    const Span k = cluster.k_splits > 1 ? even_share(extent.k_blocks, cluster.k_splits, rank)
                                        : Span{0, extent.k_blocks};
    return {.group = group.index,
            .first_row = group.first_row + first_row,
            .rows = end_row - first_row,
            .first_col = tile_col * tile.cols,
            .cols = clamp(extent.cols - tile_col * tile.cols, 0, tile.cols),
            .first_k_block = group.first_k_block + k.begin,
            .k_blocks = k.size(),
            .padding_rows = ends_group ? group.padding_rows : 0};
  }

 private:
  struct Position {
    int row;
    int col;
  };

  /// ceil_div by 1 or 2, without a division.
  OCTILE_PORTABLE static int pair_up(int tiles, int per_job) {
    return per_job > 1 ? (tiles + 1) >> 1 : tiles;
  }

  [[nodiscard]] OCTILE_PORTABLE Position locate(Job job, unsigned rows, unsigned cols) const {
    const unsigned band_rows = lesser<unsigned>(band, rows);
    const unsigned band_index = job.in_group / (band_rows * cols);
    const unsigned in_band = job.in_group - band_index * band_rows * cols;
    const unsigned height = lesser(band_rows, rows - band_index * band_rows);
    const unsigned step = in_band / height;
    unsigned row = in_band - step * height;
    // Tiles differ in height. Were a cluster to get the same row in every round, those with the
    // short ones would run ahead, and no longer find their neighbours' weights in L2.
    if (job.overall >= job.per_round) row = (row + (job.overall - row) / job.per_round) % height;
    // Odd bands run right to left, starting on the weights that the last band left in L2.
    return {static_cast<int>(band_index * band_rows + row),
            static_cast<int>(band_index % 2 == 0 ? step : cols - 1 - step)};
  }
};

}  // namespace octile::detail
