// `tilefold compile`: fills the cache of CUDA kernels for GPUs that need not be here.
#include <algorithm>
#include <charconv>

#include "commands.hpp"
#include "core/process.hpp"
#include "cuda/runtime/chip.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "report.hpp"

namespace tilefold::cli {
namespace {

void add_targets(std::vector<Target>& targets, const std::string& typed) {
  constexpr int kMostMultiprocessors = 1024;
  const std::string name = typed.substr(0, typed.find(':'));
  const cuda::GpuArch* arch = cuda::arch_named(name);
  require(arch != nullptr, "--arch is \"", typed, "\", but must be ", cuda::arch_names(),
          ", or one of these with a count of multiprocessors, as in sm_90:114");
  auto counts = arch->usual_multiprocessors;
  if (name != typed) {
    int count = 0;
    const char* end = typed.data() + typed.size();
    require(std::from_chars(typed.data() + name.size() + 1, end, count).ptr == end && count >= 1 &&
                count <= kMostMultiprocessors,
            "--arch is \"", typed, "\", but its multiprocessors must be from 1 to ", kMostMultiprocessors);
    counts = {count};
  }
  for (const int count : counts) {
    if (count > 0) targets.push_back({count, arch->capability, arch->shared_kib << 10});
  }
}

// Returns the algorithms. The activation is compiled in, and a line without one may stand for a bare layer.
std::vector<std::string> compile_layer(const SelectedLayer& selected, bool all) {
  std::vector<SuiteLayer> variants{selected.layer};
  if (!selected.layer.names_activation) variants.emplace_back(selected.layer).options.activation = {};
  std::vector<std::string> names;
  for (const SuiteLayer& layer : variants) {
    for (const Entrant& entrant : line_up(*job_of(layer, selected.form).job, all)) {
      entrant.compile();
      if (std::ranges::count(names, entrant.info.name) == 0) names.push_back(entrant.info.name);
    }
  }
  return names;
}

}  // namespace

int run_compile(const Arguments& arguments) {
  std::vector<Target> targets;
  for (const std::string& typed : arguments.architectures) add_targets(targets, typed);
  require(!targets.empty() || cuda::unavailable_reason().empty(), "give --arch, since ", cuda::unavailable_reason());
  require(cuda::nvrtc_unavailable_reason().empty(), cuda::nvrtc_unavailable_reason());
  require(!cache_directory().empty(), "there is no cache folder to keep the kernels in; set TILEFOLD_CACHE_DIR");
  cuda::imagine_devices(targets);

  // One list of the layers on every GPU.
  const Suite suite = filtered_suite(arguments);
  Selection selection;
  std::vector<SelectedLayer> layers;
  std::vector<std::string> architectures;
  for (size_t i = 0; i < std::max<size_t>(targets.size(), 1); ++i) {
    Arguments own = arguments;
    if (own.device.empty()) own.device = cat("cuda:", i);
    selection = select(own, suite);
    require(selection.form.device.kind == DeviceKind::cuda, "--device is cpu, but only CUDA kernels are compiled");
    layers.insert(layers.end(), selection.layers.begin(), selection.layers.end());
    architectures.resize(layers.size(), cuda::arch_of(cuda::device_info(selection.form.device.index).target));
  }
  selection.layers = std::move(layers);
  if (!targets.empty()) {
    selection.form.device.index = 0;
    selection.device_name = fmt::format("{}", fmt::join(arguments.architectures, ", "));
  }

  Report report("compile", selection, arguments.json);
  report.progress(cat("compiling ", selection.layers.size(), " layers"));
  std::vector<std::vector<std::string>> names(selection.layers.size());
  try_side_by_side(names.size(), [&](size_t i) {
    SelectedLayer& layer = selection.layers[i];
    layer.attempt([&] { names[i] = compile_layer(layer, arguments.all); });
  });
  for (size_t i = 0; i < names.size(); ++i) {
    const SelectedLayer& layer = selection.layers[i];
    if (layer.usable())
      report.row(layer.layer.name, fmt::format("{:<10}  {}", architectures[i], fmt::join(names[i], ", ")));
    report.add(layer, {{"arch", architectures[i]}, {"algorithms", names[i]}});
  }
  report.line(cat("\nThe kernels are in ", to_text(cache_directory() / "kernels")));
  return report.finish({{"cache", to_text(cache_directory())}});
}

}  // namespace tilefold::cli
