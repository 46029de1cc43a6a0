// The passes over cells, in O(G P) time; see Note [Sweep]. A thread takes one packet of every
// gradient in turn, and keeps the cell and the running sum in registers.
#pragma once

#include "device.cuh"

namespace floodingx::cuda {
namespace {

// A gradient is multiplied by one factor and then the other: in float32 their product, the inverse
// of a norm, may be out of range.
template <class Real>
struct Weight {
  Real first, second;
};

template <class Real>
struct Sweep {
  const Step* steps;
  Weight<Real>* weights;  // one per step
  int64_t size;
};

template <class Real>
__device__ void weigh_step(const Job& job, const Sweep<Real>& sweep, int64_t i) {
  if (i >= sweep.size) return;
  const Norm norm = job.norm(0, sweep.steps[i].gradient);
  const double weight = sweep.steps[i].share * inverse_length(norm);
  if constexpr (std::is_same_v<Real, double>) {
    sweep.weights[i] = {norm.scale, weight};
  } else {
    const float root = static_cast<float>(sqrt(weight));
    sweep.weights[i] = {root, weight > 0 ? static_cast<float>(weight / root) : 0.0f};
  }
}

template <class Real>
__global__ void weigh_steps(const __grid_constant__ Job job, Sweep<Real> sweep) {
  weigh_step(job, sweep, static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x);
}

// Kahan's sum: thousands of float32 terms lose no more than one, without float64 in the loop.
template <class Real>
struct Compensated {
  Real sum = 0, excess = 0;
  __device__ void add(Real term) {
    const Real corrected = term - excess, next = sum + corrected;
    excess = (next - sum) - corrected;
    sum = next;
  }
};

// Calls visit(slice) for this warp's slices within `positions`. Each has one packet per lane.
template <class T, class Visit>
__device__ __forceinline__ void for_each_warp_slice(const Job& job, Range positions, Visit visit) {
  constexpr int64_t kLength = kLanes * Packet<T>::kSize;
  Walker walker(job.segments, job.segment_count);
  const int64_t warp = static_cast<int64_t>(blockIdx.x) * kWarps + threadIdx.x / kLanes;
  for (int64_t at = positions.begin + warp * kLength; at < positions.end;
       at += gridDim.x * kWarps * kLength) {
    const Slice slice = walker.slice_at(at);
    if (slice.length > 0) visit(slice);
  }
}

// Calls visit(step, this lane's weighted values, whether the gradient has any) for every step.
template <class T, class Real, class Visit>
__device__ __forceinline__ void for_each_step(const Job& job, const Sweep<Real>& sweep,
                                              const Slice& slice, Visit visit) {
  constexpr int kSize = Packet<T>::kSize, kDepth = 4;  // loads in flight
  const int at = threadIdx.x % kLanes * kSize;
  for (int64_t first = 0; first < sweep.size; first += kDepth) {
    Packet<T> packets[kDepth];
    bool present[kDepth];
    FX_UNROLL for (int d = 0; d < kDepth; ++d) {
      const T* row =
          first + d < sweep.size ? job.row<T>(slice, sweep.steps[first + d].gradient) : nullptr;
      packets[d] = Packet<T>::any(row, at, slice.length);
      present[d] = row != nullptr;
    }
    FX_UNROLL for (int d = 0; d < kDepth; ++d) {
      if (first + d >= sweep.size) break;
      const Weight<Real> weight = sweep.weights[first + d];
      Real values[kSize];
      FX_UNROLL for (int i = 0; i < kSize; ++i) values[i] =
          packets[d][i] * weight.first * weight.second;
      visit(sweep.steps[first + d], values, present[d]);
    }
  }
}

template <class T, class Real>
__global__ void __launch_bounds__(kThreads, 1)
    sweep_cells(const __grid_constant__ Job job, Sweep<Real> sweep, Range positions,
                double* partial) {
  constexpr int kSize = Packet<T>::kSize;
  double total = 0;
  for_each_warp_slice<T>(job, positions, [&](const Slice& slice) {
    Compensated<Real> cell[kSize], running[kSize], dots;
    for_each_step<T>(job, sweep, slice, [&](const Step& step, const Real* values, bool) {
      FX_UNROLL for (int i = 0; i < kSize; ++i) cell[i].add(values[i]);
      if (step.sign == 0) return;
      Real dot = 0;
      FX_UNROLL for (int i = 0; i < kSize; ++i) {
        dot += running[i].sum * cell[i].sum;
        running[i].add(cell[i].sum);
        cell[i] = {};
        if (step.ends_family) running[i] = {};
      }
      dots.add(step.sign > 0 ? dot : -dot);
    });
    total += dots.sum;
  });
  total = block_sum(total);
  if (threadIdx.x == 0) partial[blockIdx.x] = total;
}

// Adds the values that lie before `length` to a float32 row, 16 bytes at a time where it can.
template <int kSize, class Real>
__device__ __forceinline__ void add_to_row(float* row, int at, int64_t length,
                                           const Real (&values)[kSize]) {
  if constexpr (kSize % 4 == 0) {
    if (at + kSize <= length && is_aligned(row)) {
      FX_UNROLL for (int i = 0; i < kSize; i += 4) {
        float4 sums = *reinterpret_cast<float4*>(row + at + i);
        sums.x += values[i], sums.y += values[i + 1], sums.z += values[i + 2],
            sums.w += values[i + 3];
        *reinterpret_cast<float4*>(row + at + i) = sums;
      }
      return;
    }
  }
  FX_UNROLL for (int i = 0; i < kSize; ++i) {
    if (at + i < length) row[at + i] += values[i];
  }
}

// Adds each cell to its class's sum, unless the batch's accordance came out NaN.
template <class T, class Real>
__global__ void __launch_bounds__(kThreads, 1)
    add_cells(const __grid_constant__ Job job, Sweep<Real> sweep, Range positions,
              float* const* sums, int64_t classes, const double* accordance) {
  constexpr int kSize = Packet<T>::kSize;
  if (!is_finite(*accordance)) return;
  for_each_warp_slice<T>(job, positions, [&](const Slice& slice) {
    Real cell[kSize] = {};
    bool touched = false;  // sums beside a sparse gradient's gaps are not even read
    for_each_step<T>(job, sweep, slice, [&](const Step& step, const Real* values, bool present) {
      FX_UNROLL for (int i = 0; i < kSize; ++i) cell[i] += values[i];
      touched |= present;
      if (step.sign == 0 || !touched) return;
      float* sum = sums[slice.segment->parameter * classes + step.group];
      add_to_row(sum + slice.segment->offset + slice.first, threadIdx.x % kLanes * kSize,
                 slice.length, cell);
      FX_UNROLL for (int i = 0; i < kSize; ++i) cell[i] = 0;
      touched = false;
    });
  });
}

__global__ void finish_sweep(const __grid_constant__ Job job, const double* partial, int64_t size,
                             Mean mean) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < size; i += blockDim.x) sum += partial[i];
  for (int64_t g = threadIdx.x; g < job.count; g += blockDim.x) {
    if (!is_finite(job.totals[g])) sum = NAN;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) store(mean, sum);
}

}  // namespace
}  // namespace floodingx::cuda
