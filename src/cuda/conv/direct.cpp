// The host's side of direct.cu.
#include <numeric>
#include <optional>

#include "core/geometry.hpp"
#include "cuda/conv/dense_kernel.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::cuda {
namespace {

constexpr int64_t kMostGroupChannels = 8, kMostKernel = 128;
// fp32 holds any sum of this many products of 9-bit integers exactly.
constexpr int64_t kMostExactTerms = (1 << 24) / (255 * 255);
// Bounds on the unrolled body: more sums spill, and more products outgrow the instruction cache and the compile time.
constexpr int64_t kMostSums = 64, kMostRegisters = 190, kMostProducts = 1000;

// One axis of a thread's tile.
struct Unrolled {
  int64_t tile = 1, spread = 1;
  std::vector<int64_t> offsets{0}, sources{0};
  int64_t products = 1;

  [[nodiscard]] int64_t tiles(int64_t extent) const { return ceil_div(extent, tile * spread) * spread; }
};

Unrolled unroll(const Axis& axis, bool transposed, int64_t tile) {
  Unrolled u{tile, !transposed && axis.stride == 1 && tile > 1 ? axis.dilation : 1, {}, {}, 0};
  std::vector<std::optional<int64_t>> reads;
  for (int64_t t = 0; t < tile; ++t) {
    for (int64_t j = 0; j < axis.kernel; ++j) {
      const int64_t reach = j * axis.dilation - axis.pad;
      if (transposed && (t - reach) % axis.stride != 0) {
        reads.emplace_back();
        continue;
      }
      u.offsets.push_back(transposed ? (t - reach) / axis.stride : t * u.spread * axis.stride + reach);
      reads.emplace_back(u.offsets.back());
    }
  }
  u.products = std::ssize(u.offsets);
  std::sort(u.offsets.begin(), u.offsets.end());
  u.offsets.erase(std::unique(u.offsets.begin(), u.offsets.end()), u.offsets.end());
  for (const auto& read : reads)
    u.sources.push_back(read ? std::lower_bound(u.offsets.begin(), u.offsets.end(), *read) - u.offsets.begin() : -1);
  return u;
}

struct DirectPlan {
  Unrolled y, x;
  bool unroll_y = false, channels_fastest = false;
  int64_t lanes = 1, input_lanes = 1, x_run = 1, y_run = 1;

