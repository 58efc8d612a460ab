// The process's one pool of threads.
#pragma once

#include <mutex>

#include "kernels.h"

namespace inferry {

constexpr Index kMaxThreads = 256;

class Pool;

// A turn on the pool, with up to `threads` threads, the caller's among them. Teams take turns: the
// constructor waits until the pool is free.
class Team {
 public:
  explicit Team(Index threads);
  // Never waits: if the pool is busy, the caller works alone.
  Team(Index threads, std::try_to_lock_t);

  Index size() const { return threads_; }

  // Calls body(task, thread) for each task below `count`, and returns when all have finished.
  // Thread t starts at task `first_task(count, t)` and goes up, so that it reads memory in order;
  // when it has finished its share it takes from the ends of the others'. The body must not throw.
  template <class Body>
  void for_each(Index count, const Body& body) {
    if (count <= 1 || threads_ == 1) {
      for (Index task = 0; task < count; ++task) body(task, 0);
      return;
    }
    run(count, &body, [](const void* context, Index task, Index thread) {
      (*static_cast<const Body*>(context))(task, thread);
    });
  }

  Index first_task(Index count, Index thread) const { return ceil_div(count * thread, threads_); }

  using Call = void (*)(const void* context, Index task, Index thread);

 private:
  void gather(Index threads);
  void run(Index count, const void* context, Call call);

  Pool& pool_;
  std::unique_lock<std::mutex> turn_;
  Index threads_ = 1;
};

}  // namespace inferry
