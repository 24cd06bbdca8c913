// The order of choice, on made-up algorithms.
#include "plan/choice.hpp"

#include "support/errors.hpp"

namespace tilefold::testing {
namespace {

class Idle final : public Kernel {
 public:
  explicit Idle(Needs needs) : needs_(std::move(needs)) {}
  [[nodiscard]] Needs needs() const override { return needs_; }
  void pack(const PackArgs&) const override {}
  void run(const RunArgs&) const override {}

 private:
  Needs needs_;
};

class Choice : public ::testing::Test {
 protected:
  void TearDown() override { forget_choices(); }

  Algorithm offering(const char* name, double seconds, size_t workspace_bytes, bool last_resort = false) {
    const auto plan = [=, this](const Problem& problem, const Target&) -> Offer {
      ++asked_;
      if (problem.batch == 0) return decline("was shown an empty batch");
      return std::make_unique<const Idle>(Kernel::Needs{seconds, workspace_bytes});
    };
    return {.name = name, .plan = plan, .last_resort = last_resort};
  }

  std::string chosen(const std::string& tuned = "") { return choose(list_, request_, tuned).info.name; }

  int asked_ = 0;
  Request request_{};
  std::vector<Algorithm> list_{{"picky", [](const Problem&, const Target&) { return decline("needs ", 8, " groups"); }},
                               offering("slow", 3, 10),
                               offering("fast", 1, 1000),
                               offering("twin", 1, 1000),
                               offering("fallback", 0.5, 0, true)};
};

TEST_F(Choice, TakesTheFirstOfTheLowestEstimatesButNotTheLastResort) { EXPECT_EQ(chosen(), "fast"); }

TEST_F(Choice, AnEarlierWinnerDoesNotBreakATie) {
  request_.workspace_limit = 500;
  list_[3] = offering("twin", 1, 10);
  EXPECT_EQ(chosen(), "twin");
  request_.workspace_limit = 5000;
  EXPECT_EQ(chosen(), "fast");
}

TEST_F(Choice, FallsBackAsTheWorkspaceLimitTightens) {
  request_.workspace_limit = 1000 + kBufferAlignment - 1;
  EXPECT_EQ(chosen(), "fast");
  --request_.workspace_limit;
  EXPECT_EQ(chosen(), "slow");
  EXPECT_EQ(ask(list_[2], request_).info.declined, "needs 1127 bytes of workspace, but workspace_limit is 1126");
  request_.workspace_limit = 0;
  EXPECT_EQ(chosen(), "fallback");
}

TEST_F(Choice, APlannerMayUseAllOfTheWorkspaceThatItIsOffered) {
  const Algorithm greedy{"greedy", [](const Problem&, const Target& target) -> Offer {
                           return std::make_unique<const Idle>(Kernel::Needs{1, target.workspace_limit});
                         }};
  for (const size_t limit : {0, 100, 5000}) {
    request_.workspace_limit = limit;
    EXPECT_NE(ask(greedy, request_).kernel, nullptr);
    EXPECT_EQ(ask(greedy, request_).info.workspace_bytes, limit < kBufferAlignment ? 0 : limit);
  }
}

TEST_F(Choice, GivesEveryReasonWhenAllDecline) {
  list_.pop_back();
  request_.workspace_limit = 0;
  EXPECT_TRUE(refuses([&] { chosen(); }, "picky: needs 8 groups\n  slow: needs 137 bytes", ErrorCode::unsupported));
}

TEST_F(Choice, APinNeverFallsBack) {
  request_.pinned = "fallback";
  EXPECT_EQ(chosen(), "fallback");
  request_.pinned = "picky";
  EXPECT_TRUE(refuses([&] { chosen(); }, "cannot run this layer: needs 8 groups", ErrorCode::unsupported));
  request_.pinned = "fast";
  request_.workspace_limit = 0;
  EXPECT_TRUE(refuses([&] { chosen(); }, "workspace_limit is 0", ErrorCode::unsupported));
  request_.pinned = "Fast";
  EXPECT_TRUE(refuses([&] { chosen(); }, "one of picky, slow, fast, twin, fallback"));
}

TEST_F(Choice, TuningComesAfterAPinAndBeforeTheEstimates) {
  EXPECT_EQ(chosen("slow"), "slow");
  EXPECT_EQ(chosen("picky"), "fast");
  EXPECT_EQ(chosen("retired"), "fast");
  request_.pinned = "twin";
  EXPECT_EQ(chosen("slow"), "twin");
}

TEST_F(Choice, IsRememberedUntilForgottenOrLongUnused) {
  forget_choices();
  const auto first = choose_cached(list_, request_);
  const int asked = asked_;
  EXPECT_EQ(choose_cached(list_, request_), first);
  EXPECT_EQ(asked_, asked);

  forget_choices();
  const auto second = choose_cached(list_, request_, [](const Request&) { return std::string("slow"); });
  EXPECT_EQ(second->info.name, "slow");
  Request other = request_;
  for (other.problem.batch = 1; other.problem.batch < 2000; ++other.problem.batch) choose_cached(list_, other);
  EXPECT_EQ(second.use_count(), 1);
}

}  // namespace
}  // namespace tilefold::testing
