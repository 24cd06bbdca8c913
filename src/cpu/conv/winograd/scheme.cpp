#include "cpu/conv/winograd/scheme.hpp"

#include <cmath>
#include <numeric>

#include "cpu/conv/winograd/error.hpp"
#include "cpu/conv/winograd/matrices.hpp"
#include "cpu/runtime/grid.hpp"

namespace tilefold::cpu::winograd {
namespace {

struct Gains {
  double mean;
  double worst[2][kMostTaps];  // of each tap, over the first and the second half of the outputs
};

constexpr auto kVarianceGains = []() {
  std::array<std::array<Gains, kMostTaps + 1>, kMostOutputs + 1> table{};
  for (int outputs = 1; outputs <= kMostOutputs; ++outputs) {
    for (int taps = 1; taps <= kMostTaps && outputs + taps - 1 <= kMostPoints; ++taps) {
      Gains& gains = table[outputs][taps];
      gains.mean = error_variance_gain(outputs, taps);
      const Matrix all = error_variance_gains(outputs, taps);
      for (int half = 0; half < 2; ++half) {
        for (int i = 0; i < (outputs + 1) / 2 * taps; ++i) {
          double& worst = gains.worst[half][i % taps];
          worst = std::max(worst, all.at[half * (outputs / 2) + i / taps][i % taps]);
        }
      }
    }
  }
  return table;
}();

}  // namespace

// Every remainder by the stride is cut into the same number of pieces, so no two pieces differ by more than one tap.
Cover::Cover(int64_t tap_count, int64_t in_step, int outputs, int most_taps)
    : tap_count(tap_count), tap_step(outputs == 1 ? 1 : std::min(in_step, tap_count)), outputs(outputs) {
  const int64_t longest = ceil_div(tap_count, tap_step);
  const int64_t cuts = ceil_div(longest, outputs == 1 ? 1 : std::min(most_taps, kMostPoints + 1 - outputs));
  pieces = cuts * tap_step;
  taps = static_cast<int>(ceil_div(longest, cuts));
  points = outputs + taps - 1;
}

Cover::Piece Cover::piece(int64_t index) const {
  const int64_t remainder = index % tap_step, cut = index / tap_step, cuts = pieces / tap_step;
  const int64_t length = ceil_div(tap_count - remainder, tap_step), first = share_start(length, cuts, cut);
  return {remainder + first * tap_step, static_cast<int>(share_start(length, cuts, cut + 1) - first)};
}

double Cover::worst_gain(int half, int64_t tap) const {
  const Gains& gains = kVarianceGains[outputs][taps];
  return gains.worst[half][tap] / gains.mean;
}

bool can_transform(const Problem& problem, int axis) {
  const tilefold::Axis& a = problem.axes[axis];
  if (problem.transposed) return a.kernel > a.stride / std::gcd(a.stride, a.dilation);
  return a.kernel > a.stride && (a.stride == 1 || a.dilation == 1);
}

Scheme::Scheme(const Problem& problem, const Lowering& lowering, std::array<int, kAxes> outputs, int most_taps)
    : lowering(&lowering), in_channels(problem.in_channels), most_taps(most_taps) {
  for (int i = 0; i < kAxes; ++i) {
    const tilefold::Axis& given = problem.axes[i];
    Axis& axis = axes[i];
    axis.outputs = can_transform(problem, i) ? outputs[i] : 1;
    if (axis.outputs > 1) axis.gap = given.dilation / std::gcd(given.stride, given.dilation);
    axis.tiles = ceil_div(lowering.axes[i].positions, axis.gap * axis.outputs);
  }
}

std::array<Cover, kAxes> Scheme::covers(const Unit& unit, const Product& product) const {
  const auto cover = [&](int i) {
    return Cover(std::ssize(lowering->taps_of(unit, product, i)), lowering->axes[i].in_step, axes[i].outputs,
                 most_taps);
  };
  return {cover(0), cover(1), cover(2)};
}

double Scheme::expected_error(int64_t depth) const {
  double worst = 0;
  for (const Unit& unit : lowering->units) {
    for (const Product& product : lowering->products_of(unit)) {
      double gain = 1, terms = real(in_channels);
      for (const Cover& cover : covers(unit, product)) {
        gain *= kVarianceGains[cover.outputs][cover.taps].mean;
        terms *= real(cover.pieces);
      }
      const double blocks = std::ceil(terms / real(depth));
      worst = std::max(worst, winograd::expected_error(gain, terms / blocks, blocks));
    }
  }
  return worst;
}

PointProducts::PointProducts(const Scheme& scheme, const Unit& unit, const Product& product)
    : covers(scheme.covers(unit, product)) {
  std::vector<unsigned> short_axes;
  for_each_index(piece_counts(), [&](const Index3& piece) {
    short_axes.push_back(0);
    for (int i = 0; i < kAxes; ++i) short_axes.back() |= covers[i].piece(piece[i]).taps < covers[i].taps ? 1U << i : 0;
  });
  for_each_index(point_counts(), [&](const Index3& point) {
    first_term.push_back(std::ssize(pieces));
    unsigned infinite_axes = 0;
    for (int i = 0; i < kAxes; ++i) infinite_axes |= point[i] == covers[i].points - 1 ? 1U << i : 0;
    for (int64_t piece = 0; piece < piece_count(); ++piece) {
      if ((short_axes[piece] & infinite_axes) == 0) pieces.push_back(piece);
    }
  });
  first_term.push_back(std::ssize(pieces));
}

}  // namespace tilefold::cpu::winograd
