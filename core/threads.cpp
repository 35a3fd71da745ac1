// The CPU's threads. Work is always cut into parts by thread_count(), so results do not depend on how many
// threads then run those parts.
#include <omp.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <map>
#include <utility>

#include "flashtape/core/kernel.h"
#include "flashtape/core/machine.h"
#include "flashtape/core/team_size.h"

namespace ft {
namespace {

using namespace detail;

// Like OpenMP's own count, this belongs to the calling thread.
thread_local bool count_was_set = false;

// The seconds for which this thread was ready but had no core, since it last asked.
double newly_waited() {
  thread_local double before = 0;
  const double total = machine::seconds_waited_for_a_core();
  return total - std::exchange(before, total);
}

// Calls body(thread, threads) on each thread of the team.
template <class Body>
void run_team(const Body& body) {
  thread_local TeamSize team;
  thread_local double last_update = (newly_waited(), omp_get_wtime());
  const double seconds = omp_get_wtime() - last_update;
  const bool updates = seconds >= TeamSize::kPeriod;
  std::atomic<double> waited = 0;
#pragma omp parallel num_threads(team.of(thread_count()))
  {
    if (updates) waited += newly_waited();
    body(omp_get_thread_num(), omp_get_num_threads());
  }
  if (!updates) return;
  team.update(seconds, waited);
  last_update += seconds;
}

}  // namespace

// OpenMP's default follows the affinity mask, but not a quota.
int thread_count() {
  static const int quota = std::getenv("OMP_NUM_THREADS") != nullptr ? INT32_MAX : machine::cores_in_quota();
  return count_was_set ? omp_get_max_threads() : std::min(omp_get_max_threads(), quota);
}

void set_thread_count(int threads) {
  require(1 <= threads && threads <= 1024, "the thread count must be from 1 to 1024, got ", threads);
  omp_set_num_threads(threads);
  count_was_set = true;
}

void detail::parallel_for(int64_t count, int64_t cost, void (*call)(const void*, int64_t, int64_t),
                          const void* body) {
  constexpr int64_t kElementsWorthAThread = 8192;
  const int64_t parts = std::min({int64_t{thread_count()}, count, count * cost / kElementsWorthAThread});
  if (parts <= 1) return call(body, 0, count);
  run_team([&](int thread, int threads) {
    for (int64_t part = thread; part < parts; part += threads)
      call(body, count * part / parts, count * (part + 1) / parts);
  });
}

void detail::parallel_tasks(int64_t count, const std::function<void(int64_t, int)>& body) {
  if (count == 1) return body(0, 0);
  std::atomic<int64_t> next = 0;
  std::map<int64_t, std::exception_ptr> errors;
  run_team([&](int thread, int /*threads*/) {
    for (int64_t task = next++; task < count; task = next++) try {
        body(task, thread);
      } catch (...) {
        next = count;  // All earlier tasks have been taken.
#pragma omp critical
        errors[task] = std::current_exception();
      }
  });
  if (!errors.empty()) std::rethrow_exception(errors.begin()->second);
}

}  // namespace ft
