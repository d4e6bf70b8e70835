// The thread pool alone, so that it can be built under ThreadSanitizer.
#include <algorithm>
#include <atomic>
#include <cfenv>
#include <stdexcept>
#include <thread>

#include "cpu/thread_pool.h"
#include "testing.h"

namespace anyattn::testing {
namespace {

/// Calls job(round) many times on each of several threads, and says if all of them held.
bool from_many_callers(bool (*job)(int)) {
  std::atomic<bool> held = true;
  {
    std::vector<std::jthread> callers(4);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        for (int round = 0; round < 300; ++round) {
          if (!job(round)) held = false;
        }
      });
    }
  }
  return held;
}

void each_task_runs_once_and_its_writes_are_seen() {
  check(from_many_callers([](int round) {
    std::vector<int> runs(round % 40);
    cpu::parallel_for(std::ssize(runs), 1 + round % 7, {}, [&](int64_t index) {
      ++runs[index];
      std::this_thread::yield();
    });
    return std::ranges::count(runs, 1) == std::ssize(runs);
  }));
}

void no_task_outlasts_a_failure() {
  check(from_many_callers([](int round) {
    std::vector<int> runs(30);  // freed at once, so a late task would race
    try {
      cpu::parallel_for(std::ssize(runs), 5, {}, [&](int64_t index) {
        std::this_thread::yield();
        ++runs[index];
        if (index % 10 == round % 10) throw std::range_error("a task failed");
      });
    } catch (const std::range_error&) {
      return std::ranges::max(runs) == 1;
    }
    return false;
  }));
}

void only_the_caller_polls_for_cancelling() {
  check(from_many_callers([](int round) {
    int polls = 0;  // not atomic
    try {
      cpu::parallel_for(INT64_MAX / 2, 3, {.cancel = [&] { return ++polls > round % 5; }},
                        [](int64_t) { std::this_thread::yield(); });
    } catch (const Cancelled&) {
      return polls == round % 5 + 1;
    }
    return false;
  }));
}

void long_tasks_are_left_to_helpers_and_can_be_abandoned() {
  check(from_many_callers([](int round) {
    if (round >= 6) return true;  // each waits for a poll
    const auto caller = std::this_thread::get_id();
    const auto endless = [&](int64_t) {
      if (std::this_thread::get_id() == caller) throw std::logic_error("the caller worked");
      while (!cpu::is_abandoned()) std::this_thread::yield();
    };
    try {
      cpu::parallel_for(4, 1 + round, {.cancel = [] { return true; }}, endless, true);
    } catch (const Cancelled&) {
      return true;
    }
    return false;
  }));
}

void helpers_round_as_the_caller_does() {
  check(from_many_callers([](int round) {
    const int mode = round % 2 == 0 ? FE_UPWARD : FE_TONEAREST;
    std::vector<int> modes(8);
    std::fesetround(mode);
    cpu::parallel_for(
        8, 3, {.cancel = [] { return false; }},
        [&](int64_t index) { modes[index] = std::fegetround(); }, round % 3 == 0);
    return std::ranges::count(modes, mode) == 8;
  }));
}

}  // namespace
}  // namespace anyattn::testing

int main() {
  using namespace anyattn::testing;
  return run_all({each_task_runs_once_and_its_writes_are_seen, no_task_outlasts_a_failure,
                  only_the_caller_polls_for_cancelling,
                  long_tasks_are_left_to_helpers_and_can_be_abandoned,
                  helpers_round_as_the_caller_does});
}
