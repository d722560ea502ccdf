#include <utility>

#include "support/device_test.h"
#include "support/throws.h"

namespace octile::test {
namespace {

class List : public DeviceTest {
 protected:
  struct Item {
    ScaledTensor a;
    ScaledTensor b;
    Tensor out;
  };

  Item item(int m, int n, int k) {
    return {tokens({m, k}), weights({n, k}), poisoned(DType::kBFloat16, {m, n})};
  }

  static std::vector<ListProblem> problems_of(const std::vector<Item>& items) {
    std::vector<ListProblem> problems;
    problems.reserve(items.size());
    for (const auto& [a, b, out] : items)
      problems.push_back({a.operand(), b.operand(), out.view()});
    return problems;
  }

  static void expect_products(const std::vector<Item>& items) {
    for (size_t i = 0; i < items.size(); ++i) {
      const auto& [a, b, out] = items[i];
      EXPECT_TRUE(out.holds(product(a.read(), b.read()))) << "problem " << i;
    }
  }
};

TEST_P(List, TakesRaggedAndEmptyProblems) {
  const std::vector items{item(130, 264, 256), item(0, 8, 128), item(3, 7, 100), item(5, 16, 0),
                          item(1, 129, 384)};
  const std::vector problems = problems_of(items);
  gemm_list(problems, with_scratch(gemm_list_scratch_bytes(problems)));
  expect_products(items);
}

TEST_P(List, TakesSixteenBitOperands) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    const Tensor a = integers(dtype, {20, 200});
    const Tensor b = integers(dtype, {72, 200});
    const Tensor out = poisoned(DType::kFloat32, {20, 72});
    const std::array problems{ListProblem{{a.view()}, {b.view()}, out.view()}};
    gemm_list(problems, with_scratch(gemm_list_scratch_bytes(problems)));
    EXPECT_TRUE(out.holds(product(a.read(), b.read())));
  }
}

TEST_P(List, PreparedListReadsNewValuesOnEachRun) {
  const std::vector items{item(40, 64, 256), item(9, 24, 100)};
  // The list must not depend on this array once it is prepared.
  const GemmList list(problems_of(items),
                      with_scratch(gemm_list_scratch_bytes(problems_of(items))));
  EXPECT_TRUE(items[0].out.holds({40, 64, kUnwritten}));
  list.run();
  expect_products(items);

  for (const auto& [a, b, out] : items) {
    a.data.write(tokens({a.data.rows(), a.data.cols()}).data.read().values);
  }
  list.run();
  expect_products(items);
}

TEST_P(List, RefusesOutputsThatOverlap) {
  const Item twice = item(4, 8, 128);
  EXPECT_TRUE(throws("out overlaps out", [&] { gemm_list(problems_of({twice, twice}), {}); }));
  EXPECT_TRUE(twice.out.holds({4, 8, kUnwritten}));
}

class ListOnGpu : public List {
 protected:
  /// Moves one address of each problem out of its view and into an array on the device.
  void* const* take_addresses(std::vector<ListProblem>& problems, auto view_of) {
    std::vector<void*> addresses;
    addresses.reserve(problems.size());
    for (ListProblem& problem : problems) {
      addresses.push_back(std::exchange(view_of(problem)->data, nullptr));
    }
    const Buffer& array = arrays_.emplace_back(device(), addresses.size() * sizeof(void*));
    array.write(static_cast<const void*>(addresses.data()));
    return reinterpret_cast<void* const*>(array.bytes().data());
  }

 private:
  std::vector<Buffer> arrays_;
};

TEST_P(ListOnGpu, TakesEveryAddressFromDeviceArrays) {
  const std::vector items{item(130, 264, 256), item(3, 7, 144), item(64, 512, 384)};
  std::vector problems = problems_of(items);
  const ListAddresses addresses{
      .a = take_addresses(problems, [](ListProblem& p) { return &p.a.data; }),
      .a_scales = take_addresses(problems, [](ListProblem& p) { return &p.a.scales.value(); }),
      .b = take_addresses(problems, [](ListProblem& p) { return &p.b.data; }),
      .b_scales = take_addresses(problems, [](ListProblem& p) { return &p.b.scales.value(); }),
      .out = take_addresses(problems, [](ListProblem& p) { return &p.out; })};
  gemm_list(problems, with_scratch(gemm_list_scratch_bytes(problems, addresses)), addresses);
  expect_products(items);
}

TEST_P(ListOnGpu, MixesDeviceArraysWithViewsInALongList) {
  std::vector<Item> items;
  for (int m = 1; m <= 300; ++m) items.push_back(item(m % 5 + 1, 16, 128));
  std::vector problems = problems_of(items);
  const ListAddresses addresses{
      .b = take_addresses(problems, [](ListProblem& p) { return &p.b.data; })};
  gemm_list(problems, with_scratch(gemm_list_scratch_bytes(problems, addresses)), addresses);
  expect_products(items);
}

TEST_P(ListOnGpu, RefusesToRepackWhatItCannotSee) {
  const std::vector items{item(4, 8, 100)};
  std::vector problems = problems_of(items);
  const ListAddresses addresses{
      .a = take_addresses(problems, [](ListProblem& p) { return &p.a.data; })};
  EXPECT_TRUE(
      throws("a has its address on the device", [&] { gemm_list(problems, {}, addresses); }));
}

TEST_P(ListOnGpu, RefusesTooLittleScratch) {
  const std::vector items{item(4, 8, 128)};
  const std::vector problems = problems_of(items);
  const GemmOptions options = with_scratch(gemm_list_scratch_bytes(problems) - 1);
  EXPECT_TRUE(throws("scratch has", [&] { gemm_list(problems, options); }));
  EXPECT_TRUE(items[0].out.holds({4, 8, kUnwritten}));
}

INSTANTIATE_TEST_SUITE_P(, List, both_devices(), device_name);
INSTANTIATE_TEST_SUITE_P(, ListOnGpu, gpu_only(), device_name);

}  // namespace
}  // namespace octile::test
