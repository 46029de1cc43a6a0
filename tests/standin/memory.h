// One device's memory. It is mapped twice: tensors hold addresses in a mapping that faults when it
// is touched, as a GPU's memory does, and the stand-in's own copies go through the other one.
#pragma once

#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

namespace standin {

class Memory {
 public:
  Memory() {
    const int file = memfd_create("standin", MFD_CLOEXEC);
    TORCH_CHECK(file >= 0 && ftruncate(file, kBytes) == 0, "The stand-in got no memory.");
    guarded_ = static_cast<char*>(mmap(nullptr, kBytes, PROT_NONE, MAP_SHARED, file, 0));
    readable_ = static_cast<char*>(mmap(nullptr, kBytes, kReadWrite, MAP_SHARED, file, 0));
    TORCH_CHECK(guarded_ != MAP_FAILED && readable_ != MAP_FAILED, "The stand-in got no memory.");
    close(file);
  }

  void* allocate(size_t bytes) {
    const size_t size = std::bit_ceil(std::max(bytes, kAlignment));
    const std::lock_guard lock(mutex_);
    if (std::vector<void*>& spare = spare_[size]; !spare.empty()) {
      void* block = spare.back();
      spare.pop_back();
      return block;
    }
    TORCH_CHECK_WITH(OutOfMemoryError, size <= kBytes - used_, "The stand-in is out of memory.");
    void* block = guarded_ + used_;
    used_ += size;
    sizes_[block] = size;
    return block;
  }

  void release(void* block) {
    const std::lock_guard lock(mutex_);
    spare_[sizes_.at(block)].push_back(block);
  }

  bool holds(const void* address) const {
    return guarded_ <= address && address < guarded_ + kBytes;
  }

  void* readable(const void* address) const {
    return readable_ + (static_cast<const char*>(address) - guarded_);
  }

  void open(bool is_open) { mprotect(guarded_, kBytes, is_open ? kReadWrite : PROT_NONE); }

 private:
  static constexpr size_t kBytes = size_t{64} << 30;  // only the pages in use take up room
  static constexpr size_t kAlignment = 512;
  static constexpr int kReadWrite = PROT_READ | PROT_WRITE;

  char *guarded_, *readable_;
  size_t used_ = 0;
  std::mutex mutex_;
  std::map<void*, size_t> sizes_;
  std::map<size_t, std::vector<void*>> spare_;
};

}  // namespace standin
