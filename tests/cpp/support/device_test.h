// The fixture of tests that run once on each back end.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <string>

#include "octile/octile.h"
#include "random.h"
#include "tensor.h"

namespace octile::test {

/// Its inputs are small integers with power-of-two scales, so that sums are exact in any order.
class DeviceTest : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (!device().is_cuda()) return;
    static const std::vector<GpuInfo> found = gpus();
    if (found.empty() || !found.front().supported) GTEST_SKIP() << "needs a Hopper GPU";
  }

  static Device device() { return GetParam(); }

  static Tensor poisoned(DType dtype, std::initializer_list<int64_t> shape) {
    return {device(), dtype, shape};
  }

  static Tensor int32s(const std::vector<double>& values) {
    const Tensor tensor(device(), DType::kInt32, {std::ssize(values)});
    tensor.write(values);
    return tensor;
  }

  Tensor integers(DType dtype, std::initializer_list<int64_t> shape) {
    const Tensor tensor(device(), dtype, shape);
    fill(tensor, [&] { return random_.between(-3, 3); });
    return tensor;
  }

  ScaledTensor tokens(std::initializer_list<int64_t> shape) { return scaled(shape, 1); }
  ScaledTensor weights(std::initializer_list<int64_t> shape) { return scaled(shape, kScaleBlock); }

  /// Options with scratch memory, which lives until the test ends.
  GemmOptions with_scratch(size_t bytes) {
    GemmOptions options;
    options.scratch = scratch_.emplace_back(device(), bytes).bytes();
    return options;
  }

  void TearDown() override {
    // Reading checks the guard bytes.
    for (const Buffer& scratch : scratch_) static_cast<void>(scratch.read());
  }

 private:
  static void fill(const Tensor& tensor, auto next_value) {
    Table table(tensor.rows(), tensor.cols());
    for (double& value : table.values) value = next_value();
    tensor.write(table.values);
  }

  ScaledTensor scaled(std::initializer_list<int64_t> shape, int block_rows) {
    const ScaledTensor tensor(device(), shape, block_rows);
    fill(tensor.data, [&] { return random_.between(-3, 3); });
    fill(tensor.scales, [&] { return std::ldexp(1, random_.between(-2, 2)); });
    return tensor;
  }

  Random random_{0};
  std::vector<Buffer> scratch_;
};

inline std::string device_name(const testing::TestParamInfo<Device>& info) {
  return info.param.is_cuda() ? "gpu" : "cpu";
}

inline auto both_devices() { return testing::Values(Device::cpu(), Device::cuda()); }
inline auto gpu_only() { return testing::Values(Device::cuda()); }

}  // namespace octile::test
