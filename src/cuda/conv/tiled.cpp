// The host's side of tiled.cu.
#include "cuda/conv/folded_kernel.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::cuda {
namespace {

constexpr int kRows = 128, kMostStages = 4;
static_assert(sizeof(TiledArguments) <= 4096 && sizeof(PackArguments) <= 4096);

struct TiledPlan {
  Folding folding;
  Reduction reduction;
  bool async = false;
  int stages = 2;

  [[nodiscard]] int stage_bytes() const { return (kRows + folding.choice.panel) * reduction.row_bytes + 128; }

  [[nodiscard]] int64_t rows(const Problem& problem) const {
    const Lowering& l = *folding.lowering;
    int64_t rows = problem.batch;
    for (int i = 0; i < kAxes; ++i) rows *= ceil_div(problem.axes[i].out + l.shift[i], l.out_step[i]);
    return rows;
  }
};

double cycles(const Problem& problem, const Target& target, const TiledPlan& plan, bool whole_rounds = true) {
  // Cycles of a multiprocessor for each thing that a block does.
  constexpr double kLaunch = 1200, kBlock = 300, kStep = 50, kPerByte = 0.025, kPerLoad = 3, kPerSector = 1.2,
                   kLatency = 900;
  // No block loads while it stores, so memory is never kept busy.
  constexpr double kMemory = 1.35;
  // At the start nothing overlaps, which adds this share of the work, up to so many cycles. A 1D layer is
  // charged all of them, or its short lengths would compile one more program to save a microsecond.
  constexpr double kRampShare = 1.3, kLongestRamp = 4800;
  const Folding& f = plan.folding;
  const Reduction& r = plan.reduction;
  const double panel = f.choice.panel, chunk = static_cast<double>(r.chunk);
  const double steps = static_cast<double>(f.slots * r.chunks) / static_cast<double>(f.tiles);
  const GpuArch& chip = chip_of(target);
  const double multiply = r.operand == kFloat32 ? chunk * (1.15 * kRows * panel / chip.fma_products + 6)
                                                : r.row_bytes * (kRows * panel / 2 / chip.mma_products + 1.2);
  const double loads = plan.async ? 0 : kRows * std::min(chunk, static_cast<double>(f.lowering->depth)) / r.x_run / 32;
  // Lanes that skip pixels of a channels-first line use at most half of each sector.
  const double spread = r.along_rows && f.lowering->in_step[2] > 1 ? 2 : 1;
  const double step = kStep + overlapped(multiply, plan.stage_bytes() * kPerByte) + loads * spread * kPerLoad;
  const Sectors sectors = store_sectors(problem, f, 16);
  const double block = kBlock + steps * step + (sectors.touched + sectors.partial) * kRows / 16 * kPerSector;
  const double each = static_cast<double>(ceil_div(plan.rows(problem), kRows) * f.tiles_across()) / target.workers;
  const double rounds = whole_rounds ? std::ceil(each) : std::max(each, 1.0);
  const double work = overlapped(rounds * block, steps * kLatency / (plan.async ? plan.stages - 1 : 1),
                                 kMemory * memory_cycles(problem, target));
  return kLaunch + (is_1d(problem) ? kLongestRamp : std::min(kRampShare * work, kLongestRamp)) + work;
}

class TiledKernel final : public FoldedKernel {
 public:
  TiledKernel(const Problem& problem, const Target& target, const TiledPlan& plan)
      : FoldedKernel(problem, target, plan.folding, plan.reduction), plan_(plan) {}

  [[nodiscard]] Needs needs() const override {
    Needs needs = folded_needs();
    needs.estimated_seconds = seconds_of(cycles(problem(), target(), plan_), target());
    // It takes this much longer than `cycles` says, on the mean. That matters beside halo:mma, which is seldom far
    // ahead.
    constexpr double kShortfall = 1.25;
    if (plan_.reduction.operand != kFloat32 && !chip_of(target()).has(kWgmma)) needs.estimated_seconds *= kShortfall;
    needs.detail += cat("; ", kRows, " rows, ", plan_.stages, " stages", plan_.async ? " by cp.async" : "");
    return needs;
  }

  [[nodiscard]] Program program() const override {
    Program program = folded_program("cuda/conv/tiled.cu");
    program.set("STAGES", plan_.stages);
    program.set("ASYNC", plan_.async);
    program.set("WARPS_ACROSS", plan_.folding.choice.panel / plan_.folding.choice.fragment);
    return program;
  }

