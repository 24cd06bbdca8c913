#include "cuda/conv/halo/plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <tuple>

#include "cuda/conv/halo/cost.hpp"
#include "cuda/conv/halo/hopper.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/runtime/alternatives.hpp"

namespace tilefold::cuda {
namespace {

constexpr int64_t kMostStages = kMaxStages, kMostWorkspace = (int64_t{64} << 20) - 256;
// A slab that is no larger mostly stays in the L2, between its copy and its use.
constexpr int64_t kSlabBytes = int64_t{32} << 20;
// Input in flight beyond this no longer hides latency, and only spreads the blocks' accesses over more of memory.
constexpr int64_t kRingBytes = 90 << 10, kFewestUsefulStages = 4;

std::vector<Folding::Choice> column_choices(const Problem& problem, const Lowering& lowering) {
  constexpr double kMostWaste = 1.35;
  const int64_t columns = lowering.columns;
  std::vector<Folding::Choice> choices;
  for (const bool inner : phase_orders(problem)) {
    const auto add = [&](int64_t panel, int panels) {
      const Folding::Choice choice{static_cast<int>(panel), panels, static_cast<int>(panel), inner,
                                   can_pair(problem, lowering)};
      const bool tight = static_cast<double>(round_up(columns, panel * panels)) <=
                         kMostWaste * static_cast<double>(round_up(columns, 8));
      // Integer products come in fewer widths.
      if (tight && (!problem.quantized() || panel <= 32 || panel % 16 == 0) && panel * panels <= 256 &&
          std::find(choices.begin(), choices.end(), choice) == choices.end())
        choices.push_back(choice);
    };
    for (const int64_t multiple : {8, 16, 32, 64}) add(round_up(columns, multiple), 1);
    for (const int64_t panel : {128, 256, 192, 96, 64, 32, 16}) {
      if (panel >= columns) continue;
      if (panel > 16 || columns < 64) add(panel, 1);
      if (lowering.taps_of_phase.empty() || lowering.choice.widened != Index3{1, 1, 1} ||
          panel < std::min<int64_t>(lowering.out_channels, 64))
        continue;
      add(panel, 2);
      add(panel, 4);
    }
  }
  return choices;
}

// A leaky slope is applied to 16-bit elements as the sum of two such numbers.
bool activates_in_place(const Problem& p) {
  const Activation& activation = p.prologue.activation;
  return activation.kind != ActivationKind::leaky_relu || p.x.dtype == DType::float32 ||
         (std::abs(activation.alpha) >= 0x1p-10F && std::abs(activation.alpha) <= 1);
}

// Lanes past the last channel may hold NaN, and so may the blocks that follow an image's.
bool tma_reads_blocks(const Problem& p, const Lowering& l, const Reduction& r) {
  const auto bytes = static_cast<uint64_t>(p.x.block * r.x_bytes);
  if (!std::has_single_bit(bytes) || bytes < 32 || p.x.block_stride <= 0 || p.quant.x_zero_point != 0 ||
      l.groups * l.in_channels % p.x.block != 0)
    return false;
  return blocks_replace_z(p) ||
         (l.in_channels % r.chunk == 0 && p.x.batch_stride % p.x.block_stride == 0 &&
          p.x.batch_stride / p.x.block_stride < static_cast<int64_t>(kMostIndices) / 2 / p.batch);
}

// Whether a tensor map can describe x, with either its channels or its x axis innermost.
bool tma_reads(const Problem& p, const Lowering& l, const Reduction& r, bool lengthwise) {
  const auto fits = [&](int64_t extent, int64_t stride) {
    return extent == 1 || (stride > 0 && stride < kLargestTmaStride && stride * r.x_bytes % 16 == 0);
  };
  const bool innermost = lengthwise ? r.x_bytes > 1 && p.x.block == 0 && p.x.stride[2] == 1 && p.x.alignment == 16 &&
                                          p.axes[2].in * r.x_bytes % 16 == 0 &&
                                          fits(l.groups * l.in_channels, p.x.channel_stride)
                                    : r.plain && activates_in_place(p) && fits(p.axes[2].in, p.x.stride[2]);
  if (p.x.block != 0 && !(tma_reads_blocks(p, l, r) && fits(2, p.x.block_stride))) return false;
  // A chunk that ran on into the next group would multiply that group's NaNs by zero weights.
  return innermost && l.choice.folded_axes == 0 && (l.groups == 1 || l.in_channels % r.chunk == 0) &&
         fits(p.batch, p.x.batch_stride) && fits(p.axes[0].in, p.x.stride[0]) && fits(p.axes[1].in, p.x.stride[1]);
}

// TMA starts a line at a multiple of 16 bytes.
bool may_be_lengthwise(const Problem& problem, const HaloPlan& plan) {
  const Lowering& l = *plan.folding.lowering;
  return plan.wgmma && plan.reduction.x_bytes == 2 && problem.prologue.empty() && plan.windows.halo == Index3{} &&
         l.in_step[2] == 1 && std::ranges::all_of(l.offsets[2], [](int64_t offset) { return offset % 8 == 0; });
}

bool tma_takes(const Problem& problem, const HaloPlan& plan) {
  const Index3& steps = plan.folding.lowering->in_step;
  const TileShape& s = plan.shape;
  for (int i = 0; i < kAxes; ++i) {
    if (steps[i] > kLargestTmaStep || s.box[i + 1] / (i == 2 ? s.copies : 1) * steps[i] > kLargestBox) return false;
  }
  if (plan.input == InputPath::lengthwise) return s.block == Index4{1, 1, 1, 64} && s.box == s.tile;
  if (plan.input == InputPath::copied && problem.x.block != 0) return blocks_replace_z(problem) || s.box[0] == 1;
  return plan.input != InputPath::turned ||
         (!s.images_inner && plan.raw_units() * 16 / plan.reduction.x_bytes <= kLargestBox);
}

// The same without TMA.
bool threads_take(const Problem& problem, const HaloPlan& plan) {
  const Index3& steps = plan.folding.lowering->in_step;
  const TileShape& s = plan.shape;
  const bool turned = plan.input == InputPath::turned;
  if ((turned ? plan.raw_bytes() : s.rows() * plan.plane_bytes) >
          int64_t{kMaxCopiedUnits} * 16 * 32 * plan.input_warps() ||
      (turned && s.images_inner))
    return false;
  if (plan.input == InputPath::relayout || plan.copy_bytes(problem) > 0) return true;
  return (problem.x.block == 0 || blocks_replace_z(problem) || s.box[0] == 1) &&
         has_near_boxes(problem.x, plan.reduction.chunk,
                        {s.box[0], s.box[1] * steps[0], s.box[2] * steps[1], s.box[3] * steps[2] + 16});
}

// Each loop below sets its part of one plan, from the outside in.
class Search {
 public:
  using Visit = std::function<double(const HaloPlan&)>;

