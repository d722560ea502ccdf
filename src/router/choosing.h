// A validated call of moe_choose, and the rules that both back ends follow.
#pragma once

#include "core/matrix.h"
#include "octile/router.h"
#include "router/arithmetic.h"

namespace octile::detail {

struct Choosing {
  int tokens = 0;
  int experts = 0;
  int top_k = 0;
  Matrix logits;
  Matrix bias;  // a row, or no data
  bool is_softmax = true;
  int groups = 1;  // 1 unless some are left out
  int top_groups = 1;
  int group_size = 0;
  bool sums_top_two = false;  // false unless some groups are left out
  bool renormalizes = false;
  float scale = 1.0F;
  int shared_experts = 0;
  float shared_weight = 1.0F;
  Matrix shared_weights;  // in place of `shared_weight`, if it has data
  Matrix ids;
  Matrix weights;

  /// Scores rise with their logits, so they are needed for ranking only if something is added.
  [[nodiscard]] OCTILE_PORTABLE bool ranks_scores() const {
    return bias.data != nullptr || sums_top_two;
  }

  /// A softmax's is not yet divided by the total of all the token's terms.
  [[nodiscard]] OCTILE_PORTABLE float term(int token, int expert, float largest_logit) const {
    const float logit = logits.load(0, token, expert);
    return is_softmax ? softmax_term(logit, largest_logit) : sigmoid(logit);
  }

  [[nodiscard]] OCTILE_PORTABLE Rank group_rank(BestTwo best) const {
    return sums_top_two ? rank_of(value_of(best.first) + value_of(best.second)) : best.first;
  }

  /// As in DeepSeek-V3, scores that are all zero stay zero.
  [[nodiscard]] OCTILE_PORTABLE static float renormalizer(float chosen_total) {
    return chosen_total + 1e-20F;
  }

  OCTILE_PORTABLE void store(int token, int slot, int expert, float weight) const {
    static_cast<int*>(ids.data)[ids.offset(0, token, slot)] = expert;
    weights.store(0, token, slot, weight);
  }

  OCTILE_PORTABLE void store_shared(int token, int index) const {
    store(token, top_k + index, experts + index,
          shared_weights.load_or(shared_weight, 0, token, index));
  }
};

void choose_on_cpu(const Choosing& job);
void choose_on_gpu(const Choosing& job, int device, const LaunchOptions& options);

}  // namespace octile::detail
