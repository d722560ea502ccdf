// The CUDA runtime and driver, as far as the host code needs them. Nothing here runs before the
// first operation on a GPU tensor.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <span>

#include "octile/launch.h"
#include "runtime/hardware.h"
#include "runtime/kernel.h"
#include "sm90/tensor_map.h"

namespace octile::detail {

struct Grid {
  int64_t ctas;
  int threads;
  int cluster_size = 1;
  int shared_bytes = 0;

  /// `ctas` and `cluster_size` are along x, which for most kernels is the only axis.
  struct Axis {
    int ctas = 1;
    int cluster_size = 1;
  };
  Axis y{};
  Axis z{};
};

/// Makes a GPU current until the end of the scope. Its first use checks that it is a Hopper, and
/// loads every kernel, so that no later call has to.
class Gpu {
 public:
  explicit Gpu(int index);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;

  /// The part of the GPU that `stream` runs on. In a green context that is not all of it.
  [[nodiscard]] const Hardware& hardware(Stream stream) const;

  template <class Params>
  void launch(Kernel<Params> kernel, const Grid& grid, const Params& params,
              const LaunchOptions& options) const {
    launch_by_handle(kernel.entry->handle, grid, &params, options);
  }

  /// For a kernel from `load_cubin`. `params` points to its first argument.
  void launch_by_handle(const void* handle, const Grid& grid, const void* params,
                        const LaunchOptions& options) const;

  /// Waits for the stream. Only the binding's opt-in checks do that.
  void copy_to_host(std::span<std::byte> to, const void* from, Stream stream) const;

  /// The handle of a cubin's only kernel, which may use all of an SM's shared memory. It stays
  /// loaded, since a graph may hold on to it.
  [[nodiscard]] const void* load_cubin(const void* cubin) const;

  /// A map with 128-byte swizzled boxes of `box_rows` rows.
  void encode(CUtensorMap& map, const MapGeometry& geometry, DType dtype, int box_rows,
              bool fetch_ahead) const;

 private:
  /// Puts the caller's context back, if it was replaced.
  struct ContextRestorer {
    CUcontext previous = nullptr;
    decltype(&cuCtxSetCurrent) restore = nullptr;
    ~ContextRestorer();
  };

  ContextRestorer context_;
  int index_;
};

/// Throws unless the compute capability is the one that the kernels are built for.
void require_hopper(int device, int major, int minor);

extern const Kernel<int> kOccupancyKernel;

}  // namespace octile::detail
