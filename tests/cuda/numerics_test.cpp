// The bounds on hard data: the locality rules in every pass, and long sums of equal terms.
#include <cmath>
#include <limits>
#include <mutex>

#include "cuda/gradient/backend.hpp"
#include "cuda/runtime/variants.hpp"
#include "cuda/support.hpp"
#include "support/backward_trial.hpp"
#include "support/locality.hpp"
#include "tilefold/conv.hpp"

namespace tilefold::testing {
namespace {

constexpr double kMostFlops = 3e6;

CaseSpace float_space(CaseSpace space = {}) {
  space.dtypes = {DType::float16, DType::bfloat16, DType::float32};
  space.most_flops = kMostFlops;
  space.blocks.clear();
  return space;
}

TEST(CudaLocality, EveryAlgorithmKeepsTheRulesInEveryPass) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const CaseSpace space = float_space({.float32_precisions = {Precision::fp32, Precision::tf32, Precision::mixed}});
  std::mutex counting;
  std::map<std::string, int> runs;
  side_by_side(kDamages * kGpuCases / 8, [&](uint64_t seed) {
    std::map<std::string, int> own;
    EXPECT_TRUE(keeps_locality(random_case(seed, space), kGpu, own));
    const std::lock_guard lock(counting);
    runs.merge(own);
  });
  for (const char* name : {"direct:cuda", "tiled:mma", "tiled:fma", "wgrad:direct", "wgrad:tiled"})
    EXPECT_TRUE(runs.contains(name)) << name;
}

using DrawKernel = std::function<std::unique_ptr<const cuda::DeviceKernel>(const Problem&, uint64_t seed)>;

// Tries one kernel that has holes on each of the damages that they could spread.
bool check_holes(const Case& c, uint64_t seed, const DrawKernel& make) {
  if (const auto kernel = make(problem_of(c), seed);
      !kernel || kernel->program().constants.find("HOLES = 1") == std::string::npos)
    return false;
  for (const Damage damage : {Damage::nan, Damage::infinity, Damage::sentinel}) {
    const LocalityTrial trial(c, LocalPass::forward, damage, kGpu);
    const auto kernel = make(make_problem(c.op, trial.tensors(), trial.tried().options), seed);
    if (!kernel) return false;
    const Kernel::Needs needs = kernel->needs();
    const GuardedBytes packed(kGpu, needs.packed_bytes, Edge::start),
        workspace(kGpu, needs.workspace_bytes, Edge::start);
    const ConvTensors& t = trial.tensors();
    kernel->pack(pack_args(t, packed.buffer().data, {}));
    kernel->run({t.x.data, packed.buffer().data, nullptr, t.y.data, workspace.buffer().data, {}});
    EXPECT_TRUE(trial.verify()) << needs.detail;
  }
  return true;
}

TEST(CudaLocality, EachKindOfHaloKernelMendsItsHoles) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(halo_kinds().size() * kGpuCases / 8, [](uint64_t i) {
    const HaloKind& kind = halo_kinds()[i % halo_kinds().size()];
    if (!kind.space.blocks.empty() || (kind.needs_wgmma && !has_wgmma(this_gpu()))) return;
    const auto make = [&](const Problem& problem, uint64_t seed) {
      Target target = this_gpu(std::string_view(kind.name) == "Split" ? 0 : 3);
      target.workspace_limit = kind.workspace_limit;
      const auto plan = any_halo_plan(problem, target, seed,
                                      [&](const cuda::HaloPlan& p) { return p.folding.holes && kind.wanted(p); });
      return plan ? make_halo_kernel(problem, target, *plan) : nullptr;
    };
    for (uint64_t seed = i * 1000; seed < (i + 1) * 1000; ++seed) {
      if (check_holes(random_case(seed, float_space(kind.space)), seed, make)) return;
    }
    ADD_FAILURE() << "no case suits " << kind.name;
  });
}

TEST(CudaLocality, TiledKernelsMendOrSkipTheirHoles) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_suitable_cases(float_space(tensor_core_space()), 0, [](const Case& c, uint64_t seed) {
    return check_holes(c, seed, [](const Problem& problem, uint64_t seed) {
      const bool fma = seed % 2 == 0 || !kernel_of("tiled:mma", problem, this_gpu());
      const auto variants = (fma ? cuda::fma_variants : cuda::mma_variants)(problem, problem, this_gpu());
      return variants.empty() ? nullptr : variants[std::mt19937_64(seed)() % variants.size()].make();
    });
  });
}

