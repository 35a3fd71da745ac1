#include "flashtape/train/run/metrics.h"

#include <chrono>
#include <cstring>
#include <fstream>

namespace ft::detail {
namespace {

constexpr std::string_view kEventsPrefix = "events.out.tfevents.", kEventsSuffix = ".flashtape";

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

void Metrics::Log::open(const Path& at, const std::string& contents) {
  write_small_file(path = at, contents);
  file.reset(std::fopen(path.c_str(), "abe"));
  if (!file) fail("cannot write ", path.string(), ": ", std::strerror(errno));
}

void Metrics::Log::append(const std::string& bytes) const {
  if (std::fwrite(bytes.data(), 1, bytes.size(), file.get()) != bytes.size() || std::fflush(file.get()) != 0)
    fail("cannot write ", path.string(), ": ", std::strerror(errno));
}

// The events are written anew from the rows, so that no reader of either sees a step twice.
Metrics::Metrics(const Path& folder, int last_step) {
  std::string rows, events = first_events(unix_time());
  std::ifstream earlier(folder / "metrics.jsonl");
  for (std::string line; last_step > 0 && std::getline(earlier, line);) {
    const Json row = Json::parse(line, nullptr, /*allow_exceptions=*/false);  // a crash may have cut it short
    if (!row.is_object() || !member(row, "step").is_number_unsigned() || row["step"] > last_step) continue;
    rows += line + "\n";
    events += events_of(row);
  }
  rows_.open(folder / "metrics.jsonl", rows);
  for (const Path& path : std::filesystem::directory_iterator(folder)) {
    const std::string name = path.filename();
    if (name.starts_with(kEventsPrefix) && name.find(kEventsSuffix) != std::string::npos)
      std::filesystem::remove(path);
  }
  events_.open(folder / join(kEventsPrefix, static_cast<int64_t>(unix_time()), kEventsSuffix), events);
}

void Metrics::add(const TrainReport& r) {
  const JsonFields row{{"step", r.step},
                       {"train_loss", r.train_loss},
                       {"val_loss", or_null(r.val_loss)},
                       {"learning_rate", r.learning_rate},
                       {"gradient_norm", r.gradient_norm},
                       {"tokens_per_s", r.tokens_per_s},
                       {"peak_bytes", r.peak_bytes},
                       {"time", unix_time()}};
  rows_.append(to_text(row) + "\n");
  events_.append(events_of(parse_json(to_text(row))));
}

}  // namespace ft::detail
