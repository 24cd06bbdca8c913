#include "cuda/conv/halo/kernel.hpp"

#include <bit>
#include <numeric>

#include "core/views.hpp"
#include "cuda/conv/folded_kernel.hpp"
#include "cuda/conv/halo/cost.hpp"
#include "cuda/conv/halo/maps.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/runtime/alternatives.hpp"

namespace tilefold::cuda {
namespace {

static_assert(std::max(2 * sizeof(TensorMap), sizeof(BoxMap)) + sizeof(HaloArguments) <= 4096);

void list_windows(const HaloPlan& plan, HaloArguments& a) {
  const Index3& in_step = plan.folding.lowering->in_step;
  u16 windows = 0, steps = 0;
  for (size_t index = 0; index < plan.folding.classes.size(); ++index) {
    const std::vector<Slot>& slots = plan.folding.classes[index];
    for (const Windows::One& one : plan.windows.of_class[index]) {
      Window& window = a.windows[windows++];
      for (int i = 0; i < kAxes; ++i) window.origin[i] = static_cast<short>(one.origin[i]);
      std::fill_n(window.bounds, kMaxPanels + 1, steps);
      for (const int slot : one.slots) {
        Index4 pixel{};
        for (int i = 0; i < kAxes; ++i) pixel[i + 1] = (slots[slot].offset[i] - one.origin[i]) / in_step[i];
        a.steps[steps++] = static_cast<u32>(slot << 16 | plan.shape.row_of(pixel) * plan.plane_bytes / 16);
        std::fill(window.bounds + slots[slot].panel + 1, window.bounds + kMaxPanels + 1, steps);
      }
    }
    a.first_window[index + 1] = windows;
    a.slot_count[index] = static_cast<u16>(slots.size());
  }
}

// The loader's type, and its source.
std::pair<const char*, const char*> loader_of(const HaloPlan& plan) {
  if (plan.input == InputPath::gather) return {"GatheringLoader", "loaders/gathered.cuh"};
  if (plan.input == InputPath::turned) return {"TurningLoader", "loaders/turned.cuh"};
  if (plan.input == InputPath::lengthwise) return {"LengthwiseLoader", "loaders/lengthwise.cuh"};
  if (plan.input == InputPath::fp8) return {"Fp8Loader", "loaders/fp8.cuh"};
  if (plan.input == InputPath::relayout) return {"RelaidLoader", "loaders/relaid.cuh"};
  return {"BoxLoader<X_BLOCK, true>", plan.wgmma ? "loaders/tma.cuh" : "loaders/copied.cuh"};
}

std::pair<const char*, const char*> product_of(const HaloPlan& plan) {
  if (plan.input == InputPath::fp8) return {"Fp8Product", "products/fp8.cuh"};
  if (plan.wgmma) return {"WgmmaProduct", "products/wgmma.cuh"};
  return {"MmaProduct", "products/mma.cuh"};
}

// The lanes that round one pixel to fp8, so that each has some 32 channels in flight.
int pixel_team(const Problem& problem) {
  return static_cast<int>(std::min<uint64_t>(32, std::bit_ceil<uint64_t>(ceil_div(problem.in_channels, 32))));
}

// In floats, between the scales of x in fp8.
Strides scale_strides(const Problem& p) {
  if (p.x_in_fp8) return {p.x.batch_stride / 2, 0, p.x.stride[0] / 2, p.x.stride[1] / 2, p.x.stride[2] / 2};
  return {p.in_pixels(), 0, p.axes[1].in * p.axes[2].in, p.axes[2].in, 1};
}

class HaloKernel final : public FoldedKernel {
 public:
  HaloKernel(const Problem& problem, const Target& target, const HaloPlan& plan)
      : FoldedKernel(problem, target, plan.folding, plan.reduction), plan_(plan), given_(given_weights(problem, plan)) {
    const TileShape& shape = plan.shape;
    HaloArguments& a = arguments_;
    a.tensors = folded_tensors();
    a.items = static_cast<int>(plan.items());
    a.splits = divisor(plan.splits);
    a.rotation = divisor(std::max<int64_t>(1, plan.grid(target) / (plan.folding.tiles_across() * plan.splits)));
    a.chunks_per_split = static_cast<int>(ceil_div(plan.reduction.chunks, plan.splits));
    for (int i = 0; i < 4; ++i) a.tile[i] = static_cast<int>(shape.tile[i]);
    for (int i = 0; i < kAxes; ++i) {
      a.tiles[i] = divisor(ceil_div(plan.folding.lowering->positions[i], shape.tile[i + 1]));
      a.box[i] = divisor(shape.box[i + 1]);
    }
    a.inner_images = divisor(shape.images_inner ? shape.box[0] : 1);
    a.rows = divisor(shape.rows());
    a.copies = static_cast<int>(shape.copies);
    a.copy_rows = static_cast<int>(shape.rows() / shape.copies);
    for (int b = 0; b < plan.item_blocks(); ++b) a.block_row[b] = static_cast<int>(shape.block_row(b));
    a.octet_pitch = static_cast<int>(shape.octet_pitch());
    a.stages = divisor(plan.stages);
    a.stage_bytes = static_cast<int>(plan.stage_bytes());
    a.weight_stages = plan.weight_stages;
    a.scale_strides = scale_strides(problem);
    a.scales_in_stage = static_cast<int>(plan.pixel_bytes());
    if (plan.input == InputPath::copied && problem.x.block != 0 && !blocks_replace_z(problem))
      a.blocks_between_images = static_cast<int>(blocks_between_images(problem));

    a.raw_stages = plan.raw_stages;
    a.raw_bytes = static_cast<int>(plan.raw_bytes());
    a.raw_units = static_cast<int>(plan.raw_units());
    a.turns_in_line = divisor(plan.turns_in_line());
    a.turns = static_cast<int>(plan.turns_in_line() * shape.rows() / shape.box[3]);
    a.classes = table().classes;
    list_windows(plan, a);
    if (plan.input != InputPath::gather && plan.slabs.count == 1) whole_map_ = input_map(problem, plan, a.tensors);
  }

