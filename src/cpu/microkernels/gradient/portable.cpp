// The backward pass's microkernels in the compiler's baseline.
#include "cpu/microkernels/gradient/table.hpp"

namespace tilefold::cpu::gradient {
namespace {

struct Portable : kernels::Generic<Portable, 4> {};

}  // namespace

constinit const Microkernels kPortable = make_table<Portable>(cpu::kPortable);

}  // namespace tilefold::cpu::gradient
