// What torch asks of any kind of device: an allocator, devices and streams, and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>

#include "memory.h"

namespace standin {

constexpr int kMostDevices = 2;

inline c10::DeviceType device_type;
inline c10::DeviceIndex device_count;
inline std::atomic<int64_t> waits, bytes_to_host, uploads;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[kMostDevices] = {};

inline int or_current(c10::DeviceIndex index) { return index < 0 ? current_device : index; }

// Stream 0 is each device's default. Any other's number also tells its device.
inline c10::StreamId new_stream(int device) {
  static std::atomic<c10::StreamId> made;
  return ++made * kMostDevices + device;
}

// Never destroyed, as tensors may outlive this library's statics.
inline Memory& memory_of(int device) {
  static Memory* const memories = new Memory[device_count];
  return memories[device];
}

inline Memory& memory_at(const void* address) {
  return memory_of(memory_of(0).holds(address) ? 0 : 1);
}

inline void* readable(const void* address) {
  return address ? memory_at(address).readable(address) : nullptr;
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* block = bytes ? memory_of(current_device).allocate(bytes) : nullptr;
    return {block, block, release, {device_type, current_device}};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(readable(target), readable(source), bytes);
  }

  static void release(void* block) { memory_at(block).release(block); }
};

inline Allocator allocator;

// All work is done when its call returns, so events have nothing to record.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {device_type, current_device}; }

  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count, "invalid device ordinal: ", device);
    uncheckedSetDevice(device);
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = or_current(device.index());
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams[or_current(device.index())]);
  }

  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    return stream(device, new_stream(or_current(device.index())));
  }

  c10::Stream exchangeStream(c10::Stream next) const override {
    const c10::Stream previous = getStream(next.device());
    current_streams[previous.device_index()] = next.id();
    return previous;
  }

  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { ++waits; }
  void synchronizeStream(const c10::Stream&) const override { ++waits; }
  void synchronizeDevice(c10::DeviceIndex) const override { ++waits; }

 private:
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(device_type, or_current(device.index())),
                       id);
  }
};

// A CPU generator that says it belongs to the device.
struct Generator final : c10::GeneratorImpl {
  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl(c10::Device(device_type, or_current(index)), c10::DispatchKeySet()) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }

  // A byte longer than the CPU's, so that neither accepts the other's state.
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor state = host.get_state();
    at::Tensor longer = state.new_zeros({state.numel() + 1});
    longer.slice(0, 0, -1).copy_(state);
    return longer.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    const at::Tensor bytes = host.get_state();
    TORCH_CHECK(state.numel() == bytes.numel() + 1, "RNG state is wrong size");
    std::memcpy(bytes.data_ptr(), state.data(), bytes.nbytes());
    host.set_state(bytes);
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    copy->host = host.clone();
    return copy;
  }

  at::Generator host = at::detail::createCPUGenerator();
};

inline const at::Generator& default_generator(c10::DeviceIndex index) {
  static const at::Generator generators[kMostDevices] = {at::make_generator<Generator>(0),
                                                         at::make_generator<Generator>(1)};
  return generators[or_current(index)];
}

}  // namespace standin
