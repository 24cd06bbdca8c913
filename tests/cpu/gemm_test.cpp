// A user's GEMM, plugged in through the public interface.
#include "tilefold/gemm.hpp"

#include <cstdlib>

#include "cpu/harness.hpp"
#include "tilefold/error.hpp"

namespace tilefold::testing {
namespace {

// Packs by transposing behind a one-float header, so a missed or misplaced packing shows.
class LoopGemm : public Gemm {
 public:
  explicit LoopGemm(Packing packing) : packing_(packing) {}

  [[nodiscard]] Packing packing() const noexcept override { return packing_; }
  [[nodiscard]] size_t packed_weight_floats(int64_t k, int64_t n) const noexcept override { return 1 + k * n; }
  [[nodiscard]] size_t packed_input_floats(int64_t m, int64_t k) const noexcept override { return 1 + m * k; }
  void pack_weights(int64_t k, int64_t n, const float* b, float* packed) const noexcept override {
    pack(k, n, b, packed);
  }
  void pack_inputs(int64_t m, int64_t k, const float* a, float* packed) const noexcept override {
    pack(m, k, a, packed);
  }

  void multiply(int64_t m, int64_t n, int64_t k, const float* a, const float* b, float* c) const noexcept override {
    EXPECT_TRUE(m <= 192 && n <= 64 && k <= 256);
    for (int64_t i = 0; i < m * n; ++i) {
      float sum = 0;
      for (int64_t j = 0; j < k; ++j) {
        sum += (packing_ == Packing::both ? a[1 + j * m + i / n] : a[i / n * k + j]) *
               (packing_ != Packing::none ? b[1 + i % n * k + j] : b[j * n + i % n]);
      }
      c[i] += sum;
    }
  }

 private:
  static void pack(int64_t rows, int64_t columns, const float* from, float* to) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(to) % 64, 0U);
    for (int64_t i = 0; i < rows * columns; ++i) to[1 + i % columns * rows + i / columns] = from[i];
  }

  Packing packing_;
};

// Registering lasts for the process, so each test does it in a child.
void expect_in_child(void (*body)()) {
  EXPECT_EXIT((body(), std::_Exit(::testing::Test::HasFailure() ? 1 : 0)), ::testing::ExitedWithCode(0), "");
}

TEST(CpuGemm, EachPackingGivesTheReferencesResult) {
  for (const Gemm::Packing packing : {Gemm::Packing::none, Gemm::Packing::weights, Gemm::Packing::both}) {
    const cpu::NamedGemm gemm{"loops", std::make_shared<LoopGemm>(packing)};
    for (uint64_t seed = 0; seed < seed_count(20); ++seed) {
      const Case c = random_case(seed, {.in_channels = {1, 5, 40, 300}, .most_flops = 1e6});
      const Trial trial(c);
      const Request request = request_for(c, 3);
      const Offer offer =
          cpu::plan_im2col(request.problem, cpu::kPortable, request.target, gemm, cpu::kIm2colTiles[seed % 2]);
      ASSERT_TRUE(execute(*std::get<0>(offer), trial, 3));
      ASSERT_TRUE(trial.verify());
    }
  }
}

TEST(CpuGemm, ARegisteredOneRunsWhenPinnedAndIsNeverTheDefault) {
  expect_in_child([] {
    PretendThreads executor(2);
    Case c{.x = {1, 20, 9, 9}, .w = {70, 20, 3, 3}};
    const std::string usual = Plan(c.op, describe(c), c.options, {&executor}).info().name;
    register_gemm("my-loops_2", std::make_shared<LoopGemm>(Gemm::Packing::both));
    EXPECT_EQ(Plan(c.op, describe(c), c.options, {&executor}).info().name, usual);
    for (const char* name : {"im2col:my-loops_2:48", "im2col:my-loops_2:192"}) {
      c.options.algorithm = name;
      EXPECT_TRUE(passes(c, kCpu, {&executor}));
    }
  });
}

TEST(CpuGemm, BadRegistrationsAreRefused) {
  struct Greedy final : LoopGemm {
    using LoopGemm::LoopGemm;
    [[nodiscard]] size_t packed_input_floats(int64_t, int64_t) const noexcept override { return size_t{1} << 30; }
  };
  const auto gemm = std::make_shared<LoopGemm>(Gemm::Packing::none);
  for (const char* name : {"", "a:b", "two words", "panel", "a-name-that-is-longer-than-the-limit"})
    EXPECT_THROW(register_gemm(name, gemm), Error) << name;
  EXPECT_THROW(register_gemm("null", nullptr), Error);
  EXPECT_THROW(register_gemm("greedy", std::make_shared<Greedy>(Gemm::Packing::both)), Error);
}

}  // namespace
}  // namespace tilefold::testing
