// Element types.
#pragma once

namespace octile {

enum class DType : int {
  kFloat8E4M3,
  kFloat8E8M0,
  kBFloat16,
  kFloat16,
  kFloat32,
  kInt32,
  // No call accepts the types below. They are listed so that an error can name them.
  kFloat8E5M2,
  kFloat64,
  kInt8,
  kUInt8,
  kInt64,
};

}  // namespace octile
