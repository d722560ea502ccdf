// What the host hands to a GEMM kernel.
#pragma once

#include <cuda.h>

#include "core/plan.h"
#include "core/problem.h"

namespace octile::detail {

/// How one operand is loaded. TMA fills out-of-bounds rows far more slowly than it loads real ones,
/// and a group's padding is not worth loading, so the last few rows come in smaller boxes.
struct OperandMaps {
  static constexpr int kMaxTailBoxes = 4;
  /// Where the last rows are not known in advance. The smallest box that keeps the swizzle.
  static constexpr int kDefaultTailRows = 8;

  CUtensorMap box;
  CUtensorMap tail;
};

struct OperandBoxes {
  int box_rows;
  int tail_rows;
  int group_step;  // 0 if all groups use one matrix, otherwise 1
};

/// One problem's tensors, ready for the kernel.
struct Binding {
  OperandMaps token_maps;
  OperandMaps weight_maps;
  CUtensorMap output_map;
  OperandBoxes token_boxes;
  OperandBoxes weight_boxes;
  Scales token_scales;
  Scales weight_scales;
  Output output;
  int output_group_step;
  bool has_output_map;

  /// Copies all that the kernel takes from a problem as it is.
  OCTILE_PORTABLE void describe(const Problem& problem) {
    token_boxes.group_step = problem.tokens.group_stride != 0 ? 1 : 0;
    weight_boxes.group_step = problem.weights.group_stride != 0 ? 1 : 0;
    output_group_step = problem.output.values.group_stride != 0 ? 1 : 0;
    token_scales = problem.token_scales;
    weight_scales = problem.weight_scales;
    output = problem.output;
  }
};

struct GemmParams {
  Binding binding;
  const Binding* list;  // one for each group, in place of `binding`
  Groups groups;
  Plan plan;
  SharedLayout shared;
  bool constant_weights;
};

}  // namespace octile::detail
