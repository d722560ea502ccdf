// The Python binding. It uses only tvm-ffi's C ABI, so one binary serves every Python and torch.
//
// Arguments are positional and flat, in the order that python/octile/ passes them. A call that
// needs more scratch memory than it was given launches nothing, and returns the size it needs. So
// does one that is given None for scratch, which serves to check the arguments.
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <new>
#include <string>
#include <tuple>
#include <vector>

#include "host/checker.h"
#include "host/gemm.h"
#include "host/planner.h"
#include "octile/octile.h"

namespace octile::detail {
namespace {

struct WrongType : InvalidArgument {
  using InvalidArgument::InvalidArgument;
};

std::optional<DType> to_dtype(DLDataType type) {
  struct Known {
    int code;
    int bits;
    DType dtype;
  };
  static constexpr Known kKnown[] = {
      {kDLFloat8_e4m3fn, 8, DType::kFloat8E4M3},
      {kDLFloat, 32, DType::kFloat32},
      {kDLBfloat, 16, DType::kBFloat16},
      {kDLFloat, 16, DType::kFloat16},
      {kDLInt, 32, DType::kInt32},
      {kDLFloat8_e8m0fnu, 8, DType::kFloat8E8M0},
      {kDLFloat8_e5m2, 8, DType::kFloat8E5M2},
      {kDLFloat, 64, DType::kFloat64},
      {kDLInt, 8, DType::kInt8},
      {kDLUInt, 8, DType::kUInt8},
      {kDLInt, 64, DType::kInt64},
  };
  for (const Known& known : kKnown) {
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) return known.dtype;
  }
  return std::nullopt;
}

/// Reads a call's arguments in order.
class Arguments {
 public:
  Arguments(const char* call, const TVMFFIAny* values, int count)
      : call_(call), values_(values, count) {}

  [[nodiscard]] bool done() const { return values_.empty(); }
  [[nodiscard]] bool only_checks() const { return only_checks_; }

  /// Skips the next argument if it is None.
  bool skip_none() {
    const bool is_none = peek().type_index == kTVMFFINone;
    if (is_none) next();
    return is_none;
  }

  int integer(const char* name) {
    const TVMFFIAny& value = next();
    if (value.type_index != kTVMFFIInt) wrong_type(name, "an int");
    if (value.v_int64 != static_cast<int>(value.v_int64)) {
      Checker(call_).fail(name, " is ", value.v_int64, "; it must fit in 32 bits");
    }
    return static_cast<int>(value.v_int64);
  }

  int integer_or(int absent, const char* name) { return skip_none() ? absent : integer(name); }

  bool flag(const char* name) {
    const TVMFFIAny& value = next();
    if (value.type_index != kTVMFFIBool && value.type_index != kTVMFFIInt) {
      wrong_type(name, "a bool");
    }
    return value.v_int64 != 0;
  }

  float number(const char* name) {
    const TVMFFIAny& value = next();
    if (value.type_index == kTVMFFIInt) return static_cast<float>(value.v_int64);
    if (value.type_index != kTVMFFIFloat) wrong_type(name, "a number");
    return static_cast<float>(value.v_float64);
  }

  TensorView tensor(const char* name) {
    const DLTensor* source = as_tensor(next());
    if (source == nullptr) wrong_type(name, "a tensor");
    const Checker check(call_);
    const std::optional<DType> dtype = to_dtype(source->dtype);
    if (!dtype) {
      check.fail(name, " has a dtype that no operation takes (DLPack code ",
                 int{source->dtype.code}, ", ", int{source->dtype.bits}, " bits); convert it");
    }
    if (source->ndim > kMaxRank) {
      check.fail(name, " has ", source->ndim, " dimensions; at most ", kMaxRank, " are supported");
    }
    const DLDeviceType place = source->device.device_type;
    if (place != kDLCUDA && place != kDLCPU && place != kDLCUDAHost) {
      check.fail(name, " is on a device that is neither the cpu nor cuda; move it");
    }
    TensorView view{static_cast<char*>(source->data) + source->byte_offset, *dtype,
                    place == kDLCUDA ? Device::cuda(source->device.device_id) : Device::cpu(),
                    source->ndim};
    int64_t packed_stride = 1;
    for (int axis = view.rank - 1; axis >= 0; packed_stride *= view.shape[axis--]) {
      view.shape[axis] = source->shape[axis];
      view.strides[axis] = source->strides != nullptr ? source->strides[axis] : packed_stride;
    }
    if (view.device.is_cuda()) gpu_ = view.device.index;
    return view;
  }

