// Indices as formulas of a box's coordinates, kept simple by their ranges.
//
// A view turns coordinates into a flat offset and back. Nearly always the divisions that this takes cancel, and what is
// left is a stride for each axis. That is how a chain of permutes, reshapes and slices costs nothing.
#pragma once

#include "graph/pass.hpp"

namespace tilefold::graph {

/// A constant plus multiples of the indexer's atoms, in the order of those.
struct Linear {
  std::vector<Term> terms{};
  int64_t constant = 0;
  bool operator==(const Linear&) const = default;
};

/// An index for each axis of a node.
using Position = std::vector<Linear>;

Linear operator+(const Linear& a, const Linear& b);
Linear operator*(Linear a, int64_t factor);
inline Linear operator+(Linear a, int64_t constant) {
  a.constant += constant;
  return a;
}

class Indexer {
 public:
  /// A guard that always holds is kNone.
  static constexpr int kNever = -2;

  /// For a box as in `Pass`.
  Indexer(const Dims& extents, int outer_axes);

  [[nodiscard]] Linear coordinate(int axis) const;
  /// These two round down.
  Linear divide(const Linear& x, int64_t divisor);
  Linear modulo(const Linear& x, int64_t divisor);
  /// x brought into [0, extent) by the edge's rule. For `Edge::fill`, it is only taken to be there.
  Linear confine(const Linear& x, int64_t extent, Edge edge);
  /// The guard that holds where `guard` does and x is in [0, extent).
  int inside(const Linear& x, int64_t extent, int guard);

  /// Where the view's element `at` lies in a source of this shape.
  Position through(const View& view, const Dims& source, const Position& at);
  Linear along(const Line& line, const Linear& x) { return divide(x * line.multiplier + line.offset, line.divisor); }
  [[nodiscard]] Linear address(const Position& at, const Dims& strides, int64_t offset) const;

  [[nodiscard]] unsigned varies(const Linear& x) const;
  [[nodiscard]] unsigned varies(int guard) const { return guard < 0 ? 0 : atom(guard).varies; }
  /// Whether x is within its range only where some guard holds.
  [[nodiscard]] bool assumes(const Linear& x) const;
  /// x's factor for each coordinate, if it has no other terms.
  [[nodiscard]] std::optional<Dims> strides_of(const Linear& x) const;
  /// The terms of x, with what `Edge::fill` took for granted written out.
  [[nodiscard]] Linear expand(const Linear& x) const;

  /// These add to a pass's indices what they need, and return the last. x must be expanded.
  /// An indexer serves one pass.
  int emit(const Linear& x, std::vector<Index>& indices);
  int emit_guard(int guard, std::vector<Index>& indices) { return guard < 0 ? kNone : emit_atom(guard, indices); }

 private:
  struct Range {
    int64_t low, high;
    bool operator==(const Range&) const = default;
  };

  /// As an Index. `sum` stands for its argument, taken to be in range. The first atoms are the coordinates.
  struct Atom {
    Index::Op op;
    Linear arg;
    int64_t a;
    Range range;
    int also = kNone;
    unsigned varies = 0;
    bool assumes = false;
    bool operator==(const Atom&) const = default;
  };

  [[nodiscard]] const Atom& atom(int id) const { return atoms_[static_cast<size_t>(id)]; }
  [[nodiscard]] const Atom* lone(const Linear& x, Index::Op op) const;
  [[nodiscard]] Range range(const Linear& x) const;
  [[nodiscard]] Linear rejoin(Linear x) const;
  int intern(Atom atom);
  Linear term(Atom atom) { return {{{intern(std::move(atom)), 1}}}; }
  int emit_atom(int id, std::vector<Index>& indices);

  /// x = unit * coarse + fine, where fine is in [0, unit), for a unit over 1 that divides `divisor`.
  struct Split {
    int64_t unit;
    Linear coarse, fine;
  };
  [[nodiscard]] std::optional<Split> split(const Linear& x, int64_t divisor) const;

  int axes_;
  std::vector<Atom> atoms_;
  /// Each atom's place among the indices. Atoms share their arguments, so to walk them as a tree could take for ever.
  std::vector<int> emitted_;
};

}  // namespace tilefold::graph
