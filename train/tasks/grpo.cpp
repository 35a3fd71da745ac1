// Group relative policy optimisation (Shao et al., 2024). A step samples a group of replies to each prompt,
// and makes each likelier by how much its reward stands out in its group. Each reply is learned from once, by
// the weights that sampled it. So the paper's ratio of probabilities is 1, and there is nothing to clip.
#include <cmath>
#include <numeric>

#include "flashtape/core/philox.h"
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/reduce/reduce.h"
#include "flashtape/train/score.h"
#include "flashtape/train/tasks/answers.h"
#include "flashtape/train/tasks/draft.h"

namespace ft::detail {
namespace {

struct GrpoOptions {
  int group, tokens, context;
  uint64_t seed;
  bool graph;
  Group ranks;
  Note note;
};

// By how many of their standard deviations each reward is above their mean. Equal ones get exactly 0.
std::vector<double> advantages_of(std::span<const double> rewards) {
  std::vector<double> advantages(rewards.size());
  if (std::ranges::min(rewards) == std::ranges::max(rewards)) return advantages;
  const auto count = static_cast<double>(rewards.size());
  const double mean = std::reduce(rewards.begin(), rewards.end()) / count;
  double squares = 0;
  for (const double reward : rewards) squares += (reward - mean) * (reward - mean);
  const double deviation = std::sqrt(squares / (count - 1)) + 1e-4;
  std::ranges::transform(rewards, advantages.begin(),
                         [&](double reward) { return (reward - mean) / deviation; });
  return advantages;
}

class Grpo : public Model {
 public:
  Grpo(const std::shared_ptr<const LanguageModel>& policy, NumberedRows prompts, Examiner examiner,
       GrpoOptions options)
      : Model(policy->parameters()),
        policy_(policy),
        prompts_(std::move(prompts)),
        examiner_(std::move(examiner)),
        options_(std::move(options)),
        shareable_(ExampleBatch::shareable_length(*policy)) {}

  bool is_dynamic() const override { return true; }

  // Adds, for P prompts with G replies each: "rewards", "lengths" and "weights" [P, G]; and "replies" and
  // "sampled" [P, G, tokens], which are their ids with any end token, and the sampler's log-probabilities of
  // those.
  NamedTensors prepare(const NamedTensors& rows, int step) const override {
    const std::vector<const ChatRow*> prompts = prompts_.named_by(rows);
    const int64_t group = step > 0 ? options_.group : 1, tokens = options_.tokens;
    const std::vector<Generation> generations = sample(prompts, group, step);
    std::vector<double> rewards(prompts.size() * group), lengths(rewards.size()), weights;
    std::vector<int32_t> replies(rewards.size() * tokens);
    std::vector<float> sampled(replies.size());
    for (const Generation& reply : generations) {
      const int64_t i = reply.request;
      rewards[i] = examiner_.reward_of(*prompts[i / group], examiner_.answer_to(*prompts[i / group], reply));
      lengths[i] = static_cast<double>(reply.log_probabilities.size());
      const auto end = std::ranges::copy(reply.ids, replies.begin() + i * tokens).out;
      if (reply.stop_token) *end = *reply.stop_token;
      std::ranges::copy(reply.log_probabilities, sampled.begin() + i * tokens);
    }
    // The trainer takes the mean over prompts, and these weights make that the mean over all tokens of the
    // step.
    const auto of_all_ranks = [&](double own) {
      return step > 0 && !dry_run() ? options_.ranks.sum(own) : own;
    };
    const double all_tokens = of_all_ranks(std::reduce(lengths.begin(), lengths.end()));
    const double scale = of_all_ranks(static_cast<double>(prompts.size())) / all_tokens;
    for (size_t first = 0; first < rewards.size(); first += group) {
      for (const double advantage : advantages_of(std::span(rewards).subspan(first, group)))
        weights.push_back(advantage * scale);
    }
    if (step > 0 && !dry_run()) watch_for_ties(weights);
    NamedTensors batch = rows;
    const Shape each{rows.rows(), group}, of_tokens{rows.rows(), group, tokens};
    batch.set("rewards", Tensor::from(rewards, each));
    batch.set("lengths", Tensor::from(lengths, each));
    batch.set("weights", Tensor::from(weights, each));
    batch.set("replies", Tensor::from(replies, of_tokens));
    batch.set("sampled", Tensor::from(sampled, of_tokens));
    return batch;
  }

  // Its value is the negative mean reward, and its gradient is the estimate of that one's.
  Var loss(const NamedTensors& batch, const Pass& pass) const override {
    const Var reward = mean(batch["rewards"]);
    pass.metric("reward", reward);
    pass.metric("reply_tokens", mean(batch["lengths"]));
    const auto on_device = [&](const Tensor& x) { return x.to(accumulator_of(dtype())).to(device()); };
    if (!pass.training) return 0 - reward;  // -reward would be printed as -0

    const UsefulReplies useful = useful_replies_of(batch);
    const Var of_tokens =
        ExampleBatch(*policy_, useful.examples, shareable_).log_probabilities(*policy_, pass);
    pass.metric("tied_groups", Tensor::full({}, useful.tied_groups));
    pass.metric("sampler_gap", mean(abs(Var(of_tokens.value()) - on_device(Tensor::from(useful.sampled)))));
    const Var objective = sum(of_tokens * on_device(Tensor::from(useful.weights)));
    // The bracket is 0, but it carries the gradient.
    return (objective.value() - objective) - on_device(reward.value());
  }

