// Streamed layers against the reference's result for the whole signal.
#include "tilefold/streamer.hpp"

#include "core/text.hpp"
#include "dispatch/backlog.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"

namespace tilefold::testing {
namespace {

Case streamable_case(uint64_t seed, int64_t longest = 60) {
  CaseSpace space;
  space.dtypes.push_back(DType::float64);
  space.longest = {longest, 1, 1};
  space.most_flops = 2e6;
  for (std::mt19937_64 random(seed);;) {
    Case c = random_case(random(), space);
    ConvOptions& o = c.options;
    const bool conv = c.op == Operator::conv;
    if (c.x.size() != 3 || !o.output_shape.empty() || (conv && o.stride[0] > 1 && o.auto_pad != AutoPad::none))
      continue;
    if (conv && o.stride[0] == 1 && seed % 2 == 0) o.upsample = {3};
    if (c.residual == Residual::in_place) c.residual = Residual::separate;
    return o.upsample.empty() && seed % 10 == 9 ? with_blocks(c, 0, 8) : c;
  }
}

// Hands out a signal in chunks.
template <class View>
struct Reader {
  View take(int64_t length) {
    View chunk = whole;
    chunk.shape[2] = std::min(length, left());
    chunk.data = const_cast<char*>(static_cast<const char*>(whole.data)) +
                 at * whole.strides[2] * static_cast<int64_t>(element_bytes(whole.dtype));
    at += chunk.shape[2];
    return chunk;
  }
  [[nodiscard]] int64_t left() const { return whole.shape[2] - at; }

  View whole;
  int64_t at = 0;
};

// Twice through one streamer. The residual comes in chunks of its own.
void check_streaming(const Case& c, Device device) {
  const Trial trial(c, device);
  const ConvTensors& t = trial.tensors();
  Streamer streamer(Layer(c.op, t, c.options));
  std::mt19937_64 random(c.seed);
  for (const int64_t longest : {device == kCpu ? 1 : 4, 20}) {
    trial.reset();
    Reader<ConstTensorView> x{t.x}, residual{t.residual.value_or(t.y)};
    Reader<TensorView> y{t.y};
    for (bool last = false; !last;) {
      last = x.left() < longest && random() % 2 == 0;
      const auto draw = [&] { return last ? INT64_MAX : static_cast<int64_t>(random() % (longest + 1)); };
      const ConstTensorView chunk = x.take(draw());
      const std::optional added = t.residual ? std::optional(residual.take(draw())) : std::nullopt;
      const TensorView out = y.take(streamer.output_desc(chunk, added, last).shape[2]);
      last ? streamer.flush(chunk, out, added) : streamer.push(chunk, out, added);
    }
    ASSERT_EQ(y.left(), 0) << c;
    ASSERT_TRUE(trial.verify());
  }
}

TEST(Streamer, ChunksOfAnyLengthGiveTheWholeResult) {
  for (uint64_t seed = 0; seed < 120; ++seed) ASSERT_NO_FATAL_FAILURE(check_streaming(streamable_case(seed), kCpu));
}

TEST(Streamer, ChunksOfAnyLengthGiveTheWholeResultOnCuda) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Case c = streamable_case(seed);
    if (seed > 1) c.options.algorithm = "general:cuda";
    ASSERT_NO_FATAL_FAILURE(check_streaming(c, kGpu));
  }
}

// One of the two signals arrives in long chunks, and the other in short ones.
void check_running_ahead(uint64_t seed, Device device) {
  Case c = streamable_case(seed, 900);
  c.residual = Residual::separate;
  const Trial trial(c, device);
  const ConvTensors& t = trial.tensors();
  Streamer streamer(Layer(c.op, t, c.options));
  std::mt19937_64 random(seed);
  for (const bool residual_leads : {true, false}) {
    trial.reset();
    Reader<ConstTensorView> x{t.x}, residual{t.residual.value()};
    Reader<TensorView> y{t.y};
    for (bool last = false; !last;) {
      last = x.left() == 0 && residual.left() == 0;
      const auto draw = [&](bool leads) { return static_cast<int64_t>(random() % (leads ? 300 : 24)); };
      const ConstTensorView chunk = x.take(draw(!residual_leads)), added = residual.take(draw(residual_leads));
      const TensorView out = y.take(streamer.output_desc(chunk, added, last).shape[2]);
      last ? streamer.flush(chunk, out, added) : streamer.push(chunk, out, added);
    }
    ASSERT_TRUE(trial.verify());
  }
}

TEST(Streamer, EitherSignalMayRunFarAhead) {
  for (uint64_t seed = 0; seed < 30; ++seed) ASSERT_NO_FATAL_FAILURE(check_running_ahead(seed, kCpu));
}

TEST(Streamer, EitherSignalMayRunFarAheadOnCuda) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_running_ahead(1, kGpu);
}

TEST(Streamer, CopiesEachPositionAFewTimesHoweverLongItWaits) {
  constexpr int64_t kCalls = 2000, kChunk = 16, kLength = kCalls * kChunk;
  const std::vector<float> signal(kLength);
  const auto chunk_of = [&](int64_t length) {
    return ConstTensorView(signal.data(), {DType::float32, {1, 1, length}});
  };
  // A lead at the start, and what each call adds and wants.
  for (const auto& [lead, added, wanted] : std::vector<std::array<int64_t, 3>>{
           {kLength, 0, kChunk}, {kLength, kChunk, kChunk}, {0, kChunk, 0}, {0, 2 * kChunk, kChunk}}) {
    Backlog backlog;
    for (int64_t call = 0; call < kCalls; ++call) {
      backlog.stage(chunk_of(call == 0 && lead > 0 ? lead : added), {call * wanted, (call + 1) * wanted}, {});
      backlog.commit();
    }
    EXPECT_LE(backlog.written(), 4 * backlog.length_with(0)) << lead << ' ' << added << ' ' << wanted;
  }
}

TEST(Streamer, ABadCallChangesNothing) {
  const Case c{.x = {2, 3, 20}, .w = {4, 3, 3}, .options = {.padding = {1}}, .residual = Residual::separate};
  const Trial trial(c);
  const ConvTensors& t = trial.tensors();
  Streamer streamer(Conv(t.w, t.bias, c.options));
  Reader<ConstTensorView> x{t.x}, residual{t.residual.value()};
  Reader<TensorView> y{t.y};
  streamer.push(x.take(8), y.take(7), residual.take(8));

  const ConstTensorView rest = x.take(12), added = residual.take(12);
  const TensorView out = y.take(13);
  ConstTensorView fewer = rest;
  fewer.shape[0] = 1;
  EXPECT_TRUE(refuses([&] { streamer.flush(fewer, out, added); }, "the signal's batch is 2"));
  EXPECT_TRUE(refuses([&] { streamer.flush(added, out, added); }, "x has shape (2, 4, 12), but needs (N, 3, length)"));
  EXPECT_TRUE(refuses([&] { streamer.flush(rest, out); }, "residual has a length of 8 in all, but needs"));
  EXPECT_TRUE(refuses([&] { streamer.push(rest, out, added); }, "this chunk gives a length of 12"));
  EXPECT_TRUE(refuses([&] { streamer.flush(rest, {nullptr, out}, added); }, "the output has a null address"));
  streamer.flush(rest, out, added);
  EXPECT_TRUE(trial.verify());

  streamer.push(x.take(0), y.take(0));
  EXPECT_TRUE(refuses([&] { streamer.push(x.take(0), y.take(0), added); }, "the signal's first chunk had none"));
}

}  // namespace
}  // namespace tilefold::testing
