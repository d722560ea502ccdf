// Requests and plans as text, for people.
#pragma once

#include <string>

#include "gemm/plan/request.h"

namespace octile::detail {

std::string describe(const PlanRequest& request);
std::string describe(const Plan& plan);
/// Only the kernel and its cluster, such as "128x256 per_block, 2x1".
std::string short_name(const Plan& plan);
const char* layout_name(const KernelShape& shape);

}  // namespace octile::detail
