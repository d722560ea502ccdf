#include "runtime/gpu.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "octile/error.h"
#include "octile/info.h"
#include "sm90/shared_memory.h"

namespace octile {
namespace detail {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call starts clean
  throw Error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(status));
}

template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kApiVersion = 12040;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kApiVersion, cudaEnableDefault),
        "load the driver");
  if (address == nullptr) throw Error(std::string("the CUDA driver lacks ") + name + "; update it");
  return reinterpret_cast<Function*>(address);
}

/// Looked up at run time, so that the library loads where there is no driver.
struct Driver {
  decltype(&cuCtxGetCurrent) get_context =
      driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set_context =
      driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  decltype(&cuStreamGetCtx) context_of =
      driver_function<decltype(cuStreamGetCtx)>("cuStreamGetCtx");
  decltype(&cuCtxGetId) context_id = driver_function<decltype(cuCtxGetId)>("cuCtxGetId");
  decltype(&cuCtxGetDevResource) resources_of =
      driver_function<decltype(cuCtxGetDevResource)>("cuCtxGetDevResource");
  decltype(&cuGetErrorString) describe_error =
      driver_function<decltype(cuGetErrorString)>("cuGetErrorString");
  decltype(&cuLaunchKernelEx) launch =
      driver_function<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
  decltype(&cuTensorMapEncodeTiled) encode_map =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().describe_error(status, &reason);
  throw Error(std::string("CUDA failed to ") + action + ": " +
              (reason != nullptr ? reason : "unknown error"));
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

bool is_hopper(int major, int minor) { return major == 9 && minor == 0; }

/// This also loads the kernel on the current device.
void allow_all_shared_memory(const void* function) {
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Hardware::shared_bytes_per_cta(1)),
        "load a kernel");
}

/// Lets this thread make any call without spoiling a graph that is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

void load_kernels() {
  for (auto& [function, shared_memory, handle] : registered_kernels()) {
    if (handle == nullptr) {
      cudaKernel_t kernel = nullptr;
      check(cudaGetKernel(&kernel, function), "load a kernel");
      handle = kernel;
    }
    cudaFuncAttributes attributes{};
    shared_memory == SharedMemory::kDynamic
        ? allow_all_shared_memory(function)
        : check(cudaFuncGetAttributes(&attributes, function), "load a kernel");
  }
}

/// The device must be current.
void set_up_once(int device) {
  static std::array<std::atomic<bool>, 256> is_ready;
  static std::mutex mutex;
  if (is_ready.at(device).load(std::memory_order_acquire)) return;
  const std::scoped_lock lock(mutex);
  if (is_ready[device]) return;
  require_hopper(device, attribute(cudaDevAttrComputeCapabilityMajor, device),
                 attribute(cudaDevAttrComputeCapabilityMinor, device));
  load_kernels();
  is_ready[device] = true;
}

/// `context` must be current, since occupancy is worked out for the current one.
Hardware measure_hardware(int device, CUcontext context) {
  const RelaxedCapture relaxed;
  CUdevResource share{};
  check(driver().resources_of(context, &share, CU_DEV_RESOURCE_TYPE_SM), "query the device");
  const int sms = static_cast<int>(share.sm.smCount);
  const int64_t memory_khz = attribute(cudaDevAttrMemoryClockRate, device);
  const int bytes_per_clock = 2 * attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8;
  Hardware hardware{
      .sms = sms,
      .memory_gb_per_s = std::max(1, static_cast<int>(memory_khz * bytes_per_clock / 1'000'000)),
      .device = device,
      .is_partial = sms < attribute(cudaDevAttrMultiProcessorCount, device)};

  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  const auto whole_sms = [&](unsigned size) {
    cluster.val.clusterDim = {size, 1, 1};
    return cudaLaunchConfig_t{size,    kWarpSize, Hardware::shared_bytes_per_cta(1),
                              nullptr, &cluster,  1};
  };
  const void* kernel = kOccupancyKernel.entry->function;
  cudaLaunchConfig_t config = whole_sms(kMaxClusterSize);
  int largest = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&largest, kernel, &config), "query the device");
  hardware.clusters[1] = sms;
  for (int size = 2; size <= std::min(largest, kMaxClusterSize); ++size) {
    config = whole_sms(size);
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "query the device");
    hardware.clusters[size] = std::min(clusters, sms / size);
  }
  return hardware;
}

CUtensorMapDataType map_type(DType dtype) {
  // Only TMA's additions, which are in FP32, look at more than the size.
  if (dtype == DType::kFloat32) return CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  return element_bytes(dtype) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8;
}

}  // namespace

void require_hopper(int device, int major, int minor) {
  if (is_hopper(major, minor)) return;
  throw Error("cuda:" + std::to_string(device) + " has compute capability " +
              std::to_string(major) + "." + std::to_string(minor) +
              ", but Octile needs a Hopper GPU (9.0, such as an H100 or H200); use one, or move "
              "the tensors to the cpu");
}

