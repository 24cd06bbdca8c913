#include "cuda/pointwise/source.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <numeric>

#include "cuda/conv/operands.hpp"
#include "cuda/pointwise/formula.hpp"

namespace tilefold::cuda {
namespace {

using graph::Index;
using graph::kNone;
using graph::kWithLane;
using graph::kWithRow;
using graph::Value;
using std::string;
using std::to_string;

class Writer {
 public:
  Writer(const graph::Pass& pass, int64_t vector) : pass_(pass), vector_(vector) {
    for (const graph::Access& load : pass.loads) address(load.buffer);
    for (const graph::Store& store : pass.stores) address(store.access.buffer);
  }

  PassSlots write(Program& program) && {
    // Rows are counted past their end by a round of a block.
    const bool wide = pass_.rows() > std::numeric_limits<int32_t>::max() / 2;
    once_ = coordinates("outer", 0, pass_.outer_axes, false);
    indices_ = coordinates("row", pass_.outer_axes, pass_.lane_axis(), wide);
    for (int id = 0; id < static_cast<int>(pass_.indices.size()); ++id) write_index(id);
    for (int id = 0; id < static_cast<int>(pass_.values.size()); ++id) write_value(id);
    for (const graph::Store& store : pass_.stores) write_store(store);
    if (pass_.moments) compute_ += "deviations.add(ok, " + of_element(value(pass_.moments->value)) + ");";
    program.define("Row", wide ? "i64" : "int");
    program.define("ONCE", once_);
    program.define("DECLARE", declare_);
    program.define("FETCH", indices_ + fetch_);
    program.define("COMPUTE", indices_ + compute_);
    program.set("SLOTS", static_cast<int64_t>(slots_.values.size()));
    return std::move(slots_);
  }

 private:
  string slot(int64_t number) {
    if (slots_.values.size() >= kMostPassSlots) return "i64(" + to_string(number) + "LL)";
    slots_.values.push_back(number);
    return "a.slots[" + to_string(slots_.values.size() - 1) + "]";
  }
  string integer(int64_t number, bool wide) { return wide ? slot(number) : "int(" + slot(number) + ")"; }
  string real(float number) { return "as_float(" + slot(std::bit_cast<uint32_t>(number)) + ")"; }

  const string& address(int buffer) {
    string& text = addresses_[buffer];
    if (text.empty()) {
      require(slots_.values.size() < kMostPassSlots, "a pass reads more than ", kMostPassSlots, " tensors");
      slots_.addresses.emplace_back(static_cast<int>(slots_.values.size()), buffer);
      text = slot(0);
    }
    return text;
  }

  string quotient(const string& x, int64_t by, bool wide) {
    if (wide) return "(" + x + " / " + slot(by) + ")";
    const Divisor made = divisor(by);
    return "int(quotient(" + x + ", " + slot(int64_t{made.shift} << 32 | made.multiplier) + "))";
  }

  // Takes a flat position apart into c<axis>, for the axes in [begin, end).
  string coordinates(string flat, int begin, int end, bool wide) {
    string text;
    for (int axis = end - 1; axis > begin; --axis) {
      const string rest = 'q' + to_string(axis);
      text += "const auto " + rest + " = " + quotient(flat, pass_.extents[axis], wide) + ";";
      text += "const int c" + to_string(axis) + " = " + flat + " - " + rest + " * " +
              integer(pass_.extents[axis], wide) + ";";
      flat = rest;
    }
    return begin == end ? text : text + "const int c" + to_string(begin) + " = " + flat + ";";
  }

  [[nodiscard]] string index(int id) const { return name_of('i', id, pass_.indices[id].varies); }
  [[nodiscard]] string value(int id) const { return name_of('v', id, pass_.values[id].varies); }
  static string of_element(const string& expression) { return "[&](int e) { return " + expression + "; }"; }

  string formula(const Index& made) {
    if (made.op == Index::Op::coordinate) return made.a == pass_.lane_axis() ? "lanes[e]" : 'c' + to_string(made.a);
    if (made.op == Index::Op::divide) return quotient(index(made.arg), made.a, made.wide);
    const string a = integer(made.a, made.wide);
    if (made.op == Index::Op::sum) {
      string sum = a;
      for (const graph::Term& term : made.terms)
        sum += " + " + index(term.index) + " * " + integer(term.factor, made.wide);
      return sum;
    }
    const string x = made.wide ? "i64(" + index(made.arg) + ")" : index(made.arg);
    if (made.op == Index::Op::modulo) return x + " - " + quotient(x, made.a, made.wide) + " * " + a;
    if (made.op == Index::Op::clamp) return x + " < 0 ? 0 : min(" + x + ", " + a + ")";
    if (made.op == Index::Op::reflect) return a + " - abs(" + a + " - abs(" + x + "))";
    return "(" + x + " >= 0) & (" + x + " <= " + a + ")" + (made.also == kNone ? "" : " & " + index(made.also));
  }

