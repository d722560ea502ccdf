// The planner's answer: which kernel runs a problem, and how.
#pragma once

#include "gemm/core/shared_memory.h"

namespace octile::detail {

struct Plan {
  int kernel = 0;  // an index into kKernels
  ClusterShape cluster;
  int clusters = 1;  // in the grid
  int stages = 2;
  OutputBuffer output_buffer = OutputBuffer::kOneSlot;
  int band = 1;
  /// K blocks of weights to ask L2 for while the stream's previous kernel is finishing.
  int prefetch_blocks = 0;
  /// The next kernel may start once a CTA has this few K blocks left to ask for.
  int handover_blocks = 0;
  /// A tile with no more rows than this marks its weights as the first to leave L2.
  int streaming_rows = 0;
  /// L2 fetches the next K block along with each one: better for DRAM, but it starts more slowly.
  bool fetch_ahead = true;

  [[nodiscard]] const KernelShape& shape() const { return kKernels[kernel]; }
  [[nodiscard]] Tiling tiling() const { return {shape().tile(), cluster, band}; }
  [[nodiscard]] constexpr SharedLayout shared() const {
    return shared_layout(kernel, stages, output_buffer, cluster.k_splits);
  }
  friend bool operator==(const Plan&, const Plan&) = default;
};

}  // namespace octile::detail
