// Shares a kernel's tasks among threads: OpenMP's, or those of a team that stays together for many kernels.
//
// A replayed step has hundreds of kernels of a few microseconds, and OpenMP waits for every thread twice in
// each. A team's leader waits only for tasks that were begun, so a thread that is held up costs little.
#pragma once
#include <omp.h>
#include <sched.h>
#include <stdint.h>

#include <atomic>

class Team {
 public:
  static constexpr int MOST_THREADS = 256;
  explicit Team(int threads) : size(threads < MOST_THREADS ? threads : MOST_THREADS) {}

  template <class Body>
  void lead(int64_t tasks, const Body& body) {
    work = [](const void* own, int64_t task) { (*(const Body*)own)(task); }, context = &body;
    left.store(tasks, std::memory_order_relaxed);
    for (uint64_t at = 0; at < size; at++) shares[at].range.store(tasks * (at + 1) / size << 32 | tasks * at / size, std::memory_order_release);
    round.store(round.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    take_tasks(0);
    wait([&] { return !left.load(std::memory_order_acquire); });
  }

  // For each other thread, until the leader dismisses the team.
  void follow(int thread) {
    for (int64_t seen = 0; seen >= 0; take_tasks(thread)) {
      wait([&] { return round.load(std::memory_order_acquire) != seen; });
      seen = round.load(std::memory_order_acquire);
    }
  }

  void dismiss() { round.store(-1, std::memory_order_release); }

 private:
  // A thread takes its own share from the front, which keeps its reads in one stream, and others' from the back.
  // No round ends while a task is held, so the work that it reads after taking one is that task's.
  void take_tasks(int thread) {
    int64_t done = 0;
    for (uint64_t turn = 0; turn < size; turn++) {
      auto& range = shares[(thread + turn) % size].range;
      for (uint64_t now = range.load(std::memory_order_relaxed); (uint32_t)now < now >> 32;)
        if (const uint64_t rest = turn ? now - (1ull << 32) : now + 1; range.compare_exchange_weak(now, rest, std::memory_order_acquire))
          work(context, turn ? rest >> 32 : (uint32_t)now), done++, now = rest;
    }
    if (done) left.fetch_sub(done, std::memory_order_release);
  }

  template <class Ready>
  static void wait(Ready ready) {
    for (int spins = 0; !ready(); spins += spins < 1024) {
      if (spins == 1024) sched_yield();
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }

  const uint64_t size;
  alignas(64) std::atomic<int64_t> round{0};
  void (*work)(const void*, int64_t);
  const void* context;
  alignas(64) std::atomic<int64_t> left{0};
  struct alignas(64) { std::atomic<uint64_t> range{0}; } shares[MOST_THREADS];  // the end, and the next task
};

static thread_local Team* led_team;

// Each library has its own copy of that variable, so a leader tells it before each kernel.
extern "C" void lead_team(Team* team) { led_team = team; }

// Calls `body` with each number below `tasks`. Without a team, threads get equal shares unless they are `uneven`.
template <class Body>
static inline void each_task(int64_t tasks, int64_t threads, const Body& body, bool uneven = false) {
  if (tasks < 2 || threads < 2) {
    for (int64_t task = 0; task < tasks; task++) body(task);
  } else if (led_team) {
    led_team->lead(tasks, body);
  } else {
    const int64_t run = uneven ? 1 : (tasks + threads - 1) / threads;
#pragma omp parallel for schedule(dynamic, run) num_threads(threads)
    for (int64_t task = 0; task < tasks; task++) body(task);
  }
}
