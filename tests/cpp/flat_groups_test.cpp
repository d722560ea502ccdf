// Flat groups along K are copied only if TMA cannot read them where they lie.
#include "gemm/core/flat_groups.h"

#include <algorithm>

#include "core/lanes.h"
#include "support/device_test.h"

namespace octile::test {
namespace {

bool suit_tma(const std::vector<int>& values, bool are_lengths, int total_k) {
  const detail::Groups groups{.grouping = detail::Grouping::kKOffsets,
                              .count = static_cast<int>(values.size()),
                              .extent = {.k_blocks = 4},
                              .routing = values.data(),
                              .holds_lengths = are_lengths};
  return detail::flat_groups_suit_tma<detail::SingleLane>(groups, total_k);
}

TEST(FlatGroups, SuitTmaIfAllAreAlignedAndWithinTheData) {
  EXPECT_TRUE(suit_tma({144, 144, 400}, false, 400));
  EXPECT_TRUE(suit_tma({144, 0, 16}, true, 400));
  EXPECT_TRUE(suit_tma({-7, 144, 9}, false, 400));
  EXPECT_FALSE(suit_tma({136, 400}, false, 400));
  EXPECT_FALSE(suit_tma({144, 8, 8}, true, 400));
  EXPECT_FALSE(suit_tma({144, 416}, false, 400));
  EXPECT_FALSE(suit_tma({256, 256}, true, 400));
}

class FlatWgrad : public DeviceTest {
 protected:
  /// For two groups in four blocks of K.
  int64_t scratch_bytes_written(double first_end) {
    constexpr int kRows = 2048;
    const Tensor data = integers(DType::kFloat8E4M3, {int64_t{kRows} * 400});
    const Tensor scales = integers(DType::kFloat32, {kRows, 4});
    const Operand operand{data.view(), scales.view()};
    const Tensor offsets = int32s({first_end, 400});
    const Tensor out = poisoned(DType::kFloat32, {2, kRows, kRows});
    const Buffer scratch(device(),
                         grouped_wgrad_scratch_bytes(operand, operand, offsets.view(), out.view()));
    GemmOptions options;
    options.scratch = scratch.bytes();
    grouped_wgrad(operand, operand, offsets.view(), out.view(), options);
    return std::ranges::count_if(scratch.read(),
                                 [](std::byte byte) { return byte != std::byte{0xFF}; });
  }
};

TEST_P(FlatWgrad, CopiesOnlyRaggedGroups) {
  EXPECT_LE(scratch_bytes_written(144), 2 * 2 * 384);
  EXPECT_EQ(scratch_bytes_written(150), 2 * 2048 * 512);
}

INSTANTIATE_TEST_SUITE_P(, FlatWgrad, gpu_only(), device_name);

}  // namespace
}  // namespace octile::test
