// Finding padded blocks in one pass must give what laying the groups out does.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

#include "core/groups.h"
#include "core/lanes.h"
#include "support/random.h"

namespace octile::test {
namespace {

using detail::PaddedBlock;

std::array<int, 4> fields(const PaddedBlock& block) {
  return {block.group.begin, block.group.end, block.contents.begin, block.contents.end};
}

std::vector<PaddedBlock> laid_out(const std::vector<int>& values, bool are_lengths, int limit) {
  std::vector<PaddedBlock> blocks;
  int begin = 0;
  for (const int value : values) {
    const int end = std::clamp(are_lengths ? begin + value : value, begin, limit);
    for (int row = begin; row < end; row += 128) {
      blocks.push_back({{begin, end}, {row, std::min(row + 128, end)}});
    }
    begin = end;
  }
  return blocks;
}

TEST(PaddedBlocks, AreFoundInAnyAscendingOrderOnAnyRouting) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    std::vector<int> values(random.between(0, 8));
    for (int& value : values) value = random.pick({0, 128, 256, random.between(-50, 1000)});
    const detail::Groups groups{.grouping = detail::Grouping::kKOffsets,
                                .count = static_cast<int>(values.size()),
                                .routing = values.data(),
                                .holds_lengths = random.one_in(2)};
    const int limit = random.between(0, 900);
    std::vector<PaddedBlock> blocks = laid_out(values, groups.holds_lengths, limit);
    blocks.resize(20);
    detail::PaddedBlockFinder<detail::SingleLane> finder;
    for (int i = random.between(0, 2); i < 20; i += random.between(0, 3)) {
      ASSERT_EQ(fields(finder.find(groups, limit, i)), fields(blocks[i])) << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace octile::test
