#include "panels.h"

#include <algorithm>

#include "products.h"

namespace floodingx::cpu {
namespace {

constexpr int64_t kChunk = 1024, kMostColumns = 6;

}  // namespace

Panels::Panels(const Operands& operands, Range leading, double* sums)
    : operands_(operands), leading_(leading), sums_(sums) {}

void Panels::add(const Segment& segment, int64_t first, int64_t length) {
  while (length > 0) {
    const int64_t taken = std::min(length, kChunk - vectors_ * kernels_.lanes);
    pieces_.push_back({&segment, first, taken});
    vectors_ += ceil_div(taken, kernels_.lanes);
    first += taken, length -= taken;
    if (vectors_ * kernels_.lanes == kChunk) finish();
  }
}

void Panels::pack(int64_t first_gradient, int64_t rows, float* panel) const {
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t g = first_gradient + row;
    float* target = panel + row * kernels_.lanes;
    for (const auto& [segment, first, length] : pieces_) {
      const void* data = g < operands_.count ? address_of(operands_, *segment, g, first) : nullptr;
      kernels_.pack(data, segment->dtype, length, rows, target);
      target += ceil_div(length, kernels_.lanes) * kernels_.lanes * rows;
    }
  }
}

void Panels::finish() {
  if (pieces_.empty()) return;
  const int64_t width = kernels_.panel_columns, length = vectors_ * kernels_.lanes;
  memory_.resize(ceil_div((leading_.end - leading_.begin + kPanelRows + width) * length, 16));
  float* const columns = reinterpret_cast<float*>(memory_.data());
  const auto panel_of = [&](int64_t g) { return columns + (width + g - leading_.begin) * length; };
  for (int64_t i = leading_.begin; i < leading_.end; i += kPanelRows)
    pack(i, kPanelRows, panel_of(i));

  for (int64_t j = leading_.begin; j < operands_.count; j += width) {
    pack(j, width, columns);
    const int64_t last = std::min(j + width, operands_.count);
    for (int64_t i = leading_.begin, next = last; i < std::min(leading_.end, last);
         i += kPanelRows, ++next) {
      // Each of the first tiles fetches one row of the next panel.
      const bool fetches = next < std::min(last + width, operands_.count);
      const void* upcoming =
          fetches ? address_of(operands_, *pieces_[0].segment, next, pieces_[0].first) : nullptr;
      for (int64_t column = j; column < last; ++column) {
        __builtin_prefetch(sums_ + triangle_size(column) + std::min(i + kPanelRows - 1, column));
      }
      float dots[kMostColumns][kPanelRows];
      kernels_.multiply_panels(panel_of(i), columns, vectors_, upcoming ? upcoming : columns, dots);
      for (int64_t column = j; column < last; ++column) {
        const int64_t rows = std::min({kPanelRows, leading_.end - i, column + 1 - i});
        double* const sums = sums_ + triangle_size(column) + i;
        for (int64_t row = 0; row < rows; ++row) sums[row] += dots[column - j][row];
      }
    }
  }
  pieces_.clear();
  vectors_ = 0;
}

}  // namespace floodingx::cpu
