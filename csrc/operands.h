// What the kernels see of the caller's gradients: addresses and lengths, no Python and no torch.
#pragma once

#include <cstdint>
#include <vector>

#ifdef __CUDACC__
#define FX_SHARED __host__ __device__ inline  // for host and device code alike
#else
#define FX_SHARED inline
#endif

namespace floodingx {

enum class DType : int32_t { kFloat32, kBfloat16, kFloat16, kFloat64 };
constexpr int kDTypes = 4;

struct Bfloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

constexpr int64_t size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Calls `body` with a value of the element type that `dtype` stands for.
template <class Body>
void with_element_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32: return body(float{});
    case DType::kBfloat16: return body(Bfloat16{});
    case DType::kFloat16: return body(Float16{});
    case DType::kFloat64: return body(double{});
  }
}

// A range of one parameter that every gradient holds contiguously or not at all. A dense
// parameter is one segment; a sparse gradient cuts its parameter at the edges of its rows.
struct Segment {
  int64_t length;     // in elements, never 0
  int64_t offset;     // of its first element within the parameter
  int64_t addresses;  // where its entries begin in Operands::addresses
  int64_t start;      // its place on the plan's axis; see plan.h
  int32_t parameter;
  DType dtype;
  // Listed gradients have one entry each. Stacked ones have one in all, and lie this many bytes
  // apart.
  static constexpr int64_t kListed = -1;
  int64_t stride = kListed;
};

// Gradient `g`'s address for the start of the segment; null where it is zero.
FX_SHARED const void* row_address(const void* const* addresses, const Segment& segment, int64_t g) {
  if (segment.stride == Segment::kListed) return addresses[segment.addresses + g];
  return static_cast<const char*>(addresses[segment.addresses]) + g * segment.stride;
}

struct Operands {
  int64_t count = 0;  // G
  int64_t parameters = 0;
  std::vector<Segment> segments;       // in parameter order
  std::vector<const void*> addresses;  // null: that gradient is zero on that segment
  bool has_float64 = false;
  // Where weighted sums go: by parameter, then output, laid out as the gradients are. A tracker's
  // are float32, one for each class. Those of a Mixture have the gradients' dtype, or are null.
  int64_t outputs = 0;
  std::vector<void*> sums;
};

// Sum k is the sum over g of weights[k * G + g] times gradient g.
struct Mixture {
  const double* weights;
  bool is_on_host;  // else beside the gradients
  bool adds;        // to what the sums hold, instead of replacing it
};

struct Output {
  void* data;
  DType dtype;  // float32 or float64
};

}  // namespace floodingx
