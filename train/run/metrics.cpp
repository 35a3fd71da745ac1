#include "flashtape/train/run/metrics.h"

#include <chrono>
#include <cmath>
#include <cstring>
#include <fstream>

#include "flashtape/core/files/output.h"

namespace ft::detail {
namespace {

constexpr std::string_view kEventsPrefix = "events.out.tfevents.", kEventsSuffix = ".flashtape";

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

void append(const Path& path, const std::string& bytes) {
  const File file(std::fopen(path.c_str(), "abe"));
  if (!file || std::fwrite(bytes.data(), 1, bytes.size(), file.get()) != bytes.size() ||
      std::fflush(file.get()) != 0)
    fail("cannot write ", path.string(), ": ", std::strerror(errno));
}

TrainReport report_of(const std::string& line) {
  return explaining(kMetricsFile, [&] {
    const Json row = parse_json(line);
    const bool evaluated = !member(row, "val_loss").is_null();
    TrainReport report{.step = get<int>(row, "step"),
                       .train_loss = get_or(row, "train_loss", 0.0),
                       .val_loss = evaluated ? std::optional(get<double>(row, "val_loss")) : std::nullopt,
                       .learning_rate = get_or(row, "learning_rate", 0.0),
                       .gradient_norm = get_or(row, "gradient_norm", 0.0),
                       .tokens_per_s = get_or(row, "tokens_per_s", 0.0),
                       .peak_bytes = get_or(row, "peak_bytes", size_t{0})};
    Json others = row;
    for (const JsonField& field : fields_of(report)) others.erase(field.key);
    for (const auto& item : others.items()) {
      if (item.value().is_number() && item.key() != "time" && item.key() != "seconds")
        report.metrics[item.key()] = item.value();
    }
    return report;
  });
}

}  // namespace

JsonFields fields_of(const TrainReport& r) {
  JsonFields fields{{"step", r.step},
                    {"train_loss", r.train_loss},
                    {"val_loss", or_null(r.val_loss)},
                    {"learning_rate", r.learning_rate},
                    {"gradient_norm", r.gradient_norm},
                    {"tokens_per_s", r.tokens_per_s},
                    {"peak_bytes", r.peak_bytes},
                    {"perplexity", r.val_loss ? Json(std::exp(*r.val_loss)) : Json()},
                    {"bits_per_byte", or_null(r.val_bits_per_byte)}};
  for (const auto& [name, value] : r.metrics) fields.push_back({name, value});
  return fields;
}

// The first release wrote only the time of day, so its rows count from the first of them.
std::vector<Json> read_metrics(const Path& folder) {
  std::ifstream file(folder / kMetricsFile);
  std::vector<Json> rows;
  for (std::string line; std::getline(file, line);) {
    try {
      report_of(line);  // checks the row
      rows.push_back(explaining(kMetricsFile, [&] {
        Json row = parse_json(line);
        const double time = get_or(row, "time", 0.0);
        row["seconds"] = get_or(row, "seconds", rows.empty() ? 0 : time - get_or(rows[0], "time", 0.0));
        return row;
      }));
    } catch (const Error&) {  // a crash may have cut the row short
    }
  }
  return rows;
}

Metrics::Metrics(Path folder, int last_step, const Stopwatch& clock)
    : folder_(std::move(folder)), clock_(clock) {
  for (const Json& row : last_step > 0 ? read_metrics(folder_) : std::vector<Json>()) {
    if (row["step"] <= last_step) earlier_seconds_ = row["seconds"];
  }
  std::ifstream earlier(folder_ / kMetricsFile);
  for (std::string line; last_step > 0 && std::getline(earlier, line);) {
    try {
      if (report_of(line).step <= last_step) rows_.push_back(line);
    } catch (const Error&) {  // a crash may have cut the row short
    }
  }
}

void Metrics::add(const TrainReport& report) {
  JsonFields fields = fields_of(report);
  fields.insert(fields.end(), {{"time", unix_time()}, {"seconds", earlier_seconds_ + clock_.seconds()}});
  const std::string row = to_text(fields);
  if (events_file_.empty()) return rows_.push_back(row);
  append(folder_ / kMetricsFile, row + "\n");
  append(events_file_, events_of(parse_json(row)));
}

// The events are written anew from the rows, so that no reader of either sees a step twice.
void Metrics::publish() {
  if (!events_file_.empty()) return;
  std::string lines, events = first_events(unix_time());
  for (const std::string& row : std::exchange(rows_, {})) {
    lines += row + "\n";
    events += events_of(parse_json(row));
  }
  write_small_file(folder_ / kMetricsFile, lines);
  for (const Path& path : std::filesystem::directory_iterator(folder_)) {
    const std::string name = path.filename();
    if (name.starts_with(kEventsPrefix) && name.find(kEventsSuffix) != std::string::npos) remove_file(path);
  }
  events_file_ = folder_ / join(kEventsPrefix, static_cast<int64_t>(unix_time()), kEventsSuffix);
  write_small_file(events_file_, events);
}

std::optional<TrainReport> Metrics::take_last(int step) {
  if (rows_.empty()) return std::nullopt;
  const TrainReport last = report_of(rows_.back());
  if (last.step != step) return std::nullopt;
  rows_.pop_back();
  return last;
}

std::optional<TrainReport> Metrics::with_lowest_val_loss() const {
  std::optional<TrainReport> lowest;
  for (const std::string& row : rows_) {
    const TrainReport report = report_of(row);
    if (report.val_loss && (!lowest || report.val_loss < lowest->val_loss)) lowest = report;
  }
  return lowest;
}

}  // namespace ft::detail
