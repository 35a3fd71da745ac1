#include "flashtape/ops/map/steps.h"

#include "flashtape/core/map.h"

namespace ft::detail {

struct Operation {
  // How an input's gradient passes through one argument.
  struct Slope {
    enum { kZero, kOne, kComputed } kind;
    Loops loops;
  };

  Loops value;
  std::vector<Slope> slopes;
};

namespace {

// Composition::through, for one step: a gradient that is zero so far stays zero. Of the bits of a magnitude,
// only those of zero become negative when 1 is subtracted, which gives the mask without a comparison.
template <class Function, size_t J>
struct Through {
  Function function;

  template <class R, class... Arguments>
  FT_HOST_DEVICE R operator()(R so_far, Arguments... x) const {
    const auto size = bit_cast<std::conditional_t<sizeof(R) == 4, int32_t, int64_t>>(math::abs(so_far));
    return blend(static_cast<int>((size - 1) >> (8 * sizeof(R) - 1)), R{0},
                 function.template gradient<J>(so_far, x...));
  }
};

template <class Function>
constexpr bool kCompares = false;
template <Relation kRelation>
constexpr bool kCompares<Comparison<kRelation>> = true;

template <class Function, size_t N, size_t J>
Operation::Slope slope_of() {
  if constexpr (kCompares<Function> || (std::is_same_v<Function, Choice> && J == 0)) {
    return {Operation::Slope::kZero, {}};
  } else if constexpr (std::is_same_v<Function, Addition> ||
                       (std::is_same_v<Function, Difference> && J == 0)) {
    return {Operation::Slope::kOne, {}};
  } else {
    return {Operation::Slope::kComputed, Map<Through<Function, J>, N + 1>::cpu()};
  }
}

}  // namespace

template <class Function, size_t kArguments>
const Operation& operation_of() {
  static const Operation operation = []<size_t... J>(std::index_sequence<J...>) {
    return Operation{Map<Function, kArguments>::cpu(), {slope_of<Function, kArguments, J>()...}};
  }
  (std::make_index_sequence<kArguments>());
  return operation;
}

#define FT_OF_ONE(name, Function) template const Operation& operation_of<Activation<Function>, 1>();
#define FT_OF_TWO(name, Function) template const Operation& operation_of<Function, 2>();
FT_FUNCTIONS_OF_ONE(FT_OF_ONE)
FT_FUNCTIONS_OF_TWO(FT_OF_TWO)
#undef FT_OF_ONE
#undef FT_OF_TWO
template const Operation& operation_of<Power, 1>();
template const Operation& operation_of<Clamp, 1>();
template const Operation& operation_of<Choice, 3>();

int Steps::add(const Step& step) {
  const auto place = std::ranges::find(steps_, step) - steps_.begin();
  if (place == std::ssize(steps_)) steps_.push_back(step);
  return inputs_ + static_cast<int>(place);
}

int Steps::apply(const Operation& operation, const Numbers& numbers, std::vector<int> arguments) {
  return add({&operation, &operation.value, numbers, std::move(arguments)});
}

void Steps::finish(std::vector<int> results) {
  results_ = std::move(results);
  std::vector<bool> is_needed(inputs_ + steps_.size());
  for (const int value : results_) is_needed[value] = true;
  for (size_t i = steps_.size(); i-- > 0;) {
    if (!is_needed[inputs_ + i]) steps_[i] = {};
    for (const int value : steps_[i].arguments) is_needed[value] = true;
  }
}

// The chain rule, from each input onward. All values move up by one, to make room for dy.
Steps Steps::gradients(bool sums) const {
  constexpr int kDy = 0, kNone = -1;
  Steps back(inputs_ + 1);
  back.sums_ = sums, back.steps_ = steps_;
  for (Step& step : back.steps_) {
    for (int& value : step.arguments) ++value;
  }
  std::vector<int> results;
  for (int input = 0; input < inputs_; ++input) {
    std::vector<int> so_far(inputs_ + steps_.size(), kNone);
    so_far[input] = kDy;
    for (size_t i = 0; i < steps_.size(); ++i) {
      const Step& step = steps_[i];
      int& total = so_far[inputs_ + i];
      for (size_t j = 0; j < step.arguments.size(); ++j) {
        const Operation::Slope& slope = step.operation->slopes[j];
        int part = so_far[step.arguments[j]];
        if (part == kNone || slope.kind == Operation::Slope::kZero) continue;
        if (slope.kind == Operation::Slope::kComputed) {
          std::vector<int> arguments = back.steps_[i].arguments;
          arguments.insert(arguments.begin(), part);
          part = back.add({nullptr, &slope.loops, step.numbers, arguments});
        }
        total = total == kNone ? part : back.apply(operation_of<Addition, 2>(), {}, {total, part});
      }
    }
    results.push_back(so_far[results_[0]] == kNone ? back.constant(Number(0)) : so_far[results_[0]]);
  }
  back.finish(results);
  return back;
}

int Steps::last_small_value(std::vector<Shape> shapes, int64_t most) const {
  int found = -1;
  for (const Step& step : steps_) {
    Shape shape;
    for (const int value : step.arguments) shape = broadcast_shapes("map", shape, shapes[value]);
    if (!step.arguments.empty() && shape.numel() <= most) found = static_cast<int>(shapes.size());
    shapes.push_back(shape);
  }
  return found;
}

std::vector<int> Steps::inputs_of(int value, int given) const {
  std::vector<bool> is_read(inputs_ + steps_.size());
  for (is_read[value] = true; value >= inputs_; --value) {
    for (const int argument : steps_[value - inputs_].arguments)
      is_read[argument] = is_read[argument] || (is_read[value] && value != given);
  }
  std::vector<int> inputs;
  for (int input = 0; input < inputs_; ++input) {
    if (is_read[input]) inputs.push_back(input);
  }
  return inputs;
}

// A step that reads another input is one that the result does not need.
Steps Steps::between(const std::vector<int>& given, int result) const {
  Steps part(static_cast<int>(given.size()));
  std::vector<int> renamed(inputs_ + steps_.size());
  for (int value = 0; value <= result; ++value) {
    if (const auto place = std::ranges::find(given, value); place != given.end()) {
      renamed[value] = static_cast<int>(place - given.begin());
    } else if (value >= inputs_) {
      Step step = steps_[value - inputs_];
      for (int& argument : step.arguments) argument = renamed[argument];
      renamed[value] = part.add(step);
    }
  }
  part.finish({renamed[result]});
  return part;
}

Steps::operator Loops() const {
  return {this,          inputs_, static_cast<int>(results_.size()), {run<float>},
          {run<double>}, {},      sums_ ? Add::of_partials : nullptr};
}

template <class R>
void Steps::run(const void* steps, const Patch<R>& whole) {
  constexpr int kBlock = 64, kRoom = (kBlock + 1) * kVector;  // entries, and the elements kept for them
  static const Loops copy = Map<Identity, 1>::cpu(), sum = Map<Identity, 1, Add>::cpu();
  const Steps& s = *static_cast<const Steps*>(steps);
  const int outputs = static_cast<int>(s.results_.size());
  const int width = ceil_div(whole.columns, ceil_div(whole.columns, kBlock)), height = kBlock / width;
  thread_local std::vector<R> memory;
  thread_local std::vector<Place<R>> all_places;
  memory.resize(std::max(memory.size(), s.steps_.size() * kRoom + kVector));
  all_places.resize(s.inputs_ + s.steps_.size());
  Place<R>* const places = all_places.data();
  R* const aligned = memory.data() + -reinterpret_cast<uintptr_t>(memory.data()) % (kVector * 4) / sizeof(R);

  Patch<R> block;
  block.lanes = whole.lanes, block.counted = whole.counted;
  for (int row = 0; row < whole.rows; row += height) {
    for (int column = 0; column < whole.columns; column += width) {
      block.rows = std::min(height, whole.rows - row);
      block.columns = std::min(width, whole.columns - column);
      const auto operand = [&](int k) {
        return Place<R>{whole.places[k].at(row, column), whole.places[k].row, whole.places[k].step};
      };
      const auto call = [&](const Loops& loops, const void* formula, Place<R> out,
                            std::span<const int> arguments) {
        block.places[0] = out;
        for (size_t k = 0; k < arguments.size(); ++k) block.places[1 + k] = places[arguments[k]];
        loops.on_cpu<R>().run(formula, block);
      };
      // A step can put its result straight into an output, unless the output's entries share their memory.
      const auto place_of = [&](int value) {
        for (int k = 0; k < outputs; ++k) {
          const Place<R>& out = whole.places[k];
          if (s.results_[k] == value && out.step != 0 && (out.row != 0 || whole.rows == 1)) return operand(k);
        }
        return Place<R>{aligned + (value - s.inputs_) * kRoom, width * kVector, kVector};
      };

      for (int value = 0; value < s.inputs_; ++value) places[value] = operand(outputs + value);
      for (int value = s.inputs_; const Step& step : s.steps_) {
        if (step.loops != nullptr) {
          const void* formula =
              std::visit([](const auto& numbers) -> const void* { return &numbers; }, step.numbers);
          call(*step.loops, formula, places[value] = place_of(value), step.arguments);
        } else if (const Number* number = std::get_if<Number>(&step.numbers);
                   number != nullptr && row + column == 0) {
          places[value] = {aligned + (value - s.inputs_) * kRoom, 0, 0};
          std::fill_n(places[value].data, kVector, number->as<R>());
        }
        ++value;
      }
      for (int k = 0; k < outputs; ++k) {
        if ((whole.totalled >> k & 1) != 0) {
          block.places[2] = operand(outputs + s.inputs_ + k);
          call(sum, &kIdentity, {}, {&s.results_[k], 1});
        } else if (places[s.results_[k]].data != operand(k).data) {
          call(copy, &kIdentity, operand(k), {&s.results_[k], 1});
        }
      }
    }
  }
}

}  // namespace ft::detail
