// The middle stage for the bundles that are outside the layer's Limits: the definition's own sums.
//
// Their inputs are copied where the transforms would have put them, so a piece's point (z, y, x) is simply that pixel
// of its window. An output's sum goes to the point of its place in the tile, from where it is copied to y.
#include "cpu/conv/winograd/task.hpp"

namespace tilefold::cpu::winograd {
namespace {

class PlainProduct {
 public:
  PlainProduct(const Arrangement& arrangement, Work& work, int64_t index, const float* inputs, const float* weights,
               int64_t columns, float* sums)
      : arrangement_(arrangement),
        tables_(arrangement.tables[index]),
        covers_(arrangement.layout.products[index].covers),
        work_(work),
        inputs_(inputs),
        weights_(weights),
        columns_(columns),
        sums_(sums),
        rows_(arrangement.plain_rows.in(work.scratch)),
        places_(rows_ + kPlainRows),
        steps_(places_ + kPlainRows) {}

  void compute() {
    const Tiling& tiling = arrangement_.tiling;
    const Cover &z = covers_[0], &y = covers_[1], &x = covers_[2];
    const int64_t padded = arrangement_.layout.panels.padded(columns_), plane = odd_lines(work_.tiles * padded);
    // Batches are as even as can be, since each reads all the weights.
    const int64_t batch = Pieces::even(work_.tiles * z.outputs * y.outputs * x.outputs, kPlainRows, 1).size;
    for_each_run(tiling, work_, [&](const Strip& run, int64_t first_sum) {
      for (int64_t tile = 0; tile < run.bundles * tiling.interleaved; ++tile) {
        if (tile % tiling.interleaved >= run.interleaved) continue;
        Index3 first = run.position;
        first[2] += tile / tiling.interleaved * x.outputs * tiling.scheme.axes[2].gap + tile % tiling.interleaved;
        for_each_index({z.outputs, y.outputs, x.outputs}, [&](const Index3& at) {
          for (int i = 0; i < kAxes; ++i) {
            if (!tables_.wanted[i].has(first[i] + at[i] * tiling.scheme.axes[i].gap)) return;
          }
          const int64_t point = (at[0] * y.points + at[1]) * x.points + at[2];
          rows_[count_] = point * tables_.plane + (run.first_tile + tile) * tables_.tile_pitch;
          places_[count_] = point * plane + (first_sum + tile) * padded;
          if (++count_ == batch) multiply();
        });
      }
    });
    if (count_ > 0) multiply();
  }

 private:
  // The listed rows, with sums over (input channel, tap) in blocks.
  void multiply() {
    const int64_t taps = std::ssize(tables_.taps), terms = taps * arrangement_.problem.in_channels;
    const int64_t depth = Pieces::even(terms, kPlainDepth, 1).size;
    float* partial = arrangement_.plain_sums.in(work_.scratch);
    ProductArgs call{};
    call.a = inputs_;
    call.rows = rows_;
    call.row_count = count_;
    call.steps = steps_;
    arrangement_.layout.panels.for_each(columns_, [&](int64_t first, int64_t, int64_t width) {
      call.columns = call.addend_step = call.c_step = width;
      for (int64_t k = 0, in = 0, tap = 0; k < terms; k += depth) {
        call.depth = std::min(depth, terms - k);
        for (int64_t i = 0; i < call.depth; ++i) {
          steps_[i] = tables_.taps[tap] + in;
          if (++tap == taps) tap = 0, ++in;
        }
        const bool last = k + depth >= terms;
        const float* weights = weights_ + first * terms + k * width;
        call.b = weights;
        call.addend = k == 0 ? nullptr : partial;
        call.c = last ? sums_ + first : partial;
        call.c_rows = last ? places_ : nullptr;
        call.lookahead = work_.queue.take(call.depth * width, weights + call.depth * width, call.depth * width);
        arrangement_.dot.multiply_panel(call);
      }
    });
    count_ = 0;
  }

  const Arrangement& arrangement_;
  const Tables& tables_;
  const std::array<Cover, kAxes>& covers_;
  Work& work_;
  const float *inputs_, *weights_;
  int64_t columns_;
  float* sums_;
  int64_t *rows_, *places_, *steps_;
  int64_t count_ = 0;
};

}  // namespace

void multiply_plainly(const Arrangement& arrangement, Work& work, int64_t product, const float* inputs,
                      const float* weights, int64_t columns, float* sums) {
  PlainProduct(arrangement, work, product, inputs, weights, columns, sums).compute();
}

}  // namespace tilefold::cpu::winograd
