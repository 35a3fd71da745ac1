// How long a run is when its steps are not given, and what its recipe makes of that length.
#include "flashtape/train/tasks/length.h"

#include <cmath>

#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/train/tasks/draft.h"

namespace ft::detail {
namespace {

// In passes over a text: where weight decay alone stops making up for a model's learning it by heart, where a
// dropout of 0.2 does, and where more passes gain nothing.
struct Overfitting {
  double starts, strong, wins;
};

// The value tables of a speedrun model memorise a text sooner.
Overfitting overfitting_of(const Draft& draft) {
  if (draft.settings.preset == "speedrun") return {3, 9, 24};
  return {4, 14, draft.preset().is_scaled() ? 48.0 : 12.0};
}

// That a run makes by its own choice. A trained model soon has little left to learn but the data itself.
double most_passes(const Draft& draft) { return draft.settings.init ? 3 : overfitting_of(draft).wins; }

struct Regularisation {
  double dropout, weight_decay;
};

// For a scaled preset. Both rise with the logarithm of the passes. A little dropout costs more time than it
// gains, and a narrow model cannot spare much.
Regularisation regularisation_for(const Draft& draft, double passes) {
  const Overfitting overfitting = overfitting_of(draft);
  const auto rise = [&, most = draft.config().width >= 256 ? 1.5 : 1.0](double from) {
    return std::clamp(std::log(passes / from) / std::log(overfitting.strong / from), 0.0, most);
  };
  const Preset preset = draft.preset();
  const double dropout = std::round(20 * rise(overfitting.starts)) / 100;
  return {dropout >= 0.05 ? dropout : 0,
          preset.recipe(preset.config()).optimizer.weight_decay * std::round(10 + 10 * rise(1)) / 10};
}

// A table of n-grams gains from its size while the tokens that train it are new. After that, it only
// memorises.
void fit_ngrams(Draft& draft, double tokens, double passes) {
  constexpr double kMostPasses = 2.5, kTokensOfARow = 128, kLargestTable = 16;
  Settings& settings = draft.settings;
  if (settings.preset != "speedrun") return;
  const GptConfig config = draft.config();
  if (!settings.ngrams && config.width % std::ssize(config.ngrams) != 0) settings.ngrams = std::vector{2};
  const double size = std::clamp(tokens / kTokensOfARow / config.vocab, 4.0, kLargestTable);
  const bool has_table = passes <= kMostPasses || draft.asked.ngrams;
  settings.ngram_table = settings.ngram_table.value_or(has_table ? static_cast<int>(std::lround(size)) : 0);
}

// The fastest of a few products of a typical shape.
double measure_flops(Device device, DType dtype) {
  const int64_t rows = device == Device::cuda ? 32768 : 128 * thread_count(), in = 512, out = 2048;
  const random::ScopedState restore_on_exit;
  const Tensor x = random::normal({rows, in}, 1, dtype, device),
               weight = random::normal({out, in}, 1, dtype, device);
  double seconds = INFINITY;
  for (int attempt = 0; attempt < 8; ++attempt) {
    const Stopwatch watch;
    linear(x, weight);
    synchronize(device);
    seconds = std::min(seconds, watch.seconds());
  }
  return 2.0 * static_cast<double>(rows * in * out) / seconds;
}

// Estimates how much a model could train in `minutes`, without making it. A Run counts its steps from real
// ones.
class SpeedEstimate {
 public:
  explicit SpeedEstimate(const Draft& draft)
      : device_(draft.compute.device),
        deadline_{draft.settings.minutes.value_or(0), Stopwatch(draft.options.started),
                  draft.options.purpose == ResolveOptions::Purpose::train ? draft.options.group : Group()},
        flops_per_second_(deadline_.agreed(measure_flops(device_, draft.compute.dtype)) *
                          draft.options.group.size()) {}

