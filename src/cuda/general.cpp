// The host's side of kernels/general.cu.
#include "cuda/dense_kernel.hpp"
#include "cuda/variants.hpp"

namespace tilefold::cuda {
namespace {

class GeneralKernel final : public DenseKernel {
 public:
  using DenseKernel::DenseKernel;

  [[nodiscard]] Needs needs() const override {
    // Cycles of a multiprocessor. Each product takes two loads, and each output several 64-bit divisions.
    constexpr double kLaunch = 8000, kPerFlop = 0.15, kPerOutput = 8;
    const double work = problem().flops() * kPerFlop + static_cast<double>(outputs()) * kPerOutput;
    return dense_needs(kLaunch + work / target().workers, "one output to a thread");
  }

  [[nodiscard]] Program program() const override {
    Program program("general.cu", problem(), target());
    program.set("RESIDUAL", problem().epilogue.has_residual);
    program.set("CHANNELS_FASTEST", channels_are_inner(problem().y));
    return program;
  }

  void run(const RunArgs& args) const override {
    const Problem& p = problem();
    // Segments are as long as still leaves a few to each warp that the GPU can hold.
    constexpr int64_t kSegmentsEach = 128, kLongestSegment = 1024;
    const int64_t segment =
        std::clamp<int64_t>(outputs() / target().workers / kSegmentsEach / 32 * 32, 32, kLongestSegment);
    const int64_t line = p.groups * p.out_channels * p.axes[2].out;
    GeneralArguments a{tensors_of(p), geometry_of(p), p.groups,
                       p.in_channels, p.out_channels, static_cast<int>(segment)};
    bind(a.tensors, args);
    launch(Entry::convolve, striding_grid(outputs() / line * ceil_div(line, segment) * 32), args.context, a);
  }

 private:
  [[nodiscard]] int64_t outputs() const {
    return problem().batch * problem().groups * problem().out_channels * problem().out_pixels();
  }
};

}  // namespace

Algorithm general_algorithm() {
  const auto plan = [](const Problem& problem, const Target& target) -> Offer {
    return std::make_unique<const GeneralKernel>(problem, target);
  };
  return {.name = "general:cuda", .plan = plan, .last_resort = true, .numbers = Numbers::both, .takes_blocks = true};
}

}  // namespace tilefold::cuda
