// Memory on either device, which starts out poisoned and lies between guard bytes.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <span>
#include <vector>

#include "octile/tensor.h"
#include "oracle.h"

namespace octile::test {

/// Every byte starts as 0xFF, which is NaN in every floating-point type.
class Buffer {
 public:
  Buffer(Device device, size_t size);

  [[nodiscard]] std::span<std::byte> bytes() const { return {memory_.get() + kGuardBytes, size_}; }
  void write(const void* source) const;
  /// Waits for the device. Fails the test if a guard byte has changed.
  [[nodiscard]] std::vector<std::byte> read() const;

 private:
  static constexpr size_t kGuardBytes = 4096;

  Device device_;
  size_t size_;
  std::shared_ptr<std::byte> memory_;
};

/// A contiguous tensor. Copies share its memory.
class Tensor {
 public:
  Tensor(Device device, DType dtype, std::initializer_list<int64_t> shape);

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] const Buffer& buffer() const { return buffer_; }
  [[nodiscard]] int rows() const;
  [[nodiscard]] int cols() const { return static_cast<int>(view_.size(-1)); }

  void write(const std::vector<double>& values) const;
  [[nodiscard]] Table read() const;

  /// Whether every element is exactly `expected`'s, rounded once. Names the first that is not.
  [[nodiscard]] testing::AssertionResult holds(const Table& expected) const;

 private:
  TensorView view_;
  Buffer buffer_;
};

/// e4m3 data and their FP32 scales, each of which covers `block_rows` x 128 elements.
struct ScaledTensor {
  Tensor data;
  Tensor scales;
  int block_rows;

  ScaledTensor(Device device, std::initializer_list<int64_t> shape, int block_rows);

  [[nodiscard]] Operand operand() const { return {data.view(), scales.view()}; }
  /// The data times their scales.
  [[nodiscard]] Table read() const;
};

}  // namespace octile::test
