// The unit of work, and how a group is cut into such units.
#pragma once

#include "core/groups.h"

namespace octile::detail {

/// What one CTA computes next: a rectangle of one group's output, over a range of K.
///
/// Where a cluster hangs over the edge of a group, a tile has no rows or no columns. Its CTA still
/// walks the K range, because its partners count on it. The empty half of a tile that was cut in
/// two has no K blocks either.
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
  /// Set only in the tile that marks the end: rows that belong to no group are still to be zeroed.
  bool leaves_rows_to_zero = false;

  [[nodiscard]] OCTILE_PORTABLE bool exists() const { return group >= 0; }
};

struct TileShape {
  int rows;
  int cols;
  int row_unit;  // a tile's cost grows in steps of this many rows
};

/// A CTA's place in its cluster. Ranks count down the rows, then across, and then along K.
struct Place {
  int row;
  int col;
  int split;
};

/// Which CTAs of a cluster receive an operand's loads, and the part that one of them asks for.
struct Sharing {
  int ctas;
  int part;
  int rank_mask;
};

/// How the CTAs of a cluster divide their work.
struct ClusterShape {
  int rows = 1;      // 1, 2 or 4 tiles one above another, which share weights
  int cols = 1;      // 1, 2 or 4 tiles side by side, which share tokens
  int k_splits = 1;  // parts of each tile's K range

  [[nodiscard]] OCTILE_PORTABLE int size() const { return rows * cols * k_splits; }
  /// How many CTAs, of consecutive ranks, work on the same part of K and keep in step.
  [[nodiscard]] OCTILE_PORTABLE int sharers() const { return rows * cols; }

  [[nodiscard]] OCTILE_PORTABLE Place place_of(int rank) const {
    const int column = divide(rank, rows);
    return {rank & (rows - 1), column & (cols - 1), divide(column, cols)};
  }
  [[nodiscard]] OCTILE_PORTABLE int rank_of(Place place) const {
    return (place.split * cols + place.col) * rows + place.row;
  }

  [[nodiscard]] OCTILE_PORTABLE Sharing weight_sharing(int rank) const {
    const int row = place_of(rank).row;
    return {rows, row, ((1 << rows) - 1) << (rank - row)};
  }
  [[nodiscard]] OCTILE_PORTABLE Sharing token_sharing(int rank) const {
    const int col = place_of(rank).col;
    const int pair = cols > 1 ? 1 | 1 << rows : 1;
    return {cols, col, (cols > 2 ? pair | pair << 2 * rows : pair) << (rank - col * rows)};
  }

  /// By 1, 2 or 4, without a division.
  OCTILE_PORTABLE static int divide(int count, int side) { return count >> (side >> 1); }
  OCTILE_PORTABLE static int divide_up(int count, int side) {
    return divide(count + side - 1, side);
  }
  friend bool operator==(const ClusterShape&, const ClusterShape&) = default;
};

/// Things dealt into runs that differ by at most one.
struct EvenShares {
  unsigned least;
  unsigned larger_runs;

  OCTILE_PORTABLE static EvenShares of(unsigned total, unsigned runs) {
    const unsigned least = total / runs;
    return {least, total - least * runs};
  }
  OCTILE_PORTABLE Span operator[](unsigned run) const {
    const unsigned begin = run * least + lesser(run, larger_runs);
    return {static_cast<int>(begin), static_cast<int>(begin + least + (run < larger_runs))};
  }
};

/// Where a job lies in its group, counted in jobs.
struct JobPosition {
  int row;
  int col;

  /// Odd bands run right to left, starting on the weights that the last band left in L2.
  OCTILE_PORTABLE static JobPosition in_band(unsigned band, unsigned row, unsigned step,
                                             unsigned cols) {
    return {static_cast<int>(row), static_cast<int>(band % 2 == 0 ? step : cols - 1 - step)};
  }
};

/// One of a group's jobs.
struct Job {
  int in_group;
  int overall;    // counting through all groups
  int per_round;  // how many jobs are dealt out at a time
  int half = -1;  // 0 or 1, if two clusters each take half of its rows
};

/// Cuts groups into jobs. A job is one tile for each CTA of a cluster.
struct Tiling {
  TileShape tile;
  ClusterShape cluster;
  /// Jobs go down a band of this many job rows before they move right, so that those in flight
  /// together cover a compact rectangle and find each other's operands in L2.
  int band;

