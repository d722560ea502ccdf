// Options that several operations take, and running a job in whatever scratch memory it needs.
#pragma once

#include "ffi/borrowed_scratch.h"
#include "ffi/operation.h"
#include "host/scratch.h"
#include "octile/gemm.h"

namespace octile::detail {

void read_output_options(Arguments& args, OutputOptions& options);
/// Leaves `options` alone unless the argument is given.
void read_out_scale(Arguments& args, Name name, OutputOptions& options);
Gate read_gate(Arguments& args);

void read_scale_rule(Arguments& args, auto& options) {
  args.read("amax_floor", options.amax_floor);
  args.read("power_of_two", options.power_of_two);
}

/// Comes last, in place of `Arguments::finish`.
void finish_execution(Arguments& args, ExecutionOptions& options);

/// For a validated product or expert layer.
template <class Job>
Reply run_with_scratch(const Arguments& args, const Job& job, const ExecutionOptions& options) {
  const size_t needed = scratch_bytes(job);
  BorrowedScratch borrowed;
  std::span<std::byte> memory = options.scratch;
  if (needed > memory.size()) memory = borrowed.borrow(args.device(), needed);
  if (needed > memory.size()) return Reply::lacks_scratch(needed);
  run(job, Scratch(args.checker(), memory, needed), options);
  return {};
}

}  // namespace octile::detail
