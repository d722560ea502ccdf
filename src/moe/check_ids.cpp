// The opt-in check on the values of a layer's choices.
#include "check/checker.h"
#include "octile/moe.h"

namespace octile {
namespace {

using detail::Checker;

int64_t integer_at(const TensorView& tensor, int64_t offset) {
  return tensor.dtype == DType::kInt64 ? static_cast<const int64_t*>(tensor.data)[offset]
                                       : static_cast<const int*>(tensor.data)[offset];
}

void check_map(Checker& check, const TensorView& map, int experts) {
  check.tensor("expert_map", map, {DType::kInt32});
  check.rank("expert_map", map, 1, 1, "[all experts]");
  for (int64_t id = 0; id < map.size(0); ++id) {
    const int64_t expert = integer_at(map, id * map.stride(0));
    if (expert < -1 || expert >= experts) {
      check.fail("expert_map[", id, "] is ", expert, "; it must be -1 to ", experts - 1);
    }
  }
}

}  // namespace

void check_topk_ids(const TensorView& topk_ids, int experts,
                    const std::optional<TensorView>& expert_map) {
  Checker check("check_routing");
  check.tensor("topk_ids", topk_ids, {DType::kInt32, DType::kInt64});
  check.rank("topk_ids", topk_ids, 2, 2, "[tokens, top_k]");
  if (topk_ids.device.is_cuda()) {
    check.fail("topk_ids is on ", topk_ids.device, "; copy it to the cpu");
  }
  if (experts < 0) check.fail("experts is ", experts, "; it must not be negative");
  if (expert_map) check_map(check, *expert_map, experts);

  const int64_t known = expert_map ? expert_map->size(0) : experts;
  for (int64_t token = 0; token < topk_ids.size(0); ++token) {
    for (int64_t slot = 0; slot < topk_ids.size(1); ++slot) {
      const int64_t id =
          integer_at(topk_ids, token * topk_ids.stride(0) + slot * topk_ids.stride(1));
      if (id < -1 || id >= known) {
        check.fail("topk_ids[", token, ", ", slot, "] is ", id, "; it must be -1 to ", known - 1,
                   expert_map ? ", the last id in expert_map" : "");
      }
    }
  }
}

}  // namespace octile
