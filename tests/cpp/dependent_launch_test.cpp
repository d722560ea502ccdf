// The stream's previous kernel signals early, and only then writes a product's inputs.
#include "support/device_test.h"
#include "support/late_copy.h"

namespace octile::test {
namespace {

Copy copy_of(const Tensor& from, const Tensor& to) {
  return {to.view().data, from.view().data, from.buffer().bytes().size()};
}

class DependentLaunch : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (!IsSkipped()) {
      ASSERT_EQ(cudaStreamCreate(&stream_), cudaSuccess);
    }
  }

  void TearDown() override {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
    DeviceTest::TearDown();
  }

  [[nodiscard]] Stream stream() const { return stream_; }

  /// Everything that the options allow the previous kernel to write.
  static std::vector<Copy> updates(const ScaledTensor& a, const ScaledTensor& new_a,
                                   const ScaledTensor& b, const ScaledTensor& new_b,
                                   const GemmOptions& options) {
    std::vector<Copy> copies{copy_of(new_a.data, a.data), copy_of(new_a.scales, a.scales),
                             copy_of(new_b.scales, b.scales)};
    if (!options.constant_weights) copies.push_back(copy_of(new_b.data, b.data));
    return copies;
  }

 private:
  Stream stream_ = nullptr;
};

// Without this, the other tests could pass only because the kernels never overlap.
TEST_P(DependentLaunch, AKernelThatDoesNotWaitSeesOldValues) {
  const Tensor value = int32s({1});
  const Tensor new_value = int32s({2});
  const Tensor seen = int32s({0});
  ASSERT_EQ(copy_late(std::array{copy_of(new_value, value)}, stream()), cudaSuccess);
  ASSERT_EQ(copy_without_waiting(copy_of(value, seen), stream()), cudaSuccess);
  EXPECT_TRUE(seen.holds({1, 1, 1}));
  EXPECT_TRUE(value.holds({1, 1, 2}));
}

TEST_P(DependentLaunch, DenseUsesNewValues) {
  for (const bool constant_weights : {false, true}) {
    for (const int m : {4, 300}) {
      SCOPED_TRACE(testing::Message() << "M " << m << ", constant weights " << constant_weights);
      const ScaledTensor a = tokens({m, 1024});
      const ScaledTensor b = weights({256, 1024});
      const ScaledTensor new_a = tokens({m, 1024});
      const ScaledTensor new_b = weights({256, 1024});
      const Tensor out = poisoned(DType::kFloat32, {m, 256});
      GemmOptions options;
      options.stream = stream();
      options.constant_weights = constant_weights;

      // A first call may load kernels, which would outlast the delay.
      gemm(a.operand(), b.operand(), out.view(), options);
      ASSERT_EQ(copy_late(updates(a, new_a, b, new_b, options), stream()), cudaSuccess);
      gemm(a.operand(), b.operand(), out.view(), options);
      EXPECT_TRUE(out.holds(product(new_a.read(), b.read())));
    }
  }
}

// One row is quantized in the product, and more in a kernel that the product follows closely.
TEST_P(DependentLaunch, UnquantizedRowsMeetNewWeights) {
  for (const int m : {1, 300}) {
    const Tensor x = integers(DType::kBFloat16, {m, 1024});
    const Tensor new_x = integers(DType::kBFloat16, {m, 1024});
    const ScaledTensor b = weights({256, 1024});
    const ScaledTensor new_b = weights({256, 1024});
    const Tensor out = poisoned(DType::kFloat32, {m, 256});
    GemmOptions options = with_scratch(gemm_scratch_bytes({x.view()}, b.operand(), out.view()));
    options.stream = stream();
    options.a_power_of_two = true;
    const std::array copies{copy_of(new_x, x), copy_of(new_b.data, b.data),
                            copy_of(new_b.scales, b.scales)};

    gemm({x.view()}, b.operand(), out.view(), options);
    ASSERT_EQ(copy_late(copies, stream()), cudaSuccess);
    gemm({x.view()}, b.operand(), out.view(), options);
    EXPECT_TRUE(out.holds(product(new_x.read(), new_b.read()))) << "M " << m;
  }
}

// The norm lets the product start before the kernel in front of the norm has ended.
TEST_P(DependentLaunch, AProductBehindANormUsesNewValues) {
  const Tensor x = integers(DType::kBFloat16, {4, 1024});
  const Tensor gains = integers(DType::kBFloat16, {1024});
  const ScaledTensor b = weights({256, 1024});
  const ScaledTensor normed(device(), {4, 1024}, 1);
  const Tensor out = poisoned(DType::kFloat32, {4, 256});
  const auto run = [&] {
    FusedOptions norm_options;
    GemmOptions options;
    norm_options.stream = options.stream = stream();
    rms_norm_quantize(x.view(), gains.view(), 1e-6F, normed.operand(), norm_options);
    gemm(normed.operand(), b.operand(), out.view(), options);
    return out.read();
  };
  const Table before = run();

  const Tensor new_x = integers(DType::kBFloat16, {4, 1024});
  const Tensor new_gains = integers(DType::kBFloat16, {1024});
  const ScaledTensor new_b = weights({256, 1024});
  const std::array copies{copy_of(new_x, x), copy_of(new_gains, gains), copy_of(new_b.data, b.data),
                          copy_of(new_b.scales, b.scales)};
  ASSERT_EQ(copy_late(copies, stream()), cudaSuccess);
  const Table overlapped = run();
  EXPECT_NE(overlapped.values, before.values);
  EXPECT_EQ(overlapped.values, run().values);
}

TEST_P(DependentLaunch, CountsUseNewValues) {
  for (const bool constant_weights : {false, true}) {
    SCOPED_TRACE(testing::Message() << "constant weights " << constant_weights);
    const ScaledTensor a = tokens({3, 80, 512});
    const ScaledTensor b = weights({3, 256, 512});
    const ScaledTensor new_a = tokens({3, 80, 512});
    const ScaledTensor new_b = weights({3, 256, 512});
    const Tensor counts = int32s({80, 0, 1});
    const Tensor new_counts = int32s({0, 70, 9});
    const Tensor first_out = poisoned(DType::kFloat32, {3, 80, 256});
    const Tensor out = poisoned(DType::kFloat32, {3, 80, 256});
    const Routing routing{Routing::Kind::kCounts, counts.view()};
    GemmOptions options;
    options.stream = stream();
    options.constant_weights = constant_weights;
    std::vector<Copy> copies = updates(a, new_a, b, new_b, options);
    copies.push_back(copy_of(new_counts, counts));

    grouped_gemm(a.operand(), b.operand(), routing, first_out.view(), options);
    ASSERT_EQ(copy_late(copies, stream()), cudaSuccess);
    grouped_gemm(a.operand(), b.operand(), routing, out.view(), options);

    Table expected(240, 256);
    expected.put_rows(80,
                      product(new_a.read().take_rows({80, 150}), b.read().take_rows({256, 512})));
    expected.put_rows(160,
                      product(new_a.read().take_rows({160, 169}), b.read().take_rows({512, 768})));
    EXPECT_TRUE(out.holds(expected));
  }
}

INSTANTIATE_TEST_SUITE_P(, DependentLaunch, gpu_only(), device_name);

}  // namespace
}  // namespace octile::test
