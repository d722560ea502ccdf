// The functions behind python/octile/_tables.py.
#include "host/tuning.h"

#include "python/export.h"

namespace octile::detail {
namespace {

TVMFFIAny call_tuning_table(Arguments& args) {
  const StoredTable stored = read_table(args.integer("device"));
  return result(record(stored.path.string(), stored.table.entries().size(), stored.fault));
}

TVMFFIAny call_save_last_plan(Arguments& /*args*/) {
  save_tuned(plan_probe().last_request, plan_probe().last_plan);
  return {};
}

TVMFFIAny call_use_tuning(Arguments& args) { return result(use_tuning(args.flag("enabled"))); }

}  // namespace
}  // namespace octile::detail

OCTILE_EXPORT(tuning_table)
OCTILE_EXPORT(save_last_plan)
OCTILE_EXPORT(use_tuning)
