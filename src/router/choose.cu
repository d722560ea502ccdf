// moe_choose on a GPU. A warp takes a token, and each lane keeps every 32nd expert in registers.
//
// With few tokens the time is that of one warp's chain of instructions. So branches stay outside
// the loops over a lane's experts, whose steps can then overlap.
#include <array>
#include <bit>

#include "router/choosing.h"
#include "runtime/gpu.h"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kWarps = 4;
constexpr int kLeastPerLane = 2;

/// What would otherwise take the kernel a division.
struct GroupLayout {
  static constexpr int kShift = 22;
  static_assert(kMaxRouterExperts * kMaxRouterExperts <= 1 << kShift, "group_of is exact");
  static_assert(kMaxRouterGroups <= kWarpSize, "each group has a lane");

  int lane_shift = 0;  // a group has 2^lane_shift lanes
  int experts_per_lane = 0;
  unsigned reciprocal = 0;

  explicit GroupLayout(const Choosing& job) {
    if (job.groups == 1) return;
    lane_shift = std::countr_zero(kWarpSize / std::bit_ceil(static_cast<unsigned>(job.groups)));
    experts_per_lane = ceil_div(job.group_size, 1 << lane_shift);
    reciprocal = ceil_div(1U << kShift, static_cast<unsigned>(job.group_size));
  }

  [[nodiscard]] OCTILE_DEVICE unsigned group_of(int expert) const {
    return expert * reciprocal >> kShift;
  }
};

struct ChooseParams {
  Choosing job;
  GroupLayout groups;
};

OCTILE_DEVICE int own_expert(int i) { return i * kWarpSize + lane_index(); }

/// A lane's part of a row. It is converted only when asked, so that two rows can be in flight.
template <int kPerLane>
class RowPart {
 public:
  /// What lies past `count` is zero.
  OCTILE_DEVICE RowPart(const Matrix& matrix, int row, int count) : dtype_(matrix.dtype) {
    dtype_ == DType::kFloat32 ? load<uint32_t>(matrix, row, count)
                              : load<uint16_t>(matrix, row, count);
  }

  OCTILE_DEVICE void unpack(float (&values)[kPerLane]) const {
    const int shift = dtype_ == DType::kBFloat16 ? 16 : 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float half = __half2float(__ushort_as_half(static_cast<uint16_t>(bits_[i])));
      values[i] = dtype_ == DType::kFloat16 ? half : __uint_as_float(bits_[i] << shift);
    }
  }

 private:
  template <class Element>
  OCTILE_DEVICE void load(const Matrix& matrix, int row, int count) {
    const Element* source =
        static_cast<const Element*>(matrix.data) + matrix.offset(0, row, lane_index());
#pragma unroll
    for (int i = 0; i < kPerLane; ++i, source += kWarpSize * matrix.col_stride) {
      if (own_expert(i) < count) bits_[i] = *source;
    }
  }

  DType dtype_;
  uint32_t bits_[kPerLane] = {};
};

/// Every lane gets the same bits.
OCTILE_DEVICE float total_over_lanes(float value) {
#pragma unroll
  for (int half = kWarpSize / 2; half > 0; half /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, half);
  }
  return value;
}

struct Candidate {
  Rank rank;
  int expert;
};

/// The first of the lane's best, by a tournament, which is shorter than a scan.
template <int kCount, int kFirst = 0>
OCTILE_DEVICE Candidate best_in_lane(const Rank* ranks) {
  if constexpr (kCount == 1) {
    return {ranks[kFirst], own_expert(kFirst)};
  } else {
    const Candidate low = best_in_lane<kCount / 2, kFirst>(ranks);
    const Candidate high = best_in_lane<kCount / 2, kFirst + kCount / 2>(ranks);
    return {greater(low.rank, high.rank), high.rank > low.rank ? high.expert : low.expert};
  }
}

/// What a softmax needs to know of the whole row.
struct RowSummary {
  float largest = 0.0F;
  float total = 1.0F;
};

template <int kPerLane>
OCTILE_DEVICE RowSummary rank_experts(const Choosing& job, int token, Rank (&ranks)[kPerLane]) {
  const RowPart<kPerLane> logits(job.logits, token, job.experts);
  const RowPart<kPerLane> bias(job.bias, 0, job.bias.data != nullptr ? job.experts : 0);
  float values[kPerLane];
  const auto rank_values = [&] {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const Rank rank = rank_of(values[i]);
      ranks[i] = own_expert(i) < job.experts ? rank : kUnranked;
    }
  };
  logits.unpack(values);

  RowSummary row;
  if (job.is_softmax || !job.ranks_scores()) rank_values();
  if (job.is_softmax) {
    row.largest = value_of(__reduce_max_sync(kAllLanes, best_in_lane<kPerLane>(ranks).rank));
    if (job.renormalizes && !job.ranks_scores()) return row;
    float sum = 0.0F;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      values[i] = softmax_term(values[i], row.largest);
      sum += own_expert(i) < job.experts ? values[i] : 0.0F;
    }
    row.total = total_over_lanes(sum);
  } else if (job.ranks_scores()) {
#pragma unroll
    for (float& value : values) value = sigmoid(value);
  }
  if (!job.ranks_scores()) return row;

  float biases[kPerLane];
  bias.unpack(biases);
  const float share = 1.0F / row.total;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) values[i] = values[i] * share + biases[i];
  rank_values();
  return row;
}

/// A gap after every 32 experts spreads the groups over the banks.
OCTILE_PORTABLE constexpr unsigned padded(unsigned expert) { return expert + expert / kWarpSize; }

