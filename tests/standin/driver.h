// What the stand-in for CUDA offers the emulator of tests/native, which does not link torch.
#pragma once

#include <cstddef>

namespace standin {

struct Driver {
  int (*current_device)();
  void (*set_device)(int device);
  void* (*new_stream)();
  // Whether work on `stream` would be in order with what torch queues on the current device.
  bool (*is_right_stream)(void* stream);
  void* (*allocate)(size_t bytes);
  // Lets the process touch the current device's memory, or forbids it again.
  void (*open_memory)(bool is_open);
};

}  // namespace standin
