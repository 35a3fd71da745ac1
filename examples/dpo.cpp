// Direct preference optimisation (Rafailov et al., 2023) of a chat model, as a loop of your own in which to
// try another loss. The reply of each chat in the file is chosen, and what the model says by itself is
// rejected.
//   dpo HuggingFaceTB/SmolLM2-135M-Instruct examples/chats.jsonl tuned-hf
// For pairs that you already have, `flashtape train` does DPO with checkpoints: see docs/preferences.md.
#include <flashtape/flashtape.h>

#include <iostream>

constexpr double kBeta = 0.1;  // the larger it is, the closer the model stays to its start
constexpr size_t kPairsOfAStep = 4;

// Returns each chat as an example, and after it the same with the model's own last reply.
std::vector<ft::TokenExample> make_pairs(const ft::SavedModel& saved, const char* file) {
  const std::optional<ft::ChatFormat> format = saved.companions.chat_format();
  if (!format || !saved.tokenizer) ft::fail("the model needs a tokenizer and a chat template");
  const ft::Tokenizer& tokenizer = *saved.tokenizer;
  const ft::SamplingOptions sampling{
      .tokens = 32, .temperature = 0, .stop_tokens = format->end_tokens(tokenizer)};
  ft::Generator generator(saved.model);
  std::vector<ft::TokenExample> pairs;
  ft::read_chats(file, {}, [&](ft::Chat chat, const ft::RowPlace&) {
    for (ft::Message& message : chat.messages) message.is_scored = &message == &chat.messages.back();
    pairs.push_back(format->example(chat.messages, tokenizer, chat.variables));
    chat.messages.pop_back();
    const std::vector<int32_t> prompt = format->prompt(chat.messages, tokenizer, chat.variables);
    pairs.push_back({prompt, std::vector<bool>(prompt.size())});
    generator.add(prompt, sampling);
  });
  while (generator.pending() > 0) {
    for (const ft::Generation& reply : generator.step()) {
      ft::TokenExample& rejected = pairs[2 * reply.request + 1];
      for (const int32_t id : reply.ids) rejected.append(id, /*scored=*/true);
      if (reply.stop_token) rejected.append(*reply.stop_token, /*scored=*/true);
    }
  }
  return pairs;
}

// The log-probability of each example under the model without its adapter, which is the model as it started.
ft::Var totals_at_start(const ft::Gpt& model, const ft::ExampleBatch& batch) {
  const ft::NoGrad no_grad;
  const ft::ScopedAdapter without(model, ft::ScopedAdapter::off);
  return batch.totals(model);
}

int main(int argc, char** argv) try {
  ft::require(argc == 4, "usage: dpo MODEL CHATS OUT");
  const ft::Device device = ft::best_device();
  const ft::DType dtype = device == ft::Device::cuda ? ft::DType::bf16 : ft::DType::f32;
  const std::filesystem::path folder = ft::find_model(argv[1]);
  ft::SavedModel saved = ft::load_model(folder, {.device = device, .dtype = dtype, .frozen = true});
  const std::vector<ft::TokenExample> pairs = make_pairs(saved, argv[2]);

  ft::Gpt& model = saved.model;
  const ft::LoraAdapter adapter{{.rank = 16}};
  ft::attach_adapter(model, adapter);
  ft::AdamW optimizer(model.parameters(), {.learning_rate = 1e-4, .weight_decay = 0});
  const int shareable =
      ft::ExampleBatch::shareable_length(model);  // Both replies share one pass over the prompt.
  for (size_t first = 0; first < pairs.size(); first += 2 * kPairsOfAStep) {
    const auto examples = std::span(pairs).subspan(first, std::min(2 * kPairsOfAStep, pairs.size() - first));
    const ft::ExampleBatch batch(model, examples, shareable);
    const ft::Var at_start = totals_at_start(model, batch);
    ft::Tape tape;
    const ft::Var rewards = ft::reshape(kBeta * (batch.totals(model) - at_start), {-1, 2});
    const ft::Var loss =
        -ft::mean(ft::log_sigmoid(ft::slice(rewards, 1, 0, 1) - ft::slice(rewards, 1, 1, 2)));
    tape.backward(loss);
    optimizer.step();
    std::cout << "step " << optimizer.steps() << "  loss " << loss.item() << std::endl;
  }

  ft::SavedModel merged = ft::load_model(folder);
  ft::merge_adapter(merged.model, ft::read_adapter(model, adapter));
  ft::export_model(argv[3], merged);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
