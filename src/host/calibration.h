// The cost model's constants, fitted to timings of every candidate plan on an H100 SXM. The fit
// aims at ranking plans well, so they are only roughly the physical quantities that they name.
#pragma once

namespace octile::detail::calibration {

// Microseconds for one K block.
inline constexpr double kTensorUs = 0.208;  // for a 128x128 tile
inline constexpr double kStepUs = 0.0903;  // for a warpgroup's round of wait, wgmma and FMAs
inline constexpr double kStepUsPerWidth = 0.0502;  // per 128 columns
inline constexpr double kIngestUs = 0.193;  // for an SM to take in 256 rows
inline constexpr double kL2Us = 0.322;  // for L2 to send every SM 256 rows
inline constexpr double kMathEnergyUs = 0.0901;  // of the power budget, for a 128x128 tile on every SM
inline constexpr double kLoadEnergyUs = 0.109;  // likewise, for 256 rows

// What a scale for each column adds to those.
inline constexpr double kColumnScaleTensorShare = 1.3;
inline constexpr double kColumnScaleStepUs = 0.0486;
inline constexpr double kColumnScaleEnergyShare = 0.721;

// The share of an operand's requests that multicast saves.
inline constexpr double kSharedTokensSaving = 0.449;
inline constexpr double kSharedWeightsSaving = 0.118;

// The time that a load takes, and the stages that hide it.
inline constexpr double kLoadLatencyUs = 0.319;
inline constexpr double kColdWeightsLatencyUs = 0.278;
inline constexpr double kHeavyWritesLatencyUs = 0.445;
inline constexpr double kMulticastLatencyShare = 0.1;
inline constexpr double kStagesInUse = 0.346;

// Microseconds between tiles, and for each 128 columns of a warp's output.
inline constexpr double kTileUs = 0.615;
inline constexpr double kOutputUs = 0.322;
inline constexpr double kOneSlotOutputUs = 0.223;
inline constexpr double kLaneOutputUs = 2.83;
inline constexpr double kLastOutputShare = 1.01;

// Memory.
inline constexpr double kUsPerMegabyte = 0.273;
inline constexpr double kMegabytesInFlight = 0.1;  // with this many, bandwidth is halved
inline constexpr double kRereadShare = 0.315;  // of the weights, for each further row of tiles
inline constexpr double kDriftShare = 0.0972;  // the same, as unequal groups' tiles drift apart

// Microseconds for each launch.
inline constexpr double kLaunchUs = 1.78;
inline constexpr double kNoOverlapUs = 1.2;  // if the next kernel cannot start beside this one
inline constexpr double kMulticastUs = 0.117;
inline constexpr double kSplitUs = 0.084;
inline constexpr double kSplitUsPerMessage = 0.158;  // of 128 columns

// How nearly the slowest of several overlapping activities hides the others.
inline constexpr double kBlockOverlap = 2.6;
inline constexpr double kKernelOverlap = 3.3;

/// What a trait of a plan does to its time, as a share.
struct Effect {
  double when_compute_bound;
  double when_memory_bound;
};

inline constexpr Effect kSharesTokens{0.019, 0.092};
inline constexpr Effect kSharesWeights{-0.029, -0.019};
inline constexpr Effect kFewStages{0.054, 0.077};
inline constexpr Effect kPairsInUnequalGroups{-0.028, 0.127};
inline constexpr Effect kCrowdedClusters{0.056, 0.026};
inline constexpr Effect kSharesSm{0.002, -0.058};
inline constexpr Effect kIdleSms{0.084, 0.177};
inline constexpr Effect kThreeWarpgroups{0.021, 0.009};
inline constexpr Effect kTwoSlabs{0.036, 0.028};
inline constexpr Effect kOneWarpgroup{-0.130, -0.058};
inline constexpr Effect kWideOutput{0.082, 0.034};

}  // namespace octile::detail::calibration
