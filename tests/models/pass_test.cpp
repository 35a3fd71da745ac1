// A pass's cache and packed documents reach every model, or the model is refused.
#include "support.h"

using namespace test;

namespace {

Gpt gpt_with_sharp_attention(Device device, int value_size = 0) {
  random::seed(5);
  Gpt model({.layers = 2,
             .heads = 4,
             .width = 32,
             .context = 24,
             .vocab = 20,
             .form = Form::llama,
             .tied = false,
             .kv_heads = 2,
             .value_size = value_size,
             .sinks = value_size > 0,
             .relative_reach = value_size},
            device);
  for (const Parameters::Entry& entry : model.parameters().entries()) {
    if (entry.name.find("norm") == std::string::npos)
      entry.master.copy_from(random::normal(entry.master.shape(), 0.3, DType::f32, device));
  }
  model.parameters().refresh();
  return model;
}

// A GPT whose `hidden` changes the attention, as docs/models.md shows.
class WithOwnAttention : public LanguageModel {
 public:
  WithOwnAttention(const Gpt& gpt, AttentionFunction function)
      : LanguageModel(gpt.vocab(), gpt.context(), gpt.parameters()),
        gpt_(gpt),
        function_(std::move(function)) {}

  Var hidden(const Tensor& ids, const Pass& pass) const override {
    return gpt_.hidden(ids, pass.with_attention(function_));
  }
  Var logits_of(const Var& hidden) const override { return gpt_.logits_of(hidden); }
  std::optional<KvCacheOptions> cache_layout() const override { return gpt_.cache_layout(); }

 private:
  Gpt gpt_;
  AttentionFunction function_;
};

// A model that ignores its pass, and attends with options of its own.
class WithoutThePass : public WithOwnAttention {
 public:
  using WithOwnAttention::WithOwnAttention;
  Var hidden(const Tensor& ids, const Pass& /*pass*/) const override {
    return WithOwnAttention::hidden(ids, {});
  }
};

// A Model that is no LanguageModel.
class WithOwnLoss : public Model {
 public:
  using Loss = std::function<Var(const NamedTensors&, const Pass&)>;
  WithOwnLoss(const Gpt& gpt, Loss loss) : Model(gpt.parameters()), loss_(std::move(loss)) {}

  Var loss(const NamedTensors& batch, const Pass& pass) const override { return loss_(batch, pass); }

 private:
  Loss loss_;
};

// Four examples of six targets each, in `rows` rows.
PackedExamples four_examples(int rows) {
  Dice dice(1);
  std::vector<TokenExample> examples(4);
  for (TokenExample& example : examples) {
    for (int i = 0; i < 7; ++i) example.append(dice.between(0, 19), true);
  }
  return {examples, 24 / rows};
}

double loss_on_rows(const Model& model, int rows) {
  return evaluate(model, four_examples(rows), {.batch = 4, .context = 24 / rows}).loss;
}

Var with_sharper_scores(const Var& q, const Var& k, const Var& v, const AttentionOptions& options) {
  return attention(3 * q, k, v, options);
}

const std::vector<std::vector<int32_t>> kPrompts{{1, 2, 3}, {4, 5, 6, 7, 8}};
const SamplingOptions kGreedy{.tokens = 12, .temperature = 0};

}  // namespace

DEVICE_TEST("pass: a function that only calls attention changes no token, loss or gradient") {
  const Gpt gpt = gpt_with_sharp_attention(device);
  const WithOwnAttention own(gpt, attention);
  CHECK(generate_batch(own, kPrompts, kGreedy) == generate_batch(gpt, kPrompts, kGreedy));
  CHECK(loss_on_rows(own, 1) == doctest::Approx(loss_on_rows(gpt, 4)).epsilon(1e-5));

  const auto gradient = [&](const Model& model) {
    gpt.parameters().zero_grad();
    Tape tape;
    tape.backward(model.loss(four_examples(2).read(0, 2, 1).to(device), {.recompute = Recompute::block}));
    return gpt.blocks[0].attention.qkv.weight.grad().clone();
  };
  CHECK(largest_difference(gradient(own), gradient(gpt)) < 1e-5);
}

DEVICE_TEST("pass: a function's changes count with a cache and with packed documents, in either order") {
  const Gpt gpt = gpt_with_sharp_attention(device);
  const WithOwnAttention own(gpt, with_sharper_scores);
  CHECK(loss_on_rows(own, 1) == doctest::Approx(loss_on_rows(own, 4)).epsilon(1e-5));
  CHECK(std::abs(loss_on_rows(own, 1) - loss_on_rows(gpt, 1)) > 0.01);

  const Tensor ids = Tensor::from<int32_t>({1, 2, 3, 4, 5, 6}, {1, 6});
  const Tensor expected = own.hidden(ids, {}).value();
  for (const bool function_is_first : {false, true}) {
    KvCache cache(gpt.cache_options());
    for (const auto& [begin, end] : {std::pair(0, 3), {3, 5}, {5, 6}}) {
      cache.extend({0}, end - begin);
      const Pass pass = function_is_first ? Pass().with_attention(with_sharper_scores).with_cache(cache)
                                          : Pass().with_cache(cache).with_attention(with_sharper_scores);
      CHECK(largest_difference(gpt.hidden(ids.slice(1, begin, end), pass).value(),
                               expected.slice(1, begin, end)) < 1e-4);
    }
  }
}

