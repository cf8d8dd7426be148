#include "cpu/thread_pool.h"

#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "cpu/float_mode.h"

namespace samefeed::cpu {
namespace {

struct Job {
  const std::function<void(size_t)>& task;
  const size_t count;
  std::atomic<size_t> next{0};

  void work() {
    const DefaultFloatMode mode;
    for (size_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i);
  }
};

class Pool {
 public:
  void run(Job& job, unsigned helpers) {
    std::unique_lock lock(mutex_);
    if (job_ != nullptr) {
      lock.unlock();
      return job.work();
    }
    hire(helpers);
    job_ = &job;
    seats_ = helpers;
    lock.unlock();
    for (unsigned i = 0; i < helpers; ++i) wanted_.notify_one();
    job.work();
    lock.lock();
    seats_ = 0;  // a thread that has not woken yet is not waited for
    finished_.wait(lock, [&] { return working_ == 0; });
    job_ = nullptr;
  }

 private:
  void hire(unsigned helpers) {
    if (threads_ >= helpers) return;
    // New threads inherit this mask, so signals keep going to the program's own threads.
    sigset_t blocked, saved;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &saved);
    try {
      for (; threads_ < helpers; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      // The process may have no more threads; those that it has do the work.
    }
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      wanted_.wait(lock, [&] { return seats_ > 0; });
      --seats_;
      ++working_;
      Job& job = *job_;
      lock.unlock();
      job.work();
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable wanted_, finished_;
  Job* job_ = nullptr;
  unsigned threads_ = 0, seats_ = 0, working_ = 0;
};

// Never destroyed: its threads sleep through exit. A forked child has none of them, and perhaps
// a locked mutex, so it starts a new pool.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

std::atomic<unsigned> thread_limit{1};

}  // namespace

void set_num_threads(unsigned count) { thread_limit = std::max(count, 1u); }

unsigned num_threads() { return thread_limit; }

void parallel_for(size_t count, const std::function<void(size_t)>& task) {
  Job job{task, count};
  const size_t threads = std::min<size_t>(thread_limit, count / 2);  // two tasks each at least
  if (threads > 1) {
    pool->run(job, unsigned(threads - 1));
  } else {
    job.work();
  }
}

}  // namespace samefeed::cpu
