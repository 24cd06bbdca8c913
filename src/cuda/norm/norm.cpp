#include "cuda/norm/norm.hpp"

#include <algorithm>
#include <numeric>

#include "core/integer.hpp"
#include "cuda/norm/norm_arguments.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {
namespace {

// A warp's lanes read whole lines, and a thread has enough rows to be worth the adding up of its sums.
constexpr int64_t kMostBlockLanes = 32, kLeastRowsEach = 8;

int64_t vector_of(const NormProblem& p) {
  const auto widest = static_cast<int64_t>(16 / std::max(element_bytes(p.x_dtype), element_bytes(p.y_dtype)));
  return p.pixels * p.channels % widest == 0 ? widest : 1;
}

NormArguments arguments_of(const NormProblem& p, const Target& target) {
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const int64_t vector = vector_of(p), width = std::lcm(p.channels, vector), lanes = width / vector;
  const int64_t lane_blocks = ceil_div(lanes, kMostBlockLanes), block_lanes = ceil_div(lanes, lane_blocks);
  const int64_t rows = ceil_div(p.pixels * p.channels, width);
  const int64_t splits = std::clamp<int64_t>(int64_t{target.workers} * kNormResident / (p.batch * lane_blocks), 1,
                                             ceil_div(rows, kNormThreads / block_lanes * kLeastRowsEach));
  NormArguments a{};
  a.vectors = p.pixels * p.channels / vector, a.group_elements = p.pixels * p.channels / p.groups;
  a.batch = narrow(p.batch), a.channels = narrow(p.channels);
  a.groups = narrow(p.groups), a.group_channels = narrow(p.channels / p.groups);
  a.lanes = narrow(lanes), a.block_lanes = narrow(block_lanes), a.lane_blocks = narrow(lane_blocks);
  a.splits = narrow(splits), a.parts = narrow(width / p.channels * splits);
  a.parameter_type = static_cast<int>(p.parameter_dtype), a.eps = p.eps;
  return a;
}

class RowNorm final : public Loaded<NormDeviceKernel, NormProblem> {
 public:
  RowNorm(const NormProblem& problem, const Target& target)
      : Loaded(problem, target), arguments_(arguments_of(problem, target)) {}

  [[nodiscard]] Needs needs() const override {
    const NormArguments& a = arguments_;
    return {.workspace_bytes = sum_count() * sizeof(double) + 2 * problem().batch * problem().groups * sizeof(float),
            .detail = cat("rows of ", a.lanes, " accesses of ", vector_of(problem()), " elements, ",
                          a.splits * a.lane_blocks, " blocks to a sample")};
  }

  [[nodiscard]] Program program() const override {
    Problem types;
    types.x.dtype = problem().x_dtype, types.y.dtype = problem().y_dtype;
    Program program("cuda/norm/norm.cu", types, target());
    program.entries = {Entry::reduce, Entry::finish, Entry::run};
    program.set("VECTOR", vector_of(problem()));
    program.set("BACKWARD", problem().backward);
    return program;
  }

  void run(const NormArgs& args) const override {
    const NormProblem& p = problem();
    NormArguments a = arguments_;
    a.tensors = args.data;
    a.sums = static_cast<double*>(args.workspace);
    a.slopes = reinterpret_cast<float*>(a.sums + sum_count());
    const Grid over_x{p.batch * a.splits * a.lane_blocks, kNormThreads};
    const int64_t warps = p.batch * p.groups + (p.backward ? p.channels : 0);
    launch(Entry::reduce, over_x, args.context, a);
    launch(Entry::finish, {ceil_div(warps, kNormThreads / 32), kNormThreads}, args.context, a);
    launch(Entry::run, over_x, args.context, a);
  }

 private:
  [[nodiscard]] int64_t sum_count() const { return 2 * problem().batch * problem().channels * arguments_.parts; }

  NormArguments arguments_;
};

NormOffer plan_rows(const NormProblem& p, const Target& target) {
  for (const DType dtype : {p.x_dtype, p.y_dtype, p.parameter_dtype}) {
    if (dtype == DType::float64) return "has no float64";
  }
  return std::make_unique<const RowNorm>(p, target);
}

}  // namespace

AlgorithmsOf<NormKernel> norm_algorithms() {
  static const auto& only = *new NormAlgorithm{"rows:cuda", plan_rows};
  return {&only, 1};
}

}  // namespace tilefold::cuda
