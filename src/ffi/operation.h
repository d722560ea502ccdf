// Makes a function of Arguments callable from Python. The binding uses only tvm-ffi's stable ABI,
// so one binary serves every Python and torch.
#pragma once

#include <functional>

#include "ffi/arguments.h"

namespace octile::detail {

/// What an operation hands back: nothing, the bytes of scratch memory that it lacks, or a function.
struct Reply {
  TVMFFIAny value{};

  /// Nothing was launched. Python allocates that much, and calls again.
  static Reply lacks_scratch(size_t bytes);
  static Reply function(Signature signature, std::function<Reply(Arguments&)> body);
};

/// `values` are the name that errors give the call, and then its arguments' names.
int bind(Reply (*body)(Arguments&), std::span<const TVMFFIAny> values, TVMFFIAny* out) noexcept;

}  // namespace octile::detail

/// Defines the operation `name`, as a function of `args`. Python binds it to its declaration.
#define OCTILE_OPERATION(name)                                                                     \
  static Reply operation_##name(Arguments& args);                                                  \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_bind_##name(void* /*self*/, const TVMFFIAny* values, \
                                                          int32_t count, TVMFFIAny* out) {         \
    return bind(operation_##name, {values, static_cast<size_t>(count)}, out);                      \
  }                                                                                                \
  static Reply operation_##name(Arguments& args)
