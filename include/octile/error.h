// What a failed call throws.
#pragma once

#include <stdexcept>

namespace octile {

/// Base of everything Octile throws. On its own: an unsupported GPU, or a failure in CUDA.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The arguments were refused. Nothing was launched or written.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

}  // namespace octile
