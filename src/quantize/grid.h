// The quantizers' kernels give each 128x128 block to one CTA.
#pragma once

#include "check/checker.h"
#include "core/quantized.h"
#include "runtime/gpu.h"

namespace octile::detail {

inline constexpr int kQuantizeThreads = 256;

inline Grid grid_for(const Checker& check, const BlockGrid& blocks) {
  if (blocks.count() > kMaxExtent) {
    check.fail("x has ", blocks.count(), " blocks of 128 x 128, and at most ", kMaxExtent,
               " are supported; split the call");
  }
  return {blocks.count(), kQuantizeThreads};
}

}  // namespace octile::detail
