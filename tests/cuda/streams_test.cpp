// The operators on a GPU as a host program uses them: captured in graphs, chained, and from several threads.
#include "cuda/support.hpp"
#include "tilefold/conv.hpp"

namespace tilefold::testing {
namespace {

// Channels-first and small, so that it takes a workspace and more than one launch.
const Case kCase{.x = {1, 256, 7, 7},
                 .w = {96, 256, 3, 3},
                 .options = {.padding = {1}},
                 .dtype = DType::float16,
                 .x_layout = Layout::channels_first,
                 .y_layout = Layout::channels_first};

TEST(CudaStreams, AFirstCallCanBeCaptured) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const Trial trial(kCase, kGpu);
  const ConvTensors& t = trial.tensors();
  cuda::time_graph(
      0, [&](cuda::Handle stream) { conv(t, kCase.options, {.stream = stream}); }, 1);
  EXPECT_TRUE(trial.verify());

  const Conv layer(t.w, t.bias, kCase.options);
  trial.reset();
  cuda::time_graph(
      0, [&](cuda::Handle stream) { layer.run(t.x, t.y, {}, {.stream = stream}); }, 1);
  EXPECT_TRUE(trial.verify());
}

TEST(CudaStreams, OneLayerRunsOnManyStreamsAtOnce) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const Trial first(kCase, kGpu);
  const Conv layer(first.tensors().w, first.tensors().bias, kCase.options);
  side_by_side(8, [&](uint64_t) {
    const Trial trial(kCase, kGpu);
    const cuda::Stream stream(0);
    for (int i = 0; i < 20; ++i) layer.run(trial.tensors().x, trial.tensors().y, {}, {.stream = stream.handle()});
    stream.wait();
    EXPECT_TRUE(trial.verify());
  });
}

// A null stream means that of the current context, be it a green one or, as here, one that the caller has made.
TEST(CudaStreams, ACallRunsInTheCallersOwnContext) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  ASSERT_TRUE(passes(kCase, kGpu));
  void* library = open_library("libcuda.so.1");
  const auto create =
      reinterpret_cast<cuda::Result (*)(cuda::Handle*, unsigned, int)>(find_symbol(library, "cuCtxCreate_v2"));
  const auto destroy = reinterpret_cast<cuda::Result (*)(cuda::Handle)>(find_symbol(library, "cuCtxDestroy_v2"));
  cuda::Handle own = nullptr, current = nullptr;
  ASSERT_EQ(create(&own, 0, cuda::device_info(0).handle), 0);
  {
    const cuda::DeviceScope scope(0);
    cuda::driver().current_context(&current);
  }
  EXPECT_EQ(current, own);
  EXPECT_TRUE(passes(kCase, kGpu));
  EXPECT_EQ(destroy(own), 0);
  EXPECT_TRUE(passes(kCase, kGpu));
}

// A kernel may start before the one ahead has ended. Here each reads what that one writes, and overwrites what it
// reads.
TEST(CudaStreams, ChainedCallsSeeEachOthersResults) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  for (const char* algorithm : {"", "tiled:mma", "direct:cuda"}) {
    const Case c{.x = {2, 8, 150, 150},
                 .w = {8, 8, 3, 3},
                 .options = {.padding = {1}, .activation = {ActivationKind::tanh}, .algorithm = algorithm},
                 .dtype = DType::float16};
    const auto chain = [&](bool waiting) {
      const Trial trial(c, kGpu);
      const cuda::Stream stream(0);
      std::array views{trial.x().view(), trial.y().view()};
      for (int i = 0; i < 31; ++i, std::swap(views[0], views[1])) {
        conv({views[0], trial.tensors().w, views[1], trial.tensors().bias}, c.options, {.stream = stream.handle()});
        if (waiting || i == 30) stream.wait();
      }
      EXPECT_TRUE(trial.y().fetch());
      return trial.y().values();
    };
    EXPECT_TRUE(chain(true) == chain(false)) << algorithm;
  }
}

}  // namespace
}  // namespace tilefold::testing
