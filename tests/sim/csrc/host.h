// The host under the clock: the arithmetic that it does on its own tensors, and the RAM that they hold.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/core/impl/alloc_cpu.h>

#include "costs.h"
#include "ledger.h"

namespace sim {

inline thread_local bool in_arithmetic = false;

struct Arithmetic final : at::ObserverContext {
  Untimed untimed;
  const c10::FunctionSchema& schema;
  Cost cost;

  Arithmetic(const c10::FunctionSchema& schema, Values inputs) : schema(schema), cost(schema, inputs) {}

  // An operator on scalars alone is all overhead, so it counts by its measured time.
  static bool is_on_host(Values inputs) {
    bool plain = true, large = false;
    for (const c10::IValue& input : inputs) {
      each_tensor(input, [&](const at::Tensor& tensor) {
        plain &= tensor.is_cpu() && tensor.layout() == c10::kStrided && !tensor.key_set().has(c10::DispatchKey::Python);
        large |= plain && tensor.numel() > 1;
      });
    }
    return plain && large;
  }

  // Views move nothing, and a composite operator is counted by its parts.
  static bool moves_bytes(const c10::OperatorHandle& op) {
    static const Names kMetadata = {"resize_", "set_", "is_set_to", "is_pinned"};
    const c10::FunctionSchema& schema = op.schema();
    const c10::AliasInfo* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    if ((alias && !alias->isWrite()) || kMetadata.contains(short_name(schema))) return false;
    return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || short_name(schema) == "copy_";
  }

  static std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& call) {
    // A dispatch mode calls the operator again, and its Python has to be timed.
    if (this_thread.untimed || !is_on_host(call.inputs()) || c10::impl::dispatch_mode_enabled()) return nullptr;
    Untimed untimed;
    auto name = call.operator_name();
    auto op = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
    if (!op || !moves_bytes(*op)) return nullptr;
    in_arithmetic = true;
    return std::make_unique<Arithmetic>(op->schema(), call.inputs());
  }

  static void end(const at::RecordFunction& call, at::ObserverContext* context) {
    if (!context) return;
    auto& self = *static_cast<Arithmetic*>(context);
    in_arithmetic = false;
    self.cost.add_results(self.schema, Values(call.outputs().data(), call.outputs().size()));
    ledger.add(kArithmetic, 0, this_thread.threads, self.cost.bytes);
  }

  static at::CallbackHandle watch() {
    at::RecordFunctionCallback callback(begin, end);
    return at::addGlobalCallback(callback.needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
  }
};

// Counts the CPU's tensors, apart from those in which the simulator computes a device's results.
struct HostMemory final : c10::Allocator {
  std::mutex mutex;
  std::unordered_map<void*, size_t> sizes;
  int64_t held = 0;

  static void free(void* data);

  c10::DataPtr allocate(size_t nbytes) override {
    void* data = c10::alloc_cpu(nbytes);
    if (data && (in_arithmetic || !this_thread.untimed)) {
      std::lock_guard guard(mutex);
      held += sizes[data] = nbytes;
    }
    return {data, data, &free, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
};

inline HostMemory& host_memory = *new HostMemory;

inline void HostMemory::free(void* data) {
  std::lock_guard guard(host_memory.mutex);
  if (auto size = host_memory.sizes.extract(data)) host_memory.held -= size.mapped();
  c10::free_cpu(data);
}

}  // namespace sim
