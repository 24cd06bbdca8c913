#include "measure/job.hpp"

#include <utility>

#include "core/upsampling.hpp"
#include "dispatch/tuning.hpp"

namespace tilefold {
namespace {

Precision job_precision(const Problem& problem) { return problem.precision; }
Precision job_precision(const CarafeProblem& problem) { return reference::precision_of(problem.dtype); }
Precision job_precision(const NormProblem& problem) { return reference::precision_of(problem.x_dtype); }

template <class K>
class KernelJob : public Job {
 public:
  KernelJob(RequestOf<K> request, std::function<Scene()> scene)
      : request_(std::move(request)), scene_(std::move(scene)) {}

  [[nodiscard]] Facts facts() const override {
    const auto& problem = request_.problem;
    return {problem.device, job_precision(problem), problem.flops(), problem.least_bytes()};
  }

  [[nodiscard]] Scene scene() const override { return scene_(); }

  [[nodiscard]] std::vector<AlgorithmInfo> explain() const override {
    std::vector<AlgorithmInfo> answers;
    for (const AlgorithmOf<K>& algorithm : algorithms()) answers.push_back(ask(algorithm, request_).info);
    return answers;
  }

  [[nodiscard]] Entrant enter(const std::string& algorithm) const override {
    RequestOf<K> request = request_;
    if (!algorithm.empty()) request.pinned = algorithm;
    const auto choice = choice_for<K>(request);
    Entrant entrant = entrant_of(std::shared_ptr<const K>(choice, choice->kernel.get()));
    entrant.info = choice->info;
    return entrant;
  }

  [[nodiscard]] std::string untuned() const override { return choose(algorithms(), request_).info.name; }
  [[nodiscard]] TuningKey key() const override { return tuning_key_of<K>(request_); }
  [[nodiscard]] int tilings(const std::string& algorithm) const override {
    return find_algorithm(algorithms(), algorithm, request_.problem.device).tilings;
  }

 private:
  [[nodiscard]] AlgorithmsOf<K> algorithms() const { return algorithms_for<K>(request_.problem.device.kind); }

  RequestOf<K> request_;
  std::function<Scene()> scene_;
};

// Goes through Plan, which has steps around its kernel for blocked and upsampled tensors.
class ForwardJob final : public KernelJob<Kernel> {
 public:
  ForwardJob(const Workload& workload, const Context& context)
      : KernelJob(make_request(workload.op, workload.tensors, workload.options, context), nullptr),
        workload_(workload),
        context_(context) {}

  [[nodiscard]] Scene scene() const override {
    const auto& [op, tensors, options] = workload_;
    return conv_scene(make_defining_problem(op, tensors, options), tensors,
                      upsampling_scales(options, tensors.w.shape.size() - 2));
  }

  [[nodiscard]] std::vector<AlgorithmInfo> explain() const override {
    return tilefold::explain(workload_.op, workload_.tensors, workload_.options, context_);
  }

  [[nodiscard]] Entrant enter(const std::string& algorithm) const override {
    ConvOptions options = workload_.options;
    if (!algorithm.empty()) options.algorithm = algorithm;
    return entrant_of(Plan(workload_.op, workload_.tensors, options, context_), workload_.tensors);
  }

 private:
  Workload workload_;
  Context context_;
};

class InputGradientJob final : public KernelJob<Kernel> {
 public:
  using KernelJob::KernelJob;

  [[nodiscard]] Entrant enter(const std::string& algorithm) const override {
    Entrant entrant = KernelJob::enter(algorithm);
    entrant.run = entrant.pack_and_run, entrant.pack = {};
    return entrant;
  }
};

// `tensors` have a place for one gradient, whose problem is `step`.
Request gradient_request(const Workload& workload, const BackwardTensors& tensors,
                         std::optional<Problem> BackwardSteps::*step, const Context& context) {
  ConvOptions options = workload.options;
  options.input_activation = options.activation = {};
  options.output_scale = 1;
  const BackwardSteps steps = make_backward_steps(workload.op, tensors, options);
  return {(steps.*step).value(), backward_target(steps.device, options, context), options.algorithm,
          options.workspace_limit};
}

}  // namespace

std::vector<Entrant> Job::usable() const {
  std::vector<Entrant> entrants;
  for (const AlgorithmInfo& info : explain()) {
    if (!info.declined.empty() || (!entrants.empty() && info.name.ends_with(reference::kName))) continue;
    for (int tiling = 1; tiling <= tilings(info.name); ++tiling) {
      Entrant entrant = enter(tiling_name(info.name, tiling));
      if (tiling == 1 || entrant.info.detail != entrants.back().info.detail) entrants.push_back(std::move(entrant));
    }
  }
  // Throws, with each algorithm's reason.
  if (entrants.empty()) entrants.push_back(enter(""));
  return entrants;
}

std::unique_ptr<Job> forward_job(const Workload& workload, const Context& context) {
  return std::make_unique<ForwardJob>(workload, context);
}

std::unique_ptr<Job> input_gradient_job(const Workload& workload, const Context& context) {
  const ConvTensors& t = workload.tensors;
  const ConvTensors reversed{.x = t.y, .w = t.w, .y = {nullptr, t.x}};
  const Request request = gradient_request(workload, {.x = t.x, .w = t.w, .dy = t.y, .dx = reversed.y},
                                           &BackwardSteps::input_gradient, context);
  return std::make_unique<InputGradientJob>(request, [=] { return conv_scene(request.problem, reversed); });
}

std::unique_ptr<Job> weight_gradient_job(const Workload& workload, const Context& context) {
  const ConvTensors& t = workload.tensors;
  const Request request = gradient_request(workload, {.x = t.x, .w = t.w, .dy = t.y, .dw = TensorView(nullptr, t.w)},
                                           &BackwardSteps::weight_gradient, context);
  TensorDesc x = t.x, y = t.y;
  if (workload.op == Operator::conv_transpose) std::swap(x, y);
  return std::make_unique<KernelJob<WeightGradientKernel>>(
      request, [problem = request.problem, x, y, w = t.w] { return weight_gradient_scene(problem, x, y, w); });
}

CarafeTensors describe_carafe(const TensorDesc& x, const CarafeOptions& options, MemoryFormat format) {
  const CarafeProblem p = carafe_geometry(x, options);
  const auto dense = [&](const Dims& shape) { return ConstTensorView(nullptr, {x.dtype, shape, format, x.device}); };
  return {dense(x.shape), dense(carafe_mask_shape(p)), dense(carafe_output_shape(p)), dense(carafe_mask_shape(p))};
}

std::unique_ptr<Job> carafe_job(CarafePass pass, const CarafeTensors& tensors, const CarafeOptions& options) {
  const CarafeProblem problem = make_carafe_problem(pass, tensors, options);
  return std::make_unique<KernelJob<CarafeKernel>>(
      RequestOf<CarafeKernel>{problem, target_for(problem.device), options.algorithm},
      [=] { return carafe_scene(problem, tensors); });
}

std::unique_ptr<Job> norm_job(const NormProblem& problem, const std::string& pinned) {
  return std::make_unique<KernelJob<NormKernel>>(RequestOf<NormKernel>{problem, target_for(problem.device), pinned},
                                                 [=] { return norm_scene(problem); });
}

}  // namespace tilefold
