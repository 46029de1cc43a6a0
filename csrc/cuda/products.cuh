// Dot products and norms in two stages: a block sums one tile of the Gram matrix
// over one stripe, then a second kernel adds the stripes. See Note [Stripes].
#pragma once

#include "device.cuh"

namespace floodingx::cuda {
namespace {

// A tile multiplies its rows with each other, with kColumns later ones, or each with itself.
enum class Shape { kTriangle, kRectangle, kDiagonal };

template <Shape kShape, int kRowCount>
struct Tile {
  static constexpr int kRows = kRowCount, kColumns = kShape == Shape::kRectangle ? 4 : 0;
  static constexpr int kInputs = kRows + kColumns;
  static constexpr int kSums = kShape == Shape::kTriangle    ? kRows * (kRows + 1) / 2
                               : kShape == Shape::kRectangle ? kRows * kColumns
                                                             : kRows;

  // Rectangles come as a full grid; those on or below the diagonal are idle.
  static FX_SHARED int64_t per_stripe(int64_t count) {
    if (kShape != Shape::kRectangle) return ceil_div(count, kRows);
    return (ceil_div(count, kRows) - 1) * ceil_div(count, 4);
  }

  __device__ Tile(int64_t index, int64_t count) {
    const int64_t across = kColumns ? ceil_div(count, 4) : 1;
    first_row = index / across * kRows;
    first_column = index % across * kColumns;
  }

  __device__ bool is_idle() const { return kColumns && first_column < first_row + kRows; }
  __device__ int64_t gradient(int input) const {
    return input < kRows ? first_row + input : first_column + input - kRows;
  }

  // Calls visit(sum, input, other input) for each of the tile's sums.
  template <class Visit>
  static __device__ __forceinline__ void for_each_sum(Visit visit) {
    FX_UNROLL for (int r = 0; r < kRows; ++r) {
      if constexpr (kShape == Shape::kDiagonal) {
        visit(r, r, r);
      } else if constexpr (kShape == Shape::kTriangle) {
        FX_UNROLL for (int c = 0; c < kRows; ++c) {
          if (c <= r) visit(r * (r + 1) / 2 + c, r, c);
        }
      } else {
        FX_UNROLL for (int c = 0; c < kColumns; ++c) visit(r * kColumns + c, r, kRows + c);
      }
    }
  }

