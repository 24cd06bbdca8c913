#include "suite.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "core/text.hpp"
#include "system/system.hpp"

namespace tilefold::cli {
namespace {

using nlohmann::json;

// Batch 1 of layers from U-Net, DCGAN, pix2pix, CycleGAN, SAM, FSRCNN, DLA, the Stable Diffusion VAE, HiFi-GAN, EnCodec
// and nnU-Net.
constexpr const char* kBuiltin = R"(
{"name":"unet.up2","op":"conv_transpose","x":[1,512,64,64],"w":[512,256,2,2],"stride":2}
{"name":"unet.dec3","op":"conv","x":[1,256,128,128],"w":[128,256,3,3],"padding":1}
{"name":"dcgan.g3","op":"conv_transpose","x":[1,256,8,8],"w":[256,128,4,4],"stride":2,"padding":1}
{"name":"pix2pix.rgb","op":"conv_transpose","x":[1,128,128,128],"w":[128,3,4,4],"stride":2,"padding":1}
{"name":"cyclegan.up1","op":"conv_transpose","x":[1,256,64,64],"w":[256,128,3,3],"stride":2,"padding":1,"output_padding":1}
{"name":"sam.mask1","op":"conv_transpose","x":[1,256,64,64],"w":[256,64,2,2],"stride":2}
{"name":"fsrcnn.x3","op":"conv_transpose","x":[1,56,180,320],"w":[56,1,9,9],"stride":3,"padding":4,"output_padding":2}
{"name":"dla.up_depthwise","op":"conv_transpose","x":[1,64,64,64],"w":[64,1,4,4],"stride":2,"padding":1,"groups":64}
{"name":"sdvae.mid","op":"conv","x":[1,512,64,64],"w":[512,512,3,3],"padding":1}
{"name":"sdvae.rgb","op":"conv","x":[1,128,512,512],"w":[3,128,3,3],"padding":1}
{"name":"hifigan.up1","op":"conv_transpose","x":[1,512,400],"w":[512,256,16],"stride":8,"padding":4}
{"name":"hifigan.res_k7","op":"conv","x":[1,128,25600],"w":[128,128,7],"padding":9,"dilation":3}
{"name":"encodec.up2","op":"conv_transpose","x":[1,256,3000],"w":[256,128,10],"stride":5}
{"name":"nnunet.up4","op":"conv_transpose","x":[1,128,32,32,32],"w":[128,64,2,2,2],"stride":2}
{"name":"nnunet.dec3","op":"conv","x":[1,128,16,32,32],"w":[128,128,3,3,3],"padding":1}
)";

constexpr std::array kKeys{
    "name",     "op",     "x",     "w",       "stride", "padding", "dilation",   "output_padding",   "output_shape",
    "upsample", "groups", "dtype", "version", "large",  "must",    "activation", "input_activation", "output_scale",
    "residual", "pass"};

constexpr std::array kCarafeKeys{"name",   "op",   "x",     "kernel_size", "groups", "scale_factor",
                                 "logits", "pass", "dtype", "version",     "large",  "must"};

constexpr std::array kNormKeys{"name", "op", "x", "groups", "pass", "dtype", "version", "large", "must"};

constexpr const char* kSuiteForm = "a suite is UTF-8 text with one whole JSON object on each line";

constexpr float kDefaultSlope = 0.01F;  // of leaky_relu, as in Python

// Far more than a layer has. The parser's time is quadratic in the count of objects in one list.
constexpr int kMostLineValues = 1000;

// A value in a message: short, and free of control characters. It is written out only if the message is.
struct Quote {
  const json& value;

  friend std::ostream& operator<<(std::ostream& out, const Quote& quote) {
    constexpr size_t kLongest = 60;
    const std::string text = quote.value.dump(-1, ' ', true, json::error_handler_t::replace);
    return out << (text.size() > kLongest ? text.substr(0, kLongest) + "..." : text);
  }
};

int64_t to_integer(const json& value, const std::string& key) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  require(number == std::floor(number) && std::abs(number) < 0x1p53, key, " has ", Quote{value},
          ", but takes whole numbers below 2^53");
  return static_cast<int64_t>(number);
}

Dims to_dims(const json& value, const std::string& key) {
  if (!value.is_array()) return {to_integer(value, key)};
  require(!value.empty() && value.size() <= 5, key, " is ", Quote{value}, ", but takes 1 to 5 numbers");
  Dims dims;
  for (const json& item : value) dims.push_back(to_integer(item, key));
  return dims;
}

