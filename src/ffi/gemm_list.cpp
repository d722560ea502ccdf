// The operations of python/octile/_ops/gemm_list.py.
#include "octile/gemm_list.h"

#include <vector>

#include "ffi/options.h"
#include "gemm/check/products.h"

namespace octile::detail {
namespace {

/// Only the inputs are looked at, and in every problem.
void explain_unallocated(const Arguments& args, const ListProblem& item) try {
  Checker check = args.checker();
  validate_list_problem(check, item.a, item.b, item.out, item.options);
} catch (const ReachedUnallocated&) {  // NOLINT(bugprone-empty-catch): this one is not the cause
}

std::vector<ListProblem> read_problems(Arguments& args) {
  const int count = args.count("a");
  const auto check_count = [&](const char* name, int items) {
    if (items != count) args.checker().fail(name, " has ", items, " items but a has ", count);
  };
  check_count("b", args.count("b"));
  if (args.results() != Results::kUnallocated) check_count("out", args.count("out"));

  OutputOptions common;
  read_out_scale(args, "out_scale", common);
  args.read("accumulate", common.accumulate);
  std::vector<ListProblem> problems;
  problems.reserve(count);
  for (int index = 0; index < count; ++index) {
    args.select_item(index, count);
    ListProblem& item = problems.emplace_back(
        ListProblem{args.operand("a"), args.operand("b"), args.result("out"), common});
    args.read("bias", item.options.bias);
    read_out_scale(args, "out_scale.list", item.options);
    if (args.results() == Results::kUnallocated) explain_unallocated(args, item);
  }
  args.select_whole();
  return problems;
}

}  // namespace

/// Returns a function that runs the list. It takes any tensor on the list's device, for the stream.
OCTILE_OPERATION(prepare_list) {
  const std::vector<ListProblem> problems = read_problems(args);
  ExecutionOptions options;
  finish_execution(args, options);
  if (options.scratch.empty()) {
    if (const size_t needed = gemm_list_scratch_bytes(problems))
      return Reply::lacks_scratch(needed);
  }
  return Reply::function({"GemmList", {"like"}},
                         [list = GemmList(problems, options)](Arguments& run) {
                           LaunchOptions launch;
                           run.get<std::optional<TensorView>>("like");
                           run.finish(launch);
                           list.run(launch.stream);
                           return Reply{};
                         });
}

OCTILE_OPERATION(gemm_list) {
  const std::vector<ListProblem> problems = read_problems(args);
  ExecutionOptions options;
  finish_execution(args, options);
  BorrowedScratch borrowed;
  if (options.scratch.empty() && args.device().is_cuda()) {
    const size_t needed = gemm_list_scratch_bytes(problems);
    options.scratch = borrowed.borrow(args.device(), needed);
    if (options.scratch.empty()) return Reply::lacks_scratch(needed);
  }
  gemm_list(problems, options);
  return {};
}

}  // namespace octile::detail
