// What a program can do with a GPT's layers, its passes and its config.
#include <cstring>
#include <numbers>

#include "support.h"

using namespace test;

namespace {

GptConfig plain_config() { return {.layers = 2, .heads = 4, .width = 48, .context = 12, .vocab = 11}; }

// With token 0 at the start of three documents.
Tensor with_documents() { return Tensor::from<int32_t>({3, 4, 0, 5, 6, 7, 8, 0, 1, 2, 0, 9}, {1, 12}); }

GptConfig mixed_config() {
  GptConfig config = plain_config();
  config.kv_heads = 2;
  config.head_size = 8;
  config.positions = PositionKind::rotary;
  config.activation = ActivationKind::relu_squared;
  config.qkv_bias = true;
  config.qk_norm = true;
  config.windows = {3, 0};
  return config;
}

// Every field that Llama 3 and Gemma 3 add.
GptConfig gemma_like_config() {
  GptConfig config = mixed_config();
  config.activation = ActivationKind::geglu;
  config.mlp_bias = config.out_norms = config.scaled_embeddings = true;
  config.rope_scaling = {.factor = 4, .original_context = 40};
  config.window_rope_theta = 30;
  config.attention_scale = 0.7;
  config.logit_softcap = 2;
  return config;
}

// `up` starts at zero, so the model starts as it was.
void add_lora(Parameters& parameters, Linear& layer, const std::string& name, int rank) {
  const Linear down(parameters, name + ".down", layer.weight.dim(1), rank, /*with_bias=*/false,
                    /*deviation=*/0.3);
  const Linear up(parameters, name + ".up", rank, layer.weight.dim(0), /*with_bias=*/false, /*deviation=*/0);
  layer.replacement = [down, up](const Linear& base, const Var& x, const Var& residual) {
    return up(down(x), base(x, residual));
  };
}

// `is_real` is bool [B, T], and false at padding.
Pass without_padding(const Pass& pass, const Tensor& is_real) {
  return pass.with_attention([is_real](const Var& q, const Var& k, const Var& v, AttentionOptions options) {
    options.mask = is_real.reshape({is_real.dim(0), 1, 1, -1});
    return attention(q, k, v, options);
  });
}

}  // namespace

DEVICE_TEST("library: documents count together with a given attention, and with given positions") {
  random::seed(2);
  const Gpt model(plain_config(), device);
  const Tensor ids = with_documents();
  const NamedTensors whole{{"inputs", ids}, {"targets", ids}};
  NamedTensors packed = whole;
  packed.set("positions", document_positions(ids, 0));
  CHECK(packed["positions"].to_vector<int>() == std::vector{0, 1, 0, 1, 2, 3, 4, 0, 1, 2, 0, 1});
  const auto loss = [&](const Pass& pass) { return model.loss(packed, pass).item(); };
  CHECK(std::abs(loss({}) - model.loss(whole, {}).item()) > 1e-3);
  CHECK(loss(Pass().with_attention(attention)) == doctest::Approx(loss({})).epsilon(1e-6));

  const Sequences documents({0, 2, 7, 10, 12}, device);
  const Tensor within = packed["positions"].to(device);
  CHECK(loss(Pass().with_sequences(documents, within)) == doctest::Approx(loss({})).epsilon(1e-6));
  CHECK(std::abs(loss(Pass{.positions = Tensor::range(12)}.with_sequences(documents, within)) - loss({})) >
        1e-3);
}

TEST_CASE("library: a recomputed block outlives the copy of the model that made the loss") {
  const Tensor ids = with_documents();
  const auto gradient = [&](Recompute mode) {
    random::seed(2);
    GptConfig config = plain_config();
    config.recompute = mode;
    auto model = std::make_unique<Gpt>(config);
    const Var weight = model->parameters()["block0.qkv.weight"];
    Tape tape;
    const Var loss = model->loss(ids, ids);
    model.reset();
    tape.backward(loss);
    return weight.grad().to_vector();
  };
  CHECK(gradient(Recompute::block) == gradient(Recompute::none));
  CHECK(gradient(Recompute::qkv) == gradient(Recompute::none));
}

TEST_CASE("a replacement on any Linear counts, in the fused MLP too, and trains alone on a frozen model") {
  random::seed(2);
  const Tensor ids = with_documents();
  for (int which = 0; which < 4; ++which) {
    Gpt model(plain_config());
    model.parameters().freeze();
    const double before = model.loss(ids, ids).item();
    Block& block = model.blocks[1];
    Linear& layer =
        *std::array{&block.attention.qkv, &block.attention.out, &block.mlp.up, &block.mlp.down}[which];
    add_lora(model.parameters(), layer, "adapter", 2);
    CHECK(model.loss(ids, ids).item() == doctest::Approx(before));

    AdamW optimizer(model.parameters(), {.learning_rate = 0.02});
    for (int step = 0; step < 10; ++step) train_step(model, optimizer, {{"inputs", ids}, {"targets", ids}});
    CHECK(model.loss(ids, ids).item() < before - 0.02);
    CHECK(optimizer.state().size() == 5);
    CHECK_ERROR(model.clone(), "cannot clone a GPT whose layers were changed");
    CHECK_ERROR(save_model(TempFolder() / "saved", {model}), "cannot save");
  }
}

