// The cost model's constants, fitted to timings of every candidate plan on an H100 SXM. The fit
// aims at ranking plans well, so they are only roughly the physical quantities that they name.
#pragma once

namespace octile::detail::calibration {

// Microseconds for one K block.
inline constexpr double kTensorUs = 0.288;  // for a 128x128 tile
inline constexpr double kStepUs = 0.116;    // for a warpgroup's round of wait, wgmma and FMAs
inline constexpr double kStepUsPerWidth = 0.0743;  // per 128 columns
inline constexpr double kIngestUs = 0.204;         // for an SM to take in 256 rows
inline constexpr double kL2Us = 0.373;             // for L2 to send every SM 256 rows
inline constexpr double kMathEnergyUs =
    0.112;  // of the power budget, for a 128x128 tile on every SM
inline constexpr double kLoadEnergyUs = 0.113;  // likewise, for 256 rows

// What a scale for each column adds to those.
inline constexpr double kColumnScaleTensorShare = 0.993;
inline constexpr double kColumnScaleStepUs = 0.0449;
inline constexpr double kColumnScaleEnergyShare = 0.759;

// The share of an operand's requests that multicast saves.
inline constexpr double kSharedTokensSaving = 0.417;
inline constexpr double kSharedWeightsSaving = 0.187;

// The time that a load takes, and the stages that hide it.
inline constexpr double kLoadLatencyUs = 0.442;
inline constexpr double kColdWeightsLatencyUs = 0.223;
inline constexpr double kHeavyWritesLatencyUs = 0.566;
inline constexpr double kMulticastLatencyShare = 0.112;
inline constexpr double kStagesInUse = 0.388;

// Microseconds between tiles, and for each 128 columns of a warp's output.
inline constexpr double kTileUs = 0.848;
inline constexpr double kOutputUs = 0.218;
inline constexpr double kOneSlotOutputUs = 0.246;
inline constexpr double kLaneOutputUs = 2.52;
inline constexpr double kLastOutputShare = 1.16;

// Memory.
inline constexpr double kUsPerMegabyte = 0.299;
inline constexpr double kMegabytesInFlight = 0.132;  // with this many, bandwidth is halved
inline constexpr double kRereadShare = 0.326;  // of the weights, for each further row of tiles
inline constexpr double kDriftShare = 0.149;   // the same, as unequal groups' tiles drift apart

// Microseconds for each launch.
inline constexpr double kLaunchUs = 1.69;
inline constexpr double kNoOverlapUs = 1.18;  // if the next kernel cannot start beside this one
inline constexpr double kMulticastUs = 0.0987;
inline constexpr double kSplitUs = 0.101;
inline constexpr double kSplitUsPerMessage = 0.164;  // of 128 columns

// How nearly the slowest of several overlapping activities hides the others.
inline constexpr double kBlockOverlap = 3.98;
inline constexpr double kKernelOverlap = 3.55;

/// What a trait of a plan does to its time, as a share.
struct Effect {
  double when_compute_bound;
  double when_memory_bound;
};

inline constexpr Effect kSharesTokens{0.026, 0.083};
inline constexpr Effect kSharesWeights{0.010, 0.029};
inline constexpr Effect kFewStages{0.067, 0.062};
inline constexpr Effect kPairsInUnequalGroups{-0.081, 0.104};
inline constexpr Effect kCrowdedClusters{0.056, 0.034};
inline constexpr Effect kSharesSm{0.035, -0.063};
inline constexpr Effect kIdleSms{0.054, 0.188};
inline constexpr Effect kThreeWarpgroups{-0.019, -0.022};
inline constexpr Effect kThreeWarpgroupsInDividedGroups{-0.014, 0.152};
inline constexpr Effect kTwoSlabs{0.020, 0.054};
inline constexpr Effect kOneWarpgroup{-0.103, -0.090};
inline constexpr Effect kColumnScalesForTwoSlabs{0.118, 0.025};
inline constexpr Effect kWideOutput{0.032, 0.031};

}  // namespace octile::detail::calibration
