// A formula of ft::map as the CPU runs it: a list of steps, each of which is a loop that the library has
// compiled. They take turns on a block of elements that stays in the first-level cache. So the speed does not
// depend on the options that the user's file is compiled with.
#pragma once

#include <variant>

#include "flashtape/ops/map/functions.h"

namespace ft::detail {

// The loops of one function.
struct Operation;
template <class Function, size_t kArguments>
const Operation& operation_of();

// Values are numbered: first the inputs, and then the result of each step.
class Steps {
 public:
  // A constant, or a function that holds numbers.
  using Numbers = std::variant<std::monostate, Number, Power, Clamp>;

  explicit Steps(int inputs) : inputs_(inputs) {}

  // These return the number of a value. A step that is already there is not added again.
  int constant(Number number) { return add({nullptr, nullptr, number, {}}); }
  int apply(const Operation& operation, const Numbers& numbers, std::vector<int> arguments);

  // Ends the list, and drops the steps that no result needs.
  void finish(std::vector<int> results);

  // From dy and the inputs to the gradient of each input. If `sums`, it is a reduction.
  Steps gradients(bool sums) const;

  // The last step that has at most `most` elements when the inputs have these shapes, or else -1.
  int last_small_value(std::vector<Shape> shapes, int64_t most) const;
  // The inputs that `value` is computed from, other than by way of `given`.
  std::vector<int> inputs_of(int value, int given = -1) const;
  // The formula that takes these values as its inputs, and returns `result`.
  Steps between(const std::vector<int>& given, int result) const;
  int result() const { return results_[0]; }

  // The loops point to this object.
  operator Loops() const;

 private:
  struct Step {
    const Operation* operation;  // null for a constant, and in gradients()
    const Loops* loops;          // null for a constant
    Numbers numbers;
    std::vector<int> arguments;

    bool operator==(const Step&) const = default;
  };

  int add(const Step& step);
  template <class R>
  static void run(const void* steps, const Patch<R>& whole);

  int inputs_;
  bool sums_ = false;
  std::vector<Step> steps_;
  std::vector<int> results_;
};

}  // namespace ft::detail
