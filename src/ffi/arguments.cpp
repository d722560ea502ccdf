#include "ffi/arguments.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/string.h>

#include <stdexcept>
#include <utility>

namespace octile::detail {
namespace {

constexpr TVMFFIAny kNone{};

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

const DLTensor* as_tensor(const TVMFFIAny& value) {
  if (value.type_index == kTVMFFIDLTensorPtr) return static_cast<const DLTensor*>(value.v_ptr);
  return value.type_index == kTVMFFITensor ? TVMFFITensorGetDLTensorPtr(value.v_obj) : nullptr;
}

std::span<const TVMFFIAny> items_of(const TVMFFIAny& list) {
  const auto* array = tvm::ffi::AnyView::CopyFromTVMFFIAny(list).as<tvm::ffi::ArrayObj>();
  return {reinterpret_cast<const TVMFFIAny*>(array->begin()), array->size()};
}

std::optional<std::string> as_text(const TVMFFIAny& value) {
  return tvm::ffi::AnyView::CopyFromTVMFFIAny(value).try_cast<std::string>();
}

const char* python_type(const TVMFFIAny& value) {
  switch (value.type_index) {
    case kTVMFFINone: return "None";
    case kTVMFFIBool: return "a bool";
    case kTVMFFIInt: return "an int";
    case kTVMFFIFloat: return "a float";
    case kTVMFFIArray: return "a list or tuple";
    default: return as_tensor(value) ? "a tensor" : as_text(value) ? "a str" : "of another type";
  }
}

}  // namespace

Signature::Signature(std::string call, std::vector<std::string> names)
    : call_(std::move(call)), names_(std::move(names)) {
  if (names_.size() > 64) throw std::logic_error(call_ + " declares more than 64 arguments");
  for (int position = 0; position < std::ssize(names_); ++position) {
    const uint64_t hash = Name(names_[position]).hash();
    slots_[slot_of(hash)] = {hash, position};
  }
}

std::string Signature::describe(int position) const {
  std::string text;
  for (const char letter : names_.at(position)) {
    letter == '.' ? text += "'s " : text += letter;
  }
  return text;
}

Arguments::Arguments(const Signature& signature, std::span<const TVMFFIAny> values)
    : signature_(signature),
      results_(static_cast<Results>(values.front().v_int64)),
      values_(values.subspan(2)),
      scratch_(as_tensor(values[1])) {}

const TVMFFIAny* Arguments::declared(Name name) {
  const int position = signature_.position(name);
  if (position < 0) return nullptr;
  was_read_ |= uint64_t{1} << position;
  const TVMFFIAny& value = values_[position];
  if (item_ < 0 || value.type_index != kTVMFFIArray) return &value;
  const std::span<const TVMFFIAny> items = items_of(value);
  if (items.empty()) return &kNone;
  if (std::ssize(items) != items_) {
    Checker(signature_.call())
        .fail(describe(name), " has ", items.size(), " items but a has ", items_);
  }
  return &items[item_];
}

bool Arguments::has(Name name) {
  const TVMFFIAny* value = declared(name);
  return value != nullptr && value->type_index != kTVMFFINone;
}

std::string Arguments::describe(Name name) const {
  return signature_.describe(signature_.position(name));
}

void Arguments::wrong_type(Name name, const TVMFFIAny& value, const char* expected) const {
  checker().fail<WrongType>(describe(name), " is ", python_type(value), "; it must be ", expected);
}

void Arguments::read(Name name, bool& value) {
  const TVMFFIAny* given = declared(name);
  if (given == nullptr) return;
  if (given->type_index != kTVMFFIBool && given->type_index != kTVMFFIInt) {
    wrong_type(name, *given, "a bool");
  }
  value = given->v_int64 != 0;
}

void Arguments::read(Name name, int64_t& value) {
  const TVMFFIAny* given = declared(name);
  if (given == nullptr) return;
  if (given->type_index != kTVMFFIInt) wrong_type(name, *given, "an int");
  value = given->v_int64;
}

void Arguments::read(Name name, int& value) {
  const auto wide = get<int64_t>(name, value);
  if (!std::in_range<int>(wide)) {
    checker().fail(describe(name), " is ", wide, "; it must fit in 32 bits");
  }
  value = static_cast<int>(wide);
}

void Arguments::read(Name name, float& value) {
  const TVMFFIAny* given = declared(name);
  if (given == nullptr) return;
  const bool is_int = given->type_index == kTVMFFIInt;
  if (!is_int && given->type_index != kTVMFFIFloat) wrong_type(name, *given, "a number");
  value = is_int ? static_cast<float>(given->v_int64) : static_cast<float>(given->v_float64);
}

void Arguments::read(Name name, std::string_view& value) {
  const TVMFFIAny* given = declared(name);
  if (given == nullptr) return;
  std::optional<std::string> text = as_text(*given);
  if (!text) wrong_type(name, *given, "a str");
  value = texts_.emplace_front(std::move(*text));
}

void Arguments::read(Name name, std::optional<TensorView>& value) {
  if (has(name)) value = tensor(name);
}

TensorView Arguments::tensor(Name name) {
  const TVMFFIAny* given = declared(name);
  if (given == nullptr) throw Error(signature_.call() + " lacks a tensor that the library reads");
  const DLTensor* source = as_tensor(*given);
  if (source == nullptr) wrong_type(name, *given, "a tensor");
  const std::optional<DType> dtype = to_dtype(source->dtype);
  if (!dtype) {
    checker().fail(describe(name), " has a dtype that no operation takes (DLPack code ",
                   int{source->dtype.code}, ", ", int{source->dtype.bits}, " bits); convert it");
  }
  if (source->ndim > kMaxRank) {
    checker().fail(describe(name), " has ", source->ndim, " dimensions; at most ", kMaxRank,
                   " are supported");
  }
  const DLDeviceType place = source->device.device_type;
  if (place != kDLCUDA && place != kDLCPU && place != kDLCUDAHost) {
    checker().fail(describe(name), " is on a device that is neither the cpu nor cuda; move it");
  }
  TensorView value{static_cast<char*>(source->data) + source->byte_offset, *dtype,
                   place == kDLCUDA ? Device::cuda(source->device.device_id) : Device::cpu(),
                   source->ndim};
  int64_t packed_stride = 1;
  for (int axis = value.rank - 1; axis >= 0; --axis) {
    value.shape[axis] = source->shape[axis];
    value.strides[axis] = source->strides != nullptr ? source->strides[axis] : packed_stride;
    if (source->strides == nullptr) packed_stride *= value.shape[axis];
  }
  if (value.device.is_cuda()) gpu_ = value.device.index;
  return value;
}

Operand Arguments::operand(Name name) {
  const Name scales = name.part(".scales");
  return has(scales) ? Operand{tensor(name), tensor(scales)} : Operand{tensor(name)};
}

TensorView Arguments::result(Name name) {
  return results_ == Results::kUnallocated ? kUnallocated : tensor(name);
}

Operand Arguments::quantized_result(Name name) {
  return {result(name), result(name.part(".scales"))};
}

int Arguments::count(Name name) { return static_cast<int>(items_of(*declared(name)).size()); }

void Arguments::select_item(int item, int count) {
  item_ = item;
  items_ = count;
}

void Arguments::finish(LaunchOptions& options) {
  read("pdl", options.pdl);
  if (gpu_ >= 0) options.stream = static_cast<Stream>(TVMFFIEnvGetStream(kDLCUDA, gpu_));
  for (int position = 0; position < std::ssize(values_); ++position) {
    const TVMFFIAny& value = values_[position];
    if ((was_read_ >> position & 1) != 0 || value.type_index == kTVMFFINone) continue;
    if (value.type_index == kTVMFFIArray && items_of(value).empty()) continue;
    checker().fail("got ", signature_.describe(position), ", which has no use here");
  }
}

std::span<std::byte> Arguments::scratch() const {
  if (scratch_ == nullptr) return {};
  return {static_cast<std::byte*>(scratch_->data) + scratch_->byte_offset,
          static_cast<size_t>(scratch_->shape[0])};
}

}  // namespace octile::detail
