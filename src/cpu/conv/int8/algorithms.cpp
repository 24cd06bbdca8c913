#include "cpu/conv/int8/algorithms.hpp"

#include "cpu/tile/live_taps.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace tilefold::cpu::int8 {

std::vector<const IntegerKernels*> supported_kernels([[maybe_unused]] const Microkernels& cap) {
  std::vector<const IntegerKernels*> list;
#if defined(__x86_64__)
  unsigned a = 0, b = 0, c = 0, d = 0;
  if (&cap == &cpu::kAvx512 && __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (c & bit_AVX512VNNI) != 0)
    list.push_back(&kAvx512Vnni);
  if (&cap != &cpu::kPortable) {
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & bit_AVXVNNI) != 0) list.push_back(&kAvxVnni);
    list.push_back(&kAvx2);
  }
#elif defined(__aarch64__)
  if (&cap != &cpu::kPortable) {
    if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) list.push_back(&kNeonDot);
    list.push_back(&kNeon);
  }
#endif
  list.push_back(&kPortable);
  return list;
}

std::vector<Algorithm> algorithms_on(const Isa& isa) {
  const auto make = [&](const char* name, auto plan, auto... more) {
    return Algorithm{.name = name,
                     .plan =
                         [=](const Problem& problem, const Target& target) {
                           const LiveTaps live(problem);
                           return live.adapt(plan(live.problem, isa, target, more...));
                         },
                     .numbers = Numbers::quantized,
                     .takes_blocks = true};
  };
  return {make("depthwise:int8", plan_depthwise),    make("planar:int8", plan_planar),
          make("winograd:2:int8", plan_winograd, 2), make("winograd:3:int8", plan_winograd, 3),
          make("direct:int8", plan_direct),          make("im2col:int8", plan_im2col)};
}

}  // namespace tilefold::cpu::int8