TEST(CudaLocality, AMendedOutputHasItsWholeEpilogue) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(16, [](uint64_t i) {
    Case c{.op = Operator::conv_transpose,
           .x = {2, 32, 20, 20},
           .w = {32, 16, 3, 3},
           .options = {.stride = {2}, .activation = {ActivationKind::tanh}, .algorithm = i % 2 == 0 ? "" : "tiled:mma"},
           .dtype = DType::float16,
           .residual = i / 2 % 2 == 0 ? Residual::in_place : Residual::separate,
           .w_scale = i / 4 % 2 == 0 ? Per::channel : Per::nothing};
    if (i >= 8) c = with_blocks(c, 16);
    const Trial trial(c, kGpu);
    // tanh tells the sign of an infinity, and tells it from a NaN.
    trial.x().fill([&, values = trial.x().values(), n = size_t{0}]() mutable {
      return ++n % 997 == 0 ? (n % 2 == 0 ? INFINITY : -INFINITY) : n % 5003 == 0 ? NAN : values[n - 1];
    });
    const Plan plan(c.op, trial.tensors(), c.options);
    ASSERT_TRUE(trial.run(plan));
    EXPECT_TRUE(trial.verify()) << plan.info().detail;
  });
}

// The weight gradient of each algorithm that takes the trial's tensors, by name.
std::map<std::string, std::vector<double>> weight_gradients(const Case& c, const Trial& trial) {
  const BackwardTensors t{
      .x = trial.tensors().x, .w = trial.tensors().w, .dy = trial.tensors().y, .dw = trial.w().view()};
  std::map<std::string, std::vector<double>> results;
  for (const auto& algorithm : cuda::weight_gradient_algorithms()) {
    ConvOptions options = c.options;
    options.algorithm = algorithm.name;
    BackwardTensors unread = t;
    unread.w.data = nullptr;
    try {
      (c.op == Operator::conv ? conv_backward : conv_transpose_backward)(unread, options, {});
    } catch (const Error& error) {
      if (error.code() == ErrorCode::unsupported) continue;
      throw;
    }
    EXPECT_TRUE(trial.w().fetch());
    results[algorithm.name] = trial.w().values();
  }
  return results;
}

TEST(CudaLocality, ANanAtABorderReachesOnlyTheTapsThatReadIt) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(kGpuCases, [](uint64_t seed) {
    const Case c =
        without_epilogue(random_case(seed, float_space({.float32_precisions = {Precision::fp32, Precision::tf32}})));
    const Trial trial(c, kGpu);
    const auto fill = [&](const GuardedTensor& tensor, bool poisoned) {
      const int64_t poison = seed / 2 % 2 == 0 ? tensor.view().elements() - 1 : 0;
      tensor.fill([=, n = int64_t{-1}]() mutable {
        return ++n == poison && poisoned ? NAN : 0.125 * static_cast<double>(1 + n % 5);
      });
    };
    fill(trial.x(), seed % 2 == 0), fill(trial.y(), seed % 2 == 1);
    const auto results = weight_gradients(c, trial);
    const std::vector<double>& expected = results.at("wgrad:general");
    for (const auto& [name, values] : results) {
      for (size_t i = 0; i < values.size(); ++i) {
        ASSERT_TRUE(std::isnan(expected[i]) ? std::isnan(values[i])
                                            : std::abs(values[i] - expected[i]) <= expected[i] / 100)
            << name << " gives " << values[i] << " for " << expected[i] << " at " << i << "; " << c;
      }
    }
  });
}

