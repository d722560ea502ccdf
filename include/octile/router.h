// A router's last step: from each token's logits to its experts and their weights.
#pragma once

#include <optional>
#include <variant>

#include "octile/launch.h"
#include "octile/tensor.h"

namespace octile {

/// The most experts that `moe_choose` chooses from, and the most groups that they can form.
inline constexpr int kMaxRouterExperts = 2048;
inline constexpr int kMaxRouterGroups = 32;

/// How logits become scores.
enum class Scoring { kSoftmax, kSigmoid };

/// What ranks a group of experts.
enum class GroupScore {
  kTop2Sum,  ///< The sum of its two best, as in DeepSeek-V3.
  kMax,      ///< Its best, as in DeepSeek-V2.
};

struct ChooseOptions : LaunchOptions {
  Scoring scoring = Scoring::kSoftmax;
  /// `[E]`, added to the scores to rank them. It is no part of the weights.
  std::optional<TensorView> bias;
  /// The experts form this many equal runs, and a token chooses within its best `top_groups`, which
  /// must be given if there are several.
  int groups = 1;
  std::optional<int> top_groups;
  GroupScore group_score = GroupScore::kTop2Sum;
  /// Divide the chosen scores by their sum.
  bool renormalize = false;
  /// Multiplies the weights last, apart from those of shared experts.
  float scale = 1.0F;
  /// Every token also gets the ids E to `E + shared_experts - 1`, after its own choices.
  int shared_experts = 0;
  /// Their weight: a number, or a tensor `[T, 1]` or `[T, shared_experts]`.
  std::variant<float, TensorView> shared_weight = 1.0F;
};

/// What `moe` takes as `topk_ids` and `topk_weights`. Both are `[T, top_k + shared_experts]`.
struct Choices {
  TensorView ids;  ///< int32.
  TensorView weights;
};

/// Chooses `top_k` different experts for each row of `logits` `[T, E]`, the best first. Of equal
/// experts or groups the first wins, and a NaN beats every number. Tensors other than the ids are
/// BF16, FP16 or FP32. The arithmetic is in FP32, and gives the same results on the CPU and a GPU.
void moe_choose(const TensorView& logits, int top_k, const Choices& out,
                const ChooseOptions& options = {});

}  // namespace octile
