// One device source with one layer's constants: the unit that is compiled, cached and loaded.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "plan/algorithm.hpp"

namespace tilefold::cuda {

/// The functions that a source may define, each as ENTRY(its name). All define `run`.
enum class Entry { pack, run, reduce, relayout, finish, fill, measure };
inline constexpr std::array kEntryNames{"pack", "run", "reduce", "relayout", "finish", "fill", "measure"};

struct Program {
  /// Starts with the constants of element.cuh.
  Program(std::string source, const Problem& problem, const Target& target);
  /// The same for an operator that is no convolution. It has no epilogue, and no `pack`.
  Program(std::string source, DType dtype, const Target& target);

  void set(std::string_view name, int64_t value);
  /// Sets name_Z, name_Y and name_X.
  void set_axes(std::string_view name, const Index3& values);
  /// Sets KERNEL, STRIDE and DILATION on each axis.
  void set_window(const Problem& problem);
  void set_table(std::string_view name, std::span<const int64_t> values);
  void define(std::string_view name, std::string_view text);

  /// The start of its functions' names, which is what profilers show: "tilefold_halo_".
  [[nodiscard]] std::string prefix() const {
    const size_t stem = source.rfind('/') + 1;
    return "tilefold_" + source.substr(stem, source.find('.') - stem) + '_';
  }

  std::string source;
  std::string architecture;         ///< whose instructions it may use, as in "sm_90a"
  int capability, card_capability;  ///< that architecture's, and that of the GPU which is to run it
  std::string constants;            ///< the text of constants.hpp
  std::vector<Entry> entries{Entry::pack, Entry::run};
};

/// A kernel of this back end. Its program is open to tests, which compile it without a device.
template <class Interface>
class WithProgram : public Interface {
 public:
  [[nodiscard]] virtual Program program() const = 0;
};

using DeviceKernel = WithProgram<Kernel>;

}  // namespace tilefold::cuda
