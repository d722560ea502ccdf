// The small kernels that prepare what a product's kernel reads.
#pragma once

#include "gemm/core/flat_groups.h"
#include "gemm/sm90/pipeline/params.h"
#include "octile/gemm_list.h"
#include "runtime/kernel.h"

namespace octile::detail {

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
extern const Kernel<RepackParams> kRepackKernel;

/// The rows and columns of the matrix that a blank map describes: the most that a box can have.
inline constexpr int kBlankSide = 256;

/// A map with the right type for each of an operand's box heights.
struct BlankMaps {
  static constexpr int kCapacity = 3;  // where the rows are known, tiles have no more heights

  CUtensorMap maps[kCapacity];
  int count;
};

/// Fills each operand's `padded` with its groups' maps, if there are blanks and the lengths suit
/// TMA, and otherwise with its copy. Any grid.
struct UnflattenParams {
  static constexpr int kThreads = 256;

  Unflattening operands[2];
  BlankMaps blanks[2];
};
extern const Kernel<UnflattenParams> kUnflattenKernel;

/// Turns an expert id per row into RowRuns. The grid is one cluster.
struct RowRunsParams {
  static constexpr int kThreads = 512;
  static constexpr int kRowsPerThread = 2;  // until there are kMaxCtas
  static constexpr int kMaxCtas = 8;

  RowIds ids;
  RowRuns runs;
};
extern const Kernel<RowRunsParams> kRowRunsKernel;

/// Writes the descriptors and extents of some of a list's problems, a warp for each.
struct ListSetupHeader {
  Descriptors blank;  // has maps with the right boxes and types
  ListAddresses addresses;
  Descriptors* descriptors;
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
/// As many as 32 KB of parameters hold, beside `pdl`.
inline constexpr int kLongListCapacity =
    (32 * 1024 - sizeof(ListSetupHeader) - 256) / sizeof(ListItem);

extern const Kernel<ListSetupParams<kShortListCapacity>> kShortListSetupKernel;
extern const Kernel<ListSetupParams<kLongListCapacity>> kLongListSetupKernel;

}  // namespace octile::detail
