#include "flashtape/train/cli/command.h"

namespace ft::cli {

const char* demo_text();  // the build makes it from the project's own sources

namespace {

struct DemoCommand : Command {
  DemoCommand(CLI::App& parent, const Task& own)
      : Command(parent, own, "demo",
                "Train a small GPT with fused and with unfused attention, and compare the two",
                detail::kDemo) {
    set_help("--steps", "Number of optimiser steps for each of the two models; default: 1200");
    describe_use({"--steps"}, {"demo --steps 300"});
  }
  int run() override;
};

constexpr const char* kDemoColumns = "{:<9}  {:>8}  {:>15}  {:>11}  {:>9}";

size_t attention_bytes_of_a_step(const Gpt& model, const Batch& batch) {
  const Tape tape;
  model.loss(batch.inputs, batch.targets);
  return attention_saved_bytes(model.device());
}

int DemoCommand::run() {
  const Tokenizer tokenizer = Tokenizer::characters(demo_text());
  const auto [training, held_out] = Dataset(tokenizer.encode(demo_text())).split(0.1);
  GptConfig config{.layers = 2, .heads = 4, .width = 64, .context = 128, .vocab = tokenizer.size()};
  const TrainOptions options{.steps = settings.steps.value_or(1200),
                             .batch = 6,
                             .optimizer = {.learning_rate = 3e-3},
                             .eval_every = 0,
                             .seed = seed()};
  print_note(
      fmt::format("Training one small GPT twice from one seed, on {} characters of Flashtape's own source.\n"
                  "Device: {}; {} steps at context {}\n",
                  training.size(), describe(device), options.steps, config.context));
  if (!json)
    print_line(
        fmt::format(kDemoColumns, "attention", "val loss", "attention saved", "peak memory", "tokens/s"));

  const std::string prompt = "  const Tensor ";
  std::string text;
  for (const Backend backend : {Backend::fused, Backend::unfused}) {
    const std::string name(name_of(backend));
    config.attention = backend;
    random::seed(seed());
    const Gpt model(config, device, dtype);
    const size_t saved =
        attention_bytes_of_a_step(model, training.random_batch(options.batch, config.context, 0, 0));
    const TrainReport last = ft::train(model, training, held_out, options, [&](const TrainReport& report) {
      show_progress(report, options.steps, name + ": ");
      return true;
    });
    const double val_loss = last.val_loss.value_or(0);
    if (backend == Backend::fused) {
      text = tokenizer.decode(
          generate(model, tokenizer.encode(prompt), {.tokens = 240, .temperature = 0.6, .seed = seed()}));
    }
    if (json) {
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
  if (json) {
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

}  // namespace

std::unique_ptr<Command> add_demo(CLI::App& parent, const Task& task) {
  return std::make_unique<DemoCommand>(parent, task);
}

}  // namespace ft::cli
