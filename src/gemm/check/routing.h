// Checks on routing values that the host can read.
#pragma once

#include "check/checker.h"

namespace octile::detail {

/// Fails if the groups that end at `offsets` reach past `k` once each is padded to whole blocks:
/// the operands were then not laid out for them. Bad offsets pass, since the back ends clamp them.
void check_padded_groups_fit(const Checker& check, const TensorView& offsets, int64_t k);

}  // namespace octile::detail
