// The quantizers: check the arguments, and hand over to a back end.
#include "octile/quantize.h"

#include <utility>

#include "check/scales.h"
#include "check/views.h"
#include "quantize/quantization.h"

namespace octile {
namespace detail {
namespace {

constexpr OperandNames kOut{"out", "out's scales"};
constexpr OperandNames kTransposed{"transposed", "transposed's scales"};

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
  if (job.groups.is_routed() || job.gathers() || job.wants_sums()) return job;
  if (job.input.col_stride == 1 || job.input.row_stride != 1) return job;
  job.input = job.input.transposed();
  std::swap(job.groups.extent.rows, job.groups.extent.cols);
  std::swap(job.direct, job.transposed);
  job.transposed_cols = job.groups.extent.rows;
  return job;
}

void take_gather(Checker& check, const TensorView& gather, const TensorView& x, Quantization& job) {
  check.rank("x", x, 2, 2, "[M, K] with gather");
  check.rank("gather", gather, 1, 1, "[rows]");
  check.routing("gather", gather, gather.size(0), "a row of x for each row to quantize");
  const int rows = static_cast<int>(gather.size(0));
  job.gather = {static_cast<const int*>(gather.data), gather.stride(0), rows,
                job.groups.extent.rows};
  job.groups.extent.rows = job.transposed_cols = rows;
}

}  // namespace

void take_offsets(Checker& check, const TensorView& offsets, Quantization& job) {
  check.rank("offsets", offsets, 1, 1, "[G]");
  check.routing("offsets", offsets, offsets.size(0), "the end row of each group");
  job.groups.count = check.group_count("offsets", offsets.size(0));
  take_routing(job.groups, Grouping::kKOffsets, offsets);
  const Extent& extent = job.groups.extent;
  const int64_t capacity = grouped_capacity(extent.rows, job.groups.count);
  check.extents("transposed", {.rank = 2, .shape = {extent.cols, capacity}});
  job.transposed_cols = static_cast<int>(capacity);
}

void run(const Checker& check, const Quantization& job, Device device,
         const LaunchOptions& options) {
  const Quantization turned = read_along_memory(job);
  const Grid grid = grid_for(check, turned.blocks());
  if (grid.ctas == 0) return;
  if (!device.is_cuda()) return cpu::quantize(turned);
  const Gpu gpu(device.index);
  if (launch_by_rows(gpu, turned, options)) return;
  const auto& ungathered = job.groups.is_routed() ? kQuantizeGroupsKernels : kQuantizeKernels;
  gpu.launch((job.gathers() ? kQuantizeGatheredKernels : ungathered)[job.input.dtype],
             spread_over_groups(grid, job.groups.count, gpu, options.stream), turned, options);
}

}  // namespace detail

void quantize(const TensorView& x, const Operand& out, const QuantizeOptions& options) {
  using namespace detail;
  Checker check("quantize");
  Quantization job = check_input(check, x, options);
  job.direct = check_output(check, kOut, out, x, x);
  if (options.offsets) check.fail("offsets lay out a transpose; use quantize_with_transpose");
  if (options.gather) check.fail("gather is not supported here; use quantize_with_transpose");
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
  if (options.gather) take_gather(check, *options.gather, x, job);
  if (options.offsets) {
    check.rank("x", x, 2, 2, "[M, K] with offsets");
    take_offsets(check, *options.offsets, job);
    job.groups.zero_unused = options.zero_unused;
  }
  const auto shaped = [&](int rows, int cols) {
    TensorView shape = x;
    shape.shape[x.rank - 2] = rows;
    shape.shape[x.rank - 1] = cols;
    return shape;
  };
  const Extent& extent = job.groups.extent;
  job.transposed =
      check_output(check, kTransposed, transposed, shaped(extent.cols, job.transposed_cols), x);
  if (out) {
    job.direct = check_output(check, kOut, *out, shaped(extent.rows, extent.cols), x);
    check_apart(check, kOut, *out, kTransposed.data, transposed.data);
    check_apart(check, kOut, *out, kTransposed.scales, *transposed.scales);
  }
  if (options.gather) {
    check_apart(check, kTransposed, transposed, "gather", *options.gather);
    if (out) check_apart(check, kOut, *out, "gather", *options.gather);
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
