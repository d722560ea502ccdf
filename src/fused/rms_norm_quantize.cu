// rms_norm_quantize and add_rms_norm_quantize. A CTA takes a row, and keeps it in registers between
// summing its squares and quantizing it. The order of that sum depends only on the row's length,
// and the CPU follows it, so both give the same bits in any batch.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "fused/rows.cuh"
#include "runtime/gpu.h"
#include "runtime/parallel.h"
#include "sm90/grid.cuh"

namespace octile {
namespace detail {
namespace {

constexpr int kMostThreads = 1024;

/// The Vec8s that a thread keeps. If a row is longer than all threads hold, the rest is read twice.
OCTILE_PORTABLE constexpr int held_vectors(DType dtype) { return 4 / element_bytes(dtype); }

struct Normalization {
  RowOutput out;
  Matrix input;
  Matrix weight;
  float eps;
  // These have no address if nothing is added.
  Matrix residual;
  Matrix sum;

  [[nodiscard]] OCTILE_PORTABLE bool adds() const { return sum.data != nullptr; }
  [[nodiscard]] int threads() const {
    const int needed = ceil_div(out.cols, held_vectors(input.dtype) * kVecSize);
    return std::min(round_up(needed, kWarpSize), kMostThreads);
  }
  [[nodiscard]] OCTILE_PORTABLE float inverse_rms(float squares) const {
    return 1.0F / sqrtf(squares / static_cast<float>(out.cols) + eps);
  }
};

OCTILE_DEVICE float sum_over_warp(float value) {
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <DType kType, bool kIsAligned>
__global__ void __launch_bounds__(kMostThreads)
    rms_norm_quantize_kernel(const __grid_constant__ Normalization job, bool pdl) {
  using Packed = PackedVec8<kType>;
  constexpr int kHeld = held_vectors(kType);
  __shared__ float warp_squares[kMostThreads / kWarpSize];
  const Row at = job.out.locate(blockIdx.x);
  const PlainRow<kType, kIsAligned> input(job.input, at);
  const PlainRow<kType, kIsAligned> residual(job.residual, at);
  const PlainRow<kType, kIsAligned> sum(job.sum, at);
  const PlainRow<kType, kIsAligned> weight(job.weight, {});
  const QuantizedRow<kIsAligned> out(job.out, at);
  const int cols = job.out.cols;
  const int added_cols = job.adds() ? cols : 0;
  const int own_col = static_cast<int>(threadIdx.x) * kVecSize;
  const int step = static_cast<int>(blockDim.x) * kVecSize;
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);

  Packed held[kHeld];
  Packed addends[kHeld];
  Packed weights[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int col = i * step + own_col;
    held[i] = input.load(col, cols - col);
    addends[i] = residual.load(col, added_cols - col);
    if (kIsAligned) weights[i] = weight.load(col, cols - col);  // otherwise registers are short
  }
  float squares = 0;
  const auto add = [&](int col, Packed& x, const Packed& addend) {
    if (job.adds()) x.add(addend);
    sum.store(col, added_cols - col, x);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) squares = fmaf(x[i], x[i], squares);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) add(i * step + own_col, held[i], addends[i]);
#pragma unroll 1
  for (int col = kHeld * step + own_col; col < cols; col += step) {
    Packed x = input.load(col, cols - col);
    add(col, x, residual.load(col, added_cols - col));
  }

  squares = sum_over_warp(squares);
  if (lane_index() == 0) warp_squares[threadIdx.x / kWarpSize] = squares;
  __syncthreads();
  const bool has_warp = lane_index() < blockDim.x / kWarpSize;
  const float inverse =
      job.inverse_rms(sum_over_warp(has_warp ? warp_squares[lane_index()] : 0.0F));

