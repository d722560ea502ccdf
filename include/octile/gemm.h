// Matrix products: dense, batched, and grouped by expert.
#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "octile/launch.h"
#include "octile/tensor.h"

namespace octile {

/// How a product runs. None of these changes what it computes.
struct ExecutionOptions : LaunchOptions {
  /// Occupy at most this many SMs. 0 means all.
  int num_sms = 0;
  /// Sum in one fixed order, so that a row's bits do not depend on the rows around it.
  bool batch_invariant = false;
  /// A promise that no kernel that may still be running writes `b`'s data, which may then be loaded
  /// before the stream's previous kernel ends.
  bool constant_weights = false;
  /// Device memory, aligned to 256 bytes, of at least the size the call's query returns. It is in
  /// use until the call has finished on the stream.
  std::span<std::byte> scratch;
};

/// The result's columns are heads of `left + right`. Each is written with `gap` untouched columns
/// between its two parts.
struct HeadSplits {
  int left = 0;
  int gap = 0;
  int right = 0;
};

/// What happens to a sum on its way out. It is rounded once, at the end:
///
///     out = round((a @ b.T + bias) * out_scale + (accumulate ? out : 0))
struct OutputOptions {
  /// `[N]`, or `[G, N]` when `b` is `[G, N, K]`. BF16, FP16 or FP32.
  std::optional<TensorView> bias;
  /// A number, or one FP32 element on the tensors' device.
  std::variant<float, TensorView> out_scale = 1.0F;
  bool accumulate = false;
  std::optional<HeadSplits> head_splits;
};

/// An activation, and how the weights hold its inputs.
struct Gate {
  float alpha = 1.0F;
  float beta = 0.0F;
  /// First caps `g` above, and `u` on both sides.
  float limit = std::numeric_limits<float>::infinity();
  /// - "silu" is `g * sigmoid(alpha * g) * (u + beta)`, which by default is SwiGLU.
  /// - "gelu_tanh" is `gelu(g) * (u + beta)`, with GELU in its tanh form.
  /// - "relu2" is `max(g, 0)^2`. There is no `u`, so the weights have N rows and not 2N.
  std::string_view activation = "silu";
  /// Whether gate and up each have 128x128 blocks of their own, rather than those of one matrix. It
  /// is needed where `N % 128 > 64`, since the scales then have the same shape either way.
  std::optional<bool> quantized_apart{};
};

/// Makes `out` the e4m3 data of an operand with 1x128 scales, as `quantize` would.
struct QuantizedOutput {
  TensorView scales;  ///< FP32 `[..., M, ceil(N/128)]`.
  float amax_floor = 0.0F;
  bool power_of_two = false;
};

struct GemmOptions : ExecutionOptions, OutputOptions {
  /// `b` and `bias` have 2N rows, N for `g` and then N for `u`, and `out` has N columns. The
  /// activation comes after the bias and before `out_scale`. `grouped_wgrad` does not take it.
  std::optional<Gate> gate;
  /// Needs `gate`.
  std::optional<QuantizedOutput> quantized_out;
  /// Added last, before the rounding: BF16, FP16 or FP32, in `out`'s shape. It may be `out` itself.
  std::optional<TensorView> residual;
  /// How an `a` that comes unquantized is quantized, as in `quantize`.
  float a_amax_floor = 0.0F;
  bool a_power_of_two = false;
};

/// `out = a @ b.T`, for `a` `[..., M, K]` and `b` `[N, K]`, or `a` `[B, M, K]` and `b` `[B, N, K]`.
/// The data are e4m3. `out` is BF16, FP16, FP32 or e4m3, which saturates.
///
/// `a` may instead be BF16, FP16 or FP32, without scales. The result then has the same bits as if
/// `a` had been quantized in 1x128 blocks first.
void gemm(const Operand& a, const Operand& b, const TensorView& out,
          const GemmOptions& options = {});

/// The scratch that `gemm` needs: none, unless an operand is unquantized, unaligned or not K-major.
size_t gemm_scratch_bytes(const Operand& a, const Operand& b, const TensorView& out,
                          const GemmOptions& options = {});

/// Which rows of `a` meet which expert. The values are int32, and are read on the device.
struct Routing {
  enum class Kind {
    kOffsets,  ///< `[G]` end rows in `a` `[M, K]`.
    kIndices,  ///< `[M]` expert ids. Rows with a negative id are skipped.
    kCounts,   ///< `[G]` rows in use in `a` `[G, max_m, K]`.
  };

  Kind kind = Kind::kOffsets;
  TensorView values;
  /// With offsets, each group starts at the previous end rounded up to a multiple of this.
  int alignment = 1;
  /// Write zeros from each group's end up to the next multiple of `alignment`.
  bool zero_padding = false;
  /// The expected rows in a group, or 0 if unknown. It changes only the speed.
  int expected_rows = 0;
  /// Write zeros to every row of `out` that belongs to no group. Otherwise those are left alone.
  bool zero_unused = false;
  /// With offsets or indices: int32 `[M]`. Row r is then row `gather[r]` of `a` `[T, K]`, or zeros
  /// if there is no such row.
  std::optional<TensorView> gather{};
};

/// Multiplies each group of `a`'s rows by its expert in `b` `[G, N, K]`. Bad routing values are
/// clamped or skipped.
void grouped_gemm(const Operand& a, const Operand& b, const Routing& routing, const TensorView& out,
                  const GemmOptions& options = {});

size_t grouped_gemm_scratch_bytes(const Operand& a, const Operand& b, const Routing& routing,
                                  const TensorView& out, const GemmOptions& options = {});

/// Throws `InvalidArgument` naming the first value that `grouped_gemm` would clamp or skip, apart
/// from the padding id -1. `routing.values` must be a copy on the CPU. `rows` is M, or max_m.
void check_routing(const Routing& routing, int groups, int64_t rows);

/// The same for `Routing::gather`, into an `a` of `tokens` rows.
void check_gather(const TensorView& gather, int64_t tokens);

/// The same for the offsets of `grouped_wgrad`, whose padded groups must fit in `k`.
void check_wgrad_offsets(const TensorView& offsets, int64_t k);

/// One weight gradient per group: `out[g] = a[:, group g] @ b[:, group g].T`, for `a` `[M, K]`,
/// `b` `[N, K]` and `out` `[G, M, N]`. `offsets` are the groups' unpadded ends. Along K each group
/// starts on a multiple of 128 and is padded with zeros, as `quantize_with_transpose` lays it out,
/// so K is a multiple of 128.
///
/// The data may also be flat: one dimension that holds each group's `[M, k]` or `[N, k]` matrix in
/// turn, with scales `[rows, all the groups' blocks]`. They are padded in scratch memory, unless
/// they are aligned and every k is a multiple of 16.
void grouped_wgrad(const Operand& a, const Operand& b, const TensorView& offsets,
                   const TensorView& out, const GemmOptions& options = {});

size_t grouped_wgrad_scratch_bytes(const Operand& a, const Operand& b, const TensorView& offsets,
                                   const TensorView& out, const GemmOptions& options = {});

}  // namespace octile
