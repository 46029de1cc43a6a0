#include "gather.h"

#include <algorithm>
#include <numeric>

namespace py = pybind11;

namespace floodingx {
namespace {

int64_t element_count(const TensorView& view) {
  uint64_t count = 1;  // unsigned: the sizes before a 0 may multiply to anything
  for (int32_t d = 0; d < view.ndim; ++d) count *= static_cast<uint64_t>(view.shape[d]);
  return static_cast<int64_t>(count);
}

bool is_contiguous(const TensorView& view) {
  if (element_count(view) == 0) return true;
  int64_t expected = 1;
  for (int32_t d = view.ndim - 1; d >= 0; --d) {
    if (view.shape[d] != 1 && view.strides[d] != expected) return false;
    expected *= view.shape[d];
  }
  return true;
}

// Contiguous in some order of its dimensions, as column-major and channels-last tensors are.
bool is_dense(const TensorView& view) {
  if (is_contiguous(view)) return true;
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

bool same_layout(const TensorView& a, const TensorView& b) {
  if (a.ndim != b.ndim) return false;
  bool same_order = true;
  for (int32_t d = 0; d < a.ndim; ++d) {
    if (a.shape[d] != b.shape[d]) return false;
    same_order &= a.shape[d] == 1 || a.strides[d] == b.strides[d];
  }
  return same_order || element_count(a) == 0;
}

TensorView first_row_of(TensorView view) {
  --view.ndim, ++view.shape, ++view.strides;
  return view;
}

// Elements [begin, end) of a parameter, as one gradient holds them.
struct Span {
  int64_t gradient, begin, end;
  const char* data;
};

class Gatherer {
 public:
  Gatherer(int64_t count, int64_t parameters, const Sums& sums) : sums_(sums) {
    operands().outputs = static_cast<int64_t>(sums.outputs.size());
    operands().sums.resize(sums.outputs.size() * parameters);
    operands().segments.reserve(parameters);
    operands().count = count;
    operands().parameters = parameters;
  }

  bool add_stacked(int32_t parameter, py::handle entry) {
    if (entry.is_none()) return true;
    const std::optional<TensorView> view = accept(entry);
    if (!view || view->ndim == 0 || view->shape[0] != operands().count) return false;
    const TensorView row = first_row_of(*view);
    if (!is_dense(row) || !add_sums(parameter, row, row.dtype, element_count(row))) return false;
    if (const int64_t length = element_count(row)) {
      const int64_t entry = static_cast<int64_t>(operands().addresses.size());
      const int64_t stride = operands().count > 1 ? view->strides[0] * size_of(view->dtype) : 0;
      operands().segments.push_back({length, 0, entry, 0, parameter, view->dtype, stride});
      operands().addresses.push_back(view->data);
    }
    return true;
  }

  bool add_listed(int32_t parameter, const py::tuple& gradients) {
    std::optional<TensorView> dense;
    std::optional<std::pair<DType, int64_t>> kind;  // dtype and size, which all entries share
    bool has_sparse = false;
    spans_.clear();
    for (int64_t g = 0; g < operands().count; ++g) {
      const py::handle entry = PyTuple_GET_ITEM(PyTuple_GET_ITEM(gradients.ptr(), g), parameter);
      if (entry.is_none()) continue;
      const bool is_sparse = py::type::handle_of(entry).is(sparse_type_);
      const SparseEntry* sparse = is_sparse ? entry.cast<const SparseEntry*>() : nullptr;
      const std::optional<TensorView> view = accept(sparse ? py::handle(sparse->values) : entry);
      if (!view) return false;
      const int64_t size = sparse ? sparse->size : element_count(*view);
      if (kind && *kind != std::pair(view->dtype, size)) return false;
      kind = {view->dtype, size};
      if (sparse) {
        has_sparse = true;
        if (!add_sparse_rows(g, *view, sparse->offsets, size)) return false;
      } else {
        if (!(dense ? same_layout(*dense, *view) : is_dense(*view))) return false;
        dense = view;
        if (size > 0) spans_.push_back({g, 0, size, view->data});
      }
    }
    if (has_sparse && dense && !is_contiguous(*dense)) return false;
    if (kind && !add_sums(parameter, dense, kind->first, kind->second)) return false;
    if (spans_.empty()) return true;
    if (has_sparse) {
      cut_at_edges(parameter, kind->first);
    } else {
      const void** addresses = add_segment(parameter, kind->first, 0, kind->second);
      for (const Span& span : spans_) addresses[span.gradient] = span.data;
    }
    return true;
  }

  Gathered result;

 private:
  Operands& operands() { return result.operands; }

  std::optional<TensorView> accept(py::handle tensor) {
    const std::optional<TensorView> view = view_of(tensor);
    if (!view || (result.example && view->device != result.device)) return std::nullopt;
    result.example = tensor;
    result.device = view->device;
    result.has_history = result.has_history || has_history(tensor);
    operands().has_float64 |= view->dtype == DType::kFloat64;
    return view;
  }

  // Without a dense gradient to match, the sums must be contiguous, as sparse offsets assume.
  bool add_sums(int32_t parameter, const std::optional<TensorView>& dense, DType dtype,
                int64_t size) {
    if (sums_.are_tracked) dtype = DType::kFloat32;
    for (int64_t k = 0; k < operands().outputs; ++k) {
      const py::handle entry =
          PyTuple_GET_ITEM(PyTuple_GET_ITEM(sums_.outputs.ptr(), k), parameter);
      if (entry.is_none() && !sums_.are_tracked) continue;
      const auto sum = view_of(entry);
      if (!sum || sum->dtype != dtype || sum->device != result.device) return false;
      if (dense ? !same_layout(*dense, *sum)
                : !is_contiguous(*sum) || element_count(*sum) != size) {
        return false;
      }
      operands().sums[parameter * operands().outputs + k] = sum->data;
    }
    return true;
  }

  const void** add_segment(int32_t parameter, DType dtype, int64_t offset, int64_t length) {
    std::vector<const void*>& addresses = operands().addresses;
    const int64_t first = static_cast<int64_t>(addresses.size());
    operands().segments.push_back({length, offset, first, 0, parameter, dtype});
    addresses.resize(first + operands().count);
    return addresses.data() + first;
  }

  bool add_sparse_rows(int64_t gradient, const TensorView& values,
                       const std::vector<int64_t>& offsets, int64_t size) {
    if (values.ndim == 0 || !is_contiguous(values)) return false;
    const int64_t rows = values.shape[0], length = element_count(first_row_of(values));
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

  const Sums& sums_;
  const py::handle sparse_type_ = py::type::handle_of<SparseEntry>();
  std::vector<Span> spans_;
};

// The number of parameters, if `gradients` is `count` equally long tuples.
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

std::optional<Gathered> gather(const py::tuple& entries, bool stacked, int64_t count,
                               const Sums& sums) {
  if (count < 1) return std::nullopt;
  const std::optional<int64_t> parameters =
      stacked ? static_cast<int64_t>(entries.size()) : common_length(entries, count);
  if (!parameters || *parameters > INT32_MAX) return std::nullopt;
  if (sums.outputs.empty() || sums.are_tracked) {  // in a weighted sum, nothing is a fair term
    if (!stacked && std::any_of(entries.begin(), entries.end(), is_all_none)) return std::nullopt;
  }
  if (!sums.outputs.empty() && common_length(sums.outputs, sums.outputs.size()) != parameters) {
    return std::nullopt;
  }

  Gatherer gatherer(count, *parameters, sums);
  for (int32_t parameter = 0; parameter < *parameters; ++parameter) {
    const bool accepted = stacked ? gatherer.add_stacked(parameter, entries[parameter])
                                  : gatherer.add_listed(parameter, entries);
    if (!accepted) return std::nullopt;
  }
  if (!gatherer.result.example) return std::nullopt;
  if (!stacked) gatherer.result.aliased = find_aliased(gatherer.result.operands);
  return std::move(gatherer.result);
}

}  // namespace floodingx
