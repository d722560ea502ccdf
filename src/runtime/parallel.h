// Runs a loop on several threads.
#pragma once

#include <cstdint>
#include <functional>

namespace octile::detail::cpu {

/// A conversion costs about as much as this many of a product's multiply-adds.
inline constexpr double kOperationsPerElement = 200;

/// Calls `body(i)` for each i below `count`. `operations` is a rough total, which decides how many
/// threads are worth starting. None outlives the call, so a process may fork at any time.
void parallel_for(int64_t count, double operations, const std::function<void(int64_t)>& body);

}  // namespace octile::detail::cpu
