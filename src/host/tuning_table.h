// Plans that were measured to be the fastest: which calls each serves, and their form as text.
#pragma once

#include <string>
#include <string_view>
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

/// Whose measurements a table holds. Its numbers mean nothing to another build.
struct TableOwner {
  std::string build;
  std::string device;
};

class TuningTable {
 public:
  /// Throws Error, with the reason, unless `text` is a whole table of `owner`'s.
  static TuningTable parse(std::string_view text, const TableOwner& owner);
  [[nodiscard]] std::string text(const TableOwner& owner) const;

  /// Replaces any entry for the same request.
  void add(const TunedPlan& entry);
  /// Of the entries that cover the request, the nearest in tokens. Its plan is legal. May be null.
  [[nodiscard]] const TunedPlan* find(const PlanRequest& request) const;
  [[nodiscard]] const std::vector<TunedPlan>& entries() const { return entries_; }

 private:
  std::vector<TunedPlan> entries_;
};

}  // namespace octile::detail
