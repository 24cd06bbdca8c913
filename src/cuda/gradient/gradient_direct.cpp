// The host's side of gradient_direct.cu.
#include <bit>
#include <utility>

#include "cuda/gradient/algorithms.hpp"

namespace tilefold::cuda {
namespace {

struct Patching {
  Problem problem;
  int64_t vector = 1, taps_y = 1, taps_x = 1, patch_y = 1, patch_x = 1, splits = 1;

  [[nodiscard]] int64_t pairs() const { return problem.groups * problem.in_channels * problem.out_channels; }
  [[nodiscard]] int64_t pair_lanes() const {
    if (!channels_are_inner(problem.x) && !channels_are_inner(problem.y)) return 1;
    const int64_t needed = pairs() / vector;
    auto lanes = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::min<int64_t>(needed, 32))));
    while (lanes > 8 && round_up(needed, lanes) * 8 > needed * 9) lanes /= 2;
    return lanes;
  }
  [[nodiscard]] int64_t pair_blocks() const { return ceil_div(pairs(), pair_lanes() * vector); }
  [[nodiscard]] int64_t parts() const {
    const auto& [z, y, x] = problem.axes;
    return pair_blocks() * z.kernel * y.kernel / taps_y * ceil_div(x.kernel, taps_x);
  }
  [[nodiscard]] Index3 patches() const {
    return {problem.axes[0].out, ceil_div(problem.axes[1].out, patch_y), ceil_div(problem.axes[2].out, patch_x)};
  }
  [[nodiscard]] int64_t patch_count() const { return problem.batch * patches()[0] * patches()[1] * patches()[2]; }
  [[nodiscard]] int64_t block_patches() const { return ceil_div(patch_count(), kGradientThreads / pair_lanes()); }
  [[nodiscard]] int64_t span(int axis) const {
    const Axis& a = problem.axes[axis];
    const int64_t taps = axis == 1 ? taps_y : taps_x, patch = axis == 1 ? patch_y : patch_x;
    return (patch - 1) * ((a.dilation == 1 || a.kernel == 1) && a.stride <= taps ? a.stride : taps) + taps;
  }
  [[nodiscard]] int64_t registers() const { return (taps_y * taps_x + patch_y * patch_x + 2 * span(2)) * vector + 36; }
  [[nodiscard]] int64_t resident(const Target& target) const {
    return std::clamp<int64_t>(chip_of(target).registers / kGradientThreads / round_up(registers(), 8), 1, 3);
  }
  [[nodiscard]] Copies copies() const { return {problem, splits, false}; }

  [[nodiscard]] double cycles(const Target& target) const {
    constexpr double kLaunch = 4000, kEnds = 2500, kLatency = 700;
    const auto real = [](int64_t count) { return static_cast<double>(count); };
    const double loads = real(span(1) * span(2) + patch_y * patch_x), sums = real(taps_y * taps_x * vector);
    // A block has two warps for each scheduler.
    const double issue = 2 * (60 + sums * real(patch_y * patch_x) + loads * real(4 + vector));
    const double lines = pair_lanes() == 1 ? std::max(1.0, real(patch_x * problem.axes[2].stride *
                                                                static_cast<int64_t>(element_bytes(problem.x.dtype))) /
                                                               4)
                                           : 32 / real(pair_lanes());
    const double patch = overlapped(issue, 8 * loads * (1 + lines / 2));
    const double each = std::ceil(real(parts() * splits) / target.workers),
                 together = std::min(each, real(resident(target)));
    const double wave =
        kEnds + sums * 25 * together +
        real(ceil_div(block_patches(), splits)) * (together * patch + kLatency * (1.5 + real(span(1)) / 8) / together);
    return kLaunch + overlapped(std::ceil(each / together) * wave, memory_cycles(problem, target)) + copies().cycles();
  }
};

class DirectGradient final : public TunedGradient {
 public:
  DirectGradient(const Patching& patching, const Target& target)
      : TunedGradient(patching.problem, target), p_(patching) {}

  [[nodiscard]] Kernel::Needs needs() const override {
    return {.estimated_seconds = seconds_of(p_.cycles(target()), target()),
            .workspace_bytes = static_cast<size_t>(p_.copies().bytes()),
            .detail = cat(p_.taps_y, "x", p_.taps_x, " taps of ", p_.vector, " pairs, patches of ", p_.patch_y, "x",
                          p_.patch_x, ", ", p_.resident(target()), " resident, ", p_.splits, " splits")};
  }

