#include "flashtape/train/run/run_length.h"

#include <cmath>

namespace ft::detail {
namespace {

// In passes over a text: where a model starts to learn it by heart, and where regularisation no longer makes
// up for that.
struct Overfitting {
  double starts, wins;
};

// The tables of a speedrun model memorise a text much sooner.
Overfitting overfitting_of(const Settings& settings) {
  return settings.preset == "speedrun" ? Overfitting{1, 4} : Overfitting{3, 12};
}

// That a run makes by its own choice. A trained model soon has little left to learn but the data itself.
double most_passes(const Settings& settings) { return settings.init ? 3 : overfitting_of(settings).wins; }

struct Regularisation {
  double dropout, weight_decay;
};

// For a scaled preset.
Regularisation regularisation_for(const Settings& settings, double passes) {
  const Overfitting overfitting = overfitting_of(settings);
  const double risk = std::clamp(
      std::log(passes / overfitting.starts) / std::log(overfitting.wins / overfitting.starts), 0.0, 1.0);
  const Preset preset = settings.chosen_preset();
  return {std::round(20 * risk) / 100,
          preset.recipe(preset.config()).optimizer.weight_decay * std::round(10 + 10 * risk) / 10};
}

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
    const double weights =
        multiplied_weights(config) - 0.75 * vocab * config.width;  // the head counts little
    if (most_tokens < 3 * weights) break;
    const double tokens = std::min(most_tokens, budget.affordable_tokens(config, options));
    const double loss = 1 / std::sqrt(weights) + 4 / std::sqrt(tokens);
    if (loss < lowest_loss) chosen = depth, lowest_loss = loss;
  }
  return chosen;
}

double steps_of_passes(const Prepared& parts, double passes) {
  const TrainOptions& options = parts.options;
  if (const std::optional<PackedExamples>& packed = parts.training.packed())
    return std::ceil(packed->rows_of_epochs(options.seed, passes) / options.batch / options.accumulate);
  const auto rows = static_cast<double>(parts.training.size(context_for(*parts.model, options.context)));
  return std::ceil(passes * (rows / options.batch / options.accumulate));
}

// Fine-tuning may be short, and its best model may come after any epoch.
void fit_intervals_to_fine_tuning(const Settings& asked, Settings& settings, Prepared& parts) {
  TrainOptions& options = parts.options;
  if (!asked.warmup)
    settings.warmup = options.warmup_steps = std::min(options.warmup_steps, options.steps / 10);
  const int fewest = std::min(10, (options.steps + 2) / 3);
  if (!asked.eval_every && !asked.minutes)
    settings.eval_every = options.eval_every =
        static_cast<int>(std::clamp<double>(steps_of_passes(parts, 1), fewest, options.eval_every));
}

}  // namespace

void fit_preset_to_text(Settings& settings, int vocab, int64_t tokens, TimeBudget* budget) {
  const Overfitting overfitting = overfitting_of(settings);
  const auto size = static_cast<double>(tokens);
  if (!settings.depth)
    settings.depth = budget != nullptr ? choose_depth(settings, vocab, overfitting.wins * size, *budget)
                                       : Preset::kDefaultDepth;
  const auto [config, options] = preset_at(settings, *settings.depth, vocab);
  const double planned = budget != nullptr
                             ? budget->affordable_tokens(config, options)
                             : 1.0 * options.steps * options.batch * options.accumulate * config.context;
  const double passes =
      settings.epochs.value_or(settings.steps ? planned / size : std::min(planned / size, overfitting.wins));
  const Regularisation suited = regularisation_for(settings, passes);
  settings.dropout = settings.dropout.value_or(suited.dropout);
  settings.weight_decay = settings.weight_decay.value_or(suited.weight_decay);
}

