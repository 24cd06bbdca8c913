#include "cpu/runtime/machine.hpp"

#include <strings.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>
#include <string>

#include "core/text.hpp"

namespace tilefold::cpu {
namespace {

struct Isa {
  const char* name;
  const Microkernels* microkernels;  // null if this processor cannot run them
};

#if defined(__x86_64__)
std::vector<Isa> known_isas() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a = 0, b = 0, c = 0, d = 0, saved = 0, extended = 0;
  if (__get_cpuid(1, &a, &b, &c, &d) != 0 && has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) {
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    __get_cpuid_count(7, 0, &a, &extended, &c, &d);
  }
  // The registers that the operating system saves: xmm and ymm; the masks and both halves of zmm.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe0;
  const bool avx2 = has(saved, kYmmState) && has(extended, bit_AVX2);
  const bool avx512 =
      avx2 && has(saved, kZmmState) && has(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  return {{"avx512", avx512 ? &kAvx512 : nullptr}, {"avx2", avx2 ? &kAvx2 : nullptr}, {"portable", &kPortable}};
}
#elif defined(__aarch64__)
// NEON, with its fused multiply-add and half conversions, is part of the base architecture.
std::vector<Isa> known_isas() { return {{"neon", &kNeon}, {"portable", &kPortable}}; }
#else
std::vector<Isa> known_isas() { return {{"portable", &kPortable}}; }
#endif

}  // namespace

std::vector<const Microkernels*> supported_isas() {
  std::vector<const Microkernels*> supported;
  for (const Isa& isa : known_isas()) {
    if (isa.microkernels != nullptr) supported.push_back(isa.microkernels);
  }
  return supported;
}

const Microkernels& capped_isa(std::string_view cap) {
  bool allowed = cap.empty();
  std::string names;
  for (const Isa& isa : known_isas()) {
    allowed = allowed || strcasecmp(std::string(cap).c_str(), isa.name) == 0;
    if (allowed && isa.microkernels != nullptr) return *isa.microkernels;
    names.append(names.empty() ? "" : ", ").append(isa.name);
  }
  fail(ErrorCode::invalid_argument, "TILEFOLD_ISA is \"", cap, "\", but on this architecture it must be one of ",
       names);
}

int64_t l2_cache_bytes() {
  static const int64_t bytes = [] {
    constexpr int64_t kLeast = 256 << 10, kUsual = 1 << 20, kMost = 2 << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
    if (const int64_t told = sysconf(_SC_LEVEL2_CACHE_SIZE); told > 0) return std::clamp(told, kLeast, kMost);
#endif
    return kUsual;
  }();
  return bytes;
}

}  // namespace tilefold::cpu
