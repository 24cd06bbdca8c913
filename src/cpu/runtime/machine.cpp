#include "cpu/runtime/machine.hpp"

#include <algorithm>
#include <string>

#include "arch/cpu.hpp"
#include "core/text.hpp"
#include "cpu/microkernels/int8/contract.hpp"
#include "cpu/microkernels/matrix/contract.hpp"
#include "system/system.hpp"

namespace tilefold::cpu {
namespace {

struct Entry {
  uint32_t features;
  const Microkernels* isa;  // the least TILEFOLD_ISA that allows it
  const ProductKernels* products;

  [[nodiscard]] bool stands_for_isa() const { return products == &isa->dot; }
};

// Every product of the architecture, best first.
constexpr Entry kProducts[] = {
#if defined(__x86_64__)
    {kHasAmx, &kAvx512, &matrix::kAmxQuads},
    {kHasAmx, &kAvx512, &matrix::kAmxBfloat16},
    {kHasAvx512Bf16, &kAvx512, &matrix::kAvx512Bfloat16},
    {kHasAvx512Vnni, &kAvx512, &int8::kAvx512Quads},
    {kHasAvx512Vnni, &kAvx512, &int8::kAvx512Pairs},
    {kHasAvx512, &kAvx512, &kAvx512.dot},
    {kHasAvxVnni, &kAvx2, &int8::kAvxVnniQuads},
    {kHasAvx2, &kAvx2, &int8::kAvx2Pairs},
    {kHasAvx2, &kAvx2, &kAvx2.dot},
#elif defined(__aarch64__)
    {kHasNeonMatrix, &kNeon, &matrix::kNeonMatrixQuads},
    {kHasNeonMatrix, &kNeon, &matrix::kNeonBfloat16},
    {kHasNeonDot, &kNeon, &int8::kNeonSignedQuads},
    {kHasNeonDot, &kNeon, &int8::kNeonUnsignedQuads},
    {kBaseline, &kNeon, &int8::kNeonPairs},
    {kBaseline, &kNeon, &kNeon.dot},
#endif
    {kBaseline, &kPortable, &int8::kPortablePairs},
    {kBaseline, &kPortable, &kPortable.dot},
};

}  // namespace

std::vector<const Microkernels*> supported_isas() {
  std::vector<const Microkernels*> supported;
  for (const Entry& entry : kProducts) {
    if (entry.stands_for_isa() && this_cpu().has(entry.features)) supported.push_back(entry.isa);
  }
  return supported;
}

const Microkernels& capped_isa(std::string_view cap) {
  bool allowed = cap.empty();
  std::string names;
  for (const Entry& entry : kProducts) {
    if (!entry.stands_for_isa()) continue;
    allowed = allowed || lower_case(cap) == entry.isa->name;
    if (allowed && this_cpu().has(entry.features)) return *entry.isa;
    names.append(names.empty() ? "" : ", ").append(entry.isa->name);
  }
  fail(ErrorCode::invalid_argument, "TILEFOLD_ISA is \"", cap, "\", but on this architecture it must be one of ",
       names);
}

std::vector<const ProductKernels*> supported_products(const Microkernels& cap) {
  std::vector<const ProductKernels*> supported;
  bool allowed = false;
  for (const Entry& entry : kProducts) {
    allowed = allowed || entry.isa == &cap;
    if (allowed && this_cpu().has(entry.features)) supported.push_back(entry.products);
  }
  return supported;
}

bool is_granted(const ProductKernels& products) {
  const auto* entry = std::ranges::find(kProducts, &products, &Entry::products);
  if (entry == std::end(kProducts) || entry->features != kHasAmx) return true;
  static const bool granted = request_tile_state();
  return granted;
}

}  // namespace tilefold::cpu
