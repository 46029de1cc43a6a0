// Queues the kernels of each operation on the caller's stream. Nothing here waits for the device.
#include <algorithm>

#include "add.cuh"
#include "cuda_backend.h"
#include "one_tile.cuh"

namespace floodingx::cuda {
namespace {

// Calls body(element, real) with the types that a dtype's first pass reads and sums in.
template <class Body>
void with_types(DType dtype, bool in_float64, Body&& body) {
  with_element_type(dtype, [&](auto element) {
    if constexpr (sizeof element < 8) {
      if (!in_float64) return body(element, float{});
    }
    body(element, double{});
  });
}

// One call: plan the sweep if there is one, then write a matrix or a mean.
class Launcher {
 public:
  Launcher(const Placement& placement, const Operands& operands, bool norms_only,
           bool per_parameter)
      : guard_(placement.device_index), placement_(placement), operands_(operands) {
    job_.count = operands.count;
    job_.width = norms_only ? operands.count : triangle_size(operands.count);
    plan_ = make_cuda_plan(operands, per_parameter, job_.width);
    job_.segment_count = static_cast<int64_t>(plan_.segments.size());
    job_.matrix_count = static_cast<int64_t>(plan_.matrices.size());
    job_.stripe_length = plan_.stripe_length;
    job_.norms_only = norms_only;
    job_.per_parameter = per_parameter;
    job_.has_float64 = operands.has_float64;
  }

  // Adds the tables of a sweep. Before anything is written.
  void plan_sweep(const std::vector<Step>& steps) {
    steps_ = layout_.table(steps);
    step_count_ = static_cast<int64_t>(steps.size());
  }

  void write_matrix(bool normalised, Output output) {
    upload();
    if (is_one_tile()) {
      sum_one_tile_into({}, {});
    } else {
      sum_products(false);
      sum_products(true);
    }
    const int64_t size = job_.matrix_count * job_.count * job_.count;
    queue(finish_matrix, ceil_div(size, kThreads), kThreads, job_, normalised, output);
  }

  void write_mean(const Cells& cells, Mean mean) {
    const Ledger ledger = mean.ledger;
    const auto slots = layout_.table(std::vector(ledger.slots, ledger.slots + ledger.classes));
    upload();
    mean.ledger.slots = slots.in(workspace_);
    if (is_one_tile()) return sum_one_tile_into(mean, pair_shares(cells));
    sum_products(false);
    sum_products(true);
    weigh();
    if (!job_.norms_only) return queue(finish_few, 1, 1, job_, pair_shares(cells), mean);
    double* partial = sweep_partial_.in(workspace_);
    int64_t size = 0;
    for_each_dtype([&](auto element, auto real, Range positions, int64_t blocks) {
      using Real = decltype(real);
      queue(sweep_cells<decltype(element), Real>, blocks, kThreads, job_, sweep<Real>(), positions,
            partial + size);
      size += blocks;
    });
    queue(finish_sweep, 1, kThreads, job_, partial, size, mean);
  }

  void add_cells_unless_nan(const double* accordance) {
    for_each_dtype([&](auto element, auto real, Range positions, int64_t blocks) {
      using Real = decltype(real);
      queue(add_cells<decltype(element), Real, float>, blocks, kThreads, job_, sweep<Real>(),
            positions, Targets{sums_.in(workspace_), operands_.outputs, true, accordance});
    });
  }

  void write_mixture(Mixture mixture) {
    const int64_t uploaded = mixture.is_on_host ? step_count_ : 0;
    const auto table = layout_.table(std::vector(mixture.weights, mixture.weights + uploaded));
    upload();
    const double* given = mixture.is_on_host ? table.in(workspace_) : mixture.weights;
    with_types(DType::kFloat32, job_.has_float64, [&](auto, auto real) {
      using Real = decltype(real);
      queue(take_weights<Real>, ceil_div(step_count_, kThreads), kThreads, given, sweep<Real>());
    });
    for_each_dtype([&](auto element, auto real, Range positions, int64_t blocks) {
      using T = decltype(element);
      using Real = decltype(real);
      queue(add_cells<T, Real, T>, blocks, kThreads, job_, sweep<Real>(), positions,
            Targets{sums_.in(workspace_), operands_.outputs, mixture.adds, nullptr});
    });
  }

