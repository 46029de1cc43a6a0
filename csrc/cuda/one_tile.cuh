// The usual call, a few gradients without float64, in one launch: the block that ends last adds the
// stripes and writes the result. It adds them in their own order, so the bits do not depend on
// which block that is.
#pragma once

#include "products.cuh"
#include "sweep.cuh"

namespace floodingx::cuda {
namespace {

struct Ending {
  unsigned* ended_blocks;  // 0 before the launch
  int64_t stripes;         // of all dtypes, each of which has a launch of its own
  Sweep<float> sweep;      // whose weights are wanted; may be empty
  Mean mean;               // its output is null if only Job::totals is wanted
  PairShares shares;
};

__device__ inline bool is_last_block(const Ending& ending) {
  __shared__ bool is_last;
  __threadfence();  // this block's sums, before the count that announces them
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicAdd(ending.ended_blocks, 1u) + 1 == ending.stripes;
  __syncthreads();
  __threadfence();
  return is_last;
}

template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, 1)
    sum_one_tile(const __grid_constant__ Job job, int64_t first_stripe,
                 const __grid_constant__ Ending ending) {
  using Triangle = Tile<Shape::kTriangle, kRows>;
  const double unused_scales[kRows] = {};
  sum_stripe<T, float, Triangle, true>(job, Triangle(0, job.count), first_stripe + blockIdx.x,
                                       unused_scales);
  if (!is_last_block(ending)) return;

  for (int64_t entry = threadIdx.x / kLanes; entry < job.width; entry += kWarps) {
    double total = 0;
    for (int64_t stripe = threadIdx.x % kLanes; stripe < ending.stripes; stripe += kLanes) {
      total += __ldcg(&job.partial[stripe * job.width + entry]);  // past this block's own cache
    }
    total = warp_sum(total);
    if (threadIdx.x % kLanes == 0) job.totals[entry] = total;
  }
  __syncthreads();
  weigh_step(job, ending.sweep, threadIdx.x);
  if (threadIdx.x != 0 || !ending.mean.output.data) return;
  const auto norm = [&](int64_t g) { return job.norm(0, g); };
  store(ending.mean, sum_over_pairs(ending.shares, job.count, job.totals, norm));
}

}  // namespace
}  // namespace floodingx::cuda
