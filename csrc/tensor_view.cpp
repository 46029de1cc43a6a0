#include "tensor_view.h"

#include <cstring>

namespace py = pybind11;

namespace floodingx {
namespace {

// A function of torch's stable C ABI. It returns 0 on success.
using Query = int32_t (*)(const void* tensor, int64_t* out);

struct {
  const dlpack::ExchangeApi* exchange = nullptr;
  Query storage_size = nullptr, storage_offset = nullptr;
} api;

// The C ABI takes the at::Tensor that follows the Python object's header.
const void* payload_of(py::handle tensor) { return tensor.ptr() + 1; }

bool payload_is_where_expected(const py::module_& torch) {
  const py::object probe = torch.attr("empty")(0, py::arg("device") = "cpu");
  uintptr_t implementation;
  std::memcpy(&implementation, payload_of(probe), sizeof implementation);
  return py::int_(implementation).equal(py::getattr(probe, "_cdata", py::none()));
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
  const int shift = __builtin_ctzll(width);  // a division would show in the time of a small call
  return last < (storage.bytes >> shift) - storage.offset && (address & (width - 1)) == 0 &&
         address > static_cast<uintptr_t>(storage.offset * width);
}

bool read_through_dlpack(py::handle tensor, TensorView& view) {
  dlpack::Tensor raw;
  if (api.exchange->borrow_tensor(tensor.ptr(), &raw) != 0) {
    PyErr_Clear();  // the Python side finds the cause and names it
    return false;
  }
  const std::optional<DType> dtype = dtype_of(raw);
  if (!dtype || (raw.ndim > 0 && !raw.strides)) return false;
  char* data = reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(raw.data) + raw.byte_offset);
  const Device device{raw.device_type, raw.device_type == dlpack::kCpu ? 0 : raw.device_index};
  view = {data, raw.ndim, raw.shape, raw.strides, *dtype, device};
  return true;
}

}  // namespace

void connect_tensors(const py::module_& torch, const py::object& address_of) {
  connect_calls(torch);
  const auto* exchange = torch.attr("Tensor")
                             .attr("__dlpack_c_exchange_api__")
                             .cast<py::capsule>()
                             .get_pointer<const dlpack::ExchangeApi>();
  while (exchange && exchange->major_version != dlpack::kMajorVersion)
    exchange = exchange->previous;
  if (!exchange || !exchange->borrow_tensor) {
    throw py::import_error("This torch does not offer DLPack 1.x, which floodingx_ext reads.");
  }
  api.exchange = exchange;
  const bool direct = !address_of.is_none() && payload_is_where_expected(torch);
  const auto find = [&](const char* name) {
    return reinterpret_cast<Query>(direct ? address_of(name).cast<uintptr_t>() : 0);
  };
  api.storage_size = find("aoti_torch_get_storage_size");
  api.storage_offset = find("aoti_torch_get_storage_offset");
}

bool read_view(py::handle tensor, TensorView& view) {
  return is_plain_tensor(tensor) && !is_neg(tensor) && read_through_dlpack(tensor, view) &&
         lies_in_storage(tensor, view);
}

void* current_stream(Device device) {
  void* stream = nullptr;
  if (api.exchange->current_stream(device.type, device.index, &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

}  // namespace floodingx
