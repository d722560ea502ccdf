// A rough model of how long a plan takes. correction.h refines it.
#pragma once

#include "gemm/plan/request.h"

namespace octile::detail {

/// What the grid reads from memory for one K block of its first tiles, without routing.
double weight_bytes_per_block(const Plan& plan, const PlanRequest& request);

/// A plan's jobs. What describes a tile is the mean over them.
struct Work {
  double jobs = 0;
  double jobs_deviation = 0;
  double job_rows = 0;         // in a group
  double rows = 0;             // that are loaded
  double slabs = 0;            // that the tensor cores multiply
  double warpgroup_slabs = 0;  // that the busiest warpgroup does
  double uneven = 0;           // the share of tiles whose group has tiles of two heights
};

/// How many jobs a cluster gets in turn. A few jobs more than expected can cost a whole round.
struct Rounds {
  double mean;
  double uncertain_share;  // of them, that depends on the groups' real sizes
  double last_fill;        // the share of clusters that have a job in the last one

  Rounds(const Work& work, int clusters);
};

/// How the jobs fall on the SMs.
struct Occupancy {
  Rounds rounds;
  double k_blocks;  // of a tile
  double ctas;
  double usable_sms;
  double ctas_per_sm;  // on the busiest
  double room;         // how many CTAs fit on an SM

  Occupancy(const Plan& plan, const PlanRequest& request, const Work& work);
};

/// The microseconds that each part of the GPU needs for one K block.
struct BlockTimes {
  double tensor;
  double warpgroup;
  double ingest;
  double l2;
  double latency;
  double total;   // of those five, which overlap
  double energy;  // of one CTA's block, were every SM to do the same

  BlockTimes(const Plan& plan, const PlanRequest& request, const Work& work, const Occupancy& grid);
};

/// Megabytes to and from memory.
struct Traffic {
  double weights;
  double tokens;
  double output;

  explicit Traffic(const PlanRequest& request);
  [[nodiscard]] double total() const { return weights + tokens + output; }
};

struct Estimate {
  Work work;
  Occupancy grid;
  BlockTimes block;
  Traffic traffic;
  double output_us;  // to store one tile
  double between_tiles_us;
  double chain_us;  // the busiest SM's K blocks, and what comes between its tiles
  double memory_us;
  double energy_us;
  double body_us;      // those three, which overlap
  double exchange_us;  // of the sums of a split K
  double total_us;

  Estimate(const Plan& plan, const PlanRequest& request);
};

}  // namespace octile::detail
