// Registers the backend with torch, and exports what the Python side calls through ctypes.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <pthread.h>
#include <torch/library.h>

#include "host.h"
#include "kernels.h"

namespace at::autocast {
// Declared here because ATen/autocast_mode.h includes every operator, which is slow to compile.
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, c10::DeviceType device_type);
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
}  // namespace at::autocast

namespace sim {
namespace {

using c10::DispatchKey;
using torch::CppFunction;

const Names kMetadataOps = {"as_strided", "view",    "_reshape_alias", "unfold",         "view_as_real",
                            "is_set_to",  "resize_", "set_",           "view_as_complex"};
// These have a kernel for all backends, which takes another path than on the CPU.
const Names kDeviceDependentOps = {"convolution", "_convolution", "convolution_backward"};
// Every other operator that CPU autocast covers runs in float32.
const Names kLowerPrecisionOps = {
    "_addmm_activation", "_convolution", "_native_multi_head_attention", "addbmm", "addmm", "baddbmm", "bmm", "conv1d",
    "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linalg_vecdot",
    "linear", "matmul", "mkldnn_rnn_layer", "mm", "prelu", "scaled_dot_product_attention"};
const Names kSelfPromotingOps = {"cat", "stack"};

template <bool lower>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard below(DispatchKey::AutocastPrivateUse1);
  auto dtype = lower ? at::autocast::get_autocast_dtype(kType) : at::kFloat;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    *value = map_tensors(*value, [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kType); });
  }
  op.callBoxed(stack);
}

torch::Library& library(const char* space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_operators() {
  auto& kernels = library("aten", DispatchKey::PrivateUse1);
  auto& casts = library("aten", DispatchKey::AutocastPrivateUse1);
  kernels.impl("empty.memory_format", empty);
  kernels.impl("empty_strided", empty_strided);
  kernels.impl("_copy_from", copy_from);
  kernels.impl("set_", set_empty);
  kernels.impl("record_stream", record_stream);
  kernels.impl("_has_compatible_shallow_copy_type", can_share_impl);
  library("aten", DispatchKey::AutogradPrivateUse1).impl("_has_compatible_shallow_copy_type", can_share_impl);
  library("_", DispatchKey::PrivateUse1).fallback(CppFunction::makeFromBoxedFunction<run_on_cpu>());
  library("_", DispatchKey::AutocastPrivateUse1).fallback(CppFunction::makeFallthrough());

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
    if (!id.name.starts_with("aten::")) continue;
    auto op = *dispatcher.findOp(id);
    std::string name = id.name.substr(6), full = c10::toString(id);
    if (op.hasKernelForDispatchKey(DispatchKey::AutocastCPU) && !kSelfPromotingOps.contains(name)) {
      bool lower = kLowerPrecisionOps.contains(name);
      casts.impl(full.c_str(), lower ? CppFunction::makeFromBoxedFunction<autocast<true>>()
                                     : CppFunction::makeFromBoxedFunction<autocast<false>>());
    }
    if (op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) continue;
    // Named one by one because generic kernels, which round differently from the CPU's, outrank the fallback.
    if (kMetadataOps.contains(name) && op.hasKernelForDispatchKey(DispatchKey::CPU)) {
      kernels.impl(full.c_str(), CppFunction::makeFromBoxedFunction<run_on_metadata>());
    } else if (op.hasKernelForDispatchKey(DispatchKey::CPU) || kDeviceDependentOps.contains(name)) {
      kernels.impl(full.c_str(), CppFunction::makeFromBoxedFunction<run_on_cpu>());
    }
  }
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(at::native::_fused_sdp_choice_cpp);
}

}  // namespace

extern "C" {

void sim_install() {
  c10::impl::registerDeviceGuard(kType, new Runtime);
  c10::SetAllocator(kType, &device_memory);
  at::setHostAllocator(kType, &pinned_memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  register_operators();
  auto unlock = [] { timeline.mutex.unlock(); };
  pthread_atfork([] { timeline.mutex.lock(); }, unlock, unlock);
}

void sim_set_capacity(int device, int64_t nbytes) {
  Lock lock;
  device_memory.usage[device].capacity = nbytes;
}

void sim_use_caching_allocator(int64_t scale, bool expandable) {
  Lock lock;
  for (int device = 0; device < kDevices; ++device) {
    Usage& use = device_memory.usage[device];
    int64_t capacity = use.capacity;
    device_memory.restart(device);
    use.capacity = capacity;
    use.use_cache(scale, expandable);
  }
}

int64_t sim_peak(int device) {
  Lock lock;
  return device_memory.usage[device].peak;
}

int64_t sim_peak_reserved(int device) {
  Lock lock;
  return device_memory.usage[device].peak_reserved;
}

void sim_limit_pinned(int64_t nbytes, bool allocator) {
  Lock lock;
  pinned_memory.limit = nbytes;
  pinned_memory.limits_allocator = allocator;
}

int64_t sim_pinned_bytes() {
  Lock lock;
  return pinned_memory.registered + pinned_memory.allocated;
}

void sim_reset() {
  Lock lock;
  for (size_t lane = 0; lane < timeline.host.size(); ++lane) timeline.host[lane] = timeline.clocks[lane][lane];
  for (Copy& copy : timeline.copies) copy.watch_source = false;
  timeline.host_waits(timeline.host);
  device_memory.hazards.clear();
  for (int device = 0; device < kDevices; ++device) device_memory.restart(device);
  pinned_memory.limit = INT64_MAX;
  last_error = kSuccess;
}

int sim_host_register(const char* data, size_t nbytes) { return pinned_memory.register_range(data, nbytes); }
int sim_host_unregister(char* data) { return pinned_memory.unregister_range(data); }

// A null callback stops the clock.
void sim_set_clock(bool (*is_over)(int, int64_t)) {
  static at::CallbackHandle watch;
  is_over ? void(watch = Arithmetic::watch()) : at::removeCallback(watch);
  c10::SetCPUAllocator(is_over ? &host_memory : c10::GetDefaultCPUAllocator());
  std::lock_guard guard(ledger.mutex);
  ledger.entries.clear();
  ++ledger.epoch;
  if (is_over) ledger.is_over = is_over;
  ledger.on = is_over;
}

void sim_pause() {
  ledger.pause();
  if (this_thread.spent) ledger.add(kLap, 0);
}
void sim_resume() { ledger.resume(); }
void sim_set_job(int64_t job) {
  this_thread.job = job;
  this_thread.spent = 0;
}
void sim_set_threads(int64_t threads) { this_thread.threads = threads; }
int64_t sim_threads() { return this_thread.threads; }

// Moves up to `room` entries out, and returns how many.
size_t sim_take_entries(Entry* target, size_t room) {
  std::lock_guard guard(ledger.mutex);
  size_t count = std::min(room, ledger.entries.size());
  std::copy_n(ledger.entries.begin(), count, target);
  ledger.entries.erase(ledger.entries.begin(), ledger.entries.begin() + count);
  return count;
}

int64_t sim_host_bytes() {
  Lock lock;
  std::lock_guard guard(host_memory.mutex);
  return host_memory.held + pinned_memory.allocated;
}

size_t sim_trace_begin() {
  Lock lock;
  ++timeline.tracers;
  return timeline.log.size();
}

const char* sim_trace_end(size_t start) {
  static thread_local std::string lines;
  Lock lock;
  lines = timeline.log.substr(start);
  if (--timeline.tracers == 0) timeline.log.clear();
  return lines.c_str();
}
}

}  // namespace sim
