#include "gemm/sm90/launch_list.h"

#include <algorithm>

#include "gemm/sm90/descriptors.h"
#include "gemm/sm90/launch.h"

namespace octile::detail {
namespace {

/// Their maps have the plan's boxes, and the set-up kernel fills in the rest.
Descriptors blank_descriptors(const Gpu& gpu, const Problem& sample, void* address,
                              const Plan& plan) {
  Problem blank{.m = kBlankSide, .n = kBlankSide, .k = kBlankSide};
  blank.tokens = blank.weights = {address, 0, kBlankSide, 1, sample.tokens.dtype};
  blank.output.values = {address, 0, kBlankSide, 1, sample.output.values.dtype};
  Descriptors descriptors{};
  encode_descriptors(descriptors, gpu, blank, 1, plan, /*rows_are_known=*/false);
  return descriptors;
}

template <int kCapacity>
void launch_setup(const Gpu& gpu, Kernel<ListSetupParams<kCapacity>> kernel,
                  const ListSetupHeader& header, std::span<const Problem> problems,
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
    gpu.launch(kernel, {static_cast<int64_t>(count), kWarpSize}, params, options);
  }
}

}  // namespace

DeviceList::DeviceList(std::vector<Problem>& problems, Scratch& scratch)
    : count_(static_cast<int>(problems.size())),
      descriptors_(static_cast<Descriptors*>(scratch.take(count_ * sizeof(Descriptors)))),
      extents_(static_cast<Extent*>(scratch.take(count_ * sizeof(Extent)))) {
  for (Problem& problem : problems) {
    const Repacks repacks(problem, 1, scratch);
    if (repacks.tokens || repacks.weights) repacks_.push_back(repacks);
  }
}

void DeviceList::write_descriptors(const Gpu& gpu, std::span<const Problem> problems,
                                   const ListAddresses& addresses, const Plan& plan,
                                   const LaunchOptions& options) const {
  const ListSetupHeader header{blank_descriptors(gpu, problems.front(), descriptors_, plan),
                               addresses, descriptors_, extents_, 0};
  count_ <= kShortListCapacity
      ? launch_setup(gpu, kShortListSetupKernel, header, problems, plan, options)
      : launch_setup(gpu, kLongListSetupKernel, header, problems, plan, options);
}

void DeviceList::launch(const Gpu& gpu, const Plan& plan, const ExecutionOptions& options) const {
  for (const Repacks& repacks : repacks_) repacks.launch(gpu, options);
  GemmParams params{.groups = {.grouping = Grouping::kList, .count = count_, .routing = extents_},
                    .list = descriptors_};
  launch_gemm(gpu, params, {plan}, options);
}

}  // namespace octile::detail
