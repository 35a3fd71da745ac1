#include "flashtape/train/evaluate.h"

#include <numbers>

#include "flashtape/core/kernel.h"
#include "flashtape/train/layout.h"

namespace ft {
namespace {

// Of the text that the batch's targets stand for. A model may have more tokens than its tokenizer.
double bytes_of_targets(const NamedTensors& batch, const std::vector<int>& token_bytes) {
  if (token_bytes.empty() || !batch.contains("targets")) return 0;
  double bytes = 0;
  for (const int32_t id : batch["targets"].to_vector<int32_t>())
    bytes += 0 <= id && id < std::ssize(token_bytes) ? token_bytes[id] : 0;
  return bytes;
}

}  // namespace

int detail::context_for(const Model& model, int context) {
  require(context >= 0, "the context cannot be negative, got ", context);
  const auto* language_model = dynamic_cast<const LanguageModel*>(&model);
  if (language_model == nullptr) return context;
  require(context <= language_model->context(), "the context can be at most the model's, ",
          language_model->context(), ", got ", context);
  return context > 0 ? context : language_model->context();
}

Evaluation evaluate(const Model& model, const BatchSource& data, const EvaluateOptions& options) {
  require(options.batch >= 1 && options.most_windows.value_or(1) >= 1,
          "evaluate: the counts must be positive");
  const int context = detail::context_for(model, options.context);
  const int64_t all = data.size(context);
  require(all >= 1, "evaluate: the data has nothing to score; a text needs at least 2 tokens");
  const int64_t every = detail::ceil_div(all, std::min(all, options.most_windows.value_or(all)));
  const int64_t wanted = detail::ceil_div(all, every);
  const Group job = options.group.size() > 1 ? options.group : model.parameters().tensor_ranks();
  const detail::Layout layout(job, model.parameters());
  const Group& group = layout.replicas;
  const int64_t batch_size = detail::ceil_div(options.batch, group.size());

  const NoGrad no_grad;
  Evaluation own;
  double own_count = 0, own_bytes = 0;
  int64_t own_rows = 0;
  const auto add_batch = [&](const NamedTensors& rows, const NamedTensors& batch) {
    const double count = model.count(rows);
    if (count <= 0) return;
    std::map<std::string, double> metrics;
    Pass pass = detail::pass_for_batch({.attention = options.attention}, model, rows);
    pass.on_metric = [&](const std::string& name, const Var& value) { metrics[name] = value.item(); };
    const Var loss = detail::run_with(pass, [&](const Pass& watched) { return model.loss(batch, watched); });
    own_count += count;
    own_bytes += bytes_of_targets(rows, options.token_bytes);
    own.loss += (loss.item() - own.loss) * count / own_count;
    for (const auto& [name, value] : metrics)
      own.metrics[name] += (value - own.metrics[name]) * count / own_count;
  };
  // A dynamic model may sample while it prepares, which is slow for a few rows at a time.
  const int64_t at_once =
      model.is_dynamic() ? detail::round_up<int64_t>(model.device() == Device::cuda ? 256 : 32, batch_size)
                         : batch_size;
  for (int64_t first = group.rank() * at_once; first < wanted; first += group.size() * at_once) {
    const int64_t rows = std::min(at_once, wanted - first);
    const NamedTensors given = data.read(context, first * every, rows, every);
    const NamedTensors prepared = detail::batch_for(model, given, /*step=*/0);
    for (int64_t begin = 0; begin < rows; begin += batch_size) {
      const int64_t end = std::min(rows, begin + batch_size);
      add_batch(given.slice(begin, end), prepared.slice(begin, end));
    }
    own_rows += rows;
    own.tokens = static_cast<int64_t>(own_count);
    own.done = static_cast<double>(first + rows) / static_cast<double>(wanted);
    const bool wants_to_stop = options.on_progress && !options.on_progress(own);
    if (layout.tensor.sum(wants_to_stop ? 1 : 0) > 0) break;  // None of these can go on alone.
  }
  // Tensor ranks may round differently, and their mean gives every rank the same result.
  const auto sum = [&](double value) { return job.sum(value) / layout.tensor.size(); };
  const double count = sum(own_count),
               done = sum(static_cast<double>(own_rows)) / static_cast<double>(wanted);
  require(count > 0 || done < 1 || wanted < all, "evaluate: the data has nothing to score");
  Evaluation result{sum(count > 0 ? own.loss * (own_count / count) : 0), static_cast<int64_t>(count), done};
  if (const double bytes = sum(own_bytes); bytes > 0)
    result.bits_per_byte = result.loss * count / bytes / std::numbers::ln2;
  // A rank that had no batch knows no names, and adds zeros.
  const double of_first_rank = job.sum(job.rank() == 0 ? static_cast<double>(own.metrics.size()) : 0);
  auto metric = own.metrics.begin();
  for (int i = 0; i < static_cast<int>(of_first_rank); ++i) {
    const bool has_it = metric != own.metrics.end();
    const double mean = sum(has_it ? metric->second * (own_count / count) : 0);
    if (has_it) result.metrics[(metric++)->first] = mean;
  }
  return result;
}

}  // namespace ft