TEST(CudaLocality, ScatteredInfinitiesSpoilTheSameWeightsAsInTheDefinition) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const std::array<Case, 4> layers{
      {{.x = {20, 24, 47, 45}, .w = {20, 24, 3, 3}, .options = {.padding = {1}}},
       {.x = {30, 40, 6, 5}, .w = {40, 1, 3, 3}, .options = {.padding = {1}, .groups = 40}},
       {.x = {9, 21, 9, 8}, .w = {35, 3, 3, 2}, .options = {.stride = {2}, .groups = 7}},
       {.x = {2, 32, 3, 5, 4}, .w = {48, 32, 3, 3, 3}, .options = {.padding = {1}}}}};
  side_by_side(layers.size() * 4, [&](uint64_t i) {
    Case c = without_epilogue(layers[i / 4]);
    c.dtype = i % 2 == 0 ? DType::float16 : DType::float32;
    c.x_layout = c.y_layout = i / 2 % 2 == 0 ? Layout::channels_first : Layout::channels_last;
    const Trial trial(c, kGpu);
    std::mt19937_64 random(i);
    for (const double per_channel : {0.5, 2.0, 100.0}) {
      for (const GuardedTensor* tensor : {&trial.x(), &trial.y()}) {
        const int64_t pixels = tensor->view().elements() / tensor->view().shape[1];
        const double share = (tensor == &trial.x() ? 0.5 : per_channel) / static_cast<double>(pixels);
        // The first pixel is a corner, which every other channel or so has wild.
        tensor->fill([&, n = int64_t{-1}]() mutable {
          const bool corner =
              ++n < tensor->view().elements() / tensor->view().shape[0] && n % (pixels / tensor->view().shape[0]) == 0;
          const bool wild = std::generate_canonical<double, 53>(random) < (corner ? 0.3 : share);
          return wild ? INFINITY : 0.125 * static_cast<double>(1 + random() % 5);
        });
      }
      const auto results = weight_gradients(c, trial);
      const std::vector<double>& expected = results.at("wgrad:general");
      for (const auto& [name, values] : results) {
        for (size_t k = 0; k < values.size(); ++k) {
          ASSERT_TRUE(std::isfinite(expected[k]) ? std::abs(values[k] - expected[k]) <= expected[k] / 500
                                                 : !std::isfinite(values[k]))
              << name << " gives " << values[k] << " for " << expected[k] << " at " << k << "; " << c;
        }
      }
    }
  });
}

TEST(CudaSums, NoInt32BiasWrapsASum) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const std::array names{halo_name(this_gpu()), "tiled:mma", "direct:cuda", "general:cuda"};
  side_by_side(names.size() * 4, [&](uint64_t i) {
    constexpr int64_t kChannels = 96, kIn = 4;
    const DType y_type = i % 2 == 0 ? DType::int32 : DType::float32;
    const auto tensor = [](DType dtype, const Dims& shape) {
      const MemoryFormat format = shape.size() > 1 ? MemoryFormat::channels_last : MemoryFormat::channels_first;
      return GuardedTensor({dtype, shape, format, kGpu}, Edge::start);
    };
    const GuardedTensor x = tensor(DType::uint8, {1, kIn, 9, 9}), w = tensor(DType::int8, {kChannels, kIn, 3, 3}),
                        bias = tensor(DType::int32, {kChannels}), y = tensor(y_type, {1, kChannels, 7, 7});
    ConvOptions options;
    options.quantization.x_zero_point = i / 2 % 2 == 0 ? 0 : 7;
    // Most channels have a small bias, and each end of the range meets sums of either sign.
    const auto weight_of = [](int64_t c) { return c % 2 == 0 ? 127.0 : -127.0; };
    const auto bias_of = [](int64_t c) {
      return static_cast<double>(c % 19 > 1 ? 3 * c - 99 : c % 57 < 19 ? INT32_MAX - c : INT32_MIN + c);
    };
    x.fill([] { return 255; });
    w.fill([&, n = int64_t{0}]() mutable { return weight_of(n++ / (kIn * 9)); });
    bias.fill([&, n = int64_t{0}]() mutable { return bias_of(n++); });
    ConvTensors t{.x = x.view(), .w = w.view(), .y = y.view(), .bias = bias.view()};
    const GuardedTensor scale = tensor(DType::float32, {1});
    scale.fill([] { return 1; });
    if (y_type != DType::int32) t.w_scale = scale.view(), options.quantization.x_scale = 1;
    options.algorithm = names[i / 4];
    conv(t, options);
    EXPECT_TRUE(y.fetch());
    const std::vector<double> values = y.values();
    for (int64_t k = 0; k < std::ssize(values); ++k) {
      const double sum = kIn * 9 * (255 - options.quantization.x_zero_point) * weight_of(k / 49) + bias_of(k / 49);
      ASSERT_EQ(values[k], y_type == DType::int32 ? std::clamp<double>(sum, INT32_MIN, INT32_MAX)
                                                  : static_cast<double>(static_cast<float>(sum)))
          << options.algorithm << " at " << k;
    }
  });
}

