#include "support/device_test.h"
#include "support/throws.h"

namespace octile::test {
namespace {

constexpr int kRows = 5;
constexpr int kCols = 200;
constexpr float kTinyEps = 1e-30F;

class Fused : public DeviceTest {
 protected:
  /// Under this rule, small integers are quantized exactly.
  static FusedOptions exact() {
    FusedOptions options;
    options.power_of_two = true;
    return options;
  }

  static Table table_of(int cols, auto value_at) {
    Table table(kRows, cols);
    for (int row = 0; row < kRows; ++row) {
      for (int col = 0; col < cols; ++col) table.at(row, col) = value_at(row, col);
    }
    return table;
  }

  static double sign_at(int row, int col) { return (row + col) % 3 == 0 ? -1 : 1; }
  /// A row has one magnitude, so its norm is its signs.
  static double value_at(int row, int col) { return std::ldexp(sign_at(row, col), row); }

  static Table signed_gains(const Tensor& gains) {
    const Table row_of_gains = gains.read();
    return table_of(kCols,
                    [&](int row, int col) { return sign_at(row, col) * row_of_gains.at(0, col); });
  }
};

TEST_P(Fused, NormalizesEachRow) {
  const Tensor x = poisoned(DType::kBFloat16, {kRows, kCols});
  x.write(table_of(kCols, value_at).values);
  const Tensor gains = integers(DType::kBFloat16, {kCols});
  const ScaledTensor out(device(), {kRows, kCols}, 1);
  rms_norm_quantize(x.view(), gains.view(), kTinyEps, out.operand(), exact());
  EXPECT_EQ(out.read().values, signed_gains(gains).values);
}

TEST_P(Fused, AddsTheResidualInPlaceFirst) {
  const Tensor x = integers(DType::kFloat16, {kRows, kCols});
  const Table addends = x.read();
  const Tensor residual = poisoned(DType::kFloat16, {kRows, kCols});
  const auto remainder = [&](int row, int col) {
    return value_at(row, col) - addends.at(row, col);
  };
  residual.write(table_of(kCols, remainder).values);
  const Tensor gains = integers(DType::kFloat16, {kCols});
  const ScaledTensor out(device(), {kRows, kCols}, 1);
  add_rms_norm_quantize(x.view(), residual.view(), gains.view(), kTinyEps, out.operand(),
                        residual.view(), exact());
  EXPECT_TRUE(residual.holds(table_of(kCols, value_at)));
  EXPECT_EQ(out.read().values, signed_gains(gains).values);
}

TEST_P(Fused, MultipliesGatesByUps) {
  const Tensor x = integers(DType::kBFloat16, {kRows, 2 * int64_t{kCols}});
  const Table values = x.read();
  const ScaledTensor out(device(), {kRows, kCols}, 1);
  gate_quantize(x.view(), {.alpha = 0}, out.operand(), exact());  // the sigmoid is one half
  const auto gated = [&](int row, int col) {
    return values.at(row, col) / 2 * values.at(row, kCols + col);
  };
  EXPECT_EQ(out.read().values, table_of(kCols, gated).values);
}

TEST_P(Fused, RefusesGainsOfAnotherLength) {
  const Tensor x = integers(DType::kBFloat16, {kRows, kCols});
  const Tensor gains = integers(DType::kBFloat16, {kCols - 1});
  const ScaledTensor out(device(), {kRows, kCols}, 1);
  EXPECT_TRUE(throws("weight has shape [199]",
                     [&] { rms_norm_quantize(x.view(), gains.view(), kTinyEps, out.operand()); }));
  EXPECT_TRUE(out.data.holds({kRows, kCols, kUnwritten}));
}

INSTANTIATE_TEST_SUITE_P(, Fused, both_devices(), device_name);

}  // namespace
}  // namespace octile::test
