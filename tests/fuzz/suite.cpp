// Any bytes as a suite: they and their layers are accepted, or refused with an Error.
#include "suite.hpp"

#include <sstream>

#include "core/carafe/problem.hpp"
#include "core/norm/problem.hpp"
#include "tilefold/error.hpp"
#include "tilefold/plan.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tilefold;
  std::istringstream in(std::string(data, data + size));
  try {
    for (const cli::SuiteLayer& layer : cli::read_suite(in, "the input")) {
      const DType dtype = layer.dtype.value_or(DType::float32);
      if (layer.family == cli::Family::carafe) {
        carafe_geometry({dtype, layer.x}, layer.carafe);
      } else if (layer.family == cli::Family::group_norm) {
        make_norm_problem({dtype, layer.x}, dtype, dtype, layer.norm_groups, 0);
      } else {
        output_desc(layer.op, {dtype, layer.x}, {dtype, layer.w}, layer.options);
      }
    }
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
