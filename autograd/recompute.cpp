// Recomputation, built on two things that the tape offers: a frame's watcher, which sees the ops that a
// function runs, and a recording's saver, which decides how nodes keep their tensors.
#include "flashtape/autograd/recompute.h"

#include <map>

#include "flashtape/autograd/recording.h"
#include "flashtape/core/random.h"
#include "flashtape/core/storage.h"

namespace ft::detail {
namespace {

template <class Value>
using ByStorage = std::map<std::weak_ptr<Storage>, Value, std::owner_less<>>;

// Runs a function without recording it. Results that would have needed a gradient are marked as belonging to
// a tape that does not exist, so ops see what they would on a real one, and a real one refuses them.
class UnrecordedRun {
 public:
  UnrecordedRun()
      : frame_(push_frame({.watcher = [this](const std::vector<Var>& inputs, std::initializer_list<Saved>,
                                             std::vector<Var>& results) { see_op(inputs, results); }})) {}

  Var marked(const Tensor& value) const { return Var::with_origin(value, {.tape = serial_}); }
  bool made(const Var& x) const { return x.origin().tape == serial_; }
  // The parameters, and the Vars of other tapes, that the ops have used.
  const std::vector<Var>& used() const { return used_; }

 private:
  void see_op(const std::vector<Var>& inputs, std::vector<Var>& results) {
    for (const Var& input : inputs) {
      if (input.requires_grad() && !made(input)) used_.push_back(input);
    }
    if (std::ranges::none_of(inputs, &Var::requires_grad)) return;
    for (Var& result : results) result = marked(result.value());
  }

  uint64_t serial_ = next_serial();
  std::vector<Var> used_;
  std::shared_ptr<Frame> frame_;
};

// A function, and what it takes to compute the same result again.
class Repeatable {
 public:
  explicit Repeatable(Function function) : function_(std::move(function)) {}

  // Notes the version of each tensor from outside the function that its ops read.
  Var run_first(const std::vector<Var>& inputs) {
    const std::shared_ptr<Frame> outer = top_frame();
    ByStorage<bool> is_from_outside;
    const auto watcher = [&](const std::vector<Var>& read, std::initializer_list<Saved> saved,
                             std::vector<Var>& results) {
      const auto meet = [&](const Tensor& x, bool outside) {
        if (x.defined()) is_from_outside.emplace(x.storage(), outside);
      };
      for (const Var& input : read) meet(input.value(), true);
      for (const Var& result : results) meet(result.value(), false);
      for (const Saved& value : saved) meet(value.tensor, true);
      if (outer->watcher) outer->watcher(read, saved, results);
    };
    const std::shared_ptr<Frame> watching = push_frame({outer->recording, watcher});
    Var result = function_(inputs);
    for (const auto& [storage, outside] : is_from_outside) {
      if (const auto alive = storage.lock(); alive && outside) versions_[storage] = alive->version;
    }
    return result;
  }

  Var run_again(const char* op, const std::vector<Var>& inputs) const {
    for (const auto& [storage, version] : versions_) {
      const auto alive = storage.lock();
      require(
          !alive || alive->version == version, op,
          ": a tensor that a recomputed function reads was changed in place between forward and backward");
    }
    const random::ScopedState same_numbers(random_);
    return function_(inputs);
  }

 private:
  Function function_;
  random::State random_ = random::state();
  ByStorage<uint64_t> versions_;
};

// How to make the result of a rebuildable call again.
struct Recipe {
  struct Input {
    std::unique_ptr<SavedValue> value;
    bool requires_grad;
  };

  const Tensor& result(const char* op) {
    if (rebuilt.defined()) return rebuilt;
    for (const Input& input : inputs) input.value->prepare(op);
    const UnrecordedRun run;
    std::vector<Var> arguments;
    for (const auto& [value, requires_grad] : inputs)
      arguments.push_back(requires_grad ? run.marked(value->tensor()) : Var(value->tensor()));
    return rebuilt = function.run_again(op, arguments).value();
  }

