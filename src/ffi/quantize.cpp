// The operations of python/octile/_ops/quantize.py.
#include "octile/quantize.h"

#include "check/scales.h"
#include "ffi/options.h"

namespace octile::detail {
namespace {

/// The library reads the blocks from the scales' shape, which must therefore agree with `block`.
Operand read_result(Arguments& args, Name name) {
  const Checker check = args.checker();
  const int rows = args.get<int>("block.rows");
  const int cols = args.get<int>("block.cols");
  if ((rows != 1 && rows != kBlock) || cols != kBlock) {
    check.fail("block is (", rows, ", ", cols, "); it must be (1, 128) or (128, 128)");
  }
  const TensorView data = args.result(name);
  const TensorView scales = args.result(name.part(".scales"));
  if (args.results() == Results::kGiven && data.rank > 0) {
    const ScaleShapes shapes(data);
    const TensorView& expected = rows == 1 ? shapes.per_row : shapes.per_block;
    if (!same_shape(scales, expected)) {
      check.fail("out's scales has shape ", ShapeOf{scales}, "; with block (", rows, ", ", cols,
                 ") and data of shape ", ShapeOf{data}, " it must be ", ShapeOf{expected});
    }
  }
  return {data, scales};
}

/// Comes last.
QuantizeOptions read_options(Arguments& args) {
  QuantizeOptions options{.zero_unused = args.results() == Results::kNew};
  read_scale_rule(args, options);
  args.read("counts", options.counts);
  args.read("offsets", options.offsets);
  args.read("gather", options.gather);
  args.finish(options);
  return options;
}

}  // namespace

OCTILE_OPERATION(quantize) {
  const TensorView x = args.tensor("x");
  const Operand out = read_result(args, "out");
  quantize(x, out, read_options(args));
  return {};
}

OCTILE_OPERATION(quantize_transposed) {
  const TensorView x = args.tensor("x");
  const Operand out = read_result(args, "out");
  quantize_with_transpose(x, std::nullopt, out, read_options(args));
  return {};
}

OCTILE_OPERATION(quantize_with_transpose) {
  const TensorView x = args.tensor("x");
  const Operand direct = read_result(args, "out");
  const Operand transposed = read_result(args, "out.transposed");
  quantize_with_transpose(x, direct, transposed, read_options(args));
  return {};
}

OCTILE_OPERATION(dequantize) {
  const Operand x = args.operand("x");
  const TensorView out = args.result("out");
  LaunchOptions options;
  args.finish(options);
  dequantize(x, out, options);
  return {};
}

}  // namespace octile::detail
