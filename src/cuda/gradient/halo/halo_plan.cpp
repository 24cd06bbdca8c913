#include "cuda/gradient/halo/halo_plan.hpp"

#include <numeric>
#include <utility>

#include "cuda/conv/halo/hopper.hpp"
#include "cuda/gradient/algorithms.hpp"
#include "cuda/runtime/alternatives.hpp"

namespace tilefold::cuda {
namespace {

// Padding beyond this share of the channels is never the best choice.
constexpr double kMostWaste = 1.35;

double real(int64_t count) { return static_cast<double>(count); }

bool is_tight(int64_t channels, int64_t tile) {
  return real(round_up(channels, tile)) <= kMostWaste * real(round_up(channels, 16));
}

// TMA starts at multiples of 8 channels.
std::vector<int64_t> bundles_of(const Problem& p) {
  const int64_t aligned = 8 / std::gcd<int64_t>(8, std::gcd(p.in_channels, p.out_channels));
  std::vector<int64_t> bundles;
  for (const int64_t width : {16, 32, 64}) {
    const int64_t bundle =
        std::min(p.groups, round_up(ceil_div(width, std::max(p.in_channels, p.out_channels)), aligned));
    if (bundles.empty() || bundles.back() != bundle) bundles.push_back(bundle);
  }
  return bundles;
}

bool threads_take(const HaloGradientPlan& plan) {
  constexpr int64_t kRoundBytes = int64_t{128} * 16;
  const Problem& slab = plan.slabs->largest();
  Index4 spans = plan.shape.box;
  for (int i = 0; i < kAxes; ++i) spans[i + 1] *= slab.axes[i].stride;
  return plan.shape.rows() * plan.rows->row_bytes <= kMaxCopiedUnitsOfX * kRoundBytes &&
         pixels_of(plan.shape) * plan.y_row_bytes() <= kMaxCopiedUnitsOfY * kRoundBytes &&
         has_near_boxes(slab.x, 64, spans) && has_near_boxes(slab.y, 64, plan.shape.tile);
}

// Each loop below sets its part of one plan, from the outside in.
class Search {
 public:
  using Visit = std::function<double(const HaloGradientPlan&)>;

  Search(const Target& target, const HaloGradientPlan* like, const Visit& visit)
      : target_(target), like_(like), visit_(visit) {
    plan_.wgmma = chip_of(target).has(kWgmma);
  }

  void over_windows(const Oriented& oriented) {
    plan_.oriented = oriented;
    plan_.slabs = Slabs::cut(oriented.problem, target_);
    if (!plan_.slabs) return;
    Target rest = target_;
    rest.workspace_limit -= static_cast<size_t>(plan_.slabs->bytes());
    most_splits_ = Copies::most_splits(oriented.problem, rest, Copies::kMostBytes - plan_.slabs->bytes());
    for (int apart = 0; apart <= kAxes; ++apart) {
      const Index3 halo = halo_of(oriented.problem, apart);
      if (apart > 0 && halo == halo_of(oriented.problem, apart - 1)) continue;
      shapes_ = pixel_tiles(plan_.slabs->largest(), halo);
      for (const int64_t bundle : bundles_of(oriented.problem)) {
        plan_.bundle = bundle;
        if (!shapes_.empty()) over_rows(apart);
      }
    }
  }

 private:
  void over_rows(int apart) {
    const int64_t channels = plan_.bundle * plan_.problem().in_channels;
    for (const int atom : {64, 32, 16}) {
      if (atom * plan_.size() > 128 || (like_ != nullptr && atom != like_->rows->atom_channels)) continue;
      for (const int64_t chunks : {1, 2, 3, 4, 5, 6, 8}) {
        const int64_t width = chunks * atom;
        // More chunks serve only to fill a block of threads that the taps of one would not.
        if (!is_tight(channels, width) ||
            (chunks > 1 && (width - atom >= channels || width * plan_.problem().taps() > 1200)))
          continue;
        std::optional<RowBlocks> rows = RowBlocks::make(plan_.problem(), apart, atom, chunks);
        if (!rows) continue;
        plan_.rows = std::make_shared<const RowBlocks>(std::move(*rows));
        over_classes();
      }
      if (round_up(channels, atom) == round_up(channels, 16)) return;
    }
  }

  void over_classes() {
    const RowBlocks& rows = *plan_.rows;
    const int64_t all = std::ssize(rows.blocks);
    for (plan_.classes = 1; plan_.classes <= std::min<int64_t>(all, kMaxRowClasses); ++plan_.classes) {
      const int64_t each = plan_.class_blocks();
      if (ceil_div(all, each) != plan_.classes) continue;
      int64_t boxes = 0;
      plan_.most_boxes = 0;
      for (int64_t first = 0; first < all; first += each) {
        const auto [begin, end] = rows.boxes_of(first, each);
        boxes += end - begin;
        plan_.most_boxes = std::max(plan_.most_boxes, end - begin);
      }
      for (plan_.consumers = each == 1 ? 1 : 2; plan_.consumers <= std::min<int64_t>(3, each); ++plan_.consumers) {
        plan_.blocks = ceil_div(each, plan_.consumers);
        const int64_t listed = plan_.classes * plan_.consumers * plan_.blocks;
        if (boxes <= kMaxBoxes && listed <= kMaxRowBlocks && listed * rows.atoms_in_block() <= kMaxAtoms)
          over_columns();
      }
    }
  }

