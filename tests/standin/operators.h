// Every operator: check what the real device would refuse, count its waits, and run the CPU's
// kernel.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "devices.h"

namespace standin {

using at::Tensor;
using Arguments = c10::ArrayRef<c10::IValue>;

// The copies by which an operator reaches the CPU's kernel are not the caller's, and do not count.
inline thread_local bool is_in_operator = false;

inline bool is_on_device(const Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == device_type;
}

inline c10::DispatchKey dispatch_key() {
  return device_type == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::MPS;
}

inline at::ScalarType allowed(std::optional<at::ScalarType> requested) {
  const at::ScalarType dtype = c10::dtype_or_default(requested);
  TORCH_CHECK_TYPE(device_type != c10::kMPS || dtype != at::kDouble,
                   "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't "
                   "support float64. Please use float32 instead.");
  return dtype;
}

inline Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout>, std::optional<at::Device> device,
                    std::optional<bool>, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(dispatch_key()),
                                   allowed(dtype), format);
}

inline Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                            std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                            std::optional<at::Device> device, std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &allocator,
                                           c10::DispatchKeySet(dispatch_key()), allowed(dtype));
}

// The CPU's kernel would grow the storage by reading the device's memory.
inline const Tensor& resize(const Tensor& tensor, at::IntArrayRef size,
                            std::optional<at::MemoryFormat> format) {
  const c10::Storage& storage = tensor.storage();
  const size_t bytes =
      at::detail::computeStorageNbytesContiguous(size, tensor.itemsize(), tensor.storage_offset());
  if (c10::multiply_integers(size) > 0 && tensor.sizes() != size && bytes > storage.nbytes()) {
    const c10::DeviceGuard guard(tensor.device());
    c10::DataPtr larger = allocator.allocate(bytes);
    allocator.copy_data(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  return at::_ops::resize_::redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), tensor,
                                       c10::fromIntArrayRefSlow(size), format);
}

inline Tensor on_host(const Tensor& tensor) {
  if (!is_on_device(tensor)) return tensor;
  Tensor view = at::from_blob(readable(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(),
                              tensor.options().device(at::kCPU));
  view._set_neg(tensor.is_neg());
  view._set_conj(tensor.is_conj());
  return view;
}

inline Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.numel() == 0) return target;
  if (!is_in_operator && target.is_cpu()) {
    ++waits;
    bytes_to_host += source.nbytes();
  }
  if (!is_in_operator && source.is_cpu() && !non_blocking) ++uploads;
  const c10::impl::ExcludeDispatchKeyGuard without_autograd(c10::autograd_dispatch_keyset);
  on_host(target).copy_(on_host(source));
  return target;
}

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  Tensor written = target;
  return copy(written, source, non_blocking);
}

inline Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  if (target.sizes() != source.sizes()) target.resize_(source.sizes());
  return copy_from(source, target, false);
}

inline std::vector<Tensor> tensors_in(const c10::IValue& argument) {
  if (argument.isTensor()) return {argument.toTensor()};
  std::vector<Tensor> tensors;
  if (!argument.isList()) return tensors;
  for (const c10::IValue& item : argument.toListRef()) {
    if (item.isTensor()) tensors.push_back(item.toTensor());
  }
  return tensors;
}

// The device that the operator runs on. Only scalars and lists of indices may be on the CPU.
inline at::Device common_device(const c10::FunctionSchema& schema, Arguments arguments) {
  std::optional<at::Device> common;
  for (const c10::IValue& argument : arguments) {
    if (!common && argument.isDevice()) common = argument.toDevice();
    for (const Tensor& tensor : tensors_in(argument)) {
      if (!common && is_on_device(tensor)) common = tensor.device();
    }
  }
  const at::Device device(device_type, or_current(common ? common->index() : -1));
  for (size_t i = 0; i < arguments.size(); ++i) {
    for (const Tensor& tensor : tensors_in(arguments[i])) {
      if (!tensor.defined() || tensor.device() == device) continue;
      TORCH_CHECK(tensor.is_cpu() && (tensor.dim() == 0 || arguments[i].isOptionalTensorList()),
                  "Expected all tensors to be on the same device, but ",
                  schema.arguments()[i].name(), " of ", schema.name(), " is on ", tensor.device(),
                  " and others on ", device);
    }
  }
  return device;
}

