// From the caller's tensors of any rank to the back ends' batches of matrices.
#pragma once

#include <array>

#include "core/groups.h"
#include "core/matrix.h"
#include "octile/tensor.h"

namespace octile::detail {

/// 0 for an axis that is missing, or of size 1.
int64_t stride_or_zero(const TensorView& tensor, int axis);

/// The last three dimensions. One that is missing, or of size 1, gets a stride that says so: 0,
/// or 1 for the columns. An empty tensor gets no address.
Matrix as_matrix(const TensorView& tensor);

/// For two views of one shape.
bool are_same_elements(const TensorView& a, const TensorView& b);

/// Makes `groups` read its routing from the vector `values`.
void take_routing(Groups& groups, Grouping grouping, const TensorView& values);

/// The leading dimensions that up to five tensors share, merged as far as their strides allow. One
/// launch covers `rows` and `groups`. Only unusual views leave further dimensions to loop over.
class LeadingAxes {
 public:
  static constexpr int kTensors = 5;
  using Tensors = std::array<const TensorView*, kTensors>;
  using Matrices = std::array<Matrix*, kTensors>;

  /// The first tensor gives the sizes. With `keep_rows`, its rows stay the rows, unmerged.
  LeadingAxes(const Tensors& tensors, bool keep_rows);

  [[nodiscard]] int rows() const { return static_cast<int>(axes_[0].size); }
  [[nodiscard]] int groups() const { return static_cast<int>(axes_[1].size); }
  [[nodiscard]] int64_t launches() const;

  /// Sets the addresses, and the strides of rows and groups, for one of the launches.
  void select(int64_t launch, const Matrices& matrices) const;

 private:
  struct Axis {
    int64_t size = 1;
    std::array<int64_t, kTensors> strides{};
  };

  std::array<void*, kTensors> data_{};
  std::array<Axis, kMaxRank> axes_;
};

}  // namespace octile::detail
