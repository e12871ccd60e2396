// What each thread issues and how much CPU time it spends in between, for clock.py to put on a time line.
#pragma once
#include <time.h>

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

namespace sim {

// The same order as `_Kind` in clock.py.
enum Kind : int32_t {
  kLap,
  kKernel,
  kUpload,
  kDownload,
  kPageableUpload,
  kPageableDownload,
  kRecord,
  kWait,
  kSyncEvent,
  kSyncStream,
  kSyncDevice,
  kArithmetic
};

struct Entry {
  Kind kind;
  int32_t lane;
  int64_t number;  // Of the event, or of the threads that do the arithmetic.
  double bytes, flops;
  double cpu;   // Seconds since the thread's last entry.
  int64_t job;  // 0 on the training thread and autograd's.
};

struct ThreadClock {
  int64_t job = 0, threads = 0;
  int epoch = 0, untimed = 0;
  double since = 0, spent = 0;
};
inline thread_local ThreadClock this_thread;

struct Ledger {
  std::atomic<bool> on = false;
  int epoch = 0;
  std::atomic<int64_t> events = 0;
  bool (*is_over)(int lane, int64_t event) = nullptr;  // Event 0 asks about the whole stream.
  std::mutex mutex;
  std::vector<Entry> entries;

  static double cpu_time() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
  }

  void pause() {
    if (this_thread.untimed++ || !on) return;
    if (this_thread.epoch == epoch) this_thread.spent += cpu_time() - this_thread.since;
  }
  void resume() {
    if (--this_thread.untimed || !on) return;
    if (std::exchange(this_thread.epoch, epoch) != epoch) this_thread.spent = 0;
    this_thread.since = cpu_time();
  }

  void add(Kind kind, int lane, int64_t number = 0, double bytes = 0, double flops = 0) {
    if (!on) return;
    std::lock_guard guard(mutex);
    double cpu = this_thread.epoch == epoch ? std::exchange(this_thread.spent, 0) : 0;
    entries.push_back({kind, lane, number, bytes, flops, cpu, this_thread.job});
  }
};

inline Ledger& ledger = *new Ledger;

// Keeps the simulator's own work out of the thread's time.
struct Untimed {
  Untimed() { ledger.pause(); }
  ~Untimed() { ledger.resume(); }
};

}  // namespace sim
