#include <algorithm>
#include <functional>

#include "gemm/select_plan.h"
#include "support/device_test.h"
#include "support/throws.h"

namespace octile::test {
namespace {

using Gemm = DeviceTest;
using GemmScratch = DeviceTest;

/// The same matrix, with one axis running backwards.
TensorView flipped(TensorView tensor, int axis) {
  const int64_t last = (tensor.size(axis) - 1) * tensor.stride(axis);
  tensor.data = static_cast<std::byte*>(tensor.data) + last * bytes_of(tensor.dtype);
  tensor.strides[axis] = -tensor.stride(axis);
  return tensor;
}

Operand flipped(const Operand& operand, int axis) {
  return {flipped(operand.data, axis), flipped(operand.scales.value(), axis)};
}

TEST_P(Gemm, RoundsOnceToEveryOutputType) {
  const ScaledTensor a = tokens({70, 384});
  const ScaledTensor b = weights({200, 384});
  const Table expected = product(a.read(), b.read());
  for (const DType dtype :
       {DType::kFloat32, DType::kBFloat16, DType::kFloat16, DType::kFloat8E4M3}) {
    const Tensor out = poisoned(dtype, {70, 200});
    gemm(a.operand(), b.operand(), out.view());
    EXPECT_TRUE(out.holds(expected)) << "type " << static_cast<int>(dtype);
  }
}

TEST_P(Gemm, AddsBiasThenScalesThenAccumulates) {
  const ScaledTensor a = tokens({33, 256});
  const ScaledTensor b = weights({136, 256});
  const Tensor bias = integers(DType::kBFloat16, {136});
  const Tensor out = integers(DType::kFloat32, {33, 136});
  const Table sums = product(a.read(), b.read());
  const Table addends = bias.read();
  Table expected = out.read();
  for (int row = 0; row < expected.rows; ++row) {
    for (int col = 0; col < expected.cols; ++col) {
      expected.at(row, col) += (sums.at(row, col) + addends.at(0, col)) * 0.5;
    }
  }

  GemmOptions options;
  options.bias = bias.view();
  options.out_scale = 0.5F;
  options.accumulate = true;
  gemm(a.operand(), b.operand(), out.view(), options);
  EXPECT_TRUE(out.holds(expected));
}

TEST_P(Gemm, AddsAResidual) {
  const ScaledTensor a = tokens({33, 256});
  const ScaledTensor b = weights({136, 256});
  const Tensor residual = integers(DType::kFloat16, {33, 136});
  const Tensor out = poisoned(DType::kBFloat16, {33, 136});
  Table expected = product(a.read(), b.read());
  std::ranges::transform(expected.values, residual.read().values, expected.values.begin(),
                         std::plus{});

  GemmOptions options;
  options.residual = residual.view();
  gemm(a.operand(), b.operand(), out.view(), options);
  EXPECT_TRUE(out.holds(expected));
}

TEST_P(Gemm, QuantizesRowsThatComeWithoutScales) {
  for (const int m : {1, 70}) {
    const Tensor x = integers(DType::kBFloat16, {m, 384});
    const ScaledTensor b = weights({200, 384});
    const Tensor out = poisoned(DType::kFloat32, {m, 200});
    GemmOptions options = with_scratch(gemm_scratch_bytes({x.view()}, b.operand(), out.view()));
    options.a_power_of_two = true;  // which keeps small integers exact
    gemm({x.view()}, b.operand(), out.view(), options);
    EXPECT_TRUE(out.holds(product(x.read(), b.read()))) << "M " << m;
  }
}

TEST_P(Gemm, MultipliesBatches) {
  const ScaledTensor a = tokens({2, 20, 256});
  const ScaledTensor b = weights({2, 130, 256});
  const Tensor out = poisoned(DType::kFloat32, {2, 20, 130});
  gemm(a.operand(), b.operand(), out.view());

  Table expected(40, 130);
  expected.put_rows(0, product(a.read().take_rows({0, 20}), b.read().take_rows({0, 130})));
  expected.put_rows(20, product(a.read().take_rows({20, 40}), b.read().take_rows({130, 260})));
  EXPECT_TRUE(out.holds(expected));
}

TEST_P(Gemm, PassesItsOptionsToThePlanner) {
  const ScaledTensor a = tokens({8, 2048});
  const ScaledTensor b = weights({512, 2048});
  const Tensor out = poisoned(DType::kFloat32, {8, 512});
  GemmOptions options;
  options.num_sms = 3;
  options.batch_invariant = true;
  gemm(a.operand(), b.operand(), out.view(), options);

  EXPECT_EQ(detail::plan_probe().last_request.num_sms, 3);
  EXPECT_TRUE(detail::plan_probe().last_request.batch_invariant);
  EXPECT_TRUE(out.holds(product(a.read(), b.read())));
}

TEST_P(Gemm, TakesNullPointersForEmptyTensors) {
  const auto null = [](DType dtype, int rows, int cols) {
    return view(nullptr, dtype, device(), {rows, cols});
  };
  const ScaledTensor full = tokens({5, 128});
  const Operand no_rows{null(DType::kFloat8E4M3, 0, 128), null(DType::kFloat32, 0, 1)};
  EXPECT_NO_THROW(gemm(no_rows, full.operand(), null(DType::kBFloat16, 0, 5)));
  EXPECT_NO_THROW(gemm(full.operand(), no_rows, null(DType::kBFloat16, 5, 0)));

  const Operand no_k{null(DType::kFloat8E4M3, 5, 0), null(DType::kFloat32, 5, 0)};
  const Tensor out = poisoned(DType::kBFloat16, {5, 5});
  gemm(no_k, no_k, out.view());
  EXPECT_TRUE(out.holds({5, 5, 0}));
}

TEST_P(Gemm, RefusesANullPointerWithElements) {
  const ScaledTensor b = weights({8, 128});
  const Tensor out = poisoned(DType::kFloat32, {4, 8});
  const Operand a{view(nullptr, DType::kFloat8E4M3, device(), {4, 128})};
  EXPECT_TRUE(
      throws("a has shape [4, 128] but no data", [&] { gemm(a, b.operand(), out.view()); }));
  EXPECT_TRUE(out.holds({4, 8, kUnwritten}));
}

TEST_P(Gemm, TakesNegativeStrides) {
  const ScaledTensor a = tokens({40, 256});
  const ScaledTensor b = weights({256, 256});
  const Table expected = product(a.read(), b.read());
  // Flipping an axis in both tensors that have it leaves the result in memory as it was.
  const auto check = [&](const Operand& left, const Operand& right, std::optional<int> out_axis) {
    const Tensor out = poisoned(DType::kFloat32, {40, 256});
    const TensorView target = out_axis ? flipped(out.view(), *out_axis) : out.view();
    gemm(left, right, target, with_scratch(gemm_scratch_bytes(left, right, target)));
    return out.holds(expected);
  };
  EXPECT_TRUE(check(flipped(a.operand(), 0), b.operand(), 0)) << "along M";
  EXPECT_TRUE(check(a.operand(), flipped(b.operand(), 0), 1)) << "along N";
  EXPECT_TRUE(check(flipped(a.operand(), 1), flipped(b.operand(), 1), {})) << "along K";
}

TEST_P(GemmScratch, IsNotNeededForAlignedOperands) {
  const Tensor out = poisoned(DType::kBFloat16, {7, 129});
  EXPECT_EQ(
      gemm_scratch_bytes(tokens({7, 144}).operand(), weights({129, 144}).operand(), out.view()),
      0U);
}

TEST_P(GemmScratch, MustBeLargeEnoughAndAligned) {
  const ScaledTensor a = tokens({7, 100});
  const ScaledTensor b = weights({129, 100});
  const Tensor out = poisoned(DType::kFloat32, {7, 129});
  const size_t needed = gemm_scratch_bytes(a.operand(), b.operand(), out.view());
  ASSERT_GT(needed, 0U);
  const auto run = [&](const GemmOptions& options) {
    gemm(a.operand(), b.operand(), out.view(), options);
  };
  GemmOptions misaligned = with_scratch(needed + 16);
  misaligned.scratch = misaligned.scratch.subspan(16);

  const std::string advice = "it needs " + std::to_string(needed) + " bytes";
  EXPECT_TRUE(throws(advice, [&] { run({}); }));
  EXPECT_TRUE(throws(advice, [&] { run(with_scratch(needed - 1)); }));
  EXPECT_TRUE(throws(advice, [&] { run(misaligned); }));
  EXPECT_TRUE(out.holds({7, 129, kUnwritten}));

  run(with_scratch(needed));
  EXPECT_TRUE(out.holds(product(a.read(), b.read())));
}

INSTANTIATE_TEST_SUITE_P(, Gemm, both_devices(), device_name);
INSTANTIATE_TEST_SUITE_P(, GemmScratch, gpu_only(), device_name);

}  // namespace
}  // namespace octile::test
