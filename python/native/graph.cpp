// Graphs and their runners, for tilefold.torch._capture and _compiler. The builders keep their C++ names.
#include <algorithm>
#include <utility>

#include "bindings.hpp"
#include "core/text.hpp"
#include "graph/compose.hpp"
#include "graph/fusion.hpp"
#include "openmp.hpp"
#include "reference/graph.hpp"
#include "runner/runner.hpp"
#include "tensors.hpp"

namespace nanobind::detail {

template <>
struct type_caster<tilefold::Dims> {
  NB_TYPE_CASTER(tilefold::Dims, const_name("Sequence[int]"))

  bool from_python(handle source, uint32_t flags, cleanup_list* cleanup) noexcept {
    make_caster<tilefold::python::Integers> list;
    if (!list.from_python(source, flags, cleanup) || list.value.size() > tilefold::Dims::kCapacity) return false;
    value = tilefold::Dims(list.value);
    return true;
  }

  static handle from_cpp(const tilefold::Dims& dims, rv_policy /*policy*/, cleanup_list* /*cleanup*/) noexcept {
    PyObject* tuple = PyTuple_New(dims.size());
    for (int i = 0; tuple != nullptr && i < dims.size(); ++i) PyTuple_SetItem(tuple, i, PyLong_FromLongLong(dims[i]));
    return tuple;
  }
};

}  // namespace nanobind::detail

namespace tilefold::python {
namespace {

using graph::Graph;
using graph::Id;
using LineTuple = std::tuple<int64_t, int64_t, int64_t>;
using OutputTuple = std::tuple<Id, DType, std::optional<Dims>>;

graph::Line line_of(const LineTuple& line) { return {std::get<0>(line), std::get<1>(line), std::get<2>(line)}; }

std::vector<const void*> pointers(const std::vector<Address>& addresses) {
  std::vector<const void*> all;
  all.reserve(addresses.size());
  for (const Address address : addresses) all.push_back(pointer(address));
  return all;
}

// `held` has the tensor of each block that is in use. It is touched only under the GIL, which the run does not hold.
class TensorHost final : public RunHost {
 public:
  TensorHost(Device device, nb::list held, nb::list layouts, nb::callable keep, nb::object make_room,
             Allocator allocator)
      : device_(device),
        held_(std::move(held)),
        layouts_(std::move(layouts)),
        keep_(std::move(keep)),
        make_room_(std::move(make_room)),
        allocator_(std::move(allocator)) {}

  void* take(int block) override {
    const nb::gil_scoped_acquire locked;
    drop_returned();
    if (!make_room_.is_none()) make_room_();
    const auto [tensor, address] = make_plain(device_, layouts_[block]);
    held_[block] = tensor;
    return address;
  }

  void give_back(int block) override { returned_.push_back(block); }

  void drop_returned() {
    for (const int returned : std::exchange(returned_, {})) held_[returned] = nb::none();
  }

  Kept kept(int weights, int bias) override {
    const nb::gil_scoped_acquire locked;
    const nb::tuple found = nb::cast<nb::tuple>(keep_(weights, bias));
    return {&nb::cast<Watched&>(found[0]).packed, nb::cast<uint64_t>(found[1]), allocator_};
  }

