// Any bytes as a tuning file: they are refused with an Error, or their entries survive being written and read again.
#include <algorithm>
#include <cstdlib>

#include "../support/folder.hpp"
#include "plan/tuning_file.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tilefold;
  static const testing::Folder folder;
  const std::string path = folder.write("tuning.json", {data, data + size});
  TuningTable table;
  try {
    table = read_tuning_file(path);
  } catch (const Error&) {
    return 0;
  }
  update_tuning_file(path, table);
  const TuningTable again = read_tuning_file(path);
  const auto same = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.algorithm == b.second.algorithm;
  };
  if (!std::equal(table.begin(), table.end(), again.begin(), again.end(), same)) std::abort();
  return 0;
}
