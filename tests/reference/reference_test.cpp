// The reference on values worked out by hand. tests/python holds it against PyTorch and ONNX's node tests.
#include "reference/reference.hpp"

#include <cmath>

#include "reference/check.hpp"
#include "support/trial.hpp"
#include "tilefold/conv.hpp"

namespace tilefold::testing {
namespace {

std::vector<double> run_1d(Operator op, std::vector<double> x, std::vector<double> w, ConvOptions options) {
  options.algorithm = "reference";
  ConvTensors tensors{.x = {x.data(), {DType::float64, {1, 1, std::ssize(x)}}},
                      .w = {w.data(), {DType::float64, {1, 1, std::ssize(w)}}}};
  const TensorDesc desc = output_desc(op, tensors.x, tensors.w, options);
  std::vector<double> y(desc.elements());
  tensors.y = {y.data(), desc};
  (op == Operator::conv ? conv : conv_transpose)(tensors, options, {});
  return y;
}

TEST(Reference, ConvolvesWithoutFlippingTheKernel) {
  EXPECT_EQ(run_1d(Operator::conv, {1, 2, 3, 4}, {1, 10}, {.stride = {2}, .padding = {1}}),
            (std::vector<double>{10, 32, 4}));
}

TEST(Reference, OutputPaddingReceivesTheTapsThatLandThere) {
  EXPECT_EQ(
      run_1d(Operator::conv_transpose, {1, 2}, {1, 10, 100}, {.stride = {2}, .padding = {1}, .output_padding = {1}}),
      (std::vector<double>{10, 102, 20, 200}));
}

TEST(Reference, OutputGrowsAtTheEndWhenTheKernelIsBelowTheStride) {
  EXPECT_EQ(run_1d(Operator::conv_transpose, {1, 2}, {3}, {.stride = {2}, .auto_pad = AutoPad::same_lower}),
            (std::vector<double>{3, 0, 6, 0}));
}

TEST(Reference, ScalesTheSumBeforeTheBiasIsAdded) {
  const std::vector<float> x{1, 2}, w{1, 10}, scales{-0.5F, 0}, bias{100, 200};
  std::vector<float> y(4);
  ConvTensors tensors{.x = {x.data(), {DType::float32, {1, 1, 2}}},
                      .w = {w.data(), {DType::float32, {2, 1, 1}}},
                      .y = {y.data(), {DType::float32, {1, 2, 2}}},
                      .bias = ConstTensorView{bias.data(), {DType::float32, {2}}},
                      .w_scale = ConstTensorView{scales.data(), {DType::float32, {2}}}};
  conv(tensors, {.output_scale = 2, .algorithm = "reference"});
  EXPECT_EQ(y, (std::vector<float>{199, 198, 400, 400}));
  tensors.w_scale->shape = {1};
  Layer(Operator::conv, tensors, {.algorithm = "reference"}).run(tensors.x, tensors.y);
  EXPECT_EQ(y, (std::vector<float>{99.5, 99, 195, 190}));
}

TEST(Reference, CheckSeesOneWrongElement) {
  const Case c{.x = {1, 4, 300, 300}, .w = {4, 4, 1, 1}, .bias = false};
  const Trial trial(c);
  ASSERT_TRUE(trial.run(Plan(c.op, trial.tensors(), c.options)));
  ASSERT_TRUE(trial.verify());
  float& last = static_cast<float*>(trial.y().host())[trial.tensors().y.elements() - 1];
  last += 1e-3F;
  EXPECT_FALSE(trial.verify());
  EXPECT_FALSE(trial.verify(100));
  last = std::nanf("");
  EXPECT_FALSE(trial.verify(100));
}

TEST(Reference, AlgorithmHandlesEveryTypeAndLayout) {
  const CaseSpace space{.dtypes = {DType::float32, DType::float16, DType::bfloat16, DType::float64},
                        .w_scales = {Per::nothing, Per::tensor, Per::channel},
                        .most_flops = 2e6};
  PretendThreads threads(3);
  for (uint64_t seed = 0; seed < 100; ++seed) {
    Case c = random_case(seed, space);
    c.options.algorithm = "reference";
    EXPECT_TRUE(passes(c, kCpu, {.executor = &threads}));
  }
}

}  // namespace
}  // namespace tilefold::testing
