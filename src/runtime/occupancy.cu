// A kernel that is never launched. CUDA says how many clusters fit on a GPU only for some kernel.
#include "runtime/gpu.h"

namespace octile::detail {
namespace {

__global__ void occupancy_kernel(int /*params*/, bool /*pdl*/) {}

}  // namespace

const Kernel<int> kOccupancyKernel = register_kernel(occupancy_kernel, SharedMemory::kDynamic);

}  // namespace octile::detail
