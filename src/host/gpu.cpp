#include "host/gpu.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "kernels/entries.h"
#include "octile/error.h"
#include "octile/info.h"

namespace octile {
namespace detail {
namespace {

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call starts clean
  throw Error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(status));
}

void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  throw Error(std::string("CUDA failed to ") + action + ": driver error " + std::to_string(status));
}

template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kApiVersion = 12040;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kApiVersion, cudaEnableDefault),
        "load the driver");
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
  decltype(&cuTensorMapEncodeTiled) encode_map =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "query the device");
  return value;
}

bool is_hopper(int major, int minor) { return major == 9 && minor == 0; }

class LaunchConfig {
 public:
  LaunchConfig(const Grid& grid, const LaunchOptions& options, bool always_cluster = false)
      : config_{dim3(grid.ctas), dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
                options.stream,  attributes_.data(), 0} {
    if (grid.cluster_size > 1 || always_cluster) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {
          static_cast<unsigned>(grid.cluster_size), 1, 1};
    }
    if (options.pdl) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  [[nodiscard]] const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    cudaLaunchAttribute& added = attributes_[config_.numAttrs++];
    added.id = id;
    return added.val;
  }

  std::array<cudaLaunchAttribute, 2> attributes_{};
  cudaLaunchConfig_t config_;
};

template <int... kShard>
const void* shard_entry(int kernel, std::integer_sequence<int, kShard...> /*shards*/) {
  return std::array{&gemm_shard_entry<kShard>...}[kernel % kGemmShards](kernel / kGemmShards);
}

/// This also loads the kernel on the current device.
void allow_all_shared_memory(const void* entry) {
  check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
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
  for (int kernel = 0; kernel < kKernelCount; ++kernel) allow_all_shared_memory(gemm_entry(kernel));
  const auto load = [](std::initializer_list<const void*> entries) {
    cudaFuncAttributes attributes{};
    for (const void* entry : entries)
      check(cudaFuncGetAttributes(&attributes, entry), "load a kernel");
  };
  for (const DType input : {DType::kBFloat16, DType::kFloat16, DType::kFloat32}) {
    load({quantize_entry(input, false), quantize_entry(input, true), combine_entry(input)});
  }
  load({dequantize_entry(), repack_entry(), unflatten_entry(), row_runs_entry(),
        sort_choices_entry(), route_tokens_entry(), list_setup_entry<kShortListCapacity>(),
        list_setup_entry<kLongListCapacity>()});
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

  const auto whole_sms = [](int size) {
    return LaunchConfig({size, kKernels[0].threads(), size, Hardware::shared_bytes_per_cta(1)},
                        {.pdl = false}, /*always_cluster=*/true);
  };
  int largest = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&largest, gemm_entry(0),
                                             whole_sms(kMaxClusterSize).get()),
        "query the device");
  hardware.clusters[1] = sms;
  for (int size = 2; size <= std::min(largest, kMaxClusterSize); ++size) {
    int clusters = 0;
    check(cudaOccupancyMaxActiveClusters(&clusters, gemm_entry(0), whole_sms(size).get()),
          "query the device");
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

const void* gemm_entry(int kernel) {
  return shard_entry(kernel, std::make_integer_sequence<int, kGemmShards>{});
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
void Gpu::launch(const void* entry, const Grid& grid, const void* params,
                 const LaunchOptions& options) const {
  bool pdl = options.pdl;
  std::array<void*, 2> arguments{const_cast<void*>(params), &pdl};
  check(cudaLaunchKernelExC(LaunchConfig(grid, options).get(), entry, arguments.data()),
        "launch a kernel");
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): needs the device to be current
void Gpu::copy_to_host(std::span<std::byte> to, const void* from, Stream stream) const {
  check(cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, stream), "copy values");
  check(cudaStreamSynchronize(stream), "copy values");
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): needs the device to be current
const void* Gpu::load_gemm(const void* cubin) const {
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
  const std::array<cuuint32_t, 4> box{static_cast<cuuint32_t>(k_per_stage(dtype)),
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

BuildInfo build_info() {
#ifdef OCTILE_WATCHDOG
  constexpr bool kWatchdog = true;
#else
  constexpr bool kWatchdog = false;
#endif
  return {OCTILE_VERSION,
          std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10),
          detail::kKernelCount, kWatchdog};
}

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
