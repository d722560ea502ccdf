// Properties of the scheduler, for every grouping and any grid, tile shape and cluster shape.
#include "core/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "core/kernel_table.h"
#include "core/lanes.h"
#include "support/workload.h"

namespace octile::test {
namespace {

using namespace detail;

constexpr unsigned kSeeds = 1000;

/// One CTA's tiles, in the order that it computes them.
using Queue = std::vector<Tile>;
/// The queues of a cluster's CTAs, by rank.
using Cluster = std::vector<Queue>;

Tiling random_tiling(Random& random) {
  const int unit = random.pick({8, 16, 64});
  const TileShape invented{unit * random.between(1, 4), random.between(16, 300), unit};
  const TileShape compiled = kKernels[random.between(0, kKernelCount - 1)].tile();
  return {.tile = random.one_in(2) ? invented : compiled,
          .cluster = random.pick<ClusterShape>(
              {{}, {.rows = 2}, {.cols = 2}, {.k_splits = random.between(2, 8)}}),
          .band = random.magnitude(5)};
}

/// Every tile that a random grid computes for a random workload.
struct Schedule {
  Random random;
  Workload workload;
  Tiling tiling;
  std::vector<Cluster> grid;

  Schedule(Grouping grouping, unsigned seed)
      : random(seed),
        workload(grouping, random),
        tiling(random_tiling(random)),
        grid(random.one_in(2) ? random.between(1, 4) : random.between(1, 140)) {
    const auto clusters = static_cast<int>(grid.size());
    for (int cluster = 0; cluster < clusters; ++cluster) {
      for (int rank = 0; rank < tiling.cluster.size(); ++rank) {
        grid[cluster].push_back(queue_of({cluster, clusters, rank}));
      }
    }
  }

  [[nodiscard]] Queue queue_of(Seat seat) const {
    Queue queue;
    Scheduler<SingleLane> scheduler(workload.groups(), tiling, seat);
    while (scheduler.advance()) {
      EXPECT_TRUE(scheduler.holds_tile());
      queue.push_back(scheduler.tile());
    }
    return queue;
  }