  Repeatable function;
  std::vector<Input> inputs{};
  Tensor rebuilt{};  // it lives until the last node that needs it has run
};

// A view of such a result, which holds no memory until a derivative needs it.
class RebuiltValue final : public SavedValue {
 public:
  RebuiltValue(const Saved& saved, std::shared_ptr<Recipe> recipe)
      : SavedValue({saved.name, saved.tensor.with_storage(nullptr)}), recipe_(std::move(recipe)) {}

  void prepare(const char* op) override {
    if (!tensor().defined()) hold(tensor().with_storage(recipe_->result(op).storage()));
    SavedValue::prepare(op);
  }

 private:
  std::shared_ptr<Recipe> recipe_;
};

// The saver of a tape that has met a rebuildable call.
struct RecipeBook {
  static RecipeBook& of(Recording& tape) {
    if (!tape.saver) tape.saver = RecipeBook();
    return *tape.saver.target<RecipeBook>();
  }

  std::unique_ptr<SavedValue> operator()(const Saved& saved) const {
    const auto found = saved.tensor.defined() ? recipes.find(saved.tensor.storage()) : recipes.end();
    if (found == recipes.end()) return std::make_unique<SavedValue>(saved);
    return std::make_unique<RebuiltValue>(saved, found->second);
  }

  ByStorage<std::shared_ptr<Recipe>> recipes;
};

// A checkpoint's derivative. It records the function on the same tape, from the same slots, and hands the
// gradient to the result. Backward then meets the nodes that it would have met with no checkpoint.
void replay(const std::shared_ptr<Recording>& tape, const Node& node, const Repeatable& function) {
  std::vector<Var> arguments;
  for (size_t i = 0; i < node.saved.size(); ++i)
    arguments.push_back(tape->var_at(node.inputs[i].slot, node.saved[i]->tensor()));
  const std::shared_ptr<Frame> recording_again = push_frame({tape});
  const int result = tape->slot_of(node.op, function.run_again(node.op, arguments));
  tape->saver = nullptr;  // From here on, a recipe lives only as long as the nodes that need it.
  if (result != kNoSlot) tape->slots[result].add(node.op, tape->slots[node.first_output].grad);
}

}  // namespace

bool will_need_gradient(const Var& x) {
  const std::shared_ptr<Frame> frame = top_frame();
  return x.requires_grad() && (frame->recording || frame->watcher);
}

// The node's inputs are the arguments, and then the parameters that the function turned out to use: their
// gradients are not complete until it has been replayed.
Var checkpoint_call(const Function& fn, const std::vector<Var>& inputs) {
  const std::shared_ptr<Recording> tape = top_frame()->recording;
  if (!tape) return fn(inputs);
  Repeatable function(fn);
  const UnrecordedRun run;
  Var result = function.run_first(inputs);
  if (!run.made(result)) return result;  // It is a constant, or a Var that the function only passed on.

  std::vector<Var> used = inputs;
  used.insert(used.end(), run.used().begin(), run.used().end());
  std::vector<Saved> saved;
  saved.reserve(inputs.size());
  for (const Var& input : inputs) saved.push_back({"input", input.value()});
  const auto derivative = [function, weak_tape = std::weak_ptr(tape)](Backward& pass) {
    replay(weak_tape.lock(), pass.node(), function);
  };
  return tape->append("checkpoint", used, {result.value()}, saved, derivative).front();
}

Var rebuildable_call(const Function& fn, const std::vector<Var>& inputs) {
  const std::shared_ptr<Recording> tape = top_frame()->recording;
  if (!tape) return fn(inputs);
  const auto recipe = std::make_shared<Recipe>(Recipe{Repeatable(fn)});
  for (const Var& input : inputs)
    recipe->inputs.push_back({RecipeBook::of(*tape)({"input", input.value()}), input.requires_grad()});
  Var result = recipe->function.run_first(inputs);
  const auto& storage = result.value().storage();
  const bool is_view =
      std::ranges::any_of(inputs, [&](const Var& x) { return x.value().storage() == storage; });
  // A constant result has no node of its own, so a recipe would keep inputs that nothing else saves.
  if (!is_view && result.requires_grad()) RecipeBook::of(*tape).recipes[storage] = recipe;
  return result;
}

}  // namespace ft::detail
