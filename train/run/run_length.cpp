#include "flashtape/train/run/run_length.h"

#include <cmath>

namespace ft::detail {
namespace {

std::pair<GptConfig, TrainOptions> preset_at(Settings settings, int depth, int vocab) {
  settings.depth = depth;
  settings.vocab = vocab;
  return {settings.model(), settings.recipe()};
}

// A scaling law: the loss that remains falls with the root of the weights, and with the root of the tokens.
// The factor between the two fits short runs on both devices. A model must also not outgrow its text.
int choose_depth(const Settings& settings, int vocab, double most_tokens, TimeBudget& budget) {
  int chosen = 1;
  double lowest_loss = INFINITY;
  for (const int depth : {1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32}) {
    const auto [config, options] = preset_at(settings, depth, vocab);
    const double weights = multiplied_weights(config);
    if (most_tokens < 3 * weights) break;
    const double tokens = std::min(most_tokens, budget.affordable_tokens(config, options));
    const double loss = 1 / std::sqrt(weights) + 3.5 / std::sqrt(tokens);
    if (loss < lowest_loss) chosen = depth, lowest_loss = loss;
  }
  return chosen;
}

}  // namespace

void fit_preset_to_text(Settings& settings, int vocab, int64_t tokens, TimeBudget* budget) {
  const auto size = static_cast<double>(tokens);
  if (!settings.depth)
    settings.depth = budget != nullptr ? choose_depth(settings, vocab, kMostPasses * size, *budget)
                                       : Preset::kDefaultDepth;
  const auto [config, options] = preset_at(settings, *settings.depth, vocab);
  const double planned = budget != nullptr
                             ? budget->affordable_tokens(config, options)
                             : 1.0 * options.steps * options.batch * options.accumulate * config.context;
  const double passes =
      settings.epochs.value_or(settings.steps ? planned / size : std::min(planned / size, kMostPasses));
  // Both grow with each doubling of the passes, from the point at which a model starts to learn the text by
  // heart.
  const double doublings = std::clamp(std::log2(passes / 3), 0.0, 4.0);
  settings.dropout = settings.dropout.value_or(std::round(5 * doublings) / 100);
  settings.weight_decay =
      settings.weight_decay.value_or(options.optimizer.weight_decay * std::round(1 + doublings));
}

double steps_of_a_pass(const Prepared& parts) {
  const TrainOptions& options = parts.options;
  const auto rows = static_cast<double>(parts.training.size(context_for(*parts.model, options.context)));
  return rows / options.batch / options.accumulate;
}

int most_steps(const Prepared& parts) {
  return static_cast<int>(parts.text ? std::min(std::ceil(kMostPasses * steps_of_a_pass(parts)), 1e9) : 1e9);
}

void resolve_length(const Settings& asked, Settings& settings, Prepared& parts, TimeBudget* budget,
                    const Note& note) {
  TrainOptions& options = parts.options;
  if (asked.epochs) {
    require(!parts.training.is_generated(), "generated data has no epochs; use --steps or --minutes");
    const double steps = std::ceil(*asked.epochs * steps_of_a_pass(parts));
    require(steps <= INT32_MAX, *asked.epochs, " epochs would be over 2^31 steps");
    options.steps = static_cast<int>(steps);
  } else if (budget != nullptr) {
    const int fitting = budget->fit(parts, asked, settings);
    options.eval_every = settings.eval_every.value_or(0);
    options.steps = std::min(fitting, most_steps(parts));
    const std::string depth = settings.depth && !asked.depth ? join("depth ", *settings.depth, " and ") : "";
    if (fitting == 1) {
      note(
          "Starting, evaluating and saving take all of --minutes, so the run has only one step; give it more "
          "time");
    } else if (options.steps < fitting) {
      note(join(
          "Chose ", depth, options.steps, " steps, which end early: more than ", kMostPasses,
          " passes would overfit this text. More text would use the time, and --epochs goes past the limit"));
      if (!asked.eval_every) settings.eval_every = options.eval_every = options.steps / 10 + 1;
    } else {
      note(join("Chose ", depth, "about ", options.steps, " steps to end in ", *asked.minutes,
                asked.minutes == 1 ? " minute" : " minutes"));
    }
  } else if (!asked.steps && parts.text && settings.chosen_preset().is_scaled()) {
    options.steps = std::min(options.steps, most_steps(parts));
  }
  settings.steps = options.steps;
  settings.epochs.reset();
  settings.minutes.reset();
  if (parts.text && options.warmup_steps > options.steps && !asked.warmup)
    note(join("The run ends within its warm-up of ", options.warmup_steps, " steps; --warmup shortens that"));
}

}  // namespace ft::detail
