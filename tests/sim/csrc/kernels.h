// Operators: CPU kernels run on CPU views of device memory.
#pragma once
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include "costs.h"
#include "runtime.h"

namespace sim {

using at::Tensor;
using torch::jit::Stack;
constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU), kSimKeys(c10::DispatchKey::PrivateUse1);

inline bool on_device(const Tensor& tensor) { return tensor.defined() && tensor.is_privateuseone(); }

inline Tensor view_of(c10::Storage storage, c10::DispatchKeySet keys, const Tensor& like) {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  view._set_conj(like.is_conj());
  view._set_neg(like.is_neg());
  return view;
}

inline Tensor cpu_view(const Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(tensor.numel() == 0 || storage.data(), "Illegal memory access: the tensor's storage has been freed.");
  c10::DataPtr borrowed(const_cast<void*>(storage.data()), c10::Device(c10::kCPU));
  c10::Storage alias({}, storage.sym_nbytes(), std::move(borrowed), c10::GetDefaultCPUAllocator(), true);
  return view_of(std::move(alias), kCpuKeys, tensor);
}

// The caller holds the lock.
inline void note_access(const Tensor& tensor, const Span& span, int lane, uint64_t tick, const char* what) {
  if (!on_device(tensor)) return timeline.note(timeline.pinned_history, span, lane, tick, what);
  if (Block* block = device_memory.find(span.begin)) timeline.note(block->history, span, lane, tick, what);
}

