// The host's side of gradient_tiled.cu.
#include <bit>
#include <utility>

#include "cuda/gradient/algorithms.hpp"

namespace tilefold::cuda {
namespace {

// How the threads read one tensor.
struct Reading {
  Reading(const Operand& operand, int64_t channels) : run(16 / static_cast<int64_t>(element_bytes(operand.dtype))) {
    const int64_t unit = run;
    while (channels % run != 0 || !has_channel_runs(operand, run)) run /= 2;
    along = !channels_are_inner(operand) || channels < unit;
  }

  int64_t run;
  bool along;
};

struct Tiling {
  Oriented oriented;
  Reading x, y;
  Type operand = kFloat32;
  int64_t warps_m = 1, warps_n = 1, warp_rows = 32, depth = 0, splits = 1;

  [[nodiscard]] const Problem& problem() const { return oriented.problem; }
  [[nodiscard]] int64_t size() const { return static_cast<int64_t>(element_bytes(problem().x.dtype)); }
  [[nodiscard]] int64_t warps_k() const { return kGradientThreads / 32 / warps_m / warps_n; }
  [[nodiscard]] int64_t rows() const { return warps_m * warp_rows; }
  [[nodiscard]] int64_t columns() const { return warps_n * 32; }
  [[nodiscard]] int64_t all_rows() const { return problem().taps() * problem().in_channels; }
  [[nodiscard]] int64_t row_tiles() const { return ceil_div(all_rows(), rows()); }
  [[nodiscard]] int64_t column_tiles() const { return ceil_div(problem().out_channels, columns()); }
  [[nodiscard]] int64_t parts() const { return row_tiles() * column_tiles() * problem().groups; }
  [[nodiscard]] int64_t stages() const { return ceil_div(problem().batch * problem().out_pixels(), depth); }
  /// Tensor cores truncate as they add. The CUDA cores keep totals, and need only one round.
  [[nodiscard]] int64_t round_steps() const { return operand == kFloat32 ? 1 << 30 : 65536 * warps_k() / depth; }
  [[nodiscard]] Copies copies() const { return {problem(), splits, ceil_div(stages(), splits) > round_steps()}; }

  [[nodiscard]] int64_t shared_bytes() const {
    const int64_t stage = depth * ((rows() + columns()) * size() + (size() == 2 ? 32 : 64));
    return depth * 64 + std::max(2 * stage, warps_k() > 1 ? warp_rows * 4 * kGradientThreads / 2 : 0);
  }

  /// Blocks that a multiprocessor holds at once.
  [[nodiscard]] int64_t resident(const Target& target) const {
    const auto held = [&](const Reading& reading, int64_t width) {
      const int64_t loads = 16 / size() / reading.run;
      return width * depth * size() / kGradientThreads / std::min<int64_t>(4, reading.run * size()) + 2 * loads;
    };
    const int64_t totals = operand == kFloat32 ? warp_rows : 0;
    const int64_t registers = warp_rows + totals + held(x, rows()) + held(y, columns()) + 40;
    return std::clamp<int64_t>(std::min(chip_of(target).registers / kGradientThreads / round_up(registers, 8),
                                        target.shared_bytes / (shared_bytes() + 1024)),
                               1, 3);
  }

  [[nodiscard]] double cycles(const Target& target) const;
};

double Tiling::cycles(const Target& target) const {
  constexpr double kLaunch = 4000, kEnds = 3500, kLatency = 1500;
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double live_rows = real(all_rows()) / real(row_tiles()),
               live_columns = real(problem().out_channels) / real(column_tiles());
  // The shares of the chip's rates that this kernel reaches.
  constexpr double kOfFma = 0.78, kOfMmaInTf32 = 0.39, kOfMma = 0.86;
  const GpuArch& chip = chip_of(target);
  const double products_per_cycle = operand == kFloat32
                                        ? kOfFma * chip.fma_products
                                        : (operand == kTFloat32 ? kOfMmaInTf32 : kOfMma) * chip.mma_products;
  const double multiply = real(rows() * columns() * depth) / products_per_cycle * (warp_rows == 32 ? 1.25 : 1);
  const auto loading = [&](const Reading& reading, double live) {
    return live * real(depth) * (0.085 / real(reading.run) + 0.017 * real(size()));
  };
  const double stage = 120 + multiply * 0.5 + loading(x, live_rows) + loading(y, live_columns);
  const double blocks = real(parts() * splits), each = std::ceil(blocks / target.workers);
  const double together = std::min(each, real(resident(target))), steps = real(ceil_div(stages(), splits));
  const double wave = kEnds + steps * overlapped(together * stage, kLatency + stage / 2);
  return kLaunch + overlapped(std::ceil(each / together) * wave, memory_cycles(problem(), target)) + copies().cycles();
}

// Whether an offset from a pixel to a row of its line can pass 31 bits.
bool has_far_rows(const Problem& p) {
  const auto span = [](int64_t count, int64_t stride) {
    return static_cast<double>(count) * std::abs(static_cast<double>(stride));
  };
  double reach = span(p.in_channels, p.x.channel_stride);
  for (int i = 0; i < kAxes; ++i) reach += span((p.axes[i].kernel - 1) * p.axes[i].dilation, p.x.stride[i]);
  return std::max(reach, span(p.out_channels, p.y.channel_stride)) > kMostIndices;
}

class TiledGradient final : public TunedGradient {
 public:
  TiledGradient(const Tiling& tiling, const Target& target) : TunedGradient(tiling.problem(), target), t_(tiling) {}

