#include "tensor.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace octile::test {
namespace {

constexpr std::byte kPoison{0xFF};

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<std::byte> allocate(Device device, size_t size) {
  if (!device.is_cuda()) return {static_cast<std::byte*>(std::malloc(size)), std::free};
  void* memory = nullptr;
  check(cudaMalloc(&memory, size));
  return {static_cast<std::byte*>(memory), cudaFree};
}

void copy(Device device, void* to, const void* from, size_t size) {
  if (size == 0) return;
  if (device.is_cuda()) {
    check(cudaMemcpy(to, from, size, cudaMemcpyDefault));
  } else {
    std::memcpy(to, from, size);
  }
}

int64_t blocks(int64_t size, int block) { return (size + block - 1) / block; }

Tensor scales_for(const TensorView& data, int block_rows) {
  const int64_t rows = blocks(data.size(-2), block_rows);
  const int64_t cols = blocks(data.size(-1), kScaleBlock);
  if (data.rank == 2) return {data.device, DType::kFloat32, {rows, cols}};
  return {data.device, DType::kFloat32, {data.size(0), rows, cols}};
}

}  // namespace

Buffer::Buffer(Device device, size_t size)
    : device_(device), size_(size), memory_(allocate(device, size + 2 * kGuardBytes)) {
  const std::vector<std::byte> poison(size + 2 * kGuardBytes, kPoison);
  copy(device, memory_.get(), poison.data(), poison.size());
}

void Buffer::write(const void* source) const { copy(device_, bytes().data(), source, size_); }

std::vector<std::byte> Buffer::read() const {
  std::vector<std::byte> host(size_ + 2 * kGuardBytes);
  copy(device_, host.data(), memory_.get(), host.size());
  const auto intact = [](std::span<const std::byte> guard) {
    return std::ranges::all_of(guard, [](std::byte byte) { return byte == kPoison; });
  };
  EXPECT_TRUE(intact(std::span(host).first(kGuardBytes))) << "written before its start";
  EXPECT_TRUE(intact(std::span(host).last(kGuardBytes))) << "written past its end";
  return {host.begin() + kGuardBytes, host.end() - kGuardBytes};
}

Tensor::Tensor(Device device, DType dtype, std::initializer_list<int64_t> shape)
    : view_(octile::view(nullptr, dtype, device, shape)),
      buffer_(device, static_cast<size_t>(rows()) * cols() * bytes_of(dtype)) {
  view_.data = buffer_.bytes().data();
}

int Tensor::rows() const {
  int64_t rows = 1;
  for (int axis = 0; axis < view_.rank - 1; ++axis) rows *= view_.size(axis);
  return static_cast<int>(rows);
}

void Tensor::write(const std::vector<double>& values) const {
  const size_t width = bytes_of(view_.dtype);
  std::vector<std::byte> bytes(values.size() * width);
  ASSERT_EQ(bytes.size(), buffer_.bytes().size());
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = encode(values[i], view_.dtype);
    std::memcpy(&bytes[i * width], &bits, width);
  }
  buffer_.write(bytes.data());
}

Table Tensor::read() const {
  const size_t width = bytes_of(view_.dtype);
  const std::vector<std::byte> bytes = buffer_.read();
  Table table(rows(), cols());
  for (size_t i = 0; i < table.values.size(); ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * width], width);
    table.values[i] = decode(bits, view_.dtype);
  }
  return table;
}

testing::AssertionResult Tensor::holds(const Table& expected) const {
  const Table actual = read();
  if (actual.rows != expected.rows || actual.cols != expected.cols) {
    return testing::AssertionFailure() << "the shapes differ";
  }
  for (int row = 0; row < actual.rows; ++row) {
    for (int col = 0; col < actual.cols; ++col) {
      const double found = actual.at(row, col);
      const double exact = expected.at(row, col);
      if (std::isnan(exact) ? std::isnan(found)
                            : found == decode(encode(exact, view_.dtype), view_.dtype)) {
        continue;
      }
      return testing::AssertionFailure()
             << "(" << row << ", " << col << ") is " << found << " and should be " << exact;
    }
  }
  return testing::AssertionSuccess();
}

ScaledTensor::ScaledTensor(Device device, std::initializer_list<int64_t> shape, int block_rows)
    : data(device, DType::kFloat8E4M3, shape),
      scales(scales_for(data.view(), block_rows)),
      block_rows(block_rows) {}

Table ScaledTensor::read() const {
  const auto matrix_rows = static_cast<int>(data.view().size(-2));
  const auto scale_rows = static_cast<int>(scales.view().size(-2));
  const Table factors = scales.read();
  Table table = data.read();
  for (int row = 0; row < table.rows; ++row) {
    const int scale_row = row / matrix_rows * scale_rows + row % matrix_rows / block_rows;
    for (int col = 0; col < table.cols; ++col) {
      table.at(row, col) *= factors.at(scale_row, col / kScaleBlock);
    }
  }
  return table;
}

}  // namespace octile::test
