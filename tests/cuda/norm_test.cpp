// The norms' kernels against the reference, in guarded memory.
#include "reference/norm.hpp"

#include "core/element.hpp"
#include "cuda/support.hpp"
#include "dispatch/backends.hpp"
#include "reference/check.hpp"
#include "support/noise.hpp"

namespace tilefold::testing {
namespace {

NormProblem random_norm(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto one_of = [&](std::initializer_list<int64_t> values) { return values.begin()[random() % values.size()]; };
  const DType x = std::array{DType::float32, DType::float16, DType::bfloat16}[seed % 3];
  const int64_t groups = one_of({1, 3, 8, 32});
  return {.device = kGpu,
          .batch = one_of({1, 2, 5}),
          .pixels = one_of({7, 64, 225, 1000}),
          .channels = groups * one_of({1, 2, 5, 16}),
          .groups = groups,
          .eps = 1e-5F,
          .x_dtype = x,
          .y_dtype = random() % 3 == 0 ? DType::float32 : x,
          .parameter_dtype = random() % 2 == 0 ? DType::float32 : x};
}

// The forward pass, and then the backward pass from the statistics that it wrote. x has a deviation near 1.
void check_norm(NormProblem p, const Target& target, uint64_t seed, bool affine, double mean = 0.5) {
  const auto tensor = [&](DType dtype, int64_t count) {
    return GuardedTensor({dtype, {count}, MemoryFormat::channels_first, p.device}, Edge::start);
  };
  const GuardedTensor x = tensor(p.x_dtype, p.elements()), dx = tensor(p.x_dtype, p.elements()),
                      y = tensor(p.y_dtype, p.elements()), dy = tensor(p.y_dtype, p.elements()),
                      statistics = tensor(DType::float32, 2 * p.batch * p.groups),
                      weight = tensor(p.parameter_dtype, p.channels), bias = tensor(p.parameter_dtype, p.channels),
                      dweight = tensor(p.parameter_dtype, p.channels), dbias = tensor(p.parameter_dtype, p.channels);
  x.fill(noise(seed, 2, mean));
  // Follows x, and has a mean, so that neither parameter's gradient is a sum that cancels.
  dy.fill([&, next = noise(seed + 1, 1, 0.25), i = int64_t{0}]() mutable {
    return next() + (load_element(p.x_dtype, x.host(), i++) - mean) / 4;
  });
  weight.fill(noise(seed + 2, 0.5, 1));
  bias.fill(noise(seed + 3));
  for (const GuardedTensor* output : {&y, &dx, &statistics, &dweight, &dbias}) output->upload();

  for (const bool backward : {false, true}) {
    p.backward = backward;
    const auto data = [&](bool on_host) {
      const auto at = [&](const GuardedTensor& t, bool used = true) {
        return !used ? nullptr : on_host ? t.host() : t.view().data;
      };
      return NormData{at(x),
                      at(dy, backward),
                      at(backward ? dx : y),
                      static_cast<float*>(at(statistics)),
                      at(weight, affine),
                      at(bias, affine && !backward),
                      at(dweight, affine && backward),
                      at(dbias, affine && backward)};
    };
    const auto candidate = ask(algorithms_for<NormKernel>(p.device.kind)[0], {p, target});
    ASSERT_NE(candidate.kernel, nullptr) << candidate.info.declined;
    const GuardedBytes workspace(p.device, candidate.kernel->needs().workspace_bytes, Edge::start);
    candidate.kernel->run({data(false), workspace.buffer().data, {}});
    ASSERT_TRUE(workspace.download());

    reference::NormDefinition definition(p, data(true));
    const auto expect = [&](const char* name, const GuardedTensor& written, int64_t first, int64_t step,
                            auto expected) {
      ASSERT_TRUE(written.fetch()) << name;
      std::vector<reference::Sample> samples;
      for (int64_t i = first; i < written.view().elements(); i += step) samples.push_back({i, expected(i)});
      const std::vector<double> values = written.values();
      const reference::Deviation deviation = reference::compare(samples, [&](int64_t i) { return values[i]; });
      EXPECT_TRUE(deviation.within(reference::precision_of(written.view().dtype)))
          << name << " is off by " << deviation.norm << "; seed " << seed << ", " << candidate.info.detail;
    };
    const auto result = [&](int64_t i) { return definition.result(i); };
    const auto statistic = [&](int64_t i) { return definition.statistic(i); };
    if (!backward) {
      expect("the mean", statistics, 0, 2, statistic);
      expect("the reciprocal deviation", statistics, 1, 2, statistic);
      // float32 holds a mean of 1000 to no more than 3e-5 of the deviation, and y can be no better than that.
      if (mean < 100) expect("y", y, 0, 1, result);
      continue;
    }
    expect("dx", dx, 0, 1, result);
    if (!affine) continue;
    expect("dweight", dweight, 0, 1, [&](int64_t c) { return definition.dweight(c); });
    expect("dbias", dbias, 0, 1, [&](int64_t c) { return definition.dbias(c); });
  }
}

TEST(CudaNorm, BothPassesMatchTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(kGpuCases, [](uint64_t seed) {
    Target target = cuda::device_info(0).target;
    if (seed % 4 == 3) target.workers = 1;  // which gives each thread many rounds
    check_norm(random_norm(seed), target, seed, seed % 5 != 0);
  });
}

TEST(CudaNorm, KeepsTheVarianceBesideALargeMean) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_norm({.device = kGpu, .batch = 2, .pixels = 4099, .channels = 24, .groups = 3, .eps = 1e-5F},
             cuda::device_info(0).target, 0, true, 1000);
}

// So that the check itself is known to be sound where there is no GPU.
TEST(CudaNorm, TheReferenceKernelPassesTheSameCheck) {
  for (uint64_t seed = 0; seed < 6; ++seed) {
    NormProblem problem = random_norm(seed);
    problem.device = kCpu;
    check_norm(problem, {}, seed, seed % 5 != 0);
  }
}

}  // namespace
}  // namespace tilefold::testing
