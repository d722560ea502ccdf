// Makes `call_name(Positional&)` a function of the module, with its results and errors.
#pragma once

#include <new>
#include <sstream>
#include <string>

#include "python/arguments.h"

namespace octile::detail {

inline TVMFFIAny result(size_t integer) {
  TVMFFIAny value{};
  value.type_index = kTVMFFIInt;
  value.v_int64 = static_cast<int64_t>(integer);
  return value;
}

inline TVMFFIAny result(const std::string& text) {
  const TVMFFIByteArray bytes{text.data(), text.size()};
  TVMFFIAny value{};
  if (TVMFFIStringFromByteArray(&bytes, &value) != 0) throw std::bad_alloc();
  return value;
}

/// Descriptions go back as text: a line for each record, with a tab after each field.
template <class... Fields>
std::string record(const Fields&... fields) {
  std::ostringstream line;
  ((line << fields << '\t'), ...);
  return line.str() + '\n';
}

template <class Body>
int translate_errors(TVMFFIAny* out, Body body) noexcept {
  try {
    *out = body();
    return 0;
  } catch (const WrongPositional& error) {
    TVMFFIErrorSetRaisedFromCStr("TypeError", error.what());
  } catch (const InvalidArgument& error) {
    TVMFFIErrorSetRaisedFromCStr("ValueError", error.what());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace octile::detail

#define OCTILE_EXPORT(name)                                                                     \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_##name(void* /*self*/, const TVMFFIAny* values,   \
                                                     int32_t count, TVMFFIAny* out) {           \
    octile::detail::Positional args(#name, values, count);                                       \
    return octile::detail::translate_errors(out,                                                \
                                            [&] { return octile::detail::call_##name(args); }); \
  }
