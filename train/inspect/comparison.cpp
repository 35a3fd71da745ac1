#include "flashtape/train/inspect/comparison.h"

#include <cmath>
#include <iomanip>
#include <map>

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/utf8.h"

namespace ft {
namespace {

using detail::join;

// "8.0 MiB against 64.0 KiB (128 times as much)"
std::string against(size_t a, size_t b) {
  const double ratio = static_cast<double>(a) / static_cast<double>(b);
  return join(memory::format_bytes(a), " against ", memory::format_bytes(b), " (", std::fixed,
              std::setprecision(ratio < 10 ? 1 : 0), ratio, " times as much)");
}

void measure(ComparisonRow& row, const StepSetup& setup, std::vector<float>& first_gradients) {
  try {
    row.step = measure_step(setup);
  } catch (const OutOfMemory&) {
    row.planned_peak_bytes = plan_peak(setup).value_or(0);
    return;
  }
  std::vector<float> gradients = std::move(row.step->gradients);
  double difference = 0;
  for (size_t i = 0; i < gradients.size(); ++i) {
    row.largest_gradient = std::max<double>(row.largest_gradient, std::abs(gradients[i]));
    if (!first_gradients.empty())
      difference = std::max<double>(difference, std::abs(gradients[i] - first_gradients[i]));
  }
  if (first_gradients.empty()) {
    first_gradients = std::move(gradients);
  } else {
    row.gradient_difference = difference;
  }
}

}  // namespace

void Comparison::run(const std::function<void(const ComparisonRow&)>& on_start,
                     const std::function<void(const ComparisonRow&)>& on_row) {
  const BatchSource::Facts data = setup.chosen_task().training.facts();
  for (const int context : contexts) {
    require(!data.is_text || data.count > context, "too little text: a context of ", context,
            " needs more than the data's ", data.count, " tokens");
    detail::explaining(
        join("the task cannot take a context of ", context, " instead of its own, ", setup.context()),
        [&] { setup.require_context(context); });
  }
  device = describe(setup.device);
  limit_bytes = memory::limit(setup.device);
  rows.clear();
  StepSetup one = setup;
  one.keep_gradients = true;
  for (const int context : contexts) {
    std::vector<float> first_gradients;
    for (const Recompute recompute : recomputes) {
      for (const Backend attention : attentions) {
        ComparisonRow& row = rows.emplace_back(ComparisonRow{context, attention, recompute, {}});
        one.set_context(context);
        one.set_attention(attention);
        one.set_recompute(recompute);
        if (on_start) on_start(row);
        measure(row, one, first_gradients);
        if (on_row) on_row(row);
      }
    }
  }
}

std::string Comparison::describe_model() const {
  return join(setup.chosen_task().name, ", batch ", setup.training.batch, ", ", name_of(setup.dtype),
              setup.pattern.empty() ? "" : ", the pattern " + setup.pattern);
}

std::string Comparison::describe_data() const {
  if (data_names.empty()) return setup.task ? "the task's batches" : "random tokens";
  std::string line;
  for (std::string_view name : data_names) {
    if (!line.empty()) line += ", ";
    while (!name.empty()) {
      const auto [status, code, bytes] = detail::decode_utf8(name);
      const bool is_text = status == detail::Decoded::ok && code >= ' ' && (code | 1) != 0xFFFF;  // to XML
      detail::append_utf8(line, is_text ? code : 0xFFFD);
      name.remove_prefix(bytes);
    }
  }
  return line;
}

std::vector<std::string> Comparison::findings() const {
  std::map<int, std::string> both_ran, one_ran;  // by context
  for (const ComparisonRow& unfused : rows) {
    if (unfused.attention != Backend::unfused || unfused.recompute != rows[0].recompute) continue;
    const auto twin = std::ranges::find_if(rows, [&](const ComparisonRow& row) {
      return row.context == unfused.context && row.recompute == unfused.recompute &&
             row.attention != Backend::unfused && row.step;
    });
    if (twin == rows.end()) continue;
    const StepMeasurement& fused = *twin->step;
    if (!unfused.step) {
      one_ran[unfused.context] =
          join("At context ", unfused.context, ", ", name_of(unfused), " runs out of memory, while ",
               name_of(*twin), " peaks at ", memory::format_bytes(fused.peak_bytes), ".");
      continue;
    }
    std::string& line = both_ran[unfused.context];
    line =
        join("At context ", unfused.context, ", ", name_of(unfused), " compared with ", name_of(*twin), ": ");
    if (fused.attention_saved_bytes > 0)
      line += join("attention saves ",
                   against(unfused.step->attention_saved_bytes, fused.attention_saved_bytes), ", and ");
    line += join("the whole step peaks at ", against(unfused.step->peak_bytes, fused.peak_bytes), ".");
  }
  std::vector<std::string> lines;
  if (!both_ran.empty()) lines.push_back(both_ran.begin()->second);
  if (both_ran.size() > 1) lines.push_back(both_ran.rbegin()->second);
  if (!one_ran.empty()) lines.push_back(one_ran.begin()->second);
  return lines;
}

std::string name_of(const ComparisonRow& row) {
  return row.recompute == Recompute::none ? std::string(name_of(row.attention))
                                          : join(name_of(row.attention), '+', name_of(row.recompute));
}

}  // namespace ft
