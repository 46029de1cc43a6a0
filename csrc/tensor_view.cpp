#include "tensor_view.h"

#include <cstring>

namespace py = pybind11;

namespace floodingx {
namespace {

using StorageQuery = int32_t (*)(const void* tensor, int64_t* out);

// Where a TensorImpl holds its dispatch keys, and which of their bits marks a negated view.
struct KeySet {
  int word = -1;
  uint64_t negated = 0;
};

// The handles are never released: they must outlive the interpreter's teardown.
struct {
  const dlpack::ExchangeApi* exchange = nullptr;
  py::handle tensor_type, parameter_type, is_neg, grad_fn;
  StorageQuery storage_size = nullptr, storage_offset = nullptr;
  KeySet key_set;
} api;

// The C ABI takes the at::Tensor that follows the Python object's header.
const void* payload_of(py::handle tensor) { return tensor.ptr() + 1; }

bool payload_is_where_expected(const py::module_& torch) {
  const py::object probe = torch.attr("empty")(0, py::arg("device") = "cpu");
  uintptr_t implementation;
  std::memcpy(&implementation, payload_of(probe), sizeof implementation);
  return py::int_(implementation).equal(py::getattr(probe, "_cdata", py::none()));
}

uint64_t word_of_implementation(py::handle tensor, int word) {
  const char* implementation;
  uint64_t bits;
  std::memcpy(&implementation, payload_of(tensor), sizeof implementation);
  std::memcpy(&bits, implementation + 8 * word, sizeof bits);
  return bits;
}

// Tensor.is_neg hands over the GIL, and so costs as much as all other questions together. The
// keys are read directly instead if two probes both show them at one place.
KeySet find_key_set(const py::module_& torch) {
  constexpr int kWords = 24;  // a TensorImpl has more
  try {
    const py::object plain = torch.attr("empty")(1, py::arg("device") = "cpu");
    const py::object base = plain.attr("view")(1), negated = torch.attr("_neg_view")(plain);
    const auto keys_of = [&](py::handle tensor) {
      return torch.attr("_C").attr("_dispatch_keys")(tensor).attr("raw_repr")().cast<uint64_t>();
    };
    const uint64_t usual = keys_of(base), marked = keys_of(negated), bit = marked & ~usual;
    for (int word = 0; bit != 0 && (bit & (bit - 1)) == 0 && word < kWords; ++word) {
      if (word_of_implementation(base, word) == usual &&
          word_of_implementation(negated, word) == marked) {
        return {word, bit};
      }
    }
  } catch (const py::error_already_set&) {  // a torch without those private names
  }
  return {};
}

bool is_negated(py::handle tensor) {
  if (api.key_set.word >= 0)
    return word_of_implementation(tensor, api.key_set.word) & api.key_set.negated;
  const auto negated =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(api.is_neg.ptr(), tensor.ptr()));
  if (!negated) throw py::error_already_set();
  return negated.ptr() != Py_False;
}

struct Storage {
  int64_t bytes = 0, offset = 0;
};

Storage storage_of(py::handle tensor) {
  if (!api.storage_size) {
    return {tensor.attr("untyped_storage")().attr("nbytes")().cast<int64_t>(),
            tensor.attr("storage_offset")().cast<int64_t>()};
  }
  Storage storage;
  const bool failed = api.storage_size(payload_of(tensor), &storage.bytes) ||
                      api.storage_offset(payload_of(tensor), &storage.offset);
  return failed ? Storage{} : storage;
}

std::optional<DType> dtype_of(const dlpack::Tensor& tensor) {
  if (tensor.type_lanes != 1) return std::nullopt;
  if (tensor.type_code == dlpack::kBfloat && tensor.type_bits == 16) return DType::kBfloat16;
  if (tensor.type_code != dlpack::kFloat) return std::nullopt;
  switch (tensor.type_bits) {
    case 16: return DType::kFloat16;
    case 32: return DType::kFloat32;
    case 64: return DType::kFloat64;
    default: return std::nullopt;
  }
}

// Storage can shrink under a view, and lazy or freed tensors report an address at or near 0.
bool lies_in_storage(py::handle tensor, const TensorView& view) {
  for (int32_t d = 0; d < view.ndim; ++d) {
    if (view.shape[d] == 0) return true;
  }
  int64_t last = 0;
  for (int32_t d = 0; d < view.ndim; ++d) {
    int64_t reach;
    if (view.strides[d] < 0 || __builtin_mul_overflow(view.shape[d] - 1, view.strides[d], &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  const Storage storage = storage_of(tensor);
  const int64_t width = size_of(view.dtype);
  const uintptr_t address = reinterpret_cast<uintptr_t>(view.data);
  return last < storage.bytes / width - storage.offset && address % width == 0 &&
         address > static_cast<uintptr_t>(storage.offset * width);
}

}  // namespace

void connect_tensors(const py::module_& torch, uintptr_t storage_size, uintptr_t storage_offset) {
  py::object tensor_type = torch.attr("Tensor");
  const auto* exchange = tensor_type.attr("__dlpack_c_exchange_api__")
                             .cast<py::capsule>()
                             .get_pointer<const dlpack::ExchangeApi>();
  while (exchange && exchange->major_version != dlpack::kMajorVersion)
    exchange = exchange->previous;
  if (!exchange || !exchange->borrow_tensor) {
    throw py::import_error("This torch does not offer DLPack 1.x, which floodingx_ext reads.");
  }
  api.exchange = exchange;
  api.is_neg = py::object(tensor_type.attr("is_neg")).release();
  api.grad_fn = py::object(tensor_type.attr("grad_fn")).release();
  api.parameter_type = py::object(torch.attr("nn").attr("Parameter")).release();
  api.tensor_type = tensor_type.release();
  const bool direct = storage_size && storage_offset && payload_is_where_expected(torch);
  api.storage_size = direct ? reinterpret_cast<StorageQuery>(storage_size) : nullptr;
  api.storage_offset = direct ? reinterpret_cast<StorageQuery>(storage_offset) : nullptr;
  api.key_set = direct ? find_key_set(torch) : KeySet{};
}

std::optional<TensorView> view_of(py::handle tensor) {
  // A subclass may keep its values anywhere.
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(api.tensor_type) && !type.is(api.parameter_type)) return std::nullopt;
  if (is_negated(tensor)) return std::nullopt;

  dlpack::Tensor raw;
  if (api.exchange->borrow_tensor(tensor.ptr(), &raw) != 0) {
    PyErr_Clear();  // the Python side finds the cause and names it
    return std::nullopt;
  }
  const std::optional<DType> dtype = dtype_of(raw);
  if (!dtype || (raw.ndim > 0 && !raw.strides)) return std::nullopt;
  char* data = reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(raw.data) + raw.byte_offset);
  const Device device{raw.device_type, raw.device_type == dlpack::kCpu ? 0 : raw.device_index};
  const TensorView view{data, raw.ndim, raw.shape, raw.strides, *dtype, device};
  if (!lies_in_storage(tensor, view)) return std::nullopt;
  return view;
}

// Straight through the descriptor, which saves looking the name up for every tensor.
bool has_history(py::handle tensor) {
  const descrgetfunc get = Py_TYPE(api.grad_fn.ptr())->tp_descr_get;
  const auto node =
      py::reinterpret_steal<py::object>(get(api.grad_fn.ptr(), tensor.ptr(), nullptr));
  if (!node) throw py::error_already_set();
  return !node.is_none();
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (api.exchange->current_stream(device.type, device.index, &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

}  // namespace floodingx
