// Which backend serves which device. The tests' emulator for CPU tensors replaces this file alone.
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "dlpack.h"

namespace floodingx {

const char* const kCudaBuild = FLOODINGX_CUDA_BUILD;

std::string kernel_fault(int32_t device_type, [[maybe_unused]] int32_t device_index) {
  if (device_type == dlpack::kCpu) return "";
#ifdef FLOODINGX_HAS_CUDA
  if (device_type == dlpack::kCuda) return cuda::fault_on(device_index);
#endif
  return "this build has no kernel for it";
}

std::unique_ptr<Backend> backend_for(Placement placement) {
  if (!kernel_fault(placement.device_type, placement.device_index).empty()) return nullptr;
#ifdef FLOODINGX_HAS_CUDA
  if (placement.device_type == dlpack::kCuda) return cuda::make_backend(std::move(placement));
#endif
  return cpu::make_backend();
}

}  // namespace floodingx
