#include "cpu/conv/tap_sums.hpp"

#include "core/element.hpp"
#include "cpu/runtime/tasks.hpp"

namespace tilefold::cpu {
namespace {

// Input channels whose sums are held at once.
constexpr int64_t kRun = 256;

// The given taps [first, end) of one summed tap.
struct Terms {
  int64_t first, end;
};

Terms terms_of(const SummedAxis& axis, int64_t at) {
  return {std::max<int64_t>(axis.kernel - 1 - floor_div(at, axis.spacing), 0),
          std::min(axis.kernel - ceil_div(at - axis.scale + 1, axis.spacing), axis.kernel)};
}

template <class Element, class Widen, class Narrow>
void sum_as(const TapSums& sums, const void* w, void* summed, Executor& executor, Widen widen, Narrow narrow) {
  using Sum = decltype(widen(Element()));
  constexpr double kCyclesPerSum = 4;
  const int64_t taps = sums.taps(), width = sums.axes[2].taps, height = sums.axes[1].taps, step = sums.given.in_stride;
  const double cycles = kCyclesPerSum * static_cast<double>(sums.elements());
  run_evenly(executor, sums.groups * sums.out_channels * taps, cycles, [&](int64_t task) {
    const int64_t channel = task / taps, tap = task % taps;
    const Terms z = terms_of(sums.axes[0], tap / width / height), y = terms_of(sums.axes[1], tap / width % height),
                x = terms_of(sums.axes[2], tap % width);
    std::array<Sum, kRun> run;
    for (int64_t first = 0; first < sums.in_channels; first += kRun) {
      const int64_t count = std::min(kRun, sums.in_channels - first);
      std::fill_n(run.begin(), count, 0);
      for (Index3 j{z.first}; j[0] < z.end; ++j[0]) {
        for (j[1] = y.first; j[1] < y.end; ++j[1]) {
          for (j[2] = x.first; j[2] < x.end; ++j[2]) {
            const Element* from = static_cast<const Element*>(w) +
                                  sums.given.offset(channel / sums.out_channels, channel % sums.out_channels, first, j);
            for (int64_t i = 0; i < count; ++i) run[i] += widen(from[i * step]);
          }
        }
      }
      std::transform(run.begin(), run.begin() + count,
                     static_cast<decltype(narrow(Sum()))*>(summed) + task * sums.in_channels + first, narrow);
    }
  });
}

}  // namespace

void sum_taps(const TapSums& sums, const void* w, void* summed, Executor& executor) {
  const auto same = [](auto value) { return value; };
  switch (sums.given.dtype) {
    case DType::float64:
      return sum_as<double>(sums, w, summed, executor, same, same);
    case DType::float16:
      return sum_as<uint16_t>(
          sums, w, summed, executor, [](uint16_t bits) { return fp16_to_float(bits); }, same);
    case DType::bfloat16:
      return sum_as<uint16_t>(
          sums, w, summed, executor, [](uint16_t bits) { return bf16_to_float(bits); },
          [](float sum) { return float_to_bf16(sum); });
    default:
      return sum_as<float>(sums, w, summed, executor, same, same);
  }
}

}  // namespace tilefold::cpu
