// Direct preference optimisation (Rafailov et al., 2023). For each pair of replies, the model learns to make
// the chosen one likelier, and the rejected one less likely, than the model that it started from makes them.
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/compare/compare.h"
#include "flashtape/ops/reduce/reduce.h"
#include "flashtape/ops/view/view.h"
#include "flashtape/train/score.h"
#include "flashtape/train/tasks/draft.h"

namespace ft::detail {
namespace {

using SharedModel = std::shared_ptr<const LanguageModel>;

class Dpo : public Model {
 public:
  // With no `reference`, that is the policy without its adapter.
  Dpo(const SharedModel& policy, const SharedModel& reference, NumberedRows pairs, double beta)
      : Model(policy->parameters()),
        policy_(policy),
        reference_(reference ? reference : policy),
        pairs_(std::move(pairs)),
        beta_(beta),
        shareable_(ExampleBatch::shareable_length(*policy)) {}

  bool is_dynamic() const override { return true; }

  Var loss(const NamedTensors& batch, const Pass& pass) const override {
    std::vector<TokenExample> examples;
    for (const ChatRow* pair : pairs_.named_by(batch))
      examples.insert(examples.end(), {pair->example, pair->rejected});
    const ExampleBatch packed(*policy_, examples, shareable_);
    const Var at_start = totals_of_reference(packed, pass);
    const std::vector<Var> gains =
        split(reshape(beta_ * (packed.totals(*policy_, pass) - at_start), {-1, 2}), 1, 1);
    const Var margins = gains[0] - gains[1];
    pass.metric("accuracy", mean((margins > 0).to(margins.dtype())));
    pass.metric("margin", mean(margins.value()));
    pass.metric("chosen_gain", mean(gains[0].value()));
    return -mean(log_sigmoid(margins));
  }

 private:
  Var totals_of_reference(const ExampleBatch& packed, const Pass& pass) const {
    const NoGrad no_grad;
    const ScopedAdapter as_it_started(*reference_, ScopedAdapter::off);
    return packed.totals(*reference_, {.attention = pass.attention});
  }

  SharedModel policy_, reference_;
  NumberedRows pairs_;
  double beta_;
  int shareable_;
};

}  // namespace

void train_on_pairs(Draft& draft, const DataFiles& files) {
  Settings& settings = draft.settings;
  require(settings.init.has_value(), "DPO needs a trained model to stay close to; name one with --init");
  const auto tokens_of = [](const ChatRow& pair) {  // Its prompt counts once.
    return pair.example.length() + std::ranges::count(pair.rejected.is_scored, true);
  };
  const NumberedRows pairs = train_on_rows(draft, files, "pairs", tokens_of, tokens_of);
  const double beta = settings.beta.emplace(settings.beta.value_or(0.1));
  settings.learning_rate = settings.learning_rate.value_or(settings.lora ? 5e-5 : 2e-6);

  // A new adapter leaves the model that the run starts from in memory. Otherwise that is loaded a second
  // time.
  if (draft.checkpoint() == nullptr)
    settings.reference = settings.lora && !draft.start.adapter ? "base" : "init";
  const auto load_reference = settings.reference == "base" ? nullptr : open_init_again(draft, pairs.format);
  draft.task.objective.wrap =
      [=, context = settings.context.value_or(0)](const std::shared_ptr<const Model>& model) {
        const SharedModel reference =
            load_reference ? load_reference({model->device(), model->dtype(), context}) : nullptr;
        return std::make_shared<Dpo>(std::static_pointer_cast<const LanguageModel>(model), reference, pairs,
                                     beta);
      };
}

}  // namespace ft::detail