  Search(const Problem& problem, const Target& target, const HaloPlan* like, const Visit& visit, bool fp8)
      : problem_(problem),
        target_(target),
        like_(like),
        visit_(visit),
        operand_(fp8 ? kFloat8 : tensor_core_type(problem)) {
    plan_.wgmma = chip_of(target).has(kWgmma);
  }

  void over_foldings() {
    for (const auto& lowering : lowerings_of(problem_)) {
      if (like_ != nullptr && lowering->choice != like_->folding.lowering->choice) continue;
      shapes_.clear();
      for (const Folding::Choice& choice :
           like_ != nullptr ? std::vector{like_->folding.choice} : column_choices(problem_, *lowering)) {
        std::optional<Folding> folding = fold(problem_, lowering, choice);
        // A scale of NaN would spread through a hole.
        if (!folding || (operand_ == kFloat8 && folding->holes)) continue;
        plan_.folding = std::move(*folding);
        over_windows();
      }
    }
  }

 private:
  void over_windows() {
    const Lowering& lowering = *plan_.folding.lowering;
    for (int apart = 0; apart <= kAxes; ++apart) {
      std::optional<Windows> windows = make_windows(plan_.folding, apart);
      if (!windows) continue;
      plan_.windows = std::move(*windows);
      for (const int row_bytes : row_widths(lowering, operand_)) {
        plan_.reduction = Reduction(problem_, lowering, operand_, row_bytes);
        if (like_ != nullptr && row_bytes != like_->reduction.row_bytes) continue;
        if (operand_ == kFloat8) {
          over_roles(InputPath::fp8);
          continue;
        }
        const bool in_place = tma_reads(problem_, lowering, plan_.reduction, false);
        const bool activates = !problem_.prologue.empty();
        if (tma_reads(problem_, lowering, plan_.reduction, true)) {
          over_roles(InputPath::turned);
          if (may_be_lengthwise(problem_, plan_)) over_roles(InputPath::lengthwise);
        }
        if (in_place) over_roles(InputPath::copied);
        if (!in_place || problem_.x.block != 0 || activates ||
            *std::max_element(lowering.in_step.begin(), lowering.in_step.end()) > kLargestTmaStep)
          over_roles(InputPath::gather);
        if ((!in_place || activates || problem_.x.block != 0) && lowering.choice.folded_axes == 0)
          over_roles(InputPath::relayout);
      }
    }
  }

