// Users pin algorithms by name, so a name that was released stays. Names may be added here, but never removed.
#include <gtest/gtest.h>

#include <algorithm>

#include "dispatch/backends.hpp"

namespace tilefold::testing {
namespace {

template <class Entry>
void expect_listed(std::span<const Entry> algorithms, const std::string& names) {
  std::istringstream words(names);
  for (std::string name; words >> name;) EXPECT_EQ(std::ranges::count(algorithms, name, &Entry::name), 1) << name;
}

TEST(AlgorithmNames, ThatWereReleasedAreStillListed) {
  expect_listed(algorithms_for(DeviceKind::cpu),
                "depthwise tapwise planar winograd:2 winograd:3 winograd:4 winograd:5 winograd:6 pointwise col2im "
                "direct im2col:panel:48 im2col:panel:192 staged depthwise:int8 planar:int8 winograd:2:int8 "
                "winograd:3:int8 direct:int8 im2col:int8 reference");
  expect_listed(
      algorithms_for(DeviceKind::cuda),
      "halo:wgmma halo:mma halo:fp8 col2im:mma col2im:fma banded:mma direct:cuda tiled:mma tiled:fma general:cuda");
  expect_listed(algorithms_for<WeightGradientKernel>(DeviceKind::cpu),
                "wgrad:depthwise wgrad:planar wgrad:winograd wgrad:mirrored wgrad:direct wgrad:reference");
  expect_listed(algorithms_for<WeightGradientKernel>(DeviceKind::cuda),
                "wgrad:wgmma wgrad:mma wgrad:direct wgrad:tiled wgrad:general");
  expect_listed(algorithms_for<CarafeKernel>(DeviceKind::cpu), "tiled reference");
  expect_listed(algorithms_for<CarafeKernel>(DeviceKind::cuda), "mma:cuda fma:cuda general:cuda");
  expect_listed(algorithms_for<NormKernel>(DeviceKind::cpu), "reference");
  expect_listed(algorithms_for<NormKernel>(DeviceKind::cuda), "rows:cuda");
}

}  // namespace
}  // namespace tilefold::testing
