// Conversion to and from block-scaled e4m3.
#pragma once

#include <optional>

#include "octile/launch.h"
#include "octile/tensor.h"

namespace octile {

/// For each block, `scale = max(amax, amax_floor) / 448`, but at least 2^-126, and
/// `data = x * (1 / scale)`.
struct QuantizeOptions : LaunchOptions {
  float amax_floor = 0.0F;
  /// Round each scale up to a power of two.
  bool power_of_two = false;
  /// int32 `[G]`, for `x` `[G, max_m, K]`: rows past a group's count are not read.
  /// Only `quantize` takes it.
  std::optional<TensorView> counts;
  /// int32 `[G]` end rows, for `x` `[M, K]`. Only `quantize_with_transpose` takes it.
  std::optional<TensorView> offsets;
  /// Write zeros to the data and scales that no group covers, which are otherwise left alone.
  bool zero_unused = false;
  /// int32 `[rows]`, for `x` `[M, K]`: quantize `x[gather]`, in which an index outside `x` gives
  /// zeros. `offsets` then count those rows. Only `quantize_with_transpose` takes it.
  std::optional<TensorView> gather;
};

/// Quantizes `x` `[..., rows, K]` (BF16, FP16 or FP32, in any strides) into `out`. The shape of
/// `out`'s FP32 scales selects 1x128 or 128x128 blocks.
void quantize(const TensorView& x, const Operand& out, const QuantizeOptions& options = {});

/// Quantizes `x` into `out`, if given, and `x.T` into `transposed`, reading `x` once.
///
/// With `options.offsets`, each group of rows starts a new block of `transposed` and is padded with
/// zeros. `transposed` then has `grouped_capacity(M, G)` columns.
void quantize_with_transpose(const TensorView& x, const std::optional<Operand>& out,
                             const Operand& transposed, const QuantizeOptions& options = {});

/// The most that `rows` rows in `groups` groups can take up when each is padded to whole blocks.
constexpr int64_t grouped_capacity(int64_t rows, int64_t groups) {
  const int64_t occupied = groups < rows ? groups : rows;
  return (rows + occupied * (kScaleBlock - 1)) / kScaleBlock * kScaleBlock;
}

/// `out = data * scales`, as BF16, FP16 or FP32.
void dequantize(const Operand& x, const TensorView& out, const LaunchOptions& options = {});

}  // namespace octile
