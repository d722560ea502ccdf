#include "oracle.h"

#include <algorithm>
#include <cmath>

namespace octile::test {
namespace {

struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;
  uint32_t largest_finite;

  [[nodiscard]] int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  [[nodiscard]] uint32_t sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
};

FloatFormat format_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3: return {4, 3, 0x7E};
    case DType::kFloat16: return {5, 10, 0x7BFF};
    case DType::kBFloat16: return {8, 7, 0x7F7F};
    default: return {8, 23, 0x7F7FFFFF};
  }
}

}  // namespace

Table Table::take_rows(Range range) const {
  Table part(range.end - range.begin, cols);
  std::copy_n(values.begin() + ptrdiff_t{range.begin} * cols, part.values.size(),
              part.values.begin());
  return part;
}

Table Table::take_cols(Range range) const {
  Table part(rows, range.end - range.begin);
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < part.cols; ++col) part.at(row, col) = at(row, range.begin + col);
  }
  return part;
}

void Table::put_rows(int first_row, const Table& part) {
  std::ranges::copy(part.values, values.begin() + ptrdiff_t{first_row} * cols);
}

Table product(const Table& a, const Table& b) {
  Table result(a.rows, b.rows, 0);
  for (int row = 0; row < a.rows; ++row) {
    for (int col = 0; col < b.rows; ++col) {
      for (int k = 0; k < a.cols; ++k) result.at(row, col) += a.at(row, k) * b.at(col, k);
    }
  }
  return result;
}

int bytes_of(DType dtype) {
  const FloatFormat format = format_of(dtype);
  return (1 + format.exponent_bits + format.mantissa_bits) / 8;
}

uint32_t encode(double value, DType dtype) {
  if (dtype == DType::kInt32) return static_cast<int32_t>(value);
  const FloatFormat format = format_of(dtype);
  const int exponent = std::max(std::ilogb(value), format.least_exponent());
  // The steps include the leading one, which carries into the exponent's field.
  const double steps = std::nearbyint(std::ldexp(std::abs(value), format.mantissa_bits - exponent));
  const double magnitude =
      std::ldexp(exponent - format.least_exponent(), format.mantissa_bits) + steps;
  const uint32_t limit = format.largest_finite + (dtype == DType::kFloat8E4M3 ? 0 : 1);
  return static_cast<uint32_t>(std::min<double>(magnitude, limit)) |
         (value < 0 ? format.sign_bit() : 0);
}

double decode(uint32_t bits, DType dtype) {
  if (dtype == DType::kInt32) return static_cast<int32_t>(bits);
  const FloatFormat format = format_of(dtype);
  const uint32_t magnitude = bits & (format.sign_bit() - 1);
  if (magnitude == format.sign_bit() - 1) return kUnwritten;
  const uint32_t binade = std::max(magnitude >> format.mantissa_bits, 1U) - 1;
  const uint32_t steps = magnitude - (binade << format.mantissa_bits);
  const int exponent = static_cast<int>(binade) + format.least_exponent();
  const double value = magnitude > format.largest_finite
                           ? std::numeric_limits<double>::infinity()
                           : std::ldexp(steps, exponent - format.mantissa_bits);
  return bits == magnitude ? value : -value;
}

}  // namespace octile::test
