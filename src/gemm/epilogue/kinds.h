// The kinds of epilogue. Each is a type, in a file of its own, with
//
//     kName         for descriptions of kernels and plans
//     kParts        how many rows of weights go into an output column: 1, or 2 for gate and up
//     kActivations  the values of `Gate::activation` that select it
//     apply         turns `kParts` runs of `kCount` sums into `kCount` outputs, in the first run
//
// `apply` runs after the bias, on a thread's registers or on the CPU. `Math` has the two functions
// that those compute differently: `exp2` and `reciprocal`. The kernels, the planner and the checks
// all follow `Epilogues`.
#pragma once

#include "gemm/epilogue/gated.h"
#include "gemm/epilogue/squared_relu.h"

namespace octile::detail {

/// No activation.
struct Plain {
  static constexpr const char* kName = "plain";
  static constexpr int kParts = 1;

  template <class Math, int kCount>
  OCTILE_PORTABLE static void apply(const ActivationParams& /*params*/, float* /*sums*/) {}
};

/// A position in `Epilogues`.
enum class EpilogueKind : int { kPlain = 0 };

template <class First, class... Rest>
struct EpilogueList {
  static constexpr int kCount = 1 + sizeof...(Rest);

  /// Returns `visit(Epilogue{})`, for the type at a position.
  template <class Visit>
  OCTILE_PORTABLE static constexpr auto with(EpilogueKind kind, Visit visit) {
    if constexpr (kCount > 1) {
      const int position = static_cast<int>(kind);
      if (position > 0) return EpilogueList<Rest...>::with(EpilogueKind{position - 1}, visit);
    }
    return visit(First{});
  }

  template <int kPosition>
  OCTILE_PORTABLE static constexpr auto at() {
    if constexpr (kPosition == 0) {
      return First{};
    } else {
      return EpilogueList<Rest...>::template at<kPosition - 1>();
    }
  }
};

/// Tuning tables store the positions, so a new kind goes at the end.
using Epilogues = EpilogueList<Plain, Gated, SquaredRelu>;

template <EpilogueKind kKind>
using EpilogueOf = decltype(Epilogues::at<static_cast<int>(kKind)>());

OCTILE_PORTABLE constexpr int parts_of(EpilogueKind kind) {
  return Epilogues::with(kind, [](auto epilogue) { return epilogue.kParts; });
}

constexpr const char* name_of(EpilogueKind kind) {
  return Epilogues::with(kind, [](auto epilogue) { return epilogue.kName; });
}

/// Calls `visit(kind, activation)` for every activation there is.
template <class Visit>
void for_each_activation(Visit visit) {
  for (int position = 0; position < Epilogues::kCount; ++position) {
    Epilogues::with(EpilogueKind{position}, [&]<class Epilogue>(Epilogue /*epilogue*/) {
      if constexpr (requires { Epilogue::kActivations; }) {
        for (const Activation& each : Epilogue::kActivations) visit(EpilogueKind{position}, each);
      }
    });
  }
}

}  // namespace octile::detail
