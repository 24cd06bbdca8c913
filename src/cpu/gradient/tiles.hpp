// Tiles of pixels: a box of y's positions, and the halo of x that serves all of its taps.
#pragma once

#include "cpu/gradient/reduction.hpp"
#include "cpu/tile/halo.hpp"

namespace tilefold::cpu::gradient {

class Tiles {
 public:
  /// The most terms that are summed in registers.
  static constexpr int64_t kMostDepth = 256;

  /// A term of a sum is `run` positions along x: one, or a vector of them.
  Tiles(const Problem& problem, int64_t run);

  /// The sizes of a tile that is being weighed.
  struct Shape {
    double depth;
    double y_rows, y_pixels;  ///< the pixels are those of one row
    double x_rows, x_pixels;
    int64_t x_step;  ///< between the pixels of a row, in x itself
  };
  /// Takes the cheapest cut. `cycles` may answer kDoesNotFit, but not for a single term.
  void choose(const std::function<double(const Shape&)>& cycles);

  [[nodiscard]] int64_t count() const { return grid_.tasks(); }
  [[nodiscard]] double mean_cycles() const { return grid_.cycles / real(count()); }
  [[nodiscard]] int64_t most_depth() const { return positions_in(grid_.largest()); }
  [[nodiscard]] int64_t halo_pixels() const { return halo_pixels_; }
  [[nodiscard]] std::string describe() const;

  /// In positions. Along x it is whole runs, which may end past y.
  [[nodiscard]] Box box(int64_t tile) const;
  [[nodiscard]] const Halo& halo() const { return halo_; }

  /// Where each tap's first term lies in a halo whose pixels are `pitch` floats apart.
  [[nodiscard]] std::vector<int64_t> tap_offsets(int64_t pitch) const;
  /// How far from there each term lies. Returns how many there are.
  int64_t list_steps(const Box& box, int64_t pitch, int64_t* steps) const;

  /// Calls `visit(row, position)` for each row of y in the box, with the count of the positions before it.
  template <class Visit>
  static void for_each_y_row(const Box& box, int64_t first_channel, int64_t channels, Visit visit) {
    int64_t position = 0;
    for_each_index({box.size[kImages], box.size[kZ], box.size[kY]}, [&](const Index3& at) {
      visit(Row{box.first[kImages] + at[0],
                {box.first[kZ] + at[1], box.first[kY] + at[2], box.first[kX]},
                box.size[kX],
                1,
                first_channel,
                channels},
            position);
      position += box.size[kX];
    });
  }

 private:
  [[nodiscard]] Index5 in_positions(Index5 runs) const {
    runs[kX] *= run_;
    return runs;
  }

  int64_t run_;
  Lowering lowering_;
  Halo halo_;
  Grid grid_;
  int64_t halo_pixels_ = 0;
};

}  // namespace tilefold::cpu::gradient
