// Direct preference optimisation (Rafailov et al., 2023) against a frozen clone. The GPT learns to prefer
// replies that count on from the prompt's last token to replies that are random.
//   dpo train --out runs/dpo      (see --help)
#include <flashtape/flashtape.h>
#include <flashtape/program.h>

constexpr int kVocab = 16, kPrompt = 4;
constexpr double kBeta = 0.1;  // the larger it is, the closer the policy stays to the reference

// Two sequences [rows, context + 1] that start with the same prompt.
ft::NamedTensors draw_pairs(const ft::BatchRequest& request) {
  const int length = request.context + 1;
  ft::require(length > kPrompt, "the context must be at least ", kPrompt);
  const ft::Tensor rejected = ft::random::integers({request.rows, length}, kVocab);
  std::vector<int> chosen = rejected.to_vector<int>();
  for (int64_t at = 0; at < std::ssize(chosen); ++at) {
    if (at % length >= kPrompt) chosen[at] = (chosen[at - 1] + 1) % kVocab;
  }
  return {{"chosen", ft::Tensor::from(chosen, rejected.shape())}, {"rejected", rejected}};
}

// The log-probability [B] that a model gives each sequence's reply.
ft::Var log_probability(const ft::Gpt& model, const ft::Tensor& sequences, const ft::Pass& pass) {
  const int64_t length = sequences.dim(1) - 1;
  const ft::Var logits = model.logits_of(model.hidden(sequences.slice(1, 0, length), pass));
  const ft::Var losses = ft::cross_entropy_per_token(logits, sequences.slice(1, 1, length + 1));
  return -ft::sum(ft::slice(losses, 1, kPrompt - 1, length), 1);
}

// Its parameters are the policy's, so those are what a run trains and saves. The reference is made again on a
// resume, from the same start.
class Dpo : public ft::Model {
 public:
  explicit Dpo(const ft::Gpt& start) : Model(start.parameters()), policy_(start), reference_(start.clone()) {
    reference_.parameters().freeze();
  }

  ft::Var loss(const ft::NamedTensors& batch, const ft::Pass& pass) const override {
    ft::Pass without_dropout = pass;
    without_dropout.training = false;
    const auto reward = [&](const ft::Tensor& sequences) {
      return kBeta * (log_probability(policy_, sequences, pass) -
                      log_probability(reference_, sequences, without_dropout));
    };
    return -ft::mean(ft::log_sigmoid(reward(batch["chosen"]) - reward(batch["rejected"])));
  }

  std::string description() const override { return "DPO of " + policy_.description(); }

 private:
  ft::Gpt policy_, reference_;
};

// To tune a trained model, start from ft::load_model(folder, {setup.device, setup.dtype}).model instead.
std::shared_ptr<ft::Model> make_model(const ft::ModelSetup& setup) {
  const ft::GptConfig config{.layers = 2, .width = 64, .context = setup.context, .vocab = kVocab};
  return std::make_shared<Dpo>(ft::Gpt(config, setup.device, setup.dtype));
}

int main(int argc, char** argv) {
  const ft::BatchSource pairs = ft::BatchSource::generated(draw_pairs);
  const ft::Task task{
      .name = "DPO of a GPT",
      .model = make_model,
      .training = pairs,
      .held_out = pairs,
      .recipe = {.steps = 200, .batch = 16, .context = 16, .warmup_steps = 10, .eval_every = 50}};
  return ft::program_main(argc, argv, task);
}
