// gemm, grouped_gemm and grouped_wgrad: validate, plan, and hand over to a back end.
#include "host/gemm.h"

#include <algorithm>
#include <utility>

#include "cpu/gemm.h"
#include "host/bind.h"
#include "host/planner.h"

namespace octile {
namespace detail {
namespace {

PlanRequest product_request(const Product& product, const Hardware& hardware,
                            const ExecutionOptions& options) {
  const Groups& groups = product.groups;
  PlanRequest request = request_for(product.problem, hardware, options);
  request.grouping = groups.grouping;
  request.groups = std::max(groups.count, 1);
  request.has_few_rows =
      (groups.grouping == Grouping::kOffsets || groups.grouping == Grouping::kCounts) &&
      product.problem.m <= PlanRequest::kFewRows;
  const Scales& scales = product.problem.weight_scales;
  if (scales.values.row_stride != 0 && product.activation.up_scale_row % kPartScaleRun != 0) {
    request.per_row_weight_scales = true;
  }
  if (groups.grouping == Grouping::kKOffsets) {
    request.k_blocks = ceil_div(request.k_blocks, groups.count);
  } else if (groups.grouping == Grouping::kOffsets || groups.grouping == Grouping::kRuns) {
    request.groups = std::min(request.groups, request.rows);
    request.rows = ceil_div(request.rows, request.groups);
    // Aligned groups end in half an alignment of padding, on average.
    const bool is_aligned = request.rows >= groups.alignment && product.expected_rows == 0;
    if (is_aligned) request.rows -= groups.alignment / 2;
  }
  if (product.expected_rows > 0) {
    // Packed groups cannot be larger on average than their share of the rows.
    request.rows = std::min(request.rows, product.expected_rows);
  }
  return request;
}

/// For a guess at the first tiles. A wrong one wastes memory's time, so few groups may be empty.
int likely_rows(const Product& product, const PlanRequest& request) {
  constexpr int kFewestRows = 4;
  const Groups& groups = product.groups;
  if (!request.has_unequal_rows() || product.has_settled_inputs) return 0;
  const bool are_occupied =
      groups.grouping == Grouping::kCounts
          ? product.expected_rows > 0
          : request.groups == groups.count && request.rows >= groups.alignment / 2;
  return are_occupied && request.rows >= kFewestRows ? request.rows : 0;
}

/// Points a product with flat operands at room for their padded copies.
std::optional<UnflattenParams> plan_unflattening(Product& product, Scratch& scratch) {
  if (!product.flat_k) return std::nullopt;
  Problem& problem = product.problem;
  const auto plan = [&](Matrix& operand, int rows) {
    const Matrix padded{scratch.take(int64_t{rows} * problem.k), 0, problem.k, 1, operand.dtype};
    return Unflattening{std::exchange(operand, padded), padded, product.groups, rows,
                        *product.flat_k};
  };
  return UnflattenParams{{plan(problem.tokens, problem.m), plan(problem.weights, problem.n)}};
}

/// What has to be written to scratch memory before a product's kernel can run.
struct Preparations {
  std::optional<UnflattenParams> unflattenings;
  Repacks repacks;
  std::optional<RowRunsParams> row_runs;

  /// Points `product` at the results.
  Preparations(Product& product, Scratch& scratch)
      : unflattenings(plan_unflattening(product, scratch)),
        repacks(product.problem, product.groups.count, scratch) {
    if (product.groups.grouping != Grouping::kRuns) return;
    void* memory = scratch.take(RowRuns::bytes(product.problem.m));
    row_runs = {product.row_ids(), RowRuns::at(memory)};
    product.groups.routing = memory;
  }

