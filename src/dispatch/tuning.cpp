#include "dispatch/tuning.hpp"

#include <cstdio>

#include "core/process.hpp"
#include "tilefold/tune.hpp"

namespace tilefold {
namespace {

// Guarded by brief_lock(). Files are read and written outside it.
struct Tuning {
  bool loaded = false;
  std::filesystem::path path;
  TuningTable table;
};

Tuning& state() {
  static Tuning& tuning = *new Tuning;  // never destroyed: other threads may still run at exit
  return tuning;
}

void load_default_once() {
  {
    const std::lock_guard lock(brief_lock());
    if (state().loaded) return;
  }
  Tuning fresh{true, cache_directory(), {}};
  std::string complaint;
  try {
    if (!fresh.path.empty()) fresh.table = read_tuning_file(fresh.path /= "tuning.json");
  } catch (const Error& error) {
    complaint = error.what();
  }
  {
    const std::lock_guard lock(brief_lock());
    if (state().loaded) return;
    state() = std::move(fresh);
  }
  if (!complaint.empty()) std::fprintf(stderr, "tilefold: warning: %s\n", complaint.c_str());
}

}  // namespace

std::filesystem::path tuning_path() {
  load_default_once();
  const std::lock_guard lock(brief_lock());
  return state().path;
}

bool has_tuning() {
  load_default_once();
  const std::lock_guard lock(brief_lock());
  return !state().table.empty();
}

std::string tuned_under(const TuningKey& key) {
  load_default_once();
  const std::lock_guard lock(brief_lock());
  const auto found = state().table.find(key);
  return found != state().table.end() ? found->second.algorithm : "";
}

void check_tuning_file() {
  if (const std::filesystem::path path = tuning_path(); !path.empty()) update_tuning_file(path, {});
}

void record_tuning(const TuningKey& key, const TuningEntry& entry) {
  const std::filesystem::path path = tuning_path();
  if (!path.empty()) update_tuning_file(path, {{key, entry}});
  {
    const std::lock_guard lock(brief_lock());
    state().table[key] = entry;
  }
  forget_choices();
}

void set_tuning_file(const std::string& path) {
  Tuning fresh{true, {}, {}};
  if (!path.empty()) {
    fresh.path = std::filesystem::absolute(to_path(path));
    fresh.table = read_tuning_file(fresh.path);
  }
  {
    const std::lock_guard lock(brief_lock());
    std::swap(state(), fresh);
  }
  forget_choices();
}

}  // namespace tilefold
