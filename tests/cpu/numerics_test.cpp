// Activations, conversions, NaN and rounding errors, on every instruction set.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/element.hpp"
#include "cpu/harness.hpp"
#include "reference/check.hpp"

namespace tilefold::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity(), kNan = std::numeric_limits<float>::quiet_NaN();

std::vector<Activation> activations() {
  using enum ActivationKind;
  return {{none}, {relu}, {clamp, -0.5F, 2}, {leaky_relu, 0.1F}, {sigmoid}, {tanh}, {silu}, {gelu}, {hardswish}};
}

template <class Element>
std::vector<Element> store(const cpu::Microkernels& isa, DType dtype, const std::vector<float>& values,
                           const Activation& activation = {}) {
  std::vector<Element> stored(values.size());
  isa.store({dtype, values.data(), {0, 1}, stored.data(), {0, 1}, nullptr, {}, 1, std::ssize(values), 1, activation});
  return stored;
}

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

TEST(CpuNumerics, ActivationsAreAccurateInTheirTailsToo) {
  std::vector<float> values{0, kInfinity, -kInfinity, kNan, 1e30F, -1e30F};
  for (int i = 0; i < 3400; ++i) {
    const float size = 1e-12F * std::pow(1.01F, static_cast<float>(i));
    values.insert(values.end(), {size, -size});
  }
  for (const cpu::Microkernels* isa : cpu::supported_isas()) {
    for (const Activation& activation : activations()) {
      const std::vector<float> results = store<float>(*isa, DType::float32, values, activation);
      for (size_t i = 0; i < values.size(); ++i) {
        const double expected = reference::activate(activation, values[i]);
        // In gelu's negative tail, the rounding of x * x alone is worth that many units.
        const double units = activation.kind == ActivationKind::gelu && values[i] < 0 ? 8 + values[i] * values[i] : 8;
        ASSERT_TRUE(same(results[i], expected) ||
                    std::abs(results[i] - expected) <= units * 0x1p-24 * std::abs(expected) + 1e-35)
            << activation.kind << " of " << values[i] << " is " << results[i] << ", not " << expected << ", on "
            << isa->name;
      }
    }
  }
}

TEST(CpuNumerics, EveryHalfValueLoadsExactlyAndStoresRoundToNearestEven) {
  std::vector<uint16_t> all(65536);
  for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<uint16_t>(i);
  for (const cpu::Microkernels* isa : cpu::supported_isas()) {
    for (const DType dtype : {DType::float16, DType::bfloat16}) {
      std::vector<float> values(all.size());
      isa->load({dtype, all.data(), {0, 1}, values.data(), {0, 1}, 1, std::ssize(all), {}});
      for (int64_t i = 0; i < std::ssize(all); ++i) {
        ASSERT_TRUE(same(values[i], load_element(dtype, all.data(), i))) << dtype << " " << i << " on " << isa->name;
        if (i == 0) continue;
        const float tie = values[i - 1] / 2 + values[i] / 2;
        values.insert(values.end(), {tie, std::nextafter(tie, 0.F), std::nextafter(tie, 2 * tie)});
      }
      values.insert(values.end(),
                    {65519.9F, 65520, 3.4e38F, std::bit_cast<float>(0x7fffffff), std::bit_cast<float>(0x7f800001)});
      const std::vector<uint16_t> stored = store<uint16_t>(*isa, dtype, values);
      for (int64_t i = 0; i < std::ssize(values); ++i) {
        uint16_t expected = 0;
        store_element(dtype, &expected, 0, values[i]);
        ASSERT_TRUE(same(load_element(dtype, stored.data(), i), load_element(dtype, &expected, 0)))
            << values[i] << " as " << dtype << " on " << isa->name;
      }
    }
  }
}

// Calls `check(subject)` after running each subject that takes the case.
template <class Check>
void for_each_result(const Case& c, const Trial& trial, Check check) {
  for (const Subject& subject : subjects()) {
    const Candidate candidate = ask(subject.algorithm, request_for(c, 2));
    if (!candidate.kernel) continue;
    SCOPED_TRACE(cat(subject, ": ", candidate.info.detail, "; ", c));
    ASSERT_TRUE(execute(*candidate.kernel, trial, 2));
    check(subject);
  }
}

TEST(CpuNumerics, NanReachesItsOutputsAndNoOthersThroughEveryActivation) {
  uint64_t turn = 0;
  for (const Activation& activation : activations()) {
    for (const Operator op : {Operator::conv, Operator::conv_transpose}) {
      Case c{.op = op, .x = {1, 16, 9, 8}, .w = {16, 8, 3, 3}, .options = {.stride = {2}, .padding = {1}, .groups = 2}};
      c.options.activation = activation;
      if (++turn % 3 == 0)
        c.options.input_activation = {turn % 2 == 0 ? ActivationKind::relu : ActivationKind::leaky_relu, 0.2F};
      if (turn % 5 == 0) c.dtype = turn % 2 == 0 ? DType::float16 : DType::bfloat16;
      const Trial trial(c);
      trial.x().fill([i = 0]() mutable { return ++i == 28 ? kNan : std::sin(i); });
      ASSERT_TRUE(execute(*ask(reference::algorithm(), request_for(c, 1)).kernel, trial, 1));
      const std::vector<double> expected = trial.y().values();
      ASSERT_TRUE(std::ranges::any_of(expected, [](double value) { return std::isnan(value); }));
      for_each_result(c, trial, [&](const Subject&) {
        const std::vector<double> values = trial.y().values();
        for (size_t i = 0; i < values.size(); ++i)
          ASSERT_EQ(std::isnan(values[i]), std::isnan(expected[i])) << "output " << i;
      });
    }
  }
}

