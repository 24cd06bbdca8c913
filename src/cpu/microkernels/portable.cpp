// Four lanes in whatever the compiler's baseline offers, with no fused multiply-add.
#include "cpu/microkernels/float/table.hpp"

namespace tilefold::cpu {
namespace {

struct Portable : kernels::Generic<Portable, 4> {
  static constexpr int kRegisters = 15;  // one more holds a product on its way to the sum
  static constexpr int kPanelVectors = 2, kPlanarColumns = 3;
  static constexpr double kFmaCycles = 0.7;
};

}  // namespace

constinit const Microkernels kPortable = kernels::make_table<Portable>("portable");

}  // namespace tilefold::cpu