  void write_index(int id) {
    Index made = pass_.indices[id];
    // A sum that is only an address is always wide, so that a larger tensor needs no other code.
    const auto reads = [&](const Index& other) { return other.arg == id; };
    made.wide |= made.op == Index::Op::sum && std::none_of(pass_.indices.begin(), pass_.indices.end(), reads);
    const char* type = made.op == Index::Op::inside ? "bool" : made.wide ? "i64" : "int";
    ((made.varies & kWithRow) != 0 ? indices_ : once_) += definition_of(type, 'i', id, made.varies, formula(made));
  }

  static string type_of(const graph::Access& access) { return to_string(static_cast<int>(access.dtype)); }

  string offset(const graph::Access& access) {
    string text = "i64(" + index(access.start) + ")";
    if (access.lane_stride != 0)
      text += access.lane_stride == 1 ? " + lanes[e]" : " + lanes[e] * " + slot(access.lane_stride);
    return access.scatter == kNone ? text : text + " + " + index(access.scatter);
  }

  // Returns the expression for the loaded element.
  string write_load(int id, const graph::Access& access, unsigned varies) {
    const bool each_row = (varies & kWithRow) != 0, each_lane = (varies & kWithLane) != 0;
    const string raw = name_of('r', id, 0), mine = each_row ? raw + "[u]" : raw, type = type_of(access);
    const string guard = string(each_row ? "ok" : "true") + (access.guard == kNone ? "" : " & " + index(access.guard));
    (each_row ? declare_ : once_) +=
        (each_lane ? "Loaded<" + type + ", " + to_string(piece_of(pass_, access, vector_)) + "> "
                   : "Bits<bytes_of(" + type + ")> ") +
        raw + (each_row ? "[UNROLL];" : ";");
    const string from = address(access.buffer), at = offset(access);
    (each_row ? fetch_ : once_) +=
        each_lane ? mine + ".load(" + from + ", lanes, " + of_element(at) + ", " + of_element(guard) + ");"
                  : mine + " = load_one<" + type + ">(" + from + ", " + at + ", " + guard + ");";
    return each_lane ? mine + "[e]" : "widen<" + type + ">(" + mine + ", 0)";
  }

  string statement(int id, const Value& made) {
    const auto define = [&](const string& text) { return definition_of("float", 'v', id, made.varies, text); };
    switch (made.op) {
      case Value::Op::load:
        return define(write_load(id, pass_.loads[made.source], made.varies));
      case Value::Op::integer:
        return define(index(made.source));
      case Value::Op::select:
        return define(index(made.source) + " ? " + value(made.args[0]) + " : " + value(made.args[1]));
      case Value::Op::row_mean:
        return define("row_mean(lanes, g.lanes, " + of_element(value(made.args[0])) + ")");
      case Value::Op::constant:
      case Value::Op::function:
        break;
    }
    return formula_of(pass_.values, id, [&](float number) { return real(number); });
  }

  void write_value(int id) {
    const Value& made = pass_.values[id];
    const string text = statement(id, made);
    ((made.varies & kWithRow) != 0 ? compute_ : once_) += text;
  }

  void write_store(const graph::Store& store) {
    const graph::Access& access = store.access;
    const string to = address(access.buffer), at = offset(access);
    if (store.in_fp8) {
      compute_ += "store_fp8<" + type_of(access) + ">(" + to + ", " + index(access.start) + ", lanes, g.lanes, ok, " +
                  of_element(value(store.value)) + ");";
    } else if (access.lane_stride == 0) {
      compute_ += "{ constexpr int e = 0; store_one<" + type_of(access) + ">(" + to + ", " + at +
                  ", ok && lanes[0] == 0, " + value(store.value) + "); }";
    } else {
      compute_ += "store<" + type_of(access) + ", " + to_string(piece_of(pass_, access, vector_)) + ">(" + to +
                  ", lanes, ok, " + of_element(at) + ", " + of_element(value(store.value)) + ");";
    }
  }

  const graph::Pass& pass_;
  int64_t vector_;
  PassSlots slots_;
  std::map<int, string> addresses_;
  string once_, indices_, declare_, fetch_, compute_;
};

}  // namespace

int64_t piece_of(const graph::Pass& pass, const graph::Access& access, int64_t vector) {
  const bool guards_lanes = access.guard != kNone && (pass.indices[access.guard].varies & kWithLane) != 0;
  if (access.lane_stride != 1 || access.scatter != kNone || guards_lanes) return 1;
  return std::gcd(vector, std::max<int64_t>(access.alignment / static_cast<int64_t>(element_bytes(access.dtype)), 1));
}

PassSlots write_pass(const graph::Pass& pass, int64_t vector, Program& program) {
  return Writer(pass, vector).write(program);
}

}  // namespace tilefold::cuda
