// A layer at a new size may run on the code of an earlier size.
#include "cuda/support.hpp"

namespace tilefold::testing {
namespace {

std::unique_ptr<const cuda::DeviceKernel> wide_layer(int64_t height, int64_t width, int64_t channels = 256) {
  const auto tensor = [](const Dims& shape) {
    return TensorView(nullptr, {DType::float16, shape, MemoryFormat::channels_last, kGpu});
  };
  const ConvTensors tensors{tensor({1, channels, height, width}), tensor({channels, channels, 3, 3}),
                            tensor({1, channels, height, width})};
  return kernel_of("halo:wgmma", make_problem(Operator::conv, tensors, {.padding = {1}}), kH100);
}

TEST(CudaPlanning, ANewSizeCanTakeTheCodeOfAnother) {
  const auto first = wide_layer(512, 512);
  int other_winners = 0;
  for (const auto& [height, width] : {std::pair{416, 608}, {400, 400}, {333, 777}, {640, 480}}) {
    const auto own = wide_layer(height, width);
    other_winners += own->program().constants != first->program().constants ? 1 : 0;
    const std::unique_ptr<const Kernel> taken = own->by_code_of(*first);
    ASSERT_NE(taken, nullptr);
    EXPECT_EQ(static_cast<const cuda::DeviceKernel&>(*taken).program().constants, first->program().constants);
  }
  EXPECT_GT(other_winners, 0);
  EXPECT_EQ(wide_layer(512, 512, 128)->by_code_of(*first), nullptr);
}

TEST(CudaKernels, TilingsThatAddAlikeGiveTheSameBits) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const Target target = this_gpu();
  check_suitable_cases(tensor_core_space(), 777000, [&](const Case& c, uint64_t seed) {
    const Trial trial(c, kGpu);
    const Problem problem = make_problem(c.op, trial.tensors(), c.options);
    if (!cuda::has_tensor_cores(target, cuda::tensor_core_type(problem))) return false;
    const auto one = any_halo_plan(problem, target, seed, [](const cuda::HaloPlan&) { return true; });
    if (!one) return false;
    const auto other = any_halo_plan(problem, target, seed, [&](const cuda::HaloPlan& plan) {
      return plan.adds_as(*one) && (plan.folding.choice != one->folding.choice || plan.stream != one->stream);
    });
    if (!other) return false;
    const auto first = make_halo_kernel(problem, target, *one), second = make_halo_kernel(problem, target, *other);
    EXPECT_TRUE(kernel_passes(trial, *first));
    const std::vector<double> values = trial.y().values();
    EXPECT_TRUE(kernel_passes(trial, *second));
    EXPECT_TRUE(trial.y().values() == values) << first->needs().detail << "\n" << second->needs().detail;
    return true;
  });
}

}  // namespace
}  // namespace tilefold::testing
