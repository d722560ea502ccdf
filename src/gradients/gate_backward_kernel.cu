// gate_backward on the GPU. A CTA takes a 128x128 block of `grad`, and that block of each part of
// `x`. Each thread copies its patches to slots of its own in shared memory, so that all the loads
// are in flight at once. Each result then takes an input's slots, and they are quantized in turn.
#include "gradients/gate_backward.h"
#include "quantize/patches.cuh"
#include "sm90/copy.cuh"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kMostParts = 2;

/// Operand 0 is `grad` and then the activation. The others are the parts of `x`, and then of its
/// gradient.
struct OperandBlock {
  const Quantization& job;
  BlockGrid::Position block;

  OCTILE_DEVICE OperandBlock(const GateBackward& whole, BlockGrid::Position own, int operand)
      : job(whole.results[operand == 0 ? GateBackward::kActivation : GateBackward::kXGrad]),
        block(own) {
    block.col_block += greater(operand - 1, 0) * (whole.layout().groups.extent.cols / kBlock);
  }
};

template <DType kType>
struct GateMemory {
  PackedVec8<kType> slots[1 + kMostParts][kVecSize][kQuantizeThreads];
  PerPatch<float> dots;

  OCTILE_DEVICE PackedVec8<kType>& own_slot(int operand, int row) {
    return slots[operand][row][threadIdx.x];
  }
  /// Two CTAs fit in an SM only because this takes the place of operand 0.
  OCTILE_DEVICE PatchMemory& patch_memory() {
    static_assert(sizeof(PatchMemory) <= sizeof(slots[0]));
    return *reinterpret_cast<PatchMemory*>(slots[0]);
  }

  OCTILE_DEVICE void read_patch(int operand, Patch<kType>& patch) {
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) patch[i] = own_slot(operand, i);
  }

  /// Starts to fill this thread's slots with `rows` rows, and with zeros after them.
  OCTILE_DEVICE void start_loads(int operand, const Matrix& input, int64_t offset, int rows) {
    if (input.has_aligned_vec8s()) {
      const auto* row = static_cast<const uint8_t*>(input.data) + offset * element_bytes(kType);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i, row += input.row_stride * element_bytes(kType)) {
#pragma unroll
        for (unsigned byte = 0; byte < sizeof(PackedVec8<kType>); byte += kCopyBytes) {
          start_copy(shared_address(&own_slot(operand, i)) + byte,
                     i < rows ? row + byte : input.data, i >= rows);
        }
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kVecSize; ++i) {
      PackedVec8<kType> row;
      if (i < rows) row.load_elements(input, offset + i * input.row_stride, kVecSize);
      own_slot(operand, i) = row;
    }
  }
};

template <DType kType>
OCTILE_DEVICE PackedVec8<kType> rounded(const Vec8& values) {
  if constexpr (kType == DType::kFloat32) {
    return bit_cast<PackedVec8<kType>>(values);
  } else {
    return bit_cast<PackedVec8<kType>>(pack_halves<kType>(values));
  }
}

/// Replaces this thread's inputs with its results. Eight neighbouring lanes have the same rows, and
/// each brings the weight of one.
template <Differentiable Epilogue, DType kType>
OCTILE_DEVICE void differentiate_patch(const ActivationParams& params, float lane_weight,
                                       GateMemory<kType>& shared) {
  constexpr int kParts = Epilogue::kParts;
  static_assert(kParts <= kMostParts);
  const auto [row, col] = PatchCorner::own();
#pragma unroll 2
  for (int i = 0; i < kVecSize; ++i) {
    PackedVec8<kType> inputs[1 + kParts];
#pragma unroll
    for (int operand = 0; operand <= kParts; ++operand)
      inputs[operand] = shared.own_slot(operand, i);
    const float weight = __shfl_sync(kAllLanes, lane_weight, i, kVecSize);
    Vec8 results[1 + kParts];
    float dot = 0;
#pragma unroll
    for (int j = 0; j < kVecSize; ++j) {
      const float grad = inputs[0][j];
      const float x[] = {inputs[1][j], inputs[kParts][j]};
      const auto at_x = differentiate<QuickMath>(Epilogue{}, params, x);
      dot = fmaf(grad, at_x.value, dot);
      results[0][j] = at_x.value * weight;
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        results[1 + part][j] = at_x.slopes[part] * (grad * weight);
    }
#pragma unroll
    for (int operand = 0; operand <= kParts; ++operand)
      shared.own_slot(operand, i) = rounded<kType>(results[operand]);
    shared.dots.set(row + i, col, dot);
  }
}

