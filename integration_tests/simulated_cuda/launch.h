// Running a CPU kernel for a card: at once, or as part of a graph that is being captured.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <deque>
#include <mutex>

#include "cards.h"

namespace simulated {

using at::Tensor;
using c10::IValue;
using Stack = std::vector<IValue>;

// The value, with each tensor in it replaced.
template <class Change>
IValue map_tensors(const IValue& value, Change change) {
  auto changed = [&](const Tensor& tensor) -> Tensor { return tensor.defined() ? change(tensor) : tensor; };
  if (value.isTensor()) return changed(value.toTensor());
  if (value.isTensorList()) {
    c10::List<Tensor> list;
    for (const Tensor& tensor : value.toTensorVector()) list.push_back(changed(tensor));
    return list;
  }
  if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> list;
    for (const IValue& item : value.toListRef())
      list.push_back(item.isTensor() ? std::optional(changed(item.toTensor())) : std::nullopt);
    return list;
  }
  return value;
}

inline std::vector<Tensor> tensors_in(const Stack& values) {
  std::vector<Tensor> found;
  for (const IValue& value : values) map_tensors(value, [&](const Tensor& t) { return found.emplace_back(t); });
  return found;
}

// What a CPU kernel does inside is hidden from autocast, autograd and Python's modes, as a real kernel's work is.
struct InsideKernel : c10::impl::ExcludeDispatchKeyGuard {
  InsideKernel()
      : ExcludeDispatchKeyGuard(c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                c10::python_ks) {}
};

// Not every random op takes a generator. So the host's generator borrows the card's state for one op.
class CardsRandomState {
 public:
  explicit CardsRandomState(DeviceIndex card) : card_(generators[card]) { swap(); }
  ~CardsRandomState() { swap(); }

 private:
  void swap() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    Tensor state = host.get_state();
    host.set_state(card_.get_state());
    card_.set_state(state);
  }
  static inline std::mutex mutex_;  // nn.DataParallel's replicas draw on threads of their own
  std::lock_guard<std::mutex> lock_{mutex_};
  at::Generator card_;
};

// One call of a CPU kernel. Its tensors are the card's memory under the CPU's name.
struct Launch {
  c10::OperatorHandle op;
  DeviceIndex card;
  Stack arguments;

  Stack run() const {
    std::optional<CardsRandomState> random;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) random.emplace(card);
    Stack stack = arguments;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    return stack;
  }
};

// A real capture computes nothing. Here each kernel has to run, for the shapes of its results, and is undone at the end.
class Graph {
 public:
  bool is_spoiled = false;

  Stack capture(const Launch& launch, const std::vector<Tensor>& written) {
    for (const Tensor& tensor : written) overwritten_.emplace_back(tensor, tensor.clone());
    Stack results = launch.run();
    nodes_.push_back({launch, results});
    return results;
  }

  void end_capture() {
    InsideKernel inside;
    for (; !overwritten_.empty(); overwritten_.pop_back()) {
      auto& [tensor, before] = overwritten_.back();
      if (tensor.sizes() == before.sizes()) tensor.copy_(before);
    }
    for (const Node& node : nodes_)
      for (const Tensor& tensor : new_tensors(node.launch, node.results))
        mark_unwritten(tensor.storage().mutable_data(), tensor.storage().nbytes());
  }

  void replay() const {
    InsideKernel inside;
    for (const Node& node : nodes_) {
      auto fixed = new_tensors(node.launch, node.results), fresh = new_tensors(node.launch, node.launch.run());
      for (size_t i = 0; i < fixed.size(); i++) fixed[i].copy_(fresh[i]);
    }
  }

 private:
  struct Node {
    Launch launch;
    Stack results;
  };

  static std::vector<Tensor> new_tensors(const Launch& launch, const Stack& results) {
    return launch.op.schema().is_mutable() ? std::vector<Tensor>() : tensors_in(results);
  }

  std::vector<Node> nodes_;
  std::vector<std::pair<Tensor, Tensor>> overwritten_;
};

inline std::deque<Graph> graphs;
inline std::atomic<Graph*> capturing = nullptr;  // on every thread, like CUDA's "global" capture mode
inline std::atomic<bool> waiting_is_an_error = false;  // torch.cuda.set_sync_debug_mode("error")

// As on a real card, the capture stays spoiled even if the caller catches the error.
inline void host_waits(const std::string& reason) {
  if (Graph* graph = capturing) {
    graph->is_spoiled = true;
    TORCH_CHECK(false, "CUDA error: operation not permitted when stream is capturing: ", reason);
  }
  TORCH_CHECK(!waiting_is_an_error, "called a synchronizing CUDA operation: ", reason);
}

}  // namespace simulated
