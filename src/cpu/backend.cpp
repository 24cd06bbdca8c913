#include "cpu/backend.hpp"

#include <vector>

#include "core/process.hpp"
#include "cpu/algorithms.hpp"
#include "cpu/machine.hpp"
#include "reference/reference.hpp"

namespace tilefold::cpu {
namespace {

const Microkernels& active_isa() {
  static const Microkernels& isa = capped_isa(environment("TILEFOLD_ISA"));
  return isa;
}

}  // namespace

std::vector<Algorithm> algorithms_on(const Microkernels& isa) {
  std::vector<Algorithm> list;
  const auto add = [&](std::string name, auto plan, auto... more) {
    list.push_back(
        {std::move(name), [=, &isa](const Problem& p, const Target& t) { return plan(p, isa, t, more...); }});
  };
  add("depthwise", plan_depthwise);
  add("planar", plan_planar);
  for (int outputs = 2; outputs <= kMostOutputs; ++outputs) add(cat("winograd:", outputs), plan_winograd, outputs);
  add("pointwise", plan_pointwise);
  add("direct", plan_direct);
  return list;
}

AlgorithmList algorithms() {
  static const auto& list = *new std::vector<Algorithm>([] {
    std::vector<Algorithm> all = algorithms_on(active_isa());
    all.push_back(reference::algorithm());
    return all;
  }());
  return list;
}

const char* isa_name() { return active_isa().name; }

}  // namespace tilefold::cpu