std::string to_text(const json& value, const std::string& key) {
  require(value.is_string(), key, " is ", Quote{value}, ", but must be a string");
  auto text = value.get<std::string>();
  require(std::none_of(text.begin(), text.end(), [](unsigned char c) { return std::iscntrl(c) != 0; }), key, " is ",
          Quote{value}, ", but must have no control characters");
  return text;
}

void read_padding(const json& value, ConvOptions& options) {
  if (value.is_string()) {
    const std::string mode = lower_case(value.get<std::string>());
    require(mode == "valid" || mode == "same" || mode == "same_upper" || mode == "same_lower", "padding is ",
            Quote{value}, ", but must be numbers, valid, same, same_upper or same_lower");
    if (mode != "valid") options.auto_pad = mode == "same_lower" ? AutoPad::same_lower : AutoPad::same_upper;
  } else if (value.is_array() && !value.empty() && value[0].is_array()) {
    for (const json& pair : value) {
      require(pair.is_array() && pair.size() == 2, "padding is ", Quote{value}, ", but takes [begin, end] pairs");
      options.padding.push_back(to_integer(pair[0], "padding"));
      options.padding_end.push_back(to_integer(pair[1], "padding"));
    }
  } else {
    options.padding = to_dims(value, "padding");
  }
}

bool to_flag(const json& fields, const char* key) {
  const json value = fields.value(key, json(false));
  require(value.is_boolean(), key, " is ", Quote{value}, ", but must be true or false");
  return value.get<bool>();
}

float to_real(const json& value, const std::string& key) {
  require(value.is_number() && std::abs(value.get<double>()) <= std::numeric_limits<float>::max(), key, " has ",
          Quote{value}, ", but takes numbers that float32 holds");
  return value.get<float>();
}

// A name, ["leaky_relu", slope] or ["clamp", lo, hi].
Activation to_activation(const json& value, const std::string& key) {
  const json parts = value.is_array() && !value.empty() ? value : json::array({value});
  const std::string name = lower_case(to_text(parts[0], key));
  const ActivationKind kind = name == "none" ? ActivationKind::none : parse_activation(name, key);
  if (kind == ActivationKind::leaky_relu && parts.size() == 1) return {kind, kDefaultSlope};
  const size_t numbers = kind == ActivationKind::clamp ? 2 : kind == ActivationKind::leaky_relu ? 1 : 0;
  require(parts.size() == 1 + numbers, key, " is ", Quote{value},
          R"(, but must be a name, ["leaky_relu", slope] or ["clamp", lo, hi])");
  return {kind, numbers > 0 ? to_real(parts[1], key) : 0, numbers > 1 ? to_real(parts[2], key) : 0};
}

void read_epilogue(const json& fields, SuiteLayer& layer) {
  ConvOptions& options = layer.options;
  layer.names_activation = fields.contains("activation");
  options.activation = to_activation(fields.value("activation", json("relu")), "activation");
  options.input_activation = to_activation(fields.value("input_activation", json("none")), "input_activation");
  options.output_scale = to_real(fields.value("output_scale", json(1)), "output_scale");
  layer.residual = to_flag(fields, "residual");
}

// A null counts as a missing key, as it does in a table saved as JSON.
json with_plain_keys(const json& line) {
  require(line.is_object(), "found ", Quote{line}, ", but each line must be one JSON object");
  json fields = json::object();
  for (const auto& [key, value] : line.items()) {
    if (!value.is_null()) fields[lower_case(key)] = value;
  }
  return fields;
}

void check_keys(const json& fields, std::span<const char* const> keys) {
  for (const auto& [key, value] : fields.items()) {
    if (std::find(keys.begin(), keys.end(), key) != keys.end()) continue;
    std::string known;
    for (const char* name : keys) known.append(known.empty() ? "" : ", ").append(name);
    fail(ErrorCode::invalid_argument, "the key ", Quote{key}, " is unknown; the keys of this op are ", known);
  }
}

Dims to_shape(const json& fields, const char* key) {
  require(fields.contains(key), key, " is missing; it is a shape");
  return to_dims(fields[key], key);
}

void read_norm(const json& fields, SuiteLayer& layer) {
  check_keys(fields, kNormKeys);
  layer.family = Family::group_norm;
  layer.x = to_shape(fields, "x");
  layer.norm_groups = to_integer(fields.value("groups", json(1)), "groups");
}