  [[nodiscard]] Needs needs() const override {
    const std::array paths{plan_.wgmma ? "TMA" : "copied",
                           plan_.reduction.strips.run > 0 ? "strips of" : "gathered",
                           "turned",
                           "relaid",
                           problem().x_in_fp8 ? "fp8" : "rounded",
                           "lengthwise"};
    Needs needs = folded_needs();
    needs.estimated_seconds =
        seconds_of(cycles(demands_of(problem(), target(), plan_), chip_of(target()).halo), target());
    needs.workspace_bytes = static_cast<size_t>(plan_.copy_bytes(problem()) + plan_.partial_bytes());
    needs.detail += cat(
        "; ", paths[static_cast<size_t>(plan_.input)], " input, ", plan_.stream ? "streamed" : "resident", " weights, ",
        plan_.consumers, "x", plan_.blocks, " blocks", plan_.split ? cat(", ", plan_.splits, " splits") : "", "; tile ",
        Dims(plan_.shape.tile), " in ", Dims(plan_.shape.box), plan_.shape.images_inner ? " by images" : "",
        plan_.shape.block == Index4{} ? " in order" : "", ", ", plan_.windows.of_class[0].size(), " windows, rings ",
        plan_.stages, "+", plan_.weight_stages, plan_.slabs.count > 1 ? cat(", ", plan_.slabs.count, " slabs") : "");
    return needs;
  }

  [[nodiscard]] Program program() const override {
    Program program = folded_program("cuda/conv/halo/halo.cu");
    program.set("STREAM", plan_.stream);
    const auto [loader, source] = loader_of(plan_);
    program.define("LOADER", loader);
    program.define("LOADER_SOURCE", cat("\"cuda/conv/halo/", source, '"'));
    program.define("WGMMA", plan_.wgmma ? "1" : "0");
    const auto [product, product_source] = product_of(plan_);
    program.define("PRODUCT", product);
    program.define("PRODUCT_SOURCE", cat("\"cuda/conv/halo/", product_source, '"'));
    if (plan_.input == InputPath::fp8) program.set("PIXEL_TEAM", pixel_team(problem()));
    if (const auto& strips = plan_.reduction.strips; strips.run > 0) {
      program.define("STRIP_RUN", cat(strips.run));
      program.set("STRIP_CHANNELS", strips.channels);
    }
    program.set("CONSUMERS", plan_.consumers);
    program.set("PRODUCERS", plan_.producers());
    program.set("BLOCKS", plan_.blocks);
    program.set("PLANE_BYTES", plan_.plane_bytes);
    program.set("BLOCKS_REPLACE_Z", problem().x.block != 0 && blocks_replace_z(problem()));
    program.define("SPLIT", plan_.split ? "1" : "0");
    const bool lengthwise = plan_.input == InputPath::lengthwise;
    program.set("LENGTHWISE", lengthwise);
    if (may_read_given_weights(problem(), plan_)) program.define("MAY_READ_GIVEN", "");
    if (plan_.wgmma)
      define_wgmma(program, problem(), plan_.reduction.operand, plan_.folding.choice.panel,
                   lengthwise ? WgmmaForm::rows_transposed : WgmmaForm::plain);
    if (plan_.split) program.entries.push_back(Entry::reduce);
    if (plan_.input == InputPath::relayout || plan_.input == InputPath::fp8) program.entries.push_back(Entry::relayout);
    return program;
  }

