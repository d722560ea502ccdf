// gate_quantize: an epilogue's activation, for a product that was stored without one.
#include <vector>

#include "fused/checks.cuh"
#include "gemm/check/gate.h"
#include "gemm/cpu/exact_math.h"
#include "runtime/gpu.h"
#include "runtime/parallel.h"
#include "sm90/grid.cuh"

namespace octile {
namespace detail {
namespace {

struct Gating {
  RowOutput out;
  CheckedGate gate;
  Matrix parts[2];  // the gates and any ups
};

template <DType kType, bool kIsAligned, int kVectors>
__global__ void __launch_bounds__(OwnPart<kVectors>::kThreads)
    gate_quantize_kernel(const __grid_constant__ Gating job, bool pdl) {
  using Part = BlockPart<kVectors>;
  let_next_kernel_start(pdl);
  const OwnPart<kVectors> own(job.out);
  const PlainRow<kType, kIsAligned> rows[] = {{job.parts[0], own.at}, {job.parts[1], own.at}};
  const QuantizedRow<kIsAligned> out(job.out, own.at);
  wait_for_previous_kernel();

  Part result;
  Epilogues::with(job.gate.epilogue, [&]<class Epilogue>(Epilogue /*epilogue*/) {
    PackedPart<kType, kVectors> parts[Epilogue::kParts];
#pragma unroll
    for (int part = 0; part < Epilogue::kParts; ++part) {
      parts[part] = rows[part].template load_part<kVectors>(own.col, own.count);
    }
    float inputs[Epilogue::kParts * Part::kCount];
#pragma unroll
    for (int i = 0; i < Epilogue::kParts * Part::kCount; ++i)
      inputs[i] = parts[i / Part::kCount][i % Part::kCount];
    Epilogue::template apply<QuickMath, Part::kCount>(job.gate.params, inputs);
#pragma unroll
    for (int i = 0; i < Part::kCount; ++i) result[i] = inputs[i];
  });
  result.zero_from(own.count);
  out.store(own.col, own.count, result, result.amax());
}

template <bool kIsAligned, int kVectors>
KernelPerType<Gating> register_kernels() noexcept {
  return {register_kernel(gate_quantize_kernel<DType::kBFloat16, kIsAligned, kVectors>),
          register_kernel(gate_quantize_kernel<DType::kFloat16, kIsAligned, kVectors>),
          register_kernel(gate_quantize_kernel<DType::kFloat32, kIsAligned, kVectors>)};
}
const KernelPerType<Gating> kBriefKernels = register_kernels<true, 1>();
const KernelPerType<Gating> kBulkKernels = register_kernels<true, 2>();
const KernelPerType<Gating> kGeneralKernels = register_kernels<false, 1>();

void launch(const Gpu& gpu, const Gating& job, const LaunchOptions& options) {
  const DType dtype = job.parts[0].dtype;
  const bool is_aligned = job.out.is_aligned_with({&job.parts[0], &job.parts[1]});
  if (is_aligned && job.out.is_bulky())
    return gpu.launch(kBulkKernels[dtype], OwnPart<2>::grid(job.out), job, options);
  gpu.launch((is_aligned ? kBriefKernels : kGeneralKernels)[dtype], OwnPart<1>::grid(job.out), job,
             options);
}

template <class Epilogue>
void activate_row(const Gating& job, Row at) {
  std::vector<float> values(job.out.cols);
  for (int col = 0; col < job.out.cols; ++col) {
    float inputs[Epilogue::kParts];
    for (int part = 0; part < Epilogue::kParts; ++part)
      inputs[part] = job.parts[part].load(at.matrix, at.row, col);
    Epilogue::template apply<cpu::ExactMath, 1>(job.gate.params, inputs);
    values[col] = inputs[0];
  }
  job.out.store_row(at, values.data());
}

void gate_quantize_on_cpu(const Gating& job) {
  const int rows = job.out.all_rows();
  cpu::parallel_for(rows, cpu::kOperationsPerElement * rows * job.out.cols, [&](int64_t row) {
    Epilogues::with(job.gate.epilogue, [&]<class Epilogue>(Epilogue /*epilogue*/) {
      activate_row<Epilogue>(job, job.out.locate(row));
    });
  });
}

}  // namespace
}  // namespace detail

void gate_quantize(const TensorView& x, const Gate& gate, const Operand& out,
                   const FusedOptions& options) {
  using namespace detail;
  Checker check("gate_quantize");
  check_rows(check, x);
  const CheckedGate checked = check_gate(check, gate);
  const int parts = parts_of(checked.epilogue);
  if (x.size(-1) % parts != 0) {
    check.fail("x has shape ", ShapeOf{x},
               "; it must have an even number of columns, the gates and then as many ups");
  }
  TensorView shape = x;
  shape.shape[x.rank - 1] /= parts;
  int64_t blocks = ceil_div(shape.size(-1), kBlock);
  for (int axis = 0; axis < x.rank - 1; ++axis) blocks *= x.size(axis);
  if (blocks > kMaxExtent) {
    check.fail("the result has ", blocks, " blocks of 1 x 128, and at most ", kMaxExtent,
               " are supported; split the call");
  }
  Gating job{check_row_output(check, out, shape, options), checked, {as_matrix(x), as_matrix(x)}};
  check.all_apart({{"out", &out.data}, {"out's scales", &*out.scales}}, {{"x", &x}});
  if (blocks == 0) return;

  if (parts > 1) {
    job.parts[1].data =
        static_cast<uint8_t*>(x.data) + job.out.cols * x.stride(-1) * element_bytes(x.dtype);
  }
  if (!x.device.is_cuda()) return gate_quantize_on_cpu(job);
  launch(Gpu(x.device.index), job, options);
}

}  // namespace octile
