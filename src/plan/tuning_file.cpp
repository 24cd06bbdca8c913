#include "plan/tuning_file.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <optional>

#include "core/checksum.hpp"
#include "core/process.hpp"
#include "plan/carafe.hpp"
#include "plan/gradient.hpp"
#include "plan/json.hpp"
#include "plan/norm.hpp"

namespace tilefold {
namespace {

constexpr int kVersion = 1;

std::string layout_name(const Operand& operand) {
  if (operand.block != 0) return cat("blocked:", operand.block);
  if (operand.channel_stride == 1) return "channels_last";
  const Index3& stride = operand.stride;
  return stride[0] == 1 || stride[1] == 1 || stride[2] == 1 ? "channels_first" : "strided";
}

std::string layer_name(const Problem& p) {
  const auto axes = [&](int64_t Axis::*field) {
    return cat(p.axes[0].*field, 'x', p.axes[1].*field, 'x', p.axes[2].*field);
  };
  const std::string types = !p.quantized()
                                ? ""
                                : cat(" types=", p.x.dtype, ':', p.w.dtype, ':', p.y.dtype,
                                      " zero_points=", p.quant.x_zero_point != 0, ':', p.quant.has_w_zero_point);
  return cat(p.transposed ? Operator::conv_transpose : Operator::conv, ' ', p.precision, " batch=", p.batch,
             " groups=", p.groups, " channels=", p.in_channels, ':', p.out_channels, " in=", axes(&Axis::in),
             " out=", axes(&Axis::out), " kernel=", axes(&Axis::kernel), " stride=", axes(&Axis::stride),
             " dilation=", axes(&Axis::dilation), " pad=", axes(&Axis::pad), " x=", layout_name(p.x),
             " y=", layout_name(p.y), types);
}

std::string layer_name(const CarafeProblem& p) {
  const auto layout = [](const CarafeOperand& t) {
    return t.channels_are_inner() ? "channels_last" : "channels_first";
  };
  return cat("carafe ", p.pass, ' ', p.dtype, " batch=", p.batch, " groups=", p.groups, " channels=", p.channels,
             " in=", p.height, 'x', p.width, " kernel=", p.kernel, " scale=", p.scale, " logits=", p.logits,
             " x=", layout(p.x), " mask=", layout(p.mask), " y=", layout(p.y), " scratchpad=", p.scratchpad_bytes);
}

std::string layer_name(const NormProblem& p) {
  return cat("group_norm ", p.backward ? "input_gradient " : "forward ", p.x_dtype, ':', p.y_dtype, " batch=", p.batch,
             " groups=", p.groups, " channels=", p.channels, " pixels=", p.pixels);
}

// Another process may replace the file at any moment, so its size is asked of the one that was opened.
std::string read_text(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::file_type type = std::filesystem::status(path, error).type();
  if (type == std::filesystem::file_type::not_found) return "";
  require(type == std::filesystem::file_type::regular,
          "it cannot be read as a file: ", error ? error.message() : "it is not a regular one");
  std::ifstream file = open_to_read(path);
  const std::streamoff bytes = file.seekg(0, std::ios::end).tellg();
  require(bytes >= 0, "it cannot be read: ", std::generic_category().message(errno));
  require(static_cast<uintmax_t>(bytes) <= kLargestTuningFileBytes, "it has ", bytes, " bytes, but may have at most ",
          kLargestTuningFileBytes);
  std::string text(bytes, '\0');
  file.seekg(0).read(text.data(), bytes);
  require(!file.bad(), "it cannot be read: ", std::generic_category().message(errno));
  text.resize(file.gcount());
  return text;
}

void read_entry(json::Reader& reader, int number, TuningTable& table) {
  constexpr std::array kKeys{"device", "algorithm_set", "layer", "algorithm"};
  std::array<std::optional<std::string>, kKeys.size()> texts;
  std::optional<double> seconds;
  reader.members([&](const std::string& key) {
    const size_t index = std::ranges::find(kKeys, key) - kKeys.begin();
    if (index < kKeys.size()) {
      texts[index] = reader.string();
    } else if (key == "seconds") {
      seconds = reader.number();
    } else {
      reader.skip();
    }
  });
  const auto text = [&](size_t i) {
    if (!texts[i]) fail(ErrorCode::invalid_argument, "entry ", number, " needs \"", kKeys[i], "\", a string");
    return std::move(*texts[i]);
  };
  TuningKey key{text(0), text(1), text(2)};
  if (!seconds) fail(ErrorCode::invalid_argument, "entry ", number, " needs \"seconds\", a number");
  table[std::move(key)] = {text(3), *seconds};
}

// The version decides what the rest means, and may come last, so it has a reading of its own.
void check_version(std::string_view text) {
  json::Reader reader(text);
  std::optional<double> version;
  require(!reader.is_at('['), "it is a JSON array, but must be an object");
  reader.members([&](const std::string& key) { key == "version" ? void(version = reader.number()) : reader.skip(); });
  reader.finish();
  require(version.has_value(), "it needs \"version\", a number");
  require(version == kVersion, "its version is ", version.value_or(0), ", but this tilefold reads version ", kVersion);
}

TuningTable parse_table(std::string_view text) {
  check_version(text);
  json::Reader reader(text);
  TuningTable table;
  bool found = false;
  int count = 0;
  reader.members([&](const std::string& key) {
    if (key != "entries") return reader.skip();
    found = reader.items([&] { read_entry(reader, ++count, table); });
  });
  require(found, "it needs \"entries\", an array");
  return table;
}

// One entry to a line, in a fixed order, so that files compare and merge well under version control.
std::string format_table(const TuningTable& table) {
  std::string text = cat("{\"version\": ", kVersion, ", \"entries\": [");
  const char* separator = "\n";
  for (const auto& [key, entry] : table) {
    text += cat(separator, " {\"device\": ", json::quote(key.device),
                ", \"algorithm_set\": ", json::quote(key.algorithm_set), ", \"layer\": ", json::quote(key.layer),
                ", \"algorithm\": ", json::quote(entry.algorithm), ", \"seconds\": ", entry.seconds, "}");
    separator = ",\n";
  }
  return text + "\n]}\n";
}

}  // namespace

template <class K>
TuningKey TuningKeys<K>::of(const std::string& device_name, AlgorithmsOf<K> algorithms, const RequestOf<K>& request) {
  const bool on_gpu = request.problem.device.kind == DeviceKind::cuda;
  const bool limited = request.workspace_limit != std::numeric_limits<size_t>::max();
  std::string names;
  for (const AlgorithmOf<K>& algorithm : algorithms) {
    if constexpr (std::is_same_v<K, Kernel>) {
      if (algorithm.numbers == Numbers::fp8 && request.problem.precision != Precision::fp8) continue;
    }
    names.append(algorithm.name).push_back('\n');
  }
  return {cat(device_name, on_gpu ? ", multiprocessors=" : ", threads=", request.target.workers),
          cat(on_gpu ? "cuda-" : "cpu-", checksum(names)),
          cat(std::is_same_v<K, WeightGradientKernel> ? "weight_gradient " : "", layer_name(request.problem),
              limited ? cat(" workspace_limit=", request.workspace_limit) : "")};
}

template struct TuningKeys<Kernel>;
template struct TuningKeys<WeightGradientKernel>;
template struct TuningKeys<CarafeKernel>;
template struct TuningKeys<NormKernel>;

TuningTable read_tuning_file(const std::filesystem::path& path) {
  try {
    const std::string text = read_text(path);
    return text.find_first_not_of(" \t\r\n") == std::string::npos ? TuningTable() : parse_table(text);
  } catch (const Error& error) {
    fail(error.code(), "the tuning file ", in_quotes(path), " cannot be used, and is left as it is: ", error.what(),
         ". Mend it, remove it or name another file");
  }
}

void update_tuning_file(const std::filesystem::path& path, const TuningTable& entries) {
  // Links are followed, so that every name of the file shares one lock, and a link stays a link.
  std::error_code error;
  const std::filesystem::path real = follow_links(path, error);
  require(!error, "the tuning file ", in_quotes(path), " cannot be written: ", error.message());
  require(!std::filesystem::exists(real, error) || std::filesystem::is_regular_file(real, error), "the tuning file ",
          in_quotes(path), " must be a regular file");
  std::filesystem::create_directories(real.parent_path(), error);
  const FileLock lock(std::filesystem::path(real) += ".lock", error);
  require(!error, "the file ", in_quotes(real), " cannot be locked for writing: ", error.message());
  TuningTable table = read_tuning_file(real);
  if (entries.empty()) return;
  for (const auto& [key, entry] : entries) table[key] = entry;
  const std::string text = format_table(table);
  require(text.size() <= kLargestTuningFileBytes, "the tuning file ", in_quotes(path),
          " is full, and is left as it is: it would have ", text.size(), " bytes, but may have at most ",
          kLargestTuningFileBytes, ". Remove entries or name another file");
  require(write_atomically(real, text), "the tuning file ", in_quotes(path), " cannot be written");
}

}  // namespace tilefold
