// The right answers, in FP64. Nothing here comes from the library, or from CUDA's conversions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "octile/dtype.h"

namespace octile::test {

/// What an element that nothing has written reads as.
inline constexpr double kUnwritten = std::numeric_limits<double>::quiet_NaN();

struct Range {
  int begin;
  int end;
};

/// A tensor's values, with all its leading dimensions run together.
struct Table {
  int rows;
  int cols;
  std::vector<double> values;

  Table(int rows, int cols, double value = kUnwritten)
      : rows(rows), cols(cols), values(static_cast<size_t>(rows) * cols, value) {}

  double& at(int row, int col) { return values[row * cols + col]; }
  [[nodiscard]] double at(int row, int col) const { return values[row * cols + col]; }

  [[nodiscard]] Table take_rows(Range range) const;
  [[nodiscard]] Table take_cols(Range range) const;
  void put_rows(int first_row, const Table& part);
};

/// `a @ b.T`.
Table product(const Table& a, const Table& b);

int bytes_of(DType dtype);

/// The bits of a finite value, rounded to nearest even. e4m3 saturates.
uint32_t encode(double value, DType dtype);
double decode(uint32_t bits, DType dtype);

}  // namespace octile::test
