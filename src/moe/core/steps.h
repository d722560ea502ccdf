// The steps before and after an expert layer's products, validated. A choice is one entry of the
// top-k ids, and choices are numbered token by token.
#pragma once

#include "core/quantized.h"

namespace octile::detail {

/// The router's top-k ids: which expert each choice names.
struct TopkIds {
  Matrix ids;  // int32 or int64
  int tokens = 0;
  int top_k = 0;
  int experts = 0;
  Matrix map;  // a row of int32, if `has_map`
  int map_size = 0;
  bool has_map = false;

  [[nodiscard]] OCTILE_PORTABLE int count() const { return tokens * top_k; }

  /// -1 for a choice that is dropped or does not exist.
  [[nodiscard]] OCTILE_PORTABLE int expert(int choice) const {
    if (choice >= count()) return -1;
    const bool is_flat = ids.row_stride == top_k * ids.col_stride;
    const int64_t at =
        is_flat ? choice * ids.col_stride : ids.offset(0, choice / top_k, choice % top_k);
    int64_t id = ids.dtype == DType::kInt64 ? static_cast<const int64_t*>(ids.data)[at]
                                            : static_cast<const int*>(ids.data)[at];
    if (has_map) {
      id = 0 <= id && id < map_size ? static_cast<const int*>(map.data)[id * map.col_stride] : -1;
    }
    return 0 <= id && id < experts ? static_cast<int>(id) : -1;
  }
};

/// Gives each choice a row: by expert, and within an expert by the choice's number.
struct Sorting {
  TopkIds topk;
  int* offsets = nullptr;  // each expert's end row
  int* rows = nullptr;     // each choice's, or -1
  int* tokens = nullptr;   // if wanted: each row's, or -1
};

/// Sorts, and copies each token to its choices' rows as e4m3.
struct TokenRouting {
  Sorting sorting;
  int hidden = 0;
  QuantizedMatrix input;  // its scales count only if its data are e4m3
  QuantizedMatrix output;
  ScaleRule rule;
  bool zero_unused = false;

  [[nodiscard]] OCTILE_PORTABLE bool quantizes() const {
    return input.data.dtype != DType::kFloat8E4M3;
  }

  OCTILE_PORTABLE void zero_block(int row, int k_block, int thread, int threads) const {
    output.zero(0, {row, row + 1}, k_block, hidden - k_block * kBlock, thread, threads);
  }
};

/// Adds up each token's rows.
struct Combination {
  int tokens = 0;
  int top_k = 0;
  int hidden = 0;
  Matrix input;
  int input_rows = 0;
  const int* rows = nullptr;
  Matrix weights;
  Matrix residual;  // or no data
  Matrix output;

  /// -1 for a choice that is left out or does not exist.
  [[nodiscard]] OCTILE_PORTABLE int row(int token, int slot) const {
    const int row = slot < top_k ? rows[token * top_k + slot] : -1;
    return 0 <= row && row < input_rows ? row : -1;
  }
};

}  // namespace octile::detail
