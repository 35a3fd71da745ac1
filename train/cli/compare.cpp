#include <set>

#include "flashtape/models/files/files.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

using memory::format_bytes;

constexpr const char* kColumns = "{:>7}  {:<16} {:>10} {:>11} {:>10} {:>10} {:>10} {:>11} {:>10}";

using Writer = std::string (*)(const Comparison&);

// The files that were asked for. Each is tried now, so that no measurement is lost to a bad path.
std::vector<std::pair<std::string, Writer>> checked_outputs(const Arguments& args) {
  std::vector<std::pair<std::string, Writer>> outputs{
      {args.report, to_html}, {args.svg, [](const Comparison& c) { return to_svg(c); }}, {args.csv, to_csv}};
  std::erase_if(outputs, [](const auto& output) { return output.first.empty(); });
  std::set<detail::Path> seen;
  for (const auto& [path, writer] : outputs) {
    const detail::AtomicFile trial(path);
    require(seen.insert(weakly_canonical(absolute(detail::Path(path)))).second, "cannot write ", path,
            " twice: each output needs a file of its own");
  }
  return outputs;
}

void print_row(const ComparisonRow& row) {
  if (!row.step)
    return print_line(fmt::format("{:>7}  {:<16} out of memory: it would take {}", row.context, name_of(row),
                                  format_bytes(row.planned_peak_bytes)));
  const StepMeasurement& s = *row.step;
  print_line(fmt::format(kColumns, row.context, name_of(row), format_bytes(s.attention_saved_bytes),
                         format_bytes(s.saved_bytes - s.attention_saved_bytes), format_bytes(s.logit_bytes),
                         format_bytes(s.model_bytes), format_bytes(s.peak_bytes),
                         fmt::format("{:.1f} ms", s.step_ms),
                         row.gradient_difference ? fmt::format("{:.1e}", *row.gradient_difference) : ""));
}

void print_conclusion(const Comparison& comparison) {
  print_line(
      "\nattention saved   what attention keeps for backward beyond q, k, v and o: two numbers a row when\n"
      "                  fused, and every probability when not\n"
      "other saved       all other activations that are kept for backward\n"
      "logits            the most that exist at once\n"
      "model             parameters, their gradients and the optimiser's state\n"
      "peak              measured; it also has backward's temporaries, so it is not the sum\n"
      "gradient diff.    the largest, against the first row of that context");
  const char* gap = "\n";
  for (const std::string& finding : comparison.findings()) print_line(std::exchange(gap, "") + finding);
}

}  // namespace

int compare(const Context& context) {
  const Arguments& args = context.args;
  const auto outputs = checked_outputs(args);
  Comparison comparison{.setup = context.step_setup("tiny")};
  StepSetup& setup = comparison.setup;
  setup.training.batch = context.settings.batch.value_or(1);
  setup.repeats = context.device == Device::cuda ? 3 : 1;
  if (!args.lengths.empty()) comparison.contexts = args.lengths;
  comparison.attentions = context.backends(comparison.attentions);
  comparison.recomputes = context.recomputes(comparison.recomputes);
  if (context.settings.data) {
    const std::string text = context.corpus().text(false);
    const Tokenizer tokenizer = Tokenizer::characters(text);
    setup.data = Dataset(tokenizer.encode(text));
    setup.model.vocab = std::max(tokenizer.size(), context.settings.vocab.value_or(0));
    comparison.data_names = *context.settings.data;
  }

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
  for (const auto& [path, writer] : outputs) {
    detail::write_small_file(path, writer(comparison));
    print_note("Wrote " + path);
  }
  return 0;
}

}  // namespace ft::cli
