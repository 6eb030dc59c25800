// Registers the cards with torch under its real CUDA dispatch key, with the CPU's kernels as the fallback for every op.
// All that lies above the kernels is then torch's own: CUDA's autocast rules, and autograd's thread for each card.

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "launch.h"

namespace at::native {
TORCH_API void resize_bytes_cpu(c10::StorageImpl*, size_t);  // its header takes seconds to compile
}

namespace simulated {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::ScalarType;
using Names = std::set<std::string>;

const Names kOnlyChangeMetadata{"aten::resize_", "aten::set_", "aten::is_set_to"};
const Names kAcceptMixedDevices{"aten::copy_", "aten::index", "aten::_index_put_impl_"};
// The host needs a value from these, or the size of their result.
const Names kAlwaysWait{"aten::_local_scalar_dense", "aten::equal",    "aten::masked_select",
                        "aten::nonzero",             "aten::_unique2", "aten::unique_consecutive"};

// The same memory, under another device's name.
Tensor relabel(const Tensor& tensor, Device device) {
  auto* owner = new c10::Storage(tensor.storage());
  c10::DataPtr data(owner->mutable_data(), owner, [](void* held) { delete static_cast<c10::Storage*>(held); }, device);
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(), std::move(data),
                       device.is_cpu() ? c10::GetDefaultCPUAllocator() : &allocator, /*resizable=*/true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA);
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

bool is_view(const c10::FunctionSchema& schema) {
  return !schema.arguments().empty() && schema.arguments()[0].alias_info() && !is_written(schema.arguments()[0]);
}

// The card that an op runs on. As with CUDA, only a scalar that is just read may stay on the CPU.
Device card_of(const c10::FunctionSchema& schema, const Stack& arguments) {
  std::optional<Device> card;
  bool mixed = false;
  for (size_t i = 0; i < arguments.size(); i++) {
    if (arguments[i].isDevice()) card = arguments[i].toDevice();
    for (const Tensor& tensor : tensors_in({arguments[i]})) {
      if (tensor.is_cpu()) {
        mixed |= tensor.dim() > 0 || is_written(schema.arguments()[i]);
      } else {
        mixed |= card && *card != tensor.device();
        card = tensor.device();
      }
    }
  }
  TORCH_CHECK(!mixed || kAcceptMixedDevices.count(schema.name()),
              "Expected all tensors to be on the same device, in ", schema.name());
  return card && card->has_index() ? *card : Device(kCUDA, current_card);
}

bool makes_the_host_wait(const std::string& name, const Stack& arguments) {
  if (name == "aten::copy_")  // (to, from, non_blocking)
    return arguments[0].toTensor().is_cpu() != arguments[1].toTensor().is_cpu() && !arguments[2].toBool();
  if (name == "aten::index")  // (tensor, indices): a mask has to be counted
    return std::ranges::any_of(tensors_in({arguments[1]}), [](auto& index) { return index.dtype() == c10::kBool; });
  return kAlwaysWait.count(name);
}

// A CPU kernel may have given an `out` argument another size, and other memory.
void follow_resize(const Tensor& tensor, const Tensor& alias) {
  if (tensor.storage().data() != alias.storage().data())
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(relabel(alias, tensor.device()).storage());
  if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides())
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
}

// An op that writes to an argument returns that very tensor. Any other result moves to the card.
IValue result_on(Device card, const c10::FunctionSchema& schema, size_t at, const IValue& result, const Stack& given) {
  if (const auto* alias = schema.returns()[at].alias_info())
    for (size_t i = 0; i < given.size(); i++)
      if (const auto* other = schema.arguments()[i].alias_info(); other && *other == *alias) return given[i];
  return map_tensors(result, [&](const Tensor& tensor) { return relabel(tensor, card); });
}