  [[nodiscard]] std::unique_ptr<const Kernel> by_code_of(const Kernel& other) const override {
    const auto* like = dynamic_cast<const HaloKernel*>(&other);
    const std::optional<HaloPlan> plan = like != nullptr ? plan_like(like->plan_, problem(), target()) : std::nullopt;
    if (!plan || !plan->adds_as(plan_) || target().tiling != 1) return nullptr;
    auto kernel = std::make_unique<const HaloKernel>(problem(), target(), *plan);
    return kernel->program().constants == like->program().constants ? std::move(kernel) : nullptr;
  }

  void run(const RunArgs& args) const override {
    const DeviceScope scope(problem().device.index);
    HaloArguments a = arguments_;
    bind(a.tensors, args);
    run_slabs(a, TensorMap{}, args);
  }

  void pack_and_run(const PackArgs& weights, const RunArgs& args) const override {
    const Weights& w = problem().w;
    const bool suits_bias =
        weights.bias == nullptr || (w.bias_dtype == w.dtype && w.bias_stride == 1 && alignment_of(weights.bias) == 16);
    if (!given_ || alignment_of(weights.w) != 16 || !suits_bias) return Kernel::pack_and_run(weights, args);
    const DeviceScope scope(problem().device.index);
    HaloArguments a = arguments_;
    bind(a.tensors, args);
    a.tensors.packed = nullptr, a.tensors.bias = weights.bias, a.given_tap_stride = given_->tap_stride;
    run_slabs(a, given_->map.at(weights.w), args);
  }

 private:
  [[nodiscard]] std::unique_ptr<FoldedKernel> copy() const override { return std::make_unique<HaloKernel>(*this); }

  void run_slabs(HaloArguments& whole, const TensorMap& weights, const RunArgs& args) const {
    if (plan_.slabs.count == 1) return run_slab(whole, whole_map_, weights, args);
    for (int64_t index = 0; index < plan_.slabs.count; ++index) {
      HaloArguments a = whole;
      narrow_to_slab(a, problem(), *plan_.folding.lowering, plan_.slabs, index);
      run_slab(a, input_map(problem(), plan_, a.tensors), weights, args);
    }
  }

  void run_slab(HaloArguments& a, const std::optional<MapShape>& map, const TensorMap& weights,
                const RunArgs& args) const {
    const bool copies = plan_.copy_bytes(problem()) > 0;
    if (plan_.split) a.partial_sums = static_cast<char*>(args.workspace) + plan_.copy_bytes(problem());
    const void* input = copies ? args.workspace : args.x;
    if (plan_.input == InputPath::fp8)
      a.scales = reinterpret_cast<const float*>(static_cast<const char*>(input) + scales_at());
    const Grid grid{std::min<int64_t>(plan_.grid(target()), a.items), (plan_.consumers + plan_.producers()) * 128,
                    plan_.shared_bytes()};
    if (copies) relay_input(a.tensors, args);
    if (plan_.wgmma) {
      launch(Entry::run, grid, args.context, std::array{map ? map->at(input) : TensorMap{}, weights}, a);
    } else {
      launch(Entry::run, grid, args.context, map ? map->for_threads(input) : BoxMap{}, a);
    }
    if (!plan_.split) return;
    const Folding::Choice& columns = plan_.folding.choice;
    const int slices = plan_.item_blocks() * columns.panels * columns.panel /
                       std::gcd(columns.panel, std::max(32, 4 * plan_.folding.run));
    launch(Entry::reduce, {.blocks = a.items / plan_.splits, .blocks_y = slices}, args.context, a);
  }