void read_carafe(const json& fields, SuiteLayer& layer) {
  check_keys(fields, kCarafeKeys);
  layer.family = Family::carafe;
  layer.x = to_shape(fields, "x");
  CarafeOptions& options = layer.carafe;
  for (auto [key, value] : {std::pair{"kernel_size", &options.kernel_size},
                            {"groups", &options.groups},
                            {"scale_factor", &options.scale_factor}}) {
    if (fields.contains(key)) *value = to_integer(fields[key], key);
  }
  options.logits = to_flag(fields, "logits");
}

void read_convolution(const json& fields, SuiteLayer& layer) {
  check_keys(fields, kKeys);
  layer.x = to_shape(fields, "x");
  layer.w = to_shape(fields, "w");
  const auto dims = [&](const char* key) { return fields.contains(key) ? to_dims(fields[key], key) : Dims(); };
  layer.options.stride = dims("stride");
  layer.options.dilation = dims("dilation");
  layer.options.output_padding = dims("output_padding");
  layer.options.output_shape = dims("output_shape");
  layer.options.upsample = dims("upsample");
  if (fields.contains("padding")) read_padding(fields["padding"], layer.options);
  if (fields.contains("groups")) layer.options.groups = to_integer(fields["groups"], "groups");
  read_epilogue(fields, layer);
}

SuiteLayer to_layer(const json& line, const std::string& fallback_name) {
  const json fields = with_plain_keys(line);
  const int64_t version = to_integer(fields.value("version", json(1)), "version");
  require(version == 1, "version is ", version, ", but this tilefold reads version 1");
  const auto text = [&](const char* key, const std::string& fallback) {
    return fields.contains(key) ? to_text(fields[key], key) : fallback;
  };
  SuiteLayer layer;
  layer.name = text("name", fallback_name);
  constexpr const char* kOps = "conv, conv_transpose, carafe or group_norm";
  require(fields.contains("op"), "op is missing; it is ", kOps);
  const std::string op = lower_case(text("op", "")), dtype = text("dtype", "");
  if (!dtype.empty()) layer.dtype = parse_dtype(dtype);
  layer.pass = parse_pass(text("pass", "forward"));
  if (op == "carafe") {
    read_carafe(fields, layer);
  } else if (op == "group_norm") {
    read_norm(fields, layer);
  } else {
    require(op == "conv" || op == "conv_transpose", "op is ", Quote{op}, ", but must be ", kOps);
    layer.op = op == "conv" ? Operator::conv : Operator::conv_transpose;
    read_convolution(fields, layer);
  }
  return layer;
}

json parse_line(std::string_view line) {
  std::set<std::string> keys;
  int values = 0;
  const auto watch = [&](int depth, json::parse_event_t event, const json& parsed) {
    require(depth <= 4, "the values are nested too deeply for a layer");
    using Event = json::parse_event_t;
    if (event == Event::value || event == Event::object_start || event == Event::array_start) ++values;
    require(values <= kMostLineValues, "the line has more than ", kMostLineValues, " values; ", kSuiteForm);
    require(event != Event::key || depth > 1 || keys.insert(lower_case(parsed.get<std::string>())).second, "the key ",
            Quote{parsed}, " is given twice");
    return true;
  };
  try {
    return json::parse(line, watch);
  } catch (const json::parse_error& error) {
    fail(ErrorCode::invalid_argument, "not valid JSON at column ", error.byte, ", near ",
         Quote{line.substr(error.byte - std::min<size_t>(error.byte, 12), 24)}, "; ", kSuiteForm);
  } catch (const json::out_of_range&) {
    fail(ErrorCode::invalid_argument, "a number is too large in ", Quote{line});
  }
}

// JSON, or else numbers and names with commas between, in parentheses or not. Extents may have an x between them.
json flag_value(std::string text) {
  if (json value = json::parse(text, nullptr, false); !value.is_discarded()) return value;
  if (text.starts_with('[')) return text;
  if (text.starts_with('(') && text.ends_with(')')) text = text.substr(1, text.size() - 2);
  if (text.find_first_not_of("0123456789x") == std::string::npos) std::ranges::replace(text, 'x', ',');
  json items = json::array();
  std::istringstream list(text);
  for (std::string item; std::getline(list >> std::ws, item, ',');) {
    if (item.starts_with('.') || item.starts_with("-.")) item.insert(item.find('.'), "0");
    const json value = json::parse(item, nullptr, false);
    items.push_back(value.is_number() ? value : json(item));
  }
  return items.size() == 1 ? items[0] : items;
}

