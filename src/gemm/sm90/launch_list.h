// The Hopper back end for lists. A set-up kernel writes each problem's descriptors, and one GEMM
// launch then works through them.
#pragma once

#include <vector>

#include "gemm/sm90/setup/setup.h"

namespace octile::detail {

class DeviceList {
 public:
  /// Finds room in `scratch` for all that it will write, and points `problems` at their repacked
  /// operands.
  DeviceList(std::vector<Problem>& problems, Scratch& scratch);

  /// `problems` are those that the constructor changed.
  void write_descriptors(const Gpu& gpu, std::span<const Problem> problems,
                         const ListAddresses& addresses, const Plan& plan,
                         const LaunchOptions& options) const;
  void launch(const Gpu& gpu, const Plan& plan, const ExecutionOptions& options) const;

 private:
  int count_;
  Descriptors* descriptors_;
  Extent* extents_;
  std::vector<Repacks> repacks_;  // of the problems that need any
};

}  // namespace octile::detail
