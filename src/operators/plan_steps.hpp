// What the library asks of a Plan beyond its public calls.
#pragma once

#include "plan/algorithm.hpp"

namespace tilefold {

struct PlanSteps {
  /// See `PackArgs::fingerprint`.
  static void pack(const Plan& plan, const ConvTensors& tensors, Buffer packed, void* fingerprint,
                   const Context& context);
  /// `tail` is null unless the plan has one.
  static void run(const Plan& plan, const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context,
                  const TailSlots* tail);
  /// Packs and runs, and may leave anything in `packed`.
  static void run_once(const Plan& plan, const ConvTensors& tensors, Buffer packed, Buffer workspace,
                       const Context& context, const TailSlots* tail);
  /// The plan for the same call by the code of one of `known`, if that is nearly as fast. See `Kernel::by_code_of`.
  static std::optional<Plan> by_code_of(std::span<const Plan> known, Plan plan, Operator op, const ConvTensors& tensors,
                                        const ConvOptions& options);
  /// The plan for the same call with `Problem::x_in_fp8`, if there is one. The call must not upsample.
  static std::optional<Plan> with_x_in_fp8(Plan plan, Operator op, const ConvTensors& tensors,
                                           const ConvOptions& options);
  /// See `Kernel::with_tail`.
  static std::optional<Plan> with_tail(Plan plan, std::string_view source);
};

}  // namespace tilefold
