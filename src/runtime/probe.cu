// A kernel that is never launched. CUDA says how many clusters fit on a GPU only for some kernel.
#include "runtime/gpu.h"

namespace octile::detail {
namespace {

__global__ void probe_kernel(int /*params*/, bool /*pdl*/) {}

}  // namespace

const Kernel<int> kProbeKernel = register_kernel(probe_kernel, SharedMemory::kDynamic);

}  // namespace octile::detail
