// Groups the gradients into cells (one class in one batch) and counts the pairs to average over.
//
// Note [Sweep]. A cell is the mean of its unit gradients. Over vectors v1, v2, ... the products of
// all pairs add up to the sum of vj . (v1 + ... + v(j-1)): one sweep with a running sum and no
// cancellation. Without batches the v are the cells, and that is the answer. With batches, call
// one of class and batch the `group` and the other the `family`. A sweep over the groups' sums
// gives all pairs that differ in group; a sweep over each family's cells gives those to
// subtract. The definition is symmetric in class and batch, so we pick roles that subtract least.
#pragma once

#include "numerics.h"

namespace floodingx {

struct Member {
  int64_t gradient;
  int64_t family;  // 0 without batches
  int64_t group;
  double share;  // 1 / the size of its cell
};

struct Cells {
  std::vector<Member> members;  // by family, then by group
  int64_t groups = 0;
  bool batched = false;
  double pairs = 0;  // unordered pairs of cells that count
};

// Both hold one index below G per gradient; `batches` may be empty.
Cells make_cells(const std::vector<int64_t>& classes, const std::vector<int64_t>& batches);

// The part that each pair's cosine takes in the sum over pairs of cells, as a packed triangle.
struct PairShares {
  double of[kFewGradients * (kFewGradients + 1) / 2];
};
PairShares pair_shares(const Cells& cells);

// The sum of C over the pairs of cells, from the packed Gram matrix of a few gradients.
template <class NormOf>
FX_SHARED double sum_over_pairs(const PairShares& shares, int64_t count, const double* dots,
                                NormOf norm) {
  double total = 0;
  for (int64_t j = 0; j < count; ++j) {
    if (!is_finite(norm(j).square)) return NAN;
    for (int64_t i = 0; i < j; ++i) {
      total += shares.of[packed(i, j)] * cosine(dots[packed(i, j)], norm(i), norm(j), false);
    }
  }
  return total;
}

// A tracker's running totals, which stay on the device so that nobody waits for it.
struct Ledger {
  enum : int64_t { kWithin, kWithinPairs, kBatches, kSkipped, kCounts };
  double* values = nullptr;        // those four, then the number of batches that held each class
  const int64_t* slots = nullptr;  // for each class of this batch, its place among the counts
  int64_t classes = 0;
};

// Where a sum over pairs goes: as their mean, and into the ledger if there is one.
struct Mean {
  Output output;
  double pairs;
  Ledger ledger{};
};

FX_SHARED void store(const Mean& mean, double total) {
  const double value = clamp_cosine(total / (mean.pairs > 0 ? mean.pairs : 1));
  store(mean.output, 0, value);
  double* const totals = mean.ledger.values;
  if (!totals) return;
  totals[is_finite(value) ? Ledger::kBatches : Ledger::kSkipped] += 1;
  if (!is_finite(value)) return;
  totals[Ledger::kWithin] += value * mean.pairs;
  totals[Ledger::kWithinPairs] += mean.pairs;
  for (int64_t c = 0; c < mean.ledger.classes; ++c)
    totals[Ledger::kCounts + mean.ledger.slots[c]] += 1;
}

}  // namespace floodingx