  std::optional<TensorView> optional_tensor(const char* name) {
    return skip_none() ? std::nullopt : std::optional(tensor(name));
  }

  Operand operand(const char* name, const char* scales_name) {
    return {tensor(name), optional_tensor(scales_name)};
  }

  void read(OutputOptions& options) {
    options.bias = optional_tensor("bias");
    if (as_tensor(peek()) != nullptr) {
      options.out_scale = tensor("out_scale");
    } else if (!skip_none()) {
      options.out_scale = number("out_scale");
    }
    options.accumulate = flag("accumulate");
    if (!skip_none()) {
      options.head_splits = {integer("head_splits"), integer("head_splits"),
                             integer("head_splits")};
    }
  }

  /// Comes after the tensors, whose device's current stream it takes.
  void read(LaunchOptions& options) {
    options.pdl = flag("pdl");
    options.stream = stream();
  }

  void read(ExecutionOptions& options) {
    const bool limits_sms = !skip_none();
    options.num_sms = limits_sms ? integer("num_sms") : 0;
    if (limits_sms && options.num_sms == 0) {
      Checker(call_).fail("num_sms is 0; it must be positive, or left out to use all");
    }
    options.batch_invariant = flag("batch_invariant");
    options.constant_weights = flag("constant_weights");
    read(static_cast<LaunchOptions&>(options));
    if (done()) return;
    only_checks_ = skip_none();
    if (only_checks_) return;
    const TensorView scratch = tensor("scratch");
    options.scratch = {static_cast<std::byte*>(scratch.data), static_cast<size_t>(scratch.size(0))};
  }

  GemmOptions gemm_options() {
    GemmOptions options;
    read(static_cast<OutputOptions&>(options));
    read(static_cast<ExecutionOptions&>(options));
    return options;
  }

  Routing routing() {
    static constexpr const char* kNames[] = {"offsets", "indices", "counts"};
    const int kind = integer("the routing's kind");
    return {static_cast<Routing::Kind>(kind), tensor(kNames[kind]), integer("alignment"),
            flag("zero_padding"), integer_or(0, "expected_rows")};
  }

  [[nodiscard]] Stream stream() const {
    return gpu_ < 0 ? nullptr : static_cast<Stream>(TVMFFIEnvGetStream(kDLCUDA, gpu_));
  }

 private:
  static const DLTensor* as_tensor(const TVMFFIAny& value) {
    if (value.type_index == kTVMFFIDLTensorPtr) return static_cast<const DLTensor*>(value.v_ptr);
    return value.type_index == kTVMFFITensor ? TVMFFITensorGetDLTensorPtr(value.v_obj) : nullptr;
  }

  [[nodiscard]] const TVMFFIAny& peek() const {
    if (done()) throw WrongType(std::string(call_) + ": too few arguments");
    return values_.front();
  }

  const TVMFFIAny& next() {
    const TVMFFIAny& value = peek();
    values_ = values_.subspan(1);
    return value;
  }

  [[noreturn]] void wrong_type(const char* name, const char* expected) const {
    throw WrongType(std::string(call_) + ": " + name + " must be " + expected);
  }

