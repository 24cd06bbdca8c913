#include "onnx/region.hpp"

#include <algorithm>
#include <cstring>

#include "onnx/rules/rule.hpp"

namespace tilefold::onnx {
namespace {

// Enough for a few sizes in turn. A model whose every call has a new length gains nothing from more.
constexpr size_t kMostPrograms = 8;

Value value_of(const Tensor& tensor, const Argument& argument, int source, bool by_value) {
  Value value{tensor.type, argument.shape,  kAbsent,
              source,      tensor.constant, tensor.constant || by_value ? argument.data : nullptr};
  if (value.data == nullptr) return value;
  if (tensor.type == Type::int64) {
    const auto* first = static_cast<const int64_t*>(value.data);
    value.ints.assign(first, first + value.elements());
  } else if (tensor.type == Type::int32 && by_value) {
    const auto* first = static_cast<const int32_t*>(value.data);
    value.ints.assign(first, first + value.elements());
  }
  return value;
}

}  // namespace

Memory Arenas::borrow(size_t bytes) {
  if (bytes == 0) return {};
  std::shared_ptr<Memory> block;
  {
    const std::lock_guard lock(lock_);
    if (idle_.empty()) idle_.push_back(std::make_shared<Memory>());
    block = std::move(idle_.back());
    idle_.pop_back();
  }
  if (block->buffer().bytes < bytes) {
    // Pages that no run touches cost nothing, and spare a slowly growing input a new mapping for each call.
    *block = {};
    *block = Memory::lasting({}, bytes + bytes / 4);
  }
  return {block->buffer(), [this, block](void*) {
            const std::lock_guard lock(lock_);
            idle_.push_back(block);
          }};
}

struct Region::Program {
  struct Output {
    Dims shape;
    Ints ints;  // if it is sizes
    bool computed;
  };
  std::vector<Builder::Feed> feeds;
  std::vector<Output> outputs;
  std::optional<Runner> runner;
};

class Region::Host final : public RunHost {
 public:
  Host(Region& region, const Program& program, const Runner& runner, std::vector<void*> outputs)
      : region_(region),
        program_(program),
        runner_(runner),
        outputs_(std::move(outputs)),
        own_(runner.memory().block_bytes.size()) {}

  // A caller may bind an output to memory that is less aligned than the plan needs.
  void* take(int block) override {
    const auto output = static_cast<size_t>(block - runner_.schedule().inputs);
    if (output < outputs_.size() && alignment_of(outputs_[output]) == 16) return outputs_[output];
    own_[block] = Memory::lasting({}, runner_.memory().block_bytes[block]);
    return own_[block].data();
  }
  void give_back(int block) override { own_[block] = {}; }
  Kept kept(int weights, int /*bias*/) override { return {&region_.packed_[program_.feeds[weights].layer], 0, {}}; }

  void deliver() const {
    for (size_t output = 0; output < outputs_.size(); ++output) {
      const Buffer own = own_[runner_.schedule().inputs + output].buffer();
      if (own.data != nullptr) std::memcpy(outputs_[output], own.data, own.bytes);
    }
  }

 private:
  Region& region_;
  const Program& program_;
  const Runner& runner_;
  std::vector<void*> outputs_;
  std::vector<Memory> own_;
};

Region::Region(Model model, std::shared_ptr<Settings> settings)
    : model_(std::move(model)), settings_(std::move(settings)) {
  std::vector<bool> read(model_.tensors.size());
  for (const Node& node : model_.nodes) {
    const Rule* rule = find_rule(node.op);
    require(rule != nullptr, "a region has the operator ", node.op, ", which was not claimed");
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] != kAbsent && rule->operand(i) == 'v') read[node.inputs[i]] = true;
    }
    if (is_convolution(node)) {
      const Ints& shape = model_.input(node, 0)->shape;
      is_dynamic_ = is_dynamic_ || shape.size() < 3 || *std::min_element(shape.begin() + 2, shape.end()) < 0;
    }
    packed_.emplace_back(PackedWeights::Source::fixed);
  }
  for (const int input : model_.inputs) by_value_.push_back(read[input] || model_.tensors[input].type == Type::int64);
}

