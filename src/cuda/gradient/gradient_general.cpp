// The host's side of gradient_general.cu.
#include "cuda/gradient/algorithms.hpp"

namespace tilefold::cuda {
namespace {

class GeneralGradient final : public WeightKernel {
 public:
  using WeightKernel::WeightKernel;

  [[nodiscard]] Kernel::Needs needs() const override {
    // Cycles of a multiprocessor. Each product takes several 64-bit divisions.
    constexpr double kLaunch = 8000, kPerFlop = 2;
    return {.estimated_seconds = (kLaunch + problem().flops() * kPerFlop / target().workers) / kCyclesPerSecond,
            .detail = "one weight to a block"};
  }

  [[nodiscard]] Program program() const override {
    Program program = new_program("cuda/gradient/gradient_general.cu");
    program.set("SUM_TYPE", static_cast<int>(problem().w.dtype));
    return program;
  }

  void run(const WeightGradientArgs& args) const override {
    constexpr int64_t kMostBlocksEach = 64;
    const Problem& p = problem();
    GeneralGradientArguments a{args.x,
                               args.y,
                               strides_of(p.x),
                               strides_of(p.y),
                               Copies(p, 1, false).destination(p, args.w, nullptr),
                               p.batch,
                               p.groups,
                               p.in_channels,
                               p.out_channels,
                               {},
                               {},
                               {},
                               {},
                               {},
                               {}};
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = p.axes[i];
      a.in[i] = axis.in, a.out[i] = axis.out, a.kernel[i] = axis.kernel;
      a.stride[i] = axis.stride, a.dilation[i] = axis.dilation, a.pad[i] = axis.pad;
    }
    launch(Entry::run,
           {std::min(weights_of(p), target().workers * kMostBlocksEach), kGradientThreads,
            kGradientThreads * sizeof(double)},
           args.context, a);
  }
};

}  // namespace

WeightGradientOffer plan_general_gradient(const Problem& problem, const Target& target) {
  return std::make_unique<const GeneralGradient>(problem, target);
}

}  // namespace tilefold::cuda
