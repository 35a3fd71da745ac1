#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {

void check(const AdamWRule& rule) {
  require(0 <= rule.beta1 && rule.beta1 < 1 && 0 <= rule.beta2 && rule.beta2 < 1,
          "optimizer: the betas must be in [0, 1), got ", rule.beta1, " and ", rule.beta2);
  require(rule.epsilon > 0, "optimizer: epsilon must be positive, got ", rule.epsilon);
}

// Running averages of the gradient and of its square.
std::vector<std::string> state_names(const AdamWRule& /*rule*/) { return {"mean", "variance"}; }

void update(const AdamWRule& rule, const Span& span, const StepScalars& step) {
  with_span_view(span, step, rule.beta1, rule.beta2, [&]<class T>(const SpanView<T>& view) {
    using R = Real<T>;
    const AdamWUpdate<T> formula{view,
                                 R(rule.beta1),
                                 R(rule.beta2),
                                 R(rule.epsilon),
                                 span.state[0].mutable_data<R>(),
                                 span.state[1].mutable_data<R>()};
    for_each_weight(span, formula);
  });
}

}  // namespace ft::detail