  /// The tiles that write output, with the parts of a split K range joined again.
  [[nodiscard]] std::vector<Tile> whole_tiles() const {
    std::vector<Tile> tiles;
    for (const Cluster& cluster : grid) {
      const size_t first = tiles.size();
      for (const Queue& queue : cluster) {
        if (tiling.cluster.k_splits == 1 || &queue == &cluster.front()) {
          tiles.insert(tiles.end(), queue.begin(), queue.end());
          continue;
        }
        for (size_t i = 0; i < queue.size(); ++i) tiles.at(first + i).k_blocks += queue[i].k_blocks;
      }
    }
    std::erase_if(tiles, [](const Tile& tile) { return tile.rows == 0 || tile.cols == 0; });
    return tiles;
  }
};

bool lies_in(const Tile& tile, const Region& region) {
  return tile.group == region.group && region.rows.begin <= tile.first_row &&
         tile.first_row + tile.rows <= region.rows.end && region.cols.begin <= tile.first_col &&
         tile.first_col + tile.cols <= region.cols.end;
}

bool intersect(const Tile& a, const Tile& b) {
  return a.first_row < b.first_row + b.rows && b.first_row < a.first_row + a.rows &&
         a.first_col < b.first_col + b.cols && b.first_col < a.first_col + a.cols;
}

/// Tiles that lie in a region, are disjoint and add up to its area cover each element once.
void check_partition(const Region& region, const std::vector<Tile>& tiles) {
  int area = 0;
  for (auto tile = tiles.begin(); tile != tiles.end(); ++tile) {
    const bool is_lowest = tile->first_row + tile->rows == region.rows.end;
    ASSERT_EQ(tile->padding_rows, is_lowest ? region.padding_rows : 0);
    ASSERT_EQ(tile->first_k_block, region.k_blocks.begin);
    ASSERT_EQ(tile->first_k_block + tile->k_blocks, region.k_blocks.end);
    ASSERT_TRUE(std::none_of(tiles.begin(), tile,
                             [&](const Tile& other) { return intersect(*tile, other); }));
    area += tile->rows * tile->cols;
  }
  ASSERT_EQ(area, (region.rows.end - region.rows.begin) * (region.cols.end - region.cols.begin));
}

void check_coverage(const Schedule& schedule) {
  const std::vector<Region>& regions = schedule.workload.regions();
  std::vector<std::vector<Tile>> tiles_by_region(regions.size());
  for (const Tile& tile : schedule.whole_tiles()) {
    const auto home =
        std::ranges::find_if(regions, [&](const Region& region) { return lies_in(tile, region); });
    ASSERT_NE(home, regions.end()) << "a tile of group " << tile.group << " is out of bounds";
    tiles_by_region[home - regions.begin()].push_back(tile);
  }
  for (size_t i = 0; i < regions.size(); ++i) {
    ASSERT_NO_FATAL_FAILURE(check_partition(regions[i], tiles_by_region[i])) << "region " << i;
  }
}

void check_queue(const Queue& queue, const Schedule& schedule) {
  for (const Tile& tile : queue) {
    ASSERT_TRUE(0 <= tile.group && tile.group < schedule.workload.groups().count);
    ASSERT_TRUE(0 <= tile.rows && tile.rows <= schedule.tiling.tile.rows);
    ASSERT_TRUE(0 <= tile.cols && tile.cols <= schedule.tiling.tile.cols);
    ASSERT_GE(tile.k_blocks, 0);
    ASSERT_TRUE(!tile.is_last || &tile == &queue.back());
  }
}

void check_partners(const Tile& first, const Tile& second, const ClusterShape& shape) {
  const bool splits_k = shape.k_splits > 1;
  ASSERT_EQ(second.group, first.group);
  ASSERT_EQ(second.first_k_block, first.first_k_block + (splits_k ? first.k_blocks : 0));
  ASSERT_TRUE(splits_k || second.k_blocks == first.k_blocks);
  if (shape.rows == 1) {
    ASSERT_EQ(second.first_row, first.first_row);
    ASSERT_EQ(second.rows, first.rows);
  }
  if (shape.cols == 1) {
    ASSERT_EQ(second.first_col, first.first_col);
    ASSERT_EQ(second.cols, first.cols);
  }
}

void check_cluster(const Cluster& cluster, const ClusterShape& shape) {
  for (size_t rank = 1; rank < cluster.size(); ++rank) {
    ASSERT_EQ(cluster[rank].size(), cluster[0].size());
    for (size_t i = 0; i < cluster[rank].size(); ++i) {
      ASSERT_NO_FATAL_FAILURE(check_partners(cluster[rank - 1][i], cluster[rank][i], shape));
    }
  }
}

using Scheduling = testing::TestWithParam<Grouping>;

TEST_P(Scheduling, CoversEveryElementAndKBlockOnce) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    ASSERT_NO_FATAL_FAILURE(check_coverage({GetParam(), seed})) << "seed " << seed;
  }
}

TEST_P(Scheduling, YieldsOnlyTilesThatAKernelCanTake) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const Schedule schedule(GetParam(), seed);
    for (const Cluster& cluster : schedule.grid) {
      for (const Queue& queue : cluster) {
        ASSERT_NO_FATAL_FAILURE(check_queue(queue, schedule)) << "seed " << seed;
      }
    }
  }
}

TEST_P(Scheduling, ClusterPartnersAgree) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const Schedule schedule(GetParam(), seed);
    for (const Cluster& cluster : schedule.grid) {
      ASSERT_NO_FATAL_FAILURE(check_cluster(cluster, schedule.tiling.cluster)) << "seed " << seed;
    }
  }
}

std::string grouping_name(const testing::TestParamInfo<Grouping>& info) {
  return std::array{"uniform", "offsets", "counts", "runs", "k_offsets", "list"}.at(info.index);
}

INSTANTIATE_TEST_SUITE_P(, Scheduling,
                         testing::Values(Grouping::kUniform, Grouping::kOffsets, Grouping::kCounts,
                                         Grouping::kRuns, Grouping::kKOffsets, Grouping::kList),
                         grouping_name);

}  // namespace
}  // namespace octile::test
