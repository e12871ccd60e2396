// Device memory and pinned host memory.
#pragma once
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <map>

#include "timeline.h"

namespace sim {

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[kDevices] = {};

inline c10::DeviceIndex resolve(c10::DeviceIndex index) {
  TORCH_CHECK(index < kDevices, "Invalid device ordinal ", int(index), ": there are ", kDevices, " sim devices.");
  return index < 0 ? current_device : index;
}
inline int current_lane(int device) { return device * kStreamsPerDevice + current_streams[device]; }

inline char* poisoned(size_t nbytes) {
  void* data = ::operator new(nbytes, std::align_val_t(512));
  return static_cast<char*>(std::memset(data, kPoison, nbytes));
}
inline void release(void* data) { ::operator delete(data, std::align_val_t(512)); }

struct Block {
  std::shared_ptr<char> bytes;  // Shared with unfinished copies, so that an early free can't crash.
  size_t size;
  int lane;
  History history;
  std::vector<int> recorded_lanes;
};

struct Usage {
  int64_t capacity = int64_t(16) << 30;
  int64_t allocated = 0;
  int64_t peak = 0;       // Reset through torch.
  int64_t true_peak = 0;  // Reset by tests alone.
};

struct DeviceMemory final : c10::DeviceAllocator {
  Usage usage[kDevices];
  // CUDA hands a freed block straight back to the stream that allocated it, even if another stream still uses it.
  // So the next block of that lane and size inherits the accesses that the lane had not waited for.
  std::map<std::pair<int, size_t>, History> inherited;

  static Block* block_of(const c10::DataPtr& pointer) { return pointer.cast_context<Block>(&free_block); }
  static void free_block(void* context);

  c10::DataPtr allocate(size_t nbytes) override {
    c10::Device device(kType, current_device);
    if (nbytes == 0) return {nullptr, device};
    int64_t size = (nbytes + 511) / 512 * 512;
    Lock lock;
    Usage& use = usage[current_device];
    TORCH_CHECK_WITH(OutOfMemoryError, size <= use.capacity - use.allocated, "sim out of memory. Tried to allocate ",
                     size, " bytes on ", device, ", where ", use.allocated, " of ", use.capacity, " are in use.");
    char* data = poisoned(size);
    use.allocated += size;
    use.peak = std::max(use.peak, use.allocated);
    use.true_peak = std::max(use.true_peak, use.allocated);

    int lane = current_lane(current_device);
    auto* block = new Block{{data, release}, size_t(size), lane, {}, {}};
    if (auto node = inherited.extract({lane, size})) block->history = std::move(node.mapped());
    block->history.push_back({{}, lane, timeline.clocks[lane][lane], "earlier work on this newly allocated memory"});
    for (Access& access : block->history) access.span = {data, data + size, true};
    return {data, block, &free_block, device};
  }

  void free(Block& block) {
    Lock lock;
    usage[block.lane / kStreamsPerDevice].allocated -= block.size;
    auto safe = [&](const auto& use) {
      return timeline.ordered(use.lane, use.tick, block.lane) || std::ranges::count(block.recorded_lanes, use.lane);
    };
    Span whole{block.bytes.get(), block.bytes.get() + block.size, true};
    bool needed = false, too_early = false;
    for (const Copy& copy : timeline.copies) {
      if (!copy.done && copy.conflicts(whole)) (safe(copy) ? needed : too_early) = true;
    }
    if (too_early || !needed) std::memset(whole.begin, kPoison, block.size);
    if (too_early) return;
    for (const Access& access : block.history) {
      if (safe(access)) continue;
      inherited[{block.lane, block.size}].push_back({{}, access.lane, access.tick, "a use of memory freed too early"});
    }
  }

  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    Lock lock;
    if (Block* block = block_of(pointer)) block->recorded_lanes.push_back(lane_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Lock lock;
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* bytes : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes}) {
      (*bytes)[0].current = usage[resolve(device)].allocated;
      (*bytes)[0].peak = usage[resolve(device)].peak;
    }
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    Lock lock;
    usage[resolve(device)].peak = usage[resolve(device)].allocated;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    Lock lock;
    const Usage& use = usage[resolve(device)];
    return {std::max<int64_t>(use.capacity - use.allocated, 0), use.capacity};
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
};

inline DeviceMemory& device_memory = *new DeviceMemory;

inline void DeviceMemory::free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  device_memory.free(*block);
}

struct PinnedMemory final : at::HostAllocator {
  std::map<const char*, size_t> ranges;

  bool overlaps(const void* data, size_t nbytes) const {
    auto* begin = static_cast<const char*>(data);
    auto after = ranges.lower_bound(begin + nbytes);
    return after != ranges.begin() && begin < std::prev(after)->first + std::prev(after)->second;
  }
  static void free_range(void* data);

  c10::DataPtr allocate(size_t nbytes) override {
    if (nbytes == 0) return {nullptr, c10::Device(c10::kCPU)};
    char* data = poisoned(nbytes);
    Lock lock;
    ranges[data] = nbytes;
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
  pinned_memory.ranges.erase(static_cast<char*>(data));
  release(data);
}

}  // namespace sim
