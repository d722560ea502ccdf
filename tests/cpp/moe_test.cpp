#include <algorithm>
#include <cmath>

#include "support/device_test.h"
#include "support/throws.h"

namespace octile::test {
namespace {

constexpr int kExperts = 3;
constexpr int kTopK = 2;
constexpr int kHidden = 144;
constexpr int kWidth = 192;  // up starts in the middle of a block

/// With alpha = 0 the sigmoid is exactly a half, so that results can be compared to the bit.
constexpr Gate kBilinear{.alpha = 0, .beta = 1, .limit = 96};

Table gated(const Table& sums, const Gate& gate) {
  Table result(sums.rows, sums.cols / 2);
  const double limit = gate.limit;
  for (int row = 0; row < result.rows; ++row) {
    for (int col = 0; col < result.cols; ++col) {
      const double g = std::min(sums.at(row, col), limit);
      const double u = std::clamp(sums.at(row, result.cols + col), -limit, limit);
      result.at(row, col) =
          static_cast<float>(g / (1 + std::exp(-gate.alpha * g)) * (u + gate.beta));
    }
  }
  return result;
}

/// The values after rounding to e4m3, with a power-of-two scale for each 1x128 block.
Table requantized(Table table) {
  for (int row = 0; row < table.rows; ++row) {
    for (int begin = 0; begin < table.cols; begin += kScaleBlock) {
      const std::span block(&table.at(row, begin), std::min(kScaleBlock, table.cols - begin));
      double amax = 448 * 0x1p-126;
      for (const double value : block) amax = std::max(amax, std::abs(value));
      const double scale = std::exp2(std::ceil(std::log2(amax / 448)));
      for (double& value : block) {
        value = scale * decode(encode(value / scale, DType::kFloat8E4M3), DType::kFloat8E4M3);
      }
    }
  }
  return table;
}

/// `rows @ weights[expert].T + bias[expert]`.
Table expert_product(const Table& rows, const Table& weights, const Table& bias, int expert) {
  Table sums = product(rows, weights.take_rows({expert * bias.cols, (expert + 1) * bias.cols}));
  for (int row = 0; row < sums.rows; ++row) {
    for (int col = 0; col < sums.cols; ++col) sums.at(row, col) += bias.at(expert, col);
  }
  return sums;
}

/// Each element may be off by `tolerance` times the largest that is expected.
testing::AssertionResult is_near(const Table& actual, const Table& expected, double tolerance) {
  double largest = 0;
  for (const double value : expected.values) largest = std::max(largest, std::abs(value));
  for (int row = 0; row < expected.rows; ++row) {
    for (int col = 0; col < expected.cols; ++col) {
      if (std::abs(actual.at(row, col) - expected.at(row, col)) <= tolerance * largest) continue;
      return testing::AssertionFailure()
             << "(" << row << ", " << col << ") is " << actual.at(row, col) << " and should be "
             << expected.at(row, col);
    }
  }
  return testing::AssertionSuccess();
}

/// Memory for what `moe_route` writes.
struct Routed {
  ScaledTensor tokens;
  Tensor offsets;
  Tensor rows;

  Routed(Device device, int count)
      : tokens(device, {count * kTopK, kHidden}, 1),
        offsets(device, DType::kInt32, {kExperts}),
        rows(device, DType::kInt32, {count, kTopK}) {}