  void over_columns() {
    // Each block's descriptor takes a uniform register.
    constexpr int64_t kMostBlocks = 10;
    const Problem& p = plan_.problem();
    for (const int64_t columns : {256, 192, 160, 128, 96, 64, 48, 32, 16}) {
      plan_.columns = columns;
      const int64_t sums = plan_.blocks * columns / 2, channels = plan_.bundle * p.out_channels;
      // Only Hopper's consumers get the registers that the producers do not need.
      const int64_t most =
          plan_.consumers == 3 ? (plan_.wgmma && !plan_.turns() ? 128 : 96) : (plan_.wgmma ? 192 : 128);
      const bool fits = sums + (plan_.turns() ? 4 * std::max<int64_t>(plan_.blocks - 3, 0) : 0) <= most &&
                        (plan_.consumers < 3 || columns <= 192);
      if (!fits || plan_.blocks > kMostBlocks || !is_tight(channels, columns) ||
          (columns <= 48 && channels > 3 * columns))
        continue;
      const auto roles = [](const HaloGradientPlan& plan) {
        return std::tie(plan.columns, plan.consumers, plan.blocks);
      };
      if (like_ != nullptr && roles(plan_) != roles(*like_)) continue;
      const double products =
          real(p.batch * p.out_pixels()) / real(step_pixels(p)) * real(plan_.parts() * plan_.consumers * plan_.blocks);
      if (products * tensor_cycles_of(chip_of(target_), columns) * chip_of(target_).gradient.tensor / target_.workers <
          cutoff_)
        over_shapes();
    }
  }

  void over_shapes() {
    // Input in flight beyond this no longer hides latency.
    constexpr int64_t kRingBytes = 128 << 10, kFewestUsefulStages = 4;
    const int64_t parts = plan_.parts();
    for (const TileShape& shape : shapes_) {
      plan_.shape = shape;
      const int64_t stage = plan_.stage_bytes();
      plan_.stages = std::min((target_.shared_bytes - plan_.spare_bytes()) / stage,
                              std::clamp<int64_t>(kRingBytes / stage, kFewestUsefulStages, kMaxStages));
      if (plan_.stages < 2 || real(shape.count) > kMostIndices || (!plan_.wgmma && !threads_take(plan_))) continue;
      int64_t last = 0;
      for (const int64_t halves : {1, 2, 4, 6}) {
        plan_.splits =
            std::clamp<int64_t>(halves * target_.workers / 2 / parts, 1, std::min(most_splits_, shape.count));
        if (plan_.splits == std::exchange(last, plan_.splits)) continue;
        offer(false);
        if (plan_.splits == 1 && plan_.problem().w.in_stride != 1) offer(true);
      }
    }
  }

  void offer(bool apart) {
    plan_.apart = apart;
    if (static_cast<size_t>(plan_.slabs->bytes() + plan_.copies().bytes()) <= target_.workspace_limit)
      cutoff_ = visit_(plan_);
  }

