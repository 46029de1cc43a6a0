#include "gather.h"

#include <algorithm>
#include <numeric>

namespace py = pybind11;

namespace floodingx {
namespace {

// Contiguous in some order of its dimensions, as column-major and channels-last tensors are.
bool is_dense_if_permuted(const TensorView& view) {
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (int32_t d = 0; d < view.ndim; ++d) {
    if (view.shape[d] != 1) dimensions.emplace_back(view.strides[d], view.shape[d]);
  }
  std::sort(dimensions.begin(), dimensions.end());
  int64_t expected = 1;
  for (const auto& [stride, size] : dimensions) {
    if (stride != expected) return false;
    expected *= size;
  }
  return true;
}

bool is_dense(const TensorView& view) { return is_contiguous(view) || is_dense_if_permuted(view); }

// Elements [begin, end) of a parameter, as one gradient holds them.
struct Span {
  int64_t gradient, begin, end;
  const char* data;
};

class Gatherer {
 public:
  Gatherer(int64_t count, int64_t parameters, bool stacked) {
    result.is_stacked = stacked;
    result.layouts.resize(parameters);
    operands().segments.reserve(parameters);
    operands().addresses.reserve(stacked ? parameters : parameters * count);
    operands().count = count;
    operands().parameters = parameters;
  }

  bool add_stacked(int32_t parameter, py::handle entry) {
    if (entry.is_none()) return true;
    TensorView view;
    if (!accept(entry, view) || view.ndim == 0 || view.shape[0] != operands().count) return false;
    const TensorView row = row_of(view, 0);
    if (!is_dense(row)) return false;
    const int64_t length = element_count(row);
    result.layouts[parameter] = {entry, row, /*is_dense=*/true, length};
    if (length > 0) {
      const int64_t entry = static_cast<int64_t>(operands().addresses.size());
      const int64_t stride = operands().count > 1 ? view.strides[0] * size_of(view.dtype) : 0;
      operands().segments.push_back({length, 0, entry, 0, parameter, view.dtype, stride});
      operands().addresses.push_back(view.data);
    }
    return true;
  }

  bool add_listed(int32_t parameter, const py::tuple& gradients) {
    Layout& layout = result.layouts[parameter];
    const void** addresses = nullptr;
    sparse_.clear();
    for (int64_t g = 0; g < operands().count; ++g) {
      const py::handle entry = PyTuple_GET_ITEM(PyTuple_GET_ITEM(gradients.ptr(), g), parameter);
      if (entry.is_none()) continue;
      if (py::type::handle_of(entry).is(sparse_type_)) {
        sparse_.emplace_back(g, entry);
      } else if (layout.is_dense) {
        TensorView view;
        if (!accept(entry, view) || view.dtype != layout.view.dtype) return false;
        if (!same_layout(layout.view, view)) return false;
        if (addresses) addresses[g] = view.data;
      } else {
        if (!accept(entry, layout.view) || !is_dense(layout.view)) return false;
        layout.example = entry;
        layout.is_dense = true;
        layout.size = element_count(layout.view);
        if (layout.size > 0) addresses = add_segment(parameter, layout.view.dtype, 0, layout.size);
        if (addresses) addresses[g] = layout.view.data;
      }
    }
    return sparse_.empty() || add_sparse(parameter, addresses);
  }

  Gathered result;

 private:
  Operands& operands() { return result.operands; }

  bool accept(py::handle tensor, TensorView& view) {
    if (!read_view(tensor, view) || (result.example && view.device != result.device)) return false;
    if (!result.example) result.example = tensor, result.device = view.device;
    result.has_history = result.has_history || (wants_history_ && has_grad_fn(tensor));
    operands().has_float64 |= view.dtype == DType::kFloat64;
    return true;
  }

  // The parameter's dense gradients, if it has any, are the last segment. That one is cut up.
  bool add_sparse(int32_t parameter, const void** dense) {
    Layout& layout = result.layouts[parameter];
    if (layout.is_dense && !is_contiguous(layout.view)) return false;
    spans_.clear();
    if (dense) {
      for (int64_t g = 0; g < operands().count; ++g) {
        if (dense[g]) spans_.push_back({g, 0, layout.size, static_cast<const char*>(dense[g])});
      }
      operands().addresses.resize(operands().segments.back().addresses);
      operands().segments.pop_back();
    }
    for (const auto& [g, entry] : sparse_) {
      const SparseEntry& sparse = entry.cast<const SparseEntry&>();
      TensorView values;
      if (!accept(sparse.values, values)) return false;
      if (!layout.example) layout = {entry, values, /*is_dense=*/false, sparse.size};
      if (layout.view.dtype != values.dtype || layout.size != sparse.size) return false;
      if (!add_sparse_rows(g, values, sparse.offsets, sparse.size)) return false;
    }
    cut_at_edges(parameter, layout.view.dtype);
    return true;
  }

  const void** add_segment(int32_t parameter, DType dtype, int64_t offset, int64_t length) {
    std::vector<const void*>& addresses = operands().addresses;
    const int64_t first = static_cast<int64_t>(addresses.size());
    operands().segments.emplace_back() = {length, offset, first, 0, parameter, dtype};
    for (int64_t g = 0; g < operands().count; ++g) addresses.push_back(nullptr);
    return addresses.data() + first;
  }