  void run(const RunArgs& args) const override {
    const Index3& positions = plan_.folding.lowering->positions;
    TiledArguments a{folded_tensors(), {divisor(positions[0]), divisor(positions[1]), divisor(positions[2])}, table()};
    bind(a.tensors, args);
    const int64_t blocks = ceil_div(plan_.rows(problem()), kRows) * plan_.folding.tiles_across();
    launch(Entry::run, {.blocks = blocks, .shared_bytes = int64_t{plan_.stages} * plan_.stage_bytes()}, args.context,
           a);
  }

 private:
  [[nodiscard]] std::unique_ptr<FoldedKernel> copy() const override { return std::make_unique<TiledKernel>(*this); }

  TiledPlan plan_;
};

std::vector<Folding> foldings_of(const Problem& problem, const Problem& standing) {
  std::vector<Folding> foldings;
  for (const auto& lowering : lowerings_of(problem)) {
    if (lowering->choice.widened[2] > 1 && lowering->choice.widened[1] > 1) continue;
    for (const bool inner : phase_orders(problem)) {
      for (const int panel : {8, 16, 32, 64, 96, 128}) {
        if (panel < 32 && lowering->columns > panel) continue;
        if (auto folding = fold(problem, lowering,
                                {panel, 1, panel > 64 ? panel / 2 : panel, inner, can_pair(standing, *lowering)}))
          foldings.push_back(std::move(*folding));
        if (panel >= lowering->columns) break;
      }
    }
  }
  return foldings;
}

std::vector<Variant> variants_of(Type operand, const Problem& problem, const Problem& standing, const Target& target) {
  std::vector<Variant> variants;
  for (const Folding& folding : foldings_of(problem, standing)) {
    for (const int row_bytes : row_widths(*folding.lowering, operand)) {
      TiledPlan plan{folding, Reduction(problem, *folding.lowering, operand, row_bytes)};
      const auto rows = static_cast<double>(plan.rows(problem));
      if (rows > kMostIndices || std::ceil(rows / kRows) * static_cast<double>(folding.tiles_across()) > kMostIndices)
        continue;
      plan.async = plan.reduction.plain && problem.x.block == 0 && problem.prologue.empty() &&
                   problem.quant.x_zero_point == 0 && chip_of(target).has(kAsyncCopy);
      // Registers hold 32 elements of a row on its way, and the multiply-adds of more than 16 are too much code.
      if (operand == kFloat32 ? plan.reduction.chunk > 16
                              : !plan.async && plan.reduction.chunk > (plan.reduction.x_run == 16 ? 64 : 32))
        continue;
      // Two blocks to a multiprocessor, so that one multiplies while the other waits.
      if (plan.async) plan.stages = std::clamp((target.shared_bytes / 2 - 1024) / plan.stage_bytes(), 2, kMostStages);
      if (plan.stages * plan.stage_bytes() > target.shared_bytes) continue;
      // Ranked by whole rounds, the winner changes from size to size, and each has its own program and packed weights.
      // That is needless where the halo kernel takes any size that suits this one badly.
      variants.push_back({cycles(standing, target, plan, /*whole_rounds=*/operand == kFloat32),
                          [=] { return std::make_unique<const TiledKernel>(problem, target, plan); }});
    }
  }
  return variants;
}

constexpr const char* kNoTiling = "no tiling of these taps and channels fits its tables";

}  // namespace

std::vector<Variant> mma_variants(const Problem& problem, const Problem& standing, const Target& target) {
  return variants_of(tensor_core_type(problem), problem, standing, target);
}

std::vector<Variant> fma_variants(const Problem& problem, const Problem& standing, const Target& target) {
  if (problem.quantized()) return {};
  return variants_of(kFloat32, problem, standing, target);
}

Algorithm mma_algorithm() {
  return {.name = "tiled:mma",
          .plan = [](const Problem& problem, const Target& target) -> Offer {
            if (const char* reason = beyond_tuned_kernels(problem)) return decline(reason);
            if (const char* reason = beyond_tensor_cores(problem, target)) return decline(reason);
            return cheapest_variant(mma_variants, problem, target, kNoTiling);
          },
          .numbers = Numbers::both,
          .takes_blocks = true};
}

Algorithm fma_algorithm() {
  return {.name = "tiled:fma",
          .plan = [](const Problem& problem,
                     const Target& target) { return cheapest_variant(fma_variants, problem, target, kNoTiling); },
          .takes_blocks = true};
}

}  // namespace tilefold::cuda
