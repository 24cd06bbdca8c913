// The middle stage for late weights, which are packed untransformed.
//
// Where weights serve one run of few tiles, writing all their points to memory and reading them back costs more than
// the products. Here a task transforms a few input channels of one panel at a time, and multiplies each line of points
// while it is in the cache. Every piece has all its taps.
#include "cpu/conv/winograd/task.hpp"

namespace tilefold::cpu::winograd {
namespace {

class LateProduct {
 public:
  LateProduct(const Arrangement& arrangement, Work& work, int64_t index, const ProductArgs& call)
      : arrangement_(arrangement),
        tables_(arrangement.tables[index]),
        points_(arrangement.layout.products[index]),
        work_(work),
        call_(call),
        inputs_(static_cast<const float*>(call.a)),
        sums_(static_cast<float*>(call.c)),
        plane_(odd_lines(call.row_count * call.c_step)) {
    call_.steps = tables_.steps.data();
  }

  void compute(const float* weights, int64_t columns) {
    const int64_t channels = arrangement_.problem.in_channels, taps = std::ssize(tables_.taps);
    const int64_t depth = Pieces::even(channels, arrangement_.tiling.depth, 1).size;
    arrangement_.layout.panels.for_each(columns, [&](int64_t first, int64_t, int64_t width) {
      call_.columns = width;
      first_column_ = first;
      for (int64_t in = 0; in < channels; in += depth) {
        call_.depth = std::min(depth, channels - in);
        row_ = odd_lines(call_.depth * width);
        const Rows own = {weights, taps * width};
        ahead_ = weights += call_.depth * taps * width;
        ahead_floats_ = ceil_div(call_.depth * taps * width, std::ssize(points_.pieces));
        first_input_ = in;
        for_each_index(points_.piece_counts(), [&](const Index3& piece) {
          multiply_piece(own, piece);
          first_input_ += arrangement_.tiling.piece_pitch;
        });
      }
    });
  }

 private:
  // A panel's row for each input channel in hand, at each place of a box of taps or points.
  struct Rows {
    const float* first;
    int64_t channel_step;
    Index3 step{};
  };

  // Along one axis, into `buffer`, which it moves past the result. The axes before it have one place.
  [[nodiscard]] Rows transform(const Rows& from, int axis, float*& buffer) const {
    const auto& covers = points_.covers;
    const Cover& cover = covers[axis];
    if (cover.points == 1 && axis < 2) return from;
    const int64_t y_taps = axis < 1 ? covers[1].taps : 1, x_taps = axis < 2 ? covers[2].taps : 1;
    Rows to{buffer, call_.columns, {0, x_taps * row_, row_}};
    to.step[axis] = y_taps * x_taps * row_;
    TransformArgs args{
        {}, {}, {call_.depth, from.channel_step, to.channel_step}, {x_taps, from.step[2], row_}, call_.columns};
    if (x_taps == 1) std::swap(args.outer, args.inner);
    for (int64_t y = 0; y < y_taps; ++y) {
      for (int i = 0; i < cover.taps; ++i) args.from[i] = from.first + i * from.step[axis] + y * from.step[1];
      for (int i = 0; i < cover.points; ++i) args.to[i] = buffer + i * to.step[axis] + y * to.step[1];
      arrangement_.dot.winograd(cover.outputs, cover.taps).weights(args);
    }
    buffer += cover.points * to.step[axis];
    return to;
  }

  void multiply_piece(Rows taps, const Index3& piece) {
    const auto& covers = points_.covers;
    for (int64_t i = kAxes - 1, step = call_.columns; i >= 0; step *= covers[i--].tap_count) {
      taps.first += covers[i].piece(piece[i]).first_tap * step;
      taps.step[i] = covers[i].tap_step * step;
    }
    float* after_planes = arrangement_.late_weights.in(work_.scratch);
    Rows plane = transform(taps, 0, after_planes);
    for (int64_t z = 0, point = 0; z < covers[0].points; ++z, plane.first += plane.step[0]) {
      float* after_lines = after_planes;
      Rows line = transform(plane, 1, after_lines);
      for (int64_t y = 0; y < covers[1].points; ++y, line.first += line.step[1]) {
        float* buffer = after_lines;
        const Rows done = transform(line, 2, buffer);
        for (int64_t x = 0; x < covers[2].points; ++x) multiply_point(point++, done.first + x * done.step[2]);
      }
    }
  }

  void multiply_point(int64_t point, const float* weights) {
    const float* inputs = inputs_ + point * tables_.plane + first_input_;
    call_.a = inputs;
    call_.b = weights;
    call_.c = sums_ + point * plane_ + first_column_;
    call_.addend = first_input_ == 0 ? nullptr : call_.c;
    // Inputs are read in runs too short for the hardware to foresee.
    work_.queue.restart(1);
    if (point + 1 < points_.point_count())
      work_.queue.add(inputs + tables_.plane, sizeof(float), {tables_.tile_pitch, 1}, call_.row_count, call_.depth);
    call_.lookahead = work_.queue.take(1, ahead_, ahead_floats_);
    ahead_ += ahead_floats_;
    arrangement_.dot.multiply_panel(call_);
  }

  const Arrangement& arrangement_;
  const Tables& tables_;
  const PointProducts& points_;
  Work& work_;
  ProductArgs call_;
  const float* inputs_;
  float* sums_;
  int64_t plane_;
  int64_t row_ = 0;  // floats between the places of transformed Rows
  int64_t first_column_ = 0, first_input_ = 0;
  const float* ahead_ = nullptr;  // the weights to prefetch, and how many with each product
  int64_t ahead_floats_ = 0;
};

}  // namespace

void multiply_late(const Arrangement& arrangement, Work& work, int64_t product, const ProductArgs& call,
                   const float* weights, int64_t columns) {
  LateProduct(arrangement, work, product, call).compute(weights, columns);
}

}  // namespace tilefold::cpu::winograd