std::string Region::key_of(std::span<const Argument> arguments) const {
  std::string key;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Tensor& tensor = model_.tensors[model_.inputs[i]];
    if (tensor.constant) continue;
    const auto& [shape, data] = arguments[i];
    key += {static_cast<char>(shape.size()), static_cast<char>(alignment_of(data))};
    key.append(reinterpret_cast<const char*>(shape.begin()), shape.size() * sizeof(int64_t));
    if (by_value_[i]) key.append(static_cast<const char*>(data), elements_of(shape) * size_of(tensor.type));
  }
  return key;
}

std::shared_ptr<const Region::Program> Region::plan(std::span<const Argument> arguments, const Context& context) const {
  Builder builder(arguments, is_dynamic_ ? graph::Weights::shared : graph::Weights::constant);
  std::vector<Value> values(model_.tensors.size());
  for (size_t i = 0; i < arguments.size(); ++i)
    values[model_.inputs[i]] =
        value_of(model_.tensors[model_.inputs[i]], arguments[i], static_cast<int>(i), by_value_[i]);
  for (int index = 0; index < std::ssize(model_.nodes); ++index) {
    const Node& node = model_.nodes[index];
    try {
      for (size_t i = 0; i < node.outputs.size(); ++i) {
        if (node.outputs[i] != kAbsent)
          values[node.outputs[i]] = find_rule(node.op)->lower(builder, {node, index, i, values});
      }
    } catch (const Error& error) {
      fail(error.code(), "in the ", node.op, " node \"", node.name, "\", ", error.what());
    }
  }
  auto program = std::make_shared<Program>();
  std::vector<graph::Output> outputs;
  for (const int output : model_.outputs) {
    const Value& value = values[output];
    const bool computed = value.type != Type::int64 && value.elements() > 0;
    if (computed) outputs.push_back({builder.node(value), dtype_of(value.type), graph::dense_strides(value.shape)});
    program->outputs.push_back({value.shape, value.ints, computed});
  }
  program->feeds = builder.feeds;
  std::vector<int> frozen;
  for (int input = 0; input < std::ssize(builder.feeds); ++input) {
    if (builder.feeds[input].layer != kAbsent) frozen.push_back(input);
  }
  const std::optional<int64_t>& limit = settings_->memory_limit;
  if (!outputs.empty())
    program->runner.emplace(builder.graph, outputs, Device{}, context, frozen,
                            limit ? std::optional(MemoryLimit{*limit}) : std::nullopt);
  return program;
}

// Threads that meet new shapes together each plan them, so that none waits.
std::shared_ptr<const Region::Program> Region::find_or_plan(std::span<const Argument> arguments,
                                                            const Context& context) {
  std::string key = key_of(arguments);
  std::unique_lock lock(lock_);
  if (const auto found = std::ranges::find_if(programs_, [&](const auto& entry) { return entry.first == key; });
      found != programs_.end()) {
    std::rotate(found, found + 1, programs_.end());
    return programs_.back().second;
  }
  lock.unlock();
  std::shared_ptr<const Program> program = plan(arguments, context);
  lock.lock();
  if (programs_.size() == kMostPrograms) programs_.erase(programs_.begin());
  programs_.emplace_back(std::move(key), program);
  return program;
}

void Region::run(OrtKernelContext* context) {
  Kernel kernel(context, settings_->threads);
  std::vector<Argument> arguments;
  for (size_t i = 0; i < model_.inputs.size(); ++i) arguments.push_back(kernel.input(i));
  const std::shared_ptr<const Program> program = find_or_plan(arguments, {&kernel});
  std::vector<void*> outputs;
  for (size_t i = 0; i < program->outputs.size(); ++i) {
    const Program::Output& output = program->outputs[i];
    void* data = kernel.output(i, output.shape);
    if (output.computed) outputs.push_back(data);
    if (!output.computed) std::ranges::copy(output.ints, static_cast<int64_t*>(data));
  }
  if (!program->runner) return;
  const Runner& runner = *program->runner;
  std::vector<const void*> inputs;
  for (const Builder::Feed& feed : program->feeds) inputs.push_back(arguments[feed.source].data);
  Host host(*this, *program, runner, std::move(outputs));
  Runner::Progress progress{.arena = settings_->arenas.borrow(runner.memory().arena_bytes)};
  runner.run(inputs, host, {&kernel}, progress);
  host.deliver();
}

}  // namespace tilefold::onnx
