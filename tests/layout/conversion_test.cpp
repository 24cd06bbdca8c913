// to_layout and from_layout against the layouts' offset formulas, written out for one element at a time.
#include <cstring>
#include <numeric>
#include <utility>

#include "core/blocked.hpp"
#include "core/integer.hpp"
#include "core/views.hpp"
#include "cpu/harness.hpp"
#include "cuda/layout/move.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/support.hpp"
#include "layout/host_move.hpp"
#include "support/errors.hpp"

namespace tilefold::testing {
namespace {

using layout::Direction;
using enum BlockedLayout;

struct Conversion {
  BlockedLayout layout;
  DType dtype;
  Dims shape;
  Layout order = Layout::channels_first;
  int64_t c0 = 0, groups = 1;
  Layout blocked_order = Layout::channels_first;
  uint64_t seed = 0;
};

std::string name_of(const Conversion& c) {
  return cat("seed ", c.seed, ": ", c.layout, ' ', c.dtype, c.shape, " order ", static_cast<int>(c.order), " c0 ", c.c0,
             " groups ", c.groups);
}

Conversion random_conversion(uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto among = [&](auto first, auto... rest) {
    return std::array{first, rest...}[random() % (1 + sizeof...(rest))];
  };
  for (;;) {
    Conversion c{.layout = static_cast<BlockedLayout>(1 + seed % 5),
                 .dtype = among(DType::int8, DType::int8, DType::float16, DType::float16, DType::int32, DType::float64),
                 .shape = {},
                 .order = static_cast<Layout>(among(0, 0, 0, 1, 1, 2, 3)),
                 .c0 = among(0, 0, 0, 0, 1, 3, 4, 8, 16, 24, 80),
                 .seed = seed};
    const int64_t channels = among(1, 3, 4, 8, 16, 21, 32, 40, 64, 96, 130);
    const int axes = c.layout == ndc1hwc0 || c.layout == fractal_z_3d ? 3 : among(1, 2, 2);
    if (c.layout == fractal_nz) {
      for (int i = among(0, 1, 2); i > 0; --i) c.shape.push_back(among(1, 2, 3));
      c.shape.push_back(among(1, 7, 16, 48, 77, 600));
      c.shape.push_back(channels);
    } else if (holds_weights(c.layout)) {
      c.groups = among(1, 1, 1, 2, 3, 8, 19, 40);
      c.shape = {c.groups * among(1, 2, 5, 8, 16, 24, 48), channels};
      for (int i = 0; i < axes; ++i) c.shape.push_back(among(1, 2, 3, 3, 3, 7));
    } else {
      c.shape = {among(1, 2, 3), channels};
      for (int i = 0; i < axes; ++i) c.shape.push_back(among(1, 2, 5, 8, 16, 37, 300));
      c.blocked_order = among(Layout::channels_first, Layout::channels_first, Layout::scrambled);
    }
    if (blocked_desc({c.dtype, c.shape}, c.layout, c.c0, c.groups).elements() < 60000) return c;
  }
}

// Where a dense blocked tensor has the plain one's element `at`.
int64_t formula(const Conversion& c, int64_t c0, const Dims& at) {
  const Dims& shape = c.shape;
  const int rank = shape.size();
  if (c.layout == fractal_nz) {
    int64_t b = 0;
    for (int i = 0; i < rank - 2; ++i) b = b * shape[i] + at[i];
    const int64_t m = at[rank - 2], k = at[rank - 1];
    return ((b * ceil_div(shape[rank - 1], c0) + k / c0) * round_up(shape[rank - 2], 16) + m) * c0 + k % c0;
  }
  const int64_t depth = rank == 5 ? shape[2] : 1, d = rank == 5 ? at[2] : 0;
  const int64_t plane = shape[rank - 1] * (rank > 3 ? shape[rank - 2] : 1);
  const int64_t pixel = at[rank - 1] + (rank > 3 ? at[rank - 2] * shape[rank - 1] : 0);
  if (holds_activations(c.layout))
    return (((at[0] * depth + d) * ceil_div(shape[1], c0) + at[1] / c0) * plane + pixel) * c0 + at[1] % c0;
  const int64_t in = shape[1], out = shape[0] / c.groups, g = at[0] / out;
  const int64_t e = std::min(c.groups, std::lcm(std::lcm(in, c0) / in, std::lcm(out, 16) / out));
  const int64_t ci = g % e * in + at[1], co = g % e * out + at[0] % out;
  const int64_t row = ((g / e * depth + d) * ceil_div(e * in, c0) + ci / c0) * plane + pixel;
  return (row * round_up(e * out, 16) + co) * c0 + ci % c0;
}

// Calls `visit(number, index, address on the host)` for each element, in row-major order.
template <class Visit>
void for_each_element(const GuardedTensor& tensor, Visit visit) {
  const TensorView view = tensor.view();
  const auto size = static_cast<int64_t>(element_bytes(view.dtype));
  Dims at = view.shape;
  std::fill_n(&at[0], at.size(), 0);
  for (int64_t i = 0, offset = 0, count = view.elements(); i < count; ++i) {
    visit(i, at, static_cast<char*>(tensor.host()) + offset * size);
    for (int axis = at.size() - 1; axis >= 0; --axis) {
      offset += view.strides[axis];
      if (++at[axis] < view.shape[axis]) break;
      offset -= view.strides[axis] * std::exchange(at[axis], 0);
    }
  }
}

// `streamed` takes the CPU's path for large tensors, on each instruction set in turn.
void check(const Conversion& c, Device device, bool streamed = false) {
  SCOPED_TRACE(name_of(c));
  const Edge edge = c.seed % 2 == 0 ? Edge::end : Edge::start;
  const TensorDesc desc = lay_out(c.dtype, c.shape, c.order, device, c.seed);
  const Dims shape = blocked_desc(desc, c.layout, c.c0, c.groups).shape;
  const GuardedTensor plain(desc, edge), back(desc, edge);
  const GuardedTensor blocked(lay_out(c.dtype, shape, c.blocked_order, device, c.seed + 1), edge);
  const size_t size = element_bytes(c.dtype);
  PretendThreads threads(3);
  const auto convert = [&](Direction direction, const GuardedTensor& from, const GuardedTensor& to) {
    if (streamed) {
      const auto isas = cpu::supported_isas();
      for (const layout::Move& move : layout::conversion(direction, desc, blocked.view(), c.layout, c.groups))
        layout::move_on_host(move, from.host(), to.host(), threads, isas[c.seed / 4 % isas.size()]->lanes, 0);
    } else {
      (direction == Direction::to_blocked ? to_layout : from_layout)(from.view(), to.view(), c.layout, c.groups,
                                                                     {&threads});
    }
    return to.fetch();
  };

  std::mt19937_64 random(c.seed);
  std::vector<uint64_t> expected(blocked.view().elements());
  for_each_element(plain, [&](int64_t, const Dims& at, char* element) {
    const uint64_t bits = random() % (~uint64_t{0} >> (64 - 8 * size)) + 1;
    std::memcpy(element, &(expected.at(formula(c, c0_of(blocked.view()), at)) = bits), size);
  });
  plain.upload();
  ASSERT_TRUE(convert(Direction::to_blocked, plain, blocked));
  int64_t wrong = 0;
  for_each_element(blocked, [&](int64_t i, const Dims&, char* element) {
    wrong += std::memcmp(element, &expected[i], size) != 0;
    if (expected[i] == 0) std::memset(element, 0x5a, size);  // padding, which the way back must ignore
  });
  ASSERT_EQ(wrong, 0) << "to_layout";
  blocked.upload();
  ASSERT_TRUE(convert(Direction::to_plain, blocked, back));
  const ByteRange range = byte_range(desc);
  EXPECT_EQ(std::memcmp(static_cast<char*>(plain.host()) + range.begin, static_cast<char*>(back.host()) + range.begin,
                        range.end - range.begin),
            0)
      << "from_layout";
}

// Each kind of share that a GPU thread can have.
const std::vector<Conversion> kAligned{
    {nc1hwc0, DType::float16, {2, 40, 6, 10}},
    {nc1hwc0, DType::int8, {2, 48, 5, 7}, Layout::channels_last},
    {ndc1hwc0, DType::int8, {2, 70, 3, 4, 8}},
    {fractal_z, DType::float16, {40, 48, 3, 3}},
    {nc1hwc0, DType::int8, {2, 41, 19, 31}},
    {nc1hwc0, DType::float16, {2, 19, 17, 17}},
    {nc1hwc0, DType::int8, {3, 41, 13, 15}, Layout::channels_last},
};

TEST(Conversion, FollowsTheFormulas) {
  for (uint64_t seed = 0; seed < seed_count(600, 10); ++seed) check(random_conversion(seed), kCpu, seed % 4 < 2);
  for (const Conversion& c : kAligned) check(c, kCpu);
}

TEST(Conversion, FollowsTheFormulasOnTheGpu) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(kAligned.size() + 200,
               [](uint64_t i) { check(i < kAligned.size() ? kAligned[i] : random_conversion(i), kGpu); });
}

TEST(Conversion, CompilesForTheGpuWithoutLocalMemory) {
  if (!cuda::nvrtc_unavailable_reason().empty()) GTEST_SKIP() << cuda::nvrtc_unavailable_reason();
  for (size_t i = 0; i < kAligned.size(); ++i) {
    const Conversion& c = kAligned[i];
    const TensorDesc plain = lay_out(c.dtype, c.shape, c.order);
    const layout::Moves moves = layout::conversion(static_cast<Direction>(i % 2), plain,
                                                   blocked_desc(plain, c.layout, c.c0, c.groups), c.layout, c.groups);
    const cuda::Program program = cuda::move_program(*(moves.end() - 1), nullptr, nullptr, i < 2 ? kH100 : kT4);
    EXPECT_TRUE(contains(cuda::compile(program).log, " 0 bytes stack frame")) << name_of(c);
  }
}

TEST(Conversion, GivesTheShapes) {
  const auto shape = [](const Dims& plain, auto... more) {
    return blocked_desc({DType::float16, plain}, more...).shape;
  };
  EXPECT_EQ(shape({2, 17, 5, 6}, nc1hwc0), (Dims{2, 2, 5, 6, 16}));
  EXPECT_EQ(shape({0, 17, 3, 5, 6}, ndc1hwc0, 4), (Dims{0, 3, 5, 5, 6, 4}));
  EXPECT_EQ(shape({33, 17, 3, 2}, fractal_z), (Dims{12, 3, 16, 16}));
  EXPECT_EQ(shape({40, 1, 3, 3}, fractal_z, 0, 40), (Dims{27, 1, 16, 16}));
  EXPECT_EQ(shape({7, 33, 17}, fractal_nz), (Dims{7, 2, 3, 16, 16}));
}

TEST(Conversion, RefusesWhatDoesNotFit) {
  std::vector<float> memory(4096);
  const TensorView plain(memory.data(), {DType::float32, {2, 9, 3, 3}});
  const TensorView blocked(memory.data() + 512, blocked_desc(plain, nc1hwc0));
  EXPECT_TRUE(refuses([&] { to_layout(plain, blocked, ndc1hwc0); }, "NDC1HWC0 holds (N, C, D, H, W)"));
  EXPECT_TRUE(refuses([&] { to_layout(plain, blocked, none); }, "must name a blocked layout"));
  EXPECT_TRUE(refuses([&] { to_layout(plain, blocked, nc1hwc0, 2); }, "groups is 2"));
  EXPECT_TRUE(refuses([&] { to_layout(plain, blocked, fractal_z); }, "in FRACTAL_Z is (18, 1, 16, 8)"));
  EXPECT_TRUE(refuses([&] { blocked_desc(plain, fractal_z, 0, 3); }, "groups is 3"));
  EXPECT_TRUE(refuses([&] { blocked_desc(plain, nc1hwc0, -1); }, "c0 is -1"));
  EXPECT_TRUE(refuses([&] { from_layout(blocked, {blocked.data, plain}, nc1hwc0); }, "must not overlap"));
  EXPECT_TRUE(refuses([&] { from_layout(blocked, {nullptr, plain}, nc1hwc0); }, "null address"));
  EXPECT_TRUE(refuses(
      [&] {
        from_layout(blocked, {plain.data, {DType::int32, plain.shape}}, nc1hwc0);
      },
      "the input's type", ErrorCode::invalid_type));
}

}  // namespace
}  // namespace tilefold::testing
