// Turns a problem and its plan into kernel launches.
#pragma once

#include <optional>

#include "runtime/gpu.h"
#include "runtime/scratch.h"
#include "gemm/sm90/setup/kernels.h"
#include "octile/gemm.h"

namespace octile::detail {

/// The largest useful grid for a kernel that only copies.
int copy_ctas(const Gpu& gpu, const ExecutionOptions& options);

/// The copies that a problem's operands need before TMA can load them.
struct Repacks {
  std::optional<RepackParams> tokens;
  std::optional<RepackParams> weights;

  /// Points `problem` at the copies.
  Repacks(Problem& problem, int groups, Scratch& scratch);
  void launch(const Gpu& gpu, const ExecutionOptions& options) const;
};

/// Whether the epilogue may store this output through TMA.
bool suits_tma_store(const Problem& problem, const KernelShape& shape);

/// Sets `output.vectorized`, once the output's address is final.
void note_alignment(Output& output);

/// `rows_are_known` says that every group has exactly the problem's rows.
/// `binding` starts as zeros.
void bind(Binding& binding, const Gpu& gpu, const Problem& problem, int groups, const Plan& plan,
          bool rows_are_known);

/// `params` needs its binding or list, its groups and its plan.
void launch_gemm(const Gpu& gpu, GemmParams& params, const LaunchOptions& options,
                 const void* specialized = nullptr);

}  // namespace octile::detail
