// The six tile moves, against the offsets that docs/layouts.md gives.
#include "tilefold/tile.hpp"

#include <cmath>

#include "core/element.hpp"
#include "core/integer.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace tilefold::testing {
namespace {

using namespace tile;  // NOLINT(google-build-using-namespace)
using enum BlockedLayout;

using Input = Tile<Level::input, DType::float16, 512>;
using Sums = Tile<Level::accumulator, DType::float32, 1024>;
template <class T>
constexpr bool kLoads = requires(T tile) {
  load_activations(tile, {}, {});
};
template <class T>
constexpr bool kLoadsWeights = requires(T tile) {
  load_weights(tile, {}, {});
};
template <class T>
constexpr bool kStores = requires(T tile) {
  store({}, tile, {});
};
static_assert(kLoads<Input> && kLoadsWeights<Input> && !kStores<Input>);
static_assert(!kLoads<Sums> && !kLoadsWeights<Sums> && kStores<Sums>);

enum Form { kDN, kND, kNZ };

// A seeded tensor in one of the three forms, with its plain values.
class Sample {
 public:
  Sample(DType dtype, const Dims& shape, Form form, bool weights, int64_t c0)
      : plain_(lay_out(dtype, shape, form == kND ? Layout::channels_last : Layout::channels_first), Edge::end) {
    std::copy(shape.begin(), shape.begin() + 2, five.begin());
    std::copy_backward(shape.begin() + 2, shape.end(), five.end());
    plain_.fill([random = std::mt19937(1)]() mutable { return static_cast<double>(1 + random() % 120); });
    values = plain_.values();
    tensor = {plain_.view()};
    if (form != kNZ) return;
    const BlockedLayout layout = shape.size() == 5 ? (weights ? fractal_z_3d : ndc1hwc0)
                                 : weights         ? fractal_z
                                                   : nc1hwc0;
    tensor = {blocked_.emplace(blocked_desc(plain_.view(), layout, c0), Edge::end).view(), layout, shape};
    to_layout(plain_.view(), tensor.view, layout);
  }

  double& at(const Index& i) {
    return values[(((i[0] * five[1] + i[1]) * five[2] + i[2]) * five[3] + i[3]) * five[4] + i[4]];
  }
  std::vector<double> fetch() {
    if (blocked_) from_layout(tensor.view, plain_.view(), tensor.layout);
    return plain_.values();
  }

  Index five{1, 1, 1, 1, 1};
  std::vector<double> values;
  Tensor<TensorView> tensor;

