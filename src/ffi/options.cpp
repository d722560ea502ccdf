#include "ffi/options.h"

namespace octile::detail {
namespace {

Activation read_activation(Arguments& args) {
  const auto name = args.get<std::string>("gate.activation");
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "relu2") return Activation::kRelu2;
  args.checker().fail("gate's activation is '", name, "'; it must be silu, gelu_tanh or relu2");
}

}  // namespace

void read_output_options(Arguments& args, OutputOptions& options) {
  args.read("bias", options.bias);
  read_out_scale(args, "out_scale", options);
  args.read("accumulate", options.accumulate);
  if (args.has("head_splits.left")) {
    options.head_splits = {args.get<int>("head_splits.left"), args.get<int>("head_splits.gap"),
                           args.get<int>("head_splits.right")};
  }
}

void read_out_scale(Arguments& args, Name name, OutputOptions& options) {
  if (args.has(name)) options.out_scale = args.get<float>(name);
  if (args.has(name.part(".tensor"))) options.out_scale = args.tensor(name.part(".tensor"));
}

Gate read_gate(Arguments& args) {
  Gate gate{.activation = read_activation(args)};
  args.read("gate.alpha", gate.alpha);
  args.read("gate.beta", gate.beta);
  gate.limit = args.get_or("gate.limit", gate.limit);
  args.read("gate.quantized_apart", gate.quantized_apart);
  return gate;
}

void finish_execution(Arguments& args, ExecutionOptions& options) {
  if (args.has("num_sms")) {
    args.read("num_sms", options.num_sms);
    if (options.num_sms == 0) {
      args.checker().fail("num_sms is 0; it must be positive, or left out to use all");
    }
  }
  args.read("batch_invariant", options.batch_invariant);
  args.read("constant_weights", options.constant_weights);
  options.scratch = args.scratch();
  args.finish(options);
}

}  // namespace octile::detail
