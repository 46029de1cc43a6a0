// The CPU kernels against the definition in long double, without Python, so that they can be
// cross-compiled and run under an emulator of another processor.
#include <cstdio>
#include <cstring>
#include <random>

#include "cpu/cpu_backend.h"
#include "cpu/kernels.h"

using namespace floodingx;

namespace {

// Stores a random value of the dtype, and returns it.
long double store_random(DType dtype, char* target, double scale, std::mt19937& random) {
  if (dtype == DType::kFloat16) {
    const int sign = random() % 4 == 0, exponent = random() % 18, fraction = random() % 1024;
    const uint16_t bits = static_cast<uint16_t>(sign << 15 | exponent << 10 | fraction);
    std::memcpy(target, &bits, 2);
    return std::ldexp((sign ? -1.0L : 1.0L) * (fraction + (exponent ? 1024 : 0)),
                      std::max(exponent, 1) - 25);
  }
  const double wide = (random() / 1e9 - 1) * scale;
  float narrow = static_cast<float>(wide);
  if (dtype == DType::kFloat64) return std::memcpy(target, &wide, 8), wide;
  if (dtype == DType::kFloat32) return std::memcpy(target, &narrow, 4), narrow;
  std::memcpy(target, reinterpret_cast<char*>(&narrow) + 2, 2);
  std::memset(&narrow, 0, 2);
  return narrow;
}

// Returns the largest error of the cosines, of accordance and of the class sums.
long double largest_error(DType dtype, int64_t count, int64_t length, double scale) {
  std::mt19937 random(static_cast<unsigned>(count));
  std::vector<double> memory(count * length);
  std::vector<std::vector<long double>> units(count, std::vector<long double>(length));
  std::vector<float> sums(2 * length);
  std::vector<int64_t> classes(count);
  Operands operands;
  operands.count = count, operands.parameters = 1, operands.outputs = 2;
  operands.has_float64 = dtype == DType::kFloat64;
  operands.segments = {{length, 0, 0, 0, 0, dtype}};
  operands.sums = {sums.data(), sums.data() + length};
  for (int64_t g = 0; g < count; ++g) {
    char* row = reinterpret_cast<char*>(&memory[g * length]);
    long double square = 0;
    for (int64_t i = 0; i < length; ++i) {
      units[g][i] = store_random(dtype, row + i * size_of(dtype), g == 1 ? scale : 1, random);
      square += units[g][i] * units[g][i];
    }
    for (long double& value : units[g]) value /= std::sqrt(square);
    operands.addresses.push_back(row);
    classes[g] = g % 2;
  }

  std::vector<double> cosines(count * count);
  double accordance = 0;
  cpu::make_backend()->matrix(operands, {true, false}, {cosines.data(), DType::kFloat64});
  cpu::make_backend()->accumulate(operands, make_cells(classes, {}), {},
                                  {&accordance, DType::kFloat64});

  long double error = 0, across = 0;
  const auto note = [&](long double found, long double expected) {
    error = found == found ? std::max(error, std::abs(found - expected)) : 1;
  };
  const long double sizes[2] = {static_cast<long double>((count + 1) / 2),
                                static_cast<long double>(count / 2)};
  for (int64_t g = 0; g < count; ++g) {
    for (int64_t h = g; h < count; ++h) {
      long double cosine = 0;
      for (int64_t i = 0; i < length; ++i) cosine += units[g][i] * units[h][i];
      note(cosines[g * count + h], cosine);
      if (classes[g] != classes[h]) across += cosine / sizes[0] / sizes[1];
    }
  }
  note(accordance, across);
  for (int64_t i = 0; i < 2 * length; ++i) {
    long double sum = 0;
    for (int64_t g = i / length; g < count; g += 2) sum += units[g][i % length];
    note(sums[i], sum / sizes[i / length]);
  }
  return error;
}

}  // namespace

int main() {
  for (const std::string& name : cpu::instruction_sets()) {
    cpu::select_instruction_set(name);
    long double error = 0;
    for (int dtype = 0; dtype < kDTypes; ++dtype) {
      for (int64_t count : {2, 3, 4, 5, 8, 11, 16, 17, 40, 70}) {
        error = std::max(
            error, largest_error(static_cast<DType>(dtype), count, count < 9 ? 17011 : 1101, 1));
        for (double scale : {1e-30, 1e30}) {
          error = std::max(error, largest_error(static_cast<DType>(dtype), count, 77, scale));
        }
      }
    }
    std::printf("%s: the largest error is %.1Le\n", name.c_str(), error);
    if (!(error < 1e-6)) return 1;
  }
}
