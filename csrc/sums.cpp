#include "sums.h"

#include <algorithm>

namespace py = pybind11;

namespace floodingx {
namespace {

void reserve_sums(Operands& operands, int64_t count) {
  operands.outputs = count;
  operands.sums.assign(count * operands.parameters, nullptr);
}

// Without a dense gradient to match, a sum must be contiguous, as sparse offsets assume.
bool enter(Gathered& gathered, int64_t parameter, int64_t output, const TensorView& sum) {
  const Layout& layout = gathered.layouts[parameter];
  if (sum.device != gathered.device) return false;
  if (layout.is_dense ? !same_layout(layout.view, sum)
                      : !is_contiguous(sum) || element_count(sum) != layout.size) {
    return false;
  }
  gathered.operands.sums[parameter * gathered.operands.outputs + output] = sum.data;
  return true;
}

bool enter(Gathered& gathered, int64_t parameter, int64_t output, py::handle sum,
           bool is_tracked = false) {
  const DType dtype = is_tracked ? DType::kFloat32 : gathered.layouts[parameter].view.dtype;
  TensorView view;
  return read_view(sum, view) && view.dtype == dtype && enter(gathered, parameter, output, view);
}

// Like one row of a stacked tensor, or like `rows` of them without gaps.
py::object new_rows(const Layout& layout, std::optional<int64_t> rows) {
  const TensorView& row = layout.view;
  py::list shape, strides;
  if (rows) {
    shape.append(*rows);
    strides.append(layout.size);
  }
  for (int32_t d = 0; d < row.ndim; ++d) {
    shape.append(row.shape[d]);
    strides.append(row.strides[d]);
  }
  return layout.example.attr("new_empty_strided")(shape, strides);
}

struct Bytes {
  uintptr_t begin, end;
  int64_t parameter;
};

Bytes bytes_at(const void* data, int64_t size, int64_t parameter) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  return {begin, begin + size, parameter};
}

// A sum may be one of its own terms, since each value is read before it is written. Any other
// overlap would depend on the order of the work.
bool has_overlap(const Gathered& gathered, const TensorView& weights) {
  const Operands& operands = gathered.operands;
  std::vector<Bytes> written;
  written.reserve(operands.parameters);
  for (int64_t p = 0; p < operands.parameters; ++p) {
    const Layout& layout = gathered.layouts[p];
    if (operands.sums[p] && layout.size > 0)
      written.push_back(bytes_at(operands.sums[p], layout.size * size_of(layout.view.dtype), p));
  }
  std::sort(written.begin(), written.end(), [](Bytes a, Bytes b) { return a.begin < b.begin; });
  for (size_t i = 1; i < written.size(); ++i) {
    if (written[i].begin < written[i - 1].end) return true;
  }
  const auto is_written = [&](Bytes read) {
    const auto sum = std::partition_point(written.begin(), written.end(),
                                          [&](Bytes bytes) { return bytes.end <= read.begin; });
    return sum != written.end() && sum->begin < read.end &&
           (sum->parameter != read.parameter || sum->begin != read.begin || sum->end != read.end);
  };
  for (const Segment& segment : operands.segments) {
    for (int64_t g = 0; g < operands.count; ++g) {
      const void* data = row_address(operands.addresses.data(), segment, g);
      const int64_t size = segment.length * size_of(segment.dtype);
      if (data && is_written(bytes_at(data, size, segment.parameter))) return true;
    }
  }
  return is_written(bytes_at(weights.data, operands.count * sizeof(double), -1));
}

}  // namespace

bool use_given_sums(Gathered& gathered, const py::tuple& outputs, bool are_tracked) {
  const auto count = static_cast<int64_t>(outputs.size());
  if (common_length(outputs, count) != gathered.operands.parameters) return false;
  reserve_sums(gathered.operands, count);
  for (int64_t p = 0; p < gathered.operands.parameters; ++p) {
    const Layout& layout = gathered.layouts[p];
    for (int64_t k = 0; layout.example && k < count; ++k) {
      const py::handle sum = PyTuple_GET_ITEM(PyTuple_GET_ITEM(outputs.ptr(), k), p);
      if (sum.is_none() && !are_tracked) continue;
      if (!enter(gathered, p, k, sum, are_tracked)) return false;
    }
  }
  return true;
}