  // The narrower a model is, the more of its step goes to other work than products. The figures fit an H100
  // and two Zen 4 cores.
  double affordable_tokens(const GptConfig& config, const TrainOptions& options) const {
    constexpr double kLaunchSecondsOfALayer = 1.5e-4;
    const double width_of_half_speed = device_ == Device::cuda ? 300 : 80;
    const double efficiency = config.width / (config.width + width_of_half_speed);
    const int context = options.context > 0 ? options.context : config.context;
    const double tokens = 1.0 * options.batch * context;
    const double flops =
        6 * tokens * (multiplied_weights(config) + 1.0 * config.layers * config.width * context);
    const double seconds = flops / (flops_per_second_ * efficiency) + config.layers * kLaunchSecondsOfALayer;
    return tokens * std::max(0.0, deadline_.seconds_left()) / seconds;
  }

 private:
  Device device_;
  Deadline deadline_;
  double flops_per_second_;  // of a matrix product, on all ranks together
};

// A scaling law: the loss that remains falls with the root of the weights, and with the root of the tokens.
// The factor between the two fits short runs on both devices. A model must also not outgrow its text.
int choose_depth(Draft trial, double text_tokens, const SpeedEstimate& speed) {
  const double most_tokens = text_tokens * overfitting_of(trial).wins;
  int chosen = 1;
  double lowest_loss = INFINITY;
  for (const int depth : {1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32}) {
    trial.settings.depth = depth;
    const GptConfig config = trial.config();
    const double weights =
        multiplied_weights(config) - 0.75 * config.vocab * config.width;  // the head counts little
    if (weights > 4 * text_tokens) break;
    const double tokens = std::min(most_tokens, speed.affordable_tokens(config, trial.recipe()));
    const double loss = 1 / std::sqrt(weights) + 4 / std::sqrt(tokens);
    if (loss < lowest_loss) chosen = depth, lowest_loss = loss;
  }
  return chosen;
}

// The run's steps in all. With `minutes`, they are only an estimate.
int planned_steps(const Draft& draft) {
  const Settings& settings = draft.settings;
  const TrainOptions recipe = draft.recipe();
  const BatchSource& data = draft.task.training;
  if (settings.steps) return *settings.steps;
  if (settings.epochs) {
    const double steps = steps_of_epochs(data, recipe, *settings.epochs);
    require(steps <= INT32_MAX, *settings.epochs, " epochs would be over 2^31 steps");
    return static_cast<int>(steps);
  }
  if (!draft.most_epochs) return recipe.steps;
  const double most = std::min(steps_of_epochs(data, recipe, *draft.most_epochs), 1e9);
  if (settings.minutes && draft.start.model && !draft.own.model) {
    const double steps =
        SpeedEstimate(draft).affordable_tokens(draft.config(), recipe) / tokens_of_a_step(recipe, data);
    return static_cast<int>(std::clamp(steps, 1.0, most)) +
           (draft.options.resumed != nullptr ? draft.options.resumed->step : 0);
  }
  if (settings.init && draft.has_chats) return static_cast<int>(most);
  return settings.init || draft.preset().is_scaled() ? static_cast<int>(std::min<double>(recipe.steps, most))
                                                     : recipe.steps;
}

// Fine-tuning may be short, and its best model may come after any epoch.
void fit_intervals_to_fine_tuning(Draft& draft, int steps) {
  Settings& settings = draft.settings;
  const TrainOptions recipe = draft.recipe();
  settings.warmup = settings.warmup.value_or(std::min(recipe.warmup_steps, steps / 10));
  if (settings.eval_every || settings.minutes || recipe.eval_every == 0) return;
  const double each_epoch = steps_of_epochs(draft.task.training, recipe, 1),
               fewest = std::min(10.0, std::ceil(steps / 3.0));
  settings.eval_every = static_cast<int>(std::min<double>(std::max(each_epoch, fewest), recipe.eval_every));
}

// For a scaled preset's model that is trained further. It only ever raises the dropout and the weight decay.
void regularise_for_length(Draft& draft, int steps) {
  Settings& settings = draft.settings;
  const BatchSource& text = draft.task.training;
  const TrainOptions recipe = draft.recipe();
  const Regularisation suited = regularisation_for(
      draft, steps * tokens_of_a_step(recipe, text) / static_cast<double>(text.facts().count));
  if (draft.given.dropout || suited.dropout <= settings.dropout.value_or(0)) return;
  settings.dropout = suited.dropout;
  settings.weight_decay =
      draft.given.weight_decay.value_or(std::max(suited.weight_decay, recipe.optimizer.weight_decay));
  draft.note(join("Dropout rises to ", suited.dropout, ", and weight decay is ", *settings.weight_decay,
                  ", or so many passes would overfit this data; --dropout overrides that"));
}

// A preset's peak rate undoes much of what a trained model knows, and a short run on text cannot win that
// back.
void lower_rate_of_short_run(Draft& draft, int steps) {
  constexpr double kStepsToRecover = 2000, kLeastShare = 0.2;
  const double share = std::max(kLeastShare, std::sqrt(steps / kStepsToRecover));
  if (draft.asked.learning_rate || !draft.settings.preset || draft.settings.lora || share >= 1) return;
  draft.settings.learning_rate = draft.recipe().optimizer.learning_rate * share;
  draft.note(join("The run is short, so its learning rate is ", std::lround(100 * share),
                  "% of the recipe's; --learning-rate overrides that"));
}

}  // namespace

double steps_of_epochs(const BatchSource& data, const TrainOptions& options, double epochs) {
  return std::ceil(data.rows_in(epochs, options.context, options.seed) / options.batch / options.accumulate);
}

void fit_preset_to_text(Draft& draft, int64_t tokens) {
  Settings& settings = draft.settings;
  const auto size = static_cast<double>(tokens);
  const double most = overfitting_of(draft).wins;
  const std::optional<SpeedEstimate> speed =
      settings.minutes ? std::optional<SpeedEstimate>(draft) : std::nullopt;
  if (speed && !settings.depth) {
    settings.depth = choose_depth(draft, size, *speed);
    draft.note(join("Chose depth ", *settings.depth, " for this text and this time"));
  }
  settings.depth = settings.depth.value_or(Preset::kDefaultDepth);
  const GptConfig config = draft.config();
  const TrainOptions recipe = draft.recipe();
  const double planned = speed ? speed->affordable_tokens(config, recipe)
                               : 1.0 * recipe.steps * recipe.batch * recipe.accumulate * config.context;
  const double passes =
      settings.epochs.value_or(settings.steps ? planned / size : std::min(planned / size, most));
  const Regularisation suited = regularisation_for(draft, passes);
  fit_ngrams(draft, passes * size, passes);
  settings.dropout = settings.dropout.value_or(suited.dropout);
  settings.weight_decay = settings.weight_decay.value_or(suited.weight_decay);
}

void choose_length(Draft& draft) {
  Settings& settings = draft.settings;
  if (settings.data) draft.most_epochs = most_passes(draft);
  // A task's text has rows only once it has a context, which by default is its model's.
  if (settings.epochs && draft.recipe().context == 0 && draft.task.training.facts().is_text)
    settings.context =
        context_for(*draft.own.make_model({draft.compute.device, draft.compute.dtype, 0}, 0), 0);
  const int steps = planned_steps(draft);
  settings.epochs.reset();
  if (!settings.minutes) settings.steps = steps;
  if (!settings.data) return;

  if (settings.init) fit_intervals_to_fine_tuning(draft, steps);
  if (draft.has_chats) return;
  const bool is_resumed = draft.checkpoint() != nullptr;
  const bool trains_further =
      is_resumed ? steps > draft.options.resumed->settings.steps : settings.init.has_value();
  if (trains_further && draft.preset().is_scaled()) regularise_for_length(draft, steps);
  if (trains_further && !is_resumed) lower_rate_of_short_run(draft, steps);
}

}  // namespace ft::detail
