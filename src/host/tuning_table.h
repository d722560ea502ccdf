// Plans that were measured to be the fastest: which calls each serves, and their form as text.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "host/planner.h"

namespace octile::detail {

/// 16 hexadecimal digits. It detects damage, not forgery.
std::string checksum(std::string_view bytes);

struct TunedPlan {
  PlanRequest request;  // its hardware does not count
  Plan plan;
  /// The checksum of a kernel that is specialized for this entry. Empty if there is none.
  std::string cubin;
};

/// Whose measurements a table holds. Its plans mean nothing to another build, but its requests do.
struct TableOwner {
  std::string build;
  std::string device;

  friend bool operator==(const TableOwner&, const TableOwner&) = default;
};

class TuningTable {
 public:
  TuningTable() = default;
  explicit TuningTable(std::vector<TunedPlan> entries) : entries_(std::move(entries)) {}

  /// Replaces any entry for the same request.
  void add(const TunedPlan& entry);
  /// Of the entries that cover the request, the nearest in tokens. Its plan is legal. May be null.
  [[nodiscard]] const TunedPlan* find(const PlanRequest& request) const;
  [[nodiscard]] const std::vector<TunedPlan>& entries() const { return entries_; }

 private:
  std::vector<TunedPlan> entries_;
};

/// What a file holds.
struct OwnedTable {
  TableOwner owner;
  TuningTable table;

  /// Throws Error, with the reason, unless `text` is a whole table. It may have been saved on
  /// Windows, with a byte-order mark or with CRLF.
  static OwnedTable parse(std::string text);
  [[nodiscard]] std::string text() const;
};

}  // namespace octile::detail
