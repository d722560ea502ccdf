// Lists: a set-up kernel writes a binding for each problem, and one GEMM launch works through them.
#include "octile/gemm_list.h"

#include <algorithm>

#include "cpu/gemm.h"
#include "host/bind.h"
#include "host/planner.h"
#include "host/validate.h"
#include "host/validate_list.h"

namespace octile {
namespace detail {
namespace {

/// A list's use of scratch memory.
struct ListScratch {
  Binding* bindings = nullptr;
  Extent* extents = nullptr;
  std::vector<Repacks> repacks;

  ListScratch() = default;
  /// Points the problems at their repacked operands.
  ListScratch(std::vector<Problem>& problems, Scratch& scratch)
      : bindings(static_cast<Binding*>(scratch.take(problems.size() * sizeof(Binding)))),
        extents(static_cast<Extent*>(scratch.take(problems.size() * sizeof(Extent)))) {
    for (Problem& problem : problems) repacks.emplace_back(problem, 1, scratch);
  }
};

size_t scratch_bytes(ValidList list) {
  if (!list.device.is_cuda()) return 0;
  Scratch sizer;
  const ListScratch pieces(list.problems, sizer);
  return sizer.used();
}

/// Plans for as many typical problems as make up the same work.
PlanRequest list_request(const std::vector<Problem>& problems, const Hardware& hardware,
                         const ExecutionOptions& options) {
  PlanRequest request = request_for(problems.front(), hardware, options);
  double outputs = 0;
  double rows = 0;
  double cols = 0;
  double k_blocks = 0;
  for (const Problem& problem : problems) {
    const double weight = 1.0 * problem.m * problem.n + 1;
    outputs += weight;
    rows += weight * problem.m;
    cols += weight * problem.n;
    k_blocks += weight * problem.extent().k_blocks;
    request.per_row_weight_scales |= problem.weight_scales.differ_within_block();
  }
  const auto mean = [&](double total) {
    return std::max(1, static_cast<int>(std::lround(total / outputs)));
  };
  request.grouping = Grouping::kList;
  request.rows = mean(rows);
  request.cols = mean(cols);
  request.k_blocks = mean(k_blocks);
  request.groups = std::max(1, static_cast<int>(outputs / request.rows / request.cols));
  return request;
}

/// A binding whose maps have the plan's boxes, for the set-up kernel to fill in.
Binding blank_binding(const Gpu& gpu, const Problem& sample, void* address, const Plan& plan) {
  constexpr int kSide = 256;  // the most that a box can have
  Problem blank{.m = kSide, .n = kSide, .k = kSide};
  blank.tokens = blank.weights = {address, 0, kSide, 1, sample.tokens.dtype};
  blank.output.values = {address, 0, kSide, 1, sample.output.values.dtype};
  Binding binding{};
  bind(binding, gpu, blank, 1, plan, /*rows_are_known=*/false);
  return binding;
}

template <int kCapacity>
void launch_setup(const Gpu& gpu, const ListSetupHeader& header, std::span<const Problem> problems,
                  const Plan& plan, const LaunchOptions& options) {
  ListSetupParams<kCapacity> params{header};
  for (size_t first = 0; first < problems.size(); first += kCapacity) {
    const size_t count = std::min<size_t>(kCapacity, problems.size() - first);
    params.header.first = static_cast<int>(first);
    for (size_t i = 0; i < count; ++i) {
      ListItem& item = params.items[i];
      item = {problems[first + i], suits_tma_store(problems[first + i], plan.shape())};
      note_alignment(item.problem.output);
    }
    gpu.launch(list_setup_entry<kCapacity>(), {static_cast<int64_t>(count), kWarpSize}, &params,
               options);
  }
}

}  // namespace
}  // namespace detail

struct GemmList::State {
  detail::ValidList list;
  ExecutionOptions options;
  detail::Plan plan;
  detail::Groups groups;
  detail::ListScratch scratch;
  std::vector<detail::Extent> cpu_extents;

  void prepare_on_cpu() {
    using namespace detail;
    plan = choose_plan(list_request(list.problems, kNominalHardware, options));
    for (const Problem& problem : list.problems) cpu_extents.push_back(problem.extent());
    groups.routing = cpu_extents.data();
  }

  void prepare_on_gpu(const ListAddresses& addresses) {
    using namespace detail;
    Scratch memory(Checker("gemm_list"), options.scratch, scratch_bytes(list));
    const Gpu gpu(list.device.index);
    plan = choose_plan(list_request(list.problems, gpu.hardware(options.stream), options));
    scratch = ListScratch(list.problems, memory);
    groups.routing = scratch.extents;

    const ListSetupHeader header{blank_binding(gpu, list.problems.front(), scratch.bindings, plan),
                                 addresses, scratch.bindings, scratch.extents, 0};
    if (groups.count <= kShortListCapacity) {
      launch_setup<kShortListCapacity>(gpu, header, list.problems, plan, options);
    } else {
      launch_setup<kLongListCapacity>(gpu, header, list.problems, plan, options);
    }
  }
};

GemmList::GemmList(std::span<const ListProblem> problems, const ExecutionOptions& options,
                   const ListAddresses& addresses) {
  detail::validate_execution(detail::Checker("gemm_list"), options);
  auto state = std::make_shared<State>();
  state->list = detail::validate_list(problems, addresses);
  state->options = options;
  state->groups = {.grouping = detail::Grouping::kList, .count = static_cast<int>(problems.size())};
  if (!problems.empty()) {
    state->list.device.is_cuda() ? state->prepare_on_gpu(addresses) : state->prepare_on_cpu();
  }
  state_ = std::move(state);
}

void GemmList::run(Stream stream) const {
  using namespace detail;
  const State& state = *state_;
  if (state.groups.count == 0) return;
  if (!state.list.device.is_cuda()) return cpu::gemm(state.list.problems, state.groups, state.plan);

  const Gpu gpu(state.list.device.index);
  ExecutionOptions options = state.options;
  options.stream = stream;
  for (const Repacks& repacks : state.scratch.repacks) repacks.launch(gpu, options);
  GemmParams params{.list = state.scratch.bindings, .groups = state.groups, .plan = state.plan};
  launch_gemm(gpu, params, options);
}

void gemm_list(std::span<const ListProblem> problems, const ExecutionOptions& options,
               const ListAddresses& addresses) {
  GemmList(problems, options, addresses).run(options.stream);
}

size_t gemm_list_scratch_bytes(std::span<const ListProblem> problems,
                               const ListAddresses& addresses) {
  return detail::scratch_bytes(detail::validate_list(problems, addresses));
}

}  // namespace octile
