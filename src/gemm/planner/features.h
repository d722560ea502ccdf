// The inputs of the network in correction.h.
#pragma once

#include <array>

#include "gemm/planner/cost_model.h"

namespace octile::detail {

/// A number between 0 and about 1 that describes a plan or what limits it. Sizes level off, so that
/// problems far beyond those that were timed still look familiar.
struct Feature {
  const char* name;
  float value;

  Feature(const char* name, double value) : name(name), value(static_cast<float>(value)) {}
  Feature(const char* name, bool is_true) : name(name), value(is_true ? 1 : 0) {}
};

using Features = std::array<Feature, 70>;

Features features_of(const Plan& plan, const PlanRequest& request, const Estimate& estimate);

}  // namespace octile::detail
