#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct CompareCommand : StepCommand {
  CompareCommand(CLI::App& parent, const Task& own)
      : StepCommand(parent, own, "compare",
                    "Measure a training step's memory and time with each attention backend") {
    app.remove_option(app.get_option("--context"));
    const std::string usual = has_own_model() ? "1, 2, 4 and 8 times the recipe's" : "256 512 1024 2048 4096";
    app.add_option("--context", lengths, "Sequence lengths; default: " + usual)->check(at_least(1));
    if (!has_own_model()) set_help("--batch", "Batch size, in sequences; default: 1");
    add_alternatives("fused unfused", "none");
    app.add_option("--pattern", pattern, "Use a sample attention pattern instead of the causal mask")
        ->check(CLI::IsMember(sample_pattern_names()));
    app.add_option("--report", report, "Also write a page of charts to this HTML file");
    app.add_option("--svg", svg, "Also plot peak memory against sequence length to this SVG file");
    app.add_option("--axes", axes, "Axes of that plot; default: log")
        ->check(CLI::IsMember({"linear", "log"}));
    app.add_option("--csv", csv, "Also write the table to this CSV file");
    add_overwrite();
    describe_use(
        {"--init", "--lora", "--preset", "--batch", "--context", "--attention", "--recompute", "--report"},
        {"compare --context 256 1024 4096 --report memory.html"});
  }
  int run() override;

  std::vector<int> lengths;
  std::string pattern, report, svg, axes, csv;
};

using memory::format_bytes;

constexpr const char* kColumns = "{:>7}  {:<16} {:>10} {:>11} {:>10} {:>10} {:>10} {:>11} {:>10}";

void print_row(const ComparisonRow& row) {
  if (!row.step)
    return print_line(fmt::format(
        "{:>7}  {:<16} out of memory: it would take {}", row.context, name_of(row),
        row.planned_peak_bytes > 0 ? format_bytes(row.planned_peak_bytes) : "more than any device has"));
  const StepMeasurement& s = *row.step;
  print_line(fmt::format(kColumns, row.context, name_of(row), format_bytes(s.attention_saved_bytes),
                         format_bytes(s.saved_bytes - s.attention_saved_bytes), format_bytes(s.logit_bytes),
                         format_bytes(s.model_bytes), format_bytes(s.peak_bytes),
                         fmt::format("{:.1f} ms", s.step_ms),
                         row.gradient_difference ? fmt::format("{:.1e}", *row.gradient_difference) : ""));
}

void print_conclusion(const Comparison& comparison) {
  print_line(
      "\nattention saved   What attention saves for backward beyond Q, K, V and O. Unfused, that is the\n"
      "                  probabilities P. Fused, it is two numbers for each row, m and l.\n"
      "other saved       All other activations that are saved for backward.\n"
      "logits            The most memory that logits take at one time.\n"
      "model             The weights, their gradients and the optimiser's state.\n"
      "peak              The most memory in use at one time. It includes backward's temporary tensors, so\n"
      "                  it is not the sum of the other columns.\n"
      "gradient diff.    The largest difference between this row's gradients and those of the first row at\n"
      "                  the same context.");
  const char* gap = "\n";
  for (const std::string& finding : comparison.findings()) print_line(std::exchange(gap, "") + finding);
}

// Those of the default contexts that the step can take, or else its own.
std::vector<int> usual_contexts(const Comparison& comparison, bool has_own_model) {
  const int own = comparison.setup.context();
  std::vector<int> contexts =
      has_own_model ? std::vector{own, 2 * own, 4 * own, 8 * own} : comparison.contexts;
  std::erase_if(contexts, [&](int other) { return !comparison.setup.can_take_context(other); });
  return contexts.empty() ? std::vector{own} : contexts;
}

int CompareCommand::run() {
  note_no_effect(!axes.empty() && svg.empty(), "--axes", "without --svg");
  if (!has_own_model()) settings.batch = settings.batch.value_or(1);
  if (!lengths.empty() && !task.training.defined()) settings.context = std::ranges::min(lengths);
  const std::vector<Output> outputs{{report, kPageFile}, {svg, kChartFile}, {csv, kTableFile}};
  const auto in_silence = [](const std::string&) {};  // resolved() gives the notes
  check_outputs(outputs, settings.data ? detail::open_corpus(*settings.data, settings, in_silence).files()
                                       : std::vector<detail::Path>());
  const Resolved run = resolved(ResolveOptions::Purpose::measure);
  check_outputs(outputs, run.data_files);

  Comparison comparison{.setup = StepSetup::of(run.task, device, dtype)};
  StepSetup& setup = comparison.setup;
  setup.pattern = pattern;
  setup.repeats = device == Device::cuda ? 3 : 1;
  comparison.contexts = lengths.empty() ? usual_contexts(comparison, has_own_model()) : lengths;
  comparison.attentions = parsed_or(backends, parse_backend, comparison.attentions);
  comparison.recomputes = parsed_or(recomputes, parse_recompute, comparison.recomputes);
  if (settings.data) comparison.data_names = *settings.data;
  if (!settings.data && !task.training.defined()) comparison.data_names = {"random tokens"};

  print_note(fmt::format("Training steps: {}\nDevice: {}; memory limit {}\n", comparison.describe_model(),
                         describe(setup.device), format_bytes(memory::limit(setup.device))));
  if (!json) {
    print_line(fmt::format(kColumns, "", "", "attention", "other", "", "", "", "", "gradient"));
    print_line(fmt::format(kColumns, "context", "attention", "saved", "saved", "logits", "model", "peak",
                           "step", "diff."));
  }
  comparison.run(
      [](const ComparisonRow& row) {
        show_progress(fmt::format("running {} at context {}", name_of(row), row.context));
      },
      [&](const ComparisonRow& row) { json ? print_line(to_json(row)) : print_row(row); });
  if (!json) print_conclusion(comparison);
  write_output(report, [&] { return to_html(comparison); });
  write_output(svg,
               [&] { return to_svg(comparison, 720, axes == "linear" ? Axes::linear : Axes::logarithmic); });
  write_output(csv, [&] { return to_csv(comparison); });
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_compare(CLI::App& parent, const Task& task) {
  return std::make_unique<CompareCommand>(parent, task);
}

}  // namespace ft::cli
