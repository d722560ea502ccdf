// The quantizers: check the arguments, and hand over to a back end.
#include "octile/quantize.h"

#include <algorithm>
#include <utility>

#include "check/scales.h"
#include "check/views.h"
#include "quantize/quantization.h"

namespace octile {
namespace detail {
namespace {

constexpr OperandNames kOut{"out", "out's scales"};
constexpr OperandNames kTransposed{"transposed", "transposed's scales"};

/// Each CTA reads all the offsets, so it takes a block for this many of them.
constexpr int kGroupsPerBlock = 128;

Quantization check_input(Checker& check, const TensorView& x, const QuantizeOptions& options) {
  check.tensor("x", x, kPlainTypes);
  check.rank("x", x, 1, kMaxRank, "[..., rows, K]");
  const int rows = x.rank > 1 ? static_cast<int>(x.size(-2)) : 1;
  return {.input = as_matrix(x),
          .groups = {.extent = {rows, static_cast<int>(x.size(-1))}},
          .matrices = x.rank > 2 ? static_cast<int>(x.size(-3)) : 1,
          .transposed_cols = rows,
          .rule = check_scale_rule(check, options.amax_floor, options.power_of_two)};
}

void check_apart(const Checker& check, OperandNames names, const Operand& out,
                 std::string_view other_name, const TensorView& other) {
  check.apart(names.data, out.data, other_name, other);
  check.apart(names.scales, *out.scales, other_name, other);
}

QuantizedMatrix check_output(Checker& check, OperandNames names, const Operand& out,
                             const TensorView& shape, const TensorView& x) {
  const QuantizedMatrix output = check_quantized_output(check, names, out, shape);
  check_apart(check, names, out, "x", x);
  return output;
}

/// The kernel reads along rows. A column-major input is the transpose of one that suits it.
Quantization read_along_memory(Quantization job) {
  if (job.groups.is_routed() || job.input.col_stride == 1 || job.input.row_stride != 1) return job;
  job.input = job.input.transposed();
  std::swap(job.groups.extent.rows, job.groups.extent.cols);
  std::swap(job.direct, job.transposed);
  job.transposed_cols = job.groups.extent.rows;
  return job;
}

}  // namespace

void run(const Checker& check, const Quantization& job, Device device,
         const LaunchOptions& options) {
  const Quantization turned = read_along_memory(job);
  Grid grid = grid_for(check, turned.blocks());
  if (grid.ctas == 0) return;
  if (!device.is_cuda()) return cpu::quantize(turned);
  const Gpu gpu(device.index);
  if (launch_by_rows(gpu, turned, options)) return;
  if (job.groups.count > kGroupsPerBlock) {
    const int64_t blocks_per_cta = ceil_div(job.groups.count, kGroupsPerBlock);
    const int64_t resident = int64_t{4} * gpu.hardware(options.stream).sms;
    grid.ctas = std::min(grid.ctas, std::max(resident, grid.ctas / blocks_per_cta));
  }
  const auto& kernels = job.groups.is_routed() ? kQuantizeGroupsKernels : kQuantizeKernels;
  gpu.launch(kernels[job.input.dtype], grid, turned, options);
}

}  // namespace detail

void quantize(const TensorView& x, const Operand& out, const QuantizeOptions& options) {
  using namespace detail;
  Checker check("quantize");
  Quantization job = check_input(check, x, options);
  job.direct = check_output(check, kOut, out, x, x);
  if (options.offsets) check.fail("offsets lay out a transpose; use quantize_with_transpose");
  if (options.counts) {
    check.rank("x", x, 3, 3, "[G, max_m, K] with counts");
    check.routing("counts", *options.counts, x.size(0), "the rows in use in each group");
    check_apart(check, kOut, out, "counts", *options.counts);
    take_routing(job.groups, Grouping::kCounts, *options.counts);
    job.groups.zero_unused = options.zero_unused;
    return run(check, job, x.device, options);
  }
  if (is_empty(x)) return;

  const LeadingAxes axes({&x, &out.data, &*out.scales}, job.direct.per_block());
  job.matrices = axes.groups();
  job.groups.extent.rows = job.transposed_cols = axes.rows();
  for (int64_t i = 0; i < axes.launches(); ++i) {
    axes.select(i, {&job.input, &job.direct.data, &job.direct.scales.values});
    run(check, job, x.device, options);
  }
}

void quantize_with_transpose(const TensorView& x, const std::optional<Operand>& out,
                             const Operand& transposed, const QuantizeOptions& options) {
  using namespace detail;
  Checker check(out ? "quantize_with_transpose" : "quantize_transposed");
  Quantization job = check_input(check, x, options);
  check.rank("x", x, 2, 3, "[rows, K] or [G, rows, K]");
  if (options.counts) check.fail("counts are not supported here; use quantize, or offsets");
  TensorView shape = x;
  std::swap(shape.shape[x.rank - 1], shape.shape[x.rank - 2]);
  if (options.offsets) {
    const TensorView& offsets = *options.offsets;
    check.rank("x", x, 2, 2, "[M, K] with offsets");
    check.rank("offsets", offsets, 1, 1, "[G]");
    check.routing("offsets", offsets, offsets.size(0), "the end row of each group");
    job.groups.count = check.group_count("offsets", offsets.size(0));
    take_routing(job.groups, Grouping::kKOffsets, offsets);
    job.groups.zero_unused = options.zero_unused;
    shape.shape[1] = grouped_capacity(x.size(0), offsets.size(0));
    check.extents("transposed", shape);
  }
  job.transposed = check_output(check, kTransposed, transposed, shape, x);
  job.transposed_cols = static_cast<int>(shape.size(-1));
  if (out) {
    job.direct = check_output(check, kOut, *out, x, x);
    check_apart(check, kOut, *out, kTransposed.data, transposed.data);
    check_apart(check, kOut, *out, kTransposed.scales, *transposed.scales);
  }
  if (options.offsets) {
    check_apart(check, kTransposed, transposed, "offsets", *options.offsets);
    if (out) check_apart(check, kOut, *out, "offsets", *options.offsets);
    if (job.direct.per_block()) {
      check.fail("got offsets and 128x128 blocks, which could hold rows of two groups; use 1x128");
    }
  }
  run(check, job, x.device, options);
}

}  // namespace octile