  [[nodiscard]] RoutedTokens views() const {
    return {tokens.operand(), offsets.view(), rows.view()};
  }
};

class Gated : public DeviceTest {};

TEST_P(Gated, TheDefaultIsSwiGlu) {
  const ScaledTensor a = tokens({70, kHidden});
  const ScaledTensor b = weights({2 * kWidth, kHidden});
  a.scales.write(Table(a.scales.rows(), a.scales.cols(), 1.0 / 64).values);  // where SiLU bends
  const Tensor out = poisoned(DType::kFloat32, {70, kWidth});
  GemmOptions options;
  options.gate = Gate{};
  gemm(a.operand(), b.operand(), out.view(), options);
  EXPECT_TRUE(is_near(out.read(), gated(product(a.read(), b.read()), {}), 2e-5));
}

TEST_P(Gated, ComesBetweenTheBiasAndTheScale) {
  const ScaledTensor a = tokens({70, kHidden});
  const ScaledTensor b = weights({2 * kWidth, kHidden});
  const Tensor bias = integers(DType::kBFloat16, {2 * kWidth});
  const Tensor out = poisoned(DType::kBFloat16, {70, kWidth});
  GemmOptions options;
  options.gate = kBilinear;
  options.bias = bias.view();
  options.out_scale = 0.25F;
  gemm(a.operand(), b.operand(), out.view(), options);

  Table expected = gated(expert_product(a.read(), b.read(), bias.read(), 0), kBilinear);
  for (double& value : expected.values) value /= 4;
  EXPECT_TRUE(out.holds(expected));
}

TEST_P(Gated, QuantizesOnlyTheRowsOfGroups) {
  const ScaledTensor a = tokens({150, kHidden});
  const ScaledTensor b = weights({kExperts, 2 * kWidth, kHidden});
  const Tensor offsets = int32s({3, 3, 140});
  const ScaledTensor out(device(), {150, kWidth}, 1);
  GemmOptions options;
  options.gate = kBilinear;
  options.quantized_out = {.scales = out.scales.view(), .power_of_two = true};
  grouped_gemm(a.operand(), b.operand(), {.values = offsets.view()}, out.data.view(), options);

  const Table no_bias(kExperts, 2 * kWidth, 0);
  Table sums(140, 2 * kWidth);
  sums.put_rows(0, expert_product(a.read().take_rows({0, 3}), b.read(), no_bias, 0));
  sums.put_rows(3, expert_product(a.read().take_rows({3, 140}), b.read(), no_bias, 2));
  EXPECT_TRUE(is_near(out.read(), requantized(gated(sums, kBilinear)), 0));
  for (const Tensor& part : {out.data, out.scales}) {
    const Table rest = part.read().take_rows({140, 150});
    EXPECT_TRUE(std::ranges::all_of(rest.values, [](double value) { return std::isnan(value); }));
  }
}

TEST_P(Gated, AQuantizedOutputNeedsAGate) {
  const ScaledTensor a = tokens({4, kHidden});
  const ScaledTensor b = weights({kWidth, kHidden});
  const ScaledTensor out(device(), {4, kWidth}, 1);
  GemmOptions options;
  options.quantized_out = {.scales = out.scales.view()};
  EXPECT_TRUE(
      throws("needs gate", [&] { gemm(a.operand(), b.operand(), out.data.view(), options); }));
  EXPECT_TRUE(out.data.holds({4, kWidth}));
}

class Moe : public DeviceTest {
 protected:
  static Tensor filled(DType dtype, int rows, const std::vector<double>& values) {
    const Tensor tensor(device(), dtype, {rows, std::ssize(values) / rows});
    tensor.write(values);
    return tensor;
  }

  /// Ids from -3 to 3, so that some name no expert and some repeat.
  Tensor choices(int count) { return integers(DType::kInt32, {count, kTopK}); }

