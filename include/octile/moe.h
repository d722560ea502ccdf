// A whole layer of experts, and the steps around its products.
#pragma once

#include <cstddef>
#include <optional>

#include "octile/gemm.h"

namespace octile {

/// The most experts that one token can choose.
inline constexpr int kMaxTopK = 256;

struct SortOptions : LaunchOptions {
  /// int32 `[all experts]`: each id's expert on this device, or -1 if it is elsewhere.
  std::optional<TensorView> expert_map;
};

struct RouteOptions : LaunchOptions {
  /// As in `SortOptions`.
  std::optional<TensorView> expert_map;
  /// As in `quantize`.
  float amax_floor = 0.0F;
  bool power_of_two = false;
  /// Write zeros to the rows after the last expert's, which are otherwise left alone.
  bool zero_unused = false;
};

/// Tokens sorted by expert, with a row for each choice.
struct RoutedTokens {
  Operand tokens;      ///< e4m3 `[T * top_k, H]` and FP32 1x128 scales.
  TensorView offsets;  ///< Contiguous int32 `[E]`: each expert's end row, for `grouped_gemm`.
  TensorView rows;  ///< Contiguous int32 `[T, top_k]`: each choice's row, or -1 if it is dropped.
};

/// Copies each token of `x` `[T, H]` to a row of every expert that `topk_ids` `[T, top_k]` (int32
/// or int64) names. An expert's rows are in the order of `topk_ids`. Ids that name no expert, such
/// as -1, are dropped. BF16, FP16 and FP32 tokens are quantized; e4m3 ones keep their bits.
void moe_route(const Operand& x, const TensorView& topk_ids, const RoutedTokens& out,
               const RouteOptions& options = {});

/// Which row each choice gets, and which token each row reads. All are contiguous int32.
struct SortedChoices {
  TensorView offsets;  ///< `[E]`, as in `RoutedTokens`.
  TensorView rows;     ///< `[T, top_k]`, as in `RoutedTokens`.
  TensorView tokens;   ///< `[T * top_k]`: each row's token, or -1, for `Routing::gather`.
};

/// `moe_route` without the copies.
void moe_sort(const TensorView& topk_ids, const SortedChoices& out,
              const SortOptions& options = {});

/// `out[t] = sum over j of topk_weights[t, j] * y[rows[t, j]]`, added in FP32 in the order of j and
/// rounded once. Choices whose row is outside `y` `[R, H]` are left out. `rows` is contiguous
/// int32, and the other tensors are BF16, FP16 or FP32. `residual` `[T, H]` is added last, before
/// the rounding. It may be `out` itself.
void moe_combine(const TensorView& y, const TensorView& rows, const TensorView& topk_weights,
                 const TensorView& out, const LaunchOptions& options = {},
                 const std::optional<TensorView>& residual = {});

struct MoeOptions : ExecutionOptions {
  Gate gate;
  std::optional<TensorView> gate_up_bias;  ///< `[E, 2I]` or `[2I]`.
  std::optional<TensorView> down_bias;     ///< `[E, H]` or `[H]`.
  /// As in `RouteOptions`. The last two hold for the tokens and for the activations.
  std::optional<TensorView> expert_map;
  float amax_floor = 0.0F;
  bool power_of_two = false;
  /// As in `moe_combine`. It may be `x`, `out` or both.
  std::optional<TensorView> residual;
};

/// `moe_route`, a gated `grouped_gemm` with `w_gate_up` `[E, 2I, H]` and quantized output, a
/// `grouped_gemm` with `w_down` `[E, H, I]`, and `moe_combine`. The experts' outputs are FP32 if
/// `out` is, and otherwise BF16: in FP16 they could overflow before their weights are applied.
/// `out` `[T, H]` may be `x` itself.
void moe(const Operand& x, const Operand& w_gate_up, const Operand& w_down,
         const TensorView& topk_ids, const TensorView& topk_weights, const TensorView& out,
         const MoeOptions& options = {});

/// For BF16 output, about `T * top_k * (2H + I)` bytes, of which the first term stops near 512 MiB.
size_t moe_scratch_bytes(const Operand& x, const Operand& w_gate_up, const Operand& w_down,
                         const TensorView& topk_ids, const TensorView& topk_weights,
                         const TensorView& out, const MoeOptions& options = {});

/// Throws `InvalidArgument` naming the first value that would make `moe` or `moe_route` drop a
/// choice, apart from -1. The tensors must be copies on the CPU. `experts` counts this device's.
void check_topk_ids(const TensorView& topk_ids, int experts,
                    const std::optional<TensorView>& expert_map = {});

}  // namespace octile
