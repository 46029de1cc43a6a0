// Puts host memory and the CPU's kernels under the dispatch key of MPS or of CUDA.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/dlpack.h>
#include <c10/core/CPUAllocator.h>

#include <set>

#include "driver.h"
#include "operators.h"

namespace standin {
namespace {

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  bool isPinnedPtr(const void*) const override { return false; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
};

struct MpsHooks final : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
  c10::Allocator* getMPSDeviceAllocator() const override { return &allocator; }
  void deviceSynchronize() const override { ++waits; }
  void emptyCache() const override {}
  size_t getCurrentAllocatedMemory() const override { return 0; }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &allocator; }

  // A CPU build gives Python no other way to a default generator, so cuda.py takes the first ones.
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    static int made = 0;
    return made++ < device_count ? default_generator(index) : Hooks::getNewGenerator(index);
  }
};

std::set<void*> private_streams;  // made through the driver; torch queues nothing on them

void* stream_of(int device) { return reinterpret_cast<void*>(current_streams[device]); }

void* new_private_stream() {
  return *private_streams.insert(reinterpret_cast<void*>(new_stream(current_device))).first;
}

bool is_right_stream(void* stream) {
  if (!private_streams.contains(stream)) return stream == stream_of(current_device);
  return reinterpret_cast<intptr_t>(stream) % kMostDevices == current_device;
}

const Driver kDriver{
    .current_device = []() -> int { return current_device; },
    .set_device = [](int device) { current_device = device; },
    .new_stream = new_private_stream,
    .is_right_stream = is_right_stream,
    .allocate = [](size_t bytes) { return memory_of(current_device).allocate(bytes); },
    .open_memory = [](bool is_open) { memory_of(current_device).open(is_open); },
};

}  // namespace

// What Python calls through ctypes.
extern "C" {

void standin_install(bool is_cuda) {
  device_type = is_cuda ? c10::kCUDA : c10::kMPS;
  device_count = is_cuda ? kMostDevices : 1;
  if (is_cuda) {
    at::CUDAHooksRegistry()->Register("CUDAHooks",
                                      [](auto) { return std::make_unique<CudaHooks>(); });
  } else {
    at::MPSHooksRegistry()->Register("MPSHooks", [] { return std::make_unique<MpsHooks>(); });
  }
  c10::impl::DeviceGuardImplRegistrar(device_type, new Guard);
  c10::SetAllocator(device_type, &allocator);
  register_dense_operators();
  register_sparse_operators();
}

int64_t standin_waits() { return waits; }
int64_t standin_bytes_to_host() { return bytes_to_host; }
int64_t standin_uploads() { return uploads; }
const Driver* standin_driver() { return &kDriver; }

// torch's table of DLPack functions, with the one replaced that a CPU build answers with null.
const DLPackExchangeAPI* standin_exchange_api(const DLPackExchangeAPI* original) {
  static DLPackExchangeAPI api = *original;
  api.current_work_stream = [](DLDeviceType type, int32_t device, void** stream) {
    *stream = type == kDLCUDA ? stream_of(device) : nullptr;
    return 0;
  };
  return &api;
}
}

}  // namespace standin
