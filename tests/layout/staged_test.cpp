// The staged algorithm's counts against the moves that it makes, as its microkernels see them.
#include "cpu/staged/staged.hpp"

#include "core/views.hpp"
#include "cpu/harness.hpp"
#include "cpu/staged/staged_tiling.hpp"

namespace tilefold::testing {
namespace {

// The lowest and the highest address that some moves touch.
struct Span {
  void add(const float* first, int64_t last_offset) {
    begin = std::min(begin, reinterpret_cast<intptr_t>(first));
    end = std::max(end, reinterpret_cast<intptr_t>(first + last_offset + 1));
  }
  [[nodiscard]] int64_t bytes() const { return end == 0 ? 0 : end - begin; }
  intptr_t begin = std::numeric_limits<intptr_t>::max(), end = 0;
};

struct Meter {
  const cpu::Microkernels* isa;
  ConstTensorView x;
  cpu::StagedTraffic traffic{};
  Span input{}, accumulator{};
} meter;

double bytes_of(DType dtype, int64_t elements) { return static_cast<double>(elements * element_bytes(dtype)); }

cpu::Microkernels metered(const cpu::Microkernels& isa) {
  cpu::Microkernels table = isa;
  table.load = [](const cpu::LoadArgs& a) {
    const ByteRange range = byte_range(meter.x);
    const auto from = reinterpret_cast<intptr_t>(a.source) - reinterpret_cast<intptr_t>(meter.x.data);
    const bool is_x = from >= range.begin && from < range.end, is_bias = !is_x && a.source_steps.pixel == 0;
    cpu::StagedTraffic& t = meter.traffic;
    (is_x ? t.x : is_bias ? t.bias : t.weights) += bytes_of(a.dtype, a.channels * (is_bias ? 1 : a.pixels));
    (is_bias ? meter.accumulator : meter.input).add(a.tile, (a.pixels - 1) * a.tile_steps.pixel + a.channels - 1);
    meter.isa->load(a);
  };
  table.dot.multiply_panel = [](const cpu::ProductArgs& a) {
    meter.traffic.sums += bytes_of(DType::float32, a.row_count * a.columns);
    meter.input.add(static_cast<const float*>(a.a),
                    *std::max_element(a.rows, a.rows + a.row_count) + *std::max_element(a.steps, a.steps + a.depth));
    meter.input.add(static_cast<const float*>(a.b), a.depth * meter.isa->lanes - 1);
    meter.accumulator.add(static_cast<const float*>(a.c), (a.row_count - 1) * a.c_step + meter.isa->lanes - 1);
    meter.isa->dot.multiply_panel(a);
  };
  table.store = [](const cpu::StoreArgs& a) {
    meter.traffic.y += bytes_of(a.dtype, a.pixels * a.channels);
    if (a.residual != nullptr) meter.traffic.residual += bytes_of(a.dtype, a.pixels * a.channels);
    meter.isa->store(a);
  };
  return table;
}

TEST(Staged, CountsItsMovesAndKeepsWithinItsBuffers) {
  const uint64_t seeds = std::max<uint64_t>(seed_count(200, 10), 10);  // fewer have no tiling in parts
  const auto isas = cpu::supported_isas();
  uint64_t ran = 0, in_parts = 0;
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    const Case c = random_case(seed, {.most_flops = 3e6, .blocks = {0, 0, 5, 16}});
    const Trial trial(c);
    const Problem problem = make_problem(c.op, trial.tensors(), c.options);
    const StagedBuffers buffers{int64_t{1500} << seed % 7, int64_t{100} << seed % 11};
    const cpu::Microkernels& isa = *isas[seed % isas.size()];
    const cpu::Microkernels table = metered(isa);
    const Offer offer = cpu::plan_staged(problem, table, {.buffers = buffers});
    if (offer.index() != 0) continue;
    const Kernel& kernel = *std::get<0>(offer);
    const auto tiling = std::get<0>(cpu::fit_tiles(problem, {problem, PhaseForm::aligned, 1, false}, buffers));

    const GuardedBytes packed(kCpu, kernel.needs().packed_bytes, Edge::start);
    const GuardedBytes workspace(kCpu, kernel.needs().workspace_bytes, Edge::start);
    PretendThreads thread(1);
    const ConvTensors& t = trial.tensors();
    meter = {&isa, t.x};
    kernel.pack(pack_args(t, packed.host(), {&thread}));
    meter = {&isa, t.x};
    kernel.run(
        {t.x.data, packed.host(), t.residual ? t.residual->data : nullptr, t.y.data, workspace.host(), {&thread}});
    EXPECT_TRUE(trial.verify(2000));
    EXPECT_TRUE(workspace.download());
    cpu::StagedTiling seen = tiling;
    seen.traffic = meter.traffic;
    EXPECT_EQ(kernel.needs().detail, cat(isa.name, ", ", seen.describe(problem))) << c;
    EXPECT_LE(meter.input.bytes(), tiling.input_bytes()) << c;
    EXPECT_LE(meter.accumulator.bytes(), tiling.accumulator_bytes()) << c;
    EXPECT_LE(tiling.input_bytes(), buffers.input_bytes) << c;
    EXPECT_LE(tiling.accumulator_bytes(), buffers.accumulator_bytes) << c;
    ++ran;
    in_parts += tiling.ins.count() > 1;
  }
  EXPECT_GT(ran, seeds / 2);
  EXPECT_GT(in_parts, seeds / 20);
}

TEST(Staged, MovesTheLeastPossibleWhereAllFits) {
  Case c{.x = {1, 16, 12, 12}, .w = {32, 16, 3, 3}, .options = {.padding = {1}, .algorithm = "staged"}};
  const std::string detail = Plan(c.op, describe(c), c.options).info().detail;
  EXPECT_NE(detail.find("9216 x, 18432 weights"), std::string::npos) << detail;
  EXPECT_NE(detail.find("18432 y; through memory: 46208, 1.00 times"), std::string::npos) << detail;
}

}  // namespace
}  // namespace tilefold::testing
