// tilefold's own threads, and the choice of instruction set.
#include "cpu/runtime/pool.hpp"

#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <atomic>
#include <cfenv>
#include <chrono>
#include <filesystem>
#include <thread>

#include "core/jobs.hpp"
#include "cpu/harness.hpp"
#include "cpu/runtime/cores.hpp"
#include "support/folder.hpp"
#include "system/system.hpp"

namespace tilefold::testing {
namespace {

class CpuPool : public ::testing::Test {
 protected:
  void TearDown() override { set_num_threads(before_); }

  template <class Work>
  static void run(int count, Work work) {
    run_jobs(cpu::default_executor(), count, work);
  }

  static bool runs_each_job_once(int count) {
    std::vector<int> calls(count);
    run(count, [&](int index) { ++calls[index]; });
    return calls == std::vector<int>(count, 1);
  }

  // Whether `count` jobs were all under way at one time, each rounding as the caller does.
  static bool runs_together(int count) {
    std::atomic<int> arrived = 0, content = 0;
    const int rounding = std::fegetround();
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    run(count, [&](int) {
      ++arrived;
      while (arrived < count && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
      if (arrived == count && std::fegetround() == rounding) ++content;
    });
    return content == count;
  }

 private:
  int before_ = cpu::default_executor().concurrency();
};

TEST_F(CpuPool, HasAsManyThreadsAsItIsTold) {
  for (const int threads : {1, 5, 2}) {
    set_num_threads(threads);
    EXPECT_EQ(cpu::default_executor().concurrency(), threads);
    EXPECT_TRUE(runs_together(threads));
    for (const int jobs : {0, 1, 2, 100}) EXPECT_TRUE(runs_each_job_once(jobs));
  }
}

TEST_F(CpuPool, RefusesCountsOutsideItsLimits) {
  set_num_threads(3);
  for (const int count : {0, -1, cpu::kMaxThreads + 1}) EXPECT_THROW(set_num_threads(count), Error);
  EXPECT_EQ(cpu::default_executor().concurrency(), 3);
}

TEST_F(CpuPool, WakesSleepingThreadsWithTheCallersRounding) {
  set_num_threads(3);
  ASSERT_TRUE(runs_together(3));
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::fesetround(FE_UPWARD);
  EXPECT_TRUE(runs_together(3));
  std::fesetround(FE_TONEAREST);
}

TEST_F(CpuPool, ServesManyCallersWhileItIsResized) {
  std::atomic<int> failures = 0;
  std::vector<std::thread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&, caller] {
      for (int i = 0; i < 500; ++i) {
        if (caller == 0 && i % 25 == 0) set_num_threads(1 + i / 25 % 4);
        if (!runs_each_job_once(2 + i % 7)) ++failures;
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(failures, 0);
}

TEST_F(CpuPool, ServesACallFromWithinAJob) {
  set_num_threads(2);
  std::atomic<int> served = 0;
  run(4, [&](int) { served += runs_each_job_once(3) ? 1 : 0; });
  EXPECT_EQ(served, 4);
}

#ifndef _WIN32
TEST_F(CpuPool, AChildForkedDuringACallHasThreadsOfItsOwn) {
#if defined(TILEFOLD_EMULATED) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "neither qemu-user nor ThreadSanitizer can start threads in the child of a threaded process";
#endif
  set_num_threads(2);
  int status = -1;
  run(2, [&](int index) {
    if (index != 0) return;
    const pid_t child = fork();
    if (child == 0) _exit(runs_together(2) ? 0 : 1);
    waitpid(child, &status, 0);
  });
  EXPECT_EQ(status, 0);
}
#endif

TEST_F(CpuPool, RealThreadsGiveTheBitsOfOne) {
  const Case c{.x = {2, 32, 40, 40}, .w = {48, 32, 3, 3}, .options = {.padding = {1}}};
  const Trial trial(c);
  std::vector<double> first;
  for (const int threads : {1, 2, 7}) {
    set_num_threads(threads);
    ASSERT_TRUE(trial.run(Plan(c.op, trial.tensors(), c.options)));
    if (first.empty()) first = trial.y().values();
    EXPECT_EQ(trial.y().values(), first);
  }
  EXPECT_TRUE(trial.verify(500));
}

#ifdef _WIN32
TEST(CpuCores, WorkersFillEachProcessorGroupInTurn) {
  const std::vector<int> cpus{64, 65, 127, 0, 2};
  for (const size_t worker : {0, 2, 5}) {
    EXPECT_EQ(processor_group(cpus, worker).number, 1);
    EXPECT_EQ(processor_group(cpus, worker).mask, 0x8000000000000003);
  }
  for (const size_t worker : {3, 4, 8}) {
    EXPECT_EQ(processor_group(cpus, worker).number, 0);
    EXPECT_EQ(processor_group(cpus, worker).mask, 5U);
  }
  EXPECT_FALSE(usable_cpus().empty());
}
#else
TEST(CpuCores, TheTightestQuotaOfEitherVersionCounts) {
  const Folder folder;
  const auto quota = [&](const char* membership) {
    return cgroup_quota(folder.write("cgroup", membership), folder.path());
  };
  for (const char* group : {"pod/box", "cpu,cpuacct/free", "cpuset"})
    std::filesystem::create_directories(folder.path(group));
  folder.write("pod/box/cpu.max", "max 100000\n");
  EXPECT_EQ(quota("0::/pod/box\n"), std::nullopt);
  folder.write("pod/cpu.max", "250000 100000\n");
  EXPECT_EQ(quota("0::/pod/box\n"), 3);
  folder.write("pod/box/cpu.max", "5000 100000\n");
  EXPECT_EQ(quota("0::/pod/box\n"), 1);
  EXPECT_EQ(quota("0::/\n"), std::nullopt);

  for (const std::string group : {"cpu,cpuacct/", "cpu,cpuacct/free/", "cpuset/"}) {
    folder.write(group + "cpu.cfs_period_us", "50000\n");
    folder.write(group + "cpu.cfs_quota_us", group == "cpuset/" ? "50000\n" : "-1\n");
  }
  EXPECT_EQ(quota("5:cpuset:/\n4:cpu,cpuacct:/free\n0::/\n"), std::nullopt);
  folder.write("cpu,cpuacct/cpu.cfs_quota_us", "200000\n");
  EXPECT_EQ(quota("5:cpuset:/\n4:cpu,cpuacct:/docker/not:mounted\n0::/\n"), 4);
}
#endif

TEST(CpuCores, AThreadCountIsTheFirstOfAList) {
  for (const char* text : {"3", " 3 ", "3,2", "3\r\n"}) EXPECT_EQ(cpu::first_count(text), 3) << text;
  for (const char* text : {"", " ", "0", "-3", "three", "3.5", ",3", "99999999999"})
    EXPECT_EQ(cpu::first_count(text), std::nullopt) << text;
}

TEST(CpuIsa, ACapPicksTheNamedSetInAnyLetterCaseAndRefusesOtherNames) {
  EXPECT_EQ(&cpu::capped_isa(""), cpu::supported_isas().front());
  for (const cpu::Microkernels* isa : cpu::supported_isas()) EXPECT_EQ(&cpu::capped_isa(isa->name), isa);
  EXPECT_EQ(&cpu::capped_isa("Portable"), &cpu::kPortable);
  EXPECT_THROW(cpu::capped_isa("sse9"), Error);
}

}  // namespace
}  // namespace tilefold::testing
