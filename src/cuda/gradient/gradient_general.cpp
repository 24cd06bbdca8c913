// The host's side of gradient_general.cu and gradient_mend.cu, which follow the definition.
#include <algorithm>
#include <numeric>

#include "cuda/gradient/algorithms.hpp"

namespace tilefold::cuda {
namespace {

GeneralGradientArguments general_arguments(const Problem& p, const WeightGradientArgs& args) {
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
  return a;
}

// Whether a tap has a pixel of either tensor with no partner in the other.
bool has_unpaired_pixels(const Problem& p) {
  return std::ranges::any_of(
      p.axes, [](const Axis& a) { return a.kernel > 1 || a.pad != 0 || ceil_div(a.in, a.stride) != a.out; });
}

int64_t mended_side(const Problem& p) {
  return std::min<int64_t>(std::max(p.in_channels, p.out_channels), kMendedSide);
}
int64_t mended_groups(const Problem& p) { return kMendedSide / mended_side(p); }

int64_t mended_run(const Problem& p, const Operand& operand, int64_t channels) {
  int64_t run = 16 / static_cast<int64_t>(element_bytes(operand.dtype));
  while (std::gcd(mended_groups(p), p.groups) * channels % run != 0 || !has_channel_runs(operand, run)) run /= 2;
  return run;
}

class GeneralGradient final : public WeightKernel {
 public:
  using WeightKernel::WeightKernel;

  [[nodiscard]] Kernel::Needs needs() const override {
    // Cycles of a multiprocessor. Each product takes several 64-bit divisions.
    constexpr double kLaunch = 8000, kPerFlop = 2;
    return {.estimated_seconds = seconds_of(kLaunch + problem().flops() * kPerFlop / target().workers, target()),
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
    launch(Entry::run,
           {std::min(weights_of(p), target().workers * kMostBlocksEach), kGradientThreads,
            kGradientThreads * sizeof(double)},
           args.context, general_arguments(p, args));
  }
};

}  // namespace

Program mend_program(const Problem& problem, const Target& target) {
  Program program("cuda/gradient/gradient_mend.cu", problem.x.dtype, target);
  program.set("SUM_TYPE", static_cast<int>(problem.w.dtype));
  program.set("X_RUN", mended_run(problem, problem.x, problem.in_channels));
  program.set("Y_RUN", mended_run(problem, problem.y, problem.out_channels));
  return program;
}

const Module& TunedGradient::mender() const {
  return mender_.get(problem().device.index, [&] { return mend_program(problem(), target()); });
}

void TunedGradient::compile() const {
  WeightKernel::compile();
  if (has_unpaired_pixels(problem())) mender();
}

void TunedGradient::finish(const Copies& copies, const void* sums, const WeightGradientArgs& args) const {
  constexpr int64_t kBlocksEach = 2;
  const Problem& p = problem();
  add_up(copies, args.w, sums, args.context);
  if (!has_unpaired_pixels(p)) return;
  const int64_t in_tiles = ceil_div(p.in_channels, kMendedSide), out_tiles = ceil_div(p.out_channels, kMendedSide);
  const MendArguments a{general_arguments(p, args),
                        divisor(in_tiles),
                        divisor(out_tiles),
                        {divisor(p.axes[0].kernel), divisor(p.axes[1].kernel), divisor(p.axes[2].kernel)},
                        divisor(mended_side(p)),
                        static_cast<int>(mended_groups(p)),
                        static_cast<u32>(ceil_div(p.groups, mended_groups(p)) * p.taps() * in_tiles * out_tiles)};
  mender().launch(Entry::run,
                  {std::min<int64_t>(a.tiles, kBlocksEach * target().workers), kGradientThreads, sizeof(MendScratch)},
                  args.context, a);
}

WeightGradientOffer plan_general_gradient(const Problem& problem, const Target& target) {
  return std::make_unique<const GeneralGradient>(problem, target);
}

}  // namespace tilefold::cuda