  [[nodiscard]] Kernel::Needs needs() const override {
    return {.estimated_seconds = seconds_of(t_.cycles(target()), target()),
            .workspace_bytes = static_cast<size_t>(t_.copies().bytes()),
            .detail = cat(t_.operand == kFloat32 ? "CUDA cores, " : "mma.sync, ", t_.rows(), "x", t_.columns(), "x",
                          t_.depth, " in warps of ", t_.warp_rows, " rows, ", t_.resident(target()), " resident, ",
                          t_.splits, " splits", t_.oriented.swapped ? ", swapped" : "")};
  }

  [[nodiscard]] Program program() const override {
    Program program = new_program("cuda/gradient/gradient_tiled.cu");
    program.set_window(problem());
    program.set("OPERAND", t_.operand);
    program.set("CIN", problem().in_channels);
    program.set("COUT", problem().out_channels);
    program.set("WARPS_M", t_.warps_m);
    program.set("WARPS_N", t_.warps_n);
    program.set("WARPS_K", t_.warps_k());
    program.set("WARP_ROWS", t_.warp_rows);
    program.set("DEPTH", t_.depth);
    program.set("ROUND_STEPS", t_.round_steps());
    program.set("RESIDENT", t_.resident(target()));
    program.set("X_RUN", t_.x.run);
    program.set("Y_RUN", t_.y.run);
    program.set("X_ALONG", t_.x.along);
    program.set("Y_ALONG", t_.y.along);
    program.set("FAR", has_far_rows(problem()));
    return program;
  }

  void run(const WeightGradientArgs& given) const override {
    const WeightGradientArgs args = t_.oriented.arrange(given);
    const Problem& p = problem();
    const Copies copies = t_.copies();
    const GatheredGradientArguments a{gradient_tensors(p, args),
                                      copies.destination(p, args.w, args.workspace),
                                      {divisor(p.axes[0].out), divisor(p.axes[1].out), divisor(p.axes[2].out)},
                                      divisor(t_.row_tiles()),
                                      divisor(t_.column_tiles()),
                                      divisor(p.groups),
                                      static_cast<int>(p.batch * p.out_pixels()),
                                      static_cast<int>(t_.splits)};
    launch(Entry::run, {t_.parts() * t_.splits, kGradientThreads, t_.shared_bytes()}, args.context, a);
    finish(copies, args.workspace, args);
  }

 private:
  Tiling t_;
};

// Each thread moves a whole number of pieces of either tensor, and each warp takes whole steps of the product.
void add_depths(Tiling t, const Target& target, std::vector<GradientVariant>& variants) {
  constexpr int64_t kMostStageBytes = 36 << 10;
  const int64_t least =
      std::max(kGradientThreads * 16 / t.size() / std::min(t.rows(), t.columns()), 32 / t.size() * t.warps_k());
  for (t.depth = least; t.depth <= kGradientThreads; t.depth *= 2) {
    if ((t.rows() + t.columns()) * t.depth * t.size() > kMostStageBytes || t.shared_bytes() > target.shared_bytes)
      return;
    const int64_t most = std::min(t.stages(), Copies::most_splits(t.problem(), target));
    int64_t last = 0;
    for (const int64_t each : {int64_t{0}, int64_t{1}, t.resident(target), 2 * t.resident(target)}) {
      t.splits = std::clamp<int64_t>(each * target.workers / t.parts(), 1, most);
      if (t.splits == std::exchange(last, t.splits)) continue;
      const int64_t key = (((t.depth * 16 + t.warps_m) * 16 + t.warps_n) * 128 + t.warp_rows) * 2 + t.oriented.swapped;
      variants.push_back(
          {t.cycles(target), key, [t, target] { return std::make_unique<const TiledGradient>(t, target); }});
    }
  }
}

}  // namespace

std::vector<GradientVariant> tiled_gradients(const Problem& problem, const Target& target) {
  int64_t bits = kAxes;
  for (const Axis& axis : problem.axes)
    bits += static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(axis.kernel)));
  std::vector<GradientVariant> variants;
  if (bits > 32 || (problem.x.dtype != DType::float32 && !has_tensor_cores(target, static_cast<Type>(problem.x.dtype))))
    return variants;
  for (const Oriented& oriented : orientations(problem)) {
    const Problem& p = oriented.problem;
    Tiling t{oriented, {p.x, p.in_channels}, {p.y, p.out_channels}, static_cast<Type>(p.x.dtype)};
    // Products that are allowed to be fp16 may as well be tf32, which needs no other layout.
    if (p.x.dtype == DType::float32 && p.precision != Precision::fp32 && has_tensor_cores(target, kTFloat32))
      t.operand = kTFloat32;
    for (const auto& [m, n, rows] : {std::array{1, 1, 32},
                                     {1, 1, 64},
                                     {1, 2, 32},
                                     {2, 1, 64},
                                     {1, 2, 64},
                                     {2, 2, 32},
                                     {1, 4, 32},
                                     {4, 2, 32},
                                     {2, 2, 64},
                                     {1, 4, 64},
                                     {2, 4, 64}}) {
      t.warps_m = m, t.warps_n = n, t.warp_rows = rows;
      if ((t.rows() > 32 && t.rows() >= 2 * t.all_rows()) || (n > 1 && t.columns() >= 2 * p.out_channels)) continue;
      add_depths(t, target, variants);
    }
  }
  return variants;
}

}  // namespace tilefold::cuda
