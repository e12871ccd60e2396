// Device memory.
#pragma once
#include <c10/core/CachingDeviceAllocator.h>

#include "caching.h"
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

using Allocation = CachingAllocator::Allocation;

struct Block {
  std::shared_ptr<char> bytes;  // Shared with unfinished copies, so that an early free can't crash.
  int64_t size;
  int lane;
  std::optional<Allocation> cached;
  History history;
  std::vector<int> recorded_lanes;
  Span whole() const { return {bytes.get(), bytes.get() + size, true}; }
};

// One device's counts. With the caching allocator on, a byte stands for `scale` of that allocator's.
class Usage {
  struct Deferred {
    Allocation allocation;
    std::vector<std::pair<int, uint64_t>> uses;  // Lane and tick.
  };
  std::optional<CachingAllocator> cache;
  int64_t scale = 1;
  int64_t uncached = 0, cached = 0;
  std::vector<Deferred> deferred;  // Freed after record_stream.

  int64_t unscaled(int64_t nbytes) const { return round_up(nbytes, scale) / scale; }

  // The host may be any distance ahead, so a use counts as over only once the host has waited for it.
  void free_deferred() {
    std::erase_if(deferred, [&](const Deferred& entry) {
      bool over = std::ranges::all_of(entry.uses, [](auto& use) { return use.second <= timeline.host[use.first]; });
      if (over) cache->free(entry.allocation);
      return over;
    });
  }

  // Without the caching allocator memory never fragments, but still stays reserved until the cache is emptied.
  int64_t high_water = 0;

  void recount() {
    int64_t held = cached;
    for (const Deferred& entry : deferred) held += entry.allocation.size;
    auto set = [](c10::CachingAllocator::Stat& stat, int64_t now) {
      now > stat.current ? stat.increase(now - stat.current) : stat.decrease(stat.current - now);
    };
    set(stats.allocated_bytes[0], uncached + unscaled(cached));
    set(stats.active_bytes[0], uncached + unscaled(held));
    high_water = cache ? uncached : std::max(high_water, uncached);
    set(stats.reserved_bytes[0], high_water + unscaled(cache ? cache->reserved : 0));
    peak = std::max(peak, allocated());
    peak_reserved = std::max(peak_reserved, reserved());
  }

 public:
  int64_t capacity = int64_t(16) << 30;
  int64_t peak = 0, peak_reserved = 0;  // Reset by tests alone.
  c10::CachingDeviceAllocator::DeviceStats stats;

  // `held` is the size of the blocks that are alive, which stay outside the cache.
  explicit Usage(int64_t held = 0) : uncached(held) { recount(); }

  void use_cache(int64_t factor, bool expandable) {
    cache.emplace(expandable);
    scale = factor;
  }
  int64_t allocated() const { return stats.allocated_bytes[0].current; }
  int64_t reserved() const { return stats.reserved_bytes[0].current; }

  bool take(Block& block, int64_t nbytes) {
    if (cache) {
      auto attempt = [&] { return cache->allocate(block.lane, nbytes * scale, (capacity - uncached) * scale); };
      free_deferred();
      if (!(block.cached = attempt())) {
        ++stats.num_alloc_retries;
        empty_cache(block.lane / kStreamsPerDevice);
        block.cached = attempt();
      }
    }
    if (cache ? !block.cached : block.size > capacity - uncached) return ++stats.num_ooms, false;
    block.cached ? cached += block.cached->size : uncached += block.size;
    recount();
    return true;
  }

  void give_back(const Block& block) {
    block.cached ? cached -= block.cached->size : uncached -= block.size;
    if (block.cached) {
      Deferred entry{*block.cached};
      for (int lane : block.recorded_lanes) entry.uses.emplace_back(lane, timeline.clocks[lane][lane]);
      entry.uses.empty() ? cache->free(entry.allocation) : deferred.push_back(std::move(entry));
    }
    recount();
  }

  // It waits for the uses of deferred blocks, and cudaFree waits for the whole device.
  void empty_cache(int device) {
    high_water = 0;
    if (!cache) return recount();
    int64_t before = cache->reserved;
    cache->release();
    if (cache->reserved < before || !deferred.empty()) timeline.synchronize_device(device);
    for (const Deferred& entry : std::exchange(deferred, {})) cache->free(entry.allocation);
    cache->release();
    recount();
  }
};