// Replaces each tensor in `value`, looking inside lists.
template <class F>
c10::IValue map_tensors(const c10::IValue& value, const F& f) {
  if (value.isTensor()) return value.toTensor().defined() ? c10::IValue(f(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) mapped.push_back(map_tensors(item, f));
  return mapped;
}

class Launch {
  struct Operand {
    Tensor tensor, view;
    bool write;
  };
  const char* name;
  std::optional<c10::Device> device;
  std::vector<Operand> operands;
  int lane = 0;
  uint64_t tick = 0;

  void mark_written(const Tensor& tensor) {
    Lock lock;
    note_access(tensor, span_of(tensor, true), lane, tick, name);
  }

 public:
  explicit Launch(const char* name) : name(name) {}

  void require(c10::Device other) {
    if (other.is_privateuseone()) other.set_index(resolve(other.index()));
    TORCH_CHECK(!device || *device == other, "Expected all tensors to be on the same device, but found at least two ",
                "devices, ", *device, " and ", other, "! (in ", name, ")");
    device = other;
  }

  Tensor operand(const Tensor& tensor, bool write, bool may_be_on_host) {
    if (tensor.is_cpu() && !write && (may_be_on_host || tensor.dim() == 0)) return tensor;
    require(tensor.device());
    if (!on_device(tensor)) return tensor;
    return operands.emplace_back(tensor, cpu_view(tensor), write).view;
  }

  void start() {
    Lock lock;
    lane = current_lane(device->index());
    tick = timeline.advance(lane);
    timeline.trace("kernel", name, lane);
    for (const Operand& operand : operands) {
      Span span = span_of(operand.tensor, operand.write);
      note_access(operand.tensor, span, lane, tick, name);
      timeline.settle(span);
    }
  }

  void finish(double bytes, double flops, bool host_reads_result) {
    ledger.add(kKernel, lane, 0, bytes, flops);
    if (!host_reads_result) return;
    Lock lock;
    timeline.synchronize_stream(lane);
  }

  // An `out=` kernel may have resized its view.
  void adopt_resizes() {
    for (auto& [tensor, view, write] : operands) {
      if (!write) continue;
      bool moved = view.storage().data() != tensor.storage().data();
      if (!moved && view.sizes() == tensor.sizes() && view.strides() == tensor.strides()) continue;
      if (moved) {
        resize_storage(tensor.storage(), view.storage().nbytes());
        std::memcpy(tensor.storage().mutable_data(), view.storage().data(), view.storage().nbytes());
      }
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
      mark_written(tensor);
    }
  }

  Tensor result(const Tensor& output) {
    for (const Operand& operand : operands) {
      if (output.is_same(operand.view)) return operand.tensor;
      if (output.is_alias_of(operand.view)) return view_of(operand.tensor.storage(), kSimKeys, output);
    }
    c10::DeviceGuard guard(*device);
    size_t nbytes = output.storage().nbytes();
    Tensor tensor = view_of({{}, int64_t(nbytes), &device_memory, true}, kSimKeys, output);
    if (nbytes) std::memcpy(tensor.storage().mutable_data(), output.storage().data(), nbytes);
    mark_written(tensor);
    return tensor;
  }
};

inline void run_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Untimed untimed;
  Launch launch(short_name(schema).data());
  auto last = [&](size_t count) { return Values(stack->data() + stack->size() - count, count); };
  std::optional<Cost> cost;
  if (ledger.on) cost.emplace(schema, last(schema.arguments().size()));
  bool indexing = false;
  auto value = stack->end() - schema.arguments().size();
  for (const c10::Argument& argument : schema.arguments()) {
    // Batch norm's schema doesn't declare that it writes its running statistics.
    bool write = (argument.alias_info() && argument.alias_info()->isWrite()) || argument.name().starts_with("running_");
    bool indices = value->isOptionalTensorList();
    indexing |= indices;
    if (value->isDevice()) {
      launch.require(value->toDevice());
      *value = c10::Device(c10::kCPU);
    }
    *value = map_tensors(*value, [&](const Tensor& tensor) { return launch.operand(tensor, write, indices); });
    ++value;
  }
  launch.start();
  {
    PlainDispatch plain;
    op.redispatchBoxed(kCpuKeys, stack);
  }
  if (cost) cost->add_results(schema, last(schema.returns().size()));
  bool read = op.hasTag(at::Tag::data_dependent_output) || (op.hasTag(at::Tag::dynamic_output_shape) && !indexing);
  launch.finish(cost ? cost->bytes : 0, cost ? cost->flops : 0, read);
  // Reading a scalar is a copy on CUDA, not a launch.
  if (last_error && schema.name() != "aten::_local_scalar_dense") raise(last_error);
  launch.adopt_resizes();
  for (auto output = stack->end() - schema.returns().size(); output != stack->end(); ++output) {
    *output = map_tensors(*output, [&](const Tensor& tensor) { return launch.result(tensor); });
  }
}

// For operators that change or read metadata alone, whose CPU kernels take device tensors as they are.
inline void run_on_metadata(const c10::OperatorHandle& op, Stack* stack) {
  c10::DeviceGuard guard((stack->end() - op.schema().arguments().size())->toTensor().device());
  op.redispatchBoxed(kCpuKeys, stack);
}