 private:
  // Allocates the workspace, and stores the tables in it.
  void upload() {
    const auto segments = layout_.table(plan_.segments);
    const auto addresses = layout_.table(operands_.addresses);
    const auto matrices = layout_.table(plan_.matrices);
    sums_ = layout_.table(operands_.sums);
    const auto zero = layout_.table(std::vector<uint64_t>(1));
    const auto partial = layout_.scratch<double>(plan_.stripes * job_.width);
    const auto first_squares = layout_.scratch<double>(job_.matrix_count * job_.count);
    const auto totals = layout_.scratch<double>(job_.matrix_count * job_.width);
    weights_ = layout_.scratch<Weight<double>>(step_count_);
    sweep_partial_ = layout_.scratch<double>(step_count_ ? kDTypes * grid_limits.sweep_blocks : 0);

    workspace_ = placement_.allocate(layout_.words());
    job_.segments = segments.in(workspace_);
    job_.addresses = addresses.in(workspace_);
    job_.matrices = matrices.in(workspace_);
    ended_blocks_ = reinterpret_cast<unsigned*>(const_cast<uint64_t*>(zero.in(workspace_)));
    job_.partial = partial.in(workspace_);
    job_.first_squares = first_squares.in(workspace_);
    job_.totals = totals.in(workspace_);

    Upload part{};
    for (int64_t index = 0; index < layout_.uploads(); ++index) {
      layout_.fill(index, part);
      queue(store_upload, ceil_div(part.size, kLanes), kLanes, part,
            static_cast<uint64_t*>(workspace_));
    }
  }

  bool is_one_tile() const {
    return job_.count <= kOneTile && !job_.has_float64 && !job_.per_parameter && plan_.stripes > 0;
  }

  void sum_one_tile_into(const Mean& mean, const PairShares& shares) {
    const Ending ending{ended_blocks_, plan_.stripes, sweep<float>(), mean, shares};
    for (int dtype = 0; dtype < kDTypes; ++dtype) {
      with_element_type(static_cast<DType>(dtype), [&](auto element) {
        using T = decltype(element);
        if constexpr (sizeof element < 8) {
          const Range stripes = plan_.by_dtype[dtype];
          const auto kernel = job_.count <= 2   ? sum_one_tile<T, 2>
                              : job_.count <= 4 ? sum_one_tile<T, 4>
                                                : sum_one_tile<T, kOneTile>;
          queue(kernel, stripes.end - stripes.begin, kThreads, job_, stripes.begin, ending);
        }
      });
    }
  }

  template <class Kernel, class... Arguments>
  void queue(Kernel kernel, int64_t blocks, int threads, const Arguments&... arguments) {
    launch(kernel, blocks, threads, placement_.stream, arguments...);
  }

  template <class T, class Real, Shape kShape, int kRows>
  void queue_tiles(Range stripes, bool second_pass) {
    using Tiling = Tile<kShape, kRows>;
    queue(sum_tiles<T, Real, Tiling>,
          (stripes.end - stripes.begin) * Tiling::per_stripe(job_.count), kThreads, job_,
          stripes.begin, second_pass);
  }

  template <class T, class Real>
  void queue_tilings(Range stripes, bool second_pass) {
    if (job_.norms_only) return queue_tiles<T, Real, Shape::kDiagonal, 4>(stripes, second_pass);
    if constexpr (std::is_same_v<Real, float>) {
      if (job_.count <= 2) return queue_tiles<T, Real, Shape::kTriangle, 2>(stripes, second_pass);
      if (job_.count <= 4) return queue_tiles<T, Real, Shape::kTriangle, 4>(stripes, second_pass);
    }
    constexpr int kRows = std::is_same_v<Real, float> ? 8 : 4;  // as the registers allow
    queue_tiles<T, Real, Shape::kTriangle, kRows>(stripes, second_pass);
    queue_tiles<T, Real, Shape::kRectangle, kRows>(stripes, second_pass);
  }