Gpu::Gpu(int index) : index_(index) {
  // A new thread has no context, and the runtime would report device 0 for it.
  check(driver().get_context(&context_.previous), "find the current context");
  int current = -1;
  if (context_.previous != nullptr) check(cudaGetDevice(&current), "find the current device");
  if (current != index) {
    context_.restore = driver().set_context;
    check(cudaSetDevice(index), "select the tensors' device");
  }
  set_up_once(index);
}

const Hardware& Gpu::hardware(Stream stream) const {
  CUcontext context = nullptr;
  check(driver().context_of(stream, &context), "find the stream's context");
  unsigned long long id = 0;  // unlike the handle, it is never used again
  check(driver().context_id(context, &id), "find the stream's context");

  thread_local std::map<unsigned long long, Hardware> known;
  if (const auto found = known.find(id); found != known.end()) return found->second;
  ContextRestorer restorer{nullptr, driver().set_context};
  check(driver().get_context(&restorer.previous), "find the current context");
  check(driver().set_context(context), "select the stream's context");
  return known[id] = measure_hardware(index_, context);
}

Gpu::ContextRestorer::~ContextRestorer() {
  if (restore != nullptr) restore(previous);
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): needs the device to be current
void Gpu::launch_by_handle(const void* handle, const Grid& grid, const void* params,
                           const LaunchOptions& options) const {
  std::array<CUlaunchAttribute, 3> attributes{};
  CUlaunchConfig config{static_cast<unsigned>(grid.ctas),
                        static_cast<unsigned>(grid.y.ctas),
                        static_cast<unsigned>(grid.z.ctas),
                        static_cast<unsigned>(grid.threads),
                        1,
                        1,
                        static_cast<unsigned>(grid.shared_bytes),
                        options.stream,
                        attributes.data(),
                        0};
  const auto add = [&](CUlaunchAttributeID id) -> CUlaunchAttributeValue& {
    CUlaunchAttribute& added = attributes[config.numAttrs++];
    added.id = id;
    return added.value;
  };
  if (grid.cluster_size * grid.y.cluster_size * grid.z.cluster_size > 1) {
    add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {
        static_cast<unsigned>(grid.cluster_size), static_cast<unsigned>(grid.y.cluster_size),
        static_cast<unsigned>(grid.z.cluster_size)};
  }
  bool pdl = options.pdl;
  if (pdl)
    add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
        .programmaticStreamSerializationAllowed = 1;
  // An SM divides its memory between L1 and shared memory only while it is empty. So a short kernel
  // that asked for little would keep a GEMM from starting beside it.
  constexpr int64_t kShortKernelThreads = 1 << 19;
  if (pdl && grid.ctas * grid.y.ctas * grid.z.ctas * grid.threads <= kShortKernelThreads) {
    add(CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT).sharedMemCarveout =
        CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
  }
  std::array<void*, 2> arguments{const_cast<void*>(params), &pdl};
  // Going through the runtime would take 0.3 us longer.
  check(driver().launch(&config, static_cast<CUfunction>(const_cast<void*>(handle)),
                        arguments.data(), nullptr),
        "launch a kernel");
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): needs the device to be current
void Gpu::copy_to_host(std::span<std::byte> to, const void* from, Stream stream) const {
  check(cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, stream), "copy values");
  check(cudaStreamSynchronize(stream), "copy values");
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): needs the device to be current
const void* Gpu::load_cubin(const void* cubin) const {
  const RelaxedCapture relaxed;
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, cubin, nullptr, nullptr, 0, nullptr, nullptr, 0),
        "load a kernel");
  cudaKernel_t kernel = nullptr;
  check(cudaLibraryEnumerateKernels(&kernel, 1, library), "load a kernel");
  allow_all_shared_memory(kernel);
  return kernel;
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): needs the device to be current
void Gpu::encode(CUtensorMap& map, const MapGeometry& geometry, DType dtype, int box_rows,
                 bool fetch_ahead) const {
  std::array<cuuint64_t, 4> sizes{};
  std::array<cuuint64_t, 3> strides{};
  std::ranges::copy(geometry.sizes, sizes.begin());
  std::ranges::copy(geometry.stride_bytes, strides.begin());
  const std::array<cuuint32_t, 4> box{
      static_cast<cuuint32_t>(kSwizzleRowBytes / element_bytes(dtype)),
      static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  check(driver().encode_map(
            &map, map_type(dtype), geometry.rank, const_cast<void*>(geometry.address), sizes.data(),
            strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B,
            fetch_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a tensor to TMA");
}

}  // namespace detail

std::vector<GpuInfo> gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<GpuInfo> found;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    detail::check(cudaGetDeviceProperties(&properties, device), "query the device");
    found.push_back({properties.name, properties.major, properties.minor,
                     properties.multiProcessorCount,
                     detail::is_hopper(properties.major, properties.minor)});
  }
  return found;
}

}  // namespace octile