std::optional<py::list> make_one_sum(Gathered& gathered) {
  reserve_sums(gathered.operands, 1);
  py::list sums;
  for (int64_t p = 0; p < gathered.operands.parameters; ++p) {
    const Layout& layout = gathered.layouts[p];
    py::object sum = py::none();
    if (layout.example) {
      if (!layout.is_dense) return std::nullopt;
      sum = gathered.is_stacked ? new_rows(layout, std::nullopt) : empty_like(layout.example);
      if (!enter(gathered, p, 0, sum)) return std::nullopt;
    }
    sums.append(sum);
  }
  return sums;
}

std::optional<py::list> make_sums(Gathered& gathered, int64_t count,
                                  const std::vector<int64_t>& places) {
  reserve_sums(gathered.operands, count);
  py::list sums;
  for (const int64_t place : places) {
    const int64_t p = gathered.is_stacked ? place : place / count;
    if (place < 0 || p >= gathered.operands.parameters) throw py::value_error("no such parameter");
    const Layout& layout = gathered.layouts[p];
    if (!layout.is_dense) return std::nullopt;
    const py::object sum =
        gathered.is_stacked ? new_rows(layout, count) : empty_like(layout.example);
    if (!gathered.is_stacked) {
      if (!enter(gathered, p, place % count, sum)) return std::nullopt;
    } else {
      const std::optional<TensorView> view = view_of(sum);
      if (!view || view->dtype != layout.view.dtype) return std::nullopt;
      if (view->ndim == 0 || view->shape[0] != count) return std::nullopt;
      for (int64_t k = 0; k < count; ++k) {
        if (!enter(gathered, p, k, row_of(*view, k))) return std::nullopt;
      }
    }
    sums.append(sum);
  }
  return sums;
}

bool DotGrads::find(Gathered& gathered, const py::list& parameters, const TensorView& weights) {
  if (static_cast<int64_t>(parameters.size()) != gathered.operands.parameters) return false;
  reserve_sums(gathered.operands, 1);
  std::vector<std::pair<PyObject*, int64_t>> without_grad;
  for (int64_t p = 0; p < gathered.operands.parameters; ++p) {
    const py::object parameter = parameters[p];
    if (!gathered.layouts[p].example || parameter.is_none()) continue;
    if (!is_plain_tensor(parameter)) return false;
    if (!requires_grad(parameter)) continue;
    if (has_grad_fn(parameter)) return false;
    const py::object grad = grad_of(parameter);
    if (grad.is_none()) {
      without_grad.emplace_back(parameter.ptr(), p);
    } else {
      if (!enter(gathered, p, 0, grad)) return false;
      held_.append(grad);
    }
  }
  if (hold_values() ? has_overlap(gathered, weights) : without_grad.empty()) return false;

  for (const auto& [parameter, p] : without_grad) {
    const py::object grad = new_grad_for(parameter);
    if (!enter(gathered, p, 0, grad)) return false;
    if (hold_values()) grad.attr("zero_")();
    made_.emplace_back(py::reinterpret_borrow<py::object>(parameter), grad);
  }
  std::sort(without_grad.begin(), without_grad.end());
  const auto is_same_parameter = [](auto a, auto b) { return a.first == b.first; };
  return std::adjacent_find(without_grad.begin(), without_grad.end(), is_same_parameter) ==
         without_grad.end();
}

void DotGrads::publish() const {
  if (hold_values()) increment_versions(held_);
  for (const auto& [parameter, grad] : made_) set_grad(parameter, grad);
}

}  // namespace floodingx