  const char* call_;
  std::span<const TVMFFIAny> values_;
  int gpu_ = -1;
  bool only_checks_ = false;
};

TVMFFIAny result(size_t integer) {
  TVMFFIAny value{};
  value.type_index = kTVMFFIInt;
  value.v_int64 = static_cast<int64_t>(integer);
  return value;
}

TVMFFIAny result(const std::string& text) {
  const TVMFFIByteArray bytes{text.data(), text.size()};
  TVMFFIAny value{};
  if (TVMFFIStringFromByteArray(&bytes, &value) != 0) throw std::bad_alloc();
  return value;
}

template <class Body>
int translate_errors(TVMFFIAny* out, Body body) noexcept {
  try {
    *out = body();
    return 0;
  } catch (const WrongType& error) {
    TVMFFIErrorSetRaisedFromCStr("TypeError", error.what());
  } catch (const InvalidArgument& error) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

/// Runs an operation if it has enough scratch, and otherwise returns how much it needs.
template <auto kValidate, class... Tensors>
TVMFFIAny run_with_scratch(Arguments& args, const Tensors&... tensors) {
  const GemmOptions options = args.gemm_options();
  const auto product = kValidate(tensors..., options);
  const size_t needed = scratch_bytes(product);
  if (args.only_checks() || needed > options.scratch.size()) return result(needed);
  run(product, options);
  return {};
}

TVMFFIAny call_gemm(Arguments& args) {
  const Operand a = args.operand("a", "a's scales");
  const Operand b = args.operand("b", "b's scales");
  const TensorView out = args.tensor("out");
  return run_with_scratch<validate_gemm>(args, a, b, out);
}

TVMFFIAny call_grouped_gemm(Arguments& args) {
  const Operand a = args.operand("a", "a's scales");
  const Operand b = args.operand("b", "b's scales");
  const Routing routing = args.routing();
  const TensorView out = args.tensor("out");
  return run_with_scratch<validate_grouped_gemm>(args, a, b, routing, out);
}

TVMFFIAny call_grouped_wgrad(Arguments& args) {
  const Operand a = args.operand("a", "a's scales");
  const Operand b = args.operand("b", "b's scales");
  const TensorView offsets = args.tensor("offsets");
  const TensorView out = args.tensor("out");
  return run_with_scratch<validate_grouped_wgrad>(args, a, b, offsets, out);
}

TVMFFIAny call_check_routing(Arguments& args) {
  const Routing routing = args.routing();
  const int groups = args.integer("groups");
  check_routing(routing, groups, args.integer("rows"));
  return {};
}

/// The function that runs a prepared list takes any tensor on its device, to find the stream.
int run_list(void* list, const TVMFFIAny* values, int32_t count, TVMFFIAny* out) {
  return translate_errors(out, [&] {
    Arguments args("gemm_list", values, count);
    args.optional_tensor("out");
    static_cast<const GemmList*>(list)->run(args.stream());
    return TVMFFIAny{};
  });
}

/// Returns the scratch bytes it lacks, or a function that runs the list.
TVMFFIAny call_gemm_list(Arguments& args) {
  std::vector<ListProblem> problems(args.integer("the count"));
  for (ListProblem& problem : problems) {
    problem = {args.operand("a", "a's scales"), args.operand("b", "b's scales"),
               args.tensor("out")};
    args.read(problem.options);
  }
  ExecutionOptions options;
  args.read(options);
  if (options.scratch.empty()) {
    if (const size_t needed = gemm_list_scratch_bytes(problems)) return result(needed);
  }
  TVMFFIAny function{};
  function.type_index = kTVMFFIFunction;
  const auto destroy = [](void* list) { delete static_cast<GemmList*>(list); };
  if (TVMFFIFunctionCreate(new GemmList(problems, options), run_list, destroy, &function.v_ptr)) {
    throw std::bad_alloc();
  }
  return function;
}

QuantizeOptions quantize_options(Arguments& args) {
  QuantizeOptions options;
  options.amax_floor = args.number("amax_floor");
  options.power_of_two = args.flag("power_of_two");
  options.counts = args.optional_tensor("counts");
  options.offsets = args.optional_tensor("offsets");
  args.read(options);
  return options;
}

TVMFFIAny call_quantize(Arguments& args) {
  const TensorView x = args.tensor("x");
  const Operand out = args.operand("out", "out's scales");
  quantize(x, out, quantize_options(args));
  return {};
}

TVMFFIAny call_quantize_with_transpose(Arguments& args) {
  const TensorView x = args.tensor("x");
  const Operand transposed = args.operand("transposed", "transposed's scales");
  std::optional<Operand> out;
  if (!args.skip_none()) out = args.operand("out", "out's scales");
  quantize_with_transpose(x, out, transposed, quantize_options(args));
  return {};
}

TVMFFIAny call_dequantize(Arguments& args) {
  const Operand x = args.operand("x", "x's scales");
  const TensorView out = args.tensor("out");
  LaunchOptions options;
  args.read(options);
  dequantize(x, out, options);
  return {};
}

// Descriptions go back as text: a line for each record, with a tab after each field.

template <class... Fields>
std::string record(const Fields&... fields) {
  std::ostringstream line;
  ((line << fields << '\t'), ...);
  return line.str() + '\n';
}

TVMFFIAny call_build_info(Arguments& /*args*/) {
  const BuildInfo info = build_info();
  return result(record(info.version, info.cuda_version, info.gemm_kernels, info.watchdog));
}

TVMFFIAny call_gpus(Arguments& /*args*/) {
  std::string text;
  for (const GpuInfo& gpu : gpus()) {
    text += record(gpu.name, gpu.compute_major, gpu.compute_minor, gpu.sm_count, gpu.supported);
  }
  return result(text);
}

TVMFFIAny call_kernels(Arguments& /*args*/) {
  static constexpr const char* kLayouts[] = {"per_block", "per_row", "swapped"};
  std::string text;
  for (const KernelShape& shape : kKernels) {
    text += record(kLayouts[static_cast<int>(shape.layout)], shape.tile().rows, shape.tile().cols,
                   shape.is_list, shape.operands);
  }
  return result(text);
}

/// A plan's fields, in the order of `Plan` in python/octile/_plans.py.
auto plan_fields(auto& plan) {
  return std::tie(plan.kernel, plan.cluster.rows, plan.cluster.cols, plan.cluster.k_splits,
                  plan.clusters, plan.stages, plan.output_buffer, plan.band, plan.prefetch_blocks,
                  plan.handover_blocks, plan.stream_weights, plan.fetch_ahead);
}

std::string plan_record(const Plan& plan) {
  return std::apply([](auto... fields) { return record(static_cast<int>(fields)...); },
                    plan_fields(plan));
}

TVMFFIAny call_last_plan(Arguments& /*args*/) {
  return result(plan_record(plan_probe().last_plan));
}

TVMFFIAny call_candidate_plans(Arguments& /*args*/) {
  std::string text;
  for (const Candidate& candidate : candidate_plans(plan_probe().last_request)) {
    text += plan_record(candidate.plan);
  }
  return result(text);
}

TVMFFIAny call_force_plan(Arguments& args) {
  plan_probe().forced.reset();
  if (args.done()) return {};
  Plan plan;
  std::apply([&]<class... Field>(
                 Field&... fields) { ((fields = static_cast<Field>(args.integer("plan"))), ...); },
             plan_fields(plan));
  plan_probe().forced = plan;
  return {};
}

}  // namespace
}  // namespace octile::detail

#define OCTILE_EXPORT(name)                                                                     \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* values,   \
                                                     int32_t count, TVMFFIAny* out) {           \
    octile::detail::Arguments args(#name, values, count);                                       \
    return octile::detail::translate_errors(out,                                                \
                                            [&] { return octile::detail::call_##name(args); }); \
  }

OCTILE_EXPORT(gemm)
OCTILE_EXPORT(grouped_gemm)
OCTILE_EXPORT(grouped_wgrad)
OCTILE_EXPORT(check_routing)
OCTILE_EXPORT(gemm_list)
OCTILE_EXPORT(quantize)
OCTILE_EXPORT(quantize_with_transpose)
OCTILE_EXPORT(dequantize)
OCTILE_EXPORT(build_info)
OCTILE_EXPORT(gpus)
OCTILE_EXPORT(kernels)
OCTILE_EXPORT(last_plan)
OCTILE_EXPORT(candidate_plans)
OCTILE_EXPORT(force_plan)
