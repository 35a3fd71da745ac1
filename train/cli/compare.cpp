#include "flashtape/core/files/output.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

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

}  // namespace

int compare(const Context& context) {
  const Arguments& args = context.args;
  const std::optional<Corpus> corpus = context.settings.data ? std::optional(context.corpus()) : std::nullopt;
  context.check_outputs({{args.report, kPageFile}, {args.svg, kChartFile}, {args.csv, kTableFile}},
                        corpus ? corpus->files() : std::vector<detail::Path>());
  note_no_effect(!args.axes.empty() && args.svg.empty(), "--axes", "without --svg");
  Comparison comparison{.setup = context.step_setup("tiny")};
  StepSetup& setup = comparison.setup;
  if (setup.task) {
    const int own = setup.context();
    comparison.contexts = {own, 2 * own, 4 * own, 8 * own};
  } else {
    setup.training.batch = context.settings.batch.value_or(1);
  }
  std::erase_if(comparison.contexts, [&](int other) { return !setup.can_take_context(other); });
  if (comparison.contexts.empty()) comparison.contexts = {setup.model.context};
  setup.repeats = context.device == Device::cuda ? 3 : 1;
  if (!args.lengths.empty()) comparison.contexts = args.lengths;
  comparison.attentions = context.backends(comparison.attentions);
  comparison.recomputes = context.recomputes(comparison.recomputes);
  if (corpus && setup.init) {
    setup.data = corpus->dataset(load_tokenizer(*setup.init), setup.model.vocab);
  } else if (corpus) {
    const std::string text = corpus->text(false);
    const Tokenizer tokenizer = Tokenizer::characters(text);
    setup.data = Dataset(tokenizer.encode(text));
    setup.model.vocab = std::max(tokenizer.size(), context.settings.vocab.value_or(0));
  }
  comparison.data_names = context.settings.data.value_or(std::vector<std::string>());

  print_note(fmt::format("Training steps: {}\nDevice: {}; memory limit {}\n", comparison.describe_model(),
                         describe(setup.device), format_bytes(memory::limit(setup.device))));
  if (!args.json) {
    print_line(fmt::format(kColumns, "", "", "attention", "other", "", "", "", "", "gradient"));
    print_line(fmt::format(kColumns, "context", "attention", "saved", "saved", "logits", "model", "peak",
                           "step", "diff."));
  }
  comparison.run(
      [](const ComparisonRow& row) {
        show_progress(fmt::format("running {} at context {}", name_of(row), row.context));
      },
      [&](const ComparisonRow& row) { args.json ? print_line(to_json(row)) : print_row(row); });
  if (!args.json) print_conclusion(comparison);
  write_output(args.report, [&] { return to_html(comparison); });
  write_output(args.svg, [&] {
    return to_svg(comparison, 720, args.axes == "linear" ? Axes::linear : Axes::logarithmic);
  });
  write_output(args.csv, [&] { return to_csv(comparison); });
  return 0;
}

}  // namespace ft::cli