  // Bytes into the input in fp8.
  [[nodiscard]] int64_t scales_at() const {
    return problem().in_channels * (problem().x_in_fp8 ? 1 : problem().batch * problem().in_pixels());
  }

  void relay_input(const Tensors& tensors, const RunArgs& args) const {
    const int64_t pixels = int64_t{tensors.batch} * tensors.in[0] * tensors.in[1] * tensors.in[2];
    const RelayoutArguments a{tensors,
                              args.workspace,
                              scales_at(),
                              {divisor(tensors.in[0]), divisor(tensors.in[1]), divisor(tensors.in[2])},
                              static_cast<int>(pixels)};
    const int64_t warps = plan_.input == InputPath::fp8
                              ? ceil_div(pixels * pixel_team(problem()), 32)
                              : ceil_div(pixels, 32) * plan_.folding.lowering->groups * plan_.reduction.chunks;
    launch(Entry::relayout, {ceil_div(warps, 4)}, args.context, a);
  }

  HaloPlan plan_;
  std::optional<GivenWeights> given_;
  std::optional<MapShape> whole_map_;  // of x, unless it is gathered or goes in slabs
  HaloArguments arguments_{};
};

}  // namespace

std::unique_ptr<const DeviceKernel> make_halo_kernel(const Problem& problem, const Target& target,
                                                     const HaloPlan& plan) {
  return std::make_unique<const HaloKernel>(problem, target, plan);
}

Algorithm halo_algorithm(bool wgmma) {
  return {.name = wgmma ? "halo:wgmma" : "halo:mma",
          .plan = [wgmma](const Problem& given, const Target& target) -> Offer {
            const Problem problem = with_pixels_merged(given);
            if (std::string reason = lacks_product(target, wgmma); !reason.empty()) return reason;
            if (const char* reason = beyond_tuned_kernels(problem)) return decline(reason);
            if (const char* reason = beyond_tensor_cores(problem, target)) return decline(reason);
            const std::optional<HaloPlan> plan = plan_halo(problem, target, /*lengths_vary=*/is_1d(given));
            if (!plan) return decline("no tiling of these taps and channels fits its tables and shared memory");
            return make_halo_kernel(problem, target, alternatives_to(*plan, problem, target, target.tiling).back());
          },
          .numbers = Numbers::both,
          .takes_blocks = true,
          .tilings = wgmma ? 1 : kTunedTilings};
}

const char* beyond_fp8(const Problem& p) {
  // Fewer channels gain nothing, and are where a model loses most. More do not fit in a warp's registers.
  constexpr int64_t kFewestChannels = 32, kMostChannels = 2048;
  if (const char* reason = beyond_tuned_kernels(p)) return reason;
  if (p.groups > 1 || std::min(p.in_channels, p.out_channels) < kFewestChannels || p.in_channels > kMostChannels ||
      p.in_channels % 16 != 0)
    return "needs one group, 32 channels or more on each side, and up to 2048 inputs in a multiple of 16";
  if (!has_channel_runs(p.x, 8)) return "needs x channels-last, with pixels aligned to 16 bytes";
  return static_cast<double>(p.batch * p.in_pixels()) > kMostIndices ? "needs at most 2e9 pixels" : nullptr;
}

Algorithm fp8_algorithm() {
  return {.name = kFp8Algorithm,
          .plan = [](const Problem& problem, const Target& target) -> Offer {
            if (!has_tensor_cores(target, kFloat8)) return decline("this GPU has no tensor cores for fp8");
            if (const char* reason = beyond_fp8(problem)) return decline(reason);
            const double cycles_in_16_bits =
                problem.flops() / (2 * 64 * 256 * 16) * tensor_cycles_of(chip_of(target), 256) / target.workers;
            if (cycles_in_16_bits < memory_cycles(problem, target)) return decline("the layer is bound by memory");
            const std::optional<HaloPlan> plan =
                plan_halo(problem, target, /*lengths_vary=*/is_1d(problem), /*fp8=*/true);
            if (!plan)
              return decline("no tiling of these taps and channels fits its tables, shared memory and workspace");
            return make_halo_kernel(problem, target, alternatives_to(*plan, problem, target, target.tiling).back());
          },
          .numbers = Numbers::fp8,
          .tilings = kTunedTilings};
}

}  // namespace tilefold::cuda
