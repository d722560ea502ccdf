// Reads the arguments of a call from Python. They are positional and flat, in the order that
// python/octile/ passes them.
#pragma once

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <string>

#include "host/checker.h"
#include "octile/octile.h"

namespace octile::detail {

struct WrongPositional : InvalidArgument {
  using InvalidArgument::InvalidArgument;
};

inline std::optional<DType> to_dtype(DLDataType type) {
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
class Positional {
 public:
  Positional(const char* call, const TVMFFIAny* values, int count)
      : call_(call), values_(values, count) {}

  /// For errors, where users know the call by another name.
  Positional& renamed(const char* call) {
    call_ = call;
    return *this;
  }

  [[nodiscard]] const char* call() const { return call_; }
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

  /// A tensor of three axes, and then their new order as decimal digits.
  TensorView permuted_tensor(const char* name) {
    const TensorView original = tensor(name);
    Checker(call_).rank(name, original, 3, 3, "of 3 dimensions");
    TensorView view = original;
    for (int axis = 2, order = integer("the order"); axis >= 0; --axis, order /= 10) {
      view.shape[axis] = original.shape.at(order % 10);
      view.strides[axis] = original.strides.at(order % 10);
    }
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

  void read(GemmOptions& options) {
    read(static_cast<OutputOptions&>(options));
    read(static_cast<ExecutionOptions&>(options));
  }

  Gate gate() { return {number("gate's alpha"), number("gate's beta"), number("gate's limit")}; }

  /// The options of a gated product that come before its output.
  void read_gating(GemmOptions& options) {
    options.gate = gate();
    const std::optional<TensorView> scales = optional_tensor("out's scales");
    const float amax_floor = number("amax_floor");
    const bool power_of_two = flag("power_of_two");
    if (scales) options.quantized_out = {*scales, amax_floor, power_of_two};
  }

  /// What `RouteOptions` and `MoeOptions` have in common.
  void read_route_options(auto& options) {
    options.expert_map = optional_tensor("expert_map");
    options.amax_floor = number("amax_floor");
    options.power_of_two = flag("power_of_two");
  }

  Routing routing() {
    static constexpr const char* kNames[] = {"offsets", "indices", "counts"};
    const int kind = integer("the routing's kind");
    return {static_cast<Routing::Kind>(kind), tensor(kNames[kind]), integer("alignment"),
            flag("zero_padding"), integer_or(0, "expected_rows")};
  }

  [[nodiscard]] Device device() const { return {gpu_}; }
  [[nodiscard]] Stream stream() const {
    return gpu_ < 0 ? nullptr : static_cast<Stream>(TVMFFIEnvGetStream(kDLCUDA, gpu_));
  }

 private:
  static const DLTensor* as_tensor(const TVMFFIAny& value) {
    if (value.type_index == kTVMFFIDLTensorPtr) return static_cast<const DLTensor*>(value.v_ptr);
    return value.type_index == kTVMFFITensor ? TVMFFITensorGetDLTensorPtr(value.v_obj) : nullptr;
  }

  [[nodiscard]] const TVMFFIAny& peek() const {
    if (done()) throw WrongPositional(std::string(call_) + ": too few arguments");
    return values_.front();
  }

  const TVMFFIAny& next() {
    const TVMFFIAny& value = peek();
    values_ = values_.subspan(1);
    return value;
  }

  [[noreturn]] void wrong_type(const char* name, const char* expected) const {
    throw WrongPositional(std::string(call_) + ": " + name + " must be " + expected);
  }

  const char* call_;
  std::span<const TVMFFIAny> values_;
  int gpu_ = -1;
  bool only_checks_ = false;
};

}  // namespace octile::detail
