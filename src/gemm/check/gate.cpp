#include "gemm/check/gate.h"

#include <cmath>
#include <string>

namespace octile::detail {
namespace {

std::string activation_names() {
  std::string names;
  for_each_activation([&](EpilogueKind /*kind*/, const Activation& activation) {
    names.append(names.empty() ? "" : ", ").append(activation.name);
  });
  return names;
}

}  // namespace

CheckedGate check_gate(const Checker& check, const Gate& gate) {
  EpilogueKind epilogue = EpilogueKind::kPlain;
  const Activation* found = nullptr;
  for_each_activation([&](EpilogueKind kind, const Activation& activation) {
    if (gate.activation != activation.name) return;
    found = &activation;
    epilogue = kind;
  });
  if (found == nullptr) {
    check.fail("gate's activation is '", gate.activation, "'; it must be one of ",
               activation_names());
  }
  if (!std::isfinite(gate.alpha) || !std::isfinite(gate.beta) || !(gate.limit > 0)) {
    check.fail("gate has alpha = ", gate.alpha, ", beta = ", gate.beta, " and limit = ", gate.limit,
               "; alpha and beta must be finite, and limit positive");
  }
  if (gate.alpha != 1 && !found->takes_alpha) {
    check.fail("gate has alpha = ", gate.alpha, " but ", found->name,
               " takes no alpha; leave it out");
  }
  if (gate.beta != 0 && !found->takes_beta) {
    check.fail("gate has beta = ", gate.beta, " but ", found->name, " takes no beta; leave it out");
  }
  return {epilogue, {gate.alpha * found->alpha, found->cubic, gate.beta, gate.limit}};
}

}  // namespace octile::detail