struct DeviceMemory final : c10::DeviceAllocator {
  // CUDA hands a freed block straight back to the stream that allocated it, even if another stream still uses it.
  // So the next block there inherits the accesses that the lane had not waited for. Without the caching allocator,
  // that is the next one of the same size.
  struct Hazard {
    int lane;
    int64_t size;
    std::optional<Allocation> cached;
    Access access;
  };
  std::vector<Hazard> hazards;
  std::map<const char*, Block*> blocks;
  Usage usage[kDevices];

  static void free_block(void* context);

  // By address, since a slice of a storage has a context of its own.
  Block* find(const void* data) const {
    auto after = blocks.upper_bound(static_cast<const char*>(data));
    if (after == blocks.begin()) return nullptr;
    Block* block = std::prev(after)->second;
    return data < block->whole().end ? block : nullptr;
  }

  void restart(int device) {
    int64_t held = 0;
    for (auto& [data, block] : blocks) {
      if (block->lane / kStreamsPerDevice != device) continue;
      block->cached.reset();
      held += block->size;
    }
    usage[device] = Usage(held);
  }

  c10::DataPtr allocate(size_t nbytes) override {
    c10::Device device(kType, current_device);
    if (nbytes == 0) return {nullptr, device};
    Lock lock;
    int lane = current_lane(current_device);
    auto block = std::make_unique<Block>(nullptr, round_up(nbytes, kGranule), lane);
    Usage& use = usage[current_device];
    TORCH_CHECK_WITH(OutOfMemoryError, use.take(*block, nbytes), "sim out of memory. Tried to allocate ", block->size,
                     " bytes on ", device, ", where ", use.allocated(), " of ", use.capacity, " are in use and ",
                     use.reserved(), " reserved.");
    char* data = poisoned(block->size);
    block->bytes = {data, release};
    blocks[data] = block.get();

    std::vector<Access> earlier;
    std::erase_if(hazards, [&](const Hazard& old) {
      if (timeline.ordered(old.access.lane, old.access.tick, old.lane)) return true;
      bool cached = old.cached && block->cached;
      bool reused = old.lane == lane && (cached ? old.cached->overlaps(*block->cached) : old.size == block->size);
      if (reused) earlier.push_back(old.access);
      return reused && !cached;
    });
    earlier.push_back({true, lane, timeline.clocks[lane][lane], "earlier work on this newly allocated memory"});
    block->history.assign(block->whole(), std::move(earlier));
    return {data, block.release(), &free_block, device};
  }

  void free(Block& block) {
    Lock lock;
    blocks.erase(block.bytes.get());
    usage[block.lane / kStreamsPerDevice].give_back(block);
    auto safe = [&](const auto& use) {
      return timeline.ordered(use.lane, use.tick, block.lane) || std::ranges::count(block.recorded_lanes, use.lane);
    };
    bool needed = false, too_early = false;
    for (const Copy& copy : timeline.copies) {
      if (!copy.done && copy.conflicts(block.whole())) (safe(copy) ? needed : too_early) = true;
    }
    if (too_early || !needed) std::memset(block.bytes.get(), kPoison, block.size);
    if (too_early) return;
    block.history.visit(block.whole(), [&](const Access& use) {
      if (safe(use)) return;
      Access access{true, use.lane, use.tick, "a use of memory freed too early"};
      hazards.push_back({block.lane, block.size, block.cached, access});
    });
  }

  // As on CUDA, this silently does nothing for a slice of a storage.
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    Lock lock;
    Block* block = pointer.cast_context<Block>(&free_block);
    if (block && block->lane != lane_of(stream)) block->recorded_lanes.push_back(lane_of(stream));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Lock lock;
    return usage[resolve(device)].stats;
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    Lock lock;
    auto& stats = usage[resolve(device)].stats;
    for (auto* bytes : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes}) (*bytes)[0].reset_peak();
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    Lock lock;
    auto& stats = usage[resolve(device)].stats;
    for (auto* bytes : {&stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes}) {
      (*bytes)[0].reset_accumulated();
    }
    stats.num_alloc_retries = stats.num_ooms = 0;
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    Lock lock;
    const Usage& use = usage[resolve(device)];
    return {std::max<int64_t>(use.capacity - use.reserved(), 0), use.capacity};
  }
  void emptyCache(c10::MempoolId_t) override {
    Lock lock;
    for (int device = 0; device < kDevices; ++device) usage[device].empty_cache(device);
  }
  bool initialized() override { return true; }
  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
};

inline DeviceMemory& device_memory = *new DeviceMemory;

inline void DeviceMemory::free_block(void* context) {
  Untimed untimed;
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  device_memory.free(*block);
}

}  // namespace sim
