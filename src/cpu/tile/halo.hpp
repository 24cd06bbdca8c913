// The input that a box of positions reads, and where each pixel of it lies in the staged tile.
//
// Along each axis the tile is a list of segments. Usually one segment, the window, serves every tap. Where stride or
// dilation would leave most of a window unread, there is a segment for each remainder by the stride, or for each tap.
// So a tile never holds more than taps times positions, whatever the geometry.
#pragma once

#include <vector>

#include "cpu/runtime/grid.hpp"
#include "cpu/tile/lowering.hpp"
#include "cpu/tile/tensor_io.hpp"

namespace tilefold::cpu {

class HaloAxis {
 public:
  /// A run of the tile that holds the inputs `start + i * source_step()`, counted from those of the box's first
  /// position.
  struct Segment {
    int64_t start;
    int64_t extra;  ///< pixels beyond those that its first tap reads
    int64_t place;
  };

  HaloAxis() = default;
  /// With `strided_window`, neighbouring positions may lie more than one pixel apart in the tile.
  HaloAxis(const LoweredAxis& axis, bool strided_window);

  [[nodiscard]] int64_t extent(int64_t positions) const { return extent(best_mode(positions), positions); }
  [[nodiscard]] int64_t segment_count(int64_t positions) const { return modes_[best_mode(positions)].segments; }
  [[nodiscard]] int64_t source_step(int64_t positions) const { return best_mode(positions) == kWindow ? 1 : in_step_; }

  /// Fixes the layout for boxes of up to this many positions. The members below need it.
  void settle(int64_t positions);
  [[nodiscard]] int64_t position_step() const { return mode_ == kWindow ? in_step_ : 1; }
  /// Where the first position's tap with this offset lies.
  [[nodiscard]] int64_t place(int64_t offset) const;

  /// Calls `visit(first input, input step, pixels, place)` for each segment.
  template <class Visit>
  void for_each_segment(int64_t first, int64_t positions, Visit visit) const {
    for (const Segment& segment : segments_) {
      visit(first * in_step_ + segment.start, mode_ == kWindow ? 1 : in_step_,
            (positions - 1) * position_step() + 1 + segment.extra, segment.place);
    }
  }

 private:
  enum Mode { kWindow, kByRemainder, kByTap };
  struct Summary {
    int64_t segments = 0, extra = 0;
  };

  [[nodiscard]] int64_t extent(Mode mode, int64_t positions) const {
    return modes_[mode].segments * ((positions - 1) * (mode == kWindow ? in_step_ : 1) + 1) + modes_[mode].extra;
  }
  [[nodiscard]] Mode best_mode(int64_t positions) const;
  [[nodiscard]] int64_t segment_of(Mode mode, int64_t tap) const;
  [[nodiscard]] std::vector<Segment> segments(Mode mode) const;

  std::vector<int64_t> offsets_;  // distinct and rising
  int64_t in_step_ = 1, remainders_ = 1;
  bool strided_window_ = false;
  std::array<Summary, 3> modes_{};
  Mode mode_ = kWindow;
  std::vector<Segment> segments_;
};

class Halo {
 public:
  Halo(const Lowering& lowering, bool strided_window);

  [[nodiscard]] const HaloAxis& axis(int i) const { return axes_[i]; }
  /// The pixels of the tile for a box of this size.
  [[nodiscard]] double pixels(const Index5& size) const;
  void settle(const Index5& size);

  /// Pixels of the tile between neighbouring images, z, y and x.
  [[nodiscard]] const Index5& pitch() const { return pitch_; }
  [[nodiscard]] int64_t place(const Tap& z, const Tap& y, const Tap& x) const {
    return axes_[0].place(z.offset) * pitch_[kZ] + axes_[1].place(y.offset) * pitch_[kY] + axes_[2].place(x.offset);
  }

  /// The same for each tap of the lowering.
  [[nodiscard]] std::vector<int64_t> places(const Lowering& lowering) const {
    return lowering.list_taps([&](auto... taps) { return place(taps...); });
  }
  /// The distances between neighbouring positions, where a pixel takes `pixel`.
  [[nodiscard]] Index5 position_steps(int64_t pixel) const {
    return {0, pitch_[kImages] * pixel, pitch_[kZ] * pixel, pitch_[kY] * pixel, axes_[2].position_step() * pixel};
  }

  /// Calls `visit(row, pixel)` for each row of x that the box reads, with its place in the tile.
  template <class Visit>
  void for_each_row(const Box& box, int64_t first_channel, int64_t channels, Visit visit) const {
    const auto each = [&](int i, auto inner) {
      axes_[i].for_each_segment(box.first[kZ + i], box.size[kZ + i],
                                [&](auto first, auto step, auto count, auto place) {
                                  for (int64_t j = 0; j < count; ++j)
                                    inner(first + j * step, (place + j) * pitch_[kZ + i]);
                                });
    };
    for (int64_t n = 0; n < box.size[kImages]; ++n) {
      each(0, [&](int64_t z, int64_t z_place) {
        each(1, [&](int64_t y, int64_t y_place) {
          axes_[2].for_each_segment(box.first[kX], box.size[kX], [&](auto x, auto step, auto count, auto place) {
            visit(Row{box.first[kImages] + n, {z, y, x}, count, step, first_channel, channels},
                  n * pitch_[kImages] + z_place + y_place + place);
          });
        });
      });
    }
  }

 private:
  std::array<HaloAxis, kAxes> axes_;
  Index5 pitch_{};
};

}  // namespace tilefold::cpu
