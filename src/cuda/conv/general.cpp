// The host's side of general.cu.
#include "cuda/conv/dense_kernel.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::cuda {
namespace {

class GeneralKernel final : public DenseKernel {
 public:
  GeneralKernel(const Problem& p, const Target& target)
      : DenseKernel(p, target),
        arguments_{tensors_of(p), geometry_of(p), p.groups, p.in_channels, p.out_channels, 0, {}, {}, 0} {
    // Segments are as long as still leaves a few to each warp that the GPU can hold.
    constexpr int64_t kSegmentsEach = 128, kLongestSegment = 1024;
    constexpr int64_t kFilledEach = 64;  // stores that repay a thread's divisions
    GeneralArguments& a = arguments_;
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = p.axes[i];
      const int64_t span = (axis.kernel - 1) * axis.dilation + 1;
      const bool sparse = p.transposed && !p.epilogue.has_residual && span < axis.stride && axis.in * span < axis.out;
      a.span[i] = sparse ? static_cast<int>(span) : 0;
      a.visited[i] = sparse ? axis.in * span : axis.out;
    }
    a.segment = static_cast<int>(
        std::clamp<int64_t>(visited() / target.workers / kSegmentsEach / 32 * 32, 32, kLongestSegment));
    a.fill_step = static_cast<int>(round_up(ceil_div(p.axes[2].out, kFilledEach), channels_are_inner(p.y) ? 1 : 32));
  }

  [[nodiscard]] Needs needs() const override {
    // Cycles of a multiprocessor. Each product takes two loads, and each output several 64-bit divisions.
    constexpr double kLaunch = 8000, kPerFlop = 0.15, kPerOutput = 8;
    const double work = problem().flops() * kPerFlop + static_cast<double>(visited()) * kPerOutput;
    return dense_needs(kLaunch + work / target().workers + (fills() ? memory_cycles(problem(), target()) : 0),
                       fills() ? "a fill, then one reached output to a thread" : "one output to a thread");
  }

  [[nodiscard]] Program program() const override {
    Program program("cuda/conv/general.cu", problem(), target());
    program.set("RESIDUAL", problem().epilogue.has_residual);
    program.set("CHANNELS_FASTEST", channels_are_inner(problem().y));
    program.entries.push_back(Entry::fill);
    return program;
  }

  void run(const RunArgs& args) const override {
    const Problem& p = problem();
    GeneralArguments a = arguments_;
    bind(a.tensors, args);
    if (fills())
      launch(Entry::fill, striding_grid(p.batch * p.axes[0].out * p.axes[1].out * channels() * a.fill_step),
             args.context, a);
    const int64_t line = channels() * a.visited[2];
    launch(Entry::run, striding_grid(visited() / line * ceil_div(line, a.segment) * 32), args.context, a);
  }

 private:
  [[nodiscard]] int64_t channels() const { return problem().groups * problem().out_channels; }
  [[nodiscard]] bool fills() const { return (arguments_.span[0] | arguments_.span[1] | arguments_.span[2]) != 0; }
  [[nodiscard]] int64_t visited() const {
    return problem().batch * channels() * arguments_.visited[0] * arguments_.visited[1] * arguments_.visited[2];
  }

  GeneralArguments arguments_;
};

}  // namespace

Algorithm general_algorithm() {
  const auto plan = [](const Problem& problem, const Target& target) -> Offer {
    return std::make_unique<const GeneralKernel>(problem, target);
  };
  return {.name = "general:cuda", .plan = plan, .last_resort = true, .numbers = Numbers::both, .takes_blocks = true};
}

}  // namespace tilefold::cuda
