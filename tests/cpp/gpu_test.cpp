#include "runtime/gpu.h"

#include "support/throws.h"

namespace octile::test {
namespace {

TEST(RequireHopper, AcceptsHopper) { EXPECT_NO_THROW(detail::require_hopper(0, 9, 0)); }

TEST(RequireHopper, NamesTheDeviceAndTheWayOut) {
  const auto on_ada = [] { detail::require_hopper(3, 8, 9); };
  EXPECT_TRUE(throws<Error>("cuda:3 has compute capability 8.9", on_ada));
  EXPECT_TRUE(throws<Error>("move the tensors to the cpu", on_ada));
}

TEST(RequireHopper, RefusesLaterGpus) {
  EXPECT_TRUE(throws<Error>("needs a Hopper GPU", [] { detail::require_hopper(0, 10, 0); }));
}

}  // namespace
}  // namespace octile::test
