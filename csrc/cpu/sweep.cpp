#include "sweep.h"

#include <algorithm>
#include <numeric>

#include "products.h"
#include "threads.h"

namespace floodingx::cpu {
namespace {

constexpr int64_t kLongestChunk = 32768;     // every start of a row costs a wait for memory
constexpr int64_t kScratchValues = 1 << 16;  // 512 KB a thread for the groups' sums
constexpr int64_t kPadding = 16;

// What turns each gradient into its share of a cell.
struct Weights {
  Weights(const Cells& cells, const Norm* norms) : member_of(cells.members.size()) {
    for (const Member& member : cells.members) {
      const Norm norm = norms[member.gradient];
      const double weight = member.share * inverse_length(norm);
      if (weight != 0) all.push_back({nullptr, member.gradient, norm.scale, weight});
      member_of[member.gradient] = &member;
    }
  }

  // The gradients that are not zero on a slice, cell by cell.
  void select(const Operands& operands, const Segment& segment, int64_t first,
              std::vector<Row>& rows) const {
    rows.clear();
    for (Row row : all) {
      row.data = address_of(operands, segment, row.gradient, first);
      // Beside float64 values that needed scaling, narrower ones are zero or negligible.
      if (row.data && (row.scale == 1 || segment.dtype == DType::kFloat64)) rows.push_back(row);
    }
  }

  int64_t end_of_cell(const std::vector<Row>& rows, int64_t begin) const {
    const Member& first = *member_of[rows[begin].gradient];
    const auto is_outside = [&](const Row& row) {
      const Member& member = *member_of[row.gradient];
      return member.family != first.family || member.group != first.group;
    };
    return std::find_if(rows.begin() + begin, rows.end(), is_outside) - rows.begin();
  }

  std::vector<Row> all;
  std::vector<const Member*> member_of;  // by gradient
};

// Sweeps one chunk of a segment at a time, so that its sums stay in the cache.
class Sweeper {
 public:
  Sweeper(const Operands& operands, const Cells& cells, const Weights& weights, int64_t longest)
      : operands_(operands),
        cells_(cells),
        weights_(weights),
        groups_(cells.batched ? cells.groups : 0),
        chunk_(std::clamp(kScratchValues / (groups_ + 1) / kPadding * kPadding, kPadding,
                          std::min(longest, kLongestChunk))),
        scratch_((groups_ + 2) * chunk_ / kPadding) {}

  double slice(const Segment& segment, int64_t first, int64_t length) {
    weights_.select(operands_, segment, first, rows_);
    double total = 0;
    for (int64_t done = 0; done < length && !rows_.empty(); done += chunk_) {
      if (done > 0) {
        for (Row& row : rows_)
          row.data = static_cast<const char*>(row.data) + chunk_ * size_of(segment.dtype);
      }
      total += chunk(segment.dtype, std::min(chunk_, length - done));
    }
    return total;
  }

 private:
  struct alignas(64) Padded {
    double values[kPadding];
  };
  double* array(int64_t index) {
    return reinterpret_cast<double*>(scratch_.data()) + index * chunk_;
  }
  double* group_sum(int64_t group) { return array(group + 2); }

  double chunk(DType dtype, int64_t length) {
    const int64_t padded = ceil_div(length, kPadding) * kPadding;
    const int64_t count = static_cast<int64_t>(rows_.size());
    double* const cell = array(0);
    double* const running = array(1);
    for (int64_t group = 0; group < groups_; ++group) std::fill_n(group_sum(group), padded, 0.0);

    double within_families = 0;
    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
      const Member& first = *weights_.member_of[rows_[begin].gradient];
      end = weights_.end_of_cell(rows_, begin);
      if (begin == 0 || weights_.member_of[rows_[begin - 1].gradient]->family != first.family) {
        std::fill_n(running, padded, 0.0);
      }
      const CellSums sums{cell, running, groups_ ? group_sum(first.group) : nullptr};
      within_families +=
          kernels_.add_cell({&rows_[begin], end - begin, length, dtype}, count - end, sums);
    }
    if (!cells_.batched) return within_families;

    double between_groups = 0;
    std::fill_n(running, padded, 0.0);
    for (int64_t group = 0; group < groups_; ++group) {
      const Row row{group_sum(group), 0, 1, 1};
      between_groups +=
          kernels_.add_cell({&row, 1, length, DType::kFloat64}, 0, {cell, running, nullptr});
    }
    return between_groups - within_families;
  }

  const Operands& operands_;
  const Cells& cells_;
  const Weights& weights_;
  const Kernels& kernels_ = kernels();
  const int64_t groups_, chunk_;
  std::vector<Padded> scratch_;
  std::vector<Row> rows_;
};

}  // namespace

double sweep(const Operands& operands, const Cells& cells, const Norm* norms) {
  const Weights weights(cells, norms);
  const int64_t chunks = value_count(operands) / operands.count / kLongestChunk;
  const Plan plan = make_plan(operands, false, {32, 1024, std::clamp<int64_t>(chunks, 8, 256)});
  std::vector<double> sums(plan.stripes);
  run_tasks(plan.stripes, value_count(operands), [&](int64_t task) {
    const int64_t stripe = plan.stripes - 1 - task;  // the norms' last stripes are still cached
    Sweeper sweeper(operands, cells, weights, plan.stripe_length);
    for_each_slice(plan, stripe, [&](const Segment& segment, int64_t first, int64_t length) {
      sums[stripe] += sweeper.slice(segment, first, length);
    });
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

void add_cells(const Operands& operands, const Cells& cells, const Norm* norms) {
  const Weights weights(cells, norms);
  const Plan plan = make_plan(operands, false, {32, 16384, 256});
  run_tasks(plan.stripes, value_count(operands), [&](int64_t task) {
    std::vector<Row> rows;
    for_each_slice(
        plan, plan.stripes - 1 - task, [&](const Segment& segment, int64_t first, int64_t length) {
          weights.select(operands, segment, first, rows);
          for (int64_t begin = 0, end; begin < static_cast<int64_t>(rows.size()); begin = end) {
            end = weights.end_of_cell(rows, begin);
            const int64_t group = weights.member_of[rows[begin].gradient]->group;
            void* sum = operands.sums[segment.parameter * operands.outputs + group];
            kernels().weighted_sum(
                {&rows[begin], end - begin, length, segment.dtype},
                {static_cast<float*>(sum) + segment.offset + first, DType::kFloat32, true});
          }
        });
  });
}

}  // namespace floodingx::cpu
