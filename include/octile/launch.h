// Options that every operation takes.
#pragma once

struct CUstream_st;

namespace octile {

/// The same type as `cudaStream_t`.
using Stream = CUstream_st*;

struct LaunchOptions {
  /// Must belong to the tensors' device. CPU tensors ignore it, and are done when the call returns.
  Stream stream = nullptr;
  /// Programmatic dependent launch: start while the stream's previous kernel is finishing, and let
  /// the next kernel do the same.
  bool pdl = true;
};

}  // namespace octile
