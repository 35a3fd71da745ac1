#include "flashtape/train/inspect/op_log.h"

#include <cmath>
#include <set>

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/output.h"
#include "flashtape/core/gpu.h"
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/reduce/reduce.h"
#include "flashtape/ops/view/view.h"
#include "flashtape/train/stopwatch.h"

namespace ft {
namespace {

using namespace detail;

// Each tensor is read or written once. A result that is a view of an input moves nothing.
double least_bytes(const OpEvent& event) {
  std::set<const void*> inputs;
  double read = 0, written = 0;
  for (const Tensor& x : event.read)
    read += inputs.insert(x.raw()).second ? static_cast<double>(x.bytes()) : 0;
  for (const Tensor& y : event.written) {
    const bool is_view = !event.in_place && std::ranges::any_of(event.read, [&](const Tensor& x) {
      return x.storage() == y.storage();
    });
    written += is_view ? 0 : static_cast<double>(y.bytes());
  }
  return written == 0 ? 0 : read + written;
}

// tanh keeps a NaN, and makes an infinity finite.
bool has_nan(const Tensor& x) {
  return is_floating(x.dtype()) && std::isnan(sum(tanh(cast(x, accumulator_of(x.dtype())))).item());
}

bool all_finite(const Tensor& x) { return !is_floating(x.dtype()) || !has_nan((Var(x) * 0).value()); }

void throw_on_nan(const OpEvent& event) {
  const auto found = std::ranges::find_if(event.written, has_nan);
  if (found == event.written.end()) return;
  const char* cause = std::ranges::any_of(event.read, has_nan)      ? "one of its inputs had one already"
                      : std::ranges::all_of(event.read, all_finite) ? "its inputs were all finite"
                                                                    : "one of its inputs had an infinity";
  fail("the first NaN came from ", event.backward ? "the derivative of " : "", event.op,
       event.scope.empty() ? "" : " in ", event.scope, ", in a result of ", *found, "; ", cause);
}

}  // namespace

OpLog::OpLog(Device device)
    : device_(device), observer_(std::make_unique<Observer>([this](const OpEvent& event) { add(event); })) {
  mark_time();
}

void OpLog::mark_time() {
  marks_.push_back(device_ == Device::cuda && !dry_run() ? gpu::mark_time() : std::make_shared<Stopwatch>());
}

// An op on constants is counted as part of the next.
void OpLog::add(const OpEvent& event) {
  helper_flops_ += event.flops;
  if (!event.on_tape) return;
  mark_time();
  const std::string result =
      event.written.empty() ? "" : join(event.written[0].dtype(), " ", event.written[0].shape());
  records_.push_back({event.op, std::string(event.scope), event.backward, result, least_bytes(event),
                      std::exchange(helper_flops_, 0), memory::usage(device_).live_by_role});
}

std::vector<OpRecord> OpLog::finish() {
  observer_.reset();
  const auto at = [&](size_t mark) {
    if (device_ == Device::cuda && !dry_run()) return gpu::milliseconds_between(marks_[0], marks_[mark]);
    return 1e3 * static_cast<Stopwatch*>(marks_[mark].get())
                     ->seconds_after(*static_cast<Stopwatch*>(marks_[0].get()));
  };
  for (size_t i = 0; i < records_.size(); ++i)
    records_[i].start_ms = at(i), records_[i].ms = at(i + 1) - at(i);
  return std::move(records_);
}

void write_trace(const Path& path, const std::vector<OpRecord>& records) {
  Json events = Json::array();
  for (const OpRecord& r : records) {
    const double start = std::floor(1e3 * r.start_ms),
                 end = std::floor(1e3 * (r.start_ms + r.ms));  // slices must not overlap
    events.push_back({{"name", r.op + (r.backward ? " backward" : "")},
                      {"cat", r.backward ? "backward" : "forward"},
                      {"ph", "X"},
                      {"ts", start},
                      {"dur", end - start},
                      {"pid", 1},
                      {"tid", 1},
                      {"args", {{"scope", r.scope}, {"result", r.result}}}});
    Json bytes;
    for (const Role role : kRoles) bytes[std::string(name_of(role))] = r.live[role];
    events.push_back({{"name", "bytes"}, {"ph", "C"}, {"ts", end}, {"pid", 1}, {"args", bytes}});
  }
  write_small_file(path, to_text(Json{{"traceEvents", events}}));
}

NanCheck::NanCheck() : Observer(throw_on_nan) {}

}  // namespace ft
