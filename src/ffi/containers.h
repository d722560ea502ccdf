// The forms in which descriptions go to Python and come back.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/function.h>

#include <tuple>

namespace octile::detail {

namespace ffi = tvm::ffi;

/// The fields of a NamedTuple, by name.
using Record = ffi::Map<ffi::String, ffi::Any>;

/// Python gets it as a tuple, all at once, where an Array would take a call for each element.
using Integers = ffi::Shape;

/// `fields` is a tuple from host/fields.h.
Integers as_integers(const auto& fields) {
  return std::apply([](auto... field) { return Integers{static_cast<int64_t>(field)...}; }, fields);
}

template <class... Field>
void assign_integers(const std::tuple<Field&...>& fields, const Integers& values) {
  if (values.size() != sizeof...(Field)) {
    TVM_FFI_THROW(ValueError) << "got " << values.size() << " fields; there must be "
                              << sizeof...(Field);
  }
  const int64_t* value = values.begin();
  std::apply([&](Field&... field) { ((field = static_cast<Field>(*value++)), ...); }, fields);
}

}  // namespace octile::detail
