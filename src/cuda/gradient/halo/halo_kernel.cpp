// The host's side of gradient_halo.cu.
#include "core/views.hpp"
#include "cuda/conv/folding.hpp"
#include "cuda/conv/halo/hopper.hpp"
#include "cuda/gradient/halo/halo_plan.hpp"

namespace tilefold::cuda {
namespace {

static_assert(std::max(2 * sizeof(TensorMap), sizeof(GradientBoxMaps)) + sizeof(HaloGradientArguments) <= 4096);

void list_rows(const HaloGradientPlan& plan, HaloGradientArguments& a) {
  const RowBlocks& rows = *plan.rows;
  std::fill_n(a.atoms, kMaxAtoms, kNoAtom);
  int boxes = 0;
  for (int64_t index = 0; index < plan.classes; ++index) {
    const int64_t first = index * plan.class_blocks();
    const std::pair<int64_t, int64_t> read = rows.boxes_of(first, plan.class_blocks());
    for (int64_t i = read.first; i < read.second; ++i) {
      const auto& [origin, chunk] = rows.boxes[i];
      a.boxes[boxes++] = {{static_cast<short>(origin[0]), static_cast<short>(origin[1]), static_cast<short>(origin[2])},
                          static_cast<short>(chunk * rows.atom_channels)};
    }
    a.first_box[index + 1] = static_cast<u8>(boxes);
    const auto offset = [&](int64_t atom) {
      const auto& [box, tap, pixel] = rows.atoms[atom];
      return ((box - read.first) * plan.box_pitch() +
              plan.shape.row_of({0, pixel[0], pixel[1], pixel[2]}) * rows.row_bytes) /
             16;
    };
    for (int64_t i = 0; i < std::min(plan.class_blocks(), std::ssize(rows.blocks) - first); ++i) {
      const auto [atom, count] = rows.blocks[first + i];
      const int64_t listed = index * plan.consumers * plan.blocks + i;
      a.blocks[listed] = static_cast<u32>((count > 1 ? offset(atom + 1) - offset(atom) : 0) << 16 | offset(atom));
      for (int64_t j = 0; j < count; ++j) {
        const RowBlocks::Atom& one = rows.atoms[atom + j];
        a.atoms[listed * rows.atoms_in_block() + j] =
            static_cast<u16>(rows.boxes[one.box].chunk << kAtomTapBits | one.tap);
      }
    }
  }
}

class HaloGradient final : public TunedGradient {
 public:
  HaloGradient(const HaloGradientPlan& plan, const Target& target)
      : TunedGradient(plan.problem(), target), plan_(plan) {
    const auto narrow = [](int64_t value) { return static_cast<int>(value); };
    const Problem& p = problem();
    const TileShape& shape = plan.shape;
    HaloGradientArguments& a = arguments_;
    a.classes = divisor(plan.classes);
    a.column_tiles = divisor(plan.column_tiles());
    a.row_tiles = divisor(plan.row_tiles());
    a.bundles = divisor(plan.bundles());
    a.group_in = divisor(p.in_channels);
    a.bundle_groups = narrow(plan.bundle), a.groups = narrow(p.groups), a.group_out = narrow(p.out_channels);
    a.tile_channels = narrow(plan.rows->channels());
    a.splits = narrow(plan.splits), a.round_tiles = narrow(plan.round_tiles());
    for (int i = 0; i < 4; ++i) a.tile[i] = narrow(shape.tile[i]);
    for (int i = 0; i < kAxes; ++i) a.kernel[i] = divisor(p.axes[i].kernel), a.step[i] = narrow(p.axes[i].stride);
    a.images_inner = shape.images_inner;
    a.stages = narrow(plan.stages), a.stage_bytes = narrow(plan.stage_bytes());
    a.box_pitch = narrow(plan.box_pitch()), a.box_bytes = narrow(shape.rows() * plan.rows->row_bytes);
    a.y_start = narrow(plan.most_boxes * plan.box_pitch()), a.y_bytes = narrow(pixels_of(shape) * plan.y_row_bytes());
    a.step_count = narrow(pixels_of(shape) / step_pixels(p));
    for (int64_t step = 0; step < a.step_count; ++step) {
      const int64_t first = row_of_pixel(shape, step * step_pixels(p)),
                    second = row_of_pixel(shape, (step + 1) * step_pixels(p) - 8);
      a.steps[step] = static_cast<u32>(((second - first) << 16 | first) * (plan.rows->row_bytes / 16));
    }
    list_rows(plan, a);
  }

