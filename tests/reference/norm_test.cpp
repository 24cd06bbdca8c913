// The norms' reference against PyTorch: torch.nn.functional.group_norm and its gradients, computed in float64.
#include "reference/norm.hpp"

#include <gtest/gtest.h>

namespace tilefold::testing {
namespace {

void expect_near(const std::vector<double>& found, const std::vector<double>& pytorchs) {
  ASSERT_EQ(found.size(), pytorchs.size());
  for (size_t i = 0; i < found.size(); ++i) EXPECT_NEAR(found[i], pytorchs[i], 1e-5) << i;
}

TEST(Reference, GroupNormAgreesWithPyTorch) {
  std::vector<double> x, dy, y(24), dx(24), dweight(4), dbias(4);
  for (int i = 0; i < 24; ++i) x.push_back(i * i % 7 - 2), dy.push_back(i * 5 % 11 - 4);
  const std::vector<double> weight{1, -2, 0.5, 3}, bias{0, 1, 2, -3};
  std::vector<float> statistics(8);
  NormProblem problem = make_norm_problem({DType::float64, {2, 4, 3}}, DType::float64, DType::float64, 2, 0.25F);
  const auto run = [&](const NormData& data) {
    std::get<0>(reference::norm_algorithm().plan(problem, {}))->run({data, nullptr, {}});
  };
  run({x.data(), nullptr, y.data(), statistics.data(), weight.data(), bias.data(), nullptr, nullptr});
  expect_near(y, {-1.244342, 2.244342,  2.825501, -2.619,    -1.151248e-18, -1.488684, 1.6825,   -7.191004,
                  -0.622171, -1.488684, 2.0635,   -2.619,    1.244342,      2.244342,  1.377829, -4.866513,
                  1.244342,  1,         2,        0.7330261, -0.622171,     3.488684,  1.688914, 0.7330261});
  problem.backward = true;
  run({x.data(), dy.data(), dx.data(), statistics.data(), weight.data(), nullptr, dweight.data(), dbias.data()});
  expect_near(dx, {-1.679193, -1.358072, 1.573163,  1.351937,  2.073903, -1.639053, 3.908326,  -1.155291,
                   1.752783,  0.8496314, 2.113938,  -7.792072, 1.575498, -3.743061, -1.605603, 7.285422,
                   0.3311555, -2.177599, -3.110855, 2.227774,  1.856478, 2.157529,  -3.291485, -1.505252});
  expect_near(dweight, {4.977368, -11.82125, 10.10869, 4.152515});
  expect_near(dbias, {1, 9, 6, 3});
}

}  // namespace
}  // namespace tilefold::testing