  void over_roles(InputPath input) {
    plan_.input = input;
    plan_.plane_bytes = plan_.reduction.row_bytes;
    if (input == InputPath::copied && problem_.x.block != 0)
      plan_.plane_bytes =
          static_cast<int>(std::min<int64_t>(plan_.plane_bytes, problem_.x.block * plan_.reduction.x_bytes));
    plan_.slabs = {};
    if (!within_workspace(0)) return;
    for (const auto& [stream, consumers] : {std::pair{false, 2}, {false, 3}, {true, 2}, {true, 3}}) {
      if (!stream && input == InputPath::fp8 && !plan_.wgmma) continue;
      // A third consumer taking turns helps only where the epilogue is long.
      if (!stream && consumers == 3 && !problem_.quantized() && input != InputPath::fp8 && plan_.wgmma) continue;
      if (consumers == 3 && (input == InputPath::gather || input == InputPath::turned)) continue;
      if (!stream && plan_.folding.tiles_across() > target_.workers) continue;
      plan_.stream = stream;
      plan_.consumers = consumers;
      for (plan_.blocks = 1; plan_.blocks <= 4 && plan_.sum_registers() <= (plan_.wgmma ? 196 : 128); ++plan_.blocks) {
        if (consumers + plan_.producers() == 4 && !plan_.fits_512_threads()) break;
        const auto roles = [](const HaloPlan& p) { return std::tie(p.input, p.stream, p.consumers, p.blocks); };
        if (like_ != nullptr && roles(plan_) != roles(*like_)) continue;
        if (!stream && plan_.weight_bytes() > target_.shared_bytes) break;
        if (least_cycles(problem_, target_, plan_) <= cutoff_) over_shapes();
      }
    }
  }

  void over_shapes() {
    const Lowering& lowering = *plan_.folding.lowering;
    const bool paired = plan_.folding.choice.paired;
    const auto [known, is_new] =
        shapes_.try_emplace({plan_.windows.apart_axes, plan_.windows.halo, plan_.item_blocks(), paired});
    if (is_new) known->second = tile_shapes(problem_, lowering, plan_.windows, plan_.item_blocks(), paired);
    for (const TileShape& shape : known->second) {
      plan_.shape = shape;
      if (plan_.input != InputPath::gather && !(plan_.wgmma ? tma_takes : threads_take)(problem_, plan_)) continue;
      if (!size_rings()) continue;
      const double stages = static_cast<double>(shape.count) * static_cast<double>(plan_.folding.tiles_across());
      if (stages > kMostIndices || stages * plan_.windows.mean_count * static_cast<double>(plan_.reduction.chunks) >
                                       kMostIndices * target_.workers / 4)
        continue;
      over_slabs(shape);
    }
  }

  void over_slabs(const TileShape& shape) {
    plan_.slabs = {.pixels = problem_.batch * problem_.in_pixels()};
    if (plan_.input != InputPath::relayout || within_workspace(0)) return over_splits();
    if (like_ != nullptr && like_->split) return;
    const auto room = static_cast<int64_t>(std::min<size_t>(kSlabBytes, target_.workspace_limit)) / 128 * 128;
    const Lowering& lowering = *plan_.folding.lowering;
    for (const InputSlabs& slabs : input_slabs(problem_, lowering, shape, room / plan_.relaid_pixel_bytes())) {
      plan_.slabs = slabs;
      plan_.shape.count = slabs.tiles;
      for (int i = slabs.axis; i < kAxes; ++i) plan_.shape.count *= ceil_div(lowering.positions[i], shape.tile[i + 1]);
      offer(false, 1);
    }
  }

  void over_splits() {
    offer(false, 1);
    if (!plan_.stream || plan_.folding.across) return;
    const int64_t chunks = plan_.reduction.chunks,
                  room = target_.workers / (plan_.shape.count * plan_.folding.tiles_across());
    if (like_ != nullptr) offer(true, 1);
    for (int64_t most = std::min(room, chunks); most >= 2; most /= 2)
      offer(true, ceil_div(chunks, ceil_div(chunks, most)));
  }

