// Moves to and from each blocked layout past every limit, held against the offsets of docs/layouts.md.
#include "core/blocked.hpp"
#include "core/element.hpp"
#include "core/integer.hpp"
#include "large/large.hpp"
#include "measure/measuring.hpp"
#include "reference/check.hpp"

namespace tilefold::testing {
namespace {

using namespace measuring;

struct LayoutCase {
  Tier tier;
  const char* name;
  BlockedLayout layout;
  Dims shape;
  DType dtype = DType::float16;
};

const std::vector<LayoutCase> kLayoutCases{
    {Tier::quick, "batch", BlockedLayout::nc1hwc0, {kLongAxis, 20, 1, 2}},
    {Tier::quick, "channels", BlockedLayout::nc1hwc0, {1, 16 * kLongAxis + 3, 1, 2}},
    {Tier::quick, "depth", BlockedLayout::ndc1hwc0, {1, 20, kLongAxis, 1, 2}},
    {Tier::quick, "height", BlockedLayout::nc1hwc0, {1, 20, kLongAxis, 2}},
    {Tier::quick, "width", BlockedLayout::nc1hwc0, {1, 20, 2, kLongAxis}},
    {Tier::quick, "filters", BlockedLayout::fractal_z, {kLongAxis, 20, 1, 2}},
    {Tier::quick, "rows", BlockedLayout::fractal_nz, {2, kLongAxis, 20}},
    {Tier::slow, "image_past_2_31_elements", BlockedLayout::nc1hwc0, {1, 30, 8800, 8800}},
    {Tier::slow, "volume_past_2_32_elements", BlockedLayout::ndc1hwc0, {1, 62, 75, 1000, 1000}, DType::int8},
    {Tier::slow, "filters_past_2_31_elements", BlockedLayout::fractal_z, {16001, 16001, 3, 3}},
    {Tier::slow, "matrix_past_2_32_bytes", BlockedLayout::fractal_nz, {1, 34001, 34001}, DType::float32}};

// Where the plain tensor's element `i` lies in the blocked one.
Dims blocked_index(const LayoutCase& c, const Dims& i, int64_t c0) {
  switch (c.layout) {
    case BlockedLayout::nc1hwc0:
      return {i[0], i[1] / c0, i[2], i[3], i[1] % c0};
    case BlockedLayout::ndc1hwc0:
      return {i[0], i[2], i[1] / c0, i[3], i[4], i[1] % c0};
    case BlockedLayout::fractal_z:
      return {(i[1] / c0 * c.shape[2] + i[2]) * c.shape[3] + i[3], i[0] / 16, i[0] % 16, i[1] % c0};
    default:
      return {i[0], i[2] / c0, i[1] / 16, i[1] % 16, i[2] % c0};
  }
}

void expect_round_trip(const LayoutCase& c, const TensorDesc& plain_desc) {
  const Device device = plain_desc.device;
  ConstTensorView plain(nullptr, plain_desc);
  Memory plain_memory;
  const Bytes block = randomise(plain, plain_memory, 1, 1, 1);
  const TensorDesc desc = blocked_desc(plain, c.layout);
  const Memory blocked_memory(device, bytes_of(desc));
  const TensorView blocked(blocked_memory.data(), desc);
  const auto wrong_samples = [&](const std::function<double(const Dims&)>& read) {
    int wrong = 0;
    for (const Dims& at : reference::sample_indices(c.shape, kMostGpuSamples))
      wrong += read(at) != load_element(c.dtype, block.data(), offset_of(plain, at) % kPeriod) ? 1 : 0;
    return wrong;
  };
  const auto read_blocked = [&](const Dims& at) {
    return fetch_element(blocked, offset_of(blocked, blocked_index(c, at, c0_of(blocked))));
  };

  poison(device, blocked_memory.buffer());
  to_layout(plain, blocked, c.layout);
  EXPECT_EQ(wrong_samples(read_blocked), 0);
  EXPECT_EQ(fetch_element(blocked, blocked.elements() - 1), 0) << "the last element is padding";

  poison(device, plain_memory.buffer());
  from_layout(blocked, {plain_memory.data(), plain}, c.layout);
  EXPECT_EQ(wrong_samples([&](const Dims& at) { return fetch_element(plain, offset_of(plain, at)); }), 0);
}

}  // namespace

void add_layouts(Checks& checks, Device device) {
  for (const LayoutCase& c : kLayoutCases) {
    for (const Layout layout : {Layout::channels_first, Layout::channels_last}) {
      if (layout == Layout::channels_last && !holds_activations(c.layout)) continue;
      const TensorDesc plain = lay_out(c.dtype, c.shape, layout, device);
      checks.push_back({c.tier, cat("layout_", c.name, '_', name_of(layout)),
                        bytes_of(plain) + bytes_of(blocked_desc(plain, c.layout)),
                        [=] { expect_round_trip(c, plain); }});
    }
  }
}

}  // namespace tilefold::testing
