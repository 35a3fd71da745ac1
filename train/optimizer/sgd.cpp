#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {

void check(const SgdRule& rule) {
  require(0 <= rule.momentum && rule.momentum < 1, "optimizer: SGD's momentum must be in [0, 1), got ",
          rule.momentum);
}

std::vector<std::string> state_names(const SgdRule& rule) {
  if (rule.momentum == 0) return {};
  return {"velocity"};
}

void update(const SgdRule& rule, const Span& span, const StepScalars& step) {
  with_span_view(span, step, 0, 0, [&]<class T>(const SpanView<T>& view) {
    using R = Real<T>;
    const SgdUpdate<T> formula{view, R(rule.momentum), rule.nesterov,
                               span.state.empty() ? nullptr : span.state[0].mutable_data<R>()};
    for_each_weight(span, formula);
  });
}

}  // namespace ft::detail
