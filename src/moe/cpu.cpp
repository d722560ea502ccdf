#include "moe/cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "runtime/parallel.h"

namespace octile::detail::cpu {

void sort(const Sorting& job) {
  const TopkIds& topk = job.topk;
  if (job.tokens != nullptr) std::fill_n(job.tokens, topk.count(), -1);
  std::vector<int> counts(topk.experts);
  for (int choice = 0; choice < topk.count(); ++choice) {
    if (const int expert = topk.expert(choice); expert >= 0) ++counts[expert];
  }
  // Each expert's start moves on to its end as its rows are given out.
  std::exclusive_scan(counts.begin(), counts.end(), job.offsets, 0);
  for (int choice = 0; choice < topk.count(); ++choice) {
    const int expert = topk.expert(choice);
    job.rows[choice] = expert >= 0 ? job.offsets[expert]++ : -1;
    if (expert >= 0 && job.tokens != nullptr) job.tokens[job.rows[choice]] = choice / topk.top_k;
  }
}

namespace {

void route_block(const TokenRouting& job, int token, int block) {
  const int first_col = block * kBlock;
  const int cols = std::min(job.hidden - first_col, kBlock);
  std::array<float, kBlock> values{};
  for (int i = 0; i < cols; ++i) values[i] = job.input.data.load(0, token, first_col + i);
  const float scale = job.quantizes() ? job.rule.divide_by_scale(values.data(), cols)
                                      : job.input.scales.at(0, token, block);

  const int top_k = job.sorting.topk.top_k;
  for (int slot = 0; slot < top_k; ++slot) {
    const int row = job.sorting.rows[token * top_k + slot];
    if (row < 0) continue;
    job.output.scales.values.store(0, row, block, scale);
    for (int i = 0; i < cols; ++i) job.output.data.store(0, row, first_col + i, values[i]);
  }
}

}  // namespace

void route(const TokenRouting& job) {
  sort(job.sorting);
  const TopkIds& topk = job.sorting.topk;
  const int blocks = ceil_div(job.hidden, kBlock);
  parallel_for(topk.tokens, kOperationsPerElement * topk.count() * job.hidden, [&](int64_t token) {
    for (int block = 0; block < blocks; ++block) {
      route_block(job, static_cast<int>(token), block);
    }
  });
  if (!job.zero_unused) return;
  const int used_rows = topk.experts > 0 ? job.sorting.offsets[topk.experts - 1] : 0;
  for (int row = used_rows; row < topk.count(); ++row) {
    for (int block = 0; block < blocks; ++block) job.zero_block(row, block, 0, 1);
  }
}

void combine(const Combination& job) {
  parallel_for(job.tokens, kOperationsPerElement * job.tokens * job.hidden, [&](int64_t index) {
    const int token = static_cast<int>(index);
    std::vector<float> sums(job.hidden);
    for (int slot = 0; slot < job.top_k; ++slot) {
      const int row = job.row(token, slot);
      if (row < 0) continue;
      const float weight = job.weights.load(0, token, slot);
      for (int col = 0; col < job.hidden; ++col) {
        sums[col] = std::fma(weight, job.input.load(0, row, col), sums[col]);
      }
    }
    for (int col = 0; col < job.hidden; ++col) {
      if (job.residual.data != nullptr) sums[col] += job.residual.load(0, token, col);
      job.output.store(0, token, col, sums[col]);
    }
  });
}

}  // namespace octile::detail::cpu
