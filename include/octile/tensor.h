// Non-owning views of the caller's memory.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>

#include "octile/dtype.h"

namespace octile {

/// One scale covers this many elements along K and, for block scales, this many rows.
inline constexpr int kScaleBlock = 128;

inline constexpr int kMaxRank = 8;
/// The largest size of any dimension, and the most rows in all the leading dimensions together.
inline constexpr int64_t kMaxExtent = int64_t{1} << 30;
/// The most experts, or problems in a list.
inline constexpr int kMaxGroups = 1 << 16;

struct Device {
  int index = -1;  ///< A CUDA device's ordinal, or -1 for the CPU.

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {index}; }
  [[nodiscard]] constexpr bool is_cuda() const { return index >= 0; }
  friend constexpr bool operator==(Device, Device) = default;
};

struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  std::array<int64_t, kMaxRank> shape{};
  std::array<int64_t, kMaxRank> strides{};  ///< In elements.

  /// A negative axis counts from the end.
  [[nodiscard]] int64_t size(int axis) const { return shape[axis < 0 ? rank + axis : axis]; }
  [[nodiscard]] int64_t stride(int axis) const { return strides[axis < 0 ? rank + axis : axis]; }
};

/// A view of `data`. Without `strides` it is contiguous and row-major.
TensorView view(const void* data, DType dtype, Device device, std::initializer_list<int64_t> shape,
                std::initializer_list<int64_t> strides = {});

/// Data `[..., rows, K]` and the scales that multiply them. The scales' shape says what they cover:
///
///     [..., rows, ceil(K/128)]            1x128 blocks
///     [..., ceil(rows/128), ceil(K/128)]  128x128 blocks
///     [..., rows, 1]                      whole rows
///     []                                  the whole tensor
///
/// A dimension of size 1 is broadcast. Scales are FP32 or e8m0.
struct Operand {
  TensorView data;
  std::optional<TensorView> scales{};
};

}  // namespace octile
