#include "flashtape/train/inspect/report.h"

#include <map>

#include "flashtape/models/files/json.h"

namespace ft {
namespace detail {

// report.html, report.css and report.js, which the build embeds.
const char* report_html();
const char* report_css();
const char* report_js();

}  // namespace detail

namespace {

using detail::Json;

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
    rows.push_back(Json::parse(to_json(row)));
    rows.back().update({{"name", name_of(row)}, {"ops", ops}, {"saved", saved}});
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

// Each {{name}} is replaced in one pass, so that a part's own text is never taken for a name.
std::string filled(std::string_view page, const std::map<std::string_view, std::string>& parts) {
  std::string result;
  for (size_t open = 0; (open = page.find("{{")) != std::string_view::npos;) {
    const size_t close = page.find("}}", open);
    result.append(page.substr(0, open)).append(parts.at(page.substr(open + 2, close - open - 2)));
    page.remove_prefix(close + 2);
  }
  return result.append(page);
}

}  // namespace

std::string to_html(const Comparison& comparison) {
  return filled(detail::report_html(),
                {{"style", detail::report_css()},
                 {"script", detail::report_js()},
                 {"wide chart", to_svg(comparison, 880)},
                 {"narrow chart", to_svg(comparison, 360)},
                 {"data", replaced(page_data(comparison).dump(), '<', "\\u003c")}});  // no </script>
}

std::string to_csv(const Comparison& comparison) {
  const auto fields = [](const ComparisonRow& row) { return nlohmann::ordered_json::parse(to_json(row)); };
  std::string data = replaced(comparison.describe_data(), '"', "\"\"");
  if (data.find_first_of("=+-@") == 0) data.insert(0, "'");  // or a spreadsheet would take it for a formula
  std::ostringstream csv;
  const auto header = fields({});
  for (const auto& field : header.items()) csv << field.key() << ',';
  csv << "data\n";
  for (const ComparisonRow& row : comparison.rows) {
    for (const auto& value : fields(row))
      csv << (value.is_null() ? "" : value.is_string() ? value.get<std::string>() : value.dump()) << ',';
    csv << '"' << data << "\"\n";
  }
  return csv.str();
}

}  // namespace ft
