#include "steps.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/views.hpp"

namespace tilefold::python {
namespace {

// A step begins with one of these, or with the number of an operation's inputs.
constexpr intptr_t kLeaf = -1, kView = -2;
// Each is a miss in the cache, twice for every weight. A change to most values shows in this many.
constexpr size_t kSamples = 8;

struct Names {
  Name version{"_version"}, is_inference{"is_inference"};
};

const Names& names() {
  static const Names all;
  return all;
}

uint64_t sample_of(const void* address, size_t bytes) {
  uint64_t hash = 0;
  const size_t width = std::min(bytes, sizeof hash);
  for (size_t i = 0; bytes > 0 && i < kSamples; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, static_cast<const char*>(address) + (bytes - width) * i / (kSamples - 1), width);
    hash = (std::rotl(hash, 23) ^ bits) * 0x9e3779b97f4a7c15;
  }
  return hash;
}

// Between the values of any other tensor lie those of others, which may change.
size_t bytes_if_dense(const TensorView& view) {
  const int64_t bytes = view.elements() * static_cast<int64_t>(element_bytes(view.dtype));
  return byte_range(view).end == bytes ? static_cast<size_t>(bytes) : 0;
}

// A tensor that was made in inference mode refuses, which is slow. Most programs have no such weights.
std::optional<int64_t> version_of(nb::handle tensor) {
  static bool has_been_refused = false;
  if (has_been_refused && call_method(tensor, names().is_inference).is(Py_True)) return std::nullopt;
  const nb::object version = nb::steal(PyObject_GetAttr(tensor.ptr(), names().version.ptr()));
  if (version.is_valid()) return nb::cast<int64_t>(version);
  PyErr_Clear();
  has_been_refused = true;
  return std::nullopt;
}

// Nothing for a tensor that has no storage.
std::optional<int64_t> storage_of(nb::handle tensor) {
  const nb::object id = nb::steal(PyObject_CallFunctionObjArgs(package->storage_id.ptr(), tensor.ptr(), nullptr));
  if (id.is_valid()) return nb::cast<int64_t>(id);
  if (PyErr_ExceptionMatches(PyExc_RuntimeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return std::nullopt;
}

}  // namespace

void Steps::name(nb::handle object) {
  words_.push_back(reinterpret_cast<intptr_t>(object.ptr()));
  named_.push_back(nb::borrow(object));
}

int64_t Steps::add_operation(nb::handle operation, std::span<const int64_t> inputs) {
  words_.push_back(std::ssize(inputs));
  name(operation);
  words_.insert(words_.end(), inputs.begin(), inputs.end());
  return count_++;
}

int64_t Steps::add_view(nb::handle whole, nb::handle meta, int64_t source) {
  words_.push_back(kView), name(whole), name(meta), words_.push_back(source);
  return count_++;
}

int64_t Steps::add_leaf(nb::handle tensor, const void* address, nb::handle meta, nb::handle frozen) {
  leaves.append(tensor);
  addresses.append(reinterpret_cast<Address>(address));
  words_.push_back(kLeaf), name(meta), name(frozen), words_.push_back(reinterpret_cast<intptr_t>(address) & 15);
  return count_++;
}

void Steps::borrow(nb::handle tensor, const TensorView& view) {
  const std::optional<int64_t> version = version_of(tensor);
  const size_t bytes = view.device.kind == DeviceKind::cpu ? bytes_if_dense(view) : 0;
  borrowed_.push_back({nb::borrow(tensor), leaves.size() - 1, view.data, version, bytes, sample_of(view.data, bytes)});
}

std::vector<size_t> Steps::changed() const {
  std::vector<size_t> found;
  for (const Borrowed& each : borrowed_) {
    if (PyLong_AsVoidPtr(package->data_ptr(each.tensor).ptr()) != each.address ||
        (each.version && *each.version != nb::cast<int64_t>(nb::getattr(each.tensor, names().version))) ||
        sample_of(each.address, each.sampled_bytes) != each.sample)
      found.push_back(each.leaf);
  }
  return found;
}

bool Steps::reads(nb::handle tensor) {
  for (; storages_known_ < borrowed_.size(); ++storages_known_)
    storages_.insert(storage_of(borrowed_[storages_known_].tensor).value_or(0));
  const std::optional<int64_t> storage = storage_of(tensor);
  return !storage || storages_.contains(*storage);
}

nb::bytes Steps::key() const { return nb::bytes(words_.data(), words_.size() * sizeof(intptr_t)); }

nb::list Steps::decode() const {
  nb::list steps;
  auto object = named_.begin();
  for (auto word = words_.begin(); word != words_.end();) {
    if (*word == kLeaf || *word == kView) {
      steps.append(*word == kLeaf ? nb::make_tuple(nb::none(), object[0], word[3], object[1])
                                  : nb::make_tuple(object[0], object[1], word[3]));
      word += 4, object += 2;
      continue;
    }
    nb::list step;
    step.append(*object++);
    const auto end = word + 2 + *word;
    for (word += 2; word != end; ++word) step.append(*word);
    steps.append(nb::tuple(step));
  }
  return steps;
}

}  // namespace tilefold::python
