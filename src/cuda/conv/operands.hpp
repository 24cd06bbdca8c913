// From a Problem to the arguments that all kernels share, and the questions that all planners ask of it.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/device/arguments.hpp"
#include "cuda/runtime/chip.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cuda {

/// The largest count of threads, rows or items that a kernel indexes in 32 bits.
constexpr double kMostIndices = 2e9;

/// Like the largest of the times, but a little more when several are close, as work never overlaps perfectly.
template <class... Times>
double overlapped(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

Divisor divisor(int64_t value);
Strides strides_of(const Operand& o);
Tensors tensors_of(const Problem& problem);
Geometry geometry_of(const Problem& problem);
WeightSource weight_source(const Problem& problem, const PackArgs& args);
void bind(Tensors& tensors, const RunArgs& args);

inline int64_t weights_of(const Problem& p) { return p.groups * p.out_channels * p.in_channels * p.taps(); }

/// Whether each channel's sum is multiplied by a factor before the bias is added.
inline bool has_multipliers(const Problem& p) { return p.quantized() || p.w.has_scale; }

/// Null if the tuned kernels of any pass take the problem's type and window, else the reason.
const char* beyond_tuned_reach(const Problem& problem);

/// Null if the tuned kernels can index the problem in 32 bits and in fp32, else the reason.
const char* beyond_tuned_kernels(const Problem& problem);

/// Whether every run of `count` adjacent channels that starts at a multiple of `count` is one aligned access.
bool has_channel_runs(const Operand& operand, int64_t count);

/// Whether a pixel's channels lie closer together than a channel's pixels.
bool channels_are_inner(const Operand& operand);

/// The same problem with x and the axes next to it as one, as far as it is pointwise on them and that gives a
/// channels-first output longer lines.
Problem with_pixels_merged(const Problem& problem);

inline bool is_1d(const Problem& p) { return p.axes[0] == Axis{} && p.axes[1] == Axis{}; }

/// A 1D layer meets a new length on almost every call. So that it needs at most three programs, its compiled-in choices
/// are made for a stand-in of its size class: much less than a tile per multiprocessor, about one, or many.
/// Other layers stand for themselves.
struct SizeClass {
  Problem standing;
  bool small = false;  ///< a workspace that grows with the input is bounded within this class
  /// The stand-in of the other class that is not small, if its program can serve this length too.
  std::optional<Problem> neighbour = std::nullopt;
};
SizeClass size_class_of(const Problem& problem, const Target& target);

}  // namespace tilefold::cuda
