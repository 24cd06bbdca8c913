// Doubles the size of an image by bilinear interpolation, written as a transposed convolution.
#include <cstdio>
#include <tilefold/tilefold.hpp>
#include <vector>

int main() {
  using namespace tilefold;

  std::vector<float> weights;
  for (const float row : {0.25F, 0.75F, 0.75F, 0.25F}) {
    for (const float column : {0.25F, 0.75F, 0.75F, 0.25F}) weights.push_back(row * column);
  }
  const ConvTranspose upsample({weights.data(), {DType::float32, {1, 1, 4, 4}}}, {}, {.stride = {2}, .padding = {1}});

  const std::vector<float> image{16, 32, 48, 64};
  const TensorDesc x(DType::float32, {1, 1, 2, 2});
  const TensorDesc y = upsample.output_desc(x);
  std::vector<float> result(y.elements());
  upsample.run({image.data(), x}, {result.data(), y});

  for (int64_t i = 0; i < y.elements(); ++i) std::printf("%.0f%c", result[i], (i + 1) % y.shape[3] == 0 ? '\n' : ' ');
}
