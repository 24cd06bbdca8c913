// The phases of all three axes, arranged as matrix products.
//
// Neighbouring x phases that read the same inputs fold into the columns of one product, ordered (phase, channel). A
// unit is the products of one z phase and one y phase: together they fill whole rows of the output, which can then be
// stored in any layout with full vectors. No weight is padded, so no inserted zero is multiplied.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "plan/phases.hpp"

namespace tilefold::cpu {

/// Calls `visit(index)` for each index below `counts`, the last axis fastest.
template <class Visit>
void for_each_index(const Index3& counts, Visit visit) {
  for (Index3 at{}; at[0] < counts[0]; ++at[0]) {
    for (at[1] = 0; at[1] < counts[1]; ++at[1]) {
      for (at[2] = 0; at[2] < counts[2]; ++at[2]) visit(at);
    }
  }
}

inline Index3 kernel_of(const Problem& problem) {
  return {problem.axes[0].kernel, problem.axes[1].kernel, problem.axes[2].kernel};
}

struct Product {
  int64_t first_phase = 0;  ///< along x; each further phase uses the next weight along x
  int64_t phases = 0;
  int64_t first_tap = 0;  ///< counted over all products
  int64_t taps = 0;       ///< in z, y, x order; 0 where the outputs are the bias alone
};

struct Unit {
  Index3 phase{};      ///< along x, the first one
  int64_t phases = 0;  ///< along x
  int64_t first_product = 0;
  int64_t products = 0;
};

struct Lowering {
  /// A unit has at most `unit_phases` x phases. Without `fold`, each phase that has taps is a product of its own.
  Lowering(const Problem& problem, PhaseForm form, int64_t unit_phases, bool fold);

  [[nodiscard]] std::span<const Product> products_of(const Unit& unit) const {
    return std::span(products).subspan(unit.first_product, unit.products);
  }

  [[nodiscard]] const std::vector<Tap>& taps_of(const Unit& unit, const Product& product, int axis) const {
    return axes[axis].phases[axis == 2 ? product.first_phase : unit.phase[axis]].taps;
  }

  /// Calls `visit(z, y, x)` with the three Taps of each of the product's taps.
  template <class Visit>
  void for_each_tap(const Unit& unit, const Product& product, Visit visit) const {
    for (const Tap& z : taps_of(unit, product, 0)) {
      for (const Tap& y : taps_of(unit, product, 1)) {
        for (const Tap& x : taps_of(unit, product, 2)) visit(z, y, x);
      }
    }
  }

  /// Calls `visit(product, its tap, that tap's place in the kernel)` for each tap of every product.
  template <class Visit>
  void for_each_product_tap(Visit visit) const {
    for (const Unit& unit : units) {
      for (const Product& product : products_of(unit)) {
        int64_t tap = 0;
        for_each_tap(unit, product, [&](const Tap& z, const Tap& y, const Tap& x) {
          visit(product, tap++, Index3{z.index, y.index, x.index});
        });
      }
    }
  }

  /// `place(z, y, x)` of each tap of every product.
  template <class Place>
  [[nodiscard]] std::vector<int64_t> list_taps(Place place) const {
    std::vector<int64_t> list;
    list.reserve(taps);
    for (const Unit& unit : units) {
      for (const Product& product : products_of(unit))
        for_each_tap(unit, product, [&](const Tap& z, const Tap& y, const Tap& x) { list.push_back(place(z, y, x)); });
    }
    return list;
  }

  /// Names what decides, beside the layer's options, which taps each product gets. With an output_shape, the padding
  /// differs from one input extent to the next.
  [[nodiscard]] std::string format() const;

  PhaseForm form;
  std::array<LoweredAxis, kAxes> axes;
  std::vector<Unit> units;
  std::vector<Product> products;
  int64_t taps = 0;       ///< of all products
  int64_t most_taps = 0;  ///< of one
  Index3 pad_phases{};    ///< the padding modulo the output step
};

/// The forms that differ for this problem.
std::span<const PhaseForm> phase_forms(const Problem& problem);

/// Why no tuned algorithm can run this problem; null if they can.
const char* cannot_tile(const Problem& problem);

}  // namespace tilefold::cpu