  [[nodiscard]] Kernel::Needs needs() const override {
    const Slabs& slabs = *plan_.slabs;
    return {.estimated_seconds = seconds_of(cycles(plan_, target(), chip_of(target()).gradient), target()),
            .workspace_bytes = static_cast<size_t>(slabs.bytes() + plan_.copies().bytes()),
            .detail = cat(plan_.classes, " classes of ", plan_.consumers, "x", plan_.blocks, " blocks by ",
                          plan_.columns, " columns, ", plan_.rows->chunks, "x", plan_.rows->atom_channels, " channels",
                          plan_.oriented.swapped ? ", swapped" : "",
                          plan_.bundle > 1 ? cat(", ", plan_.bundle, " groups bundled") : "", "; tile ",
                          Dims(plan_.shape.tile), " in ", plan_.most_boxes, " of ", Dims(plan_.shape.box),
                          plan_.shape.images_inner ? " by images" : "", ", ", plan_.stages, " stages, ", plan_.parts(),
                          " parts, ", plan_.splits, " splits", plan_.apart ? " apart" : "",
                          slabs.bytes() > 0 ? cat(", copied in ", slabs.count(), " slabs") : "")};
  }

  [[nodiscard]] Program program() const override {
    Program program = new_program("cuda/gradient/halo/gradient_halo.cu");
    program.set("CONSUMERS", plan_.consumers);
    program.set("BLOCKS", plan_.blocks);
    program.set("COLUMNS", plan_.columns);
    program.set("X_ROW", plan_.rows->row_bytes);
    program.set("Y_ROW", plan_.y_row_bytes());
    program.set("OPERAND", gradient_operand(problem()));
    program.define("WGMMA", plan_.wgmma ? "1" : "0");
    program.define("TURNS", plan_.turns() ? "1" : "0");
    if (plan_.wgmma) {
      define_wgmma(program, problem(), gradient_operand(problem()), static_cast<int>(plan_.columns),
                   plan_.turns() ? WgmmaForm::rows_in_registers : WgmmaForm::both_transposed);
    }
    return program;
  }

  void compile() const override {
    TunedGradient::compile();
    for (const Program& copy : plan_.slabs->programs(target())) Module::of(copy, problem().device.index);
  }

  void run(const WeightGradientArgs& given) const override {
    const DeviceScope scope(problem().device.index);
    const WeightGradientArgs args = plan_.oriented.arrange(given);
    const Copies copies = plan_.copies();
    char* const sums = static_cast<char*>(args.workspace) + plan_.slabs->bytes();
    HaloGradientArguments a = arguments_;
    a.to = copies.destination(problem(), args.w, sums);
    const Destination& to = a.to;
    a.stores_runs = to.narrow && to.in == 1 && alignment_of(to.data) == 16 &&
                    (problem().in_channels % 16 | (to.group | to.out | to.tap[0] | to.tap[1] | to.tap[2]) % 4) == 0;
    for (int64_t index = 0; index < plan_.slabs->count(); ++index) {
      const auto [slab, x, y] = plan_.slabs->stage(index, args);
      int64_t count = ceil_div(slab.batch, a.tile[0]);
      for (int i = 0; i < kAxes; ++i) {
        a.tiles[i] = divisor(ceil_div(slab.axes[i].out, a.tile[i + 1]));
        a.pad[i] = static_cast<int>(slab.axes[i].pad);
        count *= a.tiles[i].value;
      }
      a.tile_count = static_cast<int>(count);
      a.to.add = index > 0;
      const Grid grid{plan_.parts() * plan_.splits, static_cast<int>(plan_.consumers + 1) * 128,
                      plan_.spare_bytes() + plan_.stages * plan_.stage_bytes()};
      const MapShape x_map = map_of(slab, true), y_map = map_of(slab, false);
      if (plan_.wgmma) {
        launch(Entry::run, grid, args.context, std::array{x_map.at(x), y_map.at(y)}, a);
      } else {
        launch(Entry::run, grid, args.context, GradientBoxMaps{x_map.for_threads(x), y_map.for_threads(y)}, a);
      }
    }
    finish(copies, sums, args);
  }

 private:
  [[nodiscard]] MapShape map_of(const Problem& slab, bool of_x) const {
    const Operand& operand = of_x ? slab.x : slab.y;
    const Index4& box = of_x ? plan_.shape.box : plan_.shape.tile;
    const int64_t row_bytes = of_x ? plan_.rows->row_bytes : plan_.y_row_bytes();
    const int first = plan_.shape.images_inner ? 2 : 1;
    const int64_t size = plan_.size();
    MapShape map(static_cast<Type>(operand.dtype), row_bytes);
    map.set(0, slab.groups * (of_x ? slab.in_channels : slab.out_channels), size, row_bytes / size, 1);
    map.set(plan_.shape.images_inner ? 1 : 4, slab.batch, operand.batch_stride * size, box[0], 1);
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = slab.axes[i];
      map.set(first + 2 - i, of_x ? axis.in : axis.out, operand.stride[i] * size, box[i + 1], of_x ? axis.stride : 1);
    }
    return map;
  }

  HaloGradientPlan plan_;
  HaloGradientArguments arguments_{};
};

}  // namespace

std::unique_ptr<const WeightKernel> make_halo_gradient(const HaloGradientPlan& plan, const Target& target) {
  return std::make_unique<const HaloGradient>(plan, target);
}

}  // namespace tilefold::cuda
