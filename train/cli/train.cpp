#include <csignal>
#include <filesystem>

#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

constexpr double kHeldOut = 0.1;

volatile std::sig_atomic_t stop_signal = 0;

// The first Ctrl-C lets the run save; a second one ends it at once.
void ask_to_stop(int signal) {
  stop_signal = signal;
  std::signal(signal, SIG_DFL);
}

// So that a bad --out shows before the training, and not after it.
void prepare_folder(const std::filesystem::path& out, bool overwrite) {
  require(overwrite || !(holds_model(out) || holds_model(out / "best")), out.string(),
          " already holds a model; choose another --out, or pass --overwrite");
  std::error_code error;
  std::filesystem::create_directories(out / "best", error);
  require(!error, "cannot write to ", out.string(), ": ", error.message());
}

Fields fields_of(const TrainReport& r) {
  return {{"step", r.step},
          {"train_loss", r.train_loss},
          {"val_loss", r.val_loss ? Field::Value(*r.val_loss) : nullptr},
          {"learning_rate", r.learning_rate},
          {"tokens_per_s", r.tokens_per_s},
          {"peak_bytes", r.peak_bytes}};
}

}  // namespace

int train(const Context& context) {
  const Arguments& args = context.args;
  const detail::Stopwatch watch;
  const std::filesystem::path out = args.out;
  const TrainOptions options = context.recipe("tiny");
  GptConfig config = context.model("tiny");
  const std::string text = context.text();
  const Tokenizer tokenizer = args.tokenizer == "byte" ? Tokenizer::bytes() : Tokenizer::characters(text);
  const auto [training, held_out] = Dataset(tokenizer.encode(text)).split(kHeldOut);
  require(held_out.size() > config.context, "too little text: it has ", training.size() + held_out.size(),
          " tokens, and a context of ", config.context, " needs ", 10 * config.context + 1,
          " so that the held-out tenth has ", config.context + 1, "; add text, or lower --context");
  prepare_folder(out, args.overwrite);
  config.vocab = tokenizer.size();
  const Gpt model(config, context.device, context.dtype);
  print_note(fmt::format(
      "Model: {}, {} attention\nData: {} tokens to train on, {} held out, vocabulary {}\nDevice: {}",
      describe(model), name_of(config.attention), training.size(), held_out.size(), config.vocab,
      describe(context.device)));

  std::signal(SIGINT, ask_to_stop);
  std::signal(SIGTERM, ask_to_stop);
  std::optional<double> best_loss;
  int best_step = 0;
  const TrainReport last = ft::train(model, training, held_out, options, [&](const TrainReport& report) {
    const bool goes_on = stop_signal == 0 && report.step < options.steps;
    if (report.val_loss || !goes_on) save_model(out, model, tokenizer);
    if (report.val_loss && (!best_loss || *report.val_loss < *best_loss)) {
      save_model(out / "best", model, tokenizer);
      best_loss = report.val_loss;
      best_step = report.step;
    }
    if (!goes_on) return false;
    if (args.json) {
      print_json(fields_of(report));
    } else if (report.val_loss) {
      print_line(fmt::format("step {:>6}  train loss {:.4f}  val loss {:.4f}", report.step, report.train_loss,
                             *report.val_loss));
    }
    show_progress(report, options.steps);
    return true;
  });

  const bool finished = last.step == options.steps;
  if (args.json) {
    Fields summary = fields_of(last);
    summary.insert(summary.end(), {{"best_val_loss", best_loss ? Field::Value(*best_loss) : nullptr},
                                   {"best_step", best_step},
                                   {"seconds", watch.seconds()},
                                   {"finished", finished}});
    print_json(summary);
  } else {
    if (best_loss && best_step != last.step) {
      print_line(fmt::format("The best val loss was {:.4f}, at step {}; that model is in {}", *best_loss,
                             best_step, (out / "best").string()));
    }
    print_line(fmt::format("{} step {} after {}: train loss {:.4f}{}, {:.0f} tokens/s, peak {}; saved in {}",
                           finished ? "Finished at" : "Stopped at", last.step,
                           format_seconds(watch.seconds()), last.train_loss,
                           last.val_loss ? fmt::format(", val loss {:.4f}", *last.val_loss) : "",
                           last.tokens_per_s, memory::format_bytes(last.peak_bytes), out.string()));
  }
  return finished ? 0 : 128 + stop_signal;
}

}  // namespace ft::cli
