#include "cpu/carafe/carafe_tiles.hpp"

#include "core/integer.hpp"

namespace tilefold::cpu::carafe {
namespace {

int64_t size_of(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

// Calls `visit(i, u, v, pixels, merged)` for runs of evenly spaced pixels. Where the tensor's phases interleave and the
// box has them all, a run is a whole line of outputs, and `merged` is true. Otherwise it is one phase of a line.
template <class Visit>
void for_each_run(const Box& box, bool interleaved, int64_t scale, Visit visit) {
  const bool merged = interleaved && box.v.size() == scale;
  for (int64_t i = box.i.begin; i < box.i.end && box.j.size() > 0; ++i) {
    for (int64_t u = box.u.begin; u < box.u.end; ++u) {
      for (int64_t v = box.v.begin; v < (merged ? 1 : box.v.end); ++v) {
        visit(i, u, v, box.j.size() * (merged ? scale : 1), merged);
      }
    }
  }
}

void put(const Microkernels& isa, const LoadArgs& line) {
  isa.store({line.dtype,
             line.tile,
             line.tile_steps,
             const_cast<void*>(line.source),
             line.source_steps,
             nullptr,
             {},
             line.pixels,
             line.channels,
             1,
             {}});
}

// Whether the microkernels can use the tensor as it is.
bool is_direct(const CarafeProblem& problem, const CarafeOperand& operand) {
  return problem.dtype == DType::float32 && operand.c == 1;
}

}  // namespace

View tile_view(float* tile, const Box& box, int64_t depth) {
  const int64_t j = depth * box.v.size(), u = j * box.j.size(), i = u * box.u.size();
  return {tile, -(box.i.begin * i + box.j.begin * j + box.u.begin * u + box.v.begin * depth), i, j, u, depth};
}

View weights_view(float* tile, const Box& box, const Taps& taps) {
  View view = tile_view(tile, box, taps.a.size() * taps.b.size());
  view.a = taps.b.size();
  view.b = 1;
  view.origin -= taps.a.begin * view.a + taps.b.begin;
  return view;
}

Activations::Activations(const CarafeProblem& problem, const Microkernels& isa, const CarafeOperand& operand,
                         void* data, int64_t scale, int64_t n, Range channels)
    : isa_(isa),
      operand_(operand),
      dtype_(problem.dtype),
      direct_(is_direct(problem, operand)),
      data_(static_cast<char*>(data) + operand.offset(n, channels.begin, 0, 0) * size_of(dtype_)),
      scale_(scale),
      channels_(channels.size()) {}

View Activations::view(const Box& box, float* tile) const {
  if (!direct_) return tile_view(tile, box, round_up(channels_, isa_.lanes));
  return {reinterpret_cast<float*>(data_), 0, operand_.y * scale_, operand_.x * scale_, operand_.y, operand_.x};
}

template <class Move>
void Activations::for_each_line(const Box& box, const View& values, Move move) const {
  if (direct_) return;
  for_each_run(box, true, scale_, [&](int64_t i, int64_t u, int64_t v, int64_t pixels, bool merged) {
    move(LoadArgs{dtype_,
                  data_ + operand_.offset(0, 0, i * scale_ + u, box.j.begin * scale_ + v) * size_of(dtype_),
                  {operand_.x * (merged ? 1 : scale_), operand_.c},
                  values.at(i, box.j.begin, u, v),
                  {merged ? values.v : values.j, 1},
                  pixels,
                  channels_,
                  {}});
  });
}

View Activations::load(const Box& box, float* tile) const {
  const View values = view(box, tile);
  for_each_line(box, values, isa_.load);
  return values;
}

void Activations::store(const Box& box, const View& values) const {
  for_each_line(box, values, [&](const LoadArgs& line) { put(isa_, line); });
}

char* Mask::address(int64_t i, int64_t j, int64_t u, int64_t v, int64_t tap) const {
  return data_ + p_.tap_offset(operand_, n_, group_, tap, i * p_.scale + u, j * p_.scale + v) * size_of(p_.dtype);
}

template <class Move>
void Mask::for_each_line(const Box& box, const View& values, Move move) const {
  for_each_run(box, !p_.logits, p_.scale, [&](int64_t i, int64_t u, int64_t v, int64_t pixels, bool merged) {
    move(LoadArgs{p_.dtype,
                  address(i, box.j.begin, u, v, 0),
                  {operand_.x * (merged || p_.logits ? 1 : p_.scale), tap_step()},
                  values.at(i, box.j.begin, u, v),
                  {merged ? values.v : values.j, 1},
                  pixels,
                  p_.taps(),
                  {}});
  });
}

View Mask::load(const Box& box, const Taps& taps, float* tile, float* line) const {
  if (is_direct(p_, operand_) && !p_.logits) {
    const int64_t y = operand_.y, x = operand_.x;
    return {reinterpret_cast<float*>(address(0, 0, 0, 0, 0)), 0, y * p_.scale, x * p_.scale, y, x, p_.kernel, 1};
  }
  const View values = weights_view(tile, box, taps);
  if (taps.a.size() * taps.b.size() == p_.taps()) {
    for_each_line(box, values, isa_.load);
    if (p_.logits) isa_.softmax(tile, box.i.size() * values.i / p_.taps(), p_.taps());
    return values;
  }
  // A part of the window goes pixel by pixel, since the softmax needs all of it.
  const Range rows = p_.logits ? Range{0, p_.kernel} : taps.a;
  for_each_run(box, false, p_.scale, [&](int64_t i, int64_t u, int64_t v, int64_t, bool) {
    for (int64_t j = box.j.begin; j < box.j.end; ++j) {
      const int64_t first = rows.begin * p_.kernel;
      isa_.load({p_.dtype,
                 address(i, j, u, v, first),
                 {0, tap_step()},
                 line + first,
                 {0, 1},
                 1,
                 rows.size() * p_.kernel,
                 {}});
      if (p_.logits) isa_.softmax(line, 1, p_.taps());
      for (int64_t a = taps.a.begin; a < taps.a.end; ++a) {
        std::copy_n(line + a * p_.kernel + taps.b.begin, taps.b.size(), values.at(i, j, u, v, a, taps.b.begin));
      }
    }
  });
  return values;
}

void Mask::store(const Box& box, const View& values) const {
  for_each_line(box, values, [&](const LoadArgs& line) { put(isa_, line); });
}

}  // namespace tilefold::cpu::carafe
