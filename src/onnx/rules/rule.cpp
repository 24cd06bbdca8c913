#include "onnx/rules/rule.hpp"

#include <unordered_map>

namespace tilefold::onnx {

const Rule* find_rule(std::string_view op) {
  static const auto rules = [] {
    std::unordered_map<std::string_view, Rule> all;
    for (const auto list :
         {convolution_rules, quantization_rules, pointwise_rules, statistic_rules, view_rules, resampling_rules}) {
      for (const Rule& rule : list()) all.emplace(rule.op, rule);
    }
    return all;
  }();
  const auto found = rules.find(op);
  return found == rules.end() ? nullptr : &found->second;
}

}  // namespace tilefold::onnx
