#include "cpu/backend.hpp"

#include <algorithm>
#include <atomic>
#include <vector>

#include "core/process.hpp"
#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/int8/algorithms.hpp"
#include "cpu/runtime/machine.hpp"
#include "cpu/staged/staged.hpp"
#include "cpu/tile/live_taps.hpp"
#include "plan/choice.hpp"
#include "reference/reference.hpp"

namespace tilefold {
namespace cpu {
namespace {

template <class Planner, class... More>
Algorithm make_algorithm(std::string name, const Microkernels& isa, Planner plan, More... more) {
  return {.name = std::move(name),
          .plan =
              [=, &isa](const Problem& problem, const Target& target) {
                const LiveTaps live(problem);
                return live.adapt(plan(live.problem, isa, target, more...));
              },
          .takes_blocks = true};
}

std::vector<Algorithm> im2col_algorithms(const Microkernels& isa, const NamedGemm& gemm) {
  std::vector<Algorithm> list;
  for (const int64_t tile : kIm2colTiles) {
    list.push_back(make_algorithm(cat("im2col:", gemm.name, ":", tile), isa, plan_im2col, gemm, tile));
    list.back().reproducible = gemm.gemm->reproducible();
  }
  return list;
}

// Registering a GEMM makes a longer list. The earlier ones stay, since other threads may be reading them.
struct Listing {
  std::vector<Algorithm> algorithms;
  const Listing* earlier = nullptr;
};

std::atomic<const Listing*>& current_listing() {
  static std::atomic<const Listing*> current = [] {
    Listing listing{algorithms_on(active_isa())};
    const std::vector<const ProductKernels*> products = active_products();
    if (auto algorithm = bfloat16_algorithm(active_isa(), products))
      listing.algorithms.push_back(std::move(*algorithm));
    for (Algorithm& algorithm : int8::algorithms_on({products, active_isa()}))
      listing.algorithms.push_back(std::move(algorithm));
    listing.algorithms.push_back(reference::algorithm());
    return new Listing(std::move(listing));
  }();
  return current;
}

bool is_plain_name(const std::string& name) {
  constexpr size_t kLongest = 32;
  const auto plain = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-' || c == '_';
  };
  return !name.empty() && name.size() <= kLongest && std::ranges::all_of(name, plain);
}

}  // namespace

std::vector<Algorithm> algorithms_on(const Microkernels& isa) {
  std::vector<Algorithm> list{make_algorithm("depthwise", isa, plan_depthwise),
                              make_algorithm("tapwise", isa, plan_tapwise), make_algorithm("planar", isa, plan_planar)};
  for (int outputs = 2; outputs <= kMostOutputs; ++outputs)
    list.push_back(make_algorithm(cat("winograd:", outputs), isa, plan_winograd, outputs));
  list.push_back(make_algorithm("pointwise", isa, plan_pointwise));
  list.push_back(make_algorithm("col2im", isa, plan_col2im));
  list.push_back(make_algorithm("direct", isa, plan_direct));
  for (Algorithm& algorithm : im2col_algorithms(isa, built_in_gemm(isa))) list.push_back(std::move(algorithm));
  // A model of an accelerator, which multiplies every tap, and not the fastest way here.
  list.push_back(
      {.name = "staged",
       .plan = [&isa](const Problem& problem, const Target& target) { return plan_staged(problem, isa, target); },
       .last_resort = true,
       .takes_blocks = true});
  return list;
}

std::optional<Algorithm> bfloat16_algorithm(const Microkernels& isa, std::vector<const ProductKernels*> products) {
  std::erase_if(products, [](const ProductKernels* dot) { return dot->operands != Operands::bfloat16; });
  if (products.empty()) return std::nullopt;
  return make_algorithm("direct:bf16", isa, plan_bfloat16, products);
}

AlgorithmList algorithms() { return current_listing().load()->algorithms; }

const Microkernels& active_isa() {
  static const Microkernels& isa = capped_isa(environment("TILEFOLD_ISA"));
  return isa;
}

std::vector<const ProductKernels*> active_products() {
  std::vector<const ProductKernels*> products = supported_products(active_isa());
  // Matrix units go beyond every set that has a name.
  if (!environment("TILEFOLD_ISA").empty())
    std::erase_if(products, [](const ProductKernels* dot) { return dot->tile_rows > 1; });
  return products;
}

const char* isa_name() { return active_isa().name; }

}  // namespace cpu

void register_gemm(const std::string& name, std::shared_ptr<const Gemm> gemm) {
  require(cpu::is_plain_name(name), "name is \"", name, "\", but must have 1 to 32 letters, digits, '-' or '_'");
  const cpu::NamedGemm named{name, std::move(gemm)};
  cpu::check_gemm(named);
  std::vector<Algorithm> added = cpu::im2col_algorithms(cpu::active_isa(), named);
  for (Algorithm& algorithm : added) algorithm.last_resort = true;  // its speed is unknown until it is measured
  std::atomic<const cpu::Listing*>& current = cpu::current_listing();
  for (const cpu::Listing* known = current;;) {
    require(std::ranges::count(known->algorithms, added[0].name, &Algorithm::name) == 0, "name is \"", name,
            "\", but a GEMM of that name is already registered");
    auto longer = std::make_unique<cpu::Listing>(cpu::Listing{known->algorithms, known});
    longer->algorithms.insert(longer->algorithms.end() - 1, added.begin(), added.end());
    if (!current.compare_exchange_strong(known, longer.get())) continue;
    static_cast<void>(longer.release());
    return forget_choices();
  }
}

}  // namespace tilefold
