#include "support/device_test.h"

namespace octile::test {
namespace {

constexpr int kRows = 130;
constexpr int kCols = 200;

class Quantize : public DeviceTest {
 protected:
  /// Each block holds 448, so its own scale is the one that a quantizer must find.
  ScaledTensor full_range(int block_rows) {
    const ScaledTensor x = block_rows == 1 ? tokens({kRows, kCols}) : weights({kRows, kCols});
    Table data = x.data.read();
    for (int row = 0; row < kRows; row += block_rows) {
      data.at(row, 77) = 448;
      data.at(row, kCols - 1) = -448;
    }
    x.data.write(data.values);
    return x;
  }
};

TEST_P(Quantize, RecoversDataAndScales) {
  for (const int block_rows : {1, kScaleBlock}) {
    const ScaledTensor original = full_range(block_rows);
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
      SCOPED_TRACE(testing::Message() << block_rows << " rows, type " << static_cast<int>(dtype));
      const Tensor x = poisoned(dtype, {kRows, kCols});
      x.write(original.read().values);
      const ScaledTensor out(device(), {kRows, kCols}, block_rows);
      quantize(x.view(), out.operand());
      EXPECT_TRUE(out.data.holds(original.data.read()));
      EXPECT_TRUE(out.scales.holds(original.scales.read()));
    }
  }
}

TEST_P(Quantize, RoundsScalesUpAndDataToNearestEven) {
  const Tensor x = poisoned(DType::kFloat32, {1, 4});
  x.write({450, 34, 38, -0.001});
  const ScaledTensor out(device(), {1, 4}, 1);
  QuantizeOptions options;
  options.power_of_two = true;
  quantize(x.view(), out.operand(), options);
  EXPECT_TRUE(out.scales.holds({1, 1, 2}));
  EXPECT_EQ(out.data.read().values, (std::vector<double>{224, 16, 20, 0}));
}

TEST_P(Quantize, DequantizeAppliesTheScales) {
  for (const ScaledTensor& x : {tokens({2, kRows, kCols}), weights({2, kRows, kCols})}) {
    const Tensor out = poisoned(DType::kBFloat16, {2, kRows, kCols});
    dequantize(x.operand(), out.view());
    EXPECT_TRUE(out.holds(x.read())) << x.block_rows << " rows to a scale";
  }
}

TEST_P(Quantize, TakesNullPointersForEmptyTensors) {
  const TensorView x = view(nullptr, DType::kBFloat16, device(), {0, 256});
  const Operand quantized{view(nullptr, DType::kFloat8E4M3, device(), {0, 256}),
                          view(nullptr, DType::kFloat32, device(), {0, 2})};
  EXPECT_NO_THROW(quantize(x, quantized));
  EXPECT_NO_THROW(dequantize(quantized, x));
}

INSTANTIATE_TEST_SUITE_P(, Quantize, both_devices(), device_name);

}  // namespace
}  // namespace octile::test
