#include "gemm/check/routing.h"

#include <algorithm>
#include <utility>

#include "core/portable.h"
#include "octile/gemm.h"

namespace octile {

void check_routing(const Routing& routing, int groups, int64_t rows) {
  using Kind = Routing::Kind;
  detail::Checker check("check_routing");
  const TensorView& values = routing.values;
  const char* name = routing.kind == Kind::kOffsets   ? "offsets"
                     : routing.kind == Kind::kIndices ? "indices"
                                                      : "counts";
  const bool per_row = routing.kind == Kind::kIndices;
  check.routing(name, values, per_row ? rows : groups,
                per_row ? "one for each row" : "one for each group");
  if (values.device.is_cuda()) check.fail(name, " is on ", values.device, "; copy it to the cpu");

  int64_t least = per_row ? -1 : 0;
  const int64_t most = per_row ? groups - 1 : rows;
  for (int64_t i = 0; i < values.size(0); ++i) {
    const int value = static_cast<const int*>(values.data)[i * values.stride(0)];
    if (value < least || value > most) {
      check.fail(name, "[", i, "] is ", value, "; it must be ", least, " to ", most);
    }
    if (routing.kind != Kind::kOffsets) continue;
    const int64_t start = detail::round_up(least, std::max(routing.alignment, 1));
    if (least < value && value < start) {
      check.fail(name, "[", i, "] is ", value, ", but with alignment ", routing.alignment,
                 " that group starts at ", start);
    }
    least = value;
  }
}

void check_gather(const TensorView& gather, int64_t tokens) {
  detail::Checker check("check_routing");
  check.rank("gather", gather, 1, 1, "[M]");
  check.routing("gather", gather, gather.size(0), "a row of a for each row");
  if (gather.device.is_cuda()) check.fail("gather is on ", gather.device, "; copy it to the cpu");
  for (int64_t i = 0; i < gather.size(0); ++i) {
    const int value = static_cast<const int*>(gather.data)[i * gather.stride(0)];
    if (value < -1 || value >= tokens) {
      check.fail("gather[", i, "] is ", value, "; it must be -1 to ", tokens - 1);
    }
  }
}

void check_wgrad_offsets(const TensorView& offsets, int64_t k) {
  const detail::Checker check("check_routing");
  check.rank("offsets", offsets, 1, 1, "[G]");
  check_routing({.values = offsets}, check.group_count("offsets", offsets.size(0)), k);
  detail::check_padded_groups_fit(check, offsets, k);
}

void detail::check_padded_groups_fit(const Checker& check, const TensorView& offsets, int64_t k) {
  int64_t padded = 0;
  for (int64_t i = 0, begin = 0; i < offsets.size(0); ++i) {
    const int end = static_cast<const int*>(offsets.data)[i * offsets.stride(0)];
    if (end < begin || end > k) return;
    padded += round_up(end - std::exchange(begin, end), kBlock);
  }
  if (padded > k) {
    check.fail("the padded groups reach to ", padded, " but K = ", k,
               "; make a and b with quantize_transposed(x, offsets=offsets)");
  }
}

}  // namespace octile