/// Groups have any size, so the ranks change lanes through `exchange` to bring each one together.
template <int kPerLane>
OCTILE_DEVICE void keep_best_groups(const Choosing& job, const GroupLayout& layout,
                                    uint32_t* exchange, Rank (&ranks)[kPerLane]) {
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) exchange[padded(own_expert(i))] = ranks[i];
  __syncwarp();  // the ranks are written
  const int group = lane_index() >> layout.lane_shift;
  const int part = lane_index() - (group << layout.lane_shift);
  const int begin = group * job.group_size + part * layout.experts_per_lane;
  const int end = lesser((group + 1) * job.group_size, job.experts);
  BestTwo best;
#pragma unroll 8
  for (int i = 0; i < layout.experts_per_lane; ++i) {
    best.add(begin + i < end ? exchange[padded(begin + i)] : kUnranked);
  }
  for (int step = 1; step < 1 << layout.lane_shift; step *= 2) {
    const BestTwo other{__shfl_xor_sync(kAllLanes, best.first, step),
                        __shfl_xor_sync(kAllLanes, best.second, step)};
    best.add(other.first);
    best.add(other.second);
  }

  const Rank own = job.group_rank(best);
  int ahead = 0;
#pragma unroll 8
  for (int other = 0; other < job.groups; ++other) {
    const Rank rank = __shfl_sync(kAllLanes, own, other << layout.lane_shift);
    ahead += rank > own || (rank == own && other < group);
  }
  // A bit for a group that does not exist can keep only experts that do not.
  const unsigned kept = WarpLanes::union_of(ahead < job.top_groups ? 1U << group : 0U);
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if ((kept >> layout.group_of(own_expert(i)) % kWarpSize & 1) == 0) ranks[i] = kUnranked;
  }
  __syncwarp();  // the ranks are read, so `exchange` is free
}

/// Lane `slot % 32` writes `chosen[slot]`.
template <int kPerLane>
OCTILE_DEVICE void take_best(int top_k, Rank (&ranks)[kPerLane], uint32_t* chosen) {
#pragma unroll 1
  for (int slot = 0; slot < top_k; ++slot) {
    const Candidate own = best_in_lane<kPerLane>(ranks);
    const Rank best = __reduce_max_sync(kAllLanes, own.rank);
    const int expert =
        __reduce_min_sync(kAllLanes, own.rank == best ? own.expert : int{kMaxRouterExperts});
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (own_expert(i) == expert) ranks[i] = kUnranked;
    }
    if (lane_index() == slot % kWarpSize) chosen[slot] = expert;
  }
}

/// Scoring the few chosen experts again is quicker than finding their scores in other lanes.
OCTILE_DEVICE void store_choices(const Choosing& job, int token, RowSummary row,
                                 const uint32_t* chosen) {
  const auto term_of = [&](int slot) {
    return slot < job.top_k ? job.term(token, static_cast<int>(chosen[slot]), row.largest) : 0.0F;
  };
  const float first_term = term_of(lane_index());
  float divisor = row.total;
  if (job.renormalizes) {
    float sum = first_term;
#pragma unroll 1
    for (int slot = kWarpSize + lane_index(); slot < job.top_k; slot += kWarpSize) {
      sum += term_of(slot);
    }
    divisor = Choosing::renormalizer(total_over_lanes(sum));
  }
#pragma unroll 1
  for (int slot = lane_index(); slot < job.top_k; slot += kWarpSize) {
    const float term = slot < kWarpSize ? first_term : term_of(slot);
    job.store(token, slot, static_cast<int>(chosen[slot]), term / divisor * job.scale);
  }
}

template <int kPerLane>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    choose_kernel(const __grid_constant__ ChooseParams params, bool pdl) {
  __shared__ uint32_t exchanges[kWarps][padded(kPerLane * kWarpSize)];
  const Choosing& job = params.job;
  const int warp = warp_index();
  const int token = static_cast<int>(blockIdx.x) * kWarps + warp;
  // A layer's bias has long left L2, while the logits are fresh.
  if (const int expert = lane_index() * kPerLane;
      job.bias.data != nullptr && expert < job.experts) {
    prefetch_to_l2(static_cast<const uint8_t*>(job.bias.data) +
                   job.bias.offset(0, 0, expert) * element_bytes(job.bias.dtype));
  }
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  if (token >= job.tokens) return;

  Rank ranks[kPerLane];
  const RowSummary row = rank_experts(job, token, ranks);
  if (job.groups > 1) keep_best_groups(job, params.groups, exchanges[warp], ranks);
  take_best(job.top_k, ranks, exchanges[warp]);
  store_choices(job, token, row, exchanges[warp]);
#pragma unroll 1
  for (int i = lane_index(); i < job.shared_experts; i += kWarpSize) job.store_shared(token, i);
}

/// Each takes twice the experts of the one before.
const std::array<Kernel<ChooseParams>, 6> kKernels{
    register_kernel(choose_kernel<kLeastPerLane>),
    register_kernel(choose_kernel<4>),
    register_kernel(choose_kernel<8>),
    register_kernel(choose_kernel<16>),
    register_kernel(choose_kernel<32>),
    register_kernel(choose_kernel<kMaxRouterExperts / kWarpSize>)};

}  // namespace

void choose_on_gpu(const Choosing& job, int device, const LaunchOptions& options) {
  int index = 0;
  while (kLeastPerLane * kWarpSize << index < job.experts) ++index;
  Gpu(device).launch(kKernels.at(index), {ceil_div(job.tokens, kWarps), kWarps * kWarpSize},
                     ChooseParams{job, GroupLayout(job)}, options);
}

}  // namespace octile::detail