  void run(const Operand& x, const ScaledTensor& gate_up, const ScaledTensor& down,
           const Tensor& ids, const Tensor& mix, const Tensor& out, MoeOptions options = {}) {
    const size_t bytes = moe_scratch_bytes(x, gate_up.operand(), down.operand(), ids.view(),
                                           mix.view(), out.view(), options);
    options.scratch = with_scratch(bytes).scratch;
    moe(x, gate_up.operand(), down.operand(), ids.view(), mix.view(), out.view(), options);
  }
};

TEST_P(Moe, RouteKeepsTheOrderOfChoicesAndTheBitsOfTokens) {
  const ScaledTensor x = tokens({4, kHidden});
  const Tensor ids = filled(DType::kInt32, 4, {2, 0, -1, 2, 0, 0, kExperts, 2});
  const Routed routed(device(), 4);
  moe_route(x.operand(), ids.view(), routed.views());
  EXPECT_EQ(routed.offsets.read().values, (std::vector<double>{3, 3, 6}));
  EXPECT_EQ(routed.rows.read().values, (std::vector<double>{3, 0, -1, 4, 1, 2, -1, 5}));

  const auto sorted = [](const Tensor& source) {
    Table table(4 * kTopK, source.cols());
    int row = 0;
    for (const int token : {0, 2, 2, 0, 1, 3}) {
      table.put_rows(row++, source.read().take_rows({token, token + 1}));
    }
    return table;
  };
  EXPECT_TRUE(routed.tokens.data.holds(sorted(x.data)));
  EXPECT_TRUE(routed.tokens.scales.holds(sorted(x.scales)));
}

TEST_P(Moe, RouteFollowsTheMapAndQuantizes) {
  const Tensor x = integers(DType::kFloat16, {2, kHidden});
  const Tensor ids = filled(DType::kInt32, 2, {0, 1, 4, 3});
  const Tensor expert_map = int32s({2, -1, 0, 1});
  const Routed routed(device(), 2);
  RouteOptions options;
  options.expert_map = expert_map.view();
  options.power_of_two = true;  // which keeps small integers exact
  moe_route({x.view()}, ids.view(), routed.views(), options);
  EXPECT_EQ(routed.offsets.read().values, (std::vector<double>{0, 1, 2}));
  EXPECT_EQ(routed.rows.read().values, (std::vector<double>{1, -1, -1, 0}));
  EXPECT_EQ(routed.tokens.read().take_rows({0, 1}).values, x.read().take_rows({1, 2}).values);
  EXPECT_EQ(routed.tokens.read().take_rows({1, 2}).values, x.read().take_rows({0, 1}).values);
}

TEST_P(Moe, SortGivesTheRowsThatAProductGathers) {
  const Tensor ids = filled(DType::kInt32, 2, {2, 0, -1, 0});
  const Routed routed(device(), 2);
  const Tensor sources(device(), DType::kInt32, {4});
  moe_sort(ids.view(), {routed.offsets.view(), routed.rows.view(), sources.view()});
  EXPECT_EQ(sources.read().values, (std::vector<double>{0, 1, 0, -1}));

  const ScaledTensor x = tokens({2, kHidden});
  const ScaledTensor b = weights({kExperts, kWidth, kHidden});
  const Tensor out = poisoned(DType::kFloat32, {4, kWidth});
  grouped_gemm(x.operand(), b.operand(),
               {.values = routed.offsets.view(), .zero_unused = true, .gather = sources.view()},
               out.view());
  const Table no_bias(kExperts, kWidth, 0);
  Table expected(4, kWidth, 0);
  expected.put_rows(0, expert_product(x.read(), b.read(), no_bias, 0));
  expected.put_rows(2, expert_product(x.read().take_rows({0, 1}), b.read(), no_bias, 2));
  EXPECT_TRUE(out.holds(expected));
}

TEST_P(Moe, CombineLeavesOutRowsThatDoNotExist) {
  const Tensor y = integers(DType::kBFloat16, {5, kHidden});
  const Tensor rows = filled(DType::kInt32, 3, {4, 0, -1, 2, 5, INT32_MIN});
  const Tensor mix = filled(DType::kFloat32, 3, {0.5, -3, 7, 0.25, 7, 7});
  const Tensor out = poisoned(DType::kFloat16, {3, kHidden});
  moe_combine(y.view(), rows.view(), mix.view(), out.view());

  const Table values = y.read();
  Table expected(3, kHidden, 0);
  for (int col = 0; col < kHidden; ++col) {
    expected.at(0, col) = 0.5 * values.at(4, col) - 3 * values.at(0, col);
    expected.at(1, col) = 0.25 * values.at(2, col);
  }
  EXPECT_TRUE(out.holds(expected));
}

TEST_P(Moe, CombineAddsAResidualBeforeRounding) {
  const Tensor y = filled(DType::kFloat32, 2, {256, 1});
  const Tensor rows = filled(DType::kInt32, 2, {0, 1, -1, -1});
  const Tensor mix = filled(DType::kFloat32, 2, {1, 1, 1, 1});
  const Tensor out = filled(DType::kBFloat16, 2, {1, -3});
  moe_combine(y.view(), rows.view(), mix.view(), out.view(), {}, out.view());
  EXPECT_EQ(out.read().values, (std::vector<double>{258, -3}));
}

TEST_P(Moe, AddsAResidual) {
  const ScaledTensor x = tokens({9, kHidden});
  const ScaledTensor gate_up = weights({kExperts, 2 * kWidth, kHidden});
  const ScaledTensor down = weights({kExperts, kHidden, kWidth});
  const Tensor ids = choices(9);
  const Tensor mix = integers(DType::kFloat32, {9, kTopK});
  const Tensor residual = integers(DType::kFloat16, {9, kHidden});
  const Tensor out = poisoned(DType::kFloat32, {9, kHidden});
  run(x.operand(), gate_up, down, ids, mix, out);
  Table expected = out.read();
  const Table added = residual.read();
  for (size_t i = 0; i < added.values.size(); ++i) expected.values[i] += added.values[i];

  MoeOptions options;
  options.residual = residual.view();
  run(x.operand(), gate_up, down, ids, mix, out, options);
  EXPECT_TRUE(out.holds(expected));
}

TEST_P(Moe, CheckingIdsNamesTheFirstBadOne) {
  const Tensor ids = filled(DType::kInt32, 2, {0, -1, 3, 4});
  if (device().is_cuda()) {
    EXPECT_TRUE(throws("copy it to the cpu", [&] { check_topk_ids(ids.view(), 5); }));
    return;
  }
  EXPECT_NO_THROW(check_topk_ids(ids.view(), 5));
  EXPECT_TRUE(throws("topk_ids[1, 0] is 3", [&] { check_topk_ids(ids.view(), 3); }));
  const Tensor expert_map = int32s({0, -1, -1, 1, 2});
  EXPECT_NO_THROW(check_topk_ids(ids.view(), 3, expert_map.view()));
  EXPECT_TRUE(
      throws("expert_map[4] is 2", [&] { check_topk_ids(ids.view(), 2, expert_map.view()); }));
}

TEST_P(Moe, MatchesTheOracle) {
  const ScaledTensor gate_up = weights({kExperts, 2 * kWidth, kHidden});
  const ScaledTensor down = weights({kExperts, kHidden, kWidth});
  const Tensor gate_up_bias = integers(DType::kFloat32, {kExperts, 2 * kWidth});
  const Tensor down_bias = integers(DType::kFloat32, {kExperts, kHidden});
  Table large = down_bias.read();
  for (double& value : large.values) value *= 1e5;  // or the tolerance would hide it
  down_bias.write(large.values);
  MoeOptions options;
  options.gate = kBilinear;
  options.gate_up_bias = gate_up_bias.view();
  options.down_bias = down_bias.view();
  options.power_of_two = true;

  for (const int count : {7, 300}) {  // a GPU sorts many choices in a kernel of its own
    const ScaledTensor x = tokens({count, kHidden});
    const Tensor ids = choices(count);
    const Tensor mix = integers(DType::kBFloat16, {count, kTopK});
    const Tensor out = poisoned(DType::kFloat32, {count, kHidden});
    run(x.operand(), gate_up, down, ids, mix, out, options);

    const Table chosen = ids.read();
    const Table shares = mix.read();
    Table expected(count, kHidden, 0);
    for (int expert = 0; expert < kExperts; ++expert) {
      const Table sums = expert_product(x.read(), gate_up.read(), gate_up_bias.read(), expert);
      const Table activations = requantized(gated(sums, kBilinear));
      const Table y = expert_product(activations, down.read(), down_bias.read(), expert);
      for (int choice = 0; choice < count * kTopK; ++choice) {
        if (chosen.values[choice] != expert) continue;
        for (int col = 0; col < kHidden; ++col) {
          expected.at(choice / kTopK, col) += shares.values[choice] * y.at(choice / kTopK, col);
        }
      }
    }
    // The activations are no small integers, so the tensor cores round their sums.
    EXPECT_TRUE(is_near(out.read(), expected, 1e-3)) << count << " tokens";
  }
}

TEST_P(Moe, IsItsStepsToTheBitAndMayOverwriteItsInput) {
  constexpr int kTokens = 40;
  const Tensor x = integers(DType::kBFloat16, {kTokens, kHidden});
  const ScaledTensor gate_up = weights({kExperts, 2 * kWidth, kHidden});
  const ScaledTensor down = weights({kExperts, kHidden, kWidth});
  const Tensor ids = choices(kTokens);
  const Tensor mix = integers(DType::kFloat32, {kTokens, kTopK});

  const Routed routed(device(), kTokens);
  const Routing routing{.values = routed.offsets.view()};
  const ScaledTensor activations(device(), {kTokens * kTopK, kWidth}, 1);
  const Tensor y = poisoned(DType::kBFloat16, {kTokens * kTopK, kHidden});
  const Tensor expected = poisoned(DType::kBFloat16, {kTokens, kHidden});
  GemmOptions options;
  options.gate = Gate{};
  options.quantized_out = {.scales = activations.scales.view()};
  moe_route({x.view()}, ids.view(), routed.views());
  grouped_gemm(routed.tokens.operand(), gate_up.operand(), routing, activations.data.view(),
               options);
  grouped_gemm(activations.operand(), down.operand(), routing, y.view());
  moe_combine(y.view(), routed.rows.view(), mix.view(), expected.view());

  run({x.view()}, gate_up, down, ids, mix, x);
  EXPECT_TRUE(is_near(x.read(), expected.read(), 0));
}

TEST_P(Moe, TakesNullPointersForNoTokens) {
  const ScaledTensor gate_up = weights({kExperts, 2 * kWidth, kHidden});
  const ScaledTensor down = weights({kExperts, kHidden, kWidth});
  const TensorView x = view(nullptr, DType::kBFloat16, device(), {0, kHidden});
  EXPECT_NO_THROW(moe({x}, gate_up.operand(), down.operand(),
                      view(nullptr, DType::kInt64, device(), {0, kTopK}),
                      view(nullptr, DType::kFloat32, device(), {0, kTopK}), x));
}

TEST_P(Moe, RefusesBadArgumentsBeforeWriting) {
  const ScaledTensor x = tokens({4, kHidden});
  const ScaledTensor gate_up = weights({kExperts, 2 * kWidth, kHidden});
  const ScaledTensor down = weights({kExperts, kHidden, kWidth});
  const Tensor ids = choices(4);
  const Tensor mix = integers(DType::kFloat32, {4, kTopK});
  const Tensor out = poisoned(DType::kBFloat16, {4, kHidden});
  const auto call_with = [&](const ScaledTensor& w_down, const Tensor& topk_ids) {
    moe(x.operand(), gate_up.operand(), w_down.operand(), topk_ids.view(), mix.view(), out.view());
  };
  EXPECT_TRUE(throws("moe: w_down has shape", [&] { call_with(gate_up, ids); }));
  EXPECT_TRUE(throws("moe: topk_ids has dtype", [&] { call_with(down, mix); }));
  if (device().is_cuda()) {
    EXPECT_TRUE(throws("scratch", [&] { call_with(down, ids); }));
  }
  EXPECT_TRUE(out.holds({4, kHidden}));
}

INSTANTIATE_TEST_SUITE_P(, Gated, both_devices(), device_name);
INSTANTIATE_TEST_SUITE_P(, Moe, both_devices(), device_name);

}  // namespace
}  // namespace octile::test
