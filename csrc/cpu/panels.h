// The Gram matrix of many gradients, which is bound by arithmetic and not by memory.
//
// A chunk of the leading rows is packed once and stays in the L2 cache. The later rows pass through
// the L1 cache a panel at a time. Packing also joins small tensors into chunks of full length.
#pragma once

#include "../plan.h"
#include "kernels.h"

namespace floodingx::cpu {

class Panels {
 public:
  // Adds to the packed triangle `sums` the products of the `leading` gradients with those from them
  // on.
  Panels(const Operands& operands, Range leading, double* sums);

  // Of any dtype but float64. The work may wait for `finish`.
  void add(const Segment& segment, int64_t first, int64_t length);
  void finish();

 private:
  struct Piece {
    const Segment* segment;
    int64_t first, length;
  };
  struct alignas(64) Line {
    float values[16];
  };

  void pack(int64_t first_gradient, int64_t rows, float* panel) const;

  const Operands& operands_;
  const Kernels& kernels_ = kernels();
  const Range leading_;
  double* const sums_;
  std::vector<Piece> pieces_;
  int64_t vectors_ = 0;  // of the pieces
  std::vector<Line> memory_;
};

}  // namespace floodingx::cpu
