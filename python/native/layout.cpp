// Conversions to and from blocked layouts for tensors of fixed strides, so that a call passes only addresses.
#include "bindings.hpp"
#include "core/blocked.hpp"
#include "core/text.hpp"
#include "openmp.hpp"

namespace tilefold::python {
namespace {

// Bits are copied as they are, so a tensor of any type can pass for one of a known type of its width.
TensorDesc desc_of(Layout layout, int bits, const char* name) {
  std::get<2>(layout) = "float32";
  TensorDesc desc = view_of(layout, name);
  desc.dtype = bits == 8 ? DType::uint8 : bits == 16 ? DType::float16 : bits == 32 ? DType::float32 : DType::float64;
  return desc;
}

class Conversion {
 public:
  /// `shape` is that of the plain output, and None where the output is the blocked tensor.
  Conversion(const std::string& layout, int64_t groups, int64_t c0, const std::optional<Integers>& shape,
             bool channels_last, const Layout& a, const std::optional<Layout>& out, int bits, int openmp_threads)
      : layout_(parse_layout(layout, "layout")),
        groups_(groups),
        unblocks_(shape.has_value()),
        from_(desc_of(a, bits, "a")),
        openmp_(openmp_threads) {
    if (shape) {
      to_ = {from_.dtype, Dims(*shape), format_of(channels_last), from_.device};
      check_blocked(from_, "a", to_.shape, layout_, groups);
    } else {
      to_ = blocked_desc(from_, layout_, c0, groups);
    }
    if (!out) return;
    const TensorDesc given = desc_of(*out, bits, "out");
    require(given.shape == to_.shape, "out has shape ", given.shape, ", but the result has shape ", to_.shape);
    to_ = given;
  }

  [[nodiscard]] std::tuple<Integers, Integers> output() const {
    return {Integers(to_.shape.begin(), to_.shape.end()), Integers(to_.strides.begin(), to_.strides.end())};
  }

  void run(Address a, Address out, Address stream) {
    (unblocks_ ? from_layout : to_layout)({pointer(a), from_}, {pointer(out), to_}, layout_, groups_,
                                          openmp_.context(pointer(stream)));
  }

 private:
  BlockedLayout layout_;
  int64_t groups_;
  bool unblocks_;
  TensorDesc from_, to_;
  OpenMP openmp_;
};

}  // namespace

void bind_layout(nb::module_& module) {
  nb::class_<Conversion>(module, "Conversion")
      .def(nb::init<const std::string&, int64_t, int64_t, const std::optional<Integers>&, bool, const Layout&,
                    const std::optional<Layout>&, int, int>())
      .def("output", &Conversion::output)
      .def("run", &Conversion::run, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace tilefold::python