  const Target& target_;
  const HaloGradientPlan* like_;
  const Visit& visit_;
  HaloGradientPlan plan_;
  std::vector<TileShape> shapes_;
  int64_t most_splits_ = 1;
  double cutoff_ = std::numeric_limits<double>::infinity();
};

std::optional<HaloGradientPlan> cheapest_plan(const Problem& problem, const Target& target,
                                              const HaloGradientPlan* like) {
  std::optional<HaloGradientPlan> best;
  double lowest = std::numeric_limits<double>::infinity();
  for_each_gradient_plan(problem, target, like, [&](const HaloGradientPlan& plan) {
    if (const double estimate = cycles(plan, target, chip_of(target).gradient); estimate < lowest)
      lowest = estimate, best = plan;
    return lowest;
  });
  return best;
}

std::vector<int64_t> traits_of(const HaloGradientPlan& p) {
  return {p.columns * 256 + p.consumers * 16 + p.blocks,
          p.columns,
          p.rows->row_bytes * 16 + p.rows->chunks,
          p.splits,
          p.rows->apart,
          p.oriented.swapped,
          p.bundle,
          pixels_of(p.shape),
          p.shape.images_inner};
}

}  // namespace

Type gradient_operand(const Problem& problem) {
  return problem.x.dtype == DType::float32 ? kTFloat32 : static_cast<Type>(problem.x.dtype);
}

double cycles(const HaloGradientPlan& plan, const Target& target, const GradientRates& r) {
  const Problem& p = plan.problem();
  const double parts = real(plan.parts()), grid = parts * real(plan.splits),
               busy = std::min(1.0, grid / target.workers);
  const double pixels = real(pixels_of(plan.shape)), steps = pixels / real(step_pixels(p)),
               products = steps * real(plan.consumers * plan.blocks);
  const double bytes = real(plan.stage_bytes()), y_chunks = real(plan.columns * plan.size() / plan.y_row_bytes());
  const double turned = plan.turns() ? real(plan.y_bytes()) : 0;
  const double multiply =
      std::max(products * tensor_cycles_of(chip_of(target), plan.columns) * r.tensor,
               (products * shared_cycles_of(chip_of(target), plan.columns, plan.blocks) + bytes / 128) * r.shared) +
      (steps / 2 * r.step + r.stage + (plan.size() == 4 ? products * r.float_rows : 0)) / real(plan.consumers) +
      turned * r.turned_byte;
  // TMA's time goes by rows, and that of threads by bytes.
  const double rows = plan.wgmma ? real(plan.most_boxes * plan.shape.rows()) + y_chunks * pixels : bytes / 128;
  const double produce = rows * r.row + (real(plan.most_boxes) + y_chunks) * r.load;
  const double transfer = bytes * (r.byte_when_idle + r.byte_when_busy * busy);
  // Without cp.async, a box must arrive before the next one is asked for.
  const double ahead = chip_of(target).has(kAsyncCopy) ? real(plan.stages - 1) : 1 / (real(plan.most_boxes) + y_chunks);
  const double tile = overlapped(multiply, transfer, produce, (r.latency + transfer) / ahead);

  const Copies copies = plan.copies();
  const double sums = real(plan.consumers * plan.blocks * plan.columns / 2);
  const double sectors = sums * 16 / real(plan.bundle);
  const double block =
      r.block + real(ceil_div(plan.shape.count, plan.splits)) * tile + sums * r.store + sectors * r.store_sector;
  // Parts that run in different waves each read from memory what the L2 cannot hold.
  constexpr double kUsableL2 = 0.8;
  const double slabs = real(plan.slabs->count()), memory = p.least_bytes() / slabs;
  const double reads =
      memory > kUsableL2 * chip_of(target).l2_bytes ? std::max(1.0, std::sqrt(parts / target.workers)) : 1;
  const double slab = r.launch + overlapped(std::ceil(grid / target.workers) * block,
                                            memory * reads / chip_of(target).memory_bytes_per_cycle * r.memory);
  const double copying =
      plan.slabs->bytes() > 0 ? r.launch + real(plan.slabs->bytes()) * r.copied_byte * memory_slowness(target) : 0;
  const double adding =
      copies.direct() ? 0 : r.reduce_launch + real(copies.bytes()) * r.reduce_byte + real(plan.splits) * r.split;
  return slabs * (slab + copying) + adding + copies.scattered_stores() * r.scattered_store;
}

void for_each_gradient_plan(const Problem& problem, const Target& target, const HaloGradientPlan* like,
                            const std::function<double(const HaloGradientPlan&)>& visit) {
  if (std::any_of(problem.axes.begin(), problem.axes.end(),
                  [](const Axis& axis) { return axis.stride > kLargestTmaStep; }) ||
      !has_tensor_cores(target, gradient_operand(problem)))
    return;
  Search search(target, like, visit);
  for (const Oriented& oriented : orientations(problem)) search.over_windows(oriented);
}

std::optional<HaloGradientPlan> plan_gradient(const Problem& problem, const Target& target) {
  if (const Problem standing = size_class_of(problem, target).standing; standing != problem) {
    if (const auto like = cheapest_plan(standing, target, nullptr)) {
      if (auto plan = cheapest_plan(problem, target, &*like)) return plan;
    }
  }
  return cheapest_plan(problem, target, nullptr);
}

std::vector<HaloGradientPlan> alternatives_to(const HaloGradientPlan& chosen, const Problem& problem,
                                              const Target& target, size_t count) {
  return diverse_plans(
      chosen, count, [&](const auto& visit) { for_each_gradient_plan(problem, target, nullptr, visit); },
      [&](const HaloGradientPlan& plan) { return cycles(plan, target, chip_of(target).gradient); },
      [](const HaloGradientPlan& plan) { return traits_of(plan); });
}

WeightGradientOffer plan_halo_gradient(const Problem& problem, const Target& target, bool wgmma) {
  if (std::string reason = lacks_product(target, wgmma); !reason.empty()) return reason;
  if (const char* reason = beyond_tuned_gradients(problem)) return reason;
  if (problem.precision == Precision::fp32) return kStrictFloat;
  if (!has_tensor_cores(target, gradient_operand(problem))) return "this GPU has no tensor cores for this precision";
  const std::optional<HaloGradientPlan> plan = plan_gradient(problem, target);
  if (!plan) return "no tiling of these taps, strides and channels fits its tables, shared memory and the workspace";
  return make_halo_gradient(alternatives_to(*plan, problem, target, target.tiling).back(), target);
}

}  // namespace tilefold::cuda
