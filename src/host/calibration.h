// The cost model's constants, fitted to timings of every candidate plan on an H100 SXM. The fit
// aims at ranking plans well, so they are only roughly the physical quantities that they name.
#pragma once

namespace octile::detail::calibration {

// Microseconds for one K block.
inline constexpr double kTensorUs = 0.27;  // for a 128x128 tile
inline constexpr double kStepUs = 0.11;    // for a warpgroup's round of wait, wgmma and FMAs
inline constexpr double kStepUsPerWidth = 0.0711;  // per 128 columns
inline constexpr double kIngestUs = 0.206;         // for an SM to take in 256 rows
inline constexpr double kL2Us = 0.358;             // for L2 to send every SM 256 rows
inline constexpr double kMathEnergyUs =
    0.103;  // of the power budget, for a 128x128 tile on every SM
inline constexpr double kLoadEnergyUs = 0.107;  // likewise, for 256 rows

// What a scale for each column adds to those.
inline constexpr double kColumnScaleTensorShare = 1.08;
inline constexpr double kColumnScaleStepUs = 0.0449;
inline constexpr double kColumnScaleEnergyShare = 0.757;

// The share of an operand's requests that multicast saves.
inline constexpr double kSharedTokensSaving = 0.436;
inline constexpr double kSharedWeightsSaving = 0.191;

// The time that a load takes, and the stages that hide it.
inline constexpr double kLoadLatencyUs = 0.427;
inline constexpr double kColdWeightsLatencyUs = 0.225;
inline constexpr double kHeavyWritesLatencyUs = 0.668;
inline constexpr double kMulticastLatencyShare = 0.125;
inline constexpr double kStagesInUse = 0.401;

// Microseconds between tiles, and for each 128 columns of a warp's output.
inline constexpr double kTileUs = 0.779;
inline constexpr double kOutputUs = 0.276;
inline constexpr double kOneSlotOutputUs = 0.251;
inline constexpr double kLaneOutputUs = 2.71;
inline constexpr double kLastOutputShare = 1.07;

// Memory.
inline constexpr double kUsPerMegabyte = 0.29;
inline constexpr double kMegabytesInFlight = 0.11;  // with this many, bandwidth is halved
inline constexpr double kRereadShare = 0.307;       // of the weights, for each further row of tiles
inline constexpr double kDriftShare = 0.186;  // the same, as unequal groups' tiles drift apart

// Microseconds for each launch.
inline constexpr double kLaunchUs = 1.72;
inline constexpr double kNoOverlapUs = 1.19;  // if the next kernel cannot start beside this one
inline constexpr double kMulticastUs = 0.109;
inline constexpr double kSplitUs = 0.0943;
inline constexpr double kSplitUsPerMessage = 0.158;  // of 128 columns

// How nearly the slowest of several overlapping activities hides the others.
inline constexpr double kBlockOverlap = 3.66;
inline constexpr double kKernelOverlap = 3.19;

/// What a trait of a plan does to its time, as a share.
struct Effect {
  double when_compute_bound;
  double when_memory_bound;
};

inline constexpr Effect kSharesTokens{0.029, 0.075};
inline constexpr Effect kSharesWeights{0.015, -0.012};
inline constexpr Effect kFewStages{0.058, 0.059};
inline constexpr Effect kPairsInUnequalGroups{-0.075, 0.111};
inline constexpr Effect kCrowdedClusters{0.055, 0.033};
inline constexpr Effect kSharesSm{0.030, -0.061};
inline constexpr Effect kIdleSms{0.053, 0.172};
inline constexpr Effect kThreeWarpgroups{-0.012, 0.008};
inline constexpr Effect kTwoSlabs{0.025, 0.040};
inline constexpr Effect kOneWarpgroup{-0.105, -0.087};
inline constexpr Effect kColumnScalesForTwoSlabs{0.122, 0.033};
inline constexpr Effect kWideOutput{0.048, 0.044};

}  // namespace octile::detail::calibration
