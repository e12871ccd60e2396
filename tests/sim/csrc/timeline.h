// What has been issued on which stream, what is ordered after what, and which copies have yet to run.
//
// Kernels run at once. A non-blocking copy runs as late as it legally can: when the host waits for it, or when later
// work needs the same bytes. Each stream has a vector clock, and two accesses to the same bytes that no wait orders
// raise an error, whichever of them would have come first on real hardware.
#pragma once
#include <array>
#include <cstring>
#include <list>
#include <mutex>

#include "history.h"
#include "ledger.h"

extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* state);
}

namespace sim {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 2;
constexpr int kStreamsPerDevice = 33;  // The default stream and, as on CUDA, a pool of 32.
constexpr int kPoison = 0xFF;          // NaN in every floating-point type.

// A lane numbers a stream across all devices.
using Clock = std::array<uint64_t, kDevices * kStreamsPerDevice>;
inline int lane_of(c10::Stream stream) { return stream.device_index() * kStreamsPerDevice + stream.id(); }
inline std::string describe(int lane) {
  return c10::str("stream ", lane % kStreamsPerDevice, " of sim:", lane / kStreamsPerDevice);
}
inline void join(Clock& into, const Clock& other) {
  for (size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], other[i]);
}

// Runs CPU kernels out of sight of autograd, autocast and dispatch modes.
struct PlainDispatch : c10::impl::ForceDispatchKeyGuard {
  PlainDispatch()
      : ForceDispatchKeyGuard(c10::default_included_set,
                              c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView) {}
};

struct Copy {
  at::Tensor source, target;  // CPU views of the bytes.
  Span from, to;
  int lane;
  uint64_t tick;
  std::array<std::shared_ptr<void>, 2> owners;
  bool watch_source;  // The host must leave a pinned source alone until it has waited for the copy.
  bool done = false;
  size_t source_hash = 0;

  bool conflicts(const Span& span) const { return from.conflicts(span) || to.conflicts(span); }
  void run() {
    PlainDispatch plain;
    target.copy_(source);
    if (watch_source) source_hash = from.hash();
    done = true;
  }
};

struct Timeline {
  std::mutex mutex;
  std::array<Clock, kDevices * kStreamsPerDevice> clocks{};
  Clock host{};             // What the host has waited for.
  std::list<Copy> copies;   // Those that the host has not waited for, in the order of issue.
  std::list<Copy> retired;  // Dropped by Lock.
  History pinned_history;
  int tracers = 0;
  std::string log;

  bool ordered(int earlier, uint64_t tick, int lane) const {
    return tick <= std::max(host[earlier], clocks[lane][earlier]);
  }
  uint64_t advance(int lane) { return ++clocks[lane][lane]; }

  void trace(const char* kind, std::string_view name, int lane, size_t nbytes = 0, bool blocking = false) {
    if (!tracers) return;
    log += c10::str(kind, " ", name, " ", lane / kStreamsPerDevice, " ", lane % kStreamsPerDevice, " ", nbytes, " ",
                    blocking, "\n");
  }

  void note(History& history, const Span& span, int lane, uint64_t tick, const char* what) {
    history.visit(span, [&](const Access& old) {
      TORCH_CHECK(!(old.write || span.write) || ordered(old.lane, old.tick, lane), "Missing wait: ", what,
                  span.write ? " writes" : " reads", " memory on ", describe(lane), " without waiting for ", old.what,
                  old.write ? ", which writes" : ", which reads", " it on ", describe(old.lane), ".");
    });
    history.add(span, {span.write, lane, tick, what});
  }

  // Runs the copies that an access to `span` depends on, and those that they depend on.
  void settle(const Span& span) {
    if (copies.empty()) return;
    std::vector<Span> spans{span};
    std::vector<Copy*> needed;
    for (auto copy = copies.rbegin(); copy != copies.rend(); ++copy) {
      if (copy->done || std::ranges::none_of(spans, [&](auto& s) { return copy->conflicts(s); })) continue;
      needed.push_back(&*copy);
      spans.insert(spans.end(), {copy->from, copy->to});
    }
    for (auto copy = needed.rbegin(); copy != needed.rend(); ++copy) (*copy)->run();
  }

  bool busy(const Clock& clock) const {
    return std::ranges::any_of(copies, [&](auto& copy) { return copy.tick <= clock[copy.lane]; });
  }

  template <class F>
  void retire(const F& finished) {
    for (auto next = copies.begin(); next != copies.end();) {
      auto copy = next++;
      if (finished(*copy)) retired.splice(retired.end(), copies, copy);
    }
  }

  void host_waits(const Clock& clock) {
    join(host, clock);
    bool overwritten = false;
    retire([&](Copy& copy) {
      if (copy.tick > host[copy.lane]) return false;
      if (copy.done) {
        overwritten |= copy.watch_source && copy.source_hash != copy.from.hash();
      } else {
        copy.watch_source = false;
        copy.run();
      }
      return true;
    });
    TORCH_CHECK(!overwritten, "Missing wait: the host changed pinned memory before waiting for a copy that reads it.");
  }

  void synchronize_stream(int lane) {
    trace("sync", "stream", lane, 0, true);
    ledger.add(kSyncStream, lane);
    host_waits(clocks[lane]);
  }

  void synchronize_device(int device) {
    int first = device * kStreamsPerDevice;
    Clock all{};
    for (int lane = first; lane < first + kStreamsPerDevice; ++lane) join(all, clocks[lane]);
    trace("sync", "device", first, 0, true);
    ledger.add(kSyncDevice, first);
    host_waits(all);
  }

  // Without a clock, work is slow but not stuck: the first polls find it running, and a polling loop ends.
  bool poll(const Clock& clock, int& polls) {
    if (busy(clock) && ++polls < 3) return false;
    polls = 0;
    host_waits(clock);
    return true;
  }
};

inline Timeline& timeline = *new Timeline;  // Never destroyed: tensors outlive static destructors.

// Guards all of the simulator's state. Finished copies are dropped after unlocking, because freeing a host tensor
// can take the GIL, whose holder may be waiting for this lock.
struct Lock : Untimed {
  // Even a new reference to a tensor can take the GIL, so nobody waits for this lock while holding that.
  Lock() {
    while (!timeline.mutex.try_lock()) {
      if (!PyGILState_Check()) {
        timeline.mutex.lock();
        return;
      }
      void* state = PyEval_SaveThread();
      timeline.mutex.lock();
      timeline.mutex.unlock();
      PyEval_RestoreThread(state);
    }
  }
  ~Lock() {
    std::list<Copy> finished;
    finished.swap(timeline.retired);
    timeline.mutex.unlock();
  }
};

}  // namespace sim
