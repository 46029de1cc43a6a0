// Reads a torch tensor's address and layout without linking torch.
#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "dlpack.h"
#include "operands.h"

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

// `storage_size` and `storage_offset` are the addresses of those functions in torch's stable C
// ABI. With 0 the same facts are read through Python, which is slower.
void connect_tensors(const pybind11::module_& torch, uintptr_t storage_size,
                     uintptr_t storage_offset);

// Empty unless every element is a plain floating-point value in memory that the tensor owns.
std::optional<TensorView> view_of(pybind11::handle tensor);

// Whether a tensor that has a view also has a grad_fn.
bool has_history(pybind11::handle tensor);

void* current_stream(Device device);

}  // namespace floodingx
