// What the kernels that use dense_pack.cuh share.
#pragma once

#include "core/integer.hpp"
#include "cuda/conv/gate.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {

class DenseKernel : public LoadedKernel {
 public:
  using LoadedKernel::LoadedKernel;

  void pack(const PackArgs& args) const final {
    const Problem& p = problem();
    const WeightSource source = weight_source(p, args);
    const Grid plain = striding_grid(packed_values());
    launch(Entry::pack, gated_grid(source.gate, plain.blocks * plain.threads), args.context, source, geometry_of(p),
           p.groups, p.in_channels, p.out_channels);
  }

 protected:
  [[nodiscard]] Needs dense_needs(double cycles, std::string detail) const {
    const size_t size = problem().precision == Precision::fp64 ? sizeof(double) : sizeof(float);
    return {seconds_of(cycles, target()), 0, static_cast<size_t>(packed_values()) * size, "dense", std::move(detail)};
  }

  /// For a kernel whose threads stride over `count` elements.
  [[nodiscard]] Grid striding_grid(int64_t count) const {
    constexpr int kThreads = 256, kMostBlocksEach = 64;
    return {std::min(ceil_div(count, kThreads), int64_t{target().workers} * kMostBlocksEach), kThreads};
  }

 private:
  [[nodiscard]] int64_t packed_values() const {
    return (problem().in_channels * problem().taps() + (has_multipliers(problem()) ? 2 : 1)) * problem().groups *
           problem().out_channels;
  }
};

}  // namespace tilefold::cuda
