#include "support.h"

using namespace test;

namespace {

Gpt lora_base(Form form, Device device, bool tied = true) {
  random::seed(3);
  return Gpt({.layers = 2,
              .heads = 4,
              .width = 32,
              .context = 48,
              .vocab = 50,
              .bias = form == Form::gpt2,
              .form = form,
              .tied = tied,
              .kv_heads = form == Form::gpt2 ? 4 : 2},
             device);
}

// As after training.
void randomise_adapter(const Gpt& model) {
  for (const Parameters::Entry& entry : model.parameters().entries()) {
    if (!entry.frozen()) model.parameters().assign(entry.name, random::normal(entry.master.shape(), 0.1));
  }
}

}  // namespace

DEVICE_TEST("lora: an adapter starts as no change, and merging it gives the model that it was attached to") {
  const std::vector<std::pair<Form, std::vector<std::string>>> cases{{Form::llama, {}},
                                                                     {Form::llama, {"q_proj", "v"}},
                                                                     {Form::llama, {"k", "up"}},
                                                                     {Form::gpt2, {}},
                                                                     {Form::gpt2, {"c_proj"}}};
  for (const auto& [form, targets] : cases) {
    Gpt model = lora_base(form, device), merged = model.clone();
    const LoraAdapter adapter{{.rank = 3, .alpha = 5, .targets = targets}};
    const Tensor ids = random::integers({3, 48}, 50), before = model.logits(ids).value();
    attach_adapter(model, adapter);
    CHECK(largest_difference(model.logits(ids).value(), before) < 1e-6);

    randomise_adapter(model);
    merge_adapter(merged, read_adapter(model, adapter));
    CHECK(largest_difference(merged.logits(ids).value(), before) > 0.01);
    // The update is folded into the weights for many rows, and added to the results for few.
    for (const Tensor& some : {ids, ids.slice(0, 0, 1).slice(1, 0, 4)})
      CHECK(largest_difference(model.logits(some).value(), merged.logits(some).value()) < 1e-5);
    merged.require_as_configured("save");
  }
}

DEVICE_TEST("lora: only the targets' rows learn, and recomputation changes no gradient") {
  const auto gradients = [&](Recompute recompute) {
    Gpt model = lora_base(Form::llama, device);
    attach_adapter(model, {{.rank = 2, .targets = {"q", "v", "down"}}});
    randomise_adapter(model);
    const Tensor ids = random::integers({2, 48}, 50, device);
    Tape tape;
    tape.backward(
        model.loss({{"inputs", ids}, {"targets", ids}}, {.training = true, .recompute = recompute}));
    const Tensor of_b = model.parameters()["block1.qkv.lora_b"].grad();  // q has 32 rows, and k and v have 16
    CHECK(scale_of(of_b.slice(0, 0, 32).to_vector<double>()) > 0);
    CHECK(scale_of(of_b.slice(0, 32, 48).to_vector<double>()) == 0);
    CHECK(scale_of(of_b.slice(0, 48, 64).to_vector<double>()) > 0);
    CHECK(std::ranges::count_if(model.parameters().entries(), std::not_fn(&Parameters::Entry::frozen)) == 8);
    return model.parameters().flat().grad;
  };
  const Tensor plain = gradients(Recompute::none);
  CHECK(largest_difference(gradients(Recompute::qkv), plain) == 0);
  CHECK(largest_difference(gradients(Recompute::block), plain) == 0);
}

TEST_CASE("lora: any Linear takes an adapter") {
  Parameters parameters;
  Linear layer(parameters, "layer", 6, 4);
  parameters.freeze();
  add_lora(parameters, layer, "layer", /*rank=*/2, /*alpha=*/4);
  parameters.assign("layer.lora_b", random::normal({4, 2}));
  const Var x = random::normal({2, 6});
  const Var weight = layer.weight + matmul(parameters["layer.lora_b"], parameters["layer.lora_a"], 2);
  CHECK(largest_difference(layer(x).value(), linear(x, weight, layer.bias).value()) < 1e-6);
  CHECK_ERROR(add_lora(parameters, layer, "again", 2, 4), "already has a replacement");
}

TEST_CASE("lora: an adapter that does not fit is refused before any weight changes") {
  Gpt model = lora_base(Form::llama, Device::cpu), other = model.clone();
  CHECK_ERROR(attach_adapter(model, {{.targets = {"qkv"}}}),
              "no LoRA target 'qkv'; it has q, k, v, o, gate, up, down");
  Gpt with_learned_positions({.layers = 1});
  CHECK_ERROR(LoraOptions{.targets = {"q"}}.resolved(with_learned_positions), "it has qkv, o, up, down");
  attach_adapter(model, {{.rank = 2}});
  randomise_adapter(model);
  LoraAdapter adapter = read_adapter(model, {{.rank = 2}});
  adapter.weights.erase("block1.mlp_down.lora_b");
  CHECK_ERROR(merge_adapter(other, adapter), "the adapter has no 'block1.mlp_down.lora_b'");
  CHECK(largest_difference(other.blocks[0].mlp.up.weight.value(), model.blocks[0].mlp.up.weight.value()) ==
        0);
  CHECK_ERROR(merge_adapter(model, adapter), "a model whose layers were changed");
}

TEST_CASE("lora: new tokens travel with the adapter, and lengthen the vocabulary") {
  Gpt model = lora_base(Form::llama, Device::cpu, /*tied=*/false);
  const Tensor ids = random::integers({1, 8}, 49), before = model.logits(ids).value();
  Gpt attached = model.clone();
  attach_adapter(attached, {{.rank = 2}});
  LoraAdapter adapter = read_adapter(attached, {{.rank = 2}});
  adapter.new_tokens = {49, 57};
  adapter.weights["tokens.rows"] = random::normal({2, 32});
  adapter.weights["head.rows"] = random::normal({2, 32});
  merge_adapter(model, adapter);
  CHECK(model.vocab() == 58);
  CHECK(largest_difference(model.logits(ids).value().slice(2, 0, 49), before.slice(2, 0, 49)) < 1e-6);
  CHECK(largest_difference(model.head.weight.value().select(0, 57),
                           adapter.weights["head.rows"].select(0, 1)) == 0);
}
