// Winograd's last stage: the transform along x, a line at a time, on the way to y.
#include <utility>

#include "cpu/conv/winograd/task.hpp"

namespace tilefold::cpu::winograd {
namespace {

class Outputs {
 public:
  Outputs(const Arrangement& arrangement, Work& work)
      : arrangement_(arrangement),
        problem_(arrangement.problem),
        tiling_(arrangement.tiling),
        lowering_(arrangement.lowering),
        work_(work) {}

  void transform(const Column& column, const float* bias) const {
    for_each_run(tiling_, work_, [&](Strip strip, int64_t first_sum) {
      strip.first_tile = first_sum;
      for_each_line(column, strip,
                    [&](int64_t z, int64_t y, const Row& row) { store_line(column, strip, z, y, row, bias); });
    });
  }

  void expect(const Column& column) const {
    tiling_.for_each_strip(work_.first_bundle, work_.bundles, [&](const Strip& strip) {
      for_each_line(column, strip, [&](int64_t, int64_t, const Row& first) {
        for_each_stretch(column, strip, first,
                         [&](const Row& row, int64_t) { work_.io.expect_store(row, work_.queue); });
      });
    });
  }

 private:
  // Calls `visit(z, y, row)` for each line of positions that the strip has within y. `row` starts at its first output.
  template <class Visit>
  void for_each_line(const Column& column, const Strip& strip, Visit visit) const {
    const Unit& unit = lowering_.units[column.unit];
    const auto& axes = tiling_.scheme.axes;
    const int64_t channel = column.group * problem_.out_channels + column.block * tiling_.blocks.size;
    for_each_index({axes[0].outputs, axes[1].outputs, 1}, [&](const Index3& at) {
      Row row{strip.image, {}, 0, 1, channel, tiling_.blocks.size_of(column.block)};
      for (int i = 0; i < kAxes; ++i) {
        const LoweredAxis& axis = lowering_.axes[i];
        row.at[i] = (strip.position[i] + at[i] * axes[i].gap) * axis.out_step + axis.phases[unit.phase[i]].first_output;
        if (row.at[i] >= problem_.axes[i].out || (i < 2 && row.at[i] < 0)) return;
      }
      visit(at[0], at[1], row);
    });
  }

  // Calls `visit(row, position)` for each contiguous stretch of a line's outputs, with its place in the line.
  template <class Visit>
  void for_each_stretch(const Column& column, const Strip& strip, Row row, Visit visit) const {
    const int64_t phases = lowering_.units[column.unit].phases, out_step = lowering_.axes[2].out_step;
    const int64_t width = tiling_.interleaved, gap = tiling_.scheme.axes[2].gap, first = row.at[2];
    const int64_t places = strip.bundles * tiling_.scheme.axes[2].outputs;
    if (phases == out_step && width == gap) {
      row.pixels = places * width * phases;
      return visit(row, 0);
    }
    const int64_t run = phases == out_step ? strip.interleaved : 1;
    row.pixels = run * phases;
    for (int64_t place = 0; place < places; ++place) {
      for (int64_t i = 0; i < strip.interleaved; i += run) {
        row.at[2] = first + (place * gap + i) * out_step;
        visit(row, place * width + i);
      }
    }
  }

  // The output transform along x of one line, from each of the unit's products, to pixels `step` apart.
  void transform_line(const Unit& unit, const Strip& strip, int64_t z, int64_t y, const float* bias, int64_t channels,
                      float* line, int64_t step, Bounds bounds) const {
    const int64_t width = tiling_.interleaved, tiles = work_.tiles, pitch = unit.phases * step;
    const float* sums = arrangement_.sums.in(work_.scratch);
    for (int64_t index = unit.first_product; index < unit.first_product + unit.products; ++index) {
      const Product& product = lowering_.products[index];
      const PointProducts& points = arrangement_.layout.products[index];
      const Cover& x = points.covers[2];
      const int64_t columns = product.phases * channels, padded = arrangement_.layout.panels.padded(columns);
      const int64_t plane = odd_lines(tiles * padded), run = step == channels ? product.phases : 1;
      const float* from = sums + (z * points.covers[1].points + y) * x.points * plane + strip.first_tile * padded;
      TransformArgs args{
          {}, {}, {width, padded, pitch}, {strip.bundles, width * padded, x.outputs * width * pitch}, run * channels};
      if (width > 1) std::swap(args.outer, args.inner);
      args.bias = bias;
      args.bounds = bounds;
      args.shift = points.doublings();
      for (int64_t phase = 0; phase < product.phases; phase += run) {
        float* to = line + (product.first_phase + phase - unit.phase[2]) * step;
        for (int k = 0; k < x.points; ++k) args.from[k] = from + k * plane + phase * channels;
        for (int k = 0; k < x.outputs; ++k) args.to[k] = to + k * width * pitch;
        arrangement_.dot.winograd(x.outputs, work_.plain_turn ? 1 : x.taps).output(args);
      }
      sums += points.point_count() * plane;
      bias += arrangement_.layout.product_floats(index, columns);
    }
  }

  // Bundles that lie within y go there directly if they may. The others pass through a line of scratch memory.
  void store_line(const Column& column, const Strip& strip, int64_t z, int64_t y, const Row& row,
                  const float* bias) const {
    const Unit& unit = lowering_.units[column.unit];
    const int64_t pixels = tiling_.scheme.axes[2].outputs * tiling_.interleaved * lowering_.axes[2].out_step;
    const auto part = [&](int64_t first, int64_t end, bool plainly) {
      if (first == end) return;
      Strip own = strip;
      own.bundles = end - first;
      own.first_tile += first * tiling_.interleaved;
      Row start = row;
      start.at[2] += first * pixels;
      if (plainly) {
        float* to = static_cast<float*>(work_.args.y) + problem_.y.offset(row.image, row.first_channel, start.at);
        return transform_line(unit, own, z, y, bias, row.channels, to, problem_.y.stride[2], output_bounds(problem_));
      }
      float* line = arrangement_.staged.in(work_.scratch);
      transform_line(unit, own, z, y, bias, row.channels, line, row.channels, kUnbounded);
      for_each_stretch(column, own, start, [&](const Row& run, int64_t position) {
        arrangement_.arithmetic.store(work_.io, work_.args, run, line + position * unit.phases * row.channels);
      });
    };
    if (!tiling_.writes_plainly) return part(0, strip.bundles, false);
    const int64_t first = row.at[2] < 0 ? 1 : 0, room = problem_.axes[2].out - row.at[2];
    const int64_t end = room >= strip.bundles * pixels ? strip.bundles : std::max(room / pixels, first);
    part(0, first, false);
    part(first, end, true);
    part(end, strip.bundles, false);
  }

  const Arrangement& arrangement_;
  const Problem& problem_;
  const Tiling& tiling_;
  const Lowering& lowering_;
  Work& work_;
};

}  // namespace

void transform_outputs(const Arrangement& arrangement, Work& work, const Column& column, const float* bias) {
  Outputs(arrangement, work).transform(column, bias);
}

void expect_outputs(const Arrangement& arrangement, Work& work, const Column& column) {
  Outputs(arrangement, work).expect(column);
}

}  // namespace tilefold::cpu::winograd
