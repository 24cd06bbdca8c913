// Faults of the process: memory that runs out, a fork, a missing compiler. Each gives an error, and the process lives
// on. These tests change the process for good, so each starts a new one.
#ifndef _WIN32
#include <sys/resource.h>
#include <sys/wait.h>
#endif

#include "core/process.hpp"
#include "support/errors.hpp"
#include "support/folder.hpp"
#include "support/os.hpp"
#include "support/trial.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::testing {
namespace {

const Case kCase{.x = {1, 16, 12, 12}, .w = {16, 16, 3, 3}, .dtype = DType::float16};

void in_new_process(const std::function<void()>& body) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto child = [&] {
    body();
    // A child's failures are not printed otherwise.
    const ::testing::TestResult& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
    for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
    std::_Exit(result.Failed() ? 1 : 0);
  };
  EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), "");
}

void use_fake_driver() { ASSERT_NE(open_library(to_text(fake_driver_folder() / kNvidiaLibraries.driver)), nullptr); }

// One weight, repeated by strides of 0, whose packed form takes tens of gigabytes more than any GPU has.
void expect_out_of_memory(Device device) {
  const Trial trial(kCase, device);
  ConvTensors t = trial.tensors();
  const int64_t channels = 1 << 18;
  const Memory y(device, channels * sizeof(uint16_t));
  t.x.shape = {1, channels, 3, 3}, t.x.strides = {0, 0, 0, 0};
  t.w.shape = {channels, channels, 3, 3}, t.w.strides = {0, 0, 0, 0};
  t.y = {y.data(), {kCase.dtype, {1, channels, 1, 1}, MemoryFormat::channels_first, device}};
  t.bias.reset();
  EXPECT_TRUE(refuses([&] { conv(t); }, "could not allocate", ErrorCode::out_of_memory));
  EXPECT_TRUE(refuses([&] { Conv(t.w).run(t.x, t.y); }, "could not allocate", ErrorCode::out_of_memory));
}

TEST(Faults, DeviceMemoryRunsOut) {
  in_new_process([] {
    use_fake_driver();
    expect_out_of_memory(kGpu);
  });
  if (!cuda::unavailable_reason().empty()) return;
  expect_out_of_memory(kGpu);
  EXPECT_TRUE(passes(kCase, kGpu));
}

TEST(Faults, NvidiasOverrideSwitchesTf32Off) {
  in_new_process([] {
    use_fake_driver();
    set_environment("NVIDIA_TF32_OVERRIDE", "0");
    const Case c{.x = {8, 64, 56, 56}, .w = {64, 64, 3, 3}, .options = {.precision = Precision::tf32}};
    EXPECT_EQ(Plan(c.op, describe(c, kGpu), c.options).info().name, "tiled:fma");
  });
}

TEST(Faults, AMissingNvrtcIsNamedWithItsRemedies) {
  in_new_process([] {
    use_fake_driver();
    const Folder cache;
    set_environment("TILEFOLD_CACHE_DIR", cache.path().c_str());
    set_environment("TILEFOLD_NVRTC", cache.path("no-nvrtc").c_str());
    const Trial trial(kCase, kGpu);
    for (const char* part : {"NVRTC could not be loaded", "tilefold compile --arch sm_90:132"})
      EXPECT_TRUE(refuses([&] { conv(trial.tensors()); }, part, ErrorCode::device));
    EXPECT_TRUE(passes(kCase));
  });
}

#ifdef _WIN32
// Windows promises no more memory than it has, so this needs no cap.
TEST(Faults, HostMemoryRunsOut) {
  expect_out_of_memory(kCpu);
  EXPECT_TRUE(passes(kCase));
}
#else
void cap_memory(size_t more_bytes) {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlimit limit{pages * sysconf(_SC_PAGESIZE) + more_bytes, RLIM_INFINITY};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
}

void expect_refusal_in_a_child() {
  const Trial trial(kCase, kGpu);
  const pid_t child = fork();
  if (child == 0) _exit(refuses([&] { conv(trial.tensors()); }, "forked", ErrorCode::device) && passes(kCase) ? 0 : 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST(Faults, HostMemoryRunsOut) {
  in_new_process([] {
    cap_memory(size_t{200} << 20);
    expect_out_of_memory(kCpu);
    EXPECT_TRUE(passes(kCase));
  });
}

TEST(Faults, ThreadsCannotStart) {
  in_new_process([] {
    set_num_threads(256);
    cap_memory(size_t{100} << 20);
    const Trial trial({.x = {4, 16, 40, 40}, .w = {16, 16, 3, 3}});
    const Plan plan(Operator::conv, trial.tensors(), {});
    const Memory packed(kCpu, plan.info().packed_bytes), workspace(kCpu, plan.info().workspace_bytes);
    plan.pack(trial.tensors(), packed.buffer());
    plan.run(trial.tensors(), packed.buffer(), workspace.buffer());
    cap_memory(size_t{100} << 20);
    EXPECT_TRUE(trial.verify(256));
  });
}

TEST(Faults, SizesPastTheLimitsAreRefusedUnderACapOnMemory) {
  in_new_process([] {
    cap_memory(size_t{16} << 20);
    const auto plan = [](const Case& c) { return [=] { Plan(c.op, describe(c), c.options); }; };
    const int64_t most = (int64_t{1} << 31) - 1;
    EXPECT_TRUE(refuses(plan({.x = {1, 1, most + 1}, .w = {1, 1, 1}}), "extents must be from 0 to"));
    EXPECT_TRUE(refuses(plan({.x = {1, 1, most, most}, .w = {1, 1, 1, 1}}), "at most 2^44 elements"));
    EXPECT_TRUE(refuses(plan({.x = {1, 1, 9}, .w = {1, 1, 1}, .options = {.padding = {most}}}), "output extent"));
    EXPECT_TRUE(refuses(
        [&] {
          plan_carafe_tiles({DType::float32, {1, 1, 4, 4}}, {.scale_factor = most}, {1024});
        },
        "scale_factor is"));
    EXPECT_NO_THROW(
        plan({.op = Operator::conv_transpose, .x = {1, 8, 2}, .w = {8, 8, 3}, .options = {.stride = {1 << 30}}})());
    EXPECT_NO_THROW(plan({.x = {1, 4, most, 2048}, .w = {4, 4, 3, 3}})());
  });
}

TEST(Faults, AForkedChildIsRefusedTheGpuAndKeepsTheCpu) {
  in_new_process([] {
    use_fake_driver();
    expect_refusal_in_a_child();
  });
  if (!cuda::unavailable_reason().empty()) return;
  expect_refusal_in_a_child();
  EXPECT_TRUE(passes(kCase, kGpu));
}
#endif

}  // namespace
}  // namespace tilefold::testing
