// Checks on arguments, with errors that name the call, the argument, the value and the way out.
#pragma once

#include <initializer_list>
#include <ostream>
#include <sstream>
#include <string_view>

#include "octile/error.h"
#include "octile/tensor.h"

namespace octile::detail {

/// These print a value in an error message.
struct ShapeOf {
  const TensorView& tensor;
};
std::ostream& operator<<(std::ostream& stream, ShapeOf shape);
std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);

bool is_empty(const TensorView& tensor);
bool has_one_element(const TensorView& tensor);
bool same_shape(const TensorView& a, const TensorView& b);

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kPlainTypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32};

/// An argument. It has no tensor if it was left out.
struct Named {
  std::string_view name;
  const TensorView* tensor;
};

inline const TensorView* address_of(const std::optional<TensorView>& tensor) {
  return tensor ? &*tensor : nullptr;
}

/// Stands for a result that could not be allocated. Every call checks its inputs and its limits
/// before its results, so it can still say whether they are the cause.
inline constexpr TensorView kUnallocated{.rank = -kMaxRank};
/// Thrown on reaching one.
struct ReachedUnallocated : InvalidArgument {
  using InvalidArgument::InvalidArgument;
};

/// Checks one call's arguments. Nothing is formatted until a check fails.
class Checker {
 public:
  /// `item` is the position in a list, if the arguments are one of its problems.
  explicit Checker(std::string_view call, int item = -1) : call_(call), item_(item) {}

  template <class Failure = InvalidArgument, class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << call_ << ": ";
    if (item_ >= 0) message << "problem " << item_ << ": ";
    (message << ... << parts);
    throw Failure(message.str());
  }

  /// Checks that the view is sound, has one of `dtypes`, and is on the same device as the others.
  void tensor(std::string_view name, const TensorView& tensor, DTypes dtypes);

  /// Checks only that its sizes are within the limits.
  void extents(std::string_view name, const TensorView& tensor) const;

  void rank(std::string_view name, const TensorView& tensor, int least, int most,
            std::string_view layout) const;
  void shape(std::string_view name, const TensorView& tensor, const TensorView& expected) const;
  /// An int32 vector of `size` elements, which hold `meaning`.
  void routing(std::string_view name, const TensorView& tensor, int64_t size,
               std::string_view meaning);
  [[nodiscard]] int group_count(std::string_view name, int64_t groups) const;

  /// Checks that no two elements of an output are in the same place.
  void writable(std::string_view name, const TensorView& output) const;
  void apart(std::string_view name, const TensorView& output, std::string_view other_name,
             const TensorView& other) const;
  /// Checks that the outputs overlap neither one another nor an input.
  void all_apart(std::initializer_list<Named> outputs, std::initializer_list<Named> inputs) const;

  /// The device of the first tensor checked.
  [[nodiscard]] Device device() const { return device_; }

 private:
  std::string_view call_;
  int item_;
  std::string_view first_name_;
  Device device_;
};

}  // namespace octile::detail
