#include "flashtape/train/inspect/report.h"

#include "flashtape/core/files/json.h"
#include "flashtape/train/inspect/markup.h"

namespace ft {
namespace {

using detail::Json;
using detail::to_text;

detail::JsonFields fields_of(const ComparisonRow& row) {
  const auto measured = [&](auto member) { return row.step ? Json((*row.step).*member) : Json(); };
  return {{"attention", name_of(row.attention)},
          {"recompute", name_of(row.recompute)},
          {"context", row.context},
          {"status", row.step ? "ok" : "out_of_memory"},
          {"loss", measured(&StepMeasurement::loss)},
          {"attention_saved_bytes", measured(&StepMeasurement::attention_saved_bytes)},
          {"saved_bytes", measured(&StepMeasurement::saved_bytes)},
          {"logit_bytes", measured(&StepMeasurement::logit_bytes)},
          {"model_bytes", measured(&StepMeasurement::model_bytes)},
          {"peak_bytes", measured(&StepMeasurement::peak_bytes)},
          {"reserved_bytes", measured(&StepMeasurement::reserved_bytes)},
          {"planned_peak_bytes", row.step ? Json() : Json(row.planned_peak_bytes)},
          {"step_ms", measured(&StepMeasurement::step_ms)},
          {"gradient_difference", detail::or_null(row.gradient_difference)},
          {"largest_gradient", row.step ? Json(row.largest_gradient) : Json()}};
}

// What report.js calls a Report.
Json page_data(const Comparison& comparison) {
  Json roles, rows = Json::array();
  for (const Role role : kRoles) roles.push_back(name_of(role));
  for (const ComparisonRow& row : comparison.rows) {
    Json ops = Json::array(), saved = Json::array();
    if (row.step) {
      for (const OpRecord& r : row.step->ops) {
        Json live;
        for (const Role role : kRoles) live.push_back(r.live[role]);
        ops.push_back(Json::array({r.op, r.scope, r.backward, r.result, live}));
      }
      for (const SavedTensor& t : row.step->saved)
        saved.push_back(Json::array({t.op, t.scope, t.name, t.shape, t.bytes}));
    }
    rows.push_back({{"name", name_of(row)}, {"ops", ops}, {"saved", saved}});
    for (const auto& [key, value] : fields_of(row)) rows.back()[key] = value;
  }
  return {{"model", comparison.describe_model()},
          {"data", comparison.describe_data()},
          {"device", comparison.device},
          {"limit_bytes", comparison.limit_bytes},
          {"repeats", comparison.setup.repeats},
          {"findings", comparison.findings()},
          {"roles", roles},
          {"rows", rows}};
}

std::string replaced(std::string_view text, char from, std::string_view to) {
  std::string result;
  for (const char& c : text) result += c == from ? to : std::string_view(&c, 1);
  return result;
}

}  // namespace

std::string to_json(const ComparisonRow& row) { return to_text(fields_of(row)); }

std::string to_html(const Comparison& comparison) {
  return detail::filled(
      detail::report_html(),
      {{"style", detail::report_css()},
       {"script", detail::report_js()},
       {"wide linear chart", to_svg(comparison, 880, Axes::linear)},
       {"narrow linear chart", to_svg(comparison, 360, Axes::linear)},
       {"wide log chart", to_svg(comparison, 880)},
       {"narrow log chart", to_svg(comparison, 360)},
       {"data", replaced(to_text(page_data(comparison)), '<', "\\u003c")}});  // no </script>
}

std::string to_csv(const Comparison& comparison) {
  std::string data = replaced(comparison.describe_data(), '"', "\"\"");
  if (data.find_first_of("=+-@") == 0) data.insert(0, "'");  // or a spreadsheet would take it for a formula
  std::ostringstream csv;
  for (const auto& [key, value] : fields_of(ComparisonRow())) csv << key << ',';
  csv << "data\n";
  for (const ComparisonRow& row : comparison.rows) {
    for (const auto& [key, value] : fields_of(row))
      csv << (value.is_null() ? "" : value.is_string() ? value.get<std::string>() : to_text(value)) << ',';
    csv << '"' << data << "\"\n";
  }
  return csv.str();
}

}  // namespace ft
