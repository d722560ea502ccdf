// Quantizes two matrices to FP8, multiplies them, and measures the error against FP64.
#include <cuda_runtime_api.h>
#include <octile/octile.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <memory>
#include <random>
#include <span>
#include <vector>

namespace {

using octile::Device;
using octile::DType;

constexpr int64_t kM = 64;
constexpr int64_t kN = 512;
constexpr int64_t kK = 1024;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

/// Octile never allocates: it works on views of the caller's memory.
class Matrix {
 public:
  Matrix(Device device, DType dtype, int64_t rows, int64_t cols)
      : bytes_(rows * cols * (dtype == DType::kFloat32 ? sizeof(float) : 1)) {
    if (device.is_cuda()) {
      void* address = nullptr;
      check(cudaMalloc(&address, bytes_));
      memory_ = {address, cudaFree};
    } else {
      memory_ = {std::malloc(bytes_), std::free};
    }
    view_ = octile::view(memory_.get(), dtype, device, {rows, cols});
  }

  [[nodiscard]] const octile::TensorView& view() const { return view_; }
  void write(const std::vector<float>& values) const { copy(view_.data, values.data()); }
  [[nodiscard]] std::vector<float> read() const {
    std::vector<float> values(bytes_ / sizeof(float));
    copy(values.data(), view_.data);
    return values;
  }

 private:
  void copy(void* to, const void* from) const {
    if (view_.device.is_cuda()) {
      check(cudaMemcpy(to, from, bytes_, cudaMemcpyDefault));
    } else {
      std::memcpy(to, from, bytes_);
    }
  }

  size_t bytes_;
  std::shared_ptr<void> memory_;
  octile::TensorView view_;
};

Device choose_device() {
  const std::vector<octile::GpuInfo> gpus = octile::gpus();
  const bool has_hopper = !gpus.empty() && gpus.front().supported;
  std::cout << "Running on " << (has_hopper ? gpus.front().name : "the CPU (no Hopper GPU)")
            << '\n';
  return has_hopper ? Device::cuda() : Device::cpu();
}

double relative_error(std::span<const float> x, std::span<const float> w,
                      std::span<const float> y) {
  double error = 0;
  double norm = 0;
  for (int64_t row = 0; row < kM; ++row) {
    for (int64_t col = 0; col < kN; ++col) {
      double exact = 0;
      for (int64_t k = 0; k < kK; ++k) exact += double{x[row * kK + k]} * w[col * kK + k];
      error += std::pow(y[row * kN + col] - exact, 2);
      norm += exact * exact;
    }
  }
  return std::sqrt(error / norm);
}

double quantize_and_multiply(Device device) {
  const Matrix x(device, DType::kFloat32, kM, kK);
  const Matrix w(device, DType::kFloat32, kN, kK);
  const Matrix y(device, DType::kFloat32, kM, kN);
  std::mt19937 engine(0);
  std::normal_distribution<float> normal;
  std::vector<float> x_values(kM * kK);
  std::vector<float> w_values(kN * kK);
  for (float& value : x_values) value = normal(engine);
  for (float& value : w_values) value = normal(engine);
  x.write(x_values);
  w.write(w_values);

  // The scales' shape selects the blocks: 1x128 for activations, 128x128 for weights.
  constexpr int kBlock = octile::kScaleBlock;
  const Matrix x_data(device, DType::kFloat8E4M3, kM, kK);
  const Matrix x_scales(device, DType::kFloat32, kM, kK / kBlock);
  const Matrix w_data(device, DType::kFloat8E4M3, kN, kK);
  const Matrix w_scales(device, DType::kFloat32, kN / kBlock, kK / kBlock);
  const octile::Operand xq{x_data.view(), x_scales.view()};
  const octile::Operand wq{w_data.view(), w_scales.view()};

  octile::quantize(x.view(), xq);
  octile::quantize(w.view(), wq);
  octile::gemm(xq, wq, y.view());  // y = x @ w.T

  return relative_error(x_values, w_values, y.read());
}

}  // namespace

int main() try {
  const double error = quantize_and_multiply(choose_device());
  std::cout << "Relative error: " << error << " (rounding to FP8 accounts for about 0.037)\n";
  return error < 0.05 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return EXIT_FAILURE;
}