 private:
  // The replies that have something to teach, with a weight and a log-probability for each of their tokens.
  struct UsefulReplies {
    std::vector<TokenExample> examples;
    std::vector<double> weights, sampled;
    double tied_groups = 0;  // as a share
  };

  void watch_for_ties(const std::vector<double>& weights) const {
    constexpr int kTooMany = 5;
    tied_steps_ = std::ranges::count(weights, 0.0) == std::ssize(weights) ? tied_steps_ + 1 : 0;
    if (tied_steps_ == kTooMany)
      options_.note(join("For ", kTooMany,
                         " steps, all replies to each prompt have had the same reward, so the model has "
                         "nothing to learn from. ",
                         "The prompts may be too hard or too easy; `generate --samples` shows the replies"));
  }

  int room_after(const ChatRow& prompt) const {
    return static_cast<int>(
        std::min<int64_t>(options_.tokens, options_.context + 1 - prompt.example.length()));
  }

  // Training samples from the model as it is, with no temperature or filter, and evaluation is greedy. A dry
  // run only starts, which takes all of the memory.
  std::vector<Generation> sample(const std::vector<const ChatRow*>& prompts, int64_t group, int step) const {
    const ScopedAdapter faster(*policy_, ScopedAdapter::merged);
    Generator generator(*policy_);
    std::map<const ChatRow*, int> samples;  // A step may have a prompt twice.
    for (const ChatRow* prompt : prompts) {
      const SamplingOptions options = examiner_.for_replies(
          {.tokens = room_after(*prompt),
           .temperature = step > 0 ? 1.0 : 0.0,
           .seed = Philox(options_.seed).bits64(int64_t{step} << 32 | prompts_.number_of(prompt)),
           .graph = options_.graph});
      for (int64_t i = 0; i < group; ++i) generator.add(prompt->prompt(), options, samples[prompt]++);
    }
    std::vector<Generation> generations;
    for (int passes = 0; generator.pending() > 0 && (!dry_run() || passes < 3); ++passes) {
      for (Generation& generation : generator.step()) generations.push_back(std::move(generation));
    }
    if (dry_run()) return {};
    std::ranges::sort(generations, {}, &Generation::request);
    return generations;
  }

  // If no reply has a weight, it takes one all the same, so that the batch has a gradient.
  UsefulReplies useful_replies_of(const NamedTensors& batch) const {
    const std::vector<const ChatRow*> prompts = prompts_.named_by(batch);
    const auto rows = static_cast<double>(prompts.size());
    const size_t group = options_.group, count = prompts.size() * group;
    const auto read = [&](const char* name) {
      return dry_run() ? std::vector<double>(batch[name].numel(), 1) : batch[name].to_vector<double>();
    };
    const std::vector<double> weights = read("weights"), lengths = read("lengths"), replies = read("replies"),
                              sampled = read("sampled");
    UsefulReplies useful;
    for (size_t i = 0; i < count; ++i) {
      const ChatRow& prompt = *prompts[i / group];
      if (i % group == 0 && std::count(&weights[i], &weights[i] + group, 0.0) == options_.group)
        useful.tied_groups += 1 / rows;
      if (weights[i] == 0 && (i + 1 < count || !useful.examples.empty())) continue;
      TokenExample& example = useful.examples.emplace_back();
      for (const int32_t id : prompt.prompt()) example.append(id, false);
      const size_t first = i * options_.tokens,
                   length = dry_run() ? room_after(prompt) : static_cast<size_t>(lengths[i]);
      for (size_t at = first; at < first + length; ++at) {
        example.append(static_cast<int32_t>(replies[at]), true);
        useful.weights.push_back(weights[i] / rows);
        useful.sampled.push_back(sampled[at]);
      }
    }
    return useful;
  }

  std::shared_ptr<const LanguageModel> policy_;
  NumberedRows prompts_;
  Examiner examiner_;
  GrpoOptions options_;
  int shareable_;
  mutable int tied_steps_ = 0;  // in a row
};

}  // namespace

void train_on_rewards(Draft& draft, const DataFiles& files) {
  constexpr int kStepsBetweenSaves = 25;  // A step is long.
  Settings& settings = draft.settings;
  require(settings.reward || draft.own.reward,
          "the run's reward is a function of the program that trained it");
  const int group = settings.group.emplace(settings.group.value_or(8));
  const int tokens = settings.tokens.emplace(settings.tokens.value_or(256));
  const auto of_prompt = [](const ChatRow& row) { return row.example.length(); };
  const NumberedRows prompts = train_on_rows(draft, files, "prompts", of_prompt, [&](const ChatRow& row) {
    return of_prompt(row) + int64_t{group} * tokens;
  });
  settings.learning_rate = settings.learning_rate.value_or(settings.lora ? 1e-4 : 5e-6);
  settings.log_every = settings.log_every.value_or(1);
  for (auto* every : {&settings.eval_every, &settings.checkpoint_every}) {
    if (!settings.minutes) *every = every->value_or(kStepsBetweenSaves);
  }
  if (settings.reward) draft.note("Reward: " + *settings.reward);

  const int context = settings.context.value_or(0);
  const GrpoOptions options{group,
                            std::min(tokens, context),
                            context,
                            draft.recipe().seed,
                            settings.graph.value_or(true),
                            draft.options.group,
                            draft.note};
  draft.task.objective.wrap = [=,
                               examiner = Examiner(draft.start, prompts.format, settings, draft.own.reward)](
                                  const std::shared_ptr<const Model>& model) {
    return std::make_shared<Grpo>(std::static_pointer_cast<const LanguageModel>(model), prompts, examiner,
                                  options);
  };
}

}  // namespace ft::detail