void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  if (is_view(schema) || kOnlyChangeMetadata.count(schema.name()))
    return op.callBoxedForDispatchKey(DispatchKey::CPU, *stack);

  InsideKernel inside;
  Stack given = torch::jit::pop(*stack, schema.arguments().size());
  Device card = card_of(schema, given);
  if (makes_the_host_wait(schema.name(), given)) host_waits(schema.name());

  Launch launch{op, card.index(), {}};
  std::vector<Tensor> written, written_aliases;
  for (size_t i = 0; i < given.size(); i++) {
    auto on_cpu = [&](const Tensor& tensor) {
      Tensor alias = tensor.is_cpu() ? tensor : relabel(tensor, kCPU);
      if (is_written(schema.arguments()[i])) {
        written.push_back(tensor);
        written_aliases.push_back(alias);
      }
      return alias;
    };
    launch.arguments.push_back(given[i].isDevice() ? IValue(Device(kCPU)) : map_tensors(given[i], on_cpu));
  }

  Graph* graph = capturing;
  Stack results = graph ? graph->capture(launch, written_aliases) : launch.run();
  for (size_t i = 0; i < written.size(); i++) follow_resize(written[i], written_aliases[i]);
  for (size_t i = 0; i < results.size(); i++) stack->push_back(result_on(card, schema, i, results[i], given));
}

// CUDA's softmax can take float16 and give float32, which autocast relies on. The CPU's cannot, so cast around it.
void softmax(const c10::OperatorHandle& op, Stack* stack) {
  InsideKernel inside;
  IValue &input = torch::jit::peek(*stack, 0, 3), &half_to_float = torch::jit::peek(*stack, 2, 3);
  if (half_to_float.toBool()) input = input.toTensor().to(c10::kFloat);
  half_to_float = false;
  run_on_cpu(op, stack);
}

void softmax_backward(const c10::OperatorHandle& op, Stack* stack) {
  InsideKernel inside;
  IValue &gradient = torch::jit::peek(*stack, 0, 4), &input_dtype = torch::jit::peek(*stack, 3, 4);
  ScalarType wanted = input_dtype.toScalarType();
  input_dtype = gradient.toTensor().scalar_type();
  run_on_cpu(op, stack);
  stack->back() = stack->back().toTensor().to(wanted);
}

Tensor empty(c10::IntArrayRef size, std::optional<ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard on(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard on(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &allocator, keys, c10::dtype_or_default(dtype));
}

void record_stream(Tensor&, Stream) {}

template <void (*kernel)(const c10::OperatorHandle&, Stack*)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

}  // namespace

REGISTER_ALLOCATOR(kCUDA, &allocator)
C10_REGISTER_GUARD_IMPL(CUDA, CardGuard);

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(boxed<run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("record_stream", record_stream);
  for (auto name : {"_softmax", "_log_softmax"}) library.impl(name, boxed<softmax>());
  for (auto name : {"_softmax_backward_data", "_log_softmax_backward_data"})
    library.impl(name, boxed<softmax_backward>());
  // These have a kernel for all devices, which wins over a fallback and then looks for CUDA's own code.
  for (auto name :
       {"copy_", "convolution", "convolution_backward", "index.Tensor", "native_group_norm", "native_layer_norm"})
    library.impl(name, boxed<run_on_cpu>());
}

// What runtime.py calls. None of these may throw, since ctypes cannot catch it.
extern "C" {
int card_count() { return kCards; }
int get_card() { return current_card; }
void set_card(int card) { current_card = card; }
void set_generator(int card, c10::GeneratorImpl* generator) {
  generators[card] = at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}
void resize_storage(c10::StorageImpl* storage, size_t bytes) { at::native::resize_bytes_cpu(storage, bytes); }
void forbid_waiting(int forbidden) { waiting_is_an_error = forbidden; }

int is_capturing() { return capturing != nullptr; }
int begin_capture() {
  capturing = &graphs.emplace_back();
  return graphs.size() - 1;
}
void spoil_capture() { capturing.load()->is_spoiled = true; }
int end_capture() {  // whether it succeeded
  Graph* graph = capturing.exchange(nullptr);
  graph->end_capture();
  return !graph->is_spoiled;
}
void replay(int graph) { graphs[graph].replay(); }
}

}  // namespace simulated

namespace at {
using CUDAHooks = simulated::CardHooks;  // torch looks them up by this name
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at
