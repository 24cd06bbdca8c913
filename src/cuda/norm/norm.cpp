#include "cuda/norm/norm.hpp"

#include <algorithm>
#include <numeric>

#include "core/integer.hpp"

namespace tilefold::cuda {
namespace {

// A warp's lanes read whole lines, and a thread has enough rows to be worth the adding up of its sums.
constexpr int64_t kMostBlockLanes = 32, kLeastRowsEach = 8;

int64_t vector_of(const NormProblem& p) {
  const auto widest = static_cast<int64_t>(16 / std::max(element_bytes(p.x_dtype), element_bytes(p.y_dtype)));
  return p.pixels * p.channels % widest == 0 ? widest : 1;
}

}  // namespace

Norm::Norm(const NormProblem& p, const Target& target) : problem_(p), target_(target), vector_(vector_of(p)) {
  require(p.batch * p.channels <= kMostPlanes, "x has ", p.batch * p.channels,
          " channels over its batch, but a norm takes at most ", kMostPlanes);
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const int64_t width = std::lcm(p.channels, vector_), lanes = width / vector_;
  const int64_t lane_blocks = ceil_div(lanes, kMostBlockLanes), block_lanes = ceil_div(lanes, lane_blocks);
  const int64_t rows = ceil_div(p.pixels * p.channels, width);
  const int64_t splits = std::clamp<int64_t>(int64_t{target.workers} * kNormResident / (p.batch * lane_blocks), 1,
                                             ceil_div(rows, kNormThreads / block_lanes * kLeastRowsEach));
  NormArguments& a = arguments_;
  a.vectors = p.pixels * p.channels / vector_, a.group_elements = p.pixels * p.channels / p.groups;
  a.batch = narrow(p.batch), a.channels = narrow(p.channels);
  a.groups = narrow(p.groups), a.group_channels = narrow(p.channels / p.groups);
  a.lanes = narrow(lanes), a.block_lanes = narrow(block_lanes), a.lane_blocks = narrow(lane_blocks);
  a.splits = narrow(splits), a.parts = narrow(width / p.channels * splits);
  a.parameter_type = static_cast<int>(p.parameter_dtype), a.eps = p.eps;
}

int64_t Norm::sum_count() const { return 2 * problem_.batch * problem_.channels * arguments_.parts; }

size_t Norm::workspace_bytes() const {
  return sum_count() * sizeof(double) + 2 * problem_.batch * problem_.groups * sizeof(float);
}

Program Norm::program(bool backward) const {
  Problem types;
  types.x.dtype = problem_.x_dtype, types.y.dtype = problem_.y_dtype;
  Program program("cuda/norm/norm.cu", types, target_);
  program.entries = {Entry::reduce, Entry::finish, Entry::run};
  program.set("VECTOR", vector_);
  program.set("BACKWARD", backward);
  return program;
}

const Module& Norm::module(bool backward) const {
  return modules_[backward ? 1 : 0].get(problem_.device, [&] { return program(backward); });
}

void Norm::run(const NormTensors& tensors, void* workspace, const Context& context) const {
  NormArguments a = arguments_;
  a.tensors = tensors;
  a.sums = static_cast<double*>(workspace);
  a.slopes = reinterpret_cast<float*>(a.sums + sum_count());
  const bool backward = tensors.dy != nullptr;
  const Module& kernels = module(backward);
  const Grid over_x{problem_.batch * a.splits * a.lane_blocks, kNormThreads};
  const int64_t warps = problem_.batch * problem_.groups + (backward ? problem_.channels : 0);
  kernels.launch(Entry::reduce, over_x, context, a);
  kernels.launch(Entry::finish, {ceil_div(warps, kNormThreads / 32), kNormThreads}, context, a);
  kernels.launch(Entry::run, over_x, context, a);
}

}  // namespace tilefold::cuda
