#include "cpu/gemm.h"

#include "core/lanes.h"
#include "core/scheduler.h"
#include "cpu/parallel.h"
#include "cpu/tile_product.h"

namespace octile::detail::cpu {
namespace {

void store(const Output& output, const Tile& tile, const TileProduct& product) {
  const bool changes_sums = output.changes_sums();
  const float out_scale = output.load_scale();
  for (int row = 0; row < tile.rows + tile.padding_rows; ++row) {
    for (int i = 0; i < tile.cols; ++i) {
      const int col = tile.first_col + i;
      float value = row < tile.rows ? product.sum(row, i) : 0.0F;
      if (changes_sums && row < tile.rows) {
        value = finish_sum(value, output.column_scales.load_or(1.0F, tile.group, 0, col),
                           output.bias.load_or(0.0F, tile.group, 0, col), out_scale);
      }
      output.store(tile.group, tile.first_row + row, col, value);
    }
  }
}

void run_cluster(std::span<const Problem> problems, const Groups& groups, const Plan& plan,
                 int cluster) {
  const int splits = plan.cluster.k_splits;
  std::vector<TileProduct> parts;  // allocated only if there is work
  for (int rank = 0; rank < plan.cluster.size(); ++rank) {
    Scheduler<SingleLane> scheduler(groups, plan.tiling(), {cluster, plan.clusters, rank});
    while (scheduler.advance()) {
      if (parts.empty()) parts.resize(splits > 1 ? 2 : 1, TileProduct(plan.shape().tile()));
      const Tile tile = scheduler.tile();
      const Problem& problem = problems[groups.grouping == Grouping::kList ? tile.group : 0];
      // A cluster that splits K has a single job, so its ranks' tiles come one after another.
      if (splits > 1 && rank > 0) {
        parts[1].compute(problem, tile);
        parts[0].add(parts[1]);
      } else {
        parts[0].compute(problem, tile);
      }
      if (splits == 1 || rank == splits - 1) store(problem.output, tile, parts[0]);
    }
  }
}

}  // namespace

void gemm(std::span<const Problem> problems, const Groups& groups, const Plan& plan) {
  double operations = 0;
  for (const Problem& problem : problems) {
    const double matrices = problem.output.values.group_stride != 0 ? groups.count : 1;
    operations += matrices * round_up(problem.m, 16) * problem.n * (problem.k + kBlock);
  }
  parallel_for(plan.clusters, operations, [&](int64_t cluster) {
    run_cluster(problems, groups, plan, static_cast<int>(cluster));
  });
}

void unflatten(const Unflattening& job) {
  for (int k_block = 0; k_block < job.groups.extent.k_blocks; ++k_block) {
    const PaddedBlock block = find_padded_block<SingleLane>(job.groups, job.total_k, k_block);
    for (int row = 0; row < job.rows; ++row) {
      for (int k = 0; k < kBlock; ++k) job.padded_block(row, k_block)[k] = job.byte(block, row, k);
    }
  }
}

std::vector<RowRun> find_row_runs(const RowIds& ids) {
  std::vector<RowRun> memory(1);
  for (int row = 0; row < ids.rows; ++row) {
    const int id = ids.at(row);
    if (id < 0) continue;
    if (id != ids.at(row - 1)) memory.push_back({row, row, id});
    ++memory.back().end;
  }
  *RowRuns::at(memory.data()).count = static_cast<int>(memory.size()) - 1;
  return memory;
}

}  // namespace octile::detail::cpu