  // The second pass is always queued. Where it is not needed, its blocks return at once.
  void sum_products(bool second_pass) {
    for (int dtype = 0; dtype < kDTypes; ++dtype) {
      with_types(
          static_cast<DType>(dtype), second_pass || job_.has_float64, [&](auto element, auto real) {
            queue_tilings<decltype(element), decltype(real)>(plan_.by_dtype[dtype], second_pass);
          });
    }
    const int64_t sums = job_.matrix_count * (second_pass ? job_.width : job_.count);
    const int threads = plan_.stripes > job_.matrix_count * kThreads ? kThreads : kLanes;
    queue(add_stripes, std::min(sums, grid_limits.sum_blocks), threads, job_, second_pass);
  }

  template <class Real>
  Sweep<Real> sweep() const {
    return {steps_.in(workspace_), reinterpret_cast<Weight<Real>*>(weights_.in(workspace_)),
            step_count_};
  }

  void weigh() {
    const int64_t blocks = ceil_div(step_count_, kThreads);
    if (job_.has_float64)
      return queue(weigh_steps<double>, blocks, kThreads, job_, sweep<double>());
    queue(weigh_steps<float>, blocks, kThreads, job_, sweep<float>());
  }

  // Calls body(element, real, positions, blocks) for each dtype's part of the axis.
  template <class Body>
  void for_each_dtype(Body&& body) {
    for (int dtype = 0; dtype < kDTypes; ++dtype) {
      const Range stripes = plan_.by_dtype[dtype];
      const Range positions{stripes.begin * plan_.stripe_length, stripes.end * plan_.stripe_length};
      with_types(static_cast<DType>(dtype), job_.has_float64, [&](auto element, auto real) {
        constexpr int64_t kPerBlock = kWarps * Share<decltype(element), decltype(real)>::kLength;
        const int64_t blocks = (positions.end - positions.begin) / kPerBlock;
        body(element, real, positions, std::min(blocks, grid_limits.sweep_blocks));
      });
    }
  }

  DeviceGuard guard_;
  const Placement& placement_;
  const Operands& operands_;
  Plan plan_;
  Job job_{};
  Layout layout_;
  void* workspace_ = nullptr;
  Place<const Step> steps_;
  Place<void* const> sums_;
  unsigned* ended_blocks_ = nullptr;
  Place<Weight<double>> weights_;
  Place<double> sweep_partial_;
  int64_t step_count_ = 0;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Placement placement) : placement_(std::move(placement)) {}

  void matrix(const Operands& operands, MatrixKind kind, Output output) override {
    Launcher launcher(placement_, operands, false, kind.per_parameter);
    launcher.write_matrix(kind.normalised, output);
  }

  void accordance(const Operands& operands, const Cells& cells, Output output) override {
    const bool many = operands.count > kOneTile;
    Launcher launcher(placement_, operands, many, false);
    if (many) launcher.plan_sweep(make_steps(cells));
    launcher.write_mean(cells, {output, cells.pairs});
  }

  void accumulate(const Operands& operands, const Cells& cells, Ledger ledger,
                  Output output) override {
    Launcher launcher(placement_, operands, operands.count > kOneTile, false);
    launcher.plan_sweep(make_steps(cells));
    launcher.write_mean(cells, {output, cells.pairs, ledger});
    launcher.add_cells_unless_nan(static_cast<const double*>(output.data));
  }

  void combine(const Operands& operands, Mixture mixture) override {
    Launcher launcher(placement_, operands, true, false);
    launcher.plan_sweep(mixture_steps(operands.outputs, operands.count));
    launcher.write_mixture(mixture);
  }

 private:
  Placement placement_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(Placement placement) {
  return std::make_unique<CudaBackend>(std::move(placement));
}

}  // namespace floodingx::cuda
