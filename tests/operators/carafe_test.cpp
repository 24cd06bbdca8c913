// CARAFE's public calls: a worked example, and what they refuse.
#include "tilefold/carafe.hpp"

#include "core/text.hpp"
#include "support/errors.hpp"

namespace tilefold::testing {
namespace {

struct Owned {
  explicit Owned(const Dims& shape, float value = 0)
      : values(TensorDesc(DType::float32, shape).elements(), value), view(values.data(), {DType::float32, shape}) {}
  std::vector<float> values;
  TensorView view;
};

TEST(Carafe, SkipsTapsOutsideTheImageAndDoesNotRenormalise) {
  for (const char* algorithm : {"tiled", "reference"}) {
    const CarafeOptions options{.kernel_size = 3, .scale_factor = 1, .algorithm = algorithm};
    Owned x({1, 1, 1, 2}), mask({1, 9, 1, 2}), y({1, 1, 1, 2}), dx({1, 1, 1, 2}), dmask({1, 9, 1, 2}, 7);
    x.values.assign({1, 10});
    for (size_t i = 0; i < 18; ++i) mask.values[i] = static_cast<float>(i);  // tap t of pixel q is 2t + q
    carafe(x.view, mask.view, y.view, options);
    EXPECT_EQ(y.values, (std::vector<float>{8 * 1 + 10 * 10, 7 * 1 + 9 * 10}));
    y.values.assign({1, 2});
    carafe_backward(x.view, mask.view, y.view, dx.view, dmask.view, options);
    EXPECT_EQ(dx.values, (std::vector<float>{8 * 1 + 7 * 2, 10 * 1 + 9 * 2}));
    EXPECT_EQ(dmask.values, (std::vector<float>{0, 0, 0, 0, 0, 0, 0, 2, 1, 20, 10, 0, 0, 0, 0, 0, 0, 0}));
  }
}

TEST(Carafe, GivesTheExpectedAndTheActualShape) {
  const TensorDesc x(DType::float32, {2, 8, 14, 14});
  for (const Dims& shape : {Dims{2, 25, 27, 28}, Dims{2, 24, 28, 28}, Dims{1, 25, 28, 28}, Dims{25, 28, 28}}) {
    const auto call = [&] { carafe_output_desc(x, {DType::float32, shape}, {}); };
    EXPECT_TRUE(refuses(call, cat("mask has shape ", shape, ", but must have shape ", Dims{2, 25, 28, 28})));
  }
}

TEST(Carafe, RefusesBadOptions) {
  const TensorDesc x(DType::float32, {1, 8, 4, 4}), mask(DType::float32, {1, 25, 8, 8});
  const auto with = [&](const CarafeOptions& options) { return [=] { carafe_output_desc(x, mask, options); }; };
  EXPECT_TRUE(refuses(with({.kernel_size = 4}), "kernel_size is 4, but must be odd"));
  EXPECT_TRUE(refuses(with({.kernel_size = -1}), "kernel_size is -1"));
  EXPECT_TRUE(refuses(with({.kernel_size = INT64_MAX}), "at most 2^44"));
  EXPECT_TRUE(refuses(with({.groups = 3}), "groups is 3"));
  EXPECT_TRUE(refuses(with({.scale_factor = 0}), "scale_factor is 0"));
  EXPECT_TRUE(refuses(with({.scale_factor = INT64_MAX}), "at most 2^44"));
  EXPECT_TRUE(refuses(
      [&] {
        carafe_output_desc(x, {DType::float16, mask.shape}, {});
      },
      "mask is float16", ErrorCode::invalid_type));
}

TEST(Carafe, WritesNothingWhenItRefuses) {
  Owned x({1, 4, 3, 3}, 1), mask({1, 25, 6, 6}, 1), y({1, 4, 6, 6}, 1), dx({1, 4, 3, 3}, 5);
  EXPECT_TRUE(
      refuses([&] { carafe_backward(x.view, mask.view, y.view, dx.view, mask.view, {}); }, "must not overlap mask"));
  EXPECT_TRUE(refuses([&] { carafe_backward(x.view, mask.view, y.view, y.view, {}, {}); }, "dx has shape"));
  EXPECT_TRUE(refuses([&] { carafe(x.view, mask.view, y.view, {.algorithm = "fast"}); }, "one of tiled, reference"));
  EXPECT_TRUE(refuses([&] { carafe(x.view, mask.view, y.view, {.scratchpad_bytes = 100}); }, "has 100 bytes"));
  EXPECT_TRUE(refuses([&] { carafe({nullptr, x.view}, mask.view, y.view, {}); }, "x has a null address"));
  EXPECT_EQ(dx.values, std::vector<float>(36, 5));
  EXPECT_EQ(y.values, std::vector<float>(144, 1));
}

}  // namespace
}  // namespace tilefold::testing
