#include "gemm/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <vector>

#include "core/lanes.h"
#include "gemm/core/scheduler.h"
#include "gemm/cpu/exact_math.h"
#include "gemm/cpu/tile_product.h"
#include "runtime/parallel.h"

namespace octile::detail::cpu {
namespace {

/// Sets `values` to one of a tile's rows, as it is to be stored but for any quantization.
void finish_row(const Problem& problem, const ActivationParams& activation, const Tile& tile,
                const TileProduct& product, int row, std::span<float> values) {
  const Output& output = problem.output;
  const float out_scale = output.load_scale();
  const auto finished = [&](int half, int i, float scale) {
    const float sum = product.sum(row, half * tile.cols + i);
    if (!output.changes_sums()) return sum;
    const int col = half * problem.n + tile.first_col + i;
    return finish_sum(sum, output.column_scales.load_or(1.0F, tile.group, 0, col),
                      output.bias.load_or(0.0F, tile.group, 0, col), scale);
  };
  Epilogues::with(problem.epilogue, [&]<class Kind>(Kind /*kind*/) {
    const bool is_plain = problem.epilogue == EpilogueKind::kPlain;
    for (int i = 0; i < tile.cols; ++i) {
      std::array<float, Kind::kParts> sums{};
      for (int part = 0; part < Kind::kParts; ++part) {
        sums[part] = finished(part, i, is_plain ? out_scale : 1.0F);
      }
      Kind::template apply<ExactMath, 1>(activation, sums.data());
      values[i] = is_plain ? sums[0] : sums[0] * out_scale;
    }
  });
}

void store(const Problem& problem, const ActivationParams& activation, const Tile& tile,
           const TileProduct& product) {
  std::vector<float> values(tile.cols);
  for (int i = 0; i < tile.rows + tile.padding_rows && tile.cols > 0; ++i) {
    const int row = tile.first_row + i;
    if (i < tile.rows) finish_row(problem, activation, tile, product, i, values);
    if (i == tile.rows) std::ranges::fill(values, 0.0F);
    if (activation.quantizes()) {
      activation.store_scale(tile.group, row, tile.first_col,
                             activation.rule.divide_by_scale(values.data(), tile.cols));
    }
    for (int col = 0; col < tile.cols; ++col) {
      problem.output.store(tile.group, row, tile.first_col + col, values[col]);
    }
  }
}

void zero_unused_rows(const Problem& problem, const Groups& groups,
                      const ActivationParams& activation) {
  const Output& output = problem.output;
  for_each_gap<SingleLane>(groups, [&](int matrix, Span rows) {
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int col = 0; col < problem.n; ++col) {
        output.store(matrix, row, col, 0.0F);
        if (activation.quantizes() && col % kBlock == 0)
          activation.store_scale(matrix, row, col, 0.0F);
      }
    }
  });
}

void run_cluster(std::span<const Problem> problems, const Groups& groups, const Plan& plan,
                 const ActivationParams& activation, int cluster) {
  const ClusterShape& shape = plan.cluster;
  const int splits = shape.k_splits;
  std::vector<TileProduct> parts;  // allocated only if there is work
  for (int turn = 0; turn < shape.size(); ++turn) {
    // A cluster that splits K has a single job, so the parts of a tile come one after another.
    const int split = turn % splits;
    const int rank = split * shape.sharers() + turn / splits;
    Scheduler<SingleLane> scheduler(groups, plan.tiling(), {cluster, plan.clusters, rank});
    while (scheduler.advance()) {
      if (parts.empty())
        parts.resize(splits > 1 ? 2 : 1, TileProduct(plan.shape(), activation.up_scale_row));
      const Tile tile = scheduler.tile();
      const Problem& problem = problems[groups.grouping == Grouping::kList ? tile.group : 0];
      parts[split > 0 ? 1 : 0].compute(problem, tile);
      if (split > 0) parts[0].add(parts[1]);
      if (split == splits - 1) store(problem, activation, tile, parts[0]);
    }
  }
}

/// `problems` has one problem for each group of a list, and otherwise just one.
void gemm(std::span<const Problem> problems, const Groups& groups, const Plan& plan,
          const ActivationParams& activation) {
  double operations = 0;
  for (const Problem& problem : problems) {
    const double matrices = problem.output.values.group_stride != 0 ? groups.count : 1;
    operations += matrices * round_up(problem.m, 16) * problem.weight_rows() * (problem.k + kBlock);
  }
  parallel_for(plan.clusters, operations, [&](int64_t cluster) {
    run_cluster(problems, groups, plan, activation, static_cast<int>(cluster));
  });
  if (groups.zero_unused) zero_unused_rows(problems[0], groups, activation);
}

void unflatten(const Unflattening& job) {
  const int k_blocks = job.groups.extent.k_blocks;
  PaddedBlockFinder<SingleLane> finder;
  for (int k_block = 0; k_block < k_blocks; ++k_block) {
    const PaddedBlock block = finder.find(job.groups, job.total_k, k_block);
    for (int row = 0; row < job.rows; ++row) {
      for (int k = 0; k < kBlock; ++k) job.padded_block(row, k_block)[k] = job.byte(block, row, k);
    }
  }
}

/// The memory of a RowRuns.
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

}  // namespace

void run(Product product, const Plan& plan) {
  std::vector<std::byte> padded;
  if (product.flat_k) {
    Scratch sizer;
    Product(product).unflatten_into(sizer);
    padded.resize(sizer.used());
    Scratch memory(padded.data());
    for (const Unflattening& job : product.unflatten_into(memory)) unflatten(job);
  }
  std::vector<RowRun> runs;
  if (product.groups.grouping == Grouping::kRuns) {
    runs = find_row_runs(product.row_ids());
    product.groups.routing = runs.data();
  }
  gemm({&product.problem, 1}, product.groups, plan, product.activation);
}

void run_list(std::span<const Problem> problems, const Plan& plan) {
  std::vector<Extent> extents;
  extents.reserve(problems.size());
  for (const Problem& problem : problems) extents.push_back(problem.extent());
  const Groups groups{.grouping = Grouping::kList,
                      .count = static_cast<int>(problems.size()),
                      .routing = extents.data()};
  gemm(problems, groups, plan, {});
}

}  // namespace octile::detail::cpu
