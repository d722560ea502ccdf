// rms_norm_quantize and add_rms_norm_quantize. A CTA takes a row, and keeps it in registers between
// summing its squares and quantizing it. The order of that sum depends only on the row's length,
// and the CPU follows it, so both give the same bits in any batch.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "fused/checks.cuh"
#include "runtime/gpu.h"
#include "runtime/parallel.h"
#include "sm90/grid.cuh"

namespace octile {
namespace detail {
namespace {

/// The most blocks that a CTA keeps in registers. The rest of a longer row is read twice.
OCTILE_PORTABLE constexpr int held_blocks(DType dtype) { return 256 / element_bytes(dtype); }

/// The Vec8s that a thread keeps.
OCTILE_PORTABLE constexpr int held_vectors(DType dtype) { return 4 / element_bytes(dtype); }

struct Normalization {
  RowOutput out;
  Matrix input;
  Matrix weight;
  float eps;
  float inverse_cols;
  // These have no address if nothing is added.
  Matrix residual;
  Matrix sum;
  int sms;

  [[nodiscard]] OCTILE_PORTABLE bool adds() const { return sum.data != nullptr; }
  [[nodiscard]] OCTILE_PORTABLE float inverse_rms(float squares) const {
    return 1.0F / sqrtf(fmaf(squares, inverse_cols, eps));
  }
};

/// Adds up a number for each Vec8: by halves within a block, and then by neighbours among blocks.
template <int kVectors>
OCTILE_DEVICE float sum_over_cta(float (&values)[kVectors]) {
  __shared__ float warp_sums[kWarpSize];
  constexpr int kLanes = BlockPart<kVectors>::kLanes;
#pragma unroll
  for (int half = kVectors / 2; half > 0; half /= 2) {
#pragma unroll
    for (int i = 0; i < half; ++i) values[i] += values[i + half];
  }
  float sum = values[0];
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) sum += __shfl_xor_sync(kAllLanes, sum, half);
#pragma unroll
  for (int step = kLanes; step < kWarpSize; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = lane_index() < blockDim.x / kWarpSize ? warp_sums[lane_index()] : 0.0F;
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
  return sum;
}

/// A thread's work on a row, a part of a block at a time.
template <DType kType, bool kIsAligned, int kVectors>
class RowNormalizer {
 public:
  using Part = BlockPart<kVectors>;

  OCTILE_DEVICE RowNormalizer(const Normalization& job, Row at)
      : job_(job),
        input_(job.input, at),
        residual_(job.residual, at),
        sum_(job.sum, at),
        weight_(job.weight, {}) {}

