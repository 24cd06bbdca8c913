#include "support/guarded.hpp"

#include <algorithm>
#include <cstring>

#include "core/element.hpp"
#include "core/integer.hpp"
#include "core/views.hpp"
#include "support/os.hpp"

namespace tilefold::testing {
namespace {

constexpr char kPoison = static_cast<char>(0xff);
const size_t kPage = page_bytes();

bool is_poison(const char* begin, const char* end) {
  return std::all_of(begin, end, [](char byte) { return byte == kPoison; });
}

template <class Visit>
void for_each_offset(const TensorDesc& desc, Visit visit, int axis = 0, int64_t offset = 0) {
  for (int64_t i = 0; i < desc.shape[axis]; ++i, offset += desc.strides[axis]) {
    if (axis + 1 == desc.shape.size()) {
      visit(offset);
    } else {
      for_each_offset(desc, visit, axis + 1, offset);
    }
  }
}

}  // namespace

GuardedBytes::GuardedBytes(Device device, size_t bytes, Edge edge) : device_(device), bytes_(bytes) {
  const bool remote = device.kind == DeviceKind::cuda;
  const size_t band = remote ? kPage : 0;
  inner_bytes_ = round_up(static_cast<int64_t>(bytes), static_cast<int64_t>(kPage)) + 2 * band;
  mapping_ = reserve_pages(inner_bytes_ + 2 * kPage);
  if (mapping_ == nullptr) throw std::bad_alloc();
  inner_ = mapping_ + kPage;
  // Neither qemu-user nor Windows opens 0 bytes.
  if (inner_bytes_ > 0 && !open_pages(inner_, inner_bytes_)) throw std::bad_alloc();
  std::memset(inner_, kPoison, inner_bytes_);
  data_ = host_ = inner_ + (edge == Edge::start ? band : inner_bytes_ - band - bytes);
  if (!remote) return;
  remote_ = Memory(device, inner_bytes_);
  data_ = static_cast<char*>(remote_.data()) + (host_ - inner_);
  upload();
}

GuardedBytes::~GuardedBytes() { release_pages(mapping_, inner_bytes_ + 2 * kPage); }

void GuardedBytes::upload() const {
  if (remote_.data() != nullptr) copy_memory(device_, remote_.data(), inner_, inner_bytes_);
}

bool GuardedBytes::download() const {
  if (remote_.data() != nullptr) copy_memory(device_, inner_, remote_.data(), inner_bytes_);
  return is_poison(inner_, host_) && is_poison(host_ + bytes_, inner_ + inner_bytes_);
}

GuardedTensor::GuardedTensor(const TensorDesc& desc, Edge edge)
    : desc_(desc), origin_(-byte_range(desc).begin), memory_(desc.device, byte_range(desc).end + origin_, edge) {}

void GuardedTensor::fill(const std::function<double()>& next) const {
  for_each_offset(desc_, [&](int64_t offset) { store_element(desc_.dtype, host(), offset, next()); });
  memory_.upload();
}

bool GuardedTensor::fetch() const {
  if (!memory_.download()) return false;
  std::vector<char> gaps(memory_.host(), memory_.host() + memory_.buffer().bytes);
  const auto size = static_cast<int64_t>(element_bytes(desc_.dtype));
  for_each_offset(desc_, [&](int64_t offset) { std::memset(&gaps[origin_ + offset * size], kPoison, size); });
  return is_poison(gaps.data(), gaps.data() + gaps.size());
}

std::vector<double> GuardedTensor::values() const {
  std::vector<double> values;
  for_each_offset(desc_, [&](int64_t offset) { values.push_back(load_element(desc_.dtype, host(), offset)); });
  return values;
}

}  // namespace tilefold::testing
