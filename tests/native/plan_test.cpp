// Properties of the walker and the CUDA launch plan, on seeded random operands. No memory is read,
// so lengths can pass 2^31.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "cuda/launch_plan.h"

using namespace floodingx;

namespace {

int current_case = 0;

#define REQUIRE(condition)                                                     \
  if (!(condition)) {                                                          \
    std::printf("case %d, line %d: %s\n", current_case, __LINE__, #condition); \
    std::exit(1);                                                              \
  }

Operands random_operands(std::mt19937_64& random, bool huge) {
  Operands operands;
  operands.count = 1 + random() % 70;
  operands.parameters = 1 + random() % (random() % 8 ? 12 : 3000);
  const int64_t lengths[] = {1, 3, 1023, 1024, 1025, 8191, 8192, 8193, 70001};
  for (int32_t parameter = 0; parameter < operands.parameters; ++parameter) {
    const auto dtype = static_cast<DType>(random() % 2 ? 0 : random() % kDTypes);
    // None for an empty tensor, several for a sparse one.
    for (int slices = random() % 4; slices > 0; --slices) {
      const int64_t id = static_cast<int64_t>(operands.segments.size());
      const int64_t length = huge && id < 2 ? (int64_t{1} << (31 + id)) + 9 : lengths[random() % 9];
      operands.segments.push_back({length, 0, id, 0, parameter, dtype});
    }
  }
  return operands;
}

bool holds(Range range, int64_t stripe) { return range.begin <= stripe && stripe < range.end; }

// Slices must arrive in order and without gaps, each within its own matrix and dtype alone.
class Coverage {
 public:
  Coverage(const Operands& operands, const Plan& plan)
      : operands_(operands), plan_(plan), covered_(operands.segments.size()) {}

  void add(int64_t stripe, const Segment& segment, int64_t first, int64_t length) {
    REQUIRE(first == covered_[segment.addresses] && length > 0);
    covered_[segment.addresses] += length;
    REQUIRE(holds(plan_.matrices[plan_.per_parameter ? segment.parameter : 0], stripe));
    REQUIRE(holds(plan_.by_dtype[static_cast<int>(segment.dtype)], stripe));
  }

  void require_complete() const {
    for (const Segment& segment : operands_.segments)
      REQUIRE(covered_[segment.addresses] == segment.length);
    const auto add_size = [](int64_t sum, Range range) { return sum + range.end - range.begin; };
    REQUIRE(std::accumulate(plan_.matrices.begin(), plan_.matrices.end(), int64_t{0}, add_size) ==
            plan_.stripes);
    REQUIRE(std::accumulate(plan_.by_dtype, plan_.by_dtype + kDTypes, int64_t{0}, add_size) ==
            plan_.stripes);
  }

 private:
  const Operands& operands_;
  const Plan& plan_;
  std::vector<int64_t> covered_;
};

void check_cpu_walk(const Operands& operands, bool per_parameter, int64_t max_stripes) {
  const Plan plan = make_plan(operands, per_parameter, {32, 1024, max_stripes});
  Coverage coverage(operands, plan);
  for (int64_t stripe = 0; stripe < plan.stripes; ++stripe) {
    for_each_slice(plan, stripe, [&](const Segment& segment, int64_t first, int64_t length) {
      coverage.add(stripe, segment, first, length);
    });
  }
  coverage.require_complete();
  REQUIRE(plan.stripes <= max_stripes + (per_parameter ? operands.parameters : kDTypes));
}

void check_cuda_walk(const Operands& operands, bool per_parameter) {
  const int64_t width = triangle_size(operands.count);
  const Plan plan = cuda::make_cuda_plan(operands, per_parameter, width);
  Coverage coverage(operands, plan);
  for (int64_t stripe = 0; stripe < plan.stripes; ++stripe) {
    cuda::Walker walker(plan.segments.data(), static_cast<int64_t>(plan.segments.size()));
    for (int64_t at = 0; at < plan.stripe_length; at += cuda::kWarpValues) {
      const cuda::Slice slice = walker.slice_at(stripe * plan.stripe_length + at);
      if (slice.length <= 0) break;  // as the kernel does: no segment may follow in this stripe
      coverage.add(stripe, *slice.segment, slice.first, std::min(slice.length, cuda::kWarpValues));
    }
  }
  coverage.require_complete();
  REQUIRE(per_parameter || plan.stripes * width * 8 < 9'000'000);
}

void check_uploads(int64_t first_size, int64_t second_size) {
  std::vector<uint64_t> first(first_size), second(second_size);
  std::iota(first.begin(), first.end(), 1);
  std::iota(second.begin(), second.end(), 1'000'000);
  cuda::Layout layout;
  const auto first_place = layout.table(first), second_place = layout.table(second);
  const auto scratch = layout.scratch<uint64_t>(1);
  std::vector<uint64_t> workspace(layout.words());
  cuda::Upload upload;
  for (int64_t index = 0; index < layout.uploads(); ++index) {
    layout.fill(index, upload);
    REQUIRE(upload.size > 0 && upload.size <= cuda::Upload::kWords);
    for (int64_t i = 0; i < upload.size; ++i) workspace.at(upload.first + i) += upload.words[i];
  }
  REQUIRE(std::equal(first.begin(), first.end(), first_place.in(workspace.data())));
  REQUIRE(std::equal(second.begin(), second.end(), second_place.in(workspace.data())));
  REQUIRE(scratch.in(workspace.data()) == &workspace.back() && workspace.back() == 0);
}

}  // namespace

int main() {
  std::mt19937_64 random(0);
  for (current_case = 0; current_case < 400; ++current_case) {
    const Operands operands = random_operands(random, current_case % 40 == 0);
    for (bool per_parameter : {false, true}) {
      check_cpu_walk(operands, per_parameter, 1 + random() % 256);
      check_cuda_walk(operands, per_parameter);
    }
  }
  constexpr int64_t kFull = cuda::Upload::kWords;
  for (int64_t first : {int64_t{0}, kFull - 1, kFull, kFull + 1, 3 * kFull}) {
    for (int64_t second : {int64_t{0}, int64_t{1}, kFull}) check_uploads(first, second);
  }
  std::printf("%d plans hold\n", current_case);
}
