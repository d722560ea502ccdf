// The kinds of epilogue. Each is a type with
//
//     kName     for descriptions of kernels and plans
//     kParts    how many rows of weights go into an output column
//     apply     turns `kParts` runs of `kCount` sums into `kCount` outputs, in place of the first
//
// `apply` runs after the bias, on a thread's registers or on the CPU. `Math` supplies the functions
// that the two compute differently.
#pragma once

#include "core/epilogue/gated.h"
#include "core/epilogue/squared_relu.h"

namespace octile::detail {

/// No activation.
struct Plain {
  static constexpr const char* kName = "plain";
  static constexpr int kParts = 1;

  template <class Math, int kCount>
  OCTILE_PORTABLE static void apply(const ActivationParams& /*params*/, float* /*sums*/) {}
};

/// Tuning tables store these numbers, so new kinds go at the end.
enum class EpilogueKind : int { kPlain, kGated, kSquaredRelu };

/// Returns `visit(Kind{})`, for the type of `kind`. With a constant, only that one is compiled.
template <class Visit>
OCTILE_PORTABLE constexpr auto with_epilogue(EpilogueKind kind, Visit visit) {
  switch (kind) {
    case EpilogueKind::kGated: return visit(Gated{});
    case EpilogueKind::kSquaredRelu: return visit(SquaredRelu{});
    default: return visit(Plain{});
  }
}

OCTILE_PORTABLE constexpr int parts_of(EpilogueKind kind) {
  return with_epilogue(kind, [](auto epilogue) { return epilogue.kParts; });
}

}  // namespace octile::detail