  [[nodiscard]] int64_t sums() const { return y.tile * x.tile * lanes; }
  [[nodiscard]] int64_t products() const { return y.products * x.products * lanes; }
  [[nodiscard]] int64_t weights(const Problem& p) const {
    return (unroll_y ? p.axes[1].kernel : 1) * p.axes[2].kernel * lanes;
  }
  [[nodiscard]] int64_t registers(const Problem& p) const {
    return sums() + weights(p) + std::ssize(x.offsets) * input_lanes + 20;
  }
  [[nodiscard]] int64_t resident_blocks(const Problem& p, const Target& target) const {
    return std::clamp<int64_t>(chip_of(target).registers / 128 / (registers(p) + 24), 2, 8);
  }
  [[nodiscard]] int64_t threads(const Problem& p) const {
    return p.batch * p.axes[0].out * y.tiles(p.axes[1].out) * x.tiles(p.axes[2].out) *
           (p.groups * p.out_channels / lanes);
  }
};

// A warp's access of `bytes` per lane, in cycles of the L1 cache.
double wavefronts(const DirectPlan& plan, const Operand& operand, double bytes, double step_along_x) {
  const auto size = static_cast<double>(element_bytes(operand.dtype));
  const double apart = plan.channels_fastest ? static_cast<double>(std::abs(operand.channel_stride) * plan.lanes)
                                             : static_cast<double>(std::abs(operand.stride[2])) * step_along_x;
  return std::clamp(std::max(apart * size / 2, bytes) / 4, 1.0, 32.0);
}

double cycles(const Problem& p, const Target& target, const DirectPlan& plan) {
  constexpr double kLaunch = 1200, kSetUp = 90, kPerLoad = 3, kPerStore = 3, kLanesPerIssue = 35.84,
                   kPerWavefront = 1.3, kLatency = 700;
  // A store leaves the cache a sector at a time, and one that fills only part of its sectors costs more.
  constexpr double kWholeStore = 2, kPartialStore = 2.5;
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const auto trips_of = [&](const Axis& axis) { return real(axis.kernel) / real(p.transposed ? axis.stride : 1); };
  const auto size = static_cast<double>(element_bytes(p.x.dtype));
  const double trips = real(p.in_channels) * trips_of(p.axes[0]) * (plan.unroll_y ? 1 : trips_of(p.axes[1]));
  const double inputs = real(std::ssize(plan.y.offsets) * std::ssize(plan.x.offsets) * plan.input_lanes);
  const double loads = inputs / real(plan.x_run),
               weight_loads = real(plan.weights(p)) / real(std::min<int64_t>(plan.lanes, 4));
  const double store_run =
      p.y.stride[2] == 1 && plan.x.spread == 1
          ? real(std::gcd(std::gcd(plan.x.tile, p.axes[2].out), int64_t{16} / static_cast<int64_t>(size)))
          : real(plan.y_run);
  const double stores = real(plan.sums()) / store_run;
  const double issues =
      kSetUp +
      trips * (real(plan.products()) + loads * kPerLoad + (size < 4 ? inputs * 2 / size : 0) + weight_loads + 20) +
      stores * kPerStore + (p.quantized() ? 8 : 1.5) * real(plan.sums());
  const double x_step =
      real(plan.x.spread > 1 ? 1 : plan.x.tile) * (p.transposed ? 1 / real(p.axes[2].stride) : real(p.axes[2].stride));
  const double cache = trips * (loads * wavefronts(plan, p.x, real(plan.x_run) * size, x_step) +
                                (plan.channels_fastest ? real(plan.weights(p)) : weight_loads)) +
                       stores * wavefronts(plan, p.y, store_run * size, real(plan.x.tile)) *
                           (store_run < real(plan.x.tile) && p.y.stride[2] == 1 ? kPartialStore : kWholeStore);
  const double warps = real(plan.threads(p)) / 32 / target.workers;
  const double waits = std::ceil(warps / real(4 * plan.resident_blocks(p, target))) * (issues + kLatency * (1 + trips));
  return kLaunch + overlapped(warps * issues * kLanesPerIssue / chip_of(target).fma_products,
                              warps * cache * kPerWavefront, waits, memory_cycles(p, target));
}

// The stride along x, if it is the same for every image size; else 0.
int64_t fixed_step(const Operand& o) {
  constexpr int64_t kLargest = 1 << 20;
  const bool innermost =
      (o.stride[1] == 0 || o.stride[1] > o.stride[2]) && (o.stride[0] == 0 || o.stride[0] > o.stride[2]);
  return innermost && o.stride[2] > 0 && o.stride[2] < kLargest && (o.stride[2] == 1 || o.channel_stride == 1)
             ? o.stride[2]
             : 0;
}

class DirectKernel final : public DenseKernel {
 public:
  DirectKernel(const Problem& problem, const Target& target, DirectPlan plan)
      : DenseKernel(problem, target), plan_(std::move(plan)) {}

  [[nodiscard]] Needs needs() const override {
    return dense_needs(cycles(problem(), target(), plan_),
                       cat(plan_.y.tile, "x", plan_.x.tile, " pixels of ", plan_.lanes, " channels to a thread",
                           plan_.unroll_y ? "" : ", one row of taps at a time"));
  }

  [[nodiscard]] Program program() const override {
    const Problem& p = problem();
    const auto& [z, y, x] = p.axes;
    Program program("cuda/conv/direct.cu", p, target());
    program.set("GROUPS", p.groups);
    program.set("CIN", p.in_channels);
    program.set("COUT", p.out_channels);
    program.set_window(p);
    program.set_axes("PAD", {z.pad, y.pad, x.pad});
    program.set_axes("TILE", {1, plan_.y.tile, plan_.x.tile});
    program.set_axes("SPREAD", {1, plan_.y.spread, plan_.x.spread});
    program.set_axes("WINDOW", {1, std::ssize(plan_.y.offsets), std::ssize(plan_.x.offsets)});
    program.set_table("OFFSET_Y", plan_.y.offsets);
    program.set_table("OFFSET_X", plan_.x.offsets);
    program.set_table("SOURCE_Y", plan_.y.sources);
    program.set_table("SOURCE_X", plan_.x.sources);
    program.set("MOST_TERMS", terms_per_sum(p));
    program.set("UNROLL_Y", plan_.unroll_y);
    program.set("INPUT_LANES", plan_.input_lanes);
    program.set("CHANNELS_FASTEST", plan_.channels_fastest);
    program.set("LANES", plan_.lanes);
    program.set("X_RUN", plan_.x_run);
    program.set("Y_RUN", plan_.y_run);
    program.set("X_STEP", fixed_step(p.x));
    program.set("Y_STEP", fixed_step(p.y));
    program.set("RESIDUAL", p.epilogue.has_residual);
    program.set("RESIDENT_BLOCKS", plan_.resident_blocks(p, target()));
    return program;
  }