  [[nodiscard]] Program program() const override {
    Program program = new_program("cuda/gradient/gradient_direct.cu");
    program.set_window(problem());
    program.set("CIN", problem().in_channels);
    program.set("COUT", problem().out_channels);
    program.set("VECTOR", p_.vector);
    program.set("PAIR_LANES", p_.pair_lanes());
    program.set_axes("TAPS", {1, p_.taps_y, p_.taps_x});
    program.set_axes("PATCH", {1, p_.patch_y, p_.patch_x});
    program.set("RESIDENT", p_.resident(target()));
    program.set("X_UNIT", problem().x.stride[2] == 1);
    program.set("Y_UNIT", problem().y.stride[2] == 1);
    return program;
  }

  void run(const WeightGradientArgs& args) const override {
    const Copies copies = p_.copies();
    const Index3 patches = p_.patches();
    const DirectGradientArguments a{gradient_tensors(problem(), args),
                                    copies.destination(problem(), args.w, args.workspace),
                                    {divisor(patches[0]), divisor(patches[1]), divisor(patches[2])},
                                    divisor(p_.pair_blocks()),
                                    static_cast<int>(p_.pairs()),
                                    static_cast<int>(p_.patch_count()),
                                    static_cast<int>(p_.splits)};
    launch(
        Entry::run,
        {p_.parts() * p_.splits, kGradientThreads, kGradientThreads / 32 * p_.taps_x * p_.vector * p_.pair_lanes() * 4},
        args.context, a);
    finish(copies, args.workspace, args);
  }

 private:
  Patching p_;
};

void add_splits(Patching p, const Target& target, std::vector<GradientVariant>& variants) {
  // The first keeps compilation short, and the second a thread's running sum within the 16-bit bounds.
  constexpr int64_t kMostProducts = 1024, kMostTerms = 1 << 14;
  if (p.registers() > 200 || p.taps_y * p.taps_x * p.patch_y * p.patch_x * p.vector > kMostProducts) return;
  const int64_t fewest = ceil_div(p.block_patches() * p.patch_y * p.patch_x, kMostTerms);
  const int64_t most = std::max(fewest, std::min(p.block_patches(), Copies::most_splits(p.problem, target)));
  int64_t last = 0;
  for (const int64_t each : {int64_t{0}, std::max<int64_t>(2, p.resident(target)), 3 * p.resident(target)}) {
    p.splits = std::clamp(each * target.workers / p.parts(), fewest, most);
    if (p.splits == std::exchange(last, p.splits)) continue;
    const int64_t key = ((p.vector * 64 + p.taps_y) * 64 + p.patch_y) * 64 + p.patch_x;
    variants.push_back(
        {p.cycles(target), key, [p, target] { return std::make_unique<const DirectGradient>(p, target); }});
  }
}

}  // namespace

std::vector<GradientVariant> direct_gradients(const Problem& problem, const Target& target) {
  constexpr int64_t kMostPairs = 16, kMostTapsInLine = 16;
  std::vector<GradientVariant> variants;
  const int64_t pairs = problem.in_channels * problem.out_channels;
  if (pairs > kMostPairs) return variants;
  const auto& [z, y, x] = problem.axes;
  Patching p{problem};
  p.taps_x = ceil_div(x.kernel, ceil_div(x.kernel, kMostTapsInLine));
  for (p.vector = 1; p.vector <= 4; p.vector *= 2) {
    if (p.vector > 1 && (pairs > 1 || problem.groups % p.vector != 0 || !has_channel_runs(problem.x, p.vector) ||
                         !has_channel_runs(problem.y, p.vector)))
      break;
    for (const auto& [patch_y, patch_x] : {std::pair{1, 1}, {1, 4}, {1, 8}, {2, 2}, {2, 4}, {4, 1}, {4, 4}}) {
      if (patch_y > y.out) continue;
      p.patch_y = patch_y, p.patch_x = patch_x;
      p.taps_y = y.kernel;
      add_splits(p, target, variants);
      p.taps_y = 1;
      if (y.kernel > 1 && patch_y == 1) add_splits(p, target, variants);
    }
  }
  return variants;
}

}  // namespace tilefold::cuda
