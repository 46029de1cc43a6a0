#include "threads.h"

#ifndef _WIN32
#include <pthread.h>
#endif
#ifdef FLOODINGX_IS_X86
#include <xmmintrin.h>
#endif

#include <atomic>
#include <cfenv>
#include <exception>
#include <stdexcept>

namespace floodingx::cpu {
namespace {

using Callback = void (*)(int64_t begin, int64_t end, void* context);
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, Callback, void* context);

constexpr int64_t kValuesWorthThreads = 1 << 16;

ParallelFor torch_parallel_for = nullptr;
// GNU OpenMP waits for ever on threads that a fork left behind, so a child works alone.
bool is_forked_child = false;

struct Queue {
  const std::function<void(int64_t)>& task;
  const int64_t count;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
};

// torch.set_flush_denormal reaches only some threads, which would let the bits vary.
class DefaultArithmetic {
 public:
#ifdef FLOODINGX_IS_X86
  // Not fesetenv, which on Windows may leave denormals flushed.
  DefaultArithmetic() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

// Threads draw tasks instead of taking torch's even split: stripes differ in cost.
void drain(int64_t, int64_t, void* context) noexcept {
  Queue& queue = *static_cast<Queue*>(context);
  const DefaultArithmetic arithmetic;
  try {
    for (int64_t index; (index = queue.next++) < queue.count;) queue.task(index);
  } catch (...) {
    if (!queue.failed.exchange(true)) queue.failure = std::current_exception();
  }
}

}  // namespace

void connect_threads(uintptr_t parallel_for) {
#ifndef _WIN32
  if (!torch_parallel_for) pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
#endif
  torch_parallel_for = reinterpret_cast<ParallelFor>(parallel_for);
}

void run_tasks(int64_t count, int64_t values, const std::function<void(int64_t)>& task) {
  Queue queue{task, count};
  if (count < 2 || values < kValuesWorthThreads || is_forked_child || !torch_parallel_for) {
    drain(0, count, &queue);
  } else if (torch_parallel_for(0, count, 1, drain, &queue) != 0) {
    throw std::runtime_error("torch's thread pool failed to run the kernel");
  }
  if (queue.failure) std::rethrow_exception(queue.failure);
}

}  // namespace floodingx::cpu
