// Describes a problem's tensors to TMA, in the boxes that a plan needs.
#pragma once

#include "gemm/sm90/pipeline/params.h"
#include "runtime/gpu.h"

namespace octile::detail {

/// Whether the epilogue may store this output through TMA.
bool suits_tma_store(const Problem& problem, const KernelShape& shape);

/// Sets `output.vectorized`, once the output's address is final.
void note_alignment(Output& output);

/// Only the weights' maps and boxes. K must not be 0.
void encode_weights(Descriptors& descriptors, const Gpu& gpu, const Problem& problem, int groups,
                    const Plan& plan);

/// `descriptors` starts as zeros. `rows_are_known` says that every group has exactly the problem's
/// rows.
void encode_descriptors(Descriptors& descriptors, const Gpu& gpu, const Problem& problem,
                        int groups, const Plan& plan, bool rows_are_known);

}  // namespace octile::detail
