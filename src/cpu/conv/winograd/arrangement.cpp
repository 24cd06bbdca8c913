// The tables and the scratch memory of a Winograd kernel.
#include <utility>

#include "cpu/conv/winograd/guard.hpp"
#include "cpu/conv/winograd/task.hpp"

namespace tilefold::cpu::winograd {
namespace {

void list_steps(const Arithmetic& arithmetic, const Tiling& tiling, const PointProducts& product, Tables& tables) {
  tables.steps.reserve(product.piece_count() * arithmetic.problem.in_channels);
  tables.first_step.reserve(product.point_count());
  const auto pieces_of = [&](int64_t point) {
    return std::span(product.pieces.data() + product.first_term[point],
                     product.pieces.data() + product.first_term[point + 1]);
  };
  std::vector<int64_t> distinct;
  for (int64_t point = 0; point < product.point_count(); ++point) {
    const auto same =
        std::ranges::find_if(distinct, [&](int64_t p) { return std::ranges::equal(pieces_of(p), pieces_of(point)); });
    tables.first_step.push_back(same != distinct.end() ? tables.first_step[*same] : std::ssize(tables.steps));
    if (same != distinct.end()) continue;
    distinct.push_back(point);
    for (const int64_t piece : pieces_of(point)) {
      for (int64_t in = 0; in < arithmetic.problem.in_channels; ++in)
        tables.steps.push_back((piece * tiling.piece_pitch + in) * arithmetic.dot.offset_unit);
    }
  }
}

void list_taps(const Tiling& tiling, const PointProducts& product, Tables& tables) {
  const auto& covers = product.covers;
  tables.taps.resize(covers[0].tap_count * covers[1].tap_count * covers[2].tap_count);
  tables.tap_gains.resize(tables.taps.size() * kCorners);
  int64_t start = 0;
  for_each_index(product.piece_counts(), [&](const Index3& index) {
    const std::array pieces{covers[0].piece(index[0]), covers[1].piece(index[1]), covers[2].piece(index[2])};
    for_each_index({pieces[0].taps, pieces[1].taps, pieces[2].taps}, [&](const Index3& at) {
      int64_t tap = 0, point = 0;
      for (int i = 0; i < kAxes; ++i) {
        tap = tap * covers[i].tap_count + pieces[i].first_tap + at[i] * covers[i].tap_step;
        point = point * covers[i].points + at[i];
      }
      tables.taps[tap] = start + point * tables.plane;
      for (int corner = 0; corner < kCorners; ++corner) {
        double gain = 1;
        for (int i = 0; i < kAxes; ++i) gain *= covers[i].worst_gain(corner >> i & 1, at[i]);
        tables.tap_gains[tap * kCorners + corner] = static_cast<float>(gain);
      }
    });
    start += tiling.piece_pitch;
  });
}

// Phases that read the same inputs share one verdict of the Guard, so a position counts if any of them has it in y.
Positions wanted_positions(const LoweredAxis& axis, int64_t extent, const std::vector<Tap>& taps) {
  Positions wanted{axis.positions, 0};
  for (const Phase& phase : axis.phases) {
    if (phase.taps.size() != taps.size() || phase.taps[0].offset != taps[0].offset) continue;
    wanted.first = std::min(wanted.first, ceil_div(-phase.first_output, axis.out_step));
    wanted.end = std::max(wanted.end, ceil_div(extent - phase.first_output, axis.out_step));
  }
  return wanted;
}

}  // namespace

Arrangement::Arrangement(const Arithmetic& arithmetic, Tiling given, int64_t tiles)
    : arithmetic(arithmetic),
      problem(arithmetic.problem),
      isa(arithmetic.isa),
      dot(arithmetic.dot),
      tiling(std::move(given)),
      lowering(*tiling.lowering),
      layout(arithmetic, tiling.scheme, tiling.blocks, tiling.late),
      row_floats(odd_lines(tiling.row_pixels(tiling.strip_bundles) * tiling.chunks.size)) {
  for (const Unit& unit : lowering.units) {
    for (const Product& product : lowering.products_of(unit)) {
      const PointProducts& points = layout.products[tables.size()];
      Tables& own = tables.emplace_back();
      own.tile_pitch = spread_pitch(points.piece_count() * tiling.piece_pitch);
      own.plane = odd_lines(tiles * own.tile_pitch);
      list_steps(arithmetic, tiling, points, own);
      list_taps(tiling, points, own);
      for (int i = 0; i < kAxes; ++i)
        own.wanted[i] = wanted_positions(lowering.axes[i], problem.axes[i].out, lowering.taps_of(unit, product, i));
      const std::vector<Tap>& taps = lowering.taps_of(unit, product, 2);
      for (const Tap& tap : taps)
        own.x_taps.push_back((tap.offset - taps[0].offset) / tiling.scheme.axes[2].gap * tiling.interleaved);
    }
  }
  const int64_t slack = tiling.most_points * 2 * odd_lines(1);
  const int64_t positions = tiling.strip_bundles * tiling.interleaved * tiling.scheme.axes[2].outputs;
  lines = scratch.add<const char*>(LineQueue::kCapacity);
  plane_lines = scratch.add<const char*>(LineQueue::kCapacity);
  staged = scratch.add<float>(
      std::max(tiling.staged_rows * row_floats, positions * lowering.units[0].phases * tiling.blocks.size));
  inputs = scratch.add<float>(tiles * tiling.input_floats + slack);
  sums = scratch.add<float>(tiles * tiling.sum_floats + slack);
  rows = scratch.add<int64_t>(tiles);
  plain = scratch.add<bool>(tiles / tiling.interleaved);
  if (arithmetic.exact) return;
  late_weights = scratch.add<float>(tiling.late_floats);
  peaks = scratch.add<Peak>(Guard::scratch_peaks(tiling));
  plain_rows = scratch.add<int64_t>(2 * kPlainRows + kPlainDepth);
  plain_sums = scratch.add<float>(kPlainRows * kWidestPanel);
}

}  // namespace tilefold::cpu::winograd
