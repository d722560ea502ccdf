// Properties of the scheduler, for every grouping and any grid, tile shape and cluster shape.
#include "gemm/core/scheduler.h"

#include "gemm/core/first_round.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <tuple>

#include "core/lanes.h"
#include "gemm/core/shared_memory.h"
#include "runtime/hardware.h"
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
  ClusterShape cluster{random.pick({1, 1, 2, 4}), random.pick({1, 1, 2, 4})};
  if (cluster.size() > kMaxClusterSize) cluster.cols = 2;
  if (random.one_in(3)) cluster.k_splits = random.between(1, kMaxClusterSize / cluster.size());
  return {.tile = random.one_in(2) ? invented : compiled,
          .cluster = cluster,
          .band = random.magnitude(5)};
}

/// Every tile that a random grid computes for a random workload.
struct Schedule {
  Random random;
  Workload workload;
  Tiling tiling;
  std::vector<Cluster> grid;
  Groups groups = workload.groups();

  Schedule(Grouping grouping, unsigned seed)
      : random(seed),
        workload(grouping, random),
        tiling(random_tiling(random)),
        grid(random.one_in(2) ? random.between(1, 4) : random.between(1, 140)) {
    groups.is_sorted = grouping != Grouping::kUniform && seed % 2 == 1;
    groups.halves_last_round = grouping != Grouping::kUniform && seed % 4 >= 2 &&
                               tiling.cluster.rows * tiling.cluster.k_splits == 1;
    const auto clusters = static_cast<int>(grid.size());
    for (int cluster = 0; cluster < clusters; ++cluster) {
      for (int rank = 0; rank < tiling.cluster.size(); ++rank) {
        grid[cluster].push_back(queue_of({cluster, clusters, rank}));
      }
    }
  }

