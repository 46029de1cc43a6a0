// The rules that turn sums of products into results. The CPU and CUDA paths share them.
//
// Note [Second pass]. The first pass does not watch for overflow or underflow: each gradient's
// squared norm shows afterwards whether either mattered. Sums taken in float32 runs are then
// redone in float64. Float64 input is summed in float64 from the start, and redone with the
// gradient scaled by a power of two. After that a squared norm that is not finite means that the
// gradient holds inf or NaN.
#pragma once

#include <cmath>

#include "operands.h"

namespace floodingx {

// Up to this many gradients, the CPU gets accordance from the Gram matrix in one pass.
constexpr int kFewGradients = 16;

// Symmetric matrices are stored as packed triangles.
FX_SHARED int64_t triangle_size(int64_t count) { return count * (count + 1) / 2; }
FX_SHARED int64_t packed(int64_t i, int64_t j) {
  return i <= j ? triangle_size(j) + i : triangle_size(i) + j;
}

FX_SHARED bool is_finite(double value) { return value - value == 0; }

// A float32 product loses at most 2^-126 to underflow: 2^-26 of a norm that passes this test.
FX_SHARED bool needs_second_pass(double square, int64_t length, bool has_float64) {
  if (has_float64) return !(square >= 0x1p-800 && square <= 0x1p800);
  return !(square >= static_cast<double>(length) * 0x1p-100 && is_finite(square));
}

// For a gradient that needs the second pass. Either factor brings any float64 norm into range.
FX_SHARED double second_pass_scale(double square, bool has_float64) {
  return !has_float64 ? 1.0 : square < 1 ? 0x1p600 : 0x1p-600;
}

struct Norm {
  double square;  // of the gradient times `scale`
  double scale;
};

FX_SHARED double clamp_cosine(double value) { return value > 1 ? 1 : value < -1 ? -1 : value; }

FX_SHARED double cosine(double dot, Norm a, Norm b, bool same_gradient) {
  if (!is_finite(a.square) || !is_finite(b.square)) return NAN;
  if (a.square == 0 || b.square == 0) return 0;
  return same_gradient ? 1 : clamp_cosine(dot / (sqrt(a.square) * sqrt(b.square)));
}

FX_SHARED double unscaled(double dot, Norm a, Norm b) {
  if (!is_finite(a.square) || !is_finite(b.square)) return NAN;
  return a.scale == b.scale ? dot / a.scale / b.scale : dot / (a.scale * b.scale);
}

// What makes a unit vector of the scaled gradient; a zero gradient stays zero.
FX_SHARED double inverse_length(Norm norm) { return norm.square > 0 ? 1 / sqrt(norm.square) : 0; }

FX_SHARED void store(Output output, int64_t index, double value) {
  if (output.dtype == DType::kFloat64) {
    static_cast<double*>(output.data)[index] = value;
  } else {
    static_cast<float*>(output.data)[index] = static_cast<float>(value);
  }
}

}  // namespace floodingx
