#include "cuda/runtime/program.hpp"

#include <utility>

#include "cuda/runtime/chip.hpp"

namespace tilefold::cuda {
namespace {

Problem plain_problem(DType dtype) {
  Problem problem;
  problem.x.dtype = problem.y.dtype = dtype;
  return problem;
}

}  // namespace

Program::Program(std::string source, const Problem& problem, const Target& target)
    : source(std::move(source)),
      architecture(cat("sm_", target.compute_capability, chip_of(target).has(kWgmma) ? "a" : "")),
      capability(target.compute_capability),
      card_capability(target.card_capability != 0 ? target.card_capability : capability) {
  define("ENTRY(name)", prefix() + "##name");
  set("TYPE", static_cast<int>(problem.x.dtype));
  set("W_TYPE", static_cast<int>(problem.quantized() ? problem.w.dtype : problem.x.dtype));
  set("Y_TYPE", static_cast<int>(problem.y.dtype));
  set("X_BLOCK", problem.x.block);
  set("Y_BLOCK", problem.y.block);
  set("HALF_AWAY", problem.quant.rounding != Rounding::half_even);
  set("FLOAT_BIAS", problem.quantized() && problem.w.has_bias && problem.w.bias_dtype != DType::int32);
  set("INT_BIAS", problem.quantized() && problem.w.has_bias && problem.w.bias_dtype == DType::int32);
  set("W_SCALE", !problem.quantized() && problem.w.has_scale);
  set("W_ZERO_POINT", problem.quant.has_w_zero_point);
  set("TRANSPOSED", problem.transposed);
  set("INPUT_ACTIVATION", static_cast<int>(problem.prologue.activation.kind));
  set("ACTIVATION", static_cast<int>(problem.epilogue.activation.kind));
  // Sums that reach a store with no arithmetic between can make ptxas move them about while wgmma still writes them.
  set("SCALED", problem.epilogue.output_scale != 1 || problem.y.dtype == DType::float32);
}

Program::Program(std::string source, DType dtype, const Target& target)
    : Program(std::move(source), plain_problem(dtype), target) {
  entries = {Entry::run};
}

void Program::set(std::string_view name, int64_t value) {
  constants.append("constexpr int ").append(name).append(" = ").append(std::to_string(value)).append(";\n");
}

void Program::set_axes(std::string_view name, const Index3& values) {
  for (int axis = 0; axis < kAxes; ++axis) set(std::string(name).append({'_', "ZYX"[axis]}), values[axis]);
}

void Program::set_window(const Problem& problem) {
  const auto& [z, y, x] = problem.axes;
  // An option that has no effect may be as large as the user likes.
  const auto dilation = [](const Axis& axis) { return axis.kernel > 1 ? axis.dilation : 1; };
  set_axes("KERNEL", {z.kernel, y.kernel, x.kernel});
  set_axes("STRIDE", {z.stride, y.stride, x.stride});
  set_axes("DILATION", {dilation(z), dilation(y), dilation(x)});
}

void Program::set_table(std::string_view name, std::span<const int64_t> values) {
  constants.append("__device__ constexpr int ").append(name).append("[] = {");
  for (const int64_t value : values) constants.append(std::to_string(value)).append(",");
  constants.append("};\n");
}

void Program::define(std::string_view name, std::string_view text) {
  constants.append("#define ").append(name).append(" ").append(text).append("\n");
}

}  // namespace tilefold::cuda
