#include <cmath>

#include "support/device_test.h"
#include "support/throws.h"

namespace octile::test {
namespace {

class Router : public DeviceTest {
 protected:
  static Tensor filled(DType dtype, std::initializer_list<int64_t> shape,
                       const std::vector<double>& values) {
    const Tensor tensor(device(), dtype, shape);
    tensor.write(values);
    return tensor;
  }
};

TEST_P(Router, TheDefaultIsTheTopOfASoftmax) {
  const Tensor logits = filled(DType::kBFloat16, {1, 5}, {1, 3, -2, 3, 2});
  const Tensor ids = poisoned(DType::kInt32, {1, 3});
  const Tensor mix = poisoned(DType::kFloat32, {1, 3});
  moe_choose(logits.view(), 3, {ids.view(), mix.view()});
  EXPECT_EQ(ids.read().values, (std::vector<double>{1, 3, 4}));

  double total = 0;
  for (const double logit : logits.read().values) total += std::exp(logit);
  EXPECT_NEAR(mix.read().at(0, 0), std::exp(3) / total, 1e-7);
  EXPECT_NEAR(mix.read().at(0, 2), std::exp(2) / total, 1e-7);
}

TEST_P(Router, TheBiasAndTheGroupsChangeTheChoicesButNotTheWeights) {
  // With the bias the scores are 2.5, 0, 0 and 1.5, 0, 2.
  const Tensor logits = filled(DType::kFloat16, {1, 6}, {0, -200, -200, 0, -200, 0});
  const Tensor bias = filled(DType::kFloat32, {6}, {2, 0, 0, 1, 0, 1.5});
  const Tensor ids = poisoned(DType::kInt32, {1, 3});
  const Tensor mix = poisoned(DType::kFloat32, {1, 3});
  ChooseOptions options;
  options.scoring = Scoring::kSigmoid;
  options.bias = bias.view();
  options.groups = 2;
  options.top_groups = 1;
  options.renormalize = true;
  options.scale = 3;
  options.shared_experts = 1;
  options.shared_weight = 0.25F;
  moe_choose(logits.view(), 2, {ids.view(), mix.view()}, options);
  EXPECT_EQ(ids.read().values, (std::vector<double>{5, 3, 6}));
  EXPECT_EQ(mix.read().values, (std::vector<double>{1.5, 1.5, 0.25}));

  options.group_score = GroupScore::kMax;
  moe_choose(logits.view(), 2, {ids.view(), mix.view()}, options);
  EXPECT_EQ(ids.read().values, (std::vector<double>{0, 1, 6}));
  EXPECT_EQ(mix.read().values, (std::vector<double>{3, 0, 0.25}));
}

TEST_P(Router, TakesNegativeStrides) {
  const Tensor logits = filled(DType::kFloat32, {2, 3}, {5, 1, 2, 0, 9, 4});
  const Tensor ids = poisoned(DType::kInt32, {2, 1});
  const Tensor mix = poisoned(DType::kFloat32, {2, 1});
  const float* last = static_cast<const float*>(logits.view().data) + 5;
  moe_choose(view(last, DType::kFloat32, device(), {2, 3}, {-3, -1}), 1, {ids.view(), mix.view()});
  EXPECT_EQ(ids.read().values, (std::vector<double>{1, 2}));
}

TEST_P(Router, TakesNullPointersForNoTokens) {
  EXPECT_NO_THROW(moe_choose(view(nullptr, DType::kBFloat16, device(), {0, 8}), 2,
                             {view(nullptr, DType::kInt32, device(), {0, 2}),
                              view(nullptr, DType::kFloat32, device(), {0, 2})}));
}

TEST_P(Router, RefusesTooManyExpertsBeforeWriting) {
  const Tensor logits = integers(DType::kFloat32, {2, kMaxRouterExperts + 1});
  const Tensor ids = poisoned(DType::kInt32, {2, 1});
  const Tensor mix = poisoned(DType::kFloat32, {2, 1});
  EXPECT_TRUE(throws("at most 2048 experts",
                     [&] { moe_choose(logits.view(), 1, {ids.view(), mix.view()}); }));
  EXPECT_TRUE(mix.holds({2, 1}));
}

INSTANTIATE_TEST_SUITE_P(, Router, both_devices(), device_name);

}  // namespace
}  // namespace octile::test
