// A region of an ONNX graph as one node. It is planned when it meets new shapes, and packs each layer's weights once.
#pragma once

#include <deque>
#include <mutex>

#include "onnx/host.hpp"
#include "runner/runner.hpp"

namespace tilefold::onnx {

/// The memory of a session's inner tensors. Each run in progress borrows a block, which stays mapped for the next.
class Arenas {
 public:
  Memory borrow(size_t bytes);

 private:
  std::mutex lock_;
  std::vector<std::shared_ptr<Memory>> idle_;
};

struct Settings {
  int threads;
  std::optional<int64_t> memory_limit{};
  Arenas arenas{};
};

/// Many threads may run it at once.
class Region {
 public:
  Region(Model model, std::shared_ptr<Settings> settings);

  void run(OrtKernelContext* context);

 private:
  struct Program;
  class Host;

  [[nodiscard]] std::string key_of(std::span<const Argument> arguments) const;
  [[nodiscard]] std::shared_ptr<const Program> plan(std::span<const Argument> arguments, const Context& context) const;
  std::shared_ptr<const Program> find_or_plan(std::span<const Argument> arguments, const Context& context);

  Model model_;
  std::shared_ptr<Settings> settings_;
  bool is_dynamic_ = false;           // whether the model leaves an extent open, beside the batch
  std::vector<bool> by_value_;        // for each input, whether a plan depends on its elements
  std::deque<PackedWeights> packed_;  // for each node
  std::mutex lock_;
  std::vector<std::pair<std::string, std::shared_ptr<const Program>>> programs_;  // the most recently used is last
};

}  // namespace tilefold::onnx