  const auto store = [&](int col, const Packed& x, const Packed& factors) {
    Vec8 values;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values[i] = x[i] * inverse * factors[i];
    out.store(col, cols - col, values);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int col = i * step + own_col;
    store(col, held[i], kIsAligned ? weights[i] : weight.load(col, cols - col));
  }
#pragma unroll 1
  for (int first = kHeld * step; first < cols; first += step) {
    const int col = first + own_col;  // where this thread stored the sum itself
    const Packed x = job.adds() ? sum.load(col, cols - col) : input.load(col, cols - col);
    store(col, x, weight.load(col, cols - col));
  }
}

template <bool kIsAligned>
KernelPerType<Normalization> register_kernels() noexcept {
  return {register_kernel(rms_norm_quantize_kernel<DType::kBFloat16, kIsAligned>),
          register_kernel(rms_norm_quantize_kernel<DType::kFloat16, kIsAligned>),
          register_kernel(rms_norm_quantize_kernel<DType::kFloat32, kIsAligned>)};
}
const KernelPerType<Normalization> kAlignedKernels = register_kernels<true>();
const KernelPerType<Normalization> kGeneralKernels = register_kernels<false>();

void normalize_row(const Normalization& job, Row at) {
  const int threads = job.threads();
  std::vector<float> values(job.out.cols);
  std::array<float, kMostThreads> squares{};  // by the kernel's thread
  for (int col = 0; col < job.out.cols; ++col) {
    float& x = values[col] = job.input.load(at.matrix, at.row, col);
    if (job.adds()) {
      job.sum.store(at.matrix, at.row, col, x + job.residual.load(at.matrix, at.row, col));
      x = job.sum.load(at.matrix, at.row, col);
    }
    float& own = squares[col / kVecSize % threads];
    own = std::fma(x, x, own);
  }
  for (int step = 1; step < kMostThreads; step *= 2) {
    for (int i = 0; i < threads; i += 2 * step) squares[i] += squares[i + step];
  }
  const float inverse = job.inverse_rms(squares[0]);
  for (int col = 0; col < job.out.cols; ++col)
    values[col] = values[col] * inverse * job.weight.load(0, 0, col);
  job.out.store_row(at, values.data());
}

void run(const Normalization& job, Device device, const LaunchOptions& options) {
  const int rows = job.out.all_rows();
  if (rows == 0 || job.out.cols == 0) return;
  if (device.is_cuda()) {
    const bool is_aligned =
        job.out.is_aligned_with({&job.input, &job.weight, &job.residual, &job.sum});
    const auto kernel = (is_aligned ? kAlignedKernels : kGeneralKernels)[job.input.dtype];
    return Gpu(device.index).launch(kernel, {rows, job.threads()}, job, options);
  }
  cpu::parallel_for(rows, cpu::kOperationsPerElement * rows * job.out.cols,
                    [&](int64_t row) { normalize_row(job, job.out.locate(row)); });
}

/// `x` has been checked.
Normalization check_norm(Checker& check, const TensorView& x, const TensorView& weight, float eps,
                         const Operand& out, const FusedOptions& options) {
  check.tensor("weight", weight, {x.dtype});
  check.shape("weight", weight, {.rank = 1, .shape = {x.size(-1)}});
  if (!(eps > 0) || std::isinf(eps)) check.fail("eps is ", eps, "; it must be positive and finite");
  const Normalization job{{check, out, x, options}, as_matrix(x), as_matrix(weight), eps};
  check.all_apart({{"out", &out.data}, {"out's scales", &*out.scales}},
                  {{"x", &x}, {"weight", &weight}});
  return job;
}

bool are_same_elements(const Matrix& a, const Matrix& b) {
  return a.data == b.data && a.group_stride == b.group_stride && a.row_stride == b.row_stride &&
         a.col_stride == b.col_stride;
}

}  // namespace
}  // namespace detail

void rms_norm_quantize(const TensorView& x, const TensorView& weight, float eps, const Operand& out,
                       const FusedOptions& options) {
  using namespace detail;
  Checker check("rms_norm_quantize");
  check_rows(check, x);
  run(check_norm(check, x, weight, eps, out, options), x.device, options);
}

void add_rms_norm_quantize(const TensorView& x, const TensorView& residual,
                           const TensorView& weight, float eps, const Operand& out,
                           const TensorView& sum, const FusedOptions& options) {
  using namespace detail;
  Checker check("add_rms_norm_quantize");
  check_rows(check, x);
  check.tensor("residual", residual, {x.dtype});
  check.shape("residual", residual, x);
  Normalization job = check_norm(check, x, weight, eps, out, options);
  check.tensor("out's sum", sum, {x.dtype});
  check.shape("out's sum", sum, x);
  check.writable("out's sum", sum);
  job.residual = as_matrix(residual);
  job.sum = as_matrix(sum);
  check.all_apart({{"out", &out.data}, {"out's scales", &*out.scales}},
                  {{"residual", &residual}, {"out's sum", &sum}});
  // A thread reads its own elements before it writes them, so the sum may replace an input.
  check.all_apart({{"out's sum", &sum}},
                  {{"weight", &weight},
                   {"x", are_same_elements(job.sum, job.input) ? nullptr : &x},
                   {"residual", are_same_elements(job.sum, job.residual) ? nullptr : &residual}});
  run(job, x.device, options);
}

}  // namespace octile
