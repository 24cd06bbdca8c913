// What the CUDA tests share: targets that need no device, and a way to run kernels that no Plan would choose.
#pragma once

#include <cstring>
#include <functional>
#include <thread>

#include "core/process.hpp"
#include "core/side_by_side.hpp"
#include "cpu/harness.hpp"
#include "cuda/backend.hpp"
#include "cuda/conv/halo/kernel.hpp"
#include "cuda/runtime/chip.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "plan/choice.hpp"
#include "support/trial.hpp"

namespace tilefold::testing {

constexpr Target kT4{40, 75, 64 << 10}, kA100{108, 80, 163 << 10}, kA10{72, 86, 99 << 10}, kL4{58, 89, 99 << 10},
    kH100{132, 90, 227 << 10}, kB200{148, 100, 227 << 10}, kRtx5090{170, 120, 99 << 10};

inline bool has_wgmma(const Target& target) { return cuda::chip_of(target).has(cuda::kWgmma); }

inline const char* halo_name(const Target& target) { return has_wgmma(target) ? "halo:wgmma" : "halo:mma"; }

inline Problem problem_of(const Case& c) { return make_problem(c.op, describe(c, kGpu), c.options); }

/// Cases that tensor cores may run.
inline CaseSpace tensor_core_space() {
  return {.dtypes = {DType::float16, DType::float16, DType::bfloat16, DType::float32, DType::int8, DType::uint8},
          .float32_precisions = {Precision::tf32, Precision::mixed},
          .w_scales = {Per::nothing, Per::nothing, Per::channel}};
}

/// Null if the algorithm declines.
inline std::unique_ptr<const cuda::DeviceKernel> kernel_of(std::string_view name, const Problem& problem,
                                                           const Target& target) {
  const AlgorithmList list = cuda::algorithms();
  const Algorithm& algorithm =
      *std::find_if(list.begin(), list.end(), [&](const Algorithm& a) { return a.name == name; });
  return std::unique_ptr<const cuda::DeviceKernel>(static_cast<const cuda::DeviceKernel*>(
      ask(algorithm, {problem, target, "", target.workspace_limit}).kernel.release()));
}

/// One feature of the halo kernel, and cases that tend to have it.
struct HaloKind {
  const char* name;
  std::function<bool(const cuda::HaloPlan&)> wanted;
  CaseSpace space = tensor_core_space();
  size_t workspace_limit = std::numeric_limits<size_t>::max();
  bool needs_wgmma = false;
};

inline std::ostream& operator<<(std::ostream& out, const HaloKind& kind) { return out << kind.name; }

inline const std::vector<HaloKind>& halo_kinds() {
  static const std::vector<HaloKind> kinds = [] {
    using cuda::InputPath;
    using P = const cuda::HaloPlan&;
    CaseSpace first = tensor_core_space(), batched = first;
    first.layouts = {Layout::channels_first};
    batched.batches = {8, 11, 16, 35};
    CaseSpace doubling = first;
    doubling.strides = {2};
    CaseSpace integers = tensor_core_space();
    integers.dtypes = {DType::int8, DType::uint8};
    CaseSpace blocked = tensor_core_space();
    blocked.blocks = {8, 16, 32, 3};
    CaseSpace filled = blocked;
    filled.blocks = {8, 16, 16, 32, 64};
    filled.in_channels = {16, 32, 48, 64, 128};
    CaseSpace thin = tensor_core_space();
    thin.in_channels = {1, 3, 3, 5};
    CaseSpace unshifted = first;
    unshifted.dtypes = {DType::float16, DType::bfloat16};
    unshifted.kernels = {1, 1, 1, 2};
    unshifted.strides = {1, 1, 2};
    constexpr size_t kAny = std::numeric_limits<size_t>::max();
    return std::vector<HaloKind>{
        {"Lengthwise", [](P p) { return p.input == InputPath::lengthwise; }, unshifted, kAny, true},
        {"SlabsOfImages", [](P p) { return p.slabs.count > 1 && p.slabs.axis == 0; }, batched, 64 << 10},
        {"SlabsOfOneImage", [](P p) { return p.slabs.count > 1 && p.slabs.axis > 0; }, tensor_core_space(), 24 << 10},
        {"BlocksCopied", [](P p) { return p.input == InputPath::copied && p.planes() > 1; }, filled},
        {"WideBlocksCopied", [](P p) { return p.input == InputPath::copied && p.plane_bytes > 32; }, filled},
        {"BlockedTensors", [](P) { return true; }, blocked},
        {"QuantizedCopied", [](P p) { return p.input == InputPath::copied; }, integers},
        {"Resident", [](P p) { return p.input == InputPath::copied && !p.stream; }},
        {"StreamedWeights", [](P p) { return p.input == InputPath::copied && p.stream; }},
        {"Gather", [](P p) { return p.input == InputPath::gather; }},
        {"FoldedTaps", [](P p) { return p.folding.lowering->choice.folded_axes > 0; }},
        {"Strips", [](P p) { return p.reduction.strips.run > 0; }, thin},
        {"Turned", [](P p) { return p.input == InputPath::turned; }, first},
        {"PhasesAcross", [](P p) { return p.folding.across; }, doubling},
        {"PairedRows", [](P p) { return p.folding.choice.paired; }, first},
        {"Widened",
         [](P p) {
           return p.folding.lowering->choice.widened != Index3{1, 1, 1};
         }},
        {"Relaid", [](P p) { return p.input == InputPath::relayout; }},
        {"SeveralPanels", [](P p) { return p.folding.choice.panels > 1; }},
        {"ImagesInner", [](P p) { return p.shape.images_inner; }, batched},
        {"Split", [](P p) { return p.split; }},
    };
  }();
  return kinds;
}

/// float32 with no activation, in the plan below, is where ptxas 13.0 would copy sums that wgmma is still writing.
inline Case bare_float_case() {
  return {
      .x = {3, 32, 8, 6, 10},
      .w = {3, 32, 3, 3, 7},
      .options = {.stride = {1, 1, 3}, .padding = {2, 4, 3}, .padding_end = {2, 0, 2}, .precision = Precision::tf32},
      .x_layout = Layout::channels_first};
}

inline bool is_two_narrow_blocks(const cuda::HaloPlan& p) {
  return p.folding.choice.panel == 8 && p.blocks == 2 && !p.stream && p.input == cuda::InputPath::gather &&
         p.reduction.row_bytes == 64 && p.folding.lowering->choice.widened == Index3{1, 2, 1};
}

/// compute-sanitizer needs few and small cases, and loses track of launches from several threads at once.
inline const bool kSanitized = !environment("TILEFOLD_TEST_SANITIZED").empty();
/// Of each kind of kernel.
inline const uint64_t kGpuCases = std::max<uint64_t>(8, seed_count(kSanitized ? 8 : 24));

/// Runs `check(i)` for each i below `count` on all cores, since each one compiles a kernel.
inline void side_by_side(uint64_t count, const std::function<void(uint64_t)>& check) {
  tilefold::side_by_side(count, kSanitized ? 1 : std::max(std::thread::hardware_concurrency(), 1U),
                         [&](size_t index) { EXPECT_NO_THROW(check(index)) << "case " << index; });
}

/// A few multiprocessors make a small layer go round the persistent loops and the rings many times.
inline Target this_gpu(int workers = 0) {
  Target target = cuda::device_info(0).target;
  if (workers > 0) target.workers = workers;
  return target;
}

/// Offers cases to `check` until it has said kGpuCases times that one suited it.
inline void check_suitable_cases(CaseSpace space, uint64_t first_seed,
                                 const std::function<bool(const Case&, uint64_t seed)>& check) {
  if (kSanitized) space.most_flops /= 10;
  side_by_side(kGpuCases, [&](uint64_t index) {
    for (uint64_t seed = first_seed + index; seed < first_seed + 400 * kGpuCases; seed += kGpuCases) {
      if (check(random_case(seed, space), seed)) return;
    }
    ADD_FAILURE() << "no case suits this kernel";
  });
}

inline void expect_compiles(const cuda::Program& program) {
  const cuda::Compiled compiled = cuda::compile(program);
  // An older compiler gives PTX for the newest chips.
  EXPECT_TRUE(compiled.cubin.starts_with("\177ELF") ||
              (program.capability >= 100 && compiled.cubin.find(".entry " + program.prefix()) != std::string::npos));
  EXPECT_TRUE(compiled.pipelined) << program.constants;
  // ptxas has several numbers for running the products one at a time. Before 12.4 it gives others for a few kernels.
  const char* warning = cuda::nvrtc_version() < 1204 ? "C7510" : "instructions are serialized";
  EXPECT_EQ(compiled.log.find(warning), std::string::npos) << compiled.log;
}

/// One of the halo plans that satisfy `wanted`, drawn evenly.
inline std::optional<cuda::HaloPlan> any_halo_plan(const Problem& problem, const Target& target, uint64_t seed,
                                                   const std::function<bool(const cuda::HaloPlan&)>& wanted,
                                                   bool fp8 = false) {
  std::mt19937_64 random(seed);
  std::optional<cuda::HaloPlan> drawn;
  uint64_t seen = 0;
  if (cuda::beyond_tensor_cores(problem, target) != nullptr) return drawn;
  cuda::for_each_halo_plan(
      problem, target, nullptr,
      [&](const cuda::HaloPlan& plan) {
        if (wanted(plan) && random() % ++seen == 0) drawn = plan;
        return std::numeric_limits<double>::infinity();
      },
      fp8);
  return drawn;
}

/// Packs and runs in guarded buffers, in one call and in two. The results must be right, and the same to the bit.
inline ::testing::AssertionResult kernel_passes(const Trial& trial, const Kernel& kernel,
                                                int64_t samples = std::numeric_limits<int64_t>::max()) {
  const Kernel::Needs needs = kernel.needs();
  const ConvTensors& t = trial.tensors();
  const GuardedBytes packed(kGpu, needs.packed_bytes, Edge::start), workspace(kGpu, needs.workspace_bytes, Edge::start);
  const PackArgs weights = pack_args(t, packed.buffer().data, {});
  const RunArgs args{t.x.data, packed.buffer().data,    t.residual ? t.residual->data : nullptr,
                     t.y.data, workspace.buffer().data, {}};
  try {
    trial.reset();
    kernel.pack_and_run(weights, args);
    if (auto result = trial.verify(samples); !result) return result << "; " << needs.detail;
    const std::vector<double> first = trial.y().values();
    trial.reset();
    kernel.pack(weights);
    kernel.run(args);
    if (!trial.y().fetch() || std::memcmp(first.data(), trial.y().values().data(), first.size() * sizeof(double)) != 0)
      return ::testing::AssertionFailure() << "a second run differs; " << needs.detail;
    if (packed.download() && workspace.download()) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << "wrote outside its buffers; " << needs.detail;
  } catch (const Error& error) {
    return ::testing::AssertionFailure() << error.what() << "; " << needs.detail;
  }
}

}  // namespace tilefold::testing
