// Reads a torch tensor's address and layout without linking torch.
#pragma once

#include <optional>

#include "dlpack.h"
#include "operands.h"
#include "torch_calls.h"

namespace floodingx {

struct Device {
  int32_t type = dlpack::kCpu, index = 0;
  bool operator!=(const Device& other) const { return type != other.type || index != other.index; }
};

// Valid while the tensor lives and keeps its shape.
struct TensorView {
  char* data;
  int32_t ndim;
  const int64_t* shape;
  const int64_t* strides;
  DType dtype;
  Device device;
};

inline int64_t element_count(const TensorView& view) {
  uint64_t count = 1;  // unsigned: the sizes before a 0 may multiply to anything
  for (int32_t d = 0; d < view.ndim; ++d) count *= static_cast<uint64_t>(view.shape[d]);
  return static_cast<int64_t>(count);
}

inline bool is_contiguous(const TensorView& view) {
  if (element_count(view) == 0) return true;
  int64_t expected = 1;
  for (int32_t d = view.ndim - 1; d >= 0; --d) {
    if (view.shape[d] != 1 && view.strides[d] != expected) return false;
    expected *= view.shape[d];
  }
  return true;
}

inline bool same_layout(const TensorView& a, const TensorView& b) {
  if (a.ndim != b.ndim) return false;
  bool same_order = true;
  for (int32_t d = 0; d < a.ndim; ++d) {
    if (a.shape[d] != b.shape[d]) return false;
    same_order &= a.shape[d] == 1 || a.strides[d] == b.strides[d];
  }
  return same_order || element_count(a) == 0;
}

// Of a tensor with a leading dimension.
inline TensorView row_of(TensorView view, int64_t row) {
  if (row > 0) view.data += row * view.strides[0] * size_of(view.dtype);
  --view.ndim, ++view.shape, ++view.strides;
  return view;
}

// `address_of` finds a function of torch's stable C ABI by its name. With None a storage's size
// and offset are read through Python, which is slower.
void connect_tensors(const pybind11::module_& torch, const pybind11::object& address_of);

// False unless every element is a plain floating-point value in memory that the tensor owns.
bool read_view(pybind11::handle tensor, TensorView& view);

// The same for a tensor or two. For hundreds, copying the views would show in the call's time.
inline std::optional<TensorView> view_of(pybind11::handle tensor) {
  TensorView view;
  return read_view(tensor, view) ? std::optional(view) : std::nullopt;
}

void* current_stream(Device device);

}  // namespace floodingx
