#include "graph/indexer.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>

namespace tilefold::graph {
namespace {

using Op = Index::Op;

// x = divisor * first + second, where second has the terms that the divisor does not divide.
std::pair<Linear, Linear> by_multiples(const Linear& x, int64_t divisor) {
  Linear whole{{}, floor_div(x.constant, divisor)}, rest{{}, floor_mod(x.constant, divisor)};
  for (const Term& term : x.terms) {
    if (term.factor % divisor == 0) {
      whole.terms.push_back({term.index, term.factor / divisor});
    } else {
      rest.terms.push_back(term);
    }
  }
  return {whole, rest};
}

int add_index(Index index, std::vector<Index>& indices) {
  const auto found = std::find(indices.begin(), indices.end(), index);
  if (found != indices.end()) return static_cast<int>(found - indices.begin());
  indices.push_back(std::move(index));
  return static_cast<int>(indices.size()) - 1;
}

}  // namespace

Linear operator+(const Linear& a, const Linear& b) {
  Linear sum{a.terms, a.constant + b.constant};
  for (const Term& term : b.terms) {
    const auto at =
        std::find_if(sum.terms.begin(), sum.terms.end(), [&](const Term& t) { return t.index >= term.index; });
    if (at == sum.terms.end() || at->index != term.index) {
      sum.terms.insert(at, term);
    } else if ((at->factor += term.factor) == 0) {
      sum.terms.erase(at);
    }
  }
  return sum;
}

Linear operator*(Linear a, int64_t factor) {
  if (factor == 0) return {};
  for (Term& term : a.terms) term.factor *= factor;
  a.constant *= factor;
  return a;
}

Indexer::Indexer(const Dims& extents, int outer_axes) : axes_(extents.size()) {
  for (int axis = 0; axis < axes_; ++axis) {
    const unsigned varies = axis == axes_ - 1 ? kWithLane : axis >= outer_axes ? kWithRow : 0U;
    atoms_.push_back({Op::coordinate, {}, axis, {0, extents[axis] - 1}, kNone, varies});
  }
}

Linear Indexer::coordinate(int axis) const { return atom(axis).range.high == 0 ? Linear{} : Linear{{{axis, 1}}}; }

int Indexer::intern(Atom made) {
  made.varies = varies(made.arg) | varies(made.also);
  made.assumes = made.op == Op::sum || assumes(made.arg);
  const auto found = std::find(atoms_.begin(), atoms_.end(), made);
  if (found != atoms_.end()) return static_cast<int>(found - atoms_.begin());
  atoms_.push_back(std::move(made));
  return static_cast<int>(atoms_.size()) - 1;
}

const Indexer::Atom* Indexer::lone(const Linear& x, Op op) const {
  const bool single = x.constant == 0 && x.terms.size() == 1 && x.terms[0].factor == 1;
  return single && atom(x.terms[0].index).op == op ? &atom(x.terms[0].index) : nullptr;
}

Indexer::Range Indexer::range(const Linear& x) const {
  Range all{x.constant, x.constant};
  for (const Term& term : x.terms) {
    const Range& one = atom(term.index).range;
    all.low += term.factor * (term.factor > 0 ? one.low : one.high);
    all.high += term.factor * (term.factor > 0 ? one.high : one.low);
  }
  return all;
}

unsigned Indexer::varies(const Linear& x) const {
  unsigned all = 0;
  for (const Term& term : x.terms) all |= atom(term.index).varies;
  return all;
}

bool Indexer::assumes(const Linear& x) const {
  return std::any_of(x.terms.begin(), x.terms.end(), [&](const Term& term) { return atom(term.index).assumes; });
}

std::optional<Indexer::Split> Indexer::split(const Linear& x, int64_t divisor) const {
  for (const Term& term : x.terms) {
    const int64_t unit = std::gcd(term.factor, divisor);
    if (unit == 1) continue;
    const auto [coarse, fine] = by_multiples(x, unit);
    const auto [low, high] = range(fine);
    if (low >= 0 && high < unit) return Split{unit, coarse, fine};
  }
  return std::nullopt;
}

Linear Indexer::divide(const Linear& x, int64_t divisor) {
  if (divisor == 1) return x;
  const auto [whole, rest] = by_multiples(x, divisor);
  const auto [low, high] = range(rest);
  const int64_t first = floor_div(low, divisor), last = floor_div(high, divisor);
  if (first == last) return whole + first;
  if (const auto parts = split(rest, divisor)) return whole + divide(parts->coarse, divisor / parts->unit);
  if (const Atom* inner = lone(rest, Op::divide)) return whole + divide(Linear(inner->arg), inner->a * divisor);
  return whole + first + term({Op::divide, rest + -first * divisor, divisor, {0, last - first}});
}

Linear Indexer::modulo(const Linear& x, int64_t divisor) {
  const Linear rest = by_multiples(x, divisor).second;
  const auto [low, high] = range(rest);
  const int64_t first = floor_div(low, divisor);
  if (first == floor_div(high, divisor)) return rest + -first * divisor;
  if (const auto parts = split(rest, divisor))
    return modulo(parts->coarse, divisor / parts->unit) * parts->unit + parts->fine;
  return term({Op::modulo, rest + -first * divisor, divisor, {0, divisor - 1}});
}

Linear Indexer::confine(const Linear& x, int64_t extent, Edge edge) {
  const auto [low, high] = range(x);
  if (low >= 0 && high < extent) return x;
  if (edge == Edge::wrap) return modulo(x, extent);
  const int64_t last = extent - 1;
  const Range within = edge == Edge::reflect
                           ? Range{0, last}
                           : Range{std::clamp<int64_t>(low, 0, last), std::clamp<int64_t>(high, 0, last)};
  if (within.low == within.high) return {{}, within.low};
  return term({edge == Edge::fill ? Op::sum : edge == Edge::reflect ? Op::reflect : Op::clamp, x, last, within});
}

int Indexer::inside(const Linear& x, int64_t extent, int guard) {
  const auto [low, high] = range(x);
  if (high < 0 || low >= extent) return kNever;
  return low >= 0 && high < extent ? guard : intern({Op::inside, x, extent - 1, {0, 1}, guard});
}

// k * d * (x / d) + k * (x % d) is k * x.
Linear Indexer::rejoin(Linear x) const {
  for (const Term& low : x.terms) {
    const Atom& remainder = atom(low.index);
    if (remainder.op != Op::modulo) continue;
    // The remainder may be that of a quotient, whose own quotient has been taken in one step.
    const Atom* inner = lone(remainder.arg, Op::divide);
    const Linear& dividend = inner != nullptr ? inner->arg : remainder.arg;
    const int64_t divisor = remainder.a * (inner != nullptr ? inner->a : 1);
    for (const Term& high : x.terms) {
      const Atom& quotient = atom(high.index);
      if (quotient.op == Op::divide && quotient.a == divisor && quotient.arg == dividend &&
          high.factor == low.factor * remainder.a) {
        return rejoin(x + Linear{{low}} * -1 + Linear{{high}} * -1 + remainder.arg * low.factor);
      }
    }
  }
  return x;
}

Linear Indexer::address(const Position& at, const Dims& strides, int64_t offset) const {
  Linear sum{{}, offset};
  for (int axis = 0; axis < strides.size(); ++axis) sum = sum + at[static_cast<size_t>(axis)] * strides[axis];
  return rejoin(sum);
}

Position Indexer::through(const View& view, const Dims& source, const Position& at) {
  const Linear flat = address(at, view.strides, view.offset);
  Position result;
  for (int axis = 0; axis < source.size(); ++axis)
    result.push_back(source[axis] == 1 ? Linear{} : modulo(divide(flat, view.source_strides[axis]), source[axis]));
  return result;
}

Linear Indexer::expand(const Linear& x) const {
  Linear plain{{}, x.constant};
  for (const Term& term : x.terms)
    plain = plain + (atom(term.index).op == Op::sum ? expand(atom(term.index).arg) * term.factor : Linear{{term}});
  return plain;
}

std::optional<Dims> Indexer::strides_of(const Linear& x) const {
  Dims strides;
  for (int axis = 0; axis < axes_; ++axis) strides.push_back(0);
  for (const Term& term : x.terms) {
    if (term.index >= axes_) return std::nullopt;
    strides[term.index] = term.factor;
  }
  return strides;
}

int Indexer::emit(const Linear& x, std::vector<Index>& indices) {
  if (x.constant == 0 && x.terms.size() == 1 && x.terms[0].factor == 1) return emit_atom(x.terms[0].index, indices);
  Index sum{.op = Op::sum, .a = x.constant, .varies = varies(x)};
  int64_t largest = std::abs(x.constant);
  for (const Term& term : x.terms) {
    sum.terms.push_back({emit_atom(term.index, indices), term.factor});
    largest += std::abs(term.factor) * atom(term.index).range.high;
  }
  sum.wide = largest > std::numeric_limits<int32_t>::max();
  return add_index(std::move(sum), indices);
}

int Indexer::emit_atom(int id, std::vector<Index>& indices) {
  emitted_.resize(atoms_.size(), kNone);
  if (const int known = emitted_[static_cast<size_t>(id)]; known != kNone) return known;
  const Atom& made = atom(id);
  Index index{.op = made.op, .a = made.a, .varies = made.varies};
  if (made.op != Op::coordinate) {
    index.arg = emit(expand(made.arg), indices);
    index.also = emit_guard(made.also, indices);
    index.wide = indices[static_cast<size_t>(index.arg)].wide || made.a > std::numeric_limits<int32_t>::max();
  }
  return emitted_[static_cast<size_t>(id)] = add_index(std::move(index), indices);
}

}  // namespace tilefold::graph
