// Copies an operand that TMA cannot address into rows that it can. Tiles pass through shared
// memory, so that reads follow the source's contiguous axis, whichever that is.
#include "kernels/entries.h"
#include "sm90/grid.cuh"

namespace octile::detail {
namespace {

constexpr int kTile = RepackParams::kTile;

template <class Element>
OCTILE_DEVICE void repack(const RepackParams& job, uint16_t (&tile)[kTile][kTile + 2]) {
  constexpr int kLinesPerPass = RepackParams::kThreads / kTile;
  const auto* from = static_cast<const Element*>(job.from.data);
  auto* to = static_cast<Element*>(job.to.data);
  const bool column_major = job.from.row_stride == 1;
  const int along = static_cast<int>(threadIdx.x % kTile);
  const int first_line = static_cast<int>(threadIdx.x / kTile);
  const int col_tiles = ceil_div(job.cols, kTile);
  const int64_t matrix_tiles = int64_t{ceil_div(job.rows, kTile)} * col_tiles;

  for (int64_t index = blockIdx.x; index < job.matrices * matrix_tiles; index += gridDim.x) {
    const int matrix = static_cast<int>(index / matrix_tiles);
    const int first_row = static_cast<int>(index % matrix_tiles / col_tiles) * kTile;
    const int first_col = static_cast<int>(index % col_tiles) * kTile;
    const auto inside = [&](int row, int col) {
      return first_row + row < job.rows && first_col + col < job.cols;
    };
#pragma unroll
    for (int pass = 0; pass < kTile; pass += kLinesPerPass) {
      const int row = column_major ? along : first_line + pass;
      const int col = column_major ? first_line + pass : along;
      tile[row][col] =
          inside(row, col) ? from[job.from.offset(matrix, first_row + row, first_col + col)] : 0;
    }
    __syncthreads();
    for (int row = first_line; row < kTile && inside(row, along); row += kLinesPerPass) {
      to[job.to.offset(matrix, first_row + row, first_col + along)] = tile[row][along];
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(RepackParams::kThreads)
    repack_kernel(const __grid_constant__ RepackParams job, bool pdl) {
  __shared__ uint16_t tile[kTile][kTile + 2];  // padded against bank conflicts
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  element_bytes(job.from.dtype) == 1 ? repack<uint8_t>(job, tile) : repack<uint16_t>(job, tile);
}

}  // namespace

const void* repack_entry() { return reinterpret_cast<const void*>(repack_kernel); }

}  // namespace octile::detail
