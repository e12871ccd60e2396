// Pinned host memory, and the error that a refusal leaves behind.
#pragma once
#include <ATen/core/CachingHostAllocator.h>

#include <bit>

#include "memory.h"

namespace sim {

enum Error { kSuccess = 0, kInvalidValue = 1, kOutOfMemory = 2, kAlreadyRegistered = 712, kNotRegistered = 713 };

// As CUDA's runtime, which keeps a thread's last error until cudaGetLastError. torch calls that after each launch.
inline thread_local Error last_error = kSuccess;

[[noreturn]] inline void raise(Error error) {
  const char* text = error == kOutOfMemory         ? "out of memory"
                     : error == kAlreadyRegistered ? "part or all of the requested memory range is already mapped"
                     : error == kNotRegistered     ? "pointer does not correspond to a registered memory region"
                                                   : "invalid argument";
  last_error = kSuccess;
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, error, c10::str("sim error: ", text));
}

struct PinnedMemory final : at::HostAllocator {
  std::map<const char*, size_t> ranges;
  int64_t registered = 0, allocated = 0;
  int64_t limit = INT64_MAX;
  bool limits_allocator = false;

  bool overlaps(const void* data, size_t nbytes) const {
    auto* begin = static_cast<const char*>(data);
    auto after = ranges.lower_bound(begin + nbytes);
    return after != ranges.begin() && begin < std::prev(after)->first + std::prev(after)->second;
  }
  bool has_room(int64_t nbytes) const { return nbytes <= limit - registered - (limits_allocator ? allocated : 0); }

  Error register_range(const char* data, size_t nbytes) {
    Lock lock;
    if (!data || !nbytes) return last_error = kInvalidValue;
    if (overlaps(data, nbytes)) return last_error = kAlreadyRegistered;
    if (!has_room(nbytes)) return last_error = kOutOfMemory;
    ranges[data] = nbytes;
    registered += nbytes;
    return kSuccess;
  }

  Error unregister_range(char* data) {
    Lock lock;
    auto range = ranges.extract(data);
    if (!range) return last_error = kNotRegistered;
    registered -= range.mapped();
    // The caller may unmap the range next, so nothing may touch it later.
    Span span{data, data + range.mapped(), true};
    for (Copy& copy : timeline.copies) copy.watch_source &= !copy.conflicts(span);
    timeline.settle(span);
    timeline.pinned_history.forget(span);
    timeline.retire([&](const Copy& copy) { return copy.conflicts(span); });
    return kSuccess;
  }

  static void free_range(void* data);

  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes == 0) return {nullptr, c10::Device(c10::kCPU)};
    Lock lock;
    if (limits_allocator && !has_room(std::bit_ceil(nbytes))) raise(kOutOfMemory);
    char* data = poisoned(nbytes);
    ranges[data] = nbytes;
    allocated += std::bit_ceil(nbytes);
    return {data, data, &free_range, c10::Device(c10::kCPU)};
  }
  // Nothing is cached, and an unfinished copy holds on to its host tensor.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
};

inline PinnedMemory& pinned_memory = *new PinnedMemory;

inline void PinnedMemory::free_range(void* data) {
  Lock lock;
  auto* begin = static_cast<char*>(data);
  if (auto range = pinned_memory.ranges.extract(begin)) {
    pinned_memory.allocated -= std::bit_ceil(range.mapped());
    timeline.pinned_history.forget({begin, begin + range.mapped()});
  }
  release(data);
}

}  // namespace sim
