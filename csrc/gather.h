// Turns Python's tuples of tensors into Operands.
//
// Note [Declining]. This side accepts only what it can prove safe to read, and never explains a
// refusal. floodingx_ext/_accordance/dispatch.py then names the fault, or mends the odd tensor
// and calls again.
#pragma once

#include <utility>

#include "tensor_view.h"

namespace floodingx {

struct SparseEntry {
  pybind11::object values;       // [rows, ...], contiguous
  std::vector<int64_t> offsets;  // of each row within the parameter, rising
  int64_t size;                  // of the parameter
};

struct Gathered {
  Operands operands;
  Device device;
  pybind11::handle example;  // one of the tensors, to allocate results beside
  std::optional<std::pair<int64_t, int64_t>> aliased;  // two gradients that are the same memory
  bool has_history = false;                            // some gradient has a grad_fn
};

// A tuple of T tensors or None for each output; see Operands::sums.
struct Sums {
  pybind11::tuple outputs = pybind11::tuple();
  bool are_tracked = false;
};

// `entries` holds T tensors with a leading dimension of `count` when stacked, and else `count`
// tuples of T entries. An entry is a tensor, None or a SparseEntry.
std::optional<Gathered> gather(const pybind11::tuple& entries, bool stacked, int64_t count,
                               const Sums& sums);

}  // namespace floodingx