  // Streamed weights and the input share the memory so that both rings reach about as many steps ahead.
  bool size_rings() {
    plan_.raw_stages = 0;
    if (plan_.input == InputPath::turned) return size_turning_rings();
    const int64_t stage = plan_.stage_bytes(), room = target_.shared_bytes - kBarrierBytes;
    if (!plan_.stream) {
      plan_.weight_stages = 1;
      plan_.stages = static_cast<int>(std::min((room - plan_.weight_bytes()) / stage,
                                               std::clamp(kRingBytes / stage, kFewestUsefulStages, kMostStages)));
      return plan_.stages >= 2;
    }
    const double steps_per_stage =
        static_cast<double>(plan_.folding.slots) / static_cast<double>(plan_.folding.tiles) / plan_.windows.mean_count;
    double best = 0;
    for (int stages = 2; stages <= kMostStages; ++stages) {
      const int64_t weight_stages = std::min(kMostStages, (room - stages * stage) / plan_.block_bytes());
      const double ahead = std::min((stages - 1) * steps_per_stage, static_cast<double>(weight_stages - 1));
      if (weight_stages < 3 || ahead <= best) break;
      best = ahead;
      plan_.stages = stages;
      plan_.weight_stages = static_cast<int>(weight_stages);
    }
    return best > 0;
  }

  // The raw ring is the one that hides the latency of memory, so the input ring stays short.
  bool size_turning_rings() {
    constexpr int64_t kStreamedBytes = 64 << 10, kLeastRawBytes = 48 << 10;
    if (!plan_.wgmma) {
      // The warps that turn are never more than one copy ahead.
      plan_.raw_stages = plan_.stages = 2;
      plan_.weight_stages = plan_.stream ? 0 : 1;
      const int64_t room = target_.shared_bytes - plan_.shared_bytes();
      if (plan_.stream) plan_.weight_stages = static_cast<int>(std::min(kMostStages, room / plan_.block_bytes()));
      return plan_.stream ? plan_.weight_stages >= 3 : room >= 0;
    }
    plan_.weight_stages =
        plan_.stream ? static_cast<int>(std::clamp<int64_t>(kStreamedBytes / plan_.block_bytes(), 3, kMostStages)) : 1;
    const int64_t raw = plan_.raw_bytes();
    for (plan_.stages = plan_.stream ? 2 : 3;; --plan_.stages) {
      plan_.raw_stages = 0;
      const int64_t fitting = (target_.shared_bytes - plan_.shared_bytes()) / raw;
      plan_.raw_stages = static_cast<int>(std::min(fitting, std::clamp<int64_t>(kRingBytes / raw, 2, kMostStages)));
      if (plan_.stages == 2) return plan_.raw_stages >= 1;
      if (plan_.raw_stages >= 2 && plan_.raw_stages * raw >= kLeastRawBytes) return true;
    }
  }

  void offer(bool split, int64_t splits) {
    plan_.split = split;
    plan_.splits = splits;
    if (like_ != nullptr && split != like_->split) return;
    if (within_workspace(plan_.partial_bytes())) cutoff_ = visit_(plan_);
  }

  // A copy in fp8 is half as large as x, and has no bound but the caller's.
  [[nodiscard]] bool within_workspace(int64_t partial_bytes) const {
    const int64_t bytes = plan_.copy_bytes(problem_) + partial_bytes;
    return (operand_ == kFloat8 ? partial_bytes : bytes) <= kMostWorkspace &&
           static_cast<size_t>(bytes) <= target_.workspace_limit;
  }

