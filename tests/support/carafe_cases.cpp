#include "support/carafe_cases.hpp"

#include <cmath>
#include <cstring>
#include <random>

#include "core/element.hpp"
#include "reference/carafe.hpp"
#include "support/guarded.hpp"

namespace tilefold::testing {
namespace {

constexpr int64_t kSamples = 3000;
constexpr double kUnwritten = 4096;  // exact in every type, and beyond any sum

TensorDesc lay_out(DType dtype, const Dims& shape, CarafeLayout layout, Device device) {
  if (layout == CarafeLayout::first) return {dtype, shape, MemoryFormat::channels_first, device};
  if (layout == CarafeLayout::last) return {dtype, shape, MemoryFormat::channels_last, device};
  const bool sliced = layout == CarafeLayout::sliced_last;
  TensorDesc desc(dtype, {shape[0], shape[1] + (sliced ? 8 : 0), shape[2] + 1, shape[3] * (sliced ? 1 : 2)},
                  sliced ? MemoryFormat::channels_last : MemoryFormat::channels_first, device);
  desc.shape = shape;
  if (!sliced) desc.strides = {desc.strides[0], desc.strides[1], -desc.strides[2], 2};
  return desc;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const CarafeCase& c) {
  out << "seed " << c.seed << ": " << c.dtype << " x " << c.x << ", K " << c.options.kernel_size << ", G "
      << c.options.groups << ", S " << c.options.scale_factor << (c.options.logits ? ", logits" : "")
      << (c.non_finite ? ", non-finite" : "") << ", layouts";
  for (const CarafeLayout layout : c.layouts) out << ' ' << static_cast<int>(layout);
  return out;
}

CarafeCase random_carafe_case(uint64_t seed, const std::vector<DType>& dtypes) {
  std::mt19937_64 random(seed);
  const auto one_of = [&](std::initializer_list<int64_t> values) { return values.begin()[random() % values.size()]; };
  CarafeCase c;
  c.seed = seed;
  c.dtype = dtypes[random() % dtypes.size()];
  c.options.kernel_size = one_of({1, 3, 3, 5, 5, 5, 7, 9});
  c.options.scale_factor = c.options.kernel_size > 5 ? one_of({1, 2}) : one_of({1, 2, 2, 2, 3, 4});
  c.options.groups = one_of({1, 1, 1, 2, 3});
  c.options.logits = random() % 3 == 0;
  c.non_finite = random() % 5 == 0;
  c.x = {one_of({1, 2}), c.options.groups * one_of({1, 5, 8, 24, 64, 67, 136}), one_of({1, 3, 9, 10}),
         one_of({1, 6, 11, 18})};
  const bool mixed = random() % 2 == 0;
  c.layouts.fill(static_cast<CarafeLayout>(random() % 2));
  for (CarafeLayout& layout : c.layouts) layout = mixed ? static_cast<CarafeLayout>(random() % 4) : layout;
  return c;
}

CarafeTensors describe(const CarafeCase& c, Device device) {
  const CarafeProblem p = carafe_geometry({c.dtype, c.x}, c.options);
  const auto view = [&](const Dims& shape, size_t i) {
    return ConstTensorView(nullptr, lay_out(c.dtype, shape, c.layouts[i], device));
  };
  return {view(c.x, 0), view(carafe_mask_shape(p), 1), view(carafe_output_shape(p), 2), view(carafe_mask_shape(p), 3)};
}

::testing::AssertionResult carafe_passes(const CarafeCase& c, CarafePass pass, Device device, const CarafePlanner& plan,
                                         const std::vector<Executor*>& executors) {
  const CarafeTensors descs = describe(c, device);
  const Edge edge = c.seed % 2 == 0 ? Edge::start : Edge::end;
  const GuardedTensor x(descs.x, edge), mask(descs.mask, edge), y(descs.y, edge), dmask(descs.dmask, edge);
  const GuardedTensor& written = pass == CarafePass::forward ? y : pass == CarafePass::input_gradient ? x : dmask;
  std::mt19937_64 random(c.seed);
  for (const GuardedTensor* input : {&x, &mask, &y}) {
    const uint64_t rarity = input->view().elements() / 2 + 20;
    const bool logits = input == &mask && c.options.logits;
    if (input == &written) continue;
    input->fill([&] {
      const double value = static_cast<int32_t>(random()) * 0x1p-30;
      if (!c.non_finite || random() % rarity != 0) return logits ? value + 100 : value;
      // The softmax's gradient of an infinity is a NaN or an infinity, by the order of its sum.
      return value > 0 || c.options.logits ? NAN : -HUGE_VAL;
    });
  }
  const CarafeTensors tensors{x.view(), mask.view(), y.view(), dmask.view()};
  const CarafeProblem problem = make_carafe_problem(pass, tensors, c.options);
  const CarafeOffer offer = plan(problem);
  if (offer.index() != 0) return ::testing::AssertionFailure() << "declined: " << std::get<1>(offer);
  const CarafeKernel& kernel = *std::get<0>(offer);
  const auto failure = [&] {
    return ::testing::AssertionFailure() << pass << ", " << c << "; " << kernel.needs().detail << ": ";
  };

  std::vector<double> first;
  for (Executor* executor : executors) {
    const GuardedBytes workspace(device, kernel.needs().workspace_bytes, Edge::start);
    written.fill([] { return kUnwritten; });
    kernel.run({addresses_of(tensors), workspace.buffer().data, {executor}});
    if (!written.fetch()) return failure() << "wrote outside the tensor";
    const std::vector<double> values = written.values();
    if (first.empty()) first = values;
    if (std::memcmp(first.data(), values.data(), values.size() * sizeof(double)) != 0)
      return failure() << "runs differ";
  }
  if (std::count(first.begin(), first.end(), kUnwritten) != 0) return failure() << "left an element unwritten";
  const bool costly = c.options.logits && pass != CarafePass::forward;
  const auto samples =
      reference::draw_samples(problem, {x.host(), mask.host(), y.host(), nullptr}, costly ? kSamples / 10 : kSamples);
  const reference::Deviation deviation =
      reference::compare(samples, [&](int64_t offset) { return load_element(c.dtype, written.host(), offset); });
  if (deviation.within(reference::precision_of(c.dtype))) return ::testing::AssertionSuccess();
  return failure() << "the error is " << deviation.norm << ", worst " << deviation.worst;
}

void check_long_carafe_sums(Device device) {
  for (const auto& [k, s] : {std::pair<int64_t, int64_t>{5, 8}, {7, 4}, {3, 32}, {5, 32}, {45, 1}}) {
    const auto tensor = [&](const Dims& shape) {
      return GuardedTensor({DType::float32, shape, MemoryFormat::channels_first, device}, Edge::start);
    };
    const CarafeOptions options{.kernel_size = k, .scale_factor = s};
    const Dims small{1, 1, k, k}, large{1, 1, k * s, k * s};
    const GuardedTensor x = tensor(small), dx = tensor(small), y = tensor(large), dy = tensor(large),
                        mask = tensor({1, k * k, k * s, k * s});
    mask.fill([weight = 1 / static_cast<double>(k * k)] { return weight; });
    for (const double value : {0.1, 0.7, 1.0}) {
      for (const GuardedTensor* input : {&x, &dy}) input->fill([&] { return value; });
      carafe(x.view(), mask.view(), y.view(), options);
      carafe_backward(x.view(), mask.view(), dy.view(), dx.view(), {}, options);
      ASSERT_TRUE(y.fetch() && dx.fetch());
      EXPECT_NEAR(y.values()[k * s / 2 * (k * s + 1)] / value, 1, 1e-5) << k << ' ' << s << ' ' << value;
      EXPECT_NEAR(dx.values()[k * k / 2] / value / static_cast<double>(s * s), 1, 1e-5)
          << k << ' ' << s << ' ' << value;
    }
  }
}

}  // namespace tilefold::testing