 private:
  GuardedTensor plain_;
  std::optional<GuardedTensor> blocked_;
};

const std::array<Dims, 3> kShapes{Dims{19, 37, 9}, Dims{18, 37, 4, 5}, Dims{3, 37, 3, 4, 5}};
constexpr std::array kTypes{DType::float32, DType::float16, DType::bfloat16, DType::int8, DType::int32};

TEST(Tile, LoadsWindowsOfEveryForm) {
  for (uint64_t seed = 0; seed < 180; ++seed) {
    std::mt19937_64 random(seed);
    const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
    const bool weights = seed % 2 == 0;
    const DType dtype = kTypes[seed / 18 % 5];
    Sample from(dtype, kShapes[seed / 2 % 3], static_cast<Form>(seed / 6 % 3), weights, 4 * below(5));
    Window window;
    Index shape{};
    for (int i = 0; i < 5; ++i) {
      window.offset[i] = below((from.five[i] + 1) / 2);
      shape[i] = window.shape[i] = from.five[i] - window.offset[i] - below((from.five[i] + 1) / 2);
      if (i >= 2 && seed % 5 == 0) shape[i] += (window.before[i - 2] = below(2)) + (window.after[i - 2] = below(3));
    }
    const int64_t c0 = 3 + below(14), blocks = ceil_div(shape[1], c0), rows = round_up(shape[0], weights ? 16 : 1);
    std::vector<double> expected(rows * blocks * c0 * shape[2] * shape[3] * shape[4]);
    const int64_t count = window.shape[0] * window.shape[1] * window.shape[2] * window.shape[3] * window.shape[4];
    for (int64_t flat = 0; flat < count; ++flat) {
      Index in{}, at{};
      for (int64_t i = 0, rest = flat; i < 5; rest /= window.shape[i++]) {
        in[i] = window.offset[i] + rest % window.shape[i];
        at[i] = (i >= 2 ? window.before[i - 2] : 0) + rest % window.shape[i];
      }
      const int64_t row = ((at[2] * blocks + at[1] / c0) * shape[3] + at[3]) * shape[4] + at[4];
      const int64_t image = shape[2] * blocks * shape[3] * shape[4];
      expected[(weights ? row * rows + at[0] : at[0] * image + row) * c0 + at[1] % c0] = from.at(in);
    }
    const DType type = element_bytes(dtype) == 2 && seed >= 90 ? DType::float32 : dtype;
    const GuardedTensor memory({type, {std::ssize(expected)}}, Edge::end);
    View<Level::input> tile(type, memory.host(), std::ssize(expected), c0);
    (weights ? load_weights : load_activations)(tile, {from.tensor.view, from.tensor.layout, from.tensor.shape},
                                                window);
    EXPECT_EQ(tile.shape(), shape);
    EXPECT_EQ(memory.values(), expected) << "seed " << seed;
  }
}

TEST(Tile, StoresToEveryFormWithAPartialLastRow) {
  for (uint64_t seed = 0; seed < 90; ++seed) {
    Sample to(kTypes[seed / 9 % 5], kShapes[seed % 3], static_cast<Form>(seed / 3 % 3), false, 0);
    const DType type = seed < 45 ? DType::float32 : DType::int32;
    const bool line = to.five[3] == 1;
    const Placement placement{{1, 5, to.five[2] - 1, line ? 0 : 1, 2}, line ? 2 : 8, 22, 3};
    const GuardedTensor memory({type, {2 * 11 * 16}}, Edge::end);
    View<Level::accumulator> tile(type, memory.host(), 2 * 11 * 16);
    tile.reshape(11, 30);
    for (int64_t m = 0; m < placement.real_m; ++m) {
      for (int64_t n = 0; n < placement.real_n; ++n) {
        const auto value = static_cast<double>(-(m * 15 + n));
        store_element(type, memory.host(), (n / 16 * 11 + m) * 16 + n % 16, value);
        to.at({1, 5 + n, placement.offset[2], placement.offset[3] + m / 3, 2 + m % 3}) = value;
      }
    }
    store(to.tensor, tile, placement);
    EXPECT_EQ(to.fetch(), to.values) << "seed " << seed;
  }
}

TEST(Tile, AStoreRoundsSaturatesAndZeroesThePadding) {
  Sums sums;
  sums.reshape(1, 5);
  const std::array values{2.5F, -3.5F, 300.F, -1e20F, std::nanf("")};
  std::ranges::copy(values, static_cast<float*>(sums.data()));
  std::array<int8_t, 8> y{9, 9, 9, 9, 9, 9, 9, 9};
  store({{y.data(), {DType::int8, {1, 2, 1, 1, 4}}}, nc1hwc0, {1, 5, 1, 1}}, sums, {{}, 1, 5, 1});
  EXPECT_EQ(y, (std::array<int8_t, 8>{2, -4, 127, -128, 0, 0, 0, 0}));
}

TEST(Tile, RefusesWhatIsOutOfRange) {
  Sample sample(DType::float16, {2, 20, 6, 6}, kND, false, 0);
  const TensorView view = sample.tensor.view;
  Input tile;
  const auto load = [&](Window window) { return [&, window] { load_activations(tile, {view}, window); }; };
  EXPECT_TRUE(
      refuses(load({{0, 5, 0, 0, 0}, {1, 16, 1, 2, 2}}), "must lie within the tensor's shape, (2, 20, 1, 6, 6)"));
  EXPECT_TRUE(refuses(load({{0, 0, 0, -1, 0}, {1, 16, 1, 2, 2}}), "must lie within"));
  EXPECT_TRUE(refuses(load({{}, {1, 16, 1, 2, 2}, {0, -1, 0}}), "padding"));
  EXPECT_TRUE(refuses(load({{}, {1, 16, 1, 6, 6}}), "needs 576 elements, but its capacity is 512"));
  EXPECT_TRUE(refuses([&] { load_weights(tile, {view, nc1hwc0, view.shape}, {}); }, "must be FRACTAL_Z"));
  EXPECT_EQ(tile.size(), 0);
  Tile<Level::input, DType::int8, 64> bytes(4);
  EXPECT_TRUE(refuses([&] { load_activations(bytes, {view}, {}); }, "the tile is int8", ErrorCode::invalid_type));

  Sums sums;
  EXPECT_TRUE(refuses([&] { sums.reshape(33, 17); }, "needs 1056 elements"));
  sums.reshape(32, 20);
  EXPECT_TRUE(refuses([&] { store({view}, sums, {{}, 33, 20, 6}); }, "real_m is 33"));
  EXPECT_TRUE(refuses([&] { store({view}, sums, {{}, 32, 20, 0}); }, "cut_w is 0"));
  EXPECT_TRUE(refuses([&] { store({view}, sums, {{0, 0, 0, 1, 0}, 31, 20, 6}); }, "must lie within"));
  EXPECT_EQ(sample.fetch(), sample.values);
}

}  // namespace
}  // namespace tilefold::testing