  const Problem& problem_;
  const Target& target_;
  const HaloPlan* like_;
  const Visit& visit_;
  Type operand_;
  HaloPlan plan_;
  double cutoff_ = std::numeric_limits<double>::infinity();
  std::map<std::tuple<int, Index3, int, bool>, std::vector<TileShape>> shapes_;
};

double estimate_of(const Problem& problem, const Target& target, const HaloPlan& plan) {
  return cycles(demands_of(problem, target, plan), chip_of(target).halo);
}

std::optional<HaloPlan> cheapest(const Problem& problem, const Target& target, const HaloPlan* like, bool fp8,
                                 bool may_split = true) {
  std::optional<HaloPlan> best;
  double lowest = std::numeric_limits<double>::infinity();
  for_each_halo_plan(
      problem, target, like,
      [&](const HaloPlan& plan) {
        const double estimate = estimate_of(problem, target, plan);
        if (estimate < lowest && (may_split || !plan.split)) {
          lowest = estimate;
          best = plan;
        }
        return lowest;
      },
      fp8);
  return best;
}

std::vector<int64_t> traits_of(const HaloPlan& p) {
  const Lowering::Choice& lowering = p.folding.lowering->choice;
  return {static_cast<int>(p.input),
          p.folding.choice.panel * 8 + p.folding.choice.panels,
          p.stream * 100 + p.consumers * 10 + p.blocks,
          p.reduction.row_bytes,
          p.splits,
          p.windows.apart_axes,
          static_cast<int>(lowering.form) + 2 * p.folding.choice.phase_inner + 4 * lowering.folded_axes +
              16 * lowering.merged,
          lowering.widened[0] * 64 + lowering.widened[1] * 8 + lowering.widened[2],
          p.shape.images_inner ? -1 : p.shape.tile[3]};
}

}  // namespace

// With resident weights a block must meet the same column tile in every round.
int64_t HaloPlan::grid(const Target& target) const {
  const int64_t across = stream ? 1 : folding.tiles_across();
  return std::min(items(), target.workers / across * across);
}

int64_t HaloPlan::weight_bytes() const {
  return block_bytes() * (stream ? weight_stages : static_cast<int64_t>(folding.most_slots) * reduction.chunks);
}

int64_t HaloPlan::raw_units() const {
  const int64_t unit = 16 / reduction.x_bytes, step = folding.lowering->in_step[2];
  // How far past a multiple of 16 bytes a box can start.
  int64_t lead = shape.tile[3] * step % unit == 0 || shape.tile[3] >= folding.lowering->positions[2] ? 0 : unit - 1;
  for (const auto& list : windows.of_class) {
    for (const Windows::One& window : list) lead = std::max(lead, floor_mod(window.origin[2], unit));
  }
  const int64_t units = ceil_div(lead + (shape.box[3] - 1) * step + 1, unit);
  // Eight channels of 16-bit elements are read at once, and would share their banks at a pitch of 64 bytes.
  return reduction.x_bytes == 2 && units % 4 == 0 ? units + 1 : units;
}

int64_t HaloPlan::shared_bytes() const {
  return kBarrierBytes + (input == InputPath::turned ? kBinBytes + raw_stages * raw_bytes() : 0) +
         stages * stage_bytes() + weight_bytes();
}

int64_t HaloPlan::copy_bytes(const Problem& problem) const {
  if (input == InputPath::fp8 && !problem.x_in_fp8)
    return round_up(problem.batch * problem.in_pixels() * (problem.in_channels + 4), 128);
  if (input != InputPath::relayout) return 0;
  return round_up(slabs.pixels * relaid_pixel_bytes(), 128);
}

bool HaloPlan::adds_as(const HaloPlan& other) const {
  const auto order = [](const HaloPlan& p) {
    return std::tie(p.folding.lowering->choice, p.windows.apart_axes, p.reduction.row_bytes, p.input, p.splits);
  };
  return order(*this) == order(other);
}

int64_t HaloPlan::partial_bytes() const { return split ? items() * consumers * 128 * sums_per_thread() * 4 : 0; }

void for_each_halo_plan(const Problem& problem, const Target& target, const HaloPlan* like,
                        const std::function<double(const HaloPlan&)>& visit, bool fp8) {
  Search(problem, target, like, visit, fp8).over_foldings();
}

std::optional<HaloPlan> plan_like(const HaloPlan& like, const Problem& problem, const Target& target) {
  return cheapest(problem, target, &like, like.input == InputPath::fp8);
}

std::optional<HaloPlan> plan_halo(const Problem& problem, const Target& target, bool lengths_vary, bool fp8) {
  const SizeClass size = size_class_of(problem, target);
  if (!lengths_vary || size.standing == problem) return cheapest(problem, target, nullptr, fp8);
  const auto compiled_for = [&](const Problem& standing) {
    // Partial sums would not fit in the workspace at every length of the class.
    const std::optional<HaloPlan> like = cheapest(standing, target, nullptr, fp8, /*may_split=*/size.small || fp8);
    return like ? cheapest(problem, target, &*like, fp8) : std::nullopt;
  };
  const std::optional<HaloPlan> own = compiled_for(size.standing),
                                other = size.neighbour ? compiled_for(*size.neighbour) : std::nullopt;
  if (!own) return cheapest(problem, target, nullptr, fp8);
  constexpr double kLeastGain = 1.05;  // for which the other program may have to be compiled
  return other && kLeastGain * estimate_of(problem, target, *other) < estimate_of(problem, target, *own) ? other : own;
}

std::vector<HaloPlan> alternatives_to(const HaloPlan& chosen, const Problem& problem, const Target& target,
                                      size_t count) {
  return diverse_plans(
      chosen, count,
      [&](const auto& visit) { for_each_halo_plan(problem, target, nullptr, visit, chosen.input == InputPath::fp8); },
      [&](const HaloPlan& plan) { return estimate_of(problem, target, plan); },
      [](const HaloPlan& plan) { return traits_of(plan); });
}

}  // namespace tilefold::cuda
