#include "gemm/planner/search.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "gemm/plan/legality.h"
#include "gemm/planner/candidates.h"
#include "gemm/planner/correction.h"

namespace octile::detail {
namespace {

/// Only plans that the rough model puts this near the front can win. That bounds the harm that the
/// correction can do on a product unlike any that it was fitted to.
constexpr double kNearness = 1.3;
/// How many unshared plans are corrected, and how many of those are then tried with sharing.
constexpr size_t kShortlist = 24;
constexpr size_t kLeaders = 3;

/// Real routing is rougher than the sweeps'. A group that spills into another tile reads its
/// weights again, and tiles with an activation are too wide for L2 to keep those, or for two stages
/// to keep memory busy.
bool suffers_from_real_routing(const Plan& plan, const PlanRequest& request) {
  if (request.epilogue == EpilogueKind::kPlain || !request.has_unequal_rows() ||
      has_one_round(plan, request)) {
    return false;
  }
  const double tall_group = std::min(request.rows + 2 * std::sqrt(request.rows), 2.0 * kSlabRows);
  const bool spills = plan.shape().tile().rows * plan.cluster.rows < tall_group;
  return spills || plan.stages < 3;
}

/// What the sweeps have too few cases of for the network to learn.
double penalty(const Plan& plan, const PlanRequest& request) {
  // A list's CTAs fetch descriptors for each tile, and in a cluster they wait for one another's.
  const bool shares_short_list_tiles =
      request.grouping == Grouping::kList && request.k_blocks < 16 && plan.cluster.sharers() > 1;
  return shares_short_list_tiles || suffers_from_real_routing(plan, request) ? 1.2 : 1;
}

double corrected_us(const Plan& plan, const PlanRequest& request, const Estimate& estimate,
                    double limit_us) {
  const bool is_near = estimate.total_us <= limit_us;
  return estimate.total_us * penalty(plan, request) *
         (is_near ? correction(features_of(plan, request, estimate)) : kGreatestCorrection);
}

/// The first few of the kernels and splits among these.
std::vector<Candidate> leaders_of(const std::vector<Candidate>& ranked, size_t count) {
  std::vector<Candidate> leaders;
  for (const Candidate& candidate : ranked) {
    const auto is_alike = [&](const Candidate& other) {
      return other.plan.kernel == candidate.plan.kernel &&
             other.plan.cluster == candidate.plan.cluster;
    };
    if (leaders.size() < count && std::ranges::none_of(leaders, is_alike))
      leaders.push_back(candidate);
  }
  return leaders;
}

/// Corrects the `shortlist` best unshared plans, and then lets the `leaders` best share their
/// loads. Sharing seldom changes a time by enough to bring up a kernel from further behind.
std::vector<Candidate> search(const PlanRequest& request, size_t shortlist, size_t leaders) {
  const std::vector<Plan> plans = unshared_plans(request);
  std::vector<Estimate> estimates;
  std::vector<std::pair<double, size_t>> ranks;
  estimates.reserve(plans.size());
  ranks.reserve(plans.size());
  for (const Plan& plan : plans)
    ranks.emplace_back(estimates.emplace_back(plan, request).total_us, ranks.size());
  std::ranges::sort(ranks);
  ranks.resize(std::min(shortlist, ranks.size()));

  const double limit_us = kNearness * ranks.front().first;
  std::vector<Candidate> candidates;
  candidates.reserve(ranks.size());
  for (const auto& [rough_us, i] : ranks)
    candidates.push_back({plans[i], corrected_us(plans[i], request, estimates[i], limit_us)});
  std::ranges::stable_sort(candidates, {}, &Candidate::estimated_us);
  for (const auto& [leader, us] : leaders_of(candidates, leaders)) {
    for (const Plan& plan : sharing_plans(request, leader.kernel, leader.cluster.k_splits)) {
      candidates.push_back({plan, corrected_us(plan, request, {plan, request}, limit_us)});
    }
  }
  return candidates;
}

Candidate choose(const PlanRequest& request) {
  const auto [plan, us] =
      std::ranges::min(search(request, kShortlist, kLeaders), {}, &Candidate::estimated_us);
  return {with_own_sms(plan, request), us};
}

}  // namespace

Plan choose_plan(const PlanRequest& request) { return choose(request).plan; }

std::vector<Candidate> candidate_plans(const PlanRequest& request) {
  const Candidate choice = choose(request);
  std::vector<Candidate> candidates = search(request, SIZE_MAX, SIZE_MAX);
  std::erase_if(candidates, [&](const Candidate& other) { return other.plan == choice.plan; });
  std::ranges::stable_sort(candidates, {}, &Candidate::estimated_us);
  candidates.insert(candidates.begin(), choice);
  return candidates;
}

}  // namespace octile::detail
