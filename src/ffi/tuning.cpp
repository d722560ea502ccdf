// The functions behind python/octile/_runtime/tuning.py. "Last" means this thread's latest product.
#include "host/tuning.h"

#include "host/fields.h"
#include "host/gpu.h"
#include "host/sources.h"
#include "host/specialize.h"
#include "host/tuning_folder.h"
#include "ffi/containers.h"

namespace octile::detail {
namespace {

/// Paths go as bytes, since they need not be UTF-8.
Record describe(const StoredTable& stored) {
  ffi::Array<Record> entries;
  for (const TunedPlan& entry : stored.table.entries()) {
    entries.push_back({{"request", as_integers(request_fields(entry.request))},
                       {"is_specialized", !entry.cubin.empty()}});
  }
  return {{"path", ffi::Bytes(stored.path.string())},
          {"build", stored.owner.build},
          {"device", stored.owner.device},
          {"entries", entries},
          {"fault", stored.fault}};
}

Record describe_table(int device) { return describe(read_table(device)); }

ffi::Array<Record> describe_all_tables() {
  ffi::Array<Record> records;
  for (const StoredTable& stored : read_all_tables()) records.push_back(describe(stored));
  return records;
}

void save_last_plan(const ffi::Bytes& cubin) {
  save_tuned(plan_probe().last_request, plan_probe().last_choice.plan,
             {cubin.data(), cubin.size()});
}

ffi::Map<ffi::String, ffi::Bytes> describe_kernel_headers() {
  ffi::Map<ffi::String, ffi::Bytes> headers;
  for (const auto& [name, text] : kernel_headers()) {
    headers.Set(std::string(name), ffi::Bytes(text.data(), text.size()));
  }
  return headers;
}

std::string last_program() {
  return specialized_program(plan_probe().last_request, plan_probe().last_choice.plan);
}

bool last_was_specialized() { return plan_probe().last_choice.specialized != nullptr; }

/// Loads it on the last product's GPU. No bytes mean no kernel.
void force_kernel(const ffi::Bytes& cubin) {
  PlanProbe& probe = plan_probe();
  probe.forced_kernel =
      cubin.size() == 0 ? nullptr : Gpu(probe.last_request.hardware.device).load_gemm(cubin.data());
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(tuning_table, describe_table)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(all_tuning_tables, describe_all_tables)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(save_last_plan, save_last_plan)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(use_tuning, use_tuning)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(kernel_headers, describe_kernel_headers)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(last_program, last_program)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(last_was_specialized, last_was_specialized)
TVM_FFI_DLL_EXPORT_TYPED_FUNC(force_kernel, force_kernel)

}  // namespace octile::detail
