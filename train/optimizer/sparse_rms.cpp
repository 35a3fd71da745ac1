#include "flashtape/train/optimizer/formulas.h"

namespace ft::detail {

void check(const SparseRmsRule& rule) {
  require(0 <= rule.beta && rule.beta < 1 && rule.epsilon > 0,
          "optimizer: the sparse rule needs a beta in [0, 1) and a positive epsilon, got ", rule.beta,
          " and ", rule.epsilon);
}

std::vector<std::string> state_names(const SparseRmsRule& /*rule*/) { return {"variance"}; }

void update(const SparseRmsRule& rule, const Span& span, const StepScalars& step) {
  with_span_view(span, step, 0, rule.beta, [&]<class T>(const SpanView<T>& view) {
    using R = Real<T>;
    for_used_rows(span.grad, span.used_rows,
                  SparseRmsUpdate<T>{view, R(rule.beta), R(rule.epsilon), span.state[0].mutable_data<R>()});
  });
}

}  // namespace ft::detail
