// The CPU's table of padded blocks must say what the GPU's search does.
#include "cpu/padded_blocks.h"

#include <gtest/gtest.h>

#include <array>
#include <vector>

#include "support/random.h"

namespace octile::test {
namespace {

using detail::PaddedBlock;

std::array<int, 4> fields(const PaddedBlock& block) {
  return {block.group.begin, block.group.end, block.contents.begin, block.contents.end};
}

TEST(PaddedBlocks, AgreeWithTheSearchOnAnyRouting) {
  for (unsigned seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    std::vector<int> values(random.between(0, 8));
    for (int& value : values) value = random.pick({0, 128, 256, random.between(-50, 1000)});
    const detail::Groups groups{.grouping = detail::Grouping::kKOffsets,
                                .count = static_cast<int>(values.size()),
                                .routing = values.data(),
                                .holds_lengths = random.one_in(2)};
    const int limit = random.between(0, 900);
    const int count = random.between(0, 16);
    const std::vector<PaddedBlock> blocks = detail::cpu::padded_blocks(groups, limit, count);
    for (int i = 0; i < count; ++i) {
      ASSERT_EQ(fields(blocks.at(i)),
                fields(detail::find_padded_block<detail::SingleLane>(groups, limit, i)))
          << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace octile::test
