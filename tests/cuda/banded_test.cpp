// Depthwise layers on tensor cores.
#include "cuda/runtime/variants.hpp"
#include "cuda/support.hpp"

namespace tilefold::testing {
namespace {

// Any of its tiles, on so few multiprocessors that a block takes many.
void check_banded(uint64_t first_seed, const std::function<void(const Trial&, uint64_t seed)>& prepare) {
  const CaseSpace space{.dtypes = {DType::float16, DType::bfloat16},
                        .layouts = {Layout::channels_last, Layout::channels_last, Layout::channel_slice},
                        .groups = {8, 16, 24, 48},
                        .in_channels = {1},
                        .out_channels = {1},
                        .kernels = {2, 3, 5, 5, 6, 7, 7, 9},
                        .strides = {1},
                        .dilations = {1},
                        .longest = {300, 70, 18}};
  check_suitable_cases(space, first_seed, [&](const Case& c, uint64_t seed) {
    if (cuda::banded_variants(problem_of(c), problem_of(c), this_gpu()).empty()) return false;
    const Trial trial(c, kGpu);
    const Problem problem = make_problem(c.op, trial.tensors(), c.options);
    const std::vector<cuda::Variant> variants = cuda::banded_variants(problem, problem, this_gpu(1 + seed % 5));
    if (variants.empty()) return false;
    prepare(trial, seed);
    EXPECT_TRUE(kernel_passes(trial, *variants[seed * 7 % variants.size()].make()));
    return true;
  });
}

TEST(CudaBanded, MatchesTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_banded(0, [](const Trial&, uint64_t) {});
}

// The reference's outputs that are not finite must be met exactly, and no others may be.
TEST(CudaBanded, AWildValueReachesOnlyItsOwnWindowAndChannel) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_banded(50000, [](const Trial& trial, uint64_t seed) {
    trial.x().fill([random = std::mt19937_64(seed)]() mutable {
      const uint64_t drawn = random() % 600;
      return drawn == 0 ? NAN : drawn == 1 ? INFINITY : drawn == 2 ? -INFINITY : static_cast<double>(drawn) / 256 - 1;
    });
  });
}

}  // namespace
}  // namespace tilefold::testing