// Stops reading as soon as the text is too long, since a pipe may have no end.
std::string read_all(std::istream& in, const std::string& source) {
  std::string text;
  for (std::array<char, 1 << 16> chunk; in;) {
    in.read(chunk.data(), chunk.size());
    require(text.size() + in.gcount() <= kLargestSuiteBytes, source, " has more than ", kLargestSuiteBytes,
            " bytes, which is the most that a suite may have");
    text.append(chunk.data(), in.gcount());
  }
  require(!in.bad(), "cannot read the suite ", source, " to its end");
  return text;
}

std::vector<std::string_view> lines_of(std::string_view text, const std::string& source) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    require(lines.size() < kMostSuiteLines, source, " has more than ", kMostSuiteLines,
            " lines, which is the most that a suite may have");
    const size_t bytes = lines.emplace_back(text.substr(0, text.find('\n'))).size();
    require(bytes <= kLongestLineBytes, source, ":", lines.size(), ": the line has ", bytes,
            " bytes, but may have at most ", kLongestLineBytes, "; ", kSuiteForm);
    text.remove_prefix(std::min(bytes + 1, text.size()));
  }
  return lines;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, Pass pass) {
  return out << std::array{"forward", "input_gradient", "weight_gradient", "mask_gradient"}[static_cast<size_t>(pass)];
}

std::string SuiteLayer::op_name() const {
  return family == Family::carafe ? "carafe" : family == Family::group_norm ? "group_norm" : cat(op);
}

Suite read_suite(std::istream& in, const std::string& source) {
  const std::string text = read_all(in, source);
  Suite suite;
  int number = 0;
  for (const std::string_view line : lines_of(text, source)) {
    ++number;
    const size_t first = line.find_first_not_of(" \t\r", line.starts_with("\xef\xbb\xbf") ? 3 : 0);
    if (first == std::string::npos) continue;
    // A comment would hide what follows such an end, and the parser would not name the cause.
    const size_t after = line.find_first_not_of(" \t\r", line.find('\r', first));
    const bool comment = line[first] == '#' || line.compare(first, 2, "//") == 0;
    require(after == std::string::npos || (!comment && line[after] != '{' && line[after] != '#'), source, ":", number,
            ": a line ends with CR alone, but must end with LF or CRLF");
    if (comment) continue;
    try {
      suite.push_back(to_layer(parse_line(line), cat("line", number)));
    } catch (const Error& error) {
      fail(error.code(), source, ":", number, ": ", error.what());
    }
  }
  require(!suite.empty(), source, " has no layers");
  return suite;
}

Suite read_suite(const std::string& path) {
  if (path == "-") return read_suite(std::cin, "standard input");
  require(!lower_case(path).ends_with(".onnx"), path, " is an ONNX model, but a suite of layers is needed here. ",
          "For a model, call tilefold.onnx.report in Python");
  std::error_code error;
  require(!std::filesystem::is_directory(to_path(path), error), "the suite ", path, " is a folder, but must be a file");
  std::ifstream file = open_to_read(to_path(path));
  require(file.is_open(), "cannot read the suite ", path, ": ", std::strerror(errno));
  return read_suite(file, path);
}

Suite builtin_suite() {
  std::istringstream in(kBuiltin);
  return read_suite(in, "the built-in suite");
}

SuiteLayer layer_from_flags(const std::map<std::string, std::string>& flags) {
  json line = json::object();
  for (const auto& [key, text] : flags) line[key] = flag_value(text);
  return to_layer(line, "layer");
}

DType parse_dtype(const std::string& name) {
  const std::string lower = lower_case(name);
  for (const auto& [dtype, brief] :
       {std::pair{DType::float32, "fp32"}, std::pair{DType::float16, "fp16"}, std::pair{DType::bfloat16, "bf16"},
        std::pair{DType::float64, "fp64"}, std::pair{DType::int8, "int8"}, std::pair{DType::uint8, "uint8"}}) {
    if (lower == brief || lower == cat(dtype)) return dtype;
  }
  fail(ErrorCode::invalid_argument, "dtype is ", Quote{name}, ", but must be fp32, fp16, bf16, fp64, int8 or uint8");
}

Pass parse_pass(const std::string& name) {
  for (const Pass pass : {Pass::forward, Pass::input_gradient, Pass::weight_gradient, Pass::mask_gradient}) {
    if (lower_case(name) == cat(pass)) return pass;
  }
  fail(ErrorCode::invalid_argument, "pass is ", Quote{name},
       ", but must be forward, input_gradient, weight_gradient or mask_gradient");
}

}  // namespace tilefold::cli
