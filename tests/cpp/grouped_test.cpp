#include "support/device_test.h"
#include "support/throws.h"

namespace octile::test {
namespace {

constexpr int kExperts = 3;
constexpr int kN = 136;
constexpr int kK = 256;

class Grouped : public DeviceTest {
 protected:
  /// `rows_by_expert` count through all of `a`'s leading dimensions.
  static Table routed_product(const ScaledTensor& a, const ScaledTensor& b,
                              const std::array<Range, kExperts>& rows_by_expert) {
    Table expected(a.data.rows(), kN);
    for (int expert = 0; expert < kExperts; ++expert) {
      const Range rows = rows_by_expert[expert];
      const Table matrix = b.read().take_rows({expert * kN, (expert + 1) * kN});
      expected.put_rows(rows.begin, product(a.read().take_rows(rows), matrix));
    }
    return expected;
  }

  void run(const ScaledTensor& a, const ScaledTensor& b, const Routing& routing,
           const Tensor& out) {
    const size_t bytes = grouped_gemm_scratch_bytes(a.operand(), b.operand(), routing, out.view());
    grouped_gemm(a.operand(), b.operand(), routing, out.view(), with_scratch(bytes));
  }
};

TEST_P(Grouped, OffsetsLeaveLaterRowsAlone) {
  const ScaledTensor a = tokens({150, kK});
  const ScaledTensor b = weights({kExperts, kN, kK});
  const Tensor offsets = int32s({3, 3, 140});
  const Tensor out = poisoned(DType::kBFloat16, {150, kN});
  run(a, b, {Routing::Kind::kOffsets, offsets.view()}, out);
  EXPECT_TRUE(out.holds(routed_product(a, b, {{{0, 3}, {3, 3}, {3, 140}}})));
}

TEST_P(Grouped, AlignedOffsetsZeroTheirPadding) {
  const ScaledTensor a = tokens({100, kK});
  const ScaledTensor b = weights({kExperts, kN, kK});
  const Tensor offsets = int32s({5, 64, 70});
  const Tensor out = poisoned(DType::kBFloat16, {100, kN});
  run(a, b, {.values = offsets.view(), .alignment = 32, .zero_padding = true}, out);

  Table expected = routed_product(a, b, {{{0, 5}, {32, 64}, {64, 70}}});
  expected.put_rows(5, {27, kN, 0});
  expected.put_rows(70, {26, kN, 0});
  EXPECT_TRUE(out.holds(expected));
}

TEST_P(Grouped, IndicesSkipBadIds) {
  const ScaledTensor a = tokens({9, kK});
  const ScaledTensor b = weights({kExperts, kN, kK});
  const Tensor indices = int32s({2, 2, -1, 0, kExperts, 1, 1, INT32_MAX, -7});
  const Tensor out = poisoned(DType::kFloat32, {9, kN});
  run(a, b, {Routing::Kind::kIndices, indices.view()}, out);
  EXPECT_TRUE(out.holds(routed_product(a, b, {{{3, 4}, {5, 7}, {0, 2}}})));
}

TEST_P(Grouped, CountsAreClamped) {
  const ScaledTensor a = tokens({kExperts, 65, kK});
  const ScaledTensor b = weights({kExperts, kN, kK});
  const Tensor counts = int32s({1000, -4, 17});
  const Tensor out = poisoned(DType::kBFloat16, {kExperts, 65, kN});
  run(a, b, {Routing::Kind::kCounts, counts.view()}, out);
  EXPECT_TRUE(out.holds(routed_product(a, b, {{{0, 65}, {65, 65}, {130, 147}}})));
}

TEST_P(Grouped, TakesNullPointersForNoRows) {
  const ScaledTensor b = weights({kExperts, kN, kK});
  const Operand a{view(nullptr, DType::kFloat8E4M3, device(), {0, kK})};
  const Routing routing{Routing::Kind::kIndices, view(nullptr, DType::kInt32, device(), {0})};
  EXPECT_NO_THROW(
      grouped_gemm(a, b.operand(), routing, view(nullptr, DType::kBFloat16, device(), {0, kN})));
}

TEST_P(Grouped, WgradSumsEachGroupsBlocks) {
  const ScaledTensor a = tokens({70, 512});
  const ScaledTensor b = tokens({kN, 512});
  const Tensor offsets = int32s({256, 256, 384});
  const Tensor out = poisoned(DType::kFloat32, {kExperts, 70, kN});
  const size_t bytes =
      grouped_wgrad_scratch_bytes(a.operand(), b.operand(), offsets.view(), out.view());
  grouped_wgrad(a.operand(), b.operand(), offsets.view(), out.view(), with_scratch(bytes));

  Table expected(kExperts * 70, kN, 0);
  expected.put_rows(0, product(a.read().take_cols({0, 256}), b.read().take_cols({0, 256})));
  expected.put_rows(140, product(a.read().take_cols({256, 384}), b.read().take_cols({256, 384})));
  EXPECT_TRUE(out.holds(expected));
}

TEST(CheckRouting, NamesTheFirstBadEntry) {
  const std::array ids{0, -1, 2, 7, 9};
  const auto check_first = [&](int rows) {
    const TensorView values = view(ids.data(), DType::kInt32, Device::cpu(), {rows});
    check_routing({Routing::Kind::kIndices, values}, kExperts, rows);
  };
  EXPECT_NO_THROW(check_first(3));
  EXPECT_TRUE(throws("indices[3] is 7", [&] { check_first(5); }));
}

INSTANTIATE_TEST_SUITE_P(, Grouped, both_devices(), device_name);

}  // namespace
}  // namespace octile::test
