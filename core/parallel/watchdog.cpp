#include "flashtape/core/parallel/watchdog.h"

#include <atomic>
#include <cstdio>
#include <future>
#include <mutex>
#include <thread>

#include "flashtape/core/parallel/group.h"

namespace ft {
namespace detail {
namespace {

constexpr double kTickSeconds = 0.1;

std::atomic<double> most_seconds = Group::kDefaultTimeLimit;
std::atomic<int> own_rank = 0;
std::atomic<void (*)()> release_before_end = +[] {};

// end_job() locks this for good. Aborting a transfer lets the training thread go on, with wrong values, so
// that thread must stop at its next wait. It always waits for the other ranks before it saves anything.
std::mutex ending;

struct Watchdog {
  // It is never destroyed, because exit() still waits for transfers that were dropped.
  static Watchdog& get() {
    static auto* const watchdog = [] {
      auto* made = new Watchdog;
      std::thread(&Watchdog::run, made).detach();
      return made;
    }();
    return *watchdog;
  }

  [[noreturn]] void run() {
    std::string overdue;
    while (overdue.empty()) {
      std::this_thread::sleep_for(std::chrono::duration<double>(kTickSeconds));
      overdue = tick();
    }
    end_job(
        join("waited ", most_seconds.load(), " s for ", overdue,
             ". Another rank has stopped, or a link is broken. If the ranks are only slow, raise --timeout"));
  }

  // Returns a wait that has passed the limit, or "". It counts ticks and does not read the clock, so a job
  // that was suspended as a whole can go on.
  std::string tick() {
    const std::lock_guard lock(mutex);
    for (TimedWait::Timer& timer : timers) {
      timer.seconds += kTickSeconds;
      if (timer.seconds >= most_seconds) return timer.what;
    }
    return "";
  }

  std::mutex mutex;
  std::list<TimedWait::Timer> timers;
};

}  // namespace

TimedWait::TimedWait(std::string what) {
  const std::lock_guard unless_ending(ending);
  Watchdog& watchdog = Watchdog::get();
  const std::lock_guard lock(watchdog.mutex);
  timer_ = watchdog.timers.insert(watchdog.timers.end(), {std::move(what)});
}

TimedWait::~TimedWait() {
  Watchdog& watchdog = Watchdog::get();
  const std::lock_guard lock(watchdog.mutex);
  watchdog.timers.erase(timer_);
}

void end_job(const std::string& reason) {
  ending.lock();
  std::fputs(join("flashtape, rank ", own_rank.load(), ": ", reason, "\n").c_str(), stderr);
  const std::future<void> released = std::async(std::launch::async, release_before_end.load());
  released.wait_for(std::chrono::seconds(1));
  std::_Exit(1);
}

void before_ending_job(void (*release)()) { release_before_end = release; }
void set_rank_in_messages(int rank) { own_rank = rank; }

}  // namespace detail

double Group::time_limit() { return detail::most_seconds; }

void Group::set_time_limit(double seconds) {
  require(seconds > 0, "the ranks' time limit must be positive, got ", seconds);
  detail::most_seconds = seconds;
}

}  // namespace ft
