// Registers the checks of each device that is here. TILEFOLD_TEST_GIB caps the memory of a check; by default that is
// half of the host's, and 32 GiB on a GPU. GoogleTest's filters and shards apply.
#include <algorithm>
#include <cstdlib>
#include <memory>

#include "core/process.hpp"
#include "cuda/runtime/driver.hpp"
#include "large/large.hpp"
#include "measure/testbed.hpp"
#include "tilefold/tune.hpp"

namespace tilefold::testing {
namespace {

size_t allowed_bytes(Device device) {
  if (const std::string given = environment("TILEFOLD_TEST_GIB"); !given.empty()) return std::stoull(given) << 30;
  return device.kind == DeviceKind::cuda ? size_t{32} << 30 : physical_memory_bytes() / 2;
}

class CheckTest : public ::testing::Test {
 public:
  CheckTest(const Check& check, Device device) : check_(check), device_(device) {}

 private:
  void TestBody() override {
    if (check_.bytes > allowed_bytes(device_)) GTEST_SKIP() << "needs " << (check_.bytes >> 30) + 1 << " GiB";
    check_.run();
  }

  const Check& check_;
  Device device_;
};

class Registry final : public ::testing::Environment {
 public:
  void add(Device device) {
    Checks checks;
    for (const auto add_to : {add_edge_cases, add_convolutions, add_gradients, add_carafe, add_layouts}) {
      try {
        add_to(checks, device);
      } catch (const Error& error) {
        checks.push_back({Tier::quick, cat("planning_", checks.size()), 0, [error] { FAIL() << error.what(); }});
      }
    }
    for (Check& given : checks) {
      auto check = std::make_shared<Check>(std::move(given));
      std::replace(check->name.begin(), check->name.end(), '.', '_');
      const std::string suite =
          cat(device.kind == DeviceKind::cuda ? "Gpu" : "Cpu", check->tier == Tier::quick ? "Quick" : "Slow");
      tests_.emplace_back(::testing::RegisterTest(suite.c_str(), check->name.c_str(), nullptr, nullptr, __FILE__,
                                                  __LINE__, [=] { return new CheckTest(*check, device); }),
                          check);
    }
  }

 private:
  void SetUp() override {
    std::vector<std::function<void()>> compiles;
    for (const auto& [test, check] : tests_) {
      if (test->should_run()) compiles.insert(compiles.end(), check->compiles.begin(), check->compiles.end());
    }
    try_side_by_side(compiles.size(), [&](size_t i) { compiles[i](); });
  }

  std::vector<std::pair<const ::testing::TestInfo*, std::shared_ptr<const Check>>> tests_;
};

}  // namespace
}  // namespace tilefold::testing

int main(int argc, char** argv) {
  using namespace tilefold;
  ::testing::InitGoogleTest(&argc, argv);
  set_tuning_file("");
  auto* registry = new tilefold::testing::Registry;
  ::testing::AddGlobalTestEnvironment(registry);
  registry->add({});
  if (cuda::unavailable_reason().empty()) registry->add({DeviceKind::cuda, 0});
  return RUN_ALL_TESTS();
}
