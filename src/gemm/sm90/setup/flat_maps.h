// Arranges for flat groups to be read where they lie, should their lengths allow it.
#pragma once

#include "gemm/sm90/setup/kernels.h"
#include "runtime/gpu.h"

namespace octile::detail {

/// Gives `setup` its blank maps, and returns what the GEMM kernel needs to find the finished ones.
/// Where the host can tell that the groups must be copied, it does neither. `padded` describes the
/// copies.
FlatMaps plan_flat_maps(UnflattenParams& setup, const Gpu& gpu, const Descriptors& padded,
                        const Plan& plan);

}  // namespace octile::detail