TEST_CASE("a GPT whose layers have other options than its config is not cloned or saved without them") {
  const std::vector<std::function<void(Block&)>> changes{
      [](Block& b) {
        b.attention.options.pattern = Pattern::window(64, {3, 0}, 1);
      },
      [](Block& b) { b.attention.options.causal = Causal::none; },
      [](Block& b) { b.attention.options.window.left = 3; }, [](Block& b) { b.attention.options.scale = 1; },
      [](Block& b) { b.mlp.options.activation = ActivationKind::relu_squared; }};
  for (const auto& change : changes) {
    Gpt model(plain_config());
    change(model.blocks[1]);
    CHECK_ERROR(model.clone(), "cannot clone a GPT whose layers were changed");
    CHECK_ERROR(save_model(TempFolder() / "saved", {model}), "cannot save");
  }
}

TEST_CASE("a GPT with sinks, a relative bias and a narrow v is saved and loaded") {
  const Gpt model({.heads = 8,
                   .context = 8,
                   .vocab = 4,
                   .kv_heads = 1,
                   .value_size = 2,
                   .sinks = true,
                   .relative_reach = 3});
  const TempFolder folder;
  save_model(folder / "saved", {model});
  const Tensor ids = Tensor::from<int32_t>({1, 2, 3, 0}, {1, 4});
  CHECK(largest_difference(load_model(folder / "saved").model.logits(ids).value(),
                           model.logits(ids).value()) == 0);
}

TEST_CASE("a pass can hide padding from a bidirectional block") {
  Parameters all;
  const Block block(all, 0,
                    {.attention = {.width = 8, .heads = 2, .causal = Causal::none}, .mlp = {.width = 8}});
  const Tensor x = random::normal({1, 6, 8}), alone = block(x.slice(1, 0, 4), {}).value();
  const auto with = [&](const Pass& pass) { return block(x, pass).value().slice(1, 0, 4); };
  CHECK(largest_difference(with(without_padding({}, Tensor::range(6).reshape({1, 6}) < 4)), alone) < 1e-6);
  CHECK(largest_difference(with({}), alone) > 1e-4);
}

TEST_CASE("each block's hidden states can be read") {
  const Gpt model(plain_config());
  std::vector<Var> states;
  const Var last = model.hidden(with_documents(), {.on_hidden = [&](int layer, const Var& x) {
                                  CHECK(layer == std::ssize(states));
                                  states.push_back(x);
                                }});
  REQUIRE(states.size() == 2);
  CHECK(largest_difference(model.blocks[1](states[0], {}).value(), states[1].value()) == 0);
  CHECK(largest_difference(model.logits_of(model.final_norm(states[1])).value(),
                           model.logits(with_documents()).value()) == 0);
  CHECK(last.shape() == Shape{1, 12, 48});
}

TEST_CASE("a config's fields are independent, and a form is only a row of them") {
  GptConfig spelled_out = plain_config(), llama = plain_config();
  llama.form = Form::llama;
  spelled_out.norm = NormKind::rms;
  spelled_out.positions = PositionKind::rotary;
  spelled_out.activation = ActivationKind::swiglu;
  const auto logits = [](const GptConfig& config) {
    return random::seed(1), Gpt(config).logits(with_documents()).value();
  };
  CHECK(largest_difference(logits(spelled_out), logits(llama)) == 0);
  spelled_out.form = Form::llama;
  CHECK(spelled_out.resolved() == llama.resolved());
}

TEST_CASE("a window hides earlier tokens, and QK-norm makes the size of q and k count for nothing") {
  GptConfig config = mixed_config();
  config.windows = {3};
  config.norm_epsilon = 0;
  const Gpt model(config);
  const auto last_logits_with = [&](int changed_position) {
    const Tensor ids = with_documents();
    ids.select(1, changed_position).fill(10);
    return model.logits(ids, true).value();
  };
  const Tensor logits = model.logits(with_documents(), true).value();
  CHECK(largest_difference(last_logits_with(6), logits) ==
        0);  // Each of two layers looks two tokens back from 11.
  CHECK(largest_difference(last_logits_with(7), logits) > 0);

  const Tensor q_and_k = model.parameters()["block0.qkv.weight"].value().slice(0, 0, (4 + 2) * 8);
  q_and_k.copy_from((Var(q_and_k) * 8).value());
  CHECK(largest_difference(model.logits(with_documents(), true).value(), logits) < 1e-6);
}