  void run(const RunArgs& args) const override {
    const Problem& p = problem();
    DirectArguments a{
        tensors_of(p),
        {divisor(p.axes[0].out), divisor(plan_.y.tiles(p.axes[1].out)), divisor(plan_.x.tiles(p.axes[2].out))},
        static_cast<int>(plan_.threads(p))};
    bind(a.tensors, args);
    launch(Entry::run, {ceil_div(a.threads, 128)}, args.context, a);
  }

 private:
  DirectPlan plan_;
};

// A transposed layer's tile is whole periods of its phases.
std::vector<Unrolled> unrollings(const Axis& axis, bool transposed, std::initializer_list<int64_t> lengths) {
  std::vector<Unrolled> list;
  for (const int64_t length : lengths) {
    const int64_t tile = length * (transposed ? axis.stride : 1);
    if (tile <= kMostSums && axis.kernel <= kMostKernel) list.push_back(unroll(axis, transposed, tile));
    if (axis == Axis{}) break;
  }
  return list;
}

}  // namespace

std::vector<Variant> direct_variants(const Problem& p, const Problem& standing, const Target& target) {
  std::vector<Variant> variants;
  if (p.in_channels > kMostGroupChannels || (p.quantized() && terms_per_sum(p) > kMostExactTerms)) return variants;
  DirectPlan plan;
  plan.channels_fastest = channels_are_inner(p.y);
  const auto widest = static_cast<int64_t>(16 / element_bytes(p.y.dtype));
  const std::vector<Unrolled> columns = unrollings(p.axes[2], p.transposed, {1, 2, 4, 7, 8, 16});
  std::vector<Unrolled> rows = unrollings(p.axes[1], p.transposed, {1, 2, 4, 8});
  const size_t unrolled_rows = rows.size();
  if (p.axes[1] != Axis{}) rows.emplace_back();
  for (plan.lanes = 1; plan.lanes <= widest && p.groups * p.out_channels % plan.lanes == 0; plan.lanes *= 2) {
    plan.input_lanes = ceil_div(plan.lanes, p.out_channels);
    const bool whole_groups = p.in_channels == 1 && plan.lanes % p.out_channels == 0;
    if (p.out_channels % plan.lanes != 0 && !whole_groups) break;
    // Channels of a channels-first image share only the set-up, which a tile of several rows already spreads.
    if (plan.input_lanes > 1 && !plan.channels_fastest && p.axes[1] != Axis{}) break;
    if (p.y.block % plan.lanes != 0 || p.x.block % plan.input_lanes != 0) break;
    plan.x_run = has_channel_runs(p.x, plan.input_lanes) ? plan.input_lanes : 1;
    plan.y_run = has_channel_runs(p.y, plan.lanes) ? plan.lanes : 1;
    for (size_t row = 0; row < rows.size(); ++row) {
      plan.y = rows[row];
      plan.unroll_y = row < unrolled_rows;
      for (const Unrolled& column : columns) {
        plan.x = column;
        if (plan.sums() > kMostSums || plan.registers(p) > kMostRegisters || plan.products() > kMostProducts) continue;
        if (static_cast<double>(plan.threads(p)) > kMostIndices) continue;
        variants.push_back(
            {cycles(standing, target, plan), [=] { return std::make_unique<const DirectKernel>(p, target, plan); }});
      }
    }
  }
  return variants;
}

Algorithm direct_algorithm() {
  return {.name = "direct:cuda",
          .plan =
              [](const Problem& problem, const Target& target) {
                return cheapest_variant(
                    direct_variants, problem, target,
                    "needs at most 8 input channels in a group, and a row of taps that fits in registers");
              },
          .numbers = Numbers::both,
          .takes_blocks = true};
}

}  // namespace tilefold::cuda