DEVICE_TEST(
    "pass: a pattern, sinks, a relative bias and v's own size count with a cache and packed documents") {
  for (const int value_size : {3, 16}) {
    const Gpt gpt = gpt_with_sharp_attention(device, value_size);
    const Pattern prefix = Pattern::prefix(24, 3);
    const WithOwnLoss own(gpt, [&](const NamedTensors& batch, const Pass& pass) {
      return gpt.loss(batch, pass.with_pattern(prefix));
    });
    CHECK(loss_on_rows(own, 1) == doctest::Approx(loss_on_rows(own, 4)).epsilon(1e-5));
    CHECK(std::abs(loss_on_rows(own, 1) - loss_on_rows(gpt, 1)) > 0.001);

    const Tensor ids = Tensor::from<int32_t>({1, 2, 3, 4, 5, 6}, {1, 6});
    const Tensor expected = gpt.hidden(ids, Pass{.attention = Backend::unfused}.with_pattern(prefix)).value();
    KvCache cache(gpt.cache_options());
    for (const auto& [begin, end] : {std::pair(0, 3), {3, 5}, {5, 6}}) {
      cache.extend({0}, end - begin);
      const Var found = gpt.hidden(ids.slice(1, begin, end), Pass().with_cache(cache).with_pattern(prefix));
      CHECK(largest_difference(found.value(), expected.slice(1, begin, end)) < 1e-4);
    }

    Tape tape;
    tape.backward(own.loss(four_examples(2).read(0, 2, 1).to(device), {.recompute = Recompute::block}));
    const Attention& layer = gpt.blocks[0].attention;
    for (const Var& x : {layer.sinks, layer.relative_bias}) CHECK(scale_of(x.grad().to_vector<double>()) > 0);
  }
}

TEST_CASE("pass: a function that would bypass the cache or the documents, or mask them wrongly, is refused") {
  const Gpt gpt = gpt_with_sharp_attention(Device::cpu);
  const WithOwnAttention bypassing(gpt,
                                   [](const Var& q, const Var& k, const Var& v, const AttentionOptions&) {
                                     return attention(q, k, v, {.causal = Causal::bottom_right});
                                   });
  CHECK_ERROR(generate(bypassing, {1, 2}), "must call ft::attention with the options that it gets");
  CHECK_ERROR(loss_on_rows(bypassing, 1), "must call ft::attention with the options that it gets");
  const WithOwnAttention masking(gpt, [](const Var& q, const Var& k, const Var& v, AttentionOptions options) {
    options.mask = Tensor::full({q.dim(0), 1, 1, q.dim(1)}, 1, DType::boolean);
    return attention(q, k, v, options);
  });
  CHECK_ERROR(generate(masking, {1, 2}), "takes no dropout, mask");
  CHECK_ERROR(loss_on_rows(masking, 1), "packed documents take no attention mask");
}

TEST_CASE("pass: a model's own pattern or mask is no excuse for ignoring the pass") {
  const Gpt gpt = gpt_with_sharp_attention(Device::cpu);
  const auto attending = [&](const AttentionOptions& own) {
    return WithoutThePass(gpt, [own](const Var& q, const Var& k, const Var& v, const AttentionOptions&) {
      return attention(q, k, v, own);
    });
  };
  const WithoutThePass windowed = attending({.pattern = Pattern::window(24, {3, 0})});
  const WithoutThePass masked = attending({.mask = Tensor::full({1}, 1, DType::boolean)});
  CHECK_ERROR(generate(windowed, {1, 2}), "the model attends without it");
  CHECK_ERROR(generate(masked, {1, 2}), "the model attends without it");
  CHECK_ERROR(loss_on_rows(windowed, 1), "the model attends without it");
  CHECK(loss_on_rows(masked, 1) > 0);  // A mask may have been made from the documents' positions.
}

DEVICE_TEST("pass: packed examples do not see each other, whichever model or loop reads them") {
  const Gpt gpt = gpt_with_sharp_attention(device);
  const double apart = loss_on_rows(gpt, 4);
  const NamedTensors row = four_examples(1).read(0, 1, 1);
  CHECK(std::abs(gpt.loss(row["inputs"], row["targets"]).item() - apart) > 0.01);
  CHECK(gpt.loss(row, {}).item() == doctest::Approx(apart).epsilon(1e-5));

  const WithOwnLoss wrapper(gpt, [&](const NamedTensors& batch, const Pass& pass) {
    return cross_entropy(gpt.logits_of(gpt.hidden(batch["inputs"], pass)), batch["targets"]);
  });
  const WithOwnLoss dropping(gpt, [&](const NamedTensors& batch, const Pass&) {
    return gpt.loss(batch["inputs"], batch["targets"]);
  });
  const TrainOptions options{.steps = 4, .batch = 1, .context = 24, .optimizer = {.learning_rate = 0}};
  const TrainReport last = train(wrapper, four_examples(1), four_examples(1), options);
  CHECK(last.train_loss == doctest::Approx(apart).epsilon(1e-5));
  CHECK(last.val_loss.value_or(0) == doctest::Approx(apart).epsilon(1e-5));
  CHECK_ERROR(train(dropping, four_examples(1), four_examples(1), options), "the model attends without it");
  CHECK_ERROR(loss_on_rows(dropping, 1), "the model attends without it");
}
