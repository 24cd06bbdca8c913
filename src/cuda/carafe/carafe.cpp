#include "cuda/carafe/carafe.hpp"

#include "core/integer.hpp"
#include "cuda/carafe/carafe_arguments.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {
namespace {

class Launcher : public Loaded<CarafeDeviceKernel, CarafeProblem> {
 public:
  using Loaded::Loaded;

 protected:
  [[nodiscard]] Program start_program(const char* source) const {
    const CarafeProblem& p = problem();
    Program program(source, p.dtype, target());
    program.set("PASS", static_cast<int>(p.pass));
    program.set("K", p.kernel);
    program.set("S", p.scale);
    program.set("LOGITS", p.logits);
    return program;
  }

  [[nodiscard]] CarafeArguments arguments(const CarafeData& data) const {
    const auto tensor = [](void* at, const CarafeOperand& t) { return CarafeTensor{at, t.n, t.c, t.y, t.x}; };
    const CarafeProblem& p = problem();
    CarafeArguments a{};
    a.x = tensor(data.x, p.x);
    a.mask = tensor(data.mask, p.mask);
    a.y = tensor(data.y, p.y);
    a.dmask = tensor(data.dmask, p.dmask);
    a.batch = static_cast<int>(p.batch);
    a.groups = static_cast<int>(p.groups);
    a.channels = static_cast<int>(p.channels);
    a.height = static_cast<int>(p.height);
    a.width = static_cast<int>(p.width);
    return a;
  }
};

class TiledCarafe final : public Launcher {
 public:
  TiledCarafe(const CarafeProblem& problem, const Target& target, const CarafeVariant& variant)
      : Launcher(problem, target), v_(variant), shared_(shared_of(problem, variant)) {}

  [[nodiscard]] Needs needs() const override {
    const CarafeProblem& p = problem();
    const Dims block{v_.tile_h * p.scale, v_.tile_w * p.scale, p.kernel, p.kernel, 1, v_.units * per_unit()};
    return {.detail = cat("block (Ho, Wo, Kh, Kw, G, Cg) ", block, ", ", blocks_of(p, v_), " jobs, ", parts_of(p, v_),
                          " to a tile; shared memory ", shared_.bytes, " B, with mask ", shared_.mask_bytes, " B and ",
                          v_.stages, " stages of ", shared_.stage_bytes, " B")};
  }

  [[nodiscard]] Program program() const override {
    const CarafeProblem& p = problem();
    const bool for_input = p.pass == CarafePass::input_gradient, even_halo = p.radius() % 2 == 0;
    Program program = start_program("cuda/carafe/carafe.cu");
    program.define("PRODUCTS", v_.tensor_cores ? "\"cuda/carafe/carafe_mma.cuh\"" : "\"cuda/carafe/carafe_fma.cuh\"");
    program.set("TILE_H", v_.tile_h);
    program.set("TILE_W", v_.tile_w);
    program.set("UNITS", v_.units);
    program.set("STAGES", v_.stages);
    program.set("PHASE_ROWS", v_.phase_rows);
    program.set("STEP_PHASES", v_.step_phases);
    program.set("RESIDENT", v_.resident);
    program.set("MASK_BYTES", shared_.mask_bytes);
    program.set("STAGE_BYTES", shared_.stage_bytes);
    program.set("X_PATH", path_of(p.x, p.width, for_input || even_halo));
    program.set("Y_PATH",
                path_of(p.y, p.width * p.scale,
                        !for_input || (v_.step_phases == p.scale && (p.scale == 1 ? even_halo : p.scale % 2 == 0))));
    program.set("MASK_INNER", p.mask.channels_are_inner());
    program.set("DMASK_INNER", p.dmask.channels_are_inner());
    return program;
  }

  void run(const CarafeArgs& args) const override {
    const CarafeProblem& p = problem();
    CarafeArguments a = arguments(args.data);
    a.parts = divisor(parts_of(p, v_));
    a.tile_groups = divisor(p.groups);
    a.tile_columns = divisor(ceil_div(p.width, v_.tile_w));
    a.tile_rows = divisor(ceil_div(p.height, v_.tile_h));
    a.part_chunks = static_cast<int>(v_.part_chunks);
    // Blocks that start while the last kernel ends would all crowd the multiprocessors that are free first. So each
    // asks for enough shared memory that no more than its share fit on one.
    const int64_t blocks = blocks_of(p, v_), share = ceil_div(blocks, target().workers);
    const int64_t bytes = std::max(shared_.bytes, share < v_.resident ? target().shared_bytes / (share + 1) : 0);
    launch(Entry::run, {blocks, static_cast<int>(v_.tile_h * v_.tile_w * 4), bytes}, args.context, a);
  }

 private:
  [[nodiscard]] int64_t per_unit() const { return 16 / static_cast<int64_t>(element_bytes(problem().dtype)); }

  // `paired` says that the tile's pixels are neighbours, from an even column on.
  [[nodiscard]] TilePath path_of(const CarafeOperand& t, int64_t width, bool paired) const {
    if (t.c == 1 && t.alignment == 16 && (t.n | t.y | t.x | problem().channels) % per_unit() == 0) return kByUnits;
    const bool even = t.x == 1 && t.alignment >= 4 && (t.n | t.c | t.y | width) % 2 == 0;
    return paired && even && per_unit() == 8 ? kByPairs : kByElements;
  }

  CarafeVariant v_;
  CarafeShared shared_;
};

class GeneralCarafe final : public Launcher {
 public:
  using Launcher::Launcher;

  [[nodiscard]] Needs needs() const override { return {.detail = "one element to a thread"}; }

  [[nodiscard]] Program program() const override {
    Program program = start_program("cuda/carafe/carafe_general.cu");
    program.set("CHANNELS_FASTEST", problem().y.channels_are_inner());
    return program;
  }

  void run(const CarafeArgs& args) const override {
    constexpr int kThreads = 128, kBlocksPerWorker = 16;
    launch(Entry::run, {int64_t{target().workers} * kBlocksPerWorker, kThreads}, args.context, arguments(args.data));
  }
};

CarafeAlgorithm tiled_algorithm(const char* name, bool tensor_cores) {
  return {name, [=](const CarafeProblem& problem, const Target& target) -> CarafeOffer {
            const auto choice = choose_carafe_variant(problem, target, tensor_cores);
            if (const auto* reason = std::get_if<std::string>(&choice)) return *reason;
            return make_carafe_kernel(problem, target, std::get<CarafeVariant>(choice));
          }};
}

CarafeOffer plan_general(const CarafeProblem& problem, const Target& target) {
  return std::make_unique<const GeneralCarafe>(problem, target);
}

}  // namespace

std::unique_ptr<const CarafeDeviceKernel> make_carafe_kernel(const CarafeProblem& problem, const Target& target,
                                                             const CarafeVariant& variant) {
  return std::make_unique<const TiledCarafe>(problem, target, variant);
}

std::span<const CarafeAlgorithm> carafe_algorithms() {
  static const auto& list =
      *new std::vector<CarafeAlgorithm>{tiled_algorithm("mma:cuda", true),
                                        tiled_algorithm("fma:cuda", false),
                                        {.name = "general:cuda", .plan = plan_general, .last_resort = true}};
  return list;
}

}  // namespace tilefold::cuda
