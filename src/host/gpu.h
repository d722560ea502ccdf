// The CUDA runtime and driver, as far as the host code needs them. Nothing here runs before the
// first operation on a GPU tensor.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <span>

#include "core/map_geometry.h"
#include "host/hardware.h"
#include "octile/launch.h"

namespace octile::detail {

struct Grid {
  int64_t ctas;
  int threads;
  int cluster_size = 1;
  int shared_bytes = 0;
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

  /// `params` points to the kernel's first argument. The second is `options.pdl`.
  void launch(const void* entry, const Grid& grid, const void* params,
              const LaunchOptions& options) const;

  /// Waits for the stream. Only the binding's opt-in checks do that.
  void copy_to_host(std::span<std::byte> to, const void* from, Stream stream) const;

  /// The entry of a cubin's only kernel. It stays loaded, since a graph may hold on to it.
  [[nodiscard]] const void* load_gemm(const void* cubin) const;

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

const void* gemm_entry(int kernel);

}  // namespace octile::detail
