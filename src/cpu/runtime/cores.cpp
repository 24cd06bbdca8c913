#include "cpu/runtime/cores.hpp"

#include <algorithm>
#include <charconv>
#include <climits>
#include <thread>

#include "system/system.hpp"

namespace tilefold::cpu {

std::optional<int> first_count(std::string_view list) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::string_view text = list.substr(0, list.find(','));
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  text = text.substr(0, text.find_last_not_of(kSpace) + 1);
  int count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  return error == std::errc() && end == text.data() + text.size() && count > 0 ? std::optional(count) : std::nullopt;
}

int default_thread_count() {
  if (const std::optional<int> asked = first_count(environment("OMP_NUM_THREADS"))) return *asked;
  size_t cpus = usable_cpus().size();
  if (cpus == 0) cpus = std::max(std::thread::hardware_concurrency(), 1U);  // more than the system will list
  return std::min(static_cast<int>(cpus), cpu_quota().value_or(INT_MAX));
}

}  // namespace tilefold::cpu
