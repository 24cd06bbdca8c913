// How a layer's taps are covered by Winograd's F(outputs, taps), one axis at a time.
//
// The taps of a phase are dealt into pieces: runs that read consecutive inputs of one lattice. A long kernel gives
// several pieces, a stride one for each remainder. Each piece has its own input transform, but all meet in the same
// products as further input channels, so the output is transformed once. A piece that is one tap short has no product
// at the point at infinity. With one output per tile an axis is not transformed, and each tap is a piece.
//
// Dilation spaces a tile's outputs `gap` apart, and `gap` such tiles interleave.
#pragma once

#include <vector>

#include "cpu/microkernels/contract.hpp"
#include "cpu/tile/lowering.hpp"
#include "cpu/tile/packing.hpp"

namespace tilefold::cpu::winograd {

/// The pieces of one phase along one axis.
struct Cover {
  Cover(int64_t tap_count, int64_t in_step, int outputs, int most_taps);

  struct Piece {
    int64_t first_tap;  ///< in the phase's list; the others follow `tap_step` apart
    int taps;
  };
  [[nodiscard]] Piece piece(int64_t index) const;
  /// The (piece, point) pairs that have a product.
  [[nodiscard]] int64_t terms() const { return tap_count + pieces * (outputs - 1); }
  /// The variance of the errors that this tap of a piece causes in one half of the outputs, at worst, relative to the
  /// mean.
  [[nodiscard]] double worst_gain(int half, int64_t tap) const;

  int64_t tap_count, tap_step;
  int64_t pieces;
  int outputs;
  int taps;  ///< of the longest piece
  int points;
};

struct Scheme {
  struct Axis {
    int outputs = 1;
    int64_t gap = 1;    ///< between a tile's positions
    int64_t tiles = 0;  ///< for each remainder by the gap
  };

  /// `outputs` is lowered to 1 on the axes that cannot be transformed.
  Scheme(const Problem& problem, const Lowering& lowering, std::array<int, kAxes> outputs, int most_taps);

  [[nodiscard]] std::array<Cover, kAxes> covers(const Unit& unit, const Product& product) const;
  /// The relative error to expect, when the products' sums run in blocks of `depth` terms.
  [[nodiscard]] double expected_error(int64_t depth) const;

  const Lowering* lowering;
  int64_t in_channels;
  int most_taps;
  std::array<Axis, kAxes> axes;
};

/// Whether the taps along this axis can be covered by pieces of more than one.
bool can_transform(const Problem& problem, int axis);

/// One product of the lowering, as a matrix product per point. Each sums over (piece, input channel).
struct PointProducts {
  PointProducts(const Scheme& scheme, const Unit& unit, const Product& product);

  [[nodiscard]] Index3 point_counts() const { return {covers[0].points, covers[1].points, covers[2].points}; }
  [[nodiscard]] Index3 piece_counts() const { return {covers[0].pieces, covers[1].pieces, covers[2].pieces}; }
  [[nodiscard]] int64_t point_count() const { return std::ssize(first_term) - 1; }
  [[nodiscard]] int64_t piece_count() const { return covers[0].pieces * covers[1].pieces * covers[2].pieces; }
  /// In integers, each transform of four points leaves its results doubled.
  [[nodiscard]] int doublings() const { return static_cast<int>(std::ranges::count(covers, 4, &Cover::points)); }

  std::array<Cover, kAxes> covers;
  std::vector<int64_t> first_term;  ///< for each point, and the end: where its part of `pieces` starts
  std::vector<int64_t> pieces;      ///< those that reach each point, rising
};

}  // namespace tilefold::cpu::winograd
