#include "flashtape/train/cli/command.h"
#include "flashtape/train/inspect/curves.h"
#include "flashtape/train/run/run_folder.h"

namespace ft::cli {
namespace {

struct ReportCommand : Command {
  ReportCommand(CLI::App& parent, const Task& own)
      : Command(parent, own, "report", "Plot the loss curves of runs, by time and by step", 0) {
    app.add_option("RUN", folders, "Folders of the runs to plot")->required();
    app.add_option("--out", out, "HTML file to write; default: report.html, unless --svg is given");
    app.add_option("--svg", svg, "Write the chart of loss against time to this SVG file");
    add_overwrite();
    flags.device = "cpu";
    describe_use({"--out", "--svg"}, {"report runs/modern runs/speedrun --out curves.html"});
  }
  int run() override;

  std::vector<std::string> folders;
  std::string out, svg;
};

int ReportCommand::run() {
  using detail::LossCurve;
  require(folders.size() <= LossCurve::kMostRuns, "a report takes at most ", LossCurve::kMostRuns,
          " runs, got ", folders.size());
  std::vector<LossCurve> runs;
  std::vector<std::filesystem::path> inputs;
  for (const std::string& run : folders) {
    const LossCurve& curve = runs.emplace_back(LossCurve::of_run(run));
    for (const auto& file : detail::RunFolder(curve.file.parent_path()).files()) inputs.push_back(file);
  }
  const std::string page = out.empty() && svg.empty() ? "report.html" : out;
  check_outputs({{page, kPageFile}, {svg, kChartFile}}, inputs);
  write_output(page, [&] { return detail::curves_to_html(runs); });
  write_output(svg, [&] { return detail::curves_to_svg(runs); });
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_report(CLI::App& parent, const Task& task) {
  return std::make_unique<ReportCommand>(parent, task);
}

}  // namespace ft::cli
