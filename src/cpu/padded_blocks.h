// The CPU's counterpart of `find_padded_block`, which reads the groups again for every block.
#pragma once

#include <algorithm>
#include <vector>

#include "core/groups.h"
#include "core/lanes.h"

namespace octile::detail::cpu {

/// The first `count` blocks, from one pass over the groups.
inline std::vector<PaddedBlock> padded_blocks(const Groups& groups, int limit, int count) {
  std::vector<PaddedBlock> blocks(count);
  OffsetReader<SingleLane> offsets;
  auto block = blocks.begin();
  for (int position = 0; position < groups.count; ++position) {
    const Span group = offsets.next_along_k(groups, position, limit);
    for (int begin = group.begin; begin < group.end && block != blocks.end(); begin += kBlock) {
      *block++ = {group, {begin, std::min(begin + kBlock, group.end)}};
    }
  }
  return blocks;
}

}  // namespace octile::detail::cpu