template <DType kType>
OCTILE_DEVICE void run_block(const GateBackward& job, BlockGrid::Position block, Span source,
                             GateMemory<kType>& shared) {
  const PatchCorner corner = PatchCorner::own();
  const int operands = 1 + parts_of(job.gate.epilogue);
  const int row = source.begin + corner.row;
#pragma unroll 1
  for (int operand = 0; operand < operands; ++operand) {
    const OperandBlock own(job, block, operand);
    const int64_t offset = own.job.input.offset(0, row, own.block.col_block * kBlock + corner.col);
    shared.start_loads(operand, own.job.input, offset, source.end - row);
  }
  const int weighed_row = row + lane_index() % kVecSize;
  const float lane_weight = weighed_row < source.end ? job.weight(weighed_row) : 0.0F;
  wait_for_copies();

  const ActivationParams& params = job.gate.params;
  Epilogues::with(job.gate.epilogue, [&]<class Epilogue>(Epilogue /*epilogue*/) {
    if constexpr (Differentiable<Epilogue>) {
      if (Epilogue::kParts > 1 && params.cubic == 0.0F && params.limit > kFloatMax) {
        // The same settings as constants, so that SwiGLU has no code for the others.
        const ActivationParams usual{params.alpha, 0.0F, params.beta, INFINITY};
        differentiate_patch<Epilogue>(usual, lane_weight, shared);
      } else {
        differentiate_patch<Epilogue>(params, lane_weight, shared);
      }
    }
  });

  Patch<kType> patch;
  shared.read_patch(0, patch);
  // Even with no rows to add up, its barriers free operand 0's slots for the quantizer.
  shared.dots.add_up(job.dots.data != nullptr ? source.size() : 0, [&](int i, float dot) {
    job.store_dot(source.begin + i, block.col_block, dot);
  });
#pragma unroll 1
  for (int operand = 0; operand < operands; ++operand) {
    if (operand > 0) shared.read_patch(operand, patch);
    const OperandBlock own(job, block, operand);
    if (own.job.has_outputs())
      quantize_patches(patch, own.job, own.block, source, shared.patch_memory());
  }
  __syncthreads();  // frees the quantizer's memory for the next block's loads
}

/// Calls `visit(block, source)` with each of this CTA's blocks and its rows.
template <class Visit>
OCTILE_DEVICE void for_own_blocks(const Quantization& layout, Visit visit) {
  PaddedBlockFinder<WarpLanes> finder;
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < layout.blocks().count(); index += gridDim.x) {
    const BlockGrid::Position block = layout.blocks().locate(index);
    visit(block, layout.source_rows(block, finder));
  }
}

OCTILE_DEVICE void zero_unused(const GateBackward& job) {
  const int thread = static_cast<int>(threadIdx.x);
  const Groups& groups = job.layout().groups;
  const int end = last_end<WarpLanes>(groups, groups.extent.rows);
  for_own_blocks(job.layout(), [&](BlockGrid::Position block, Span source) {
#pragma unroll 1
    for (int operand = 0; operand <= parts_of(job.gate.epilogue); ++operand) {
      const auto [result, place] = OperandBlock(job, block, operand);
      if (result.direct.wanted()) result.zero_direct(place, end, thread, kQuantizeThreads);
      result.zero_unused(place, source, thread, kQuantizeThreads);
    }
    const Span rows = Quantization::rows_before(groups.extent.rows, block.row_block);
    if (job.dots.data != nullptr && thread < rows.size() && rows.begin + thread >= end) {
      job.store_dot(rows.begin + thread, block.col_block, 0.0F);
    }
  });
}

template <DType kType>
constexpr int kCtasPerSm = kType == DType::kFloat32 ? 1 : 2;

template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, kCtasPerSm<kType>)
    gate_backward_kernel(const __grid_constant__ GateBackward job, bool pdl) {
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<GateMemory<kType>*>(memory);
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  if (job.layout().groups.zero_unused) zero_unused(job);
  for_own_blocks(job.layout(), [&](BlockGrid::Position block, Span source) {
    if (source.size() > 0) run_block(job, block, source, shared);
  });
}

template <DType kType>
Kernel<GateBackward> register_for() noexcept {
  static_assert(sizeof(GateMemory<kType>) <= Hardware::shared_bytes_per_cta(kCtasPerSm<kType>));
  return register_kernel(gate_backward_kernel<kType>, SharedMemory::kDynamic);
}
const Kernel<GateBackward> kBFloat16Kernel = register_for<DType::kBFloat16>();
const Kernel<GateBackward> kFloat32Kernel = register_for<DType::kFloat32>();

}  // namespace

void launch(const Gpu& gpu, const GateBackward& job, Grid grid, const LaunchOptions& options) {
  const bool is_wide = job.grad().dtype == DType::kFloat32;
  grid = spread_over_groups(grid, job.layout().groups.count, gpu, options.stream);
  grid.shared_bytes =
      is_wide ? sizeof(GateMemory<DType::kFloat32>) : sizeof(GateMemory<DType::kBFloat16>);
  gpu.launch(is_wide ? kFloat32Kernel : kBFloat16Kernel, grid, job, options);
}

}  // namespace octile::detail
