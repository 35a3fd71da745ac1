// A rank that waits for a stopped rank, or over a broken link, would wait for ever, often inside a call that
// cannot be interrupted. So a thread of its own times every such wait, and ends the process if one is too
// long. The launcher then ends the other ranks.
#pragma once

#include <list>
#include <string>

namespace ft::detail {

// Times a wait for as long as it lives. Any thread may destroy it.
class TimedWait {
 public:
  struct Timer {
    std::string what;
    double seconds = 0;
  };

  // `what` continues the message "waited 600 s for ...".
  explicit TimedWait(std::string what);
  TimedWait(const TimedWait&) = delete;
  TimedWait& operator=(const TimedWait&) = delete;
  ~TimedWait();

 private:
  std::list<Timer>::iterator timer_;
};

// Prints the reason and ends this process with the exit code 1. Any thread may call it.
[[noreturn]] void end_job(const std::string& reason);
// Makes end_job() call this first. It gets one second.
void before_ending_job(void (*release)());
// For end_job()'s message.
void set_rank_in_messages(int rank);

}  // namespace ft::detail
