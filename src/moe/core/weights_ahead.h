// Experts' weights that a kernel asks L2 for, to keep memory busy until their product starts.
#pragma once

#include "gemm/core/problem.h"

namespace octile::detail {

/// Each expert's matrix as one stretch of memory, cut into chunks.
struct WeightsAhead {
  const uint8_t* data = nullptr;
  int64_t expert_stride = 0;
  int bytes = 0;  // from the start of each expert
  int chunk_bytes = 0;

  /// For up to `most_bytes` of an expert. It has no bytes if the rows have gaps between them.
  static WeightsAhead of(const Problem& problem, int64_t most_bytes, int chunks) {
    constexpr int kLineBytes = 128;
    const Matrix& weights = problem.weights;
    if (weights.row_stride != problem.k || !weights.has_aligned_rows(16)) return {};
    const auto bytes = static_cast<int>(
        lesser(int64_t{problem.weight_rows()} * problem.k, most_bytes / kLineBytes * kLineBytes));
    return {static_cast<const uint8_t*>(weights.data), weights.group_stride, bytes,
            round_up(ceil_div(bytes, chunks), kLineBytes)};
  }

  /// Calls `ask(address, bytes)`, unless the chunk is empty.
  template <class Ask>
  OCTILE_PORTABLE void with_chunk(int expert, int chunk, Ask ask) const {
    const int begin = chunk * chunk_bytes;
    if (begin < bytes)
      ask(data + expert * expert_stride + begin, lesser(chunk_bytes, bytes - begin));
  }
};

}  // namespace octile::detail
