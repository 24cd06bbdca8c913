#include "cpu/tile/lowering.hpp"

#include <algorithm>

#include "core/integer.hpp"

namespace tilefold::cpu {
namespace {

bool follows(const Phase& before, const Phase& phase) {
  return std::ranges::equal(before.taps, phase.taps,
                            [](const Tap& a, const Tap& b) { return b.offset == a.offset && b.index == a.index + 1; });
}

}  // namespace

Lowering::Lowering(const Problem& problem, PhaseForm form, int64_t unit_phases, bool fold) : form(form) {
  for (int axis = 0; axis < kAxes; ++axis) {
    axes[axis] = lower_axis(problem.axes[axis], problem.transposed, form);
    pad_phases[axis] = problem.axes[axis].pad % axes[axis].out_step;
  }
  const Phases& along_x = axes[2].phases;
  const int64_t count = std::ssize(along_x), span = ceil_div(count, ceil_div(count, unit_phases));
  for (int64_t z = 0; z < axes[0].out_step; ++z) {
    for (int64_t y = 0; y < axes[1].out_step; ++y) {
      const int64_t rows = std::ssize(axes[0].phases[z].taps) * std::ssize(axes[1].phases[y].taps);
      for (int64_t first = 0; first < count; first += span) {
        Unit unit{{z, y, first}, std::min(span, count - first), std::ssize(products), 0};
        for (int64_t x = first; x < first + unit.phases; ++x) {
          const int64_t own_taps = rows * std::ssize(along_x[x].taps);
          if (x > first && (own_taps == 0 ? products.back().taps == 0 : fold && follows(along_x[x - 1], along_x[x]))) {
            ++products.back().phases;
            continue;
          }
          products.push_back({x, 1, taps, own_taps});
          ++unit.products;
          taps += own_taps;
          most_taps = std::max(most_taps, own_taps);
        }
        units.push_back(unit);
      }
    }
  }
}

std::string Lowering::format() const {
  std::string name = form == PhaseForm::shifted ? "shifted" : "aligned";
  for (const int64_t phase : pad_phases) name.append("/").append(std::to_string(phase));
  return name;
}

std::span<const PhaseForm> phase_forms(const Problem& problem) {
  static constexpr std::array kForms{PhaseForm::aligned, PhaseForm::shifted};
  const bool differ =
      problem.transposed && std::ranges::any_of(problem.axes, [](const Axis& a) { return a.pad % a.stride != 0; });
  return std::span(kForms).first(differ ? 2 : 1);
}

const char* cannot_tile(const Problem& problem) {
  if (problem.x.dtype == DType::float64) return "needs float32, float16 or bfloat16 tensors";
  return can_lower(problem) ? nullptr : kCannotLower;
}

}  // namespace tilefold::cpu