// CUDA converts the type on the device for a non-blocking copy, and otherwise on the host.
inline void enter_transfer(const Tensor& source, const Tensor& target, bool non_blocking, bool pinned, int lane) {
  bool upload = !on_device(source), converts = source.dtype() != target.dtype(), first = upload != non_blocking;
  double both = bytes_of(source) + bytes_of(target);
  auto convert = [&] { ledger.add(non_blocking ? kKernel : kArithmetic, lane, this_thread.threads, both); };
  pinned &= non_blocking || !converts;
  if (converts && first) convert();
  ledger.add(upload ? pinned ? kUpload : kPageableUpload : pinned ? kDownload : kPageableDownload, lane, 0,
             target.numel() * (first ? target : source).itemsize());
  if (converts && !first) convert();
}

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  Untimed untimed;
  bool upload = !on_device(source), download = !on_device(target), peer = !upload && !download;
  if (source.device() == target.device() && !non_blocking) {
    Launch launch("copy_");
    Tensor from = launch.operand(source, false, false), to = launch.operand(target, true, false);
    launch.start();
    launch.finish(bytes_of(source) + bytes_of(target), 0, false);
    PlainDispatch plain;
    to.copy_(from);
    return target;
  }
  if (target.numel() == 0) return target;
  TORCH_CHECK(at::is_expandable_to(source.sizes(), target.sizes()), "Can't copy a tensor of shape ", source.sizes(),
              " into one of shape ", target.sizes(), ".");
  auto owner = [](const Tensor& tensor) -> std::shared_ptr<void> {
    if (Lock lock; Block* block = device_memory.find(tensor.storage().data())) return block->bytes;
    return std::make_shared<c10::Storage>(tensor.storage());
  };
  int lane = current_lane((upload ? target : source).device().index());
  Copy copy{cpu_view(source), cpu_view(target), span_of(source, false), span_of(target, true), lane, 0,
            {owner(source), owner(target)}, upload};
  const Tensor& host = upload ? source : target;
  const char* direction = upload ? "h2d" : download ? "d2h" : "d2d";
  const char* what = upload ? "a host-to-device copy" : download ? "a device-to-host copy" : "a device-to-device copy";

  Lock lock;
  bool pinned = !peer && pinned_memory.overlaps((upload ? copy.from : copy.to).begin, 1);
  // CUDA stages strided host memory through a pageable temporary.
  bool blocking = !peer && !(non_blocking && pinned && host.is_non_overlapping_and_dense());
  // A copy between devices runs on the source's stream, fenced on both sides against the target's.
  int target_lane = peer ? current_lane(target.device().index()) : lane;
  join(timeline.clocks[lane], timeline.clocks[target_lane]);
  copy.tick = timeline.advance(lane);
  join(timeline.clocks[target_lane], timeline.clocks[lane]);
  if (!upload || pinned) note_access(source, copy.from, lane, copy.tick, what);
  if (!download || pinned) note_access(target, copy.to, lane, copy.tick, what);
  timeline.trace("copy", direction, lane, target.numel() * (download ? source : target).itemsize(), blocking);
  if (peer) ledger.add(kKernel, lane, 0, bytes_of(source) + bytes_of(target));
  if (!peer) enter_transfer(source, target, non_blocking, pinned && host.is_non_overlapping_and_dense(), lane);
  if (blocking) ledger.add(kSyncStream, lane);

  if (download) {
    bool still_read = false;
    for (Copy& earlier : timeline.copies) {
      if (!earlier.from.conflicts(copy.to)) continue;
      earlier.watch_source = false;
      still_read |= !earlier.done;
    }
    // Shows a host that reads too early something worse than the old values.
    if (!blocking && !still_read) std::memset(copy.to.begin, kPoison, copy.to.end - copy.to.begin);
  }
  timeline.copies.push_back(std::move(copy));
  if (peer && !non_blocking) {
    timeline.settle(timeline.copies.back().to);
    timeline.retire([&](const Copy& other) { return &other == &timeline.copies.back(); });
  }
  if (blocking) timeline.host_waits(timeline.clocks[lane]);
  return target;
}

inline Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                    std::optional<c10::Device> device, std::optional<bool> pin,
                    std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, kSimKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                            std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, kSimKeys, c10::dtype_or_default(dtype));
}

inline Tensor& set_empty(Tensor& self) {
  c10::DeviceGuard guard(self.device());
  return self.set_(c10::Storage({}, 0, &device_memory, true), 0, {0}, {});
}

inline void record_stream(Tensor& self, c10::Stream stream) {
  device_memory.recordStream(self.storage().data_ptr(), stream);
}

// Lets `tensor.data = ...` cross between the host and a device.
inline bool can_share_impl(const Tensor& self, const Tensor& from) {
  auto plain = [](const Tensor& t) { return t.layout() == c10::kStrided && (t.is_cpu() || on_device(t)); };
  return plain(self) && plain(from);
}

}  // namespace sim