// Whether the host needs a value from the device, as the result or to size the result.
inline bool makes_host_wait(const c10::OperatorHandle& op, Arguments arguments) {
  const std::string& name = op.schema().name();
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    // torch turns `tensor[mask] = number` into masked_fill_.
    if (name != "aten::index" && arguments[2].toTensor().is_cpu()) return false;
    return std::ranges::any_of(tensors_in(arguments[1]), [](const Tensor& index) {
      return is_on_device(index) && index.scalar_type() == at::kBool;
    });
  }
  if (name == "aten::repeat_interleave") return arguments[1].isNone();  // no output_size
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape) ||
         name == "aten::_unique" || name == "aten::_coalesce";
}

// Takes the caller's generator out of the arguments, or else gives the device's own.
inline at::Generator take_generator(torch::jit::Stack& stack, size_t count, at::Device device) {
  at::Generator generator = default_generator(device.index());
  for (auto argument = stack.end() - count; argument != stack.end(); ++argument) {
    if (!argument->isGenerator()) continue;
    generator = std::exchange(*argument, c10::IValue()).toGenerator();
    TORCH_CHECK(generator.device().type() == device_type, "Expected a '", device_type,
                "' device type for generator but found '", generator.device().type(), "'");
  }
  return generator.get<Generator>()->host;
}

inline void swap_with_cpu_generator(at::Generator generator) {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  const Tensor state = cpu.get_state();
  cpu.set_state(generator.get_state());
  generator.set_state(state);
}

inline bool touches_no_values(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias && !alias->isWrite()) || schema.name() == "aten::set_" ||
         schema.name() == "aten::is_set_to";
}

inline void forward_to_sparse_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

inline void run_on_cpu(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::DispatchKey cpu_key =
      keys.has(c10::DispatchKey::Sparse) ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU;
  if (touches_no_values(schema)) return op.redispatchBoxed(c10::DispatchKeySet(cpu_key), stack);
  const Arguments arguments = torch::jit::last(stack, schema.arguments().size());
  const at::Device device = common_device(schema, arguments);
  if (!is_in_operator && makes_host_wait(op, arguments)) ++waits;

  std::optional<at::Generator> generator;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    generator = take_generator(*stack, arguments.size(), device);
    swap_with_cpu_generator(*generator);
  }
  const bool was_in_operator = std::exchange(is_in_operator, true);
  const auto restore = c10::make_scope_exit([&] {
    is_in_operator = was_in_operator;
    if (generator) swap_with_cpu_generator(*generator);
  });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/false, cpu_key);
  // torch puts the results where the first tensor is, and that may be a scalar on the CPU.
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    if (result->isTensor() && result->toTensor().defined()) *result = result->toTensor().to(device);
  }
}

// Never destroyed, since that would take its kernels away again.
inline torch::Library& library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

inline void register_dense_operators() {
  const auto on_cpu = torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>;
  library("_", dispatch_key()).fallback(on_cpu());
  torch::Library& aten = library("aten", dispatch_key());
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize);
  aten.impl("copy_", copy);
  aten.impl("_copy_from", copy_from);
  aten.impl("_copy_from_and_resize", copy_from_and_resize);
  // torch's composites for these would look for the device's own kernels, or count a wait twice.
  for (const char* name : {"native_layer_norm", "native_group_norm", "convolution",
                           "convolution_backward", "index.Tensor"}) {
    aten.impl(name, on_cpu());
  }
}

inline void register_sparse_operators() {
  const c10::DispatchKey key =
      device_type == c10::kCUDA ? c10::DispatchKey::SparseCUDA : c10::DispatchKey::SparseMPS;
  library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  torch::Library& aten = library("aten", key);
  aten.impl("_copy_from_and_resize", [](const Tensor& source, const Tensor& target) -> Tensor {
    return target.copy_(source);
  });
  // These only hand a sparse tensor's two dense ones around, so the CPU's serve any device.
  for (const char* name :
       {"empty.memory_format", "empty_like", "clone", "copy_", "copy_sparse_to_sparse_",
        "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "indices",
        "values", "_nnz", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_",
        "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<&forward_to_sparse_cpu>());
  }
}

}  // namespace standin
