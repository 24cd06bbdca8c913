// Calls into ONNX Runtime: reading its graphs, and the tensors and threads of a run.
#pragma once

#include "onnx/abi.hpp"
#include "onnx/model.hpp"
#include "tilefold/context.hpp"

namespace tilefold::onnx {

/// Returns whether the host has the version that `abi` describes. Nothing else here may be used before.
bool connect(const abi::ApiBase& base);
const abi::Api& ort();

/// Versions before 1.25 may number the regions of each answer from 0, and a session fails if two have one number.
bool takes_one_answer();

/// Throws the message of a status that is not null.
void check(abi::Status status);

std::vector<const OrtNode*> nodes_of(const OrtGraph* graph);

/// A whole graph or, with the node that stands for it, a region.
Model read_model(const OrtGraph* graph, const OrtNode* fused = nullptr);

/// The session's settings whose keys begin with `prefix`, less that.
std::map<std::string, std::string> read_settings(const OrtSessionOptions* options, std::string_view prefix);

/// One run of a region.
class Kernel final : public Executor {
 public:
  /// The host does not tell how many threads it has. Any guess gives right results.
  Kernel(OrtKernelContext* context, int threads) : context_(context), threads_(threads) {}

  [[nodiscard]] Argument input(size_t index) const;
  [[nodiscard]] void* output(size_t index, const Dims& shape) const;

  [[nodiscard]] int concurrency() const override { return threads_; }
  void run(int count, Job job, void* state) override;

 private:
  OrtKernelContext* context_;
  int threads_;
};

}  // namespace tilefold::onnx
