// The `tilefold` command's options. docs/cli.md is its manual.
#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "commands.hpp"
#include "system/system.hpp"

namespace tilefold::cli {
namespace {

constexpr int kUsageError = 2;

// CLI11's own message would not say what the option takes.
template <class Number>
CLI::Validator must_be(const std::string& rule) {
  const auto check = [rule](const std::string& text) {
    return CLI::TypeValidator<Number>()(text).empty() ? "" : cat('"', text, "\" must be ", rule);
  };
  return {check, ""};
}

void add_layer_options(CLI::App& command, Arguments& arguments) {
  command.add_option("suite", arguments.suite,
                     "A file with one layer to a line as JSON, or - for standard input. "
                     "With neither this nor a layer's flags: built-in layers of real decoders");
  const auto add = [&](const char* flag, const char* key, const char* help) {
    command
        .add_option_function<std::string>(
            flag, [&arguments, key](const std::string& text) { arguments.layer_flags[key] = text; }, help)
        ->group("One layer");
  };
  const auto add_switch = [&](const char* flag, const char* key, const char* help) {
    command
        .add_flag_callback(
            flag, [&arguments, key] { arguments.layer_flags[key] = "true"; }, help)
        ->group("One layer");
  };
  add("--op", "op", "conv, conv_transpose, carafe or group_norm");
  add("-x", "x", "The input's shape, such as 1,64,32,32");
  add("-w", "w", "The weights' shape, in PyTorch's order");
  add("--stride", "stride", "One number, or one per axis");
  add("--padding", "padding", "One number, one per axis, [[begin,end],...], valid, same, same_upper or same_lower");
  add("--dilation", "dilation", "One number, or one per axis");
  add("--groups", "groups", "The number of groups");
  add("--output-padding", "output_padding", "For conv_transpose");
  add("--output-shape", "output_shape", "For conv_transpose: the spatial extents");
  add("--upsample", "upsample", "For conv: nearest upsampling of x by one factor, or one per axis");
  add("--activation", "activation", "A name, none, or a list such as leaky_relu,0.1. Default: relu");
  add("--input-activation", "input_activation", "none (the default), relu or leaky_relu,SLOPE");
  add("--output-scale", "output_scale", "A factor before the activation");
  add_switch("--residual", "residual", "Add a tensor like the output");
  add("--kernel-size", "kernel_size", "For carafe. Default: 5");
  add("--scale-factor", "scale_factor", "For carafe. Default: 2");
  add_switch("--logits", "logits", "For carafe: fuse the pixel shuffle and the softmax");
}

CLI::App& add_command(CLI::App& app, const char* name, const char* help, Arguments& arguments) {
  CLI::App& command = *app.add_subcommand(name, help);
  add_layer_options(command, arguments);
  command
      .add_option("-f,--filter", arguments.filters,
                  "Only layers whose name has one of these parts or * patterns, with commas between")
      ->type_name("A,B")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("-d,--device", arguments.device, "cpu, cuda or cuda:N. Default: cuda if it is there");
  command.add_option("--dtype", arguments.dtype,
                     "fp32, fp16, bf16, fp64, int8 or uint8. "
                     "Default: the layer's own, else fp32 on the CPU and fp16 on CUDA");
  command.add_option("--precision", arguments.precision,
                     "tf32 or mixed: faster products of fp32 tensors; fp8: of 16-bit ones");
  command.add_option("--layout", arguments.layout, "channels_last (the default), channels_first or blocked");
  command.add_option("--c0", arguments.c0, "The channels in a block of --layout blocked. Default: 32 bytes of them")
      ->check(must_be<int64_t>("a whole number"));
  command.add_option("-t,--threads", arguments.threads, "CPU threads. Default: one for each CPU")
      ->check(must_be<int>("a whole number from 1 to 1024"));
  // The conversion to a size would wrap a negative number round.
  const auto whole = [](const std::string& text) {
    const bool ok = text.find_first_of("0123456789") == 0 && text.find_first_of("-.,") == std::string::npos;
    return ok ? "" : "\"" + text + "\" must be a whole number of bytes, or of a unit as in 8MiB";
  };
  const auto add_size = [&](const char* flag, std::optional<size_t>& size, const char* help) {
    command.add_option(flag, size, help)
        ->transform(CLI::AsSizeValue(true).description(""))
        ->transform(CLI::Validator(whole, ""))
        ->type_name("SIZE");
  };
  add_size("--workspace-limit", arguments.workspace_limit, "For convolutions: bytes, or a size such as 8MiB");
  add_size("--input-buffer", arguments.input_buffer, "For the staged algorithm. Default: 256KiB");
  add_size("--accumulator-buffer", arguments.accumulator_buffer, "For the staged algorithm. Default: 64KiB");
  add_size("--scratchpad", arguments.scratchpad, "For carafe: the tile planner's budget");
  command.add_option("--pass", arguments.pass,
                     "forward (the default), input_gradient, weight_gradient or, for carafe, mask_gradient");
  command.add_option("--tuning-file", arguments.tuning_file, "Default: tuning.json in the cache folder");
  command.add_flag("--json", arguments.json, "Print one JSON document");
  return command;
}

void add_seconds(CLI::App& command, Arguments& arguments) {
  command.add_option("--seconds", arguments.seconds, "How long to time each algorithm. Default: 0.1, or 0.02 on CUDA")
      ->check(must_be<double>("a number"));
}

// Returns the option that pins.
CLI::Option* add_choice(CLI::App& command, Arguments& arguments) {
  command.add_flag("--untuned", arguments.untuned, "Ignore the tuning file")->excludes("--tuning-file");
  return command.add_option("-a,--algorithm", arguments.algorithm, "Pin an algorithm by name");
}

int run(const std::vector<std::string>& words) {
  Arguments arguments;
  CLI::App app("Checks, times, explains, tunes and compiles tilefold's kernels.", "tilefold");
  app.set_version_flag("--version", "tilefold " TILEFOLD_VERSION);
  app.require_subcommand(0, 1);
  app.allow_windows_style_options(false);  // or a path that starts with a slash would be an option
  CLI::App& bench = add_command(app, "bench", "Check each layer's result, then time it", arguments);
  bench.add_flag("--all", arguments.all, "Every usable algorithm")->excludes(add_choice(bench, arguments));
  add_seconds(bench, arguments);
  CLI::App& explain = add_command(app, "explain", "Give each algorithm's estimate, or why it declined", arguments);
  add_choice(explain, arguments);
  CLI::App& tune = add_command(app, "tune", "Time the usable algorithms, and keep the winners", arguments);
  add_seconds(tune, arguments);
  CLI::App& compile =
      add_command(app, "compile", "Fill the cache of CUDA kernels ahead of time; needs no GPU", arguments);
  compile
      .add_option("--arch", arguments.architectures,
                  "GPUs such as sm_90, or sm_90:114 with its multiprocessors. Default: this machine's")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->excludes("--device");
  compile.add_flag("--all", arguments.all, "Every usable algorithm")->excludes(add_choice(compile, arguments));
  // An empty value, as an unset variable of a script gives, must not stand for the default.
  for (size_t i = 1; i < words.size(); ++i)
    require(!words[i].empty(), "the argument after ", words[i - 1], " is empty, but must have a value or be left out");
  try {
    app.parse(std::vector(words.rbegin(), words.rend() - 1));  // which takes them last first
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageError;
  }
  // Not left to CLI11, which would take the value of an unknown option for a suite, and report that first.
  require(arguments.suite.empty() || arguments.layer_flags.empty(), "the suite \"", arguments.suite,
          "\" excludes the flags of one layer, such as --op and -x");
  if (const auto seconds = arguments.seconds) {
    require(*seconds > 0 && *seconds <= Testbed::kMostSeconds, "--seconds is ", *seconds,
            ", but must be above 0 and at most ", Testbed::kMostSeconds);
  }
  arguments.writes_tuning = tune.parsed();
  if (tune.parsed()) return run_tune(arguments);
  if (bench.parsed()) return run_bench(arguments);
  if (compile.parsed()) return run_compile(arguments);
  if (explain.parsed()) return run_explain(arguments);
  std::cerr << app.help();
  return kUsageError;
}

}  // namespace
}  // namespace tilefold::cli

int main(int argc, char** argv) {
  try {
    return tilefold::cli::run(tilefold::command_line(argc, argv));
  } catch (const std::exception& error) {
    fmt::print(stderr, "tilefold: {}\n", error.what());  // which knows how to show UTF-8 on Windows's console
    return tilefold::cli::kUsageError;
  }
}
