#include "core/blocked.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/integer.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace tilefold {
namespace {

constexpr int64_t kDefaultBlockBytes = 32;

struct Form {
  std::string_view name;
  int least_rank, most_rank;
  const char* holds;
};

constexpr std::array<Form, 6> kForms{{{"none", 0, 0, ""},
                                      {"NC1HWC0", 3, 4, "(N, C, H, W) or (N, C, W)"},
                                      {"NDC1HWC0", 5, 5, "(N, C, D, H, W)"},
                                      {"FRACTAL_Z", 3, 4, "(Co, Ci/groups, KH, KW) or (Co, Ci/groups, KW)"},
                                      {"FRACTAL_Z_3D", 5, 5, "(Co, Ci/groups, KD, KH, KW)"},
                                      {"FRACTAL_NZ", 2, 6, "(M, K) after at most 4 batch axes"}}};

const Form& form_of(BlockedLayout layout) {
  const auto index = static_cast<size_t>(layout);
  require(index > 0 && index < kForms.size(), "layout is ", layout, ", but must name a blocked layout");
  return kForms[index];
}

Dims fractal_z_shape(const Dims& shape, int64_t c0, int64_t groups) {
  require(groups >= 1 && shape[0] % groups == 0, "groups is ", groups,
          ", but must be positive and divide the first extent of the weights, which have shape ", shape);
  const int64_t merged = merged_groups(shape, c0, groups);
  int64_t rows = ceil_div(groups, merged) * ceil_div(merged * shape[1], c0);
  for (int i = 2; i < shape.size(); ++i) rows *= shape[i];
  return {rows, ceil_div(merged * (shape[0] / groups), kFractalRows), kFractalRows, c0};
}

}  // namespace

std::ostream& operator<<(std::ostream& out, BlockedLayout layout) {
  const auto index = static_cast<size_t>(layout);
  return index < kForms.size() ? out << kForms[index].name : out << static_cast<int>(layout);
}

BlockedLayout parse_layout(std::string_view name, std::string_view argument) {
  const auto upper = [](char c) { return c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c; };
  std::string valid;
  for (size_t i = 1; i < kForms.size(); ++i) {
    if (std::ranges::equal(name, kForms[i].name, {}, upper)) return static_cast<BlockedLayout>(i);
    valid.append(i > 1 ? ", " : "").append(kForms[i].name);
  }
  fail(ErrorCode::invalid_argument, argument, " is \"", name, "\", but must be one of ", valid);
}

int64_t resolve_c0(int64_t c0, DType dtype) {
  require(c0 >= 0 && c0 <= kMostC0, "c0 is ", c0, ", but must be from 1 to ", kMostC0);
  return c0 > 0 ? c0 : kDefaultBlockBytes / static_cast<int64_t>(element_bytes(dtype));
}

int64_t merged_groups(const Dims& shape, int64_t c0, int64_t groups) {
  return std::min(groups,
                  std::lcm(c0 / std::gcd(shape[1], c0), kFractalRows / std::gcd(shape[0] / groups, kFractalRows)));
}

Dims blocked_shape(const Dims& shape, BlockedLayout layout, int64_t c0, int64_t groups) {
  const Form& form = form_of(layout);
  const int rank = shape.size();
  require(rank >= form.least_rank && rank <= form.most_rank, "the plain shape is ", shape, ", but ", layout, " holds ",
          form.holds);
  if (holds_weights(layout)) return fractal_z_shape(shape, c0, groups);
  require(groups == 1, "groups is ", groups, ", but must be 1 for ", layout);
  Dims blocked = shape;
  if (layout == BlockedLayout::fractal_nz) {
    blocked[rank - 2] = ceil_div(shape[rank - 1], c0);
    blocked[rank - 1] = ceil_div(shape[rank - 2], kFractalRows);
    blocked.push_back(kFractalRows);
  } else {
    blocked[1] = ceil_div(shape[1], c0);
    std::swap(blocked[1], blocked[block_axis(layout)]);
  }
  blocked.push_back(c0);
  return blocked;
}

void check_blocked(const TensorDesc& blocked, const char* name, const Dims& shape, BlockedLayout layout,
                   int64_t groups) {
  check_desc(blocked, name);
  require(!blocked.shape.empty() && c0_of(blocked) >= 1 && c0_of(blocked) <= kMostC0, name, " has shape ",
          blocked.shape, ", but its last extent is C0, which must be from 1 to ", kMostC0);
  const Dims expected = blocked_shape(shape, layout, c0_of(blocked), groups);
  require(blocked.shape == expected, name, " has shape ", blocked.shape, ", but ", shape, " in ", layout,
          groups > 1 ? cat(" with ", groups, " groups") : "", " is ", expected);
  const int rows = expected.size() - 2;
  require(holds_activations(layout) || blocked.elements() == 0 || expected[rows - 1] == 1 ||
              blocked.strides[rows - 1] == kFractalRows * blocked.strides[rows],
          name, " has strides ", blocked.strides, ", but the rows of its fractals must be evenly spaced");
}

TensorDesc blocks_of(const TensorDesc& blocked, const char* name, BlockedLayout layout) {
  const Form& form = form_of(layout);
  const int rank = blocked.shape.size() - 1;
  require(rank >= form.least_rank && rank <= form.most_rank, name, " has shape ", blocked.shape, ", but in ", layout,
          " it needs one axis more than ", form.holds);
  TensorDesc blocks = blocked;
  for (Dims* dims : {&blocks.shape, &blocks.strides}) {
    *dims = Dims(std::span(dims->begin(), static_cast<size_t>(rank)));
    std::swap((*dims)[1], (*dims)[block_axis(layout)]);
  }
  return blocks;
}

TensorDesc blocked_desc(const TensorDesc& plain, BlockedLayout layout, int64_t c0, int64_t groups) {
  check_desc(plain, "the plain tensor");
  c0 = resolve_c0(c0, plain.dtype);
  return {plain.dtype, blocked_shape(plain.shape, layout, c0, groups), MemoryFormat::channels_first, plain.device};
}

}  // namespace tilefold
