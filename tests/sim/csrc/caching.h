// The rules of CUDA's caching allocator (c10/cuda/CUDACachingAllocator.cpp) with its default settings.
//
// It hands out addresses and keeps count. No memory lies behind them, so they can be those of a far larger model.
#pragma once
#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>

namespace sim {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kGranule = 512;
constexpr int64_t kLargestSmall = kMiB;
constexpr int64_t kSmallSegment = 2 * kMiB;
constexpr int64_t kSharedSegment = 20 * kMiB;  // Holds the large blocks under kOwnSegmentFrom.
constexpr int64_t kOwnSegmentFrom = 10 * kMiB;
constexpr int64_t kAddressSpace = int64_t(1) << 44;  // Of one expandable segment.

inline int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

class CachingAllocator {
  enum State { kUsed, kFree, kUnmapped };
  struct Pool {
    bool small;
    std::set<std::pair<int64_t, int64_t>> free;  // Size, then address: the order of a best fit.
    std::optional<int64_t> expandable;           // The address of its segment.
    int64_t page() const { return small ? kSmallSegment : kSharedSegment; }
  };
  struct Range {
    int64_t size, segment;
    Pool* pool;
    State state;
  };
  using Ranges = std::map<int64_t, Range>;
  using It = Ranges::iterator;

  bool expandable;
  std::map<std::pair<int, bool>, Pool> pools;
  Ranges ranges;
  int64_t next_segment = 0;

  std::optional<It> after(It range) {
    It next = std::next(range);
    if (next == ranges.end() || next->second.segment != range->second.segment) return {};
    return next;
  }
  std::optional<It> before(It range) {
    if (range->first == range->second.segment) return {};
    return std::prev(range);
  }

  void change(It range, int64_t size, State state) {
    Range& now = range->second;
    if (now.state == kFree) now.pool->free.erase({now.size, range->first});
    now.size = size;
    now.state = state;
    if (state == kFree) now.pool->free.insert({size, range->first});
  }

  // Returns the second part.
  It split(It range, int64_t size) {
    Range whole = range->second;
    It rest = ranges.emplace(range->first + size, Range{0, whole.segment, whole.pool, kUsed}).first;
    change(rest, whole.size - size, whole.state);
    change(range, size, whole.state);
    return rest;
  }

  // Returns the range that it became part of.
  It merge_as(It range, State state) {
    auto absorb = [&](It first, It second) {
      change(first, first->second.size + second->second.size, state);
      change(second, 0, kUsed);
      ranges.erase(second);
      return first;
    };
    change(range, range->second.size, state);
    if (auto next = after(range); next && (*next)->second.state == state) absorb(range, *next);
    if (auto last = before(range); last && (*last)->second.state == state) return absorb(*last, range);
    return range;
  }

  It add_segment(Pool& pool, int64_t size, State state) {
    It range = ranges.emplace(next_segment, Range{size, next_segment, &pool, kUsed}).first;
    next_segment += size;
    return merge_as(range, state);
  }

  std::optional<It> best_fit(Pool& pool, int64_t size) {
    // A range that can grow counts as the size that it can grow to, so that it is used last.
    auto reach = [&](auto entry) {
      auto next = after(ranges.find(entry->second));
      return entry->first + (next && (*next)->second.state == kUnmapped ? (*next)->second.size : 0);
    };
    auto fit = pool.free.lower_bound({size, 0});
    if (fit == pool.free.end()) return {};
    while (expandable && std::next(fit) != pool.free.end() && reach(std::next(fit)) < reach(fit)) ++fit;
    return ranges.find(fit->second);
  }

  std::optional<It> new_segment(Pool& pool, int64_t size, int64_t limit) {
    int64_t segment = size < kOwnSegmentFrom ? pool.page() : round_up(size, 2 * kMiB);
    if (reserved + segment > limit) return {};
    reserved += segment;
    return add_segment(pool, segment, kFree);
  }

  // Maps pages at the lowest address where free and unmapped ranges together are long enough.
  std::optional<It> expand(Pool& pool, int64_t size, int64_t limit) {
    if (!pool.expandable) pool.expandable = add_segment(pool, kAddressSpace, kUnmapped)->first;
    int64_t start = *pool.expandable;
    for (It range = ranges.find(start); range->first < start + size; ++range) {
      if (range->second.state == kUsed) start = range->first + range->second.size;
      if (!after(range)) break;
    }
    int64_t end = *pool.expandable + round_up(start + size - *pool.expandable, pool.page()), missing = 0;
    for (It range = ranges.find(start); range != ranges.end() && range->first < end; ++range) {
      if (range->second.state == kUnmapped) missing += std::min(range->second.size, end - range->first);
    }
    if (reserved + missing > limit) return {};
    reserved += missing;
    for (It range = ranges.find(start); range != ranges.end() && range->first < end; ++range) {
      if (range->second.state != kUnmapped) continue;
      if (range->first + range->second.size > end) split(range, end - range->first);
      range = merge_as(range, kFree);
    }
    return ranges.find(start);
  }

  // Returns the last range that it looked at.
  It unmap_whole_pages(It range) {
    auto [size, segment, pool, state] = range->second;
    int64_t begin = segment + round_up(range->first - segment, pool->page());
    int64_t end = segment + (range->first + size - segment) / pool->page() * pool->page();
    if (begin >= end) return range;
    if (end < range->first + size) split(range, end - range->first);
    if (begin > range->first) range = split(range, begin - range->first);
    reserved -= end - begin;
    return merge_as(range, kUnmapped);
  }

 public:
  int64_t reserved = 0;

  explicit CachingAllocator(bool expandable) : expandable(expandable) {}

  struct Allocation {
    int64_t address, size;
    bool overlaps(const Allocation& o) const { return address < o.address + o.size && o.address < address + size; }
  };

  // Fails where more than `limit` would be reserved.
  std::optional<Allocation> allocate(int lane, int64_t nbytes, int64_t limit) {
    int64_t size = round_up(nbytes, kGranule);
    bool small = size <= kLargestSmall;
    Pool& pool = pools.try_emplace({lane, small}, Pool{small}).first->second;
    auto found = best_fit(pool, size);
    if (!found) found = expandable ? expand(pool, size, limit) : new_segment(pool, size, limit);
    if (!found) return {};
    It range = *found;
    int64_t spare = range->second.size - size;
    if (small || expandable ? spare >= kGranule : spare > kLargestSmall) split(range, size);
    change(range, range->second.size, kUsed);
    return Allocation{range->first, range->second.size};
  }

  void free(const Allocation& allocation) { merge_as(ranges.find(allocation.address), kFree); }

  // Gives back the segments that are wholly free, or of an expandable one the pages.
  void release() {
    for (It range = ranges.begin(); range != ranges.end();) {
      if (range->second.state != kFree) {
        ++range;
      } else if (expandable) {
        range = std::next(unmap_whole_pages(range));
      } else if (before(range) || after(range)) {
        ++range;
      } else {
        reserved -= range->second.size;
        change(range, 0, kUsed);
        range = ranges.erase(range);
      }
    }
  }
};

}  // namespace sim
