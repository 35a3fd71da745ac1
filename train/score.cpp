#include "flashtape/train/score.h"

#include "flashtape/ops/index/index.h"
#include "flashtape/ops/loss/loss.h"
#include "flashtape/train/evaluate.h"

namespace ft {

std::vector<double> log_probabilities(const LanguageModel& model, const TokenExample& example, int context) {
  constexpr int64_t kLogitRows = 256;  // at a time
  require(example.ids.size() == example.is_scored.size(), "an example needs a flag for each token");
  const int64_t window = detail::context_for(model, context), length = example.length();
  const NoGrad no_grad;
  std::vector<double> result;
  for (int64_t begin = 0; begin < length; begin += window) {
    const int64_t end = std::min(length, begin + window);
    std::vector<int32_t> places, targets;
    for (int64_t at = begin; at < end; ++at) {
      if (example.target(at) < 0) continue;
      places.push_back(static_cast<int32_t>(at - begin));
      targets.push_back(example.target(at));
    }
    const Tensor inputs =
        Tensor::from(std::vector(example.ids.begin() + begin, example.ids.begin() + end), {1, end - begin});
    const Tensor hidden = index_select(model.hidden(inputs, {}), 1, Tensor::from(places)).value();
    const Tensor wanted = Tensor::from(targets, {1, std::ssize(targets)});
    for (int64_t first = 0; first < wanted.dim(1); first += kLogitRows) {
      const int64_t last = std::min(wanted.dim(1), first + kLogitRows);
      const Var losses = cross_entropy_per_token(model.logits_of(hidden.slice(1, first, last)),
                                                 wanted.slice(1, first, last));
      for (const double loss : losses.value().to_vector<double>()) result.push_back(-loss);
    }
  }
  return result;
}

}  // namespace ft