  int64_t first_row, first_column;
};

// One warp's sums over kWarpValues values of each input, which is kRunTerms for each lane. `bits`
// stays 0 for an input whose values are all zeros, as most of an embedding table's are.
template <class T, class Real, class Tile, bool kWhole>
__device__ __forceinline__ void sum_warp_values(const T* const (&rows)[Tile::kInputs],
                                                const double (&scales)[Tile::kInputs],
                                                int64_t length, Real (&sums)[Tile::kSums],
                                                uint32_t (&bits)[Tile::kInputs]) {
  constexpr int kSize = Packet<T>::kSize, kInputs = Tile::kInputs;
  // Eight loads of 16 bytes in flight per thread cover the latency of memory.
  constexpr int kDepth = kWhole && kInputs <= 4 ? 8 / kInputs : 1;
  constexpr int kStride = kLanes * kSize;
  const int end =
      kWhole || length > kWarpValues ? static_cast<int>(kWarpValues) : static_cast<int>(length);
  FX_NO_UNROLL for (int at = threadIdx.x % kLanes * kSize; at < end; at += kDepth * kStride) {
    Packet<T> packets[kDepth][kInputs];
    FX_UNROLL for (int i = 0; i < kDepth * kInputs; ++i) {
      const T* row = rows[i % kInputs];
      packets[i / kInputs][i % kInputs] = kWhole ? Packet<T>::whole(row, at + i / kInputs * kStride)
                                                 : Packet<T>::guarded(row, at, length);
    }
    FX_UNROLL for (int i = 0; i < kDepth * kInputs; ++i) {
      bits[i % kInputs] |= packets[i / kInputs][i % kInputs].magnitude_bits();
    }
    FX_UNROLL for (int i = 0; i < kDepth * kSize; ++i) {
      Real x[kInputs];
      FX_UNROLL for (int r = 0; r < kInputs; ++r) {
        x[r] = packets[i / kSize][r][i % kSize];
        if constexpr (std::is_same_v<Real, double>) x[r] *= scales[r];
      }
      Tile::for_each_sum([&](int sum, int a, int b) { sums[sum] += x[a] * x[b]; });
    }
  }
}

// The same sum in float64, one pair of rows at a time: slow, but it needs no more registers.
template <class T>
__device__ double exact_product(const Job& job, const Slice& slice, int64_t g, int64_t h) {
  constexpr int kSize = Packet<T>::kSize;
  const T *first = job.row<T>(slice, g), *second = job.row<T>(slice, h);
  double sum = 0;
  FX_NO_UNROLL for (int at = threadIdx.x % kLanes * kSize; at < kWarpValues; at += kLanes * kSize) {
    const auto a = Packet<T>::any(first, at, slice.length),
               b = Packet<T>::any(second, at, slice.length);
    FX_UNROLL for (int i = 0; i < kSize; ++i) sum += static_cast<double>(a[i]) * b[i];
  }
  return warp_sum(sum);
}

// Sums one tile over one stripe into Job::partial. With Real = float, float64 is touched once per
// kWarpValues values and 32 sums. With kRedoes, which needs the triangle of all gradients, a slice
// whose squares leave float32's range is summed again at once, so that no second pass is needed.
template <class T, class Real, class Tile, bool kRedoes>
__device__ __forceinline__ void sum_stripe(const Job& job, const Tile& tile, int64_t stripe,
                                           const double (&scales)[Tile::kInputs]) {
  constexpr int kInputs = Tile::kInputs, kSums = Tile::kSums, kKept = (kSums + kLanes - 1) / kLanes;
  const int lane = threadIdx.x % kLanes, warp = threadIdx.x / kLanes;
  Walker walker(job.segments, job.segment_count);
  double kept[kKept] = {};  // this lane keeps the sums lane, lane + 32, ...
  for (int64_t at = warp * kWarpValues; at < job.stripe_length; at += kWarps * kWarpValues) {
    const Slice slice = walker.slice_at(stripe * job.stripe_length + at);
    if (slice.length <= 0) break;  // padding ends a stripe
    const T* rows[kInputs];
    bool whole = slice.length >= kWarpValues;
    FX_UNROLL for (int r = 0; r < kInputs; ++r) {
      rows[r] = job.row<T>(slice, tile.gradient(r));
      whole &= is_aligned(rows[r]);
    }
    Real sums[kSums] = {};
    uint32_t bits[kInputs] = {};
    if (whole) {
      sum_warp_values<T, Real, Tile, true>(rows, scales, slice.length, sums, bits);
    } else {
      sum_warp_values<T, Real, Tile, false>(rows, scales, slice.length, sums, bits);
    }
    double own[kKept] = {};
    FX_UNROLL for (int s = 0; s < kSums; ++s) sums[s] = warp_sum(sums[s]);
    bool is_out_of_range = false;
    if constexpr (kRedoes) {
      FX_UNROLL for (int r = 0; r < kInputs; ++r) {
        const float square = sums[r * (r + 1) / 2 + r];
        is_out_of_range |= !(square < 0x1p126f) || (square < 0x1p-90f && bits[r] != 0);
      }
      is_out_of_range = __any_sync(0xffffffffu, is_out_of_range);
    }
    if (is_out_of_range) {
      FX_NO_UNROLL for (int r = 0, s = 0; r < job.count; ++r) {
        FX_NO_UNROLL for (int c = 0; c <= r; ++c, ++s) {
          const double sum = exact_product<T>(job, slice, r, c);
          FX_UNROLL for (int k = 0; k < kKept; ++k) own[k] = k * kLanes + lane == s ? sum : own[k];
        }
      }
    } else {
      Real narrow[kKept] = {};
      FX_UNROLL for (int s = 0; s < kSums; ++s) {
        if (lane == s % kLanes) narrow[s / kLanes] = sums[s];
      }
      FX_UNROLL for (int k = 0; k < kKept; ++k) own[k] = narrow[k];
    }
    FX_UNROLL for (int k = 0; k < kKept; ++k) kept[k] += own[k];
  }

  __shared__ double by_warp[kWarps][kKept * kLanes];
  FX_UNROLL for (int k = 0; k < kKept; ++k) by_warp[warp][k * kLanes + lane] = kept[k];
  __syncthreads();
  const int mine = threadIdx.x;
  if (mine >= kSums) return;
  int64_t i = 0, j = 0;
  Tile::for_each_sum([&](int sum, int a, int b) {
    if (sum == mine) i = tile.gradient(a), j = tile.gradient(b);
  });
  if (i >= job.count || j >= job.count) return;
  double total = 0;
  for (int w = 0; w < kWarps; ++w) total += by_warp[w][mine];
  job.partial[stripe * job.width + (job.norms_only ? i : packed(i, j))] = total;
}

// The 1 in the launch bounds stops the compiler from spilling to fit one more block.
template <class T, class Real, class Tile>
__global__ void __launch_bounds__(kThreads, 1)
    sum_tiles(const __grid_constant__ Job job, int64_t first_stripe, bool second_pass) {
  // Neighbouring blocks take the same stripe, so that rows which tiles share come from the cache.
  const int64_t tiles = Tile::per_stripe(job.count), stripe = first_stripe + blockIdx.x / tiles;
  const Tile tile(blockIdx.x % tiles, job.count);
  if (tile.is_idle()) return;

  double scales[Tile::kInputs];
  FX_UNROLL for (int r = 0; r < Tile::kInputs; ++r) scales[r] = 1;
  if (std::is_same_v<Real, double> && second_pass) {
    const Slice first =
        Walker(job.segments, job.segment_count).slice_at(stripe * job.stripe_length);
    const int64_t matrix = job.per_parameter ? first.segment->parameter : 0;
    bool needed = false;
    FX_UNROLL for (int r = 0; r < Tile::kInputs; ++r) {
      if (tile.gradient(r) >= job.count) continue;
      needed |= job.is_redone(matrix, tile.gradient(r));
      scales[r] = job.scale(matrix, tile.gradient(r));
    }
    if (!needed) return;
  }
  sum_stripe<T, Real, Tile, false>(job, tile, stripe, scales);
}

// After the first pass only the squared norms are needed, to see what must be redone.
__global__ void add_stripes(const __grid_constant__ Job job, bool second_pass) {
  const int64_t width = second_pass ? job.width : job.count;
  for (int64_t index = blockIdx.x; index < job.matrix_count * width; index += gridDim.x) {
    const Range stripes = job.matrices[index / width];
    const int64_t entry = second_pass ? index % width : job.diagonal(index % width);
    double sum = 0;
    for (int64_t stripe = stripes.begin + threadIdx.x; stripe < stripes.end; stripe += blockDim.x) {
      sum += job.partial[stripe * job.width + entry];
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) (second_pass ? job.totals : job.first_squares)[index] = sum;
  }
}

__global__ void finish_matrix(const __grid_constant__ Job job, bool normalised, Output output) {
  const int64_t size = job.matrix_count * job.count * job.count;
  const int64_t index = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= size) return;
  const int64_t matrix = index / job.count / job.count;
  const int64_t i = index / job.count % job.count, j = index % job.count;
  const double dot = job.totals[matrix * job.width + packed(i, j)];
  const Norm a = job.norm(matrix, i), b = job.norm(matrix, j);
  store(output, index, normalised ? cosine(dot, a, b, i == j) : unscaled(dot, a, b));
}

__global__ void finish_few(const __grid_constant__ Job job,
                           const __grid_constant__ PairShares shares, Mean mean) {
  const auto norm = [&](int64_t g) { return job.norm(0, g); };
  store(mean, sum_over_pairs(shares, job.count, job.totals, norm));
}

}  // namespace
}  // namespace floodingx::cuda