  [[nodiscard]] Queue queue_of(GridPosition position) const {
    Queue queue;
    Scheduler<SingleLane> scheduler(groups, tiling, position);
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
      const size_t sharers = tiling.cluster.sharers();
      for (size_t rank = 0; rank < sharers; ++rank) {
        for (size_t i = 0; i < cluster[rank].size(); ++i) {
          tiles.push_back(cluster[rank][i]);
          for (size_t part = rank + sharers; part < cluster.size(); part += sharers) {
            tiles.back().k_blocks += cluster[part].at(i).k_blocks;
          }
        }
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

auto rows_of(const Tile& tile) { return std::tuple{tile.group, tile.first_row, tile.rows}; }
auto cols_of(const Tile& tile) { return std::tuple{tile.group, tile.first_col, tile.cols}; }
auto depth_of(const Tile& tile) { return std::tuple{tile.first_k_block, tile.k_blocks}; }

/// The CTAs that receive an operand all want the same rows of it, and each asks for another part.
void check_sharing(const std::vector<Tile>& job, int rank, auto sharing_of, auto operand_of) {
  const Sharing own = sharing_of(rank);
  unsigned parts = 0;
  for (int other = 0; other < std::ssize(job); ++other) {
    if ((own.rank_mask >> other & 1) == 0) continue;
    ASSERT_EQ(sharing_of(other).rank_mask, own.rank_mask);
    ASSERT_EQ(operand_of(job[other]), operand_of(job[rank]));
    ASSERT_EQ(depth_of(job[other]), depth_of(job[rank]));
    parts += 1U << sharing_of(other).part;
  }
  ASSERT_EQ(own.rank_mask >> rank & 1, 1);
  ASSERT_EQ(own.rank_mask >> job.size(), 0);
  ASSERT_EQ(parts, (1U << own.ctas) - 1);
}

void check_job(const std::vector<Tile>& job, const ClusterShape& shape) {
  for (int rank = 0; rank < shape.size(); ++rank) {
    ASSERT_EQ(shape.rank_of(shape.place_of(rank)), rank);
    check_sharing(job, rank, [&](int of) { return shape.token_sharing(of); }, rows_of);
    check_sharing(job, rank, [&](int of) { return shape.weight_sharing(of); }, cols_of);
    if (rank < shape.sharers()) continue;
    const Tile& earlier = job[rank - shape.sharers()];
    ASSERT_EQ(rows_of(job[rank]), rows_of(earlier));
    ASSERT_EQ(cols_of(job[rank]), cols_of(earlier));
    ASSERT_EQ(job[rank].first_k_block, earlier.first_k_block + earlier.k_blocks);
  }
}

void check_cluster(const Cluster& cluster, const ClusterShape& shape) {
  for (const Queue& queue : cluster) ASSERT_EQ(queue.size(), cluster[0].size());
  for (size_t i = 0; i < cluster[0].size(); ++i) {
    std::vector<Tile> job;
    for (const Queue& queue : cluster) job.push_back(queue[i]);
    ASSERT_NO_FATAL_FAILURE(check_job(job, shape));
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

TEST(Halving, AShortLastRoundIsSharedWithIdleClusters) {
  const std::array ends{512, 640, 740, 760};
  const Groups groups{.grouping = Grouping::kOffsets,
                      .count = 4,
                      .extent = {760, 128, 9},
                      .routing = ends.data(),
                      .halves_last_round = true};
  std::vector<std::tuple<int, int, int>> second_tiles;
  for (int cluster = 0; cluster < 5; ++cluster) {
    Scheduler<SingleLane> scheduler(groups, {.tile = {128, 128, 64}, .band = 1}, {cluster, 5, 0});
    ASSERT_TRUE(scheduler.advance());
    if (!scheduler.advance()) continue;
    const Tile tile = scheduler.tile();
    second_tiles.emplace_back(tile.first_row, tile.rows, tile.k_blocks);
    EXPECT_TRUE(tile.is_last);
    EXPECT_FALSE(scheduler.advance());
  }
  const decltype(second_tiles) expected{{640, 64, 9}, {704, 36, 9}, {740, 20, 9}, {760, 0, 0}};
  EXPECT_EQ(second_tiles, expected);
}

auto all_of(const Tile& tile) {
  return std::tuple{rows_of(tile), cols_of(tile), depth_of(tile), tile.padding_rows};
}

void check_shortcut(const Schedule& schedule, GridPosition position) {
  const Groups& groups = schedule.workload.groups();
  const Queue& expected = schedule.grid[position.cluster][position.rank];
  const Tile first = FirstRound(groups.count, groups.extent, schedule.tiling, position.clusters)
                         .tile(schedule.tiling, position.cluster, position.rank);
  ASSERT_EQ(first.exists(), !expected.empty());
  Scheduler<SingleLane> scheduler(groups, schedule.tiling, position);
  scheduler.skip_first(first.is_last);
  ASSERT_EQ(scheduler.advance(), expected.size() > 1);
  if (expected.empty()) return;
  ASSERT_EQ(all_of(first), all_of(expected[0]));
  ASSERT_EQ(first.is_last, expected.size() == 1);
  if (first.is_last) return;
  ASSERT_EQ(all_of(scheduler.tile()), all_of(expected[1]));
}

TEST(Divisor, IsExactForEveryCluster) {
  for (const int value : {1, 2, 3, 7, 132, 1000, kMaxClusters - 1, kMaxClusters, 1 << 30}) {
    const Divisor divisor(value);
    for (int number = 0; number < kMaxClusters; ++number) {
      const auto [quotient, remainder] = divisor.divide(number);
      ASSERT_EQ(quotient, number / value);
      ASSERT_EQ(remainder, number % value);
    }
  }
}

TEST(FirstTile, IsTheOneThatTheSchedulerWouldYield) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    const Schedule schedule(Grouping::kUniform, seed);
    const auto clusters = static_cast<int>(schedule.grid.size());
    for (int cluster = 0; cluster < clusters; ++cluster) {
      const GridPosition position{cluster, clusters, cluster % schedule.tiling.cluster.size()};
      ASSERT_NO_FATAL_FAILURE(check_shortcut(schedule, position)) << "seed " << seed;
    }
  }
}

TEST(Rounds, GiveEachClusterEveryRowOfTilesInTurn) {
  constexpr int kTileRows = 6;
  const Tiling tiling{.tile = {64, 64, 64}, .cluster = {}, .band = kTileRows};
  const Groups groups{.extent = {kTileRows * 64, 200 * 64, 1}};
  for (int clusters = 126; clusters <= 132; ++clusters) {
    Scheduler<SingleLane> scheduler(groups, tiling, {2 * kTileRows, clusters, 0});
    for (int round = 0; round < kTileRows; ++round) {
      ASSERT_TRUE(scheduler.advance());
      EXPECT_EQ(scheduler.tile().first_row, round * 64) << clusters << " clusters";
    }
  }
}

TEST(SortedGroups, ComeInOrderOfTheirTilesHeights) {
  // Three slabs fit in a tile. These make tiles of 1, 2+2, 3, 3+2, none, 3+3 and 2 slabs.
  constexpr std::array kCounts{10, 200, 192, 320, 0, 384, 65};
  const Groups groups{.grouping = Grouping::kCounts,
                      .count = kCounts.size(),
                      .extent = {384, 128, 1},
                      .routing = kCounts.data(),
                      .is_sorted = true};
  Scheduler<SingleLane> scheduler(groups, {{192, 128, 64}, {}, 2}, {0, 1, 0});
  std::vector<int> order;
  while (scheduler.advance()) order.push_back(scheduler.tile().group);
  EXPECT_EQ(order, (std::vector{2, 5, 5, 3, 3, 1, 1, 6, 0}));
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
