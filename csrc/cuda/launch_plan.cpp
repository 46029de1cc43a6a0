#include "launch_plan.h"

#include <algorithm>

namespace floodingx::cuda {
namespace {

constexpr int64_t kScratchValues = 1 << 20;  // 8 MB of partial sums

void add_steps(const std::vector<Member>& members, int16_t sign, std::vector<Step>& steps) {
  for (size_t i = 0; i < members.size(); ++i) {
    const Member& member = members[i];
    const bool ends_family = i + 1 == members.size() || members[i + 1].family != member.family;
    const bool ends_cell = ends_family || members[i + 1].group != member.group;
    steps.push_back({member.gradient, member.share, static_cast<int32_t>(member.group),
                     ends_cell ? sign : int16_t{0}, ends_family});
  }
}

}  // namespace

GridLimits grid_limits;

Plan make_cuda_plan(const Operands& operands, bool per_parameter, int64_t width) {
  const int64_t stripes = std::min(grid_limits.stripes, kScratchValues / width);
  return make_plan(operands, per_parameter, {kWarpValues, kWarpValues * kWarps, stripes});
}

void Layout::fill(int64_t index, Upload& upload) const {
  upload.first = index * Upload::kWords;
  upload.size =
      std::min<int64_t>(Upload::kWords, static_cast<int64_t>(tables_.size()) - upload.first);
  std::copy_n(tables_.begin() + upload.first, upload.size, upload.words);
}

std::vector<Step> make_steps(const Cells& cells) {
  std::vector<Step> steps;
  add_steps(cells.members, cells.batched ? -1 : 1, steps);
  if (cells.batched) {
    std::vector<Member> by_group = cells.members;
    for (Member& member : by_group) member.family = 0;
    std::stable_sort(by_group.begin(), by_group.end(),
                     [](const Member& a, const Member& b) { return a.group < b.group; });
    add_steps(by_group, 1, steps);
  }
  return steps;
}

std::vector<Step> mixture_steps(int64_t outputs, int64_t count) {
  std::vector<Step> steps;
  for (int32_t k = 0; k < outputs; ++k) {
    for (int64_t g = 0; g < count; ++g) steps.push_back({g, 0, k, g + 1 == count, 0});
  }
  return steps;
}

}  // namespace floodingx::cuda
