// gemm_list and GemmList: check, plan, and hand over to a back end.
#include "octile/gemm_list.h"

#include "gemm/check/list.h"
#include "gemm/check/products.h"
#include "gemm/cpu/gemm.h"
#include "gemm/select_plan.h"
#include "gemm/sm90/launch_list.h"

namespace octile {
namespace detail {
namespace {

size_t scratch_bytes(ValidList list) {
  if (!list.device.is_cuda()) return 0;
  Scratch sizer;
  const DeviceList sized(list.problems, sizer);
  return sizer.used();
}

}  // namespace
}  // namespace detail

struct GemmList::State {
  detail::ValidList list;
  ExecutionOptions options;
  detail::Plan plan;
  std::optional<detail::DeviceList> on_gpu;

  void prepare(const ListAddresses& addresses) {
    using namespace detail;
    if (!list.device.is_cuda()) {
      plan = select_plan(request_for(list.problems, kNominalHardware, options)).plan;
      return;
    }
    Scratch memory(Checker("gemm_list"), options.scratch, scratch_bytes(list));
    const Gpu gpu(list.device.index);
    plan = select_plan(request_for(list.problems, gpu.hardware(options.stream), options)).plan;
    const DeviceList& placed = on_gpu.emplace(list.problems, memory);
    placed.write_descriptors(gpu, list.problems, addresses, plan, options);
  }
};

GemmList::GemmList(std::span<const ListProblem> problems, const ExecutionOptions& options,
                   const ListAddresses& addresses) {
  detail::validate_execution(detail::Checker("gemm_list"), options);
  auto state = std::make_shared<State>();
  state->list = detail::validate_list(problems, addresses);
  state->options = options;
  if (!problems.empty()) state->prepare(addresses);
  state_ = std::move(state);
}

void GemmList::run(Stream stream) const {
  const State& state = *state_;
  if (state.list.problems.empty()) return;
  if (!state.on_gpu) return detail::cpu::run_list(state.list.problems, state.plan);
  ExecutionOptions options = state.options;
  options.stream = stream;
  state.on_gpu->launch(detail::Gpu(state.list.device.index), state.plan, options);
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
