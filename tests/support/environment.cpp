// Keeps the user's own tuning out of every test.
#include <gtest/gtest.h>

#include "tilefold/tune.hpp"

namespace tilefold::testing {
namespace {

class Untuned final : public ::testing::Environment {
  void SetUp() override { set_tuning_file(""); }
};

[[maybe_unused]] const auto* const kUntuned = ::testing::AddGlobalTestEnvironment(new Untuned);

}  // namespace
}  // namespace tilefold::testing
