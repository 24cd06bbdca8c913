// Packing behind a fingerprint: skipped while the tensors stay the same, and done again when one of them changes.
#include "cuda/conv/gate.hpp"
#include "cuda/support.hpp"

namespace tilefold::testing {
namespace {

TEST(CudaFingerprint, SamplesADenseTensorInWideUnitsAndNoGapOfASlice) {
  alignas(16) const std::array<char, 32> memory{};
  const cuda::Sampled dense = cuda::sampled(memory.data(), DType::float16, {{64, 72}, {1, 0}, {8, 1}, {9, 8}});
  EXPECT_EQ(std::tuple(dense.axes, dense.unit_bytes, dense.extent[0]), std::tuple(1, 16, 64U * 9));
  const cuda::Sampled slice = cuda::sampled(memory.data(), DType::float32, {{5, -24}, {3, 1}, {2, 3}});
  EXPECT_EQ(std::tuple(slice.axes, slice.unit_bytes, slice.extent[0], slice.extent[1], slice.stride_bytes[1]),
            std::tuple(2, 4, 6U, 5U, -96));
  EXPECT_EQ(cuda::sampled(memory.data() + 2, DType::float16, {{64, 1}}).unit_bytes, 2);
}

// A kernel's packed weights with their fingerprint.
class Gated {
 public:
  Gated(const Trial& trial, const Kernel& kernel)
      : trial_(trial),
        kernel_(kernel),
        packed_(kGpu, kernel.needs().packed_bytes, Edge::start),
        fingerprint_(kGpu, kFingerprintBytes, Edge::start) {
    std::memset(fingerprint_.host(), 0, kFingerprintBytes);
    fingerprint_.upload();
  }

  void enqueue(cuda::Handle stream) const {
    PackArgs args = pack_args(trial_.tensors(), packed_.buffer().data, {.stream = stream});
    args.fingerprint = fingerprint_.buffer().data;
    kernel_.pack(args);
  }

  [[nodiscard]] std::string bytes() const {
    EXPECT_TRUE(packed_.download() && fingerprint_.download());
    return {packed_.host(), packed_.buffer().bytes};
  }

  [[nodiscard]] std::string packed() const {
    enqueue(nullptr);
    return bytes();
  }

  [[nodiscard]] std::string packed_without_fingerprint() const {
    const GuardedBytes plain(kGpu, packed_.buffer().bytes, Edge::start);
    kernel_.pack(pack_args(trial_.tensors(), plain.buffer().data, {}));
    EXPECT_TRUE(plain.download());
    return {plain.host(), plain.buffer().bytes};
  }

  void overwrite(char byte) const {
    std::memset(packed_.host(), byte, packed_.buffer().bytes);
    packed_.upload();
  }

 private:
  const Trial& trial_;
  const Kernel& kernel_;
  GuardedBytes packed_, fingerprint_;
};

// Flips a bit of each element of a tensor of one axis, which lies on the GPU.
void disturb(const ConstTensorView& tensor) {
  for (int64_t i = 0; i < tensor.elements(); ++i) {
    const int64_t stride = tensor.shape.empty() ? 0 : tensor.strides[0];
    char* at = const_cast<char*>(static_cast<const char*>(tensor.data)) +
               i * stride * static_cast<int64_t>(element_bytes(tensor.dtype));
    char byte = 0;
    cuda::copy_and_wait(0, &byte, at, 1);
    byte ^= 1;
    cuda::copy_and_wait(0, at, &byte, 1);
  }
}

TEST(CudaFingerprint, PacksWhenAndOnlyWhenATensorChanges) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_suitable_cases(tensor_core_space(), 0, [](const Case& c, uint64_t seed) {
    const char* name =
        std::array{halo_name(this_gpu()), "tiled:mma", "direct:cuda", "general:cuda", "col2im:mma"}[seed / 7 % 5];
    if (!kernel_of(name, problem_of(c), this_gpu())) return false;
    SCOPED_TRACE(cat(name, c));
    const Trial trial(c, kGpu);
    const ConvTensors& t = trial.tensors();
    const auto kernel = kernel_of(name, make_problem(c.op, t, c.options), this_gpu());
    if (!kernel) return false;
    const Gated gated(trial, *kernel);
    EXPECT_TRUE(gated.packed() == gated.packed_without_fingerprint());
    for (const auto& tensor : {t.bias, t.w_scale, t.w_zero_point}) {
      if (tensor) disturb(*tensor);
      EXPECT_TRUE(gated.packed() == gated.packed_without_fingerprint());
    }
    // One weight in 20 is not 0, and then those change sign or size.
    for (const double value : {1.0, 2.0, element_bytes(c.dtype) == 1 ? 3.0 : -2.0}) {
      trial.w().fill([&, random = std::mt19937(1)]() mutable { return random() % 20 == 0 ? value : 0; });
      EXPECT_TRUE(gated.packed() == gated.packed_without_fingerprint());
    }
    gated.overwrite('x');
    EXPECT_EQ(gated.packed().find_first_not_of('x'), std::string::npos);
    return true;
  });
}

TEST(CudaFingerprint, WeightsInFp8GetNewScales) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const Case c{
      .x = {1, 128, 40, 40}, .w = {128, 128, 3, 3}, .options = {.precision = Precision::fp8}, .dtype = DType::float16};
  const Trial trial(c, kGpu);
  const auto kernel = kernel_of("halo:fp8", make_problem(c.op, trial.tensors(), c.options), this_gpu());
  if (!kernel) GTEST_SKIP() << "this GPU has no fp8, or would not gain by it";
  const Gated gated(trial, *kernel);
  for (const double value : {1.0, 1000.0}) {
    trial.w().fill([&] { return value; });
    EXPECT_TRUE(gated.packed() == gated.packed_without_fingerprint());
  }
}

TEST(CudaFingerprint, ServesGraphsAndManyStreams) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const Case c{.x = {1, 256, 7, 7}, .w = {256, 256, 3, 3}, .dtype = DType::float16};
  const Trial trial(c, kGpu);
  const auto kernel = kernel_of("tiled:mma", make_problem(c.op, trial.tensors(), c.options), this_gpu());
  const Gated gated(trial, *kernel);
  cuda::time_graph(
      0, [&](cuda::Handle stream) { gated.enqueue(stream); }, 3);
  EXPECT_TRUE(gated.bytes() == gated.packed_without_fingerprint());
  for (const double value : {1.0, 2.0, 3.0}) {
    trial.w().fill([&] { return value; });
    side_by_side(8, [&](uint64_t) {
      const cuda::Stream stream(0);
      for (int i = 0; i < 4; ++i) gated.enqueue(stream.handle());
      stream.wait();
    });
    EXPECT_TRUE(gated.bytes() == gated.packed_without_fingerprint());
  }
}

}  // namespace
}  // namespace tilefold::testing
