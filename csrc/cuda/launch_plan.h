// Everything about a CUDA call that the host decides. Plain C++, tested in tests/native.
//
// Note [Tables]. Segments and addresses reach the device as the arguments of a small kernel that
// stores them in the workspace, 32 KB a launch. Nothing is copied from host memory later, so a call
// never synchronises and a CUDA graph can capture it; and unlike tables that stay in the arguments,
// these have no size limit, so no operation is ever split at a table's edge.
#pragma once

#include <cstring>

#include "../cells.h"
#include "../plan.h"

namespace floodingx::cuda {

constexpr int kLanes = 32, kWarps = 8, kThreads = kLanes * kWarps;
constexpr int64_t kRunTerms = 32;  // float32 terms that a lane adds before float64 takes over
constexpr int64_t kWarpValues = kLanes * kRunTerms;
// Up to this many gradients fit in one tile, and accordance comes from their Gram matrix.
constexpr int kOneTile = 8;

// The most blocks of a launch. The emulator lowers them, to take small inputs round every loop.
struct GridLimits {
  // About three waves on 132 multiprocessors. Fixed, so that every GPU adds in one order.
  int64_t stripes = 2048;
  int64_t sweep_blocks = 4096;
  int64_t sum_blocks = 1 << 16;
};
extern GridLimits grid_limits;

// `width` is the number of sums per stripe.
Plan make_cuda_plan(const Operands& operands, bool per_parameter, int64_t width);

// The part of the tables that one launch carries to the device.
struct Upload {
  static constexpr int kWords = 4088;  // with its header, just under the 32,764 bytes allowed
  int64_t first, size;
  uint64_t words[kWords];
};

// An array in the workspace, which is allocated only once all its arrays are known.
template <class T>
struct Place {
  int64_t word = 0;
  T* in(void* workspace) const {
    return reinterpret_cast<T*>(static_cast<uint64_t*>(workspace) + word);
  }
};

// Lays out the workspace: first every `table`, then every `scratch`.
class Layout {
 public:
  template <class T>
  Place<const T> table(const std::vector<T>& values) {
    const Place<const T> place = scratch<const T>(static_cast<int64_t>(values.size()));
    tables_.resize(words_);
    if (!values.empty())
      std::memcpy(&tables_[place.word], values.data(), values.size() * sizeof(T));
    return place;
  }

  template <class T>
  Place<T> scratch(int64_t size) {
    static_assert(sizeof(T) % 8 == 0);
    const Place<T> place{words_};
    words_ += size * static_cast<int64_t>(sizeof(T) / 8);
    return place;
  }

  int64_t words() const { return words_; }
  int64_t uploads() const { return ceil_div(static_cast<int64_t>(tables_.size()), Upload::kWords); }
  void fill(int64_t index, Upload& upload) const;

 private:
  std::vector<uint64_t> tables_;
  int64_t words_ = 0;
};

// The rest of a segment from some position on. Not positive in length where the axis is padding.
struct Slice {
  const Segment* segment;
  int64_t first, length;
};

// Finds the segment under each of a rising series of positions, for a warp.
class Walker {
 public:
  FX_SHARED Walker(const Segment* segments, int64_t size) : at_(segments), end_(segments + size) {}

  FX_SHARED Slice slice_at(int64_t position) {
    if (at_ + 1 < end_ && at_[1].start <= position) at_ += segment_at(at_, end_ - at_, position);
    return {at_, position - at_->start, at_->start + at_->length - position};
  }

 private:
  const Segment* at_;
  const Segment* end_;
};

// One visit to a gradient in Note [Sweep]. Registers hold only one running sum, so with batches
// each gradient is visited twice: to add all products across groups, then to subtract those within
// a family.
struct Step {
  int64_t gradient;
  double share;
  int32_t group;
  int16_t
      sign;  // 0 within a cell; at its last gradient, how its product with the running sum counts
  int16_t ends_family;
};

std::vector<Step> make_steps(const Cells& cells);

// Each output is one cell of all gradients, in the order of Mixture::weights.
std::vector<Step> mixture_steps(int64_t outputs, int64_t count);

}  // namespace floodingx::cuda
