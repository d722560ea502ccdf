// What must hold of every plan, whichever one the cost model prefers.
#include "gemm/planner/search.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "gemm/check/products.h"
#include "gemm/plan/legality.h"
#include "gemm/select_plan.h"
#include "support/random.h"
#include "support/throws.h"

namespace octile::test {
namespace {

using namespace detail;

constexpr unsigned kSeeds = 500;
constexpr int kHopperSharedBytesPerCta = 227 * 1024;

/// Sometimes a cut-down GPU, on which large clusters do not fit at all.
Hardware random_hardware(Random& random) {
  Hardware hardware = kNominalHardware;
  if (random.one_in(2)) return hardware;
  hardware.sms = random.magnitude(7);
  for (int size = 1; size <= kMaxClusterSize; ++size) hardware.clusters[size] = hardware.sms / size;
  return hardware;
}

PlanRequest random_request(Random& random) {
  PlanRequest request;
  request.hardware = random_hardware(random);
  request.grouping =
      random.pick({Grouping::kUniform, Grouping::kUniform, Grouping::kOffsets, Grouping::kCounts,
                   Grouping::kRuns, Grouping::kKOffsets, Grouping::kList});
  request.groups = random.one_in(2) ? 1 : random.magnitude(10);
  request.rows = random.magnitude(14);
  request.cols = random.magnitude(14);
  request.k_blocks = random.magnitude(11) - 1;
  request.output_bytes = random.pick({1, 2, 4, 8});
  request.batch_invariant = random.one_in(2);
  request.num_sms = random.pick({0, 0, 1, 2, 3, random.between(1, 200)});
  if (request.grouping == Grouping::kList && random.one_in(2)) {
    request.operands = random.pick({DType::kBFloat16, DType::kFloat16});
  } else {
    request.weight_scales = random.one_in(3) ? WeightScales::kPerRow : WeightScales::kPerBlock;
    request.gathers = request.grouping == Grouping::kOffsets && random.one_in(2);
  }
  return request;
}

void check_candidate(const Candidate& candidate, const PlanRequest& request) {
  const Plan& plan = candidate.plan;
  ASSERT_TRUE(is_legal(plan, request));
  ASSERT_TRUE(std::isfinite(candidate.estimated_us));
  ASSERT_GT(candidate.estimated_us, 0);
  ASSERT_LE(plan.shared().total_bytes, kHopperSharedBytesPerCta);
  ASSERT_GE(plan.clusters, 1);
  ASSERT_GE(plan.tiling().band, 1);
  ASSERT_GT(request.hardware.clusters[plan.cluster.size()], 0);
  if (request.num_sms > 0 && request.num_sms < request.hardware.sms) {
    ASSERT_LE(plan.clusters * plan.cluster.size(), request.num_sms);
  }
  if (request.batch_invariant) {
    ASSERT_EQ(plan.cluster.k_splits, 1);
  }
}

void check_plans(const PlanRequest& request) {
  const std::vector<Candidate> candidates = candidate_plans(request);
  ASSERT_FALSE(candidates.empty());
  for (const Candidate& candidate : candidates) {
    ASSERT_NO_FATAL_FAILURE(check_candidate(candidate, request));
  }
  ASSERT_TRUE(is_legal(select_plan(request).plan, request));
}

TEST(Planner, OffersOnlySoundPlansAndAlwaysOne) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    ASSERT_NO_FATAL_FAILURE(check_plans(random_request(random))) << "seed " << seed;
  }
}

TEST(Planner, GivesAChainOfSmallBlocksItsOwnSms) {
  PlanRequest request{.hardware = kNominalHardware, .rows = 48, .cols = 1536, .k_blocks = 64};
  request.batch_invariant = true;
  EXPECT_EQ(ctas_that_fit(choose_plan(request)), 1);
}

TEST(Planner, GivesGatedGroupsATileThatHoldsTheTallerOnes) {
  for (const int rows : {12, 30, 60, 120}) {
    const Plan plan = choose_plan({.hardware = kNominalHardware,
                                   .grouping = Grouping::kOffsets,
                                   .groups = 160,
                                   .rows = rows,
                                   .cols = 384,
                                   .k_blocks = 40,
                                   .output_bytes = 1,
                                   .epilogue = EpilogueKind{1},
                                   .gathers = true});
    EXPECT_GE(plan.shape().tile().rows * plan.cluster.rows, std::min(rows * 5 / 4, 128)) << rows;
  }
}

TEST(Planner, HasPlansUpToTheLimits) {
  constexpr int kMost = kMaxExtent;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    PlanRequest request = random_request(random);
    request.k_blocks = random.pick({0, 1, kMost / kScaleBlock});
    do {
      request.groups = random.pick({1, kMaxGroups});
      request.rows = random.pick({1, 16, 1 << 11, 1 << 19, kMost - 1, kMost});
      request.cols = random.pick({1, 32, 1 << 12, 1 << 20, kMost - 1, kMost});
    } while (request.groups * most_tiles(request.rows, request.cols) > kMost);
    ASSERT_NO_FATAL_FAILURE(check_plans(request)) << "seed " << seed;
  }
}

TEST(Planner, FillsTheSmsOfALongProductWithFewRows) {
  const PlanRequest request{.hardware = kNominalHardware, .rows = 4, .cols = 40000, .k_blocks = 16};
  for (const Candidate& candidate : candidate_plans(request)) {
    const Plan& plan = candidate.plan;
    const bool has_more_ctas_than_sms = plan.clusters * plan.cluster.size() > request.hardware.sms;
    EXPECT_TRUE(has_more_ctas_than_sms || ctas_that_fit(plan) == 1);
  }
}

TEST(Planner, RemembersNoPlanForAnotherRequest) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    PlanRequest request = random_request(random);
    for (const bool batch_invariant : {false, true, false}) {
      request.batch_invariant = batch_invariant;
      ASSERT_TRUE(is_legal(select_plan(request).plan, request)) << "seed " << seed;
    }
  }
}

TEST(Planner, TakesAForcedPlanOnlyWhereItIsLegal) {
  const PlanRequest request{.hardware = kNominalHardware, .rows = 8, .cols = 256, .k_blocks = 64};
  const std::vector<Candidate> candidates = candidate_plans(request);
  const auto split = std::ranges::find_if(
      candidates, [](const Candidate& candidate) { return candidate.plan.cluster.k_splits > 1; });
  ASSERT_NE(split, candidates.end());
  PlanRequest invariant = request;
  invariant.batch_invariant = true;
  PlanRequest one_sm = request;
  one_sm.num_sms = 1;

  plan_probe().forced = split->plan;
  EXPECT_TRUE(select_plan(request).plan == split->plan);
  EXPECT_TRUE(throws("not legal", [&] { select_plan(invariant); }));
  EXPECT_TRUE(throws("not legal", [&] { select_plan(one_sm); }));
  plan_probe().forced.reset();
}

}  // namespace
}  // namespace octile::test
