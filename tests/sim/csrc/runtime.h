// Devices, streams and events, as torch sees them.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include "pinned.h"

namespace sim {

struct Event {
  Clock clock;
  int lane;
  int polls;
  int64_t number;  // New with each record.
};

struct Runtime final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  mutable int streams_made[kDevices] = {};
  mutable int stream_polls[kDevices * kStreamsPerDevice] = {};

  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, Device(kType, resolve(device.index())), id);
  }

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return Device(kType, current_device); }
  void setDevice(Device device) const override { current_device = resolve(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < kDevices) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    return Device(kType, std::exchange(current_device, resolve(device.index())));
  }

  Stream getStream(Device device) const override { return stream(device, current_streams[resolve(device.index())]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    Lock lock;
    return stream(device, 1 + streams_made[resolve(device.index())]++ % (kStreamsPerDevice - 1));
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }

  void record(void** handle, const Stream& on, c10::DeviceIndex index, c10::EventFlag) const override {
    TORCH_CHECK(index == -1 || index == on.device_index(), "Event device index ", int(index),
                " does not match recording stream's device index ", int(on.device_index()), ".");
    Lock lock;
    if (!*handle) *handle = new Event;
    *static_cast<Event*>(*handle) = {timeline.clocks[lane_of(on)], lane_of(on), 0, ++ledger.events};
    ledger.add(kRecord, lane_of(on), ledger.events);
    timeline.trace("record", "event", lane_of(on));
  }
  void block(void* handle, const Stream& waiter) const override {
    if (!handle) return;
    Lock lock;
    join(timeline.clocks[lane_of(waiter)], static_cast<Event*>(handle)->clock);
    timeline.trace("wait", "event", lane_of(waiter));
    ledger.add(kWait, lane_of(waiter), static_cast<Event*>(handle)->number);
  }
  void destroyEvent(void* handle, c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(handle); }

  // The clock may let other threads run before it answers, so it is asked outside the lock.
  static bool query(const Clock& clock, int& polls, int lane, int64_t event) {
    Untimed untimed;
    bool timed = ledger.on;
    if (timed && !ledger.is_over(lane, event)) return false;
    Lock lock;
    if (timed) timeline.host_waits(clock);
    return timed || timeline.poll(clock, polls);
  }
  bool queryEvent(void* handle) const override {
    auto* event = static_cast<Event*>(handle);
    return !event || query(event->clock, event->polls, event->lane, event->number);
  }
  bool queryStream(const Stream& of) const override {
    return query(timeline.clocks[lane_of(of)], stream_polls[lane_of(of)], lane_of(of), 0);
  }

  void synchronizeEvent(void* handle) const override {
    if (!handle) return;
    Lock lock;
    timeline.trace("sync", "event", static_cast<Event*>(handle)->lane, 0, true);
    ledger.add(kSyncEvent, 0, static_cast<Event*>(handle)->number);
    timeline.host_waits(static_cast<Event*>(handle)->clock);
  }
  void synchronizeStream(const Stream& of) const override {
    Lock lock;
    timeline.synchronize_stream(lane_of(of));
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    Lock lock;
    timeline.synchronize_device(resolve(index));
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& on) const override {
    device_memory.recordStream(pointer, on);
  }
};

inline void resize_storage(const c10::Storage& storage, size_t nbytes) {
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_memory.allocate(nbytes);
  if (size_t kept = std::min(nbytes, storage.nbytes())) {
    Lock lock;
    auto* old = static_cast<char*>(storage.mutable_data());
    timeline.settle({old, old + kept, false});
    std::memcpy(fresh.get(), old, kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(nbytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* data) const override {
    Lock lock;
    return pinned_memory.overlaps(data, 1);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    resize_storage(storage, nbytes);
  }
};

}  // namespace sim