 private:
  Device device_;
  nb::list held_, layouts_;
  nb::callable keep_;
  nb::object make_room_;  // or None
  Allocator allocator_;
  std::vector<int> returned_;
};

// Where no plan keeps the limit it takes the leanest, and the caller sees that from its peak.
void make_runner(Runner* self, const Graph& graph, const std::vector<OutputTuple>& outputs, int device, int threads,
                 const std::vector<int>& frozen, const std::optional<std::tuple<int64_t, std::vector<int>>>& limit) {
  std::vector<graph::Output> wanted;
  wanted.reserve(outputs.size());
  for (const auto& [id, dtype, strides] : outputs) wanted.push_back({id, dtype, strides});
  OpenMP openmp(threads);
  new (self) Runner(graph, wanted, device_of(device), openmp.context(), frozen,
                    limit ? std::optional(MemoryLimit{std::get<0>(*limit), std::get<1>(*limit), false}) : std::nullopt);
}

// For each step: the algorithm or an empty name, what else it does in words, and the shape that it covers. A sweep
// gives the steps of one tile.
std::vector<std::tuple<std::string, std::string, Dims>> describe(const Runner& runner) {
  std::vector<std::tuple<std::string, std::string, Dims>> steps;
  for (size_t at = 0; at < runner.schedule().steps.size(); ++at) {
    const graph::Step& step = runner.schedule().steps[at];
    if (const Runner* tile = runner.usual_tile(at)) {
      for (const auto& [name, words, shape] : describe(*tile))
        steps.emplace_back(name, cat(words, words.empty() ? "in " : ", in ", graph::describe(step)), shape);
      continue;
    }
    const AlgorithmInfo* info = runner.algorithm(at);
    const auto* conv = std::get_if<graph::ConvStep>(&step);
    steps.emplace_back(info != nullptr ? info->name : "", graph::describe(step),
                       conv != nullptr ? conv->y.shape : std::get<graph::Pass>(step).extents);
  }
  return steps;
}

void bind_enums(nb::module_& module) {
  using graph::Edge;
  using graph::Function;
  nb::enum_<DType>(module, "NodeType")
      .value("float32", DType::float32)
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16);
  nb::enum_<Edge>(module, "Edge")
      .value("constant", Edge::fill)
      .value("replicate", Edge::replicate)
      .value("reflect", Edge::reflect)
      .value("circular", Edge::wrap);
  nb::enum_<Function> functions(module, "Function");
  for (size_t i = 0; i < graph::kFunctionNames.size(); ++i)
    functions.value(graph::kFunctionNames[i], static_cast<Function>(i));
}

void bind_builders(nb::class_<Graph>& builder) {
  using Optional = std::optional<Id>;
  builder
      .def("input", [](Graph& self, DType dtype, const Dims& shape, const Dims& strides,
                       int alignment) { return self.input(dtype, shape, strides, alignment); })
      .def("constant", &Graph::constant)
      .def("apply", &Graph::apply)
      .def("cast", &Graph::cast)
      .def("view", &Graph::view)
      .def("reshape", &Graph::reshape)
      .def("concat", &Graph::concat)
      .def("per_channel", &graph::per_channel)
      .def("mean_square", &graph::mean_square)
      .def("pad", &graph::pad)
      .def("append", [](Graph& self, const Graph& part, const std::vector<Id>& args,
                        Id result) { return self.append(part, args, result); })
      .def("activate",
           [](Graph& self, Id x, const std::string& kind, float alpha, float beta, DType dtype) {
             return self.activate(x, {parse_activation(kind, "activation"), alpha, beta}, dtype);
           })
      .def("remap", [](Graph& self, Id x, int axis, int64_t extent, const LineTuple& line,
                       graph::Edge edge) { return self.remap(x, axis, extent, line_of(line), edge); })
      .def("statistic",
           [](Graph& self, Id x, bool variance, unsigned axes) {
             return self.statistic(x, variance ? graph::Moment::variance : graph::Moment::mean, axes);
           })
      .def("normalize",
           [](Graph& self, Id x, Optional mean, Id variance, float eps, Optional weight, Optional bias, DType dtype) {
             return graph::normalize(self, x, mean, variance, eps, {weight, bias}, dtype);
           })
      .def("standardize",
           [](Graph& self, Id x, unsigned axes, int64_t group, float eps, Optional weight, Optional bias, DType dtype) {
             return graph::standardize(self, x, axes, group, eps, {weight, bias}, dtype);
           })
      .def("interpolate",
           [](Graph& self, Id x, const Dims& extents, const std::vector<LineTuple>& given, DType dtype) {
             std::vector<graph::Line> lines(given.size());
             std::transform(given.begin(), given.end(), lines.begin(), line_of);
             return graph::interpolate(self, x, extents, lines, dtype);
           })
      .def("pool",
           [](Graph& self, Id x, const Dims& kernel, const Dims& stride, const Dims& padding, const Dims& dilation,
              bool average, DType dtype) {
             return graph::pool(self, x, {kernel, stride, padding, dilation, average}, dtype);
           })
      .def("convolve", [](Graph& self, const Options& layer, Id x, Id w, Optional bias, DType dtype) {
        return self.convolve(layer.op, x, w, bias, layer.options, dtype);
      });
}

// For the compile back end, which asks what a block takes and emits that itself.
void bind_fusion(nb::module_& module, nb::class_<Graph>& builder) {
  using graph::Block;
  nb::class_<Block>(module, "Block")
      .def_ro("x", &Block::x)
      .def_ro("bias", &Block::bias)
      .def_ro("scale", &Block::scale)
      .def_ro("residual", &Block::residual)
      .def_prop_ro("output_scale", [](const Block& self) { return self.options.output_scale; })
      .def_prop_ro("padding", [](const Block& self) { return self.options.padding; })
      .def_prop_ro("padding_end", [](const Block& self) { return self.options.padding_end; })
      .def_prop_ro("upsample", [](const Block& self) { return self.options.upsample; });
  builder
      .def("fuse",
           [](const Graph& self, const std::vector<Id>& ids) {
             std::vector<graph::Output> outputs;
             outputs.reserve(ids.size());
             for (const Id id : ids) outputs.push_back({id, self.at(id).dtype});
             graph::Fused fused = graph::fuse(self, outputs);
             return std::make_tuple(std::move(fused.graph), std::move(fused.blocks));
           })
      .def("term", [](const Graph& self, Id id) {
        const graph::Node& node = self.at(id);
        const auto* pointwise = node.as<graph::Pointwise>();
        const auto* constant = node.as<graph::Constant>();
        return std::make_tuple(pointwise != nullptr ? std::optional(pointwise->function) : std::nullopt, node.args,
                               constant != nullptr ? std::optional(constant->value) : std::nullopt);
      });
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_enums(module);
  nb::class_<Graph> builder(module, "Graph");
  bind_builders(builder);
  bind_fusion(module, builder);
  builder.def(nb::init<>())
      .def("shape", [](const Graph& self, Id id) { return self.at(id).shape; })
      .def("reference", [](const Graph& self, const std::vector<Address>& inputs, Id id) {
        require(std::cmp_equal(inputs.size(), self.inputs()), "a graph has ", self.inputs(), " inputs, but got ",
                inputs.size());
        return reference::evaluate(self, pointers(inputs)).at(id);
      });

  nb::class_<Runner::Progress>(module, "Progress").def(nb::init<>());
  nb::class_<Runner>(module, "Runner")
      .def("__init__", &make_runner, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("limit") = nb::none(), nb::call_guard<nb::gil_scoped_release>())
      .def("block_bytes", [](const Runner& self) { return self.memory().block_bytes; })
      .def("estimated_seconds",
           [](const Runner& self) {
             double seconds = 0;
             for (size_t step = 0; step < self.schedule().steps.size(); ++step) {
               if (const AlgorithmInfo* info = self.algorithm(step)) seconds += info->estimated_seconds;
             }
             return seconds;
           })
      .def("arena_bytes", [](const Runner& self) { return self.memory().arena_bytes; })
      .def("peak_bytes", [](const Runner& self) { return self.memory().peak_bytes; })
      .def("output_strides",
           [](const Runner& self, size_t output) { return self.schedule().outputs.at(output).strides; })
      .def("describe", &describe)
      .def(
          "run",
          [](const Runner& self, nb::handle framework, const std::vector<Address>& inputs, nb::list held,
             nb::list layouts, nb::callable keep, Address stream, int threads, Runner::Progress& progress,
             nb::object make_room) {
            TensorHost host(self.device(), std::move(held), std::move(layouts), std::move(keep), std::move(make_room),
                            Framework(framework).allocator(self.device()));
            OpenMP openmp(threads);
            {
              const nb::gil_scoped_release unlocked;
              self.run(pointers(inputs), host, openmp.context(pointer(stream)), progress);
            }
            host.drop_returned();
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace tilefold::python
