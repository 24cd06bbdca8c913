// The CARAFE tile planner.
#include "tilefold/carafe.hpp"

#include "core/integer.hpp"
#include "support/carafe_cases.hpp"
#include "support/errors.hpp"

namespace tilefold::testing {
namespace {

TEST(CarafeTiles, KeepAnImageWholeIfItFits) {
  const CarafeTiling t =
      plan_carafe_tiles({DType::float16, {3, 20, 4, 6}}, {.kernel_size = 3, .groups = 2}, {1 << 20, 128, 8});
  EXPECT_EQ(t.block, (CarafeAxes{8, 12, 3, 3, 2, 10}));
  EXPECT_EQ(t.grid, CarafeAxes{});
  EXPECT_EQ(t.padded_cg, 16);
  EXPECT_EQ(t.input.shape, (Dims{7, 9, 2, 16}));
  EXPECT_EQ(t.input.strides, (Dims{288, 32, 16, 1}));
  EXPECT_EQ(t.input.bytes, 4096U);  // 4032, aligned
  EXPECT_EQ(t.mask.strides, (Dims{216, 18, 9, 3, 1}));
  EXPECT_EQ(t.output.offset, 4096U + 3456);
  EXPECT_EQ(t.bytes, 4096U + 3456 + 6144);
  EXPECT_EQ(t.jobs, 3);
}

TEST(CarafeTiles, FitCoverAndSplitInOrder) {
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    const CarafeCase c = random_carafe_case(seed, {DType::float32, DType::float16});
    const Scratchpad pad{size_t{700} << seed % 11, size_t{4} << seed % 5, int64_t{1} << seed % 4};
    const CarafeTiling t = plan_carafe_tiles({c.dtype, c.x}, c.options, pad);
    const int64_t s = c.options.scale_factor, k = c.options.kernel_size, g = c.options.groups, cg = c.x[1] / g;
    const CarafeAxes& b = t.block;
    ASSERT_LE(t.output.offset + t.output.bytes, pad.bytes) << c;
    ASSERT_EQ((t.mask.offset | t.output.offset) % pad.alignment, 0U) << c;
    ASSERT_GE(t.mask.offset, t.input.shape[0] * t.input.strides[0] * element_bytes(c.dtype)) << c;
    ASSERT_EQ(t.padded_cg, round_up(b.cg, pad.vector_length)) << c;
    ASSERT_EQ(t.grid, (CarafeAxes{ceil_div(c.x[2] * s, b.ho), ceil_div(c.x[3] * s, b.wo), ceil_div(k, b.kh),
                                  ceil_div(k, b.kw), ceil_div(g, b.g), ceil_div(cg, b.cg)}))
        << c;
    ASSERT_EQ(t.jobs, c.x[0] * t.grid.ho * t.grid.wo * t.grid.g * t.grid.cg) << c;
    ASSERT_TRUE((b.ho % s == 0 || s % b.ho == 0) && (b.wo % s == 0 || s % b.wo == 0)) << c;
    ASSERT_TRUE(b.kh * b.kw == k * k || b.ho * b.wo == 1) << c;
    ASSERT_TRUE(b.g == g || b.kh * b.kw == 1) << c;
    ASSERT_TRUE(b.cg == cg || b.g == 1) << c;
  }
}

TEST(CarafeTiles, RefuseAScratchpadThatHoldsNoBlock) {
  const TensorDesc x(DType::float32, {1, 64, 8, 8});
  EXPECT_TRUE(refuses([&] { plan_carafe_tiles(x, {}, {383, 64, 16}); }, "has 383 bytes, but the least block"));
  EXPECT_EQ(plan_carafe_tiles(x, {}, {384, 64, 16}).block, (CarafeAxes{1, 1, 1, 1, 1, 16}));
  EXPECT_TRUE(refuses([&] { plan_carafe_tiles(x, {}, {4096, 48, 16}); }, "alignment is 48"));
  EXPECT_TRUE(refuses([&] { plan_carafe_tiles(x, {}, {4096, 64, 0}); }, "vector_length is 0"));
}

}  // namespace
}  // namespace tilefold::testing
