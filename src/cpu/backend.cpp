#include "cpu/backend.hpp"

#include <vector>

#include "reference/reference.hpp"

namespace tilefold {
namespace cpu {

AlgorithmList algorithms() {
  static const auto& list = *new std::vector<Algorithm>{reference::algorithm()};
  return list;
}

Executor& default_executor() {
  struct Serial final : Executor {
    [[nodiscard]] int concurrency() const override { return 1; }
    void run(int count, Job job, void* state) override {
      for (int i = 0; i < count; ++i) job(state, i);
    }
  };
  static Serial serial;
  return serial;
}

}  // namespace cpu

void set_num_threads(int count) { require(count >= 1, "the thread count is ", count, ", but must be at least 1"); }

}  // namespace tilefold
