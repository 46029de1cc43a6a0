#include <atomic>
#include <stdexcept>

#include "kernels.h"

namespace floodingx::cpu {

extern const Kernels baseline_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;

namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> found;
#ifdef FLOODINGX_IS_X86
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    found.push_back(&avx512_kernels);
  // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found.push_back(&avx2_kernels);
#endif
  found.push_back(&baseline_kernels);
  return found;
}

std::atomic<const Kernels*> selected{runnable().front()};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* candidate : runnable()) names.emplace_back(candidate->name);
  return names;
}

void select_instruction_set(const std::string& name) {
  std::string choices;
  for (const Kernels* candidate : runnable()) {
    if (name == candidate->name) {
      selected = candidate;
      return;
    }
    choices += (choices.empty() ? "" : ", ") + std::string(candidate->name);
  }
  throw std::invalid_argument("FLOODINGX_CPU_ISA is '" + name + "', but this machine runs " +
                              choices);
}

const Kernels& kernels() { return *selected; }

}  // namespace floodingx::cpu