constexpr std::array kEqualTerms{0.1, 1.0 / 3, 0.7, 1.00999};

TEST(CudaSums, LongSumsOfEqualTermsKeepToTheBound) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const std::array<Case, 5> layers{{{.x = {1, 4096, 4, 5}, .w = {8, 4096, 4, 4}},
                                    {.x = {1, 128, 5, 5}, .w = {8, 128, 3, 3}},
                                    {.x = {1, 8192, 4, 5}, .w = {8, 8192, 4, 4}},
                                    {.x = {1, 512, 60, 60}, .w = {128, 512, 3, 3}},
                                    {.x = {1, 8, 16, 16, 20}, .w = {2, 8, 15, 15, 15}}}};
  const std::array precisions{Precision::fp32, Precision::tf32, Precision::fp16};
  side_by_side(layers.size() * precisions.size(), [&](uint64_t i) {
    Case c = layers[i % layers.size()];
    c.options.precision = precisions[i / layers.size()];
    c.dtype = c.options.precision == Precision::fp16 ? DType::float16 : DType::float32;
    const Trial trial(c, kGpu);
    for (const double term : kEqualTerms) {
      trial.x().fill([&] { return term; });
      trial.w().fill([] { return 0.3; });
      for (const Algorithm& algorithm : cuda::algorithms()) {
        if (const auto kernel =
                kernel_of(algorithm.name, make_problem(c.op, trial.tensors(), c.options), this_gpu(1))) {
          EXPECT_TRUE(kernel_passes(trial, *kernel, 16)) << algorithm.name << ", " << term;
        }
      }
    }
  });
}

TEST(CudaSums, TheLargestFloatStaysFiniteInAGradientOfTf32) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  constexpr double kLargest = std::numeric_limits<float>::max(), kSmall = 0x1p-20, kPixels = 64;
  for (const bool in_x : {true, false}) {
    const Case c =
        without_epilogue({.x = {1, 32, 8, 8}, .w = {32, 32, 1, 1}, .options = {.precision = Precision::tf32}});
    const Trial trial(c, kGpu);
    trial.x().fill([&] { return in_x ? kLargest : kSmall; });
    trial.y().fill([&] { return in_x ? kSmall : kLargest; });
    for (const auto& [name, values] : weight_gradients(c, trial)) {
      for (const double value : values) ASSERT_NEAR(value / (kLargest * kSmall * kPixels), 1, 1e-3) << name;
    }
  }
}

TEST(CudaSums, LongGradientsOfEqualTermsKeepToTheBound) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  constexpr int64_t kPixels = 1 << 21;
  side_by_side(kEqualTerms.size(), [](uint64_t i) {
    const Case c = without_epilogue({.x = {1, 4, kPixels},
                                     .w = {4, 4, 1},
                                     .y_layout = i % 2 == 0 ? Layout::channels_first : Layout::channels_last});
    const Trial trial(c, kGpu);
    const double term = static_cast<float>(kEqualTerms[i]);
    trial.x().fill([] { return 1; });
    trial.y().fill([&] { return term; });
    auto results = weight_gradients(c, trial);
    const GuardedTensor dbias({DType::float32, {4}, MemoryFormat::channels_first, kGpu}, Edge::start);
    conv_backward({.x = trial.tensors().x, .w = trial.tensors().w, .dy = trial.tensors().y, .dbias = dbias.view()},
                  c.options);
    EXPECT_TRUE(dbias.fetch());
    results["dbias"] = dbias.values();
    for (const auto& [name, values] : results) {
      for (const double value : values) ASSERT_NEAR(value / (term * kPixels), 1, 1e-5) << name << ", " << term;
    }
  });
}

}  // namespace
}  // namespace tilefold::testing
