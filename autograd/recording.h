// What a tape holds.
#pragma once

#include "flashtape/autograd/tape.h"
#include "flashtape/core/random.h"

namespace ft {
namespace detail {

constexpr int kNoSlot = -1;  // of an input that needs no gradient

// A function, and what it takes to compute the same again.
struct Repeatable {
  Function function;
  random::State random = random::state();

  Var operator()(const std::vector<Var>& inputs) const;
};

// A saved tensor, booked as such in the ledger for as long as this lives; or with a recipe, only how to
// rebuild it.
class Kept {
 public:
  Kept(const Saved& saved, std::shared_ptr<Recipe> recipe);
  Kept(Kept&&) noexcept = default;
  ~Kept();

  const char* name() const { return saved_.name; }
  // Throws, naming `op`, if it was changed in place since it was saved.
  const Tensor& get(const char* op);
  bool has_recipe() const { return recipe_ != nullptr; }
  // As it stands: undefined while it waits to be rebuilt.
  const Tensor& peek() const { return saved_.tensor; }

 private:
  void book();

  Saved saved_;
  std::shared_ptr<Recipe> recipe_;
  uint64_t version_ = 0;
};

struct Recipe {
  Repeatable make;
  std::vector<Kept> inputs{};
  Tensor value{};  // once it is rebuilt, until the last node that needs it has run
};

}  // namespace detail

struct Tape::Node {
  struct Input {
    int slot;
    Shape shape;
  };

  const char* op;
  const std::string* scope;
  std::vector<Input> inputs{};
  int first_output = 0;
  int output_count = 0;
  std::vector<detail::Kept> saved{};
  std::function<void(Backward&)> derivative{};
  std::unique_ptr<detail::Repeatable> replay{};  // of a checkpoint, instead of a derivative
};

// The gradient of one Var. It describes the value without keeping it alive.
struct Tape::Slot {
  explicit Slot(const Var& var)
      : shape(var.shape()), dtype(var.dtype()), device(var.device()), leaf(var.leaf_) {}

  GradTarget target();
  void add(const char* op, const Tensor& contribution);

  Shape shape;
  DType dtype;
  Device device;
  std::shared_ptr<detail::Leaf> leaf;  // a parameter's gradient goes straight there
  Tensor grad;
};

}  // namespace ft
