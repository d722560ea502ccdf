// Checks a list's problems, each alone and all together.
#pragma once

#include <span>
#include <vector>

#include "gemm/core/problem.h"
#include "octile/gemm_list.h"

namespace octile::detail {

struct ValidList {
  /// A matrix whose address is in a device array has a stand-in, with the promised alignment.
  std::vector<Problem> problems;
  Device device;
};

ValidList validate_list(std::span<const ListProblem> problems, const ListAddresses& addresses);

}  // namespace octile::detail
