// Checks a product's arguments, and lowers them to a Product.
#pragma once

#include "check/checker.h"
#include "check/views.h"
#include "gemm/core/product.h"
#include "octile/gemm.h"

namespace octile::detail {

/// Of a dense product, the tensors other than `a`'s scales that have a row for each token.
struct TokenTensors {
  TensorView a;
  TensorView out;
  std::optional<TensorView> out_scales;
  std::optional<TensorView> residual;
};

/// A dense product. Unusual views of `a` make it several.
struct DenseProduct {
  Product first;
  std::optional<LeadingAxes> axes;
  /// Set if `a` is unquantized, and the rows do not merge into one matrix.
  std::optional<TokenTensors> scattered;

  /// Makes rows, groups and launches of the leading dimensions. See LeadingAxes for `keep_rows`.
  void merge_axes(const TokenTensors& tensors, const TensorView& token_scales, bool keep_rows);

  [[nodiscard]] int64_t count() const { return axes ? axes->launches() : 1; }
  [[nodiscard]] Product operator[](int64_t index) const;
};

DenseProduct validate_gemm(const Operand& a, const Operand& b, const TensorView& out,
                           const GemmOptions& options);
Product validate_grouped_gemm(const Operand& a, const Operand& b, const Routing& routing,
                              const TensorView& out, const GemmOptions& options);
Product validate_grouped_wgrad(const Operand& a, const Operand& b, const TensorView& offsets,
                               const TensorView& out, const GemmOptions& options,
                               bool offsets_are_lengths = false);

/// One problem of a list. The caller checks for overlaps, which may be between problems.
Problem validate_list_problem(Checker& check, const Operand& a, const Operand& b,
                              const TensorView& out, const OutputOptions& options);

/// The gathering loader holds a row's place in 32 bits, in units of 16 bytes.
bool can_gather_from(const Matrix& tokens, int64_t rows, int64_t k);
void validate_execution(const Checker& check, const ExecutionOptions& options);

inline constexpr int kLeastTileRows = 16;

/// Refuses a product with more tiles than the scheduler can count.
void validate_tile_count(const Checker& check, double tiles, int tile_rows = kLeastTileRows);
double most_tiles(double rows, double cols);

/// Calls `visit(name, view)` for each tensor that a product reads.
template <class Visit>
void for_each_input(const Operand& a, const Operand& b, const OutputOptions& options, Visit visit) {
  visit("a", a.data);
  visit("b", b.data);
  if (a.scales) visit("a's scales", *a.scales);
  if (b.scales) visit("b's scales", *b.scales);
  if (options.bias) visit("bias", *options.bias);
  if (const auto* scale = std::get_if<TensorView>(&options.out_scale)) visit("out_scale", *scale);
}

}  // namespace octile::detail