  bool add_sparse_rows(int64_t gradient, const TensorView& values,
                       const std::vector<int64_t>& offsets, int64_t size) {
    if (values.ndim == 0 || !is_contiguous(values)) return false;
    const int64_t rows = values.shape[0], length = element_count(row_of(values, 0));
    if (rows == 0 || length == 0) return true;
    if (size < length || static_cast<int64_t>(offsets.size()) != rows) return false;
    for (int64_t row = 0, previous_end = 0; row < rows; ++row) {
      const int64_t begin = offsets[row];
      if (begin < previous_end || begin > size - length) return false;
      if (row > 0 && begin == previous_end) {
        spans_.back().end += length;
      } else {
        const char* data = values.data + row * length * size_of(values.dtype);
        spans_.push_back({gradient, begin, begin + length, data});
      }
      previous_end = begin + length;
    }
    return true;
  }

  // One segment between each two edges of any span: dense neighbours are read in place.
  void cut_at_edges(int32_t parameter, DType dtype) {
    std::vector<int64_t> edges;
    for (const Span& span : spans_) edges.insert(edges.end(), {span.begin, span.end});
    std::sort(edges.begin(), edges.end());
    edges.erase(std::unique(edges.begin(), edges.end()), edges.end());
    std::sort(spans_.begin(), spans_.end(),
              [](const Span& a, const Span& b) { return a.begin < b.begin; });

    std::vector<Span> open;
    auto next = spans_.begin();
    for (size_t i = 0; i + 1 < edges.size(); ++i) {
      const int64_t begin = edges[i];
      const auto has_ended = [&](const Span& span) { return span.end <= begin; };
      open.erase(std::remove_if(open.begin(), open.end(), has_ended), open.end());
      while (next != spans_.end() && next->begin == begin) open.push_back(*next++);
      if (open.empty()) continue;
      const void** addresses = add_segment(parameter, dtype, begin, edges[i + 1] - begin);
      for (const Span& span : open) {
        addresses[span.gradient] = span.data + (begin - span.begin) * size_of(dtype);
      }
    }
  }

  const py::handle sparse_type_ = py::type::handle_of<SparseEntry>();
  const bool wants_history_ = is_grad_enabled();
  std::vector<std::pair<int64_t, py::handle>> sparse_;  // of one parameter, by gradient
  std::vector<Span> spans_;
};

bool is_all_none(py::handle gradient) {
  const auto entries = py::reinterpret_borrow<py::tuple>(gradient);
  return std::all_of(entries.begin(), entries.end(), [](py::handle e) { return e.is_none(); });
}

std::optional<std::pair<int64_t, int64_t>> find_aliased(const Operands& operands) {
  // The first segment at which two gradients' addresses differ orders them.
  const auto first_difference = [&](int64_t a, int64_t b) -> const void* const* {
    for (const Segment& segment : operands.segments) {
      const void* const* addresses = &operands.addresses[segment.addresses];
      if (addresses[a] != addresses[b]) return addresses;
    }
    return nullptr;
  };
  std::vector<int64_t> order(operands.count);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    const void* const* addresses = first_difference(a, b);
    return addresses ? std::less<const void*>()(addresses[a], addresses[b]) : a < b;
  });
  for (int64_t i = 1; i < operands.count; ++i) {
    if (first_difference(order[i - 1], order[i])) continue;
    for (const Segment& segment : operands.segments) {
      if (operands.addresses[segment.addresses + order[i]])
        return std::pair(order[i - 1], order[i]);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<int64_t> common_length(const py::tuple& gradients, int64_t count) {
  if (static_cast<int64_t>(gradients.size()) != count) return std::nullopt;
  int64_t length = -1;
  for (const py::handle gradient : gradients) {
    if (!PyTuple_CheckExact(gradient.ptr())) return std::nullopt;
    const auto entries = py::reinterpret_borrow<py::tuple>(gradient);
    if (length >= 0 && static_cast<int64_t>(entries.size()) != length) return std::nullopt;
    length = static_cast<int64_t>(entries.size());
  }
  return length;
}

std::optional<Gathered> gather(const py::tuple& entries, bool stacked, int64_t count,
                               Purpose purpose) {
  if (count < 1) return std::nullopt;
  const std::optional<int64_t> parameters =
      stacked ? static_cast<int64_t>(entries.size()) : common_length(entries, count);
  if (!parameters || *parameters > INT32_MAX) return std::nullopt;
  const bool compares = purpose == Purpose::kCompare;
  if (compares && !stacked && std::any_of(entries.begin(), entries.end(), is_all_none))
    return std::nullopt;

  Gatherer gatherer(count, *parameters, stacked);
  for (int32_t parameter = 0; parameter < *parameters; ++parameter) {
    const bool accepted = stacked ? gatherer.add_stacked(parameter, entries[parameter])
                                  : gatherer.add_listed(parameter, entries);
    if (!accepted) return std::nullopt;
  }
  if (!gatherer.result.example) return std::nullopt;
  if (compares && !stacked) gatherer.result.aliased = find_aliased(gatherer.result.operands);
  return std::move(gatherer.result);
}

}  // namespace floodingx
