#include "cuda/pointwise/tail.hpp"

#include <bit>

#include "cuda/pointwise/formula.hpp"

namespace tilefold::cuda {
namespace {

using graph::Function;
using graph::Value;

// A pass takes about as long as this many instructions for each element, and a longer tail would also crowd the code.
constexpr int kMostInstructions = 36;

// A float32 result takes the exact forms of the elementary functions.
int instructions_of(const Value& value, bool exact) {
  if (value.op != Value::Op::function || value.varies == 0) return 0;
  const auto [function, activation] = value.pointwise;
  const bool is_long = function == Function::log1p || function == Function::erf ||
                       activation.kind == ActivationKind::gelu || activation.kind == ActivationKind::tanh;
  const bool is_short =
      function == Function::absolute || (function >= Function::nearest && function != Function::divide);
  const bool is_exact_form = exact && function >= Function::exp && function <= Function::cos;
  return is_long ? 24 : is_exact_form ? kMostInstructions + 1 : is_short ? 1 : 8;
}

}  // namespace

std::optional<TailSource> write_tail(const graph::Tail& tail, DType dtype) {
  TailSource source{};
  size_t slots = 1 + tail.vectors.size();
  const auto number = [&](float value) {
    if (slots < source.slots.size()) source.slots[slots] = std::bit_cast<uint32_t>(value);
    return cat("__uint_as_float(u32(t.tail[", slots++, "]))");
  };
  std::string members, loads, compute;
  for (size_t i = 0; i < tail.vectors.size(); ++i) {
    members +=
        cat("ChannelValues<", static_cast<int>(tail.vectors[i].dtype), ", ", tail.vectors[i].strides[1], "> c", i, ";");
    loads += cat("c", i, ".load(t.tail[", 1 + i, "], channel);");
  }
  int instructions = 0;
  for (int id = 0; id < std::ssize(tail.values); ++id) {
    const Value& value = tail.values[id];
    instructions += instructions_of(value, dtype == DType::float32);
    const char* element = (value.varies & graph::kWithLane) != 0 ? "[e]" : "[0]";
    compute +=
        value.op != Value::Op::load
            ? formula_of(tail.values, id, number)
            : definition_of("float", 'v', id, value.varies,
                            value.source == graph::kNone ? cat("run", element) : cat('c', value.source, element));
  }
  if (instructions > kMostInstructions || slots > source.slots.size()) return std::nullopt;
  source.macros = cat("#define TAIL_BESIDE ", tail.beside ? 1 : 0, "\n#define TAIL_MEMBERS ", members,
                      "\n#define TAIL_LOADS ", loads, "\n#define TAIL ", compute,
                      "EACH run[e] = ", name_of('v', tail.result, tail.values[tail.result].varies), ";\n");
  return source;
}

}  // namespace tilefold::cuda
