// Each pass on the testbed: which tensor lies in which slot, what the reference says of them, and how a kernel reads
// them.
#pragma once

#include "measure/testbed.hpp"
#include "plan/carafe.hpp"
#include "plan/gradient.hpp"
#include "plan/norm.hpp"

namespace tilefold {

/// `problem` is that of the definition, before any upsampling is folded in. The tensors' addresses do not count.
Scene conv_scene(const Problem& problem, const ConvTensors& tensors, const Index3& upsample = {1, 1, 1});
Scene weight_gradient_scene(const Problem& problem, const TensorDesc& x, const TensorDesc& y, const TensorDesc& w);
Scene carafe_scene(const CarafeProblem& problem, const CarafeTensors& tensors);
Scene norm_scene(const NormProblem& problem);

/// `tensors` are those that the plan was made for.
Entrant entrant_of(const Plan& plan, const ConvTensors& tensors);

/// A kernel need not be one that an algorithm offered: it may be a tiling that a cost model is fitted to.
Entrant entrant_of(const std::shared_ptr<const Kernel>& kernel);
Entrant entrant_of(const std::shared_ptr<const WeightGradientKernel>& kernel);
Entrant entrant_of(const std::shared_ptr<const CarafeKernel>& kernel);
Entrant entrant_of(const std::shared_ptr<const NormKernel>& kernel);

}  // namespace tilefold
