#ifdef FLOODINGX_IS_X86
#include <cpuid.h>
#endif

#include <atomic>
#include <cstdint>
#include <stdexcept>

#include "kernels.h"

namespace floodingx::cpu {

extern const Kernels baseline_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;

namespace {

#ifdef FLOODINGX_IS_X86
bool has_all(uint32_t found, uint32_t wanted) { return (found & wanted) == wanted; }

// Not __builtin_cpu_supports: it needs the compiler's runtime library, which clang does not link
// on Windows.
std::vector<const Kernels*> runnable_on_x86() {
  uint32_t eax, ebx, ecx, edx;
  if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return {};
  if (!has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return {};
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return {};

  // The operating system must also save the wider registers when it switches threads.
  constexpr uint32_t kAvxRegisters = 0x06, kAvx512Registers = 0xe0;
  uint32_t saved;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
  if (!has_all(ebx, bit_AVX2) || !has_all(saved, kAvxRegisters)) return {};
  const bool has_avx512 = has_all(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  if (!has_avx512 || !has_all(saved, kAvx512Registers)) return {&avx2_kernels};
  return {&avx512_kernels, &avx2_kernels};
}
#endif

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> found;
#ifdef FLOODINGX_IS_X86
  found = runnable_on_x86();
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
