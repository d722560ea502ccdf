// Many separately allocated products in one launch.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "octile/gemm.h"

namespace octile {

/// `out = a @ b.T`, for `a` `[M, K]` and `b` `[N, K]`. All the data of a list have one type: e4m3,
/// or BF16 or FP16 without scales. All its outputs have one type too.
struct ListProblem {
  Operand a;
  Operand b;
  TensorView out;
  OutputOptions options{};
};

/// Device arrays of one address per problem. Each array that is given replaces the `data` of the
/// matching views, which then give only types, shapes and strides.
///
/// The host cannot see these addresses, so it cannot repack what they point to: `a` and `b` must be
/// K-major, and they and `out` must start on multiples of 16 bytes. The set-up kernel traps on an
/// address that does not.
struct ListAddresses {
  const void* const* a = nullptr;
  const void* const* a_scales = nullptr;
  const void* const* b = nullptr;
  const void* const* b_scales = nullptr;
  void* const* out = nullptr;
};

/// A prepared list. Its description is written to `options.scratch` once, on `options.stream`. The
/// scratch and the tensors must outlive the last run.
class GemmList {
 public:
  GemmList(std::span<const ListProblem> problems, const ExecutionOptions& options,
           const ListAddresses& addresses = {});

  /// Computes every product from what the tensors hold when `stream` gets there.
  void run(Stream stream = nullptr) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

/// Prepares a list and runs it once.
void gemm_list(std::span<const ListProblem> problems, const ExecutionOptions& options,
               const ListAddresses& addresses = {});

size_t gemm_list_scratch_bytes(std::span<const ListProblem> problems,
                               const ListAddresses& addresses = {});

}  // namespace octile
