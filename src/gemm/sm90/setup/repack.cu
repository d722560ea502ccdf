// Copies an operand that TMA cannot address into rows that it can. Tiles pass through shared
// memory, so that reads follow the source's contiguous axis, whichever that is.
#include "gemm/sm90/setup/kernels.h"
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

constexpr int kVectorBytes = sizeof(uint4);
constexpr int kVectorsPerBlock = kBlock / kVectorBytes;

OCTILE_DEVICE bool has_columns_of_vectors(const RepackParams& job) {
  return element_bytes(job.from.dtype) == 1 && job.rows % kVectorBytes == 0 &&
         job.from.transposed().has_aligned_rows(kVectorBytes);
}

/// Byte `index` of each of four words.
OCTILE_DEVICE uint32_t gather_bytes(uint32_t a, uint32_t b, uint32_t c, uint32_t d, int index) {
  const unsigned pairs = index < 2 ? 0x5140 : 0x7362;
  return __byte_perm(__byte_perm(a, b, pairs), __byte_perm(c, d, pairs),
                     index % 2 == 0 ? 0x5410 : 0x7632);
}

/// The usual repack, of column-major e4m3, in blocks of 128 x 128 and with a vector for every load
/// and store. The copy's rows are whole blocks long, so the last block needs no narrower stores.
OCTILE_DEVICE void transpose_by_vectors(const RepackParams& job) {
  constexpr int kLines = RepackParams::kThreads / kVectorsPerBlock;
  static_assert(4 * kLines == kBlock, "a thread loads four columns");
  // Vector v of row r is at v ^ (r / 16), against bank conflicts.
  __shared__ uint4 tile[kBlock][kVectorsPerBlock];
  const auto* from = static_cast<const uint8_t*>(job.from.data);
  auto* to = static_cast<uint8_t*>(job.to.data);
  const int vector = static_cast<int>(threadIdx.x % kVectorsPerBlock);
  const int line = static_cast<int>(threadIdx.x / kVectorsPerBlock);
  const BlockGrid grid{job.matrices, ceil_div(job.rows, kBlock), ceil_div(job.cols, kBlock)};

  for (int64_t index = blockIdx.x; index < grid.count(); index += gridDim.x) {
    const auto [matrix, row_block, col_block] = grid.locate(index);
    uint32_t columns[4][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = row_block * kBlock + vector * kVectorBytes;
      const int col = col_block * kBlock + line * 4 + i;
      uint4 bytes{};
      if (row < job.rows && col < job.cols)
        bytes = *reinterpret_cast<const uint4*>(from + job.from.offset(matrix, row, col));
      columns[i][0] = bytes.x;
      columns[i][1] = bytes.y;
      columns[i][2] = bytes.z;
      columns[i][3] = bytes.w;
    }
#pragma unroll
    for (int i = 0; i < kVectorBytes; ++i) {
      uint4& place = tile[vector * kVectorBytes + i][(line / 4) ^ vector];
      reinterpret_cast<uint32_t*>(&place)[line % 4] = gather_bytes(
          columns[0][i / 4], columns[1][i / 4], columns[2][i / 4], columns[3][i / 4], i % 4);
    }
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < kBlock; pass += kLines) {
      const int row = row_block * kBlock + pass + line;
      const int col = col_block * kBlock + vector * kVectorBytes;
      if (row >= job.rows) continue;
      *reinterpret_cast<uint4*>(to + job.to.offset(matrix, row, col)) =
          tile[pass + line][vector ^ ((pass + line) / kVectorBytes)];
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(RepackParams::kThreads, 4)
    repack_kernel(const __grid_constant__ RepackParams job, bool pdl) {
  __shared__ uint16_t tile[kTile][kTile + 2];  // padded against bank conflicts
  wait_for_previous_kernel();
  let_next_kernel_start(pdl);
  if (has_columns_of_vectors(job)) return transpose_by_vectors(job);
  element_bytes(job.from.dtype) == 1 ? repack<uint8_t>(job, tile) : repack<uint16_t>(job, tile);
}

}  // namespace

const Kernel<RepackParams> kRepackKernel = register_kernel(repack_kernel);

}  // namespace octile::detail
