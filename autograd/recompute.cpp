#include "flashtape/autograd/recompute.h"

#include "flashtape/autograd/node.h"
#include "flashtape/core/storage.h"

namespace ft {
namespace {

// Runs `undo` when it ends, however that happens.
template <class Undo>
struct Finally {
  Undo undo;
  ~Finally() { undo(); }
};
template <class Undo>
Finally(Undo) -> Finally<Undo>;

}  // namespace

namespace detail {

Var Repeatable::operator()(const std::vector<Var>& inputs) const {
  const Finally restore{[now = random::state()] { random::set_state(now); }};
  random::set_state(random);
  return function(inputs);
}

Kept::Kept(const Saved& saved, std::shared_ptr<Recipe> recipe) : saved_(saved), recipe_(std::move(recipe)) {
  if (recipe_) saved_.tensor = saved_.tensor.with_storage(nullptr);
  book();
}

Kept::~Kept() {
  if (saved_.tensor.defined()) saved_.tensor.storage()->change_savers(-1);
}

void Kept::book() {
  if (!saved_.tensor.defined()) return;
  saved_.tensor.storage()->change_savers(+1);
  version_ = saved_.tensor.storage()->version;
}

const Tensor& Kept::get(const char* op) {
  if (recipe_ && !saved_.tensor.defined()) {
    if (!recipe_->value.defined()) {
      std::vector<Var> inputs;
      for (Kept& input : recipe_->inputs) inputs.emplace_back(input.get(op));
      recipe_->value = recipe_->make(inputs).value();
    }
    saved_.tensor = saved_.tensor.with_storage(recipe_->value.storage());
    book();
  }
  require(!saved_.tensor.defined() || saved_.tensor.storage()->version == version_, op,
          ": the saved tensor '", name(), "' was changed in place between forward and backward");
  return saved_.tensor;
}

// The node's inputs are the arguments, and then the parameters that the function turned out to use: those are
// not complete until it has been replayed.
Var checkpoint_call(const Function& fn, const std::vector<Var>& inputs) {
  Tape* tape = Tape::active();
  if (tape == nullptr) return fn(inputs);
  auto replay = std::make_unique<Repeatable>(Repeatable{fn});
  std::vector<Var> used = inputs;
  Var result;
  {
    const Finally resume{[tape] { tape->listing_ = nullptr; }};
    tape->listing_ = &used;
    result = fn(inputs);
  }
  if (result.requires_grad()) return result;  // it was made outside
  result = Tape::append("checkpoint", used, {result.value()}, {}, {}).front();
  if (!result.requires_grad()) return result;
  for (const Var& input : inputs) tape->nodes_.back().saved.push_back(tape->keep({"input", input.value()}));
  tape->nodes_.back().replay = std::move(replay);
  return result;
}

Var rebuildable_call(const Function& fn, const std::vector<Var>& inputs) {
  Tape* tape = Tape::active();
  if (tape == nullptr) return fn(inputs);
  const auto recipe = std::make_shared<Recipe>(Recipe{{fn}});
  for (const Var& input : inputs) recipe->inputs.push_back(tape->keep({"input", input.value()}));
  Var result = fn(inputs);
  const auto& storage = result.value().storage();
  const bool is_view =
      std::ranges::any_of(inputs, [&](const Var& x) { return x.value().storage() == storage; });
  if (!is_view) tape->recipes_[storage.get()] = {storage, recipe};
  return result;
}

}  // namespace detail

detail::Kept Tape::keep(const Saved& saved) const {
  const auto found = saved.tensor.defined() ? recipes_.find(saved.tensor.storage().get()) : recipes_.end();
  return {saved, found != recipes_.end() && !found->second.first.expired() ? found->second.second : nullptr};
}

// Records the function again on this same tape, from the same slots. Backward then meets the nodes that it
// would have met with no checkpoint.
void Tape::replay(Node& node) {
  std::vector<Var> inputs;
  for (detail::Kept& kept : node.saved)
    inputs.push_back(var_at(node.inputs[inputs.size()].slot, kept.get(node.op)));
  const Finally pause{[this] { spent_ = true, recipes_.clear(); }};
  spent_ = false;
  const int output = slot_of(node.op, (*node.replay)(inputs));
  if (output != detail::kNoSlot) slots_[output].add(node.op, slots_[node.first_output].grad);
}

}  // namespace ft
