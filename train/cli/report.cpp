#include "flashtape/train/cli/commands.h"
#include "flashtape/train/inspect/curves.h"
#include "flashtape/train/run/run_folder.h"

namespace ft::cli {

int report(const Context& context) {
  using detail::LossCurve;
  const Arguments& args = context.args;
  require(args.runs.size() <= LossCurve::kMostRuns, "a report takes at most ", LossCurve::kMostRuns,
          " runs, got ", args.runs.size());
  std::vector<LossCurve> runs;
  std::vector<std::filesystem::path> inputs;
  for (const std::string& run : args.runs) {
    const LossCurve& curve = runs.emplace_back(LossCurve::of_run(run));
    for (const auto& file : detail::RunFolder(curve.file.parent_path()).files()) inputs.push_back(file);
  }
  const std::string page = args.out.empty() && args.svg.empty() ? "report.html" : args.out;
  context.check_outputs({{page, kPageFile}, {args.svg, kChartFile}}, inputs);
  write_output(page, [&] { return detail::curves_to_html(runs); });
  write_output(args.svg, [&] { return detail::curves_to_svg(runs); });
  return 0;
}

}  // namespace ft::cli