// No option asks for such a prologue, so x is activated beforehand for the result to expect.
TEST(CpuNumerics, PaddingStaysZeroUnderAPrologueThatMovesZero) {
  const Activation sigmoid{ActivationKind::sigmoid};
  for (const Operator op : {Operator::conv, Operator::conv_transpose}) {
    for (const int64_t c0 : {0, 16}) {
      const Case c = with_blocks({.op = op,
                                  .x = {1, 32, 9, 8},
                                  .w = {op == Operator::conv ? 8 : 32, op == Operator::conv ? 16 : 4, 3, 3},
                                  .options = {.stride = {2}, .padding = {1}, .groups = 2}},
                                 c0);
      const Trial trial(c);
      const std::vector<double> x = trial.x().values();
      for (const Subject& subject : subjects()) {
        Request request = request_for(c, 2);
        request.problem.prologue = {sigmoid};
        const Candidate candidate = ask(subject.algorithm, request);
        if (!candidate.kernel) continue;
        trial.x().fill([&, i = 0]() mutable { return x[i++]; });
        ASSERT_TRUE(execute(*candidate.kernel, trial, 2));
        trial.x().fill([&, i = 0]() mutable { return reference::activate(sigmoid, x[i++]); });
        EXPECT_TRUE(trial.verify()) << subject;
      }
    }
  }
}

// With terms of one sign, a running float sum would be off by several times the bound.
TEST(CpuNumerics, LongSumsStayWithinTheBound) {
  const std::vector<Case> cases{
      {.x = {1, 200000, 2}, .w = {2, 200000, 1}},
      {.x = {1, 4096, 4, 4}, .w = {2, 4096, 3, 3}},
      {.x = {1, 2, 60003}, .w = {2, 1, 60000}, .options = {.groups = 2}},
      {.op = Operator::conv_transpose, .x = {1, 32, 600}, .w = {32, 1, 1024}, .options = {.padding = {800}}},
  };
  for (const Case& c : cases) {
    const Trial trial(c);
    const auto positive = [random = std::mt19937(1)]() mutable {
      return 1 + static_cast<double>(random() % 16) / 1000;
    };
    trial.x().fill(positive);
    trial.w().fill([] { return 0.1; });
    for_each_result(c, trial, [&](const Subject&) { EXPECT_TRUE(trial.verify(4)); });
  }
}

// A box filter on a flat image. Of the values with three decimals, this is the worst for one running sum of 768 terms.
TEST(CpuNumerics, SumsOfEqualTermsStayWithinTheBound) {
  const std::vector<Case> cases{
      {.x = {1, 768, 2}, .w = {2, 768, 1}, .bias = false},
      {.x = {1, 2, 31, 32}, .w = {2, 1, 31, 31}, .options = {.groups = 2}, .bias = false},
      {.op = Operator::conv_transpose,
       .x = {1, 1, 1025},
       .w = {1, 1, 1024},
       .options = {.padding = {1023}},
       .bias = false},
  };
  for (const Case& c : cases) {
    const Trial trial(c);
    trial.x().fill([] { return 1.431; });
    trial.w().fill([] { return 1; });
    for_each_result(c, trial, [&](const Subject&) { EXPECT_TRUE(trial.verify()); });
  }
}

// The largest tiles on the inputs that networks have: rectified, so far from zero on average.
TEST(CpuNumerics, WinogradStaysWithinTheBoundOnRectifiedInputs) {
  const std::vector<Case> cases{
      {.x = {1, 256, 24, 24}, .w = {32, 256, 3, 3}, .options = {.padding = {1}}},
      {.x = {1, 32, 8, 12, 12}, .w = {32, 32, 3, 3, 3}, .options = {.padding = {1}}},
      {.x = {1, 64, 15, 15}, .w = {32, 64, 5, 5}, .options = {.padding = {2}}},
      {.op = Operator::conv_transpose, .x = {1, 128, 18, 18}, .w = {128, 16, 4, 4}, .options = {.stride = {2}}},
  };
  for (const Case& c : cases) {
    const Trial trial(c);
    trial.x().fill([random = std::mt19937(2), normal = std::normal_distribution(1.0)]() mutable {
      return std::max(0.0, normal(random));
    });
    for (const Algorithm& algorithm : cpu::algorithms_on(*cpu::supported_isas()[0])) {
      if (!algorithm.name.starts_with("winograd")) continue;
      const Candidate candidate = ask(algorithm, request_for(c, 2));
      ASSERT_TRUE(candidate.kernel) << candidate.info.declined;
      ASSERT_TRUE(execute(*candidate.kernel, trial, 2));
      EXPECT_TRUE(trial.verify(300)) << candidate.info.detail;
    }
  }
}

}  // namespace
}  // namespace tilefold::testing
