#include "gemm/tuning/table.h"

#include <gtest/gtest.h>

#include "gemm/plan/legality.h"
#include "gemm/plan/search.h"
#include "octile/error.h"
#include "support/random.h"

namespace octile::detail {
namespace {

TableOwner owner() { return {"0123456789abcdef", "cpu"}; }

PlanRequest dense(int rows, int k_blocks = 56) {
  return {.hardware = kNominalHardware, .rows = rows, .cols = 4096, .k_blocks = k_blocks};
}

/// The favourite among the plans with tiles of this height.
TunedPlan entry_for(const PlanRequest& request, int tile_rows) {
  for (const Candidate& candidate : candidate_plans(request)) {
    const Plan& plan = candidate.plan;
    if (plan.shape().tile().rows == tile_rows && plan.cluster.rows == 1) return {request, plan};
  }
  throw Error("no plan has such tiles");
}

TuningTable sample_table() {
  TuningTable table;
  table.add(entry_for(dense(12), 16));
  table.add(entry_for(dense(16), 16));
  table.add(entry_for(dense(512), 128));
  return table;
}

/// The rows of the entry that serves a request, or 0.
int serving_rows(const TuningTable& table, const PlanRequest& request) {
  const TunedPlan* entry = table.find(request);
  return entry != nullptr ? entry->request.rows : 0;
}

std::string text_of(const TuningTable& table) { return OwnedTable{owner(), table}.text(); }

std::string refusal(const std::string& text) {
  try {
    OwnedTable::parse(text);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(TuningTable, AnEntryServesNearbyRowsThatMakeTheSameTiles) {
  const TuningTable table = sample_table();
  for (const auto& [rows, expected] :
       {std::pair{6, 0}, {7, 12}, {13, 12}, {14, 16}, {17, 0}, {384, 0}, {385, 512}, {513, 0}}) {
    EXPECT_EQ(serving_rows(table, dense(rows)), expected) << rows;
  }
  EXPECT_EQ(serving_rows(table, dense(16, 55)), 0);
  PlanRequest invariant = dense(16);
  invariant.batch_invariant = true;
  EXPECT_EQ(serving_rows(table, invariant), 0);
}

TEST(TuningTable, AWeightGradientsTokensLieAlongK) {
  const auto wgrad = [](int rows, int k_blocks) {
    PlanRequest request = dense(rows, k_blocks);
    request.weight_scales = WeightScales::kPerRow;
    return request;
  };
  TuningTable table;
  table.add(entry_for(wgrad(2048, 32), 128));
  EXPECT_EQ(serving_rows(table, wgrad(2048, 17)), 2048);
  EXPECT_EQ(serving_rows(table, wgrad(2048, 40)), 2048);
  EXPECT_EQ(serving_rows(table, wgrad(2048, 41)), 0);
  EXPECT_EQ(serving_rows(table, wgrad(2047, 32)), 0);
}

TEST(TuningTable, ALaterEntryReplacesAnEarlierOne) {
  TuningTable table = sample_table();
  const TunedPlan later = entry_for(dense(16), 64);
  table.add(later);
  const TuningTable read = OwnedTable::parse(text_of(table)).table;
  EXPECT_EQ(read.entries().size(), 3);
  EXPECT_EQ(read.find(dense(16))->plan, later.plan);
}

TEST(TuningTable, SaysWhoseItIs) {
  const TableOwner other{"fedcba9876543210", "NVIDIA_H200_132SM"};
  EXPECT_EQ(OwnedTable::parse(OwnedTable{other, sample_table()}.text()).owner, other);
  EXPECT_EQ(refusal(OwnedTable{{other.build, "\x1b[2J"}, sample_table()}.text()), "is damaged");
}

TEST(TuningTable, ReadsTheSameOnceWindowsHasSavedIt) {
  const std::string text = text_of(sample_table());
  std::string crlf;
  for (const char letter : text) crlf += letter == '\n' ? "\r\n" : std::string{letter};
  for (const std::string& saved : {crlf, "\xEF\xBB\xBF" + text, "\xEF\xBB\xBF" + crlf}) {
    EXPECT_EQ(OwnedTable::parse(saved).text(), text);
  }
}

TEST(TuningTable, SaysWhyItRefusesAText) {
  const std::string text = text_of(sample_table());
  EXPECT_EQ(refusal(text + text), "is damaged");
  EXPECT_EQ(refusal("m,n,k\n"), "is not a tuning table of format 1");
  for (size_t size = 0; size < text.size(); ++size) EXPECT_NE(refusal(text.substr(0, size)), "");
}

TEST(TuningTable, FuzzedTextIsRefusedOrGivesOnlyLegalPlans) {
  const std::string text = text_of(sample_table());
  const std::string body = text.substr(0, text.rfind("checksum"));
  const std::array<std::string, 12> pieces{"",  "0",  "1",  "7",          "-",          " ",
                                           ":", "\n", "99", "2147483647", "9999999999", {'\0'}};
  test::Random random(1);
  int plans_found = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string fuzzed = body;
    for (int edit = 0; edit <= round % 3; ++edit) {
      const size_t position = random.between(0, static_cast<int>(fuzzed.size()) - 1);
      const size_t removed = random.between(0, 2);
      fuzzed.replace(position, removed, pieces[random.between(0, int{pieces.size()} - 1)]);
    }
    if (fuzzed != body) {
      ASSERT_NE(refusal(fuzzed + text.substr(body.size())), "") << fuzzed;
    }
    // With a fresh checksum, the damage reaches the entries.
    fuzzed += "checksum " + checksum(fuzzed) + '\n';
    if (!refusal(fuzzed).empty()) continue;
    const OwnedTable read = OwnedTable::parse(fuzzed);
    ASSERT_EQ(read.text(), fuzzed);
    for (const int rows : {12, 16, 512}) {
      const TunedPlan* entry = read.table.find(dense(rows));
      ASSERT_TRUE(entry == nullptr || is_legal(entry->plan, dense(rows))) << fuzzed;
      plans_found += entry != nullptr ? 1 : 0;
    }
  }
  EXPECT_GT(plans_found, 100);
}

}  // namespace
}  // namespace octile::detail
