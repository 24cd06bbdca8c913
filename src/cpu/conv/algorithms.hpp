// The planners of the CPU's algorithms, one per source file.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cpu/microkernels/contract.hpp"
#include "plan/algorithm.hpp"
#include "tilefold/gemm.hpp"

namespace tilefold::cpu {

class Format;

/// The direct and the planar algorithm in any number format.
Offer plan_direct_in(const std::shared_ptr<Format>& format, const Target& target);
Offer plan_planar_in(const std::shared_ptr<Format>& format, const Target& target);

Offer plan_direct(const Problem& problem, const Microkernels& isa, const Target& target);
/// What `plan_direct` does where that is faster: the same with vectors along the input channels.
Offer plan_dots(const Problem& problem, const Microkernels& isa, const Target& target);
/// With the first of these products that the system grants.
Offer plan_bfloat16(const Problem& problem, const Microkernels& isa, const Target& target,
                    const std::vector<const ProductKernels*>& products);
Offer plan_pointwise(const Problem& problem, const Microkernels& isa, const Target& target);
Offer plan_planar(const Problem& problem, const Microkernels& isa, const Target& target);
Offer plan_tapwise(const Problem& problem, const Microkernels& isa, const Target& target);
Offer plan_depthwise(const Problem& problem, const Microkernels& isa, const Target& target);
/// With tiles of `outputs` positions along x.
Offer plan_winograd(const Problem& problem, const Microkernels& isa, const Target& target, int outputs);

Offer plan_col2im(const Problem& problem, const Microkernels& isa, const Target& target);

struct NamedGemm {
  std::string name;
  std::shared_ptr<const Gemm> gemm;
};

/// Pixels in a tile: few, so that small images still split among threads; and many, to reread the weights less often.
constexpr std::array<int64_t, 2> kIm2colTiles{48, 192};

NamedGemm built_in_gemm(const Microkernels& isa);
/// Throws if the GEMM breaks a rule that can be checked.
void check_gemm(const NamedGemm& named);
/// The kernel refers to `gemm`, which must outlive it.
Offer plan_im2col(const Problem& problem, const Microkernels& isa, const Target& target, const NamedGemm& gemm,
                  int64_t tile);

/// The built-in algorithms on one instruction set, most specialised first, without the reference.
std::vector<Algorithm> algorithms_on(const Microkernels& isa);
/// The one for those of `products` that are of bfloat16, if there are any.
std::optional<Algorithm> bfloat16_algorithm(const Microkernels& isa, std::vector<const ProductKernels*> products);

}  // namespace tilefold::cpu
