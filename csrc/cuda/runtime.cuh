// All that the CUDA code needs of the CUDA runtime. tests/native/cuda_shim.h provides the same
// names on the host, so that the tests run the very same code without a GPU.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define FX_UNROLL _Pragma("unroll")
#define FX_NO_UNROLL _Pragma("unroll 1")
#else
#include "cuda_shim.h"
#endif

#include <cstdint>
#include <stdexcept>
#include <string>

namespace floodingx::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error in floodingx_ext: ") +
                           cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  int device_, previous_ = 0;
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, void* stream,
            const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::invalid_argument("grads holds too many gradients for CUDA");
#ifdef __CUDACC__
  kernel<<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(stream)>>>(
      arguments...);
#else
  emulate(kernel, blocks, threads, stream, arguments...);
#endif
  check(cudaGetLastError());
}

}  // namespace floodingx::cuda
