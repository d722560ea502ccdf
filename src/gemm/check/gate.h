// Finds the epilogue that a Gate names, and checks its settings.
#pragma once

#include "check/checker.h"
#include "gemm/epilogue/kinds.h"
#include "octile/gemm.h"

namespace octile::detail {

struct CheckedGate {
  EpilogueKind epilogue;
  ActivationParams params;
};

CheckedGate check_gate(const Checker& check, const Gate& gate);

}  // namespace octile::detail
