#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {

const char* demo_text();  // the build makes it from the project's own sources

namespace {

constexpr const char* kDemoColumns = "{:<9}  {:>8}  {:>15}  {:>11}  {:>9}";

size_t attention_bytes_of_a_step(const Gpt& model, const Batch& batch) {
  const Tape tape;
  model.loss(batch.inputs, batch.targets);
  return attention_saved_bytes(model.device());
}

}  // namespace

int demo(const Context& context) {
  const Arguments& args = context.args;
  const Tokenizer tokenizer = Tokenizer::characters(demo_text());
  const auto [training, held_out] = Dataset(tokenizer.encode(demo_text())).split(0.1);
  GptConfig config{.layers = 2, .heads = 4, .width = 64, .context = 128, .vocab = tokenizer.size()};
  const TrainOptions options{.steps = context.settings.steps.value_or(1200),
                             .batch = 6,
                             .optimizer = {.learning_rate = 3e-3},
                             .eval_every = 0,
                             .seed = context.seed};
  print_note(
      fmt::format("Training one small GPT twice from one seed, on {} characters of Flashtape's own source.\n"
                  "Device: {}; {} steps at context {}\n",
                  training.size(), describe(context.device), options.steps, config.context));
  if (!args.json)
    print_line(
        fmt::format(kDemoColumns, "attention", "val loss", "attention saved", "peak memory", "tokens/s"));

  const std::string prompt = "  const Tensor ";
  std::string text;
  for (const Backend backend : {Backend::fused, Backend::unfused}) {
    const std::string name(name_of(backend));
    config.attention = backend;
    random::seed(context.seed);
    const Gpt model(config, context.device, context.dtype);
    const size_t saved =
        attention_bytes_of_a_step(model, training.random_batch(options.batch, config.context, 0, 0));
    const TrainReport last = ft::train(model, training, held_out, options, [&](const TrainReport& report) {
      show_progress(report, options.steps, name + ": ");
      return true;
    });
    const double val_loss = last.val_loss.value_or(0);
    if (backend == Backend::fused) {
      text = tokenizer.decode(generate(model, tokenizer.encode(prompt),
                                       {.tokens = 240, .temperature = 0.6, .seed = context.seed}));
    }
    if (args.json) {
      print_json({{"attention", name},
                  {"step", last.step},
                  {"train_loss", last.train_loss},
                  {"val_loss", val_loss},
                  {"attention_saved_bytes", saved},
                  {"peak_bytes", last.peak_bytes},
                  {"tokens_per_s", last.tokens_per_s}});
    } else {
      print_line(fmt::format(kDemoColumns, name, fmt::format("{:.3f}", val_loss), memory::format_bytes(saved),
                             memory::format_bytes(last.peak_bytes),
                             fmt::format("{:.0f}", last.tokens_per_s)));
    }
  }
  if (args.json) {
    print_json({{"text", text}});
    return 0;
  }
  print_line(
      fmt::format("\nBoth compute the same function, up to rounding. For backward, the fused op keeps two\n"
                  "numbers a row, and the unfused op every probability: {0} x {0} for each head.\n\n"
                  "The fused model's idea of C++, after these few seconds:\n\n{1}{2}\n\n"
                  "Next: 'compare' shows the gap grow with the context, and 'train' takes your own text.",
                  config.context, prompt, text));
  return 0;
}

}  // namespace ft::cli
