#include <fmt/core.h>

#include <atomic>
#include <chrono>
#include <future>
#include <map>
#include <thread>

#include "calibrate.hpp"
#include "core/process.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/kernel_cache.hpp"
#include "cuda/runtime/nvrtc.hpp"

namespace tilefold::calibrate {
namespace {

// Fills the disk cache in the order of use, on all cores but the one that measures. It loads nothing on the device,
// which would disturb the timings.
class Compiler {
 public:
  void add(const cuda::Program& program) {
    const std::string key = cuda::key_of(program);
    if (ready_.contains(key)) return;
    tasks_.emplace_back([program, key] {
      const cuda::KernelCache cache(cache_directory(), cuda::nvrtc_version());
      if (!cache.find(key)) cache.store(key, cuda::compile(program).cubin);
    });
    ready_.emplace(key, tasks_.back().get_future());
  }

  void start() {
    for (unsigned i = 1; i < std::max(2U, std::thread::hardware_concurrency()); ++i) {
      threads_.emplace_back([this](const std::stop_token& stop) {
        for (size_t task = next_++; task < tasks_.size() && !stop.stop_requested(); task = next_++) tasks_[task]();
      });
    }
  }

  void wait_for(const cuda::Program& program) const { ready_.at(cuda::key_of(program)).wait(); }

 private:
  std::vector<std::packaged_task<void()>> tasks_;
  std::map<std::string, std::future<void>> ready_;
  std::atomic<size_t> next_ = 0;
  std::vector<std::jthread> threads_;
};

template <class K, class List, class MakeJob>
void measure_with(List list_of, MakeJob job_of, const std::vector<NamedWorkload>& workloads,
                  const std::string& algorithm, size_t count) {
  using Kernels = std::invoke_result_t<List, Problem, Target, std::string, size_t>;
  constexpr double kSecondsEach = 0.003;
  const Target target = cuda::device_info(0).target;
  std::vector<std::future<Kernels>> pending;
  for (const NamedWorkload& w : workloads)
    pending.push_back(std::async(std::launch::async, list_of, w.problem, target, algorithm, count));
  std::vector<Kernels> lists;
  Compiler compiler;
  for (auto& list : pending) {
    for (const auto& kernel : lists.emplace_back(list.get())) compiler.add(kernel->program());
  }
  compiler.start();
  for (size_t i = 0; i < workloads.size(); ++i) {
    if (lists[i].empty()) continue;
    const Testbed testbed(job_of(workloads[i].workload, {})->scene());
    for (auto& kernel : lists[i]) {
      const Kernel::Needs needs = kernel->needs();
      compiler.wait_for(kernel->program());
      fmt::print("{}\t", workloads[i].name);
      try {
        const Measurement m = testbed.measure(entrant_of(std::shared_ptr<const K>(std::move(kernel))), kSecondsEach);
        fmt::print("{:.2f}\t{:.1f}\t{:.1f}\t{}\n", m.seconds * 1e6, needs.estimated_seconds * 1e6, m.pack_seconds * 1e6,
                   needs.detail);
      } catch (const Error& error) {
        fmt::print("FAILED\t{}\t{}\n", error.what(), needs.detail);
        if (error.code() == ErrorCode::device) throw;
      }
      std::fflush(stdout);
    }
  }
}

template <class List>
void inspect_with(List list_of, const std::vector<NamedWorkload>& workloads, const std::string& algorithm,
                  const std::string& folder) {
  const auto now = [] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  for (const NamedWorkload& w : workloads) {
    const double start = now();
    const auto list = list_of(w.problem, kH100, algorithm, 1);
    if (list.empty()) continue;
    const Kernel::Needs needs = list[0]->needs();
    fmt::print("{} {:.1f} us, planned in {:.2f} ms: {}\n", w.name, needs.estimated_seconds * 1e6, (now() - start) * 1e3,
               needs.detail);
    if (folder == "-") continue;
    const cuda::Compiled compiled = cuda::compile(list[0]->program());
    write_atomically(std::filesystem::path(folder) / cat(w.name, ".cubin"), compiled.cubin);
    fmt::print("{}compiled{} in {:.2f} s\n", compiled.log, compiled.pipelined ? "" : " unpipelined", now() - start);
  }
}

}  // namespace

void measure(const std::vector<NamedWorkload>& workloads, const std::string& algorithm, size_t count) {
  if (pins_weight_gradient(algorithm))
    return measure_with<WeightGradientKernel>(gradient_candidates, weight_gradient_job, workloads, algorithm, count);
  measure_with<Kernel>(candidates, forward_job, workloads, algorithm, count);
}

void inspect(const std::vector<NamedWorkload>& workloads, const std::string& algorithm, const std::string& folder) {
  if (pins_weight_gradient(algorithm)) return inspect_with(gradient_candidates, workloads, algorithm, folder);
  inspect_with(candidates, workloads, algorithm, folder);
}

}  // namespace tilefold::calibrate