DEVICE_TEST("a GPT beyond the two forms has right gradients, follows its cache, and is stored as version 2") {
  random::seed(3);
  GptConfig config = mixed_config();
  SUBCASE("of mixed parts") {}
  SUBCASE("like Gemma") { config = gemma_like_config(); }
  const Gpt exact(config, Device::cpu, DType::f64);
  const auto block = [&](const std::vector<Var>& x) {
    Pass pass;
    return exact.blocks[0](exact.positions(x[0], pass), pass);
  };
  CHECK_NOTHROW(check_gradients(block, {random::normal({1, 5, 48})}));

  const Gpt model(config, device);
  const Tensor ids = with_documents(), logits = model.logits(ids).value();
  KvCache cache(model.cache_options());
  model.next_logits(ids.slice(1, 0, 5), cache);
  for (int t = 5; t < 12; ++t)
    CHECK(largest_difference(model.next_logits(ids.slice(1, t, t + 1), cache), logits.select(1, t)) < 1e-5);

  const TempFolder folder;
  save_model(folder / "saved", {model});
  const Gpt loaded = load_model(folder / "saved", {device}).model;
  CHECK((loaded.config() == model.config() && largest_difference(loaded.logits(ids).value(), logits) == 0));
  CHECK_ERROR(export_model(folder / "hf", {model}), "no family has its form");
}

DEVICE_TEST("scaled RoPE divides the frequencies of slow pairs, and leaves those of fast ones") {
  const auto angle = [&](const RopeScaling& scaling, int pair) {
    const auto row =
        rotary_table(Tensor::from<int32_t>({1}).to(device), 6, 1000, DType::f32, scaling).to_vector();
    return std::atan2(row[3 + pair], row[pair]);
  };
  // The frequencies are 1, 0.1 and 0.01, so the pairs turn 16, 1.6 and 0.16 times in 100 tokens.
  const RopeScaling llama3{.factor = 8, .original_context = 100};
  const double unscaled = (10 / (2 * std::numbers::pi) - 1) / 3;
  CHECK(angle(llama3, 0) == doctest::Approx(1));
  CHECK(angle(llama3, 1) / 0.1 == doctest::Approx(unscaled + (1 - unscaled) / 8));
  CHECK(angle(llama3, 2) / 0.01 == doctest::Approx(0.125));
  CHECK(angle({.factor = 8}, 0) == doctest::Approx(0.125));
  CHECK_ERROR(angle({.factor = 0}, 0), "must be positive");
}

// The gpt2 preset at its full size, on a short text.
DEVICE_TEST("gpt2 with all but its last block frozen keeps nothing for the rest, whose bits stay") {
  GptConfig config = Preset("gpt2").config();
  config.context = 16;
  const DType dtype = device == Device::cuda ? DType::bf16 : DType::f32;
  const Gpt model(config, device, dtype);
  model.parameters().freeze();
  model.parameters().unfreeze("block11.*");
  const Parameters before = model.parameters().clone();
  size_t training = 0;
  for (const Parameters::Entry& entry : model.parameters().entries())
    training += entry.frozen() ? 0 : entry.master.numel();

  const Dataset text(random::integers({100}, config.vocab).to_vector<int32_t>());
  Trainer trainer(shared(model), text, text, {.batch = 1, .warmup_steps = 0});
  std::vector<memory::Holding> at_the_turn;
  {
    const Observer observer([&](const OpEvent& event) {
      if (event.backward && at_the_turn.empty()) at_the_turn = memory::holdings(device);
    });
    trainer.step();
  }
  for (int step = 0; step < 2; ++step) trainer.step();

  const memory::BytesByRole live = memory::usage(device).live_by_role;
  MESSAGE(training, " of ", model.parameters().element_count(), " parameters train: gradients ",
          live[Role::gradient], " bytes, optimiser ", live[Role::optimizer]);
  CHECK(live[Role::gradient] == 4 * training);
  CHECK(live[Role::optimizer] == 8 * training + 16);  // and four numbers for the step
  size_t saved_below = 0;
  for (const memory::Holding& holding : at_the_turn) {
    if (holding.role != Role::saved) continue;
    MESSAGE("saved in '", holding.scope, "': ", holding.bytes);
    if (holding.scope.starts_with("block") && !holding.scope.starts_with("block11"))
      saved_below += holding.bytes;
  }
  CHECK(saved_below ==
        size_of(dtype) * 16 * 768);  // the last block's own input, which the block before it wrote
  for (const Parameters::Entry& entry : model.parameters().entries()) {
    const Tensor now = entry.master.to(Device::cpu), then = before.entry(entry.name).master.to(Device::cpu);
    CHECK_MESSAGE((std::memcmp(now.raw(), then.raw(), now.bytes()) == 0) == entry.frozen(), entry.name);
  }
}