void regularise_for_length(const Settings& given, Settings& settings, Prepared& parts, const Note& note) {
  const std::optional<Dataset>& text = parts.training.text();
  if (!parts.text || !text || !settings.chosen_preset().is_scaled()) return;
  TrainOptions& options = parts.options;
  const double passes =
      options.steps * tokens_of_a_step(options, parts.training) / static_cast<double>(text->size());
  const Regularisation suited = regularisation_for(settings, passes);
  if (given.dropout || suited.dropout <= settings.dropout.value_or(0)) return;
  GptConfig config = parts.text->saved.config();
  settings.dropout = options.dropout = config.dropout = suited.dropout;
  if (!given.weight_decay)
    settings.weight_decay = std::max(suited.weight_decay, options.optimizer.weight_decay);
  const OptimizerOptions regularised = settings.recipe_for(config).optimizer;
  options.optimizer.weight_decay = regularised.weight_decay;
  options.optimizer.parameter_groups = regularised.parameter_groups;
  note(join("Dropout rises to ", suited.dropout, ", and weight decay is ", regularised.weight_decay,
            ", or so many passes would overfit this data; --dropout overrides that"));
}

void lower_rate_of_short_run(Settings& settings, Prepared& parts, const Note& note) {
  constexpr double kStepsToRecover = 2000, kLeastShare = 0.2;
  const double share = std::max(kLeastShare, std::sqrt(parts.options.steps / kStepsToRecover));
  if (!parts.text || !parts.training.text() || !settings.preset || settings.lora || share >= 1) return;
  settings.learning_rate = parts.options.optimizer.learning_rate *= share;
  note(join("The run is short, so its learning rate is ", std::lround(100 * share),
            "% of the recipe's; --learning-rate overrides that"));
}

int most_steps(const Settings& settings, const Prepared& parts) {
  return static_cast<int>(parts.text ? std::min(steps_of_passes(parts, most_passes(settings)), 1e9) : 1e9);
}

std::vector<int> stretches_from_here(const Settings& stored, int step, int steps) {
  std::vector<int> stretches = stored.stretches.value_or(std::vector<int>());
  int length = stored.steps.value_or(steps);
  if (length == steps) return stretches;
  // A run that repeats another has the changes that are still to come too.
  for (; stretches.size() >= 2 && stretches.end()[-2] > step; stretches.resize(stretches.size() - 2))
    length = stretches.back();
  if (step < length) stretches.insert(stretches.end(), {step, length});
  stretches.insert(stretches.end(), {step, step});
  return stretches;
}

void resolve_length(const Settings& asked, Settings& settings, Prepared& parts, TimeBudget* budget,
                    int steps_done, const Note& note) {
  TrainOptions& options = parts.options;
  if (asked.epochs) {
    require(!parts.training.is_generated(), "generated data has no epochs; use --steps or --minutes");
    const double steps = steps_of_passes(parts, *asked.epochs);
    require(steps <= INT32_MAX, *asked.epochs, " epochs would be over 2^31 steps");
    options.steps = static_cast<int>(steps);
  } else if (budget != nullptr) {
    const int fitting = budget->fit(parts, asked, settings, steps_done);
    options.eval_every = settings.eval_every.value_or(0);
    options.steps = std::min(fitting, most_steps(settings, parts));
    const char* more = steps_done > 0 ? " more" : "";
    const std::string depth = settings.depth && !asked.depth ? join("depth ", *settings.depth, " and ") : "";
    if (fitting == 1) {
      note(
          "Starting, evaluating and saving take all of --minutes, so the run has only one step; give it more "
          "time");
    } else if (options.steps < fitting) {
      note(join(
          "Chose ", depth, options.steps, more, " steps, which end early: more than ", most_passes(settings),
          " passes would overfit this data. More data would use the time, and --epochs goes past the limit"));
      if (!asked.eval_every) settings.eval_every = options.eval_every = options.steps / 10 + 1;
    } else {
      note(join("Chose ", depth, "about ", options.steps, more, " steps to end in ", *asked.minutes,
                asked.minutes == 1 ? " minute" : " minutes"));
    }
    options.steps += steps_done;
  } else if (!asked.steps && parts.training.packed() && parts.text) {
    options.steps = most_steps(settings, parts);
  } else if (!asked.steps && parts.text && (settings.init || settings.chosen_preset().is_scaled())) {
    options.steps = std::min(options.steps, most_steps(settings, parts));
  }
  if (settings.init && parts.text) fit_intervals_to_fine_tuning(asked, settings, parts);
  settings.steps = options.steps;
  settings.epochs.reset();
  settings.minutes.reset();
  if (parts.text && options.warmup_steps > options.steps && !asked.warmup)
    note(join("The run ends within its warm-up of ", options.warmup_steps, " steps; --warmup shortens that"));
}

}  // namespace ft::detail