  void launch(const Gpu& gpu, const ExecutionOptions& options) const {
    if (unflattenings) {
      gpu.launch(unflatten_entry(), {copy_ctas(gpu, options), UnflattenParams::kThreads},
                 &*unflattenings, options);
    }
    repacks.launch(gpu, options);
    if (!row_runs) return;
    constexpr int kRowsPerCta = RowRunsParams::kRowsPerThread * RowRunsParams::kThreads;
    int ctas = std::min(ceil_div(row_runs->ids.rows, kRowsPerCta), RowRunsParams::kMaxCtas);
    ctas = std::min(ctas, gpu.hardware(options.stream).largest_cluster());
    if (options.num_sms > 0) ctas = std::min(ctas, options.num_sms);
    gpu.launch(row_runs_entry(), {ctas, RowRunsParams::kThreads, ctas}, &*row_runs, options);
  }
};

void run_on_cpu(Product product, const ExecutionOptions& options) {
  const PlanRequest request = product_request(product, kNominalHardware, options);
  const Plan plan = choose_plan(request);
  product.groups.is_sorted = request.sorts_groups();
  Scratch unplaced;
  std::array<std::vector<uint8_t>, 2> padded;
  if (auto jobs = plan_unflattening(product, unplaced)) {
    const std::array operands{&product.problem.tokens, &product.problem.weights};
    for (size_t i = 0; i < operands.size(); ++i) {
      Unflattening& job = jobs->operands[i];
      padded[i].resize(int64_t{job.rows} * product.problem.k);
      operands[i]->data = job.padded.data = padded[i].data();
      cpu::unflatten(job);
    }
  }
  std::vector<RowRun> runs;
  if (product.groups.grouping == Grouping::kRuns) {
    runs = cpu::find_row_runs(product.row_ids());
    product.groups.routing = runs.data();
  }
  cpu::gemm({&product.problem, 1}, product.groups, plan, product.activation);
}

void run_on_gpu(Product product, Scratch scratch, const ExecutionOptions& options) {
  const Gpu gpu(product.device.index);
  GemmParams params{};
  const PlanRequest request = product_request(product, gpu.hardware(options.stream), options);
  const Choice choice = choose(request);
  params.plan = choice.plan;
  params.likely_rows = likely_rows(product, request);
  const Preparations preparations(product, scratch);
  note_alignment(product.problem.output);
  const Grouping grouping = product.groups.grouping;
  bind(params.binding, gpu, product.problem, product.groups.count, params.plan,
       grouping == Grouping::kUniform || grouping == Grouping::kKOffsets);
  params.binding.streams_output = request.streams_output();
  params.groups = product.groups;
  params.groups.is_sorted = request.sorts_groups();
  params.activation = product.activation;
  params.constant_weights =
      (options.constant_weights || product.has_settled_inputs) && !preparations.repacks.weights;
  params.constant_routing = product.has_settled_inputs;
  preparations.launch(gpu, options);
  launch_gemm(gpu, params, options, choice.specialized);
}

}  // namespace

size_t scratch_bytes(const Product& product) {
  if (!product.device.is_cuda() || product.is_empty()) return 0;
  Product copy = product;
  Scratch sizer;
  const Preparations preparations(copy, sizer);
  return sizer.used();
}

size_t scratch_bytes(const DenseProduct& dense) {
  size_t most = 0;
  for (int64_t i = 0; i < dense.count(); ++i) most = std::max(most, scratch_bytes(dense[i]));
  return most;
}

void run(const Product& product, const Scratch& scratch, const ExecutionOptions& options) {
  if (product.is_empty()) return;
  product.device.is_cuda() ? run_on_gpu(product, scratch, options) : run_on_cpu(product, options);
}

void run(const DenseProduct& dense, const Scratch& scratch, const ExecutionOptions& options) {
  for (int64_t i = 0; i < dense.count(); ++i) run(dense[i], scratch, options);
}

}  // namespace detail

void gemm(const Operand& a, const Operand& b, const TensorView& out, const GemmOptions& options) {
  detail::run_in_given_scratch("gemm", detail::validate_gemm(a, b, out, options), options);
}

size_t gemm_scratch_bytes(const Operand& a, const Operand& b, const TensorView& out,
                          const GemmOptions& options) {
  return detail::scratch_bytes(detail::validate_gemm(a, b, out, options));
}

void grouped_gemm(const Operand& a, const Operand& b, const Routing& routing, const TensorView& out,
                  const GemmOptions& options) {
  detail::run_in_given_scratch("grouped_gemm",
                               detail::validate_grouped_gemm(a, b, routing, out, options), options);
}

size_t grouped_gemm_scratch_bytes(const Operand& a, const Operand& b, const Routing& routing,
                                  const TensorView& out, const GemmOptions& options) {
  return detail::scratch_bytes(detail::validate_grouped_gemm(a, b, routing, out, options));
}

void grouped_wgrad(const Operand& a, const Operand& b, const TensorView& offsets,
                   const TensorView& out, const GemmOptions& options) {
  detail::run_in_given_scratch(
      "grouped_wgrad", detail::validate_grouped_wgrad(a, b, offsets, out, options), options);
}

size_t grouped_wgrad_scratch_bytes(const Operand& a, const Operand& b, const TensorView& offsets,
                                   const TensorView& out, const GemmOptions& options) {
  return detail::scratch_bytes(detail::validate_grouped_wgrad(a, b, offsets, out, options));
}

}  // namespace octile
