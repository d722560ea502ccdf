#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>

namespace {

/// Bounds every wait, on either device: a test that hangs is ended by SIGALRM.
class Deadline : public testing::EmptyTestEventListener {
  static constexpr unsigned kSecondsPerTest = 60;

  void OnTestStart(const testing::TestInfo& /*test*/) override { alarm(kSecondsPerTest); }
};

}  // namespace

int main(int argc, char** argv) {
  setenv("OCTILE_TUNING_DIR", "", /*overwrite=*/1);  // or the user's tables would choose the plans
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new Deadline);
  return RUN_ALL_TESTS();
}
