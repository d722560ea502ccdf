#include "gemm/check/list.h"

#include "check/overlap.h"
#include "gemm/check/products.h"
#include "gemm/core/map_geometry.h"

namespace octile::detail {
namespace {

constexpr std::string_view kCall = "gemm_list";

/// Never read or written.
void* stand_in_address() {
  alignas(kTmaAlignment) static std::byte place;
  return &place;
}

ListProblem with_stand_ins(ListProblem item, const ListAddresses& addresses) {
  if (addresses.a != nullptr) item.a.data.data = stand_in_address();
  if (addresses.b != nullptr) item.b.data.data = stand_in_address();
  if (addresses.out != nullptr) item.out.data = stand_in_address();
  if (addresses.a_scales != nullptr && item.a.scales) item.a.scales->data = stand_in_address();
  if (addresses.b_scales != nullptr && item.b.scales) item.b.scales->data = stand_in_address();
  return item;
}

void check_like_first(const Checker& check, const ListProblem& item, const ListProblem& first) {
  if (item.a.data.device != first.a.data.device) {
    check.fail("a is on ", item.a.data.device, " but problem 0 is on ", first.a.data.device,
               "; move them to one device");
  }
  if (item.a.data.dtype != first.a.data.dtype || item.out.dtype != first.out.dtype) {
    check.fail("it takes ", item.a.data.dtype, " to ", item.out.dtype, " but problem 0 takes ",
               first.a.data.dtype, " to ", first.out.dtype, "; put them in separate lists");
  }
}

void check_addressable(const Checker& check, std::string_view name, const Matrix& matrix,
                       int rows) {
  if (matrix.data == stand_in_address() && !tma_can_address(matrix, rows)) {
    check.fail(name, " has its address on the device and strides (", matrix.row_stride, ", ",
               matrix.col_stride, "); its rows must be contiguous and a multiple of ",
               kTmaAlignment, " bytes apart");
  }
}

void check_outputs_apart(std::span<const ListProblem> items) {
  struct Source {
    std::string_view name;
    int item;
  };
  std::vector<Access> accesses;
  std::vector<Source> sources;
  for (size_t i = 0; i < items.size(); ++i) {
    const auto add = [&](std::string_view name, const TensorView& tensor) {
      if (tensor.data == stand_in_address()) return;
      accesses.push_back({&tensor, /*writes=*/&tensor == &items[i].out});
      sources.push_back({name, static_cast<int>(i)});
    };
    add("out", items[i].out);
    for_each_input(items[i].a, items[i].b, items[i].options, add);
  }
  if (const std::optional<Conflict> conflict = find_conflict(accesses)) {
    const Source& other = sources[conflict->other];
    Checker(kCall, sources[conflict->writer].item)
        .fail("out overlaps ", other.name, " of problem ", other.item, "; give it its own memory");
  }
}

}  // namespace

ValidList validate_list(std::span<const ListProblem> problems, const ListAddresses& addresses) {
  const Checker check_all(kCall);
  if (problems.size() > kMaxGroups) {
    check_all.fail("there are ", problems.size(), " problems; at most ", kMaxGroups,
                   " are supported");
  }
  const bool has_addresses = addresses.a != nullptr || addresses.a_scales != nullptr ||
                             addresses.b != nullptr || addresses.b_scales != nullptr ||
                             addresses.out != nullptr;
  std::vector<ListProblem> replaced;
  if (has_addresses) {
    for (const ListProblem& item : problems) replaced.push_back(with_stand_ins(item, addresses));
    problems = replaced;
  }

  ValidList list;
  double tiles = 0;
  for (const ListProblem& item : problems) {
    Checker check(kCall, static_cast<int>(list.problems.size()));
    const Problem problem = validate_list_problem(check, item.a, item.b, item.out, item.options);
    check_like_first(check, item, problems.front());
    check_addressable(check, "a", problem.tokens, problem.m);
    check_addressable(check, "b", problem.weights, problem.n);
    tiles += most_tiles(problem.m, problem.n);
    list.problems.push_back(problem);
    list.device = check.device();
  }
  if (has_addresses && !problems.empty() && !list.device.is_cuda()) {
    check_all.fail("arrays of addresses are for GPU tensors; on the cpu, put them in the views");
  }
  validate_tile_count(check_all, tiles);
  check_outputs_apart(problems);
  return list;
}

}  // namespace octile::detail
