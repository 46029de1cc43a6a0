// In place of csrc/backends.cpp: sends CPU tensors through the emulated CUDA kernels.
#include "cuda/cuda_backend.h"
#include "cuda_shim.h"

namespace floodingx {

const char* const kCudaBuild = "";

std::string kernel_fault(int32_t, int32_t) {
  const std::optional<int> device = device_to_check();
  return device ? cuda::fault_on(*device) : "";
}

std::unique_ptr<Backend> backend_for(Placement placement) {
  if (!kernel_fault(placement.device_type, placement.device_index).empty()) return nullptr;
  // A GPU's fresh memory holds anything, so the workspace starts as NaN.
  placement.allocate = [allocate = placement.allocate](int64_t words) {
    return std::memset(allocate(words), 0xff, words * 8);
  };
  return cuda::make_backend(std::move(placement));
}

}  // namespace floodingx
