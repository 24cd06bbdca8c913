#include "cuda/pointwise/formula.hpp"

#include "core/text.hpp"

namespace tilefold::cuda {

std::string name_of(char letter, int id, unsigned varies) {
  return letter + std::to_string(id) + ((varies & graph::kWithLane) != 0 ? "[e]" : "");
}

std::string definition_of(const char* type, char letter, int id, unsigned varies, const std::string& expression) {
  const std::string plain = name_of(letter, id, 0);
  if ((varies & graph::kWithLane) == 0) return "const " + (type + (' ' + plain)) + " = " + expression + ";";
  return type + (' ' + plain) + "[N]; EACH " + plain + "[e] = " + expression + ";";
}

std::string formula_of(std::span<const graph::Value> values, int id, const std::function<std::string(float)>& number) {
  using graph::Function;
  const graph::Value& made = values[id];
  const auto define = [&](const std::string& text) { return definition_of("float", 'v', id, made.varies, text); };
  if (made.op == graph::Value::Op::constant) return define(number(made.number));
  const auto [function, activation] = made.pointwise;
  const auto argument = [&](int i) { return name_of('v', made.args[i], values[made.args[i]].varies); };
  std::string args = argument(0);
  if (function == Function::round) return define(cat("rounded<", static_cast<int>(made.dtype), ">(", args, ")"));
  if (function == Function::activation) {
    args += ", " + number(activation.alpha);
    return define(cat("activate<", static_cast<int>(activation.kind), ">(", args, ", ", number(activation.beta), ")"));
  }
  const std::string name = std::string("function::") + graph::kFunctionNames[static_cast<size_t>(function)];
  for (int i = 1; i < arity(function); ++i) args += ", " + argument(i);
  return define(name + "(" + args + ")");
}

}  // namespace tilefold::cuda
