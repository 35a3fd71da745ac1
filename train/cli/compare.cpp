#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

using memory::format_bytes;

constexpr const char* kColumns = "{:>7}  {:<13} {:>10} {:>11} {:>10} {:>10} {:>10} {:>11} {:>10}";

std::string label_of(const ComparisonRow& row) {
  return std::string(name_of(row.attention)) +
         (row.recompute == Recompute::none ? "" : fmt::format("+{}", name_of(row.recompute)));
}

void print_row(const ComparisonRow& row) {
  if (!row.step)
    return print_line(fmt::format("{:>7}  {:<13} out of memory: it would take {}", row.context, label_of(row),
                                  format_bytes(row.planned_peak_bytes)));
  const StepMeasurement& s = *row.step;
  print_line(fmt::format(kColumns, row.context, label_of(row), format_bytes(s.attention_saved_bytes),
                         format_bytes(s.saved_bytes - s.attention_saved_bytes), format_bytes(s.logit_bytes),
                         format_bytes(s.model_bytes), format_bytes(s.peak_bytes),
                         fmt::format("{:.1f} ms", s.step_ms),
                         row.gradient_difference ? fmt::format("{:.1e}", *row.gradient_difference) : ""));
}

void print_conclusion(const std::vector<ComparisonRow>& rows) {
  print_line(
      "\nattention saved   what attention keeps for backward beyond q, k, v and o: two numbers a row when\n"
      "                  fused, and every probability when not\n"
      "other saved       all other activations that are kept for backward\n"
      "logits            the most that exist at once\n"
      "model             parameters, their gradients and the optimiser's state\n"
      "peak              measured; it also has backward's temporaries, so it is not the sum\n"
      "gradient diff.    the largest, against the first row of that context");
  std::vector<std::string> lines;
  const auto ratio = [](size_t a, size_t b) { return static_cast<double>(a) / static_cast<double>(b); };
  for (const ComparisonRow& a : rows) {
    for (const ComparisonRow& b : rows) {
      const bool twins = a.context == b.context && a.recompute == b.recompute &&
                         a.attention == Backend::unfused && b.attention == Backend::fused;
      if (!twins || !a.step || !b.step || b.step->attention_saved_bytes == 0 ||
          a.recompute != rows[0].recompute)
        continue;
      lines.push_back(
          fmt::format("At context {}, unfused attention keeps {:.0f} times as much, and the whole step takes "
                      "{:.1f} times the memory.",
                      a.context, ratio(a.step->attention_saved_bytes, b.step->attention_saved_bytes),
                      ratio(a.step->peak_bytes, b.step->peak_bytes)));
    }
  }
  if (!lines.empty()) print_line("\n" + lines.front() + (lines.size() > 1 ? "\n" + lines.back() : ""));
}

}  // namespace

int compare(const Context& context) {
  const Arguments& args = context.args;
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

  print_note(fmt::format(
      "Training steps at batch {} in {}: {} layers, {} heads, width {}\nDevice: {}; memory limit {}\n",
      setup.training.batch, name_of(setup.dtype), setup.model.layers, setup.model.heads, setup.model.width,
      describe(setup.device), format_bytes(memory::limit(setup.device))));
  if (!args.json) {
    print_line(fmt::format(kColumns, "", "", "attention", "other", "", "", "", "", "gradient"));
    print_line(fmt::format(kColumns, "context", "attention", "saved", "saved", "logits", "model", "peak",
                           "step", "diff."));
  }
  comparison.run(
      [](const ComparisonRow& row) {
        show_progress(fmt::format("running {} at context {}", label_of(row), row.context));
      },
      [&](const ComparisonRow& row) { args.json ? print_line(to_json(row)) : print_row(row); });
  if (!args.json) print_conclusion(comparison.rows);
  return 0;
}

}  // namespace ft::cli
