// GEMM + col2im, whole and in slabs.
#include "core/quantization.hpp"
#include "cuda/support.hpp"

namespace tilefold::testing {
namespace {

// A third of the cases have room for all their products, and the others for an image or a part of one.
void expect_right_col2im(const char* name, CaseSpace space) {
  check_suitable_cases(std::move(space), 0, [&](const Case& c, uint64_t seed) {
    const uint64_t kind = seed % kGpuCases % 3;  // the same for every case that is offered in one place
    if (c.op != Operator::conv_transpose || is_8_bit(c.dtype)) return false;
    const Trial trial(c, kGpu);
    const Problem p = make_problem(c.op, trial.tensors(), c.options);
    Target target = this_gpu();
    const int64_t image_bytes = 4 * p.in_pixels() * p.taps() * p.groups * p.out_channels;
    if (kind > 0) target.workspace_limit = 128 + (kind == 1 ? 2 * image_bytes : image_bytes * 2 / 3);
    const auto kernel = kernel_of(name, p, target);
    if (!kernel || (kind > 0 && kernel->needs().detail.starts_with("1 slabs"))) return false;
    EXPECT_LE(kernel->needs().workspace_bytes, target.workspace_limit);
    EXPECT_TRUE(kernel_passes(trial, *kernel));
    return true;
  });
}

TEST(CudaCol2im, TensorCoresMatchTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  expect_right_col2im("col2im:mma", tensor_core_space());
}

TEST(CudaCol2im, CudaCoresMatchTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  expect_right_col2im("col2im:fma", {});
}

TEST(CudaCol2im, TakesMoreTapsThanTheTablesHold) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  EXPECT_TRUE(passes({.op = Operator::conv_transpose,
                      .x = {1, 16, 9, 9},
                      .w = {16, 2, 21, 21},
                      .options = {.algorithm = "col2im:fma"}},
                     kGpu));
}

TEST(CudaCol2im, WorkspaceIsBoundedAtAnyLength) {
  for (const int64_t length : {1, 340, 1000000}) {
    const Case c{
        .op = Operator::conv_transpose, .x = {12, 2049, length}, .w = {2049, 1, 4096}, .options = {.stride = {1024}}};
    EXPECT_LE(kernel_of("col2im:fma", problem_of(c), kH100)->needs().workspace_bytes, size_t{64} << 20);
  }
}

}  // namespace
}  // namespace tilefold::testing
