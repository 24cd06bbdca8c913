// Plugs OpenBLAS into the im2col algorithm, and holds its result against the default algorithm's.
#include <cblas.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <tilefold/gemm.hpp>
#include <tilefold/tilefold.hpp>
#include <vector>

namespace {

// sgemm packs its operands itself, so this asks for neither to be packed.
class OpenBlas final : public tilefold::Gemm {
 public:
  void multiply(int64_t m, int64_t n, int64_t k, const float* a, const float* b, float* c) const noexcept override {
    const auto rows = static_cast<blasint>(m), columns = static_cast<blasint>(n), depth = static_cast<blasint>(k);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, rows, columns, depth, 1, a, depth, b, columns, 1, c,
                columns);
  }
};

std::vector<float> noise(const tilefold::TensorDesc& desc) {
  std::vector<float> values(desc.elements());
  std::mt19937 random(values.size());
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random); });
  return values;
}

}  // namespace

int main() {
  using namespace tilefold;

  openblas_set_num_threads(1);  // tilefold's threads each call sgemm on a tile of their own
  register_gemm("openblas", std::make_shared<OpenBlas>());

  const TensorDesc x(DType::float32, {1, 64, 56, 56}, MemoryFormat::channels_last), w(DType::float32, {96, 64, 3, 3});
  const std::vector<float> image = noise(x), weights = noise(w);
  const auto convolve = [&](const char* algorithm) {
    const Conv layer({weights.data(), w}, {}, {.padding = {1}, .algorithm = algorithm});
    const TensorDesc y = layer.output_desc(x);
    std::vector<float> result(y.elements());
    layer.run({image.data(), x}, {result.data(), y});
    return result;
  };
  const std::vector<float> plugged = convolve("im2col:openblas:192"), usual = convolve("");

  double differences = 0, squares = 0;
  for (size_t i = 0; i < usual.size(); ++i) {
    differences += std::pow(plugged[i] - usual[i], 2);
    squares += std::pow(usual[i], 2);
  }
  const double error = std::sqrt(differences / squares);
  std::printf("im2col:openblas:192 differs from the default algorithm by %.1e\n", error);
  return error <= 1e-5 ? 0 : 1;
}
