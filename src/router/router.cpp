// moe_choose: checks its arguments, and hands them to a back end.
#include "octile/router.h"

#include <cmath>

#include "check/checker.h"
#include "check/views.h"
#include "octile/moe.h"
#include "router/choosing.h"

namespace octile {
namespace detail {
namespace {

float check_finite(const Checker& check, std::string_view name, float value) {
  if (!std::isfinite(value)) check.fail(name, " is ", value, "; it must be finite");
  return value;
}

void take_logits(Checker& check, const TensorView& logits, const ChooseOptions& options,
                 Choosing& job) {
  check.tensor("logits", logits, kPlainTypes);
  check.rank("logits", logits, 2, 2, "[tokens, experts]");
  if (logits.size(1) > kMaxRouterExperts) {
    check.fail("logits has shape ", ShapeOf{logits}, "; at most ", kMaxRouterExperts,
               " experts are supported");
  }
  job.tokens = static_cast<int>(logits.size(0));
  job.experts = static_cast<int>(logits.size(1));
  job.logits = as_matrix(logits);
  job.is_softmax = options.scoring == Scoring::kSoftmax;
  if (!options.bias) return;
  check.tensor("bias", *options.bias, kPlainTypes);
  check.shape("bias", *options.bias, {.rank = 1, .shape = {job.experts}});
  job.bias = as_matrix(*options.bias);
}

void take_groups(const Checker& check, const ChooseOptions& options, Choosing& job) {
  const int groups = options.groups;
  if (groups < 1 || groups > kMaxRouterGroups || job.experts % groups != 0) {
    check.fail("groups is ", groups, "; it must be 1 to ", kMaxRouterGroups, ", and divide the ",
               job.experts, " experts");
  }
  if (groups > 1 && !options.top_groups) {
    check.fail("groups is ", groups, " but top_groups is missing; say how many a token may use");
  }
  const int top_groups = options.top_groups.value_or(1);
  if (top_groups < 1 || top_groups > groups) {
    check.fail("top_groups is ", top_groups, "; it must be 1 to groups, which is ", groups);
  }
  job.group_size = job.experts;
  if (top_groups == groups || job.experts == 0) return;
  job.groups = groups;
  job.top_groups = top_groups;
  job.group_size = job.experts / groups;
  job.sums_top_two = options.group_score == GroupScore::kTop2Sum;
  if (job.sums_top_two && job.group_size < 2) {
    check.fail("groups is ", groups, ", so no group has two experts to add up; rank them by their ",
               "max with group_score");
  }
}

void take_counts(const Checker& check, int top_k, int shared_experts, Choosing& job) {
  const int candidates = job.top_groups * job.group_size;
  if (top_k < 0 || top_k > candidates) {
    check.fail("top_k is ", top_k, "; it must be 0 to ", candidates, ", the number of experts",
               job.groups > 1 ? " in top_groups groups" : "");
  }
  if (shared_experts < 0) {
    check.fail("shared_experts is ", shared_experts, "; it must not be negative");
  }
  if (shared_experts > kMaxTopK - top_k) {
    check.fail("top_k is ", top_k, " and shared_experts is ", shared_experts, "; at most ",
               kMaxTopK, " choices a token are supported");
  }
  job.top_k = top_k;
  job.shared_experts = shared_experts;
}

void take_shared_weights(Checker& check, const TensorView& weights, Choosing& job) {
  check.tensor("shared_weight", weights, kPlainTypes);
  if (weights.rank != 2 || weights.size(0) != job.tokens ||
      (weights.size(1) != 1 && weights.size(1) != job.shared_experts)) {
    check.fail("shared_weight has shape ", ShapeOf{weights}, "; it must be a number, or [",
               job.tokens, ", 1], or have a column for each of the ", job.shared_experts,
               " shared_experts");
  }
  job.shared_weights = as_matrix(weights);
  job.shared_weights.col_stride = stride_or_zero(weights, 1);
}

Matrix check_result(Checker& check, std::string_view name, const TensorView& result, DTypes dtypes,
                    const Choosing& job) {
  check.tensor(name, result, dtypes);
  check.shape(name, result, {.rank = 2, .shape = {job.tokens, job.top_k + job.shared_experts}});
  check.writable(name, result);
  return as_matrix(result);
}

}  // namespace
}  // namespace detail

void moe_choose(const TensorView& logits, int top_k, const Choices& out,
                const ChooseOptions& options) {
  using namespace detail;
  Checker check("moe_choose");
  Choosing job{.renormalizes = options.renormalize};
  take_logits(check, logits, options, job);
  take_groups(check, options, job);
  take_counts(check, top_k, options.shared_experts, job);
  job.scale = check_finite(check, "scale", options.scale);
  const auto* shared_weights = std::get_if<TensorView>(&options.shared_weight);
  if (shared_weights != nullptr) {
    take_shared_weights(check, *shared_weights, job);
  } else {
    job.shared_weight =
        check_finite(check, "shared_weight", std::get<float>(options.shared_weight));
  }
  job.ids = check_result(check, "out's ids", out.ids, {DType::kInt32}, job);
  job.weights = check_result(check, "out's weights", out.weights, kPlainTypes, job);
  check.all_apart(
      {{"out's ids", &out.ids}, {"out's weights", &out.weights}},
      {{"logits", &logits}, {"bias", address_of(options.bias)}, {"shared_weight", shared_weights}});
  if (is_empty(out.ids)) return;
  if (!logits.device.is_cuda()) return choose_on_cpu(job);
  choose_on_gpu(job, logits.device.index, options);
}

}  // namespace octile
