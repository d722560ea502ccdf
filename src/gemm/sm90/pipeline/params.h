// What the host hands to a GEMM kernel.
#pragma once

#include <cuda.h>

#include "gemm/core/first_round.h"
#include "gemm/core/plan.h"
#include "gemm/core/problem.h"

namespace octile::detail {

/// The heights of the boxes in which an operand can be loaded, each with a tensor map of its own.
///
/// A tile takes the lowest box that covers its rows. One full-height box would be simpler, but a
/// group's padding is not worth loading, and TMA fills rows beyond a tensor's end far more slowly
/// than it loads real ones.
template <int kCapacity>
struct BoxHeights {
  static constexpr int kUnused = 1 << 16;

  int box_rows[kCapacity];  // ascending, and then kUnused
  int count;                // of them that are in use
  int group_step;           // 0 if all groups use one matrix, otherwise 1

  /// `most` is how many can be in use.
  [[nodiscard]] OCTILE_PORTABLE int lowest_covering(int rows, int most) const {
    int too_low = 0;
    for (int box = 0; box < most - 1; ++box) too_low += box_rows[box] < rows ? 1 : 0;
    return too_low;
  }
};

/// Scales, with their strides worked out in bytes.
struct ScaleSource {
  const void* data;
  int64_t group_bytes;
  int64_t row_bytes;
  int64_t bytes_per_128_rows;
  int64_t block_bytes;
  int row_shift;
  bool is_e8m0;
  bool has_vectors;  // whether four K blocks can be read as one aligned float4

  OCTILE_PORTABLE static ScaleSource of(const Scales& scales, int k_blocks) {
    const Matrix& values = scales.values;
    const int bytes = element_bytes(values.dtype);
    const bool is_e8m0 = values.dtype == DType::kFloat8E8M0;
    return {
        values.data,
        values.group_stride * bytes,
        values.row_stride * bytes,
        values.row_stride * bytes * (kBlock >> scales.row_shift),
        values.col_stride * bytes,
        scales.row_shift,
        is_e8m0,
        values.data == nullptr || (!is_e8m0 && values.has_aligned_rows(16) && k_blocks % 4 == 0)};
  }
};

/// One problem's tensors, described for the kernel. CUDA 12 aligns a map less than CUDA 13 does,
/// and a specialized kernel may come from another version than the library.
struct alignas(128) Descriptors {
  static constexpr int kTokenBoxes = 8;
  static constexpr int kKnownTokenBoxes = 3;  // where the host knows the rows
  static constexpr int kWeightBoxes = 2;

  CUtensorMap token_maps[kTokenBoxes];
  CUtensorMap weight_maps[kWeightBoxes];
  CUtensorMap output_map;
  BoxHeights<kTokenBoxes> token_boxes;
  BoxHeights<kWeightBoxes> weight_boxes;
  ScaleSource token_scales;
  ScaleSource weight_scales;
  Output output;
  int output_group_step;
  bool streams_output;  // whether it is marked as the first to leave L2
  bool has_output_map;
  bool is_plain_bf16;  // with nothing to apply or add: the commonest case, decided in advance
  bool adds_in_registers;

  /// Copies all that the kernel takes from a problem as it is.
  OCTILE_PORTABLE void describe(const Problem& problem, bool stores_by_tma) {
    token_boxes.group_step = problem.tokens.group_stride != 0 ? 1 : 0;
    weight_boxes.group_step = problem.weights.group_stride != 0 ? 1 : 0;
    output_group_step = problem.output.values.group_stride != 0 ? 1 : 0;
    token_scales = ScaleSource::of(problem.token_scales, problem.extent().k_blocks);
    weight_scales = ScaleSource::of(problem.weight_scales, problem.extent().k_blocks);
    output = problem.output;
    has_output_map = stores_by_tma;
    streams_output = false;
    is_plain_bf16 = output.values.dtype == DType::kBFloat16 && !output.changes_sums() &&
                    !output.adds() && output.head_gap == 0;
    adds_in_registers = stores_by_tma && output.adds() && element_bytes(output.addend().dtype) == 2;
  }
};

/// Where the maps of flat groups will be, if their lengths suit TMA: for each group in turn, one
/// for each of the operand's box heights. Null if the groups are sure to be copied.
struct FlatMaps {
  const CUtensorMap* tokens;
  const CUtensorMap* weights;
  int total_k;
};

/// Only the kernels of weight gradients do, so that the others' loaders pay nothing for it.
constexpr bool reads_flat_groups(const KernelShape& shape) {
  return (shape.layout == Layout::kOuter || shape.layout == Layout::kPerRow) && !shape.is_list &&
         shape.epilogue == EpilogueKind::kPlain;
}

/// How fast a CTA asks for its first weights. Faster than memory delivers them, they would queue,
/// and hold up every load that the previous kernel or this one is waiting for.
struct PrefetchPace {
  int first_blocks;  // at once
  int block_cycles;  // for each further one
};

/// For the kernels that read them without TMA: to quantize them, or to gather them.
struct TokenRows {
  Matrix values;
  int k;
  ScaleRule rule;
  RowGather gather;

  [[nodiscard]] bool can_be_quantized_in_kernel() const {
    return element_bytes(values.dtype) == 2 && values.has_aligned_vec8s() && k % kVecSize == 0;
  }
};

struct GemmParams {
  Descriptors descriptors;
  // What a CTA needs to start lies together, since each line of parameters costs it a cache miss.
  Plan plan;
  SharedLayout shared;
  PrefetchPace pace;
  // These may be read before the previous kernel has finished.
  bool constant_weights;
  bool constant_routing;
  /// For routed groups it is a guess, which serves only to prefetch.
  FirstRound first_round;
  Groups groups;
  const Descriptors* list;  // one for each group, in place of `descriptors`
  ActivationParams activation;
  FlatMaps flat_maps;
  TokenRows token_rows;
};

}  // namespace octile::detail
