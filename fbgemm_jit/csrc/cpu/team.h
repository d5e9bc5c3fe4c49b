// Runs tasks on torch's threads, whose entry points runtime/threads.py supplies.
#pragma once

#include "common/platform.h"

namespace fj::cpu {

inline int bit_width(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

struct Team {
  static constexpr int64_t kMaxSize = 256;
  // Waking a thread costs about as much as moving this many numbers.
  static constexpr int64_t kWorkPerThread = 1 << 16;

  int64_t size;
  int32_t (*torch_parallel_for)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*),
                                void*);
  void (*openmp_parallel)(void (*)(void*), void*, unsigned, unsigned);

  static Team alone() { return {1, nullptr, nullptr}; }

  // As many of the threads as `work`, counted in numbers moved, can keep busy.
  Team for_work(int64_t work) const {
    if (!torch_parallel_for && !openmp_parallel) return alone();
    const int64_t useful = lesser(lesser(size, kMaxSize), work / kWorkPerThread);
    return {greater(useful, 1), torch_parallel_for, openmp_parallel};
  }

  // Enough tasks for a thread that falls behind to be relieved.
  int64_t task_count() const { return size == 1 ? 1 : 16 * size; }

  // Calls task(i, worker) for each i below count. No two threads have the same worker, which is
  // below `size`.
  template <class Task>
  void run(int64_t count, const Task& task) const {
    run_erased(count, &task, [](const void* erased, int64_t i, int64_t worker) {
      (*static_cast<const Task*>(erased))(i, worker);
    });
  }

  // Calls task(begin, end, worker) on ranges that together cover [0, count).
  template <class Task>
  void split(int64_t count, const Task& task) const {
    const int64_t tasks = lesser(count, task_count());
    run(tasks, [&](int64_t i, int64_t worker) {
      task(count * i / tasks, count * (i + 1) / tasks, worker);
    });
  }

 private:
  using Erased = void (*)(const void*, int64_t, int64_t);

  // A worker has a share of neighbouring tasks, which tend to touch the same table. When that is
  // done, it helps with the others' shares.
  struct Job {
    struct alignas(64) Share {
      int64_t next, end;
    };
    const void* task;
    Erased call;
    int64_t workers, arrived;
    Share shares[kMaxSize];

    static void work(void* erased) {
      Job& job = *static_cast<Job*>(erased);
      const int64_t worker = __atomic_fetch_add(&job.arrived, 1, __ATOMIC_RELAXED);
      if (worker >= job.workers) return;
      for (int64_t turn = 0; turn < job.workers; ++turn) {
        Share& share = job.shares[(worker + turn) % job.workers];
        for (int64_t i; (i = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED)) < share.end;) {
          job.call(job.task, i, worker);
        }
      }
    }
  };

  __attribute__((noinline)) void run_erased(int64_t count, const void* task, Erased call) const {
    const int64_t workers = lesser(size, count);
    if (workers <= 1) {
      for (int64_t i = 0; i < count; ++i) call(task, i, 0);
      return;
    }
    Job job;
    job.task = task, job.call = call, job.workers = workers, job.arrived = 0;
    for (int64_t w = 0; w < workers; ++w) {
      job.shares[w] = {count * w / workers, count * (w + 1) / workers};
    }
    if (torch_parallel_for) {
      torch_parallel_for(0, workers, 1, [](int64_t, int64_t, void* job) { Job::work(job); }, &job);
    } else {
      openmp_parallel(Job::work, &job, 0, 0);
    }
  }
};

// Set by any thread, and read once they have all finished.
struct Flag {
  bool raised = false;
  void raise() { __atomic_store_n(&raised, true, __ATOMIC_RELAXED); }
};

}  // namespace fj::cpu
