// A GPT whose MLP is a top-2 mixture of experts. It learns the multiplication table.
//   mixture_of_experts train --out runs/moe      (also sample, compare, plan and more; see --help)
#include <flashtape/flashtape.h>
#include <flashtape/program.h>

constexpr int kWidth = 64, kHeads = 4, kLayers = 2;

struct ExpertBlock {
  ExpertBlock(ft::Parameters& all, const std::string& name, int layer)
      : attention_norm(all, name + ".attention_norm", kWidth),
        attention(all, name, layer, {.width = kWidth, .heads = kHeads}),
        experts_norm(all, name + ".experts_norm", kWidth),
        experts(all, name, {.width = kWidth, .experts = 4, .chosen = 2}) {}

  ft::Var operator()(ft::Var x, const ft::Pass& pass) const {
    x = attention.add_to(x, pass.toward_qkv(attention_norm, x), pass);
    return experts.add_to(x, experts_norm(x), pass);
  }

  ft::Norm attention_norm;
  ft::Attention attention;
  ft::Norm experts_norm;
  ft::Experts experts;
};

struct ExpertGpt : ft::LanguageModel {
  ExpertGpt(int vocab, const ft::ModelSetup& setup)
      : LanguageModel(vocab, setup.context, setup.device, setup.dtype) {
    for (int layer = 0; layer < kLayers; ++layer)
      blocks.emplace_back(parameters(), "block" + std::to_string(layer), layer);
  }

  ft::Var hidden(const ft::Tensor& ids, const ft::Pass& given) const override {
    ft::Pass pass = given;
    const ft::Var x = positions(tokens(ids), pass);
    return norm(ft::run_blocks(blocks, x, pass));
  }
  ft::Var logits_of(const ft::Var& hidden) const override { return tokens.logits(hidden); }
  std::optional<ft::KvCacheOptions> cache_layout() const override {
    return blocks[0].attention.cache_layout(kLayers, context());
  }
  // LoRA adapts the attention, and a chat format's new tokens get rows in the embedding.
  std::vector<ft::LayerRef> list_layers() override {
    std::vector<ft::LayerRef> layers{&tokens};
    for (ExpertBlock& block : blocks) layers.emplace_back(&block.attention);
    return layers;
  }

  ft::Embedding tokens{parameters(), "tokens", vocab(), kWidth};
  ft::Positions positions{
      parameters(), "positions", {.kind = ft::PositionKind::rotary, .head_size = kWidth / kHeads}};
  ft::Norm norm{parameters(), "norm", kWidth};
  std::vector<ExpertBlock> blocks;
};

int main(int argc, char** argv) {
  std::string text;
  for (const int n : ft::random::integers({20000}, 100).to_vector<int>())
    text +=
        std::to_string(n / 10) + "*" + std::to_string(n % 10) + "=" + std::to_string(n / 10 * (n % 10)) + " ";
  const ft::Tokenizer tokenizer = ft::Tokenizer::characters(text);
  const auto [training, held_out] = ft::Dataset(tokenizer.encode(text)).split(0.05);
  const ft::Task task{
      .name = "a GPT with a top-2 mixture of experts",
      .model =
          [&](const ft::ModelSetup& setup) { return std::make_shared<ExpertGpt>(tokenizer.size(), setup); },
      .training = training,
      .held_out = held_out,
      .recipe = {.steps = 600,
                 .batch = 16,
                 .context = 64,
                 .optimizer = {.learning_rate = 5e-3},
                 .warmup_steps = 20,
                 .eval_every = 100},
      .tokenizer = tokenizer};
  return ft::program_main(argc, argv, task);
}