  [[nodiscard]] OCTILE_PORTABLE int job_rows(const Extent& extent) const {
    return ClusterShape::divide_up(ceil_div(extent.rows, tile.rows), cluster.rows);
  }
  [[nodiscard]] OCTILE_PORTABLE int job_cols(const Extent& extent) const {
    return ClusterShape::divide_up(ceil_div(extent.cols, tile.cols), cluster.cols);
  }
  [[nodiscard]] OCTILE_PORTABLE int jobs(const Extent& extent) const {
    return job_rows(extent) * job_cols(extent);
  }

  /// A group's rows are shared out evenly, so that no tile is left with a sliver.
  [[nodiscard]] OCTILE_PORTABLE EvenShares row_units(const Extent& extent) const {
    return EvenShares::of(ceil_div(extent.rows, tile.row_unit), job_rows(extent) * cluster.rows);
  }
  [[nodiscard]] OCTILE_PORTABLE Span rows_of(const Extent& extent, Span units) const {
    return {lesser(units.begin * tile.row_unit, extent.rows),
            lesser(units.end * tile.row_unit, extent.rows)};
  }

  /// Groups of one height class have tiles of the same one or two heights. In class 0 all tiles are
  /// full.
  [[nodiscard]] OCTILE_PORTABLE int height_class(const Extent& extent) const {
    const unsigned units = ceil_div(extent.rows, tile.row_unit);
    const unsigned tiles = greater(job_rows(extent) * cluster.rows, 1);
    return 2 * static_cast<int>(tile.rows / tile.row_unit - units / tiles) - (units % tiles != 0);
  }

  /// The tile of one of a group's jobs that falls to the CTA of rank `rank`.
  [[nodiscard]] OCTILE_PORTABLE Tile tile_of(const Group& group, Job job, int rank) const {
    const Extent& extent = group.extent;
    const Place place = place_of(locate(job, job_rows(extent), job_cols(extent)), rank);
    Span units = row_units(extent)[place.row];
    Span k{0, extent.k_blocks};
    if (job.half >= 0) {
      const int middle = (units.begin + units.end + 1) / 2;
      units = job.half == 0 ? Span{units.begin, middle} : Span{middle, units.end};
      if (units.size() == 0) k.end = 0;
    }
    const Span rows = rows_of(extent, units);
    if (cluster.k_splits > 1) k = EvenShares::of(extent.k_blocks, cluster.k_splits)[place.split];
    return tile_at(group, rows, place.col, k);
  }

  /// A CTA's place among all the tiles of its group.
  [[nodiscard]] OCTILE_PORTABLE Place place_of(JobPosition job, int rank) const {
    const Place place = cluster.place_of(rank);
    return {job.row * cluster.rows + place.row, job.col * cluster.cols + place.col, place.split};
  }

  [[nodiscard]] OCTILE_PORTABLE Tile tile_at(const Group& group, Span rows, int tile_col,
                                             Span k) const {
    const Extent& extent = group.extent;
    const bool ends_group = rows.size() > 0 && rows.end == extent.rows;
    return {.group = group.index,
            .first_row = group.first_row + rows.begin,
            .rows = rows.size(),
            .first_col = tile_col * tile.cols,
            .cols = clamp(extent.cols - tile_col * tile.cols, 0, tile.cols),
            .first_k_block = group.first_k_block + k.begin,
            .k_blocks = k.size(),
            .padding_rows = ends_group ? group.padding_rows : 0};
  }

 private:
  [[nodiscard]] OCTILE_PORTABLE JobPosition locate(Job job, unsigned rows, unsigned cols) const {
    const unsigned band_rows = lesser<unsigned>(band, rows);
    const unsigned band_index = job.in_group / (band_rows * cols);
    const unsigned in_band = job.in_group - band_index * band_rows * cols;
    const unsigned height = lesser(band_rows, rows - band_index * band_rows);
    const unsigned step = in_band / height;
    unsigned row = in_band - step * height;
    // Tiles differ in height, so each round moves a cluster one row on. Otherwise those with the
    // short ones would run ahead, and no longer find their neighbours' weights in L2.
    if (job.overall >= job.per_round) {
      const unsigned round = (job.overall - row) / job.per_round;
      row += round * (height + 1 - job.per_round % height) % height;
      if (row >= height) row -= height;
    }
    return JobPosition::in_band(band_index, band_index * band_rows + row, step, cols);
  }
};

}  // namespace octile::detail
