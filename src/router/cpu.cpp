// moe_choose on the CPU.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "router/choosing.h"
#include "runtime/parallel.h"

namespace octile::detail {
namespace {

/// In the kernel's order: each lane adds every 32nd term, and then the lanes are folded in half.
float total_of(const std::vector<float>& terms) {
  std::array<float, kWarpSize> lanes{};
  for (size_t i = 0; i < terms.size(); ++i) lanes[i % kWarpSize] += terms[i];
  for (int half = kWarpSize / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

/// Every position, with those of the `count` highest ranks first and in order.
std::vector<int> best_first(const std::vector<Rank>& ranks, int count) {
  std::vector<int> order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, order.begin() + count, [&](int a, int b) {
    return ranks[a] != ranks[b] ? ranks[a] > ranks[b] : a < b;
  });
  return order;
}

void keep_best_groups(const Choosing& job, std::vector<Rank>& ranks) {
  std::vector<Rank> group_ranks(job.groups);
  for (int group = 0; group < job.groups; ++group) {
    BestTwo best;
    for (int i = 0; i < job.group_size; ++i) best.add(ranks[group * job.group_size + i]);
    group_ranks[group] = job.group_rank(best);
  }
  const std::vector<int> order = best_first(group_ranks, job.top_groups);
  for (int place = job.top_groups; place < job.groups; ++place) {
    std::fill_n(ranks.begin() + order[place] * job.group_size, job.group_size, kUnranked);
  }
}

void choose(const Choosing& job, int token) {
  std::vector<Rank> ranks(job.experts);
  for (int i = 0; i < job.experts; ++i) ranks[i] = rank_of(job.logits.load(0, token, i));
  const float largest = value_of(std::ranges::max(ranks));
  std::vector<float> terms(job.experts);
  for (int i = 0; i < job.experts; ++i) terms[i] = job.term(token, i, largest);
  const float total = job.is_softmax ? total_of(terms) : 1.0F;
  if (job.ranks_scores()) {
    for (int i = 0; i < job.experts; ++i) {
      ranks[i] = rank_of(terms[i] * (1.0F / total) + job.bias.load_or(0.0F, 0, 0, i));
    }
  }
  if (job.groups > 1) keep_best_groups(job, ranks);

  const std::vector<int> order = best_first(ranks, job.top_k);
  std::vector<float> chosen(job.top_k);
  for (int slot = 0; slot < job.top_k; ++slot) chosen[slot] = terms[order[slot]];
  const float divisor = job.renormalizes ? Choosing::renormalizer(total_of(chosen)) : total;
  for (int slot = 0; slot < job.top_k; ++slot) {
    job.store(token, slot, order[slot], chosen[slot] / divisor * job.scale);
  }
}

}  // namespace

void choose_on_cpu(const Choosing& job) {
  const double operations = cpu::kOperationsPerElement * job.tokens * job.experts;
  cpu::parallel_for(job.tokens, operations, [&](int64_t index) {
    const int token = static_cast<int>(index);
    if (job.top_k > 0) choose(job, token);
    for (int i = 0; i < job.shared_experts; ++i) job.store_shared(token, i);
  });
}

}  // namespace octile::detail
