// A job is over when its tasks are, whichever threads did them. No one waits for a thread to
// arrive, so a thread that the server or another process has displaced holds up one task at most.
#include "pool.h"

#include <pthread.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <stdexcept>
#include <thread>

namespace inferry {
namespace {

using namespace std::chrono_literals;

struct Patience {
  std::chrono::microseconds spin;
  bool yields;
};
// A worker spins across the gap between two steps. It keeps offering its core meanwhile, so that
// whoever else wants it gets it now, rather than in the middle of a task.
constexpr Patience kWorker{600us, true};
// The caller waits only for tasks under way. When one is late, its thread has lost its core, and
// going to sleep offers it this one.
constexpr Patience kCaller{100us, false};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// A place to wait for a condition on atomics: by spinning at first, then asleep.
class Bell {
 public:
  template <class Condition>
  void wait(Patience patience, Condition holds) {
    if (holds()) return;
    const auto deadline = std::chrono::steady_clock::now() + patience.spin;
    do {
      for (int i = 0; i < 16; ++i) {
        relax();
        if (holds()) return;
      }
      if (patience.yields) std::this_thread::yield();
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    rung_.wait(lock, holds);
    --sleepers_;
  }

  // Call after making the condition true, with a sequentially consistent write.
  void ring() {
    if (sleepers_ == 0) return;
    {
      std::lock_guard lock(mutex_);
    }  // a sleeper that has been counted is now really waiting
    rung_.notify_all();
  }

 private:
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable rung_;
};

// One thread's unclaimed tasks. The team's size is part of the word, so that a claim is valid
// whichever job it lands in: a thread may be arbitrarily late.
struct Share {
  std::uint64_t begin : 26, end : 26, threads : 12;
};
constexpr Index kMaxTasks = (1 << 26) - 1;

}  // namespace

class Pool {
 public:
  static Pool& instance() {
    // Never destroyed, since its threads outlive main. A forked child has none of them.
    static Pool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
      return new Pool;
    }();
    return *pool;
  }

  void grow(Index threads) {
    for (; threads_ < threads; ++threads_) std::thread(&Pool::serve, this, threads_).detach();
  }

  void run(const Team& team, Index count, const void* context, Team::Call call) {
    context_ = context, call_ = call;
    unfinished_.store(count, std::memory_order_relaxed);
    for (Index t = team.size() - 1; t >= 0; --t) {
      seats_[t].share =
          Share{std::uint64_t(team.first_task(count, t)),
                std::uint64_t(team.first_task(count, t + 1)), std::uint64_t(team.size())};
    }
    for (Index t = 1; t < team.size(); ++t) seats_[t].bell.ring();
    work(0);
    finished_.wait(kCaller, [&] { return unfinished_ == 0; });
  }

  std::mutex turn;

 private:
  struct Seat {
    alignas(128) std::atomic<Share> share{};
    alignas(128) Bell bell;
  };

  void serve(Index thread) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    Seat& seat = seats_[thread];
    for (;;) {
      seat.bell.wait(kWorker, [&] {
        const Share share = seat.share;
        return share.begin < share.end;
      });
      work(thread);
    }
  }

  // Returns a task of `owner`'s for `thread` to do, or -1.
  Index claim(Index owner, Index thread) {
    std::atomic<Share>& word = seats_[owner].share;
    Share share = word.load(std::memory_order_relaxed);
    while (share.begin < share.end && thread < Index(share.threads)) {
      Share rest = share;
      const Index task = owner == thread ? rest.begin++ : --rest.end;
      if (word.compare_exchange_weak(share, rest, std::memory_order_acquire)) return task;
    }
    return -1;
  }

  void work(Index thread) {
    const Index threads = seats_[thread].share.load(std::memory_order_relaxed).threads;
    Index done = 0;
    for (Index i = 0; i < threads; ++i) {
      // The job can't end while a claimed task is unreported, so it is safe to read.
      for (Index task; (task = claim((thread + i) % threads, thread)) >= 0; ++done) {
        call_(context_, task, thread);
      }
    }
    if (done > 0 && (unfinished_ -= done) == 0) finished_.ring();
  }

  Seat seats_[kMaxThreads];
  alignas(128) const void* context_ = nullptr;
  Team::Call call_ = nullptr;
  alignas(128) std::atomic<Index> unfinished_{0};
  alignas(128) Bell finished_;
  Index threads_ = 1;
};

Team::Team(Index threads) : pool_(Pool::instance()), turn_(pool_.turn) { gather(threads); }

Team::Team(Index threads, std::try_to_lock_t)
    : pool_(Pool::instance()), turn_(pool_.turn, std::try_to_lock) {
  if (turn_) gather(threads);
}

void Team::gather(Index threads) {
  if (threads < 1 || threads > kMaxThreads) throw std::invalid_argument("threads must be 1 to 256");
  pool_.grow(threads_ = threads);
}

void Team::run(Index count, const void* context, Call call) {
  if (count > kMaxTasks) throw std::length_error("too many tasks for one job");
  pool_.run(*this, count, context, call);
}

}  // namespace inferry