  /// The values from `col` on, times their weights. Adds each Vec8's squares to its own `squares`.
  OCTILE_DEVICE Part add_and_weigh(int col, float (&squares)[kVectors]) const {
    Packed values = load(input_, col);
    const Packed weights = load(weight_, col);
    if (job_.adds()) {
      const Packed addends = load(residual_, col);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int first = col + i * Part::kStep;
        values.vectors[i].add(addends.vectors[i]);
        sum_.store(first, job_.out.cols - first, values.vectors[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < Part::kCount; ++i) {
      squares[i / kVecSize] = fmaf(values[i], values[i], squares[i / kVecSize]);
    }
    return product(values, weights);
  }

  /// The same values, for the thread that has stored their sum.
  [[nodiscard]] OCTILE_DEVICE Part weigh_again(int col) const {
    return product(job_.adds() ? load(sum_, col) : load(input_, col), load(weight_, col));
  }

 private:
  using Source = PlainRow<kType, kIsAligned>;
  using Packed = PackedPart<kType, kVectors>;

  [[nodiscard]] OCTILE_DEVICE Packed load(const Source& source, int col) const {
    return source.template load_part<kVectors>(col, job_.out.cols - col);
  }

  OCTILE_DEVICE static Part product(const Packed& values, const Packed& weights) {
    Part part;
#pragma unroll
    for (int i = 0; i < Part::kCount; ++i) part[i] = values[i] * weights[i];
    return part;
  }

  const Normalization& job_;
  Source input_;
  Source residual_;
  Source sum_;
  Source weight_;
};

/// Asks L2 for a row that starts at `offset`. For a whole CTA.
template <DType kType>
OCTILE_DEVICE void prefetch_row(const Matrix& matrix, int64_t offset, int cols) {
  constexpr int kPieceCols = 64 / element_bytes(kType);
  const int col = static_cast<int>(threadIdx.x) * kPieceCols;
  if (col >= cols) return;
  prefetch_to_l2(static_cast<const uint8_t*>(matrix.data) + (offset + col) * element_bytes(kType));
}

template <DType kType, bool kIsAligned, int kVectors = held_vectors(kType)>
__global__ void __launch_bounds__(held_blocks(kType) * BlockPart<kVectors>::kLanes)
    rms_norm_quantize_kernel(const __grid_constant__ Normalization job, bool pdl) {
  using Part = BlockPart<kVectors>;
  // With few rows, the SMs have room for the next product to get ready meanwhile.
  if (job.out.all_rows() <= job.sms) let_next_kernel_start(pdl);
  const Row at = job.out.locate(blockIdx.x);
  const RowNormalizer<kType, kIsAligned, kVectors> row(job, at);
  const QuantizedRow<kIsAligned> out(job.out, at);
  const int cols = job.out.cols;
  const int own_col =
      static_cast<int>(threadIdx.x) / Part::kLanes * kBlock + Part::first_col_in_block();
  constexpr int kStep = held_blocks(kType) * kBlock;
  // The layer's weights have long left L2. And alone, the few rows that SMs hold leave memory idle.
  if (kIsAligned && blockIdx.x == 0) prefetch_row<kType>(job.weight, 0, cols);
  if (kIsAligned && at.row + job.sms < job.out.rows)
    prefetch_row<kType>(job.input, job.input.offset(at.matrix, at.row + job.sms, 0), cols);
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);

  float squares[kVectors] = {};
  Part held = row.add_and_weigh(own_col, squares);
#pragma unroll 1
  for (int col = own_col + kStep; col < cols; col += kStep) row.add_and_weigh(col, squares);
  // Rounding keeps the values' order, so their amax need not wait for the norm.
  const float held_amax = held.amax();
  const float inverse = job.inverse_rms(sum_over_cta(squares));

  const auto store = [&](int col, Part& part, float amax) {
    part.multiply_by(inverse);
    out.store(col, cols - col, part, amax * inverse);
  };
  store(own_col, held, held_amax);
#pragma unroll 1
  for (int first = kStep; first < cols; first += kStep) {
    Part part = row.weigh_again(first + own_col);
    store(first + own_col, part, part.amax());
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

void launch(const Gpu& gpu, Normalization job, const LaunchOptions& options) {
  const DType dtype = job.input.dtype;
  const bool is_aligned =
      job.out.is_aligned_with({&job.input, &job.weight, &job.residual, &job.sum});
  job.sms = gpu.hardware(options.stream).sms;
  const int lanes = kBlock / kVecSize / held_vectors(dtype);
  const int blocks = std::min(ceil_div(job.out.cols, kBlock), held_blocks(dtype));
  gpu.launch((is_aligned ? kAlignedKernels : kGeneralKernels)[dtype],
             {job.out.all_rows(), round_up(blocks * lanes, kWarpSize)}, job, options);
}

void normalize_row(const Normalization& job, Row at) {
  constexpr int kVectorsPerBlock = kBlock / kVecSize;
  const int held = std::min(ceil_div(job.out.cols, kBlock), held_blocks(job.input.dtype));
  std::vector<float> values(job.out.cols);
  std::vector<std::array<float, kVectorsPerBlock>> squares(held);
  for (int col = 0; col < job.out.cols; ++col) {
    float& x = values[col] = job.input.load(at.matrix, at.row, col);
    if (job.adds()) {
      job.sum.store(at.matrix, at.row, col, x + job.residual.load(at.matrix, at.row, col));
      x = job.sum.load(at.matrix, at.row, col);
    }
    float& own = squares[col / kBlock % held][col % kBlock / kVecSize];
    own = std::fma(x, x, own);
  }
  for (auto& block : squares) {
    for (int half = kVectorsPerBlock / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) block[i] += block[i + half];
    }
  }
  for (int step = 1; step < held; step *= 2) {
    for (int i = 0; i + step < held; i += 2 * step) squares[i][0] += squares[i + step][0];
  }
  const float inverse = job.inverse_rms(squares[0][0]);
  for (int col = 0; col < job.out.cols; ++col)
    values[col] = values[col] * job.weight.load(0, 0, col) * inverse;
  job.out.store_row(at, values.data());
}

void run(const Normalization& job, Device device, const LaunchOptions& options) {
  const int rows = job.out.all_rows();
  if (rows == 0 || job.out.cols == 0) return;
  if (device.is_cuda()) return launch(Gpu(device.index), job, options);
  cpu::parallel_for(rows, cpu::kOperationsPerElement * rows * job.out.cols,
                    [&](int64_t row) { normalize_row(job, job.out.locate(row)); });
}

/// `x` has been checked.
Normalization check_norm(Checker& check, const TensorView& x, const TensorView& weight, float eps,
                         const Operand& out, const FusedOptions& options) {
  check.tensor("weight", weight, {x.dtype});
  check.shape("weight", weight, {.rank = 1, .shape = {x.size(-1)}});
  if (!(eps > 0) || std::isinf(eps)) check.fail("eps is ", eps, "; it must be positive and finite");
  const Normalization job{check_row_output(check, out, x, options), as_matrix(x), as_matrix(weight),
                          eps, 1.0F / static_cast<float>(x.size(-1))};
  check.all_apart({{"out", &out.data}, {"out's scales", &*out.scales}},
                  {{"x", &x}, {"weight", &weight}});
  return job;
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
                   {"x", are_same_elements(sum, x) ? nullptr : &x},
                   {"residual", are_same_elements(sum, residual) ? nullptr : &residual}});
  run(job, x.device, options);
}

}  // namespace octile
