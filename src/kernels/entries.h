// Every kernel's entry point and parameters, for the host to launch. Each takes a struct, and
// then `LaunchOptions::pdl`.
#pragma once

#include "core/flat_groups.h"
#include "core/moe.h"
#include "core/quantization.h"
#include "kernels/params.h"
#include "octile/gemm_list.h"
#include "octile/moe.h"

namespace octile::detail {

/// The kernel table is compiled in shards, which the build makes in parallel. Shard s has lines s,
/// s + kGemmShards, and so on. Its kernels take GemmParams.
inline constexpr int kGemmShards = OCTILE_SHARDS;
template <int kShard>
const void* gemm_shard_entry(int position);

/// A CTA for each 128x128 block of the input. It takes Quantization. With groups, fewer will do.
const void* quantize_entry(DType input, bool has_groups);
/// A CTA for each 128x128 block. It takes Dequantization.
const void* dequantize_entry();
inline constexpr int kQuantizeThreads = 256;

/// Copies an operand in any strides into aligned, K-major rows. Any grid.
struct RepackParams {
  static constexpr int kThreads = 256;
  static constexpr int kTile = 64;

  Matrix from;
  Matrix to;
  int matrices;
  int rows;
  int cols;
};
const void* repack_entry();

/// Any grid.
struct UnflattenParams {
  static constexpr int kThreads = 256;

  Unflattening operands[2];
};
const void* unflatten_entry();

/// Turns an expert id per row into RowRuns. The grid is one cluster.
struct RowRunsParams {
  static constexpr int kThreads = 512;
  static constexpr int kRowsPerThread = 2;  // until there are kMaxCtas
  static constexpr int kMaxCtas = 8;

  RowIds ids;
  RowRuns runs;
};
const void* row_runs_entry();

/// The grid for sorting many choices: a cluster for each kExpertsPerCluster, and one at least.
struct SortGrid {
  static constexpr int kThreads = 1024;
  static constexpr int kExpertsPerCluster = 256;
};
/// It takes Sorting.
const void* sort_choices_entry();

/// A grid with a CTA for each piece of each token, and a thread for each octet.
struct TokenPieces {
  static constexpr int kThreads = 256;
  static constexpr int kCols = kThreads * kOctet;
  static_assert(kThreads >= kMaxTopK);

  struct Position {
    int token;
    int col;
  };

  int tokens;
  int hidden;

  [[nodiscard]] constexpr int per_token() const { return greater(ceil_div(hidden, kCols), 1); }
  [[nodiscard]] constexpr int64_t count() const { return int64_t{tokens} * per_token(); }
  [[nodiscard]] constexpr Position locate(unsigned cta, unsigned thread) const {
    const unsigned token = cta / per_token();
    return {static_cast<int>(token),
            static_cast<int>((cta - token * per_token()) * kCols + thread * kOctet)};
  }
};

/// The grid is TokenPieces and then, if it sorts, a warp for each expert.
struct RouteParams {
  static constexpr int kMostChoicesToSort = 512;

  TokenRouting job;
  bool sorts;
};
const void* route_tokens_entry();

/// The grid is TokenPieces. It takes Combination.
const void* combine_entry(DType input);

/// Writes the bindings and extents of some of a list's problems, a warp for each.
struct ListSetupHeader {
  Binding blank;  // has maps with the right boxes and types
  ListAddresses addresses;
  Binding* bindings;
  Extent* extents;
  int first;
};

struct ListItem {
  Problem problem;
  bool has_output_map;
};

/// The problems travel as kernel parameters, which a CUDA graph keeps a copy of.
template <int kCapacity>
struct ListSetupParams {
  ListSetupHeader header;
  ListItem items[kCapacity];
};

inline constexpr int kShortListCapacity = 16;
inline constexpr int kLongListCapacity = 87;  // as many as 32 KB of parameters hold

template <int kCapacity>
const void* list_setup_entry();

}  // namespace octile::detail
