#include "flashtape/train/cli/commands.h"

namespace ft::cli {

Context::Context(const Arguments& given)
    : args(given),
      // Only the CPU has f64.
      device(args.device == "auto" && args.dtype == "f64" ? Device::cpu : parse_device(args.device)),
      dtype(!args.dtype.empty()      ? parse_dtype(args.dtype)
            : device == Device::cuda ? DType::bf16
                                     : DType::f32) {
  if (args.threads) set_thread_count(*args.threads);
  if (!args.memory_limit.empty()) memory::set_limit(device, memory::parse_bytes(args.memory_limit));
  set_deterministic(args.deterministic);
  random::seed(args.seed);
}

GptConfig Context::model(std::string_view default_preset) const {
  GptConfig config = GptConfig::preset(args.preset.empty() ? default_preset : args.preset);
  config.layers = args.layers.value_or(config.layers);
  config.heads = args.heads.value_or(config.heads);
  config.width = args.width.value_or(config.width);
  config.context = args.context.value_or(config.context);
  config.vocab = args.vocab.value_or(config.vocab);
  config.dropout = args.dropout.value_or(config.dropout);
  config.attention = backend();
  config.validate();
  return config;
}

TrainOptions Context::recipe(std::string_view default_preset) const {
  TrainOptions options = TrainOptions::preset(args.preset.empty() ? default_preset : args.preset);
  options.steps = args.steps.value_or(options.steps);
  options.batch = args.batch.value_or(options.batch);
  options.warmup_steps = args.warmup.value_or(options.warmup_steps);
  options.eval_every = args.eval_every.value_or(options.eval_every);
  options.optimizer.learning_rate = args.learning_rate.value_or(options.optimizer.learning_rate);
  options.seed = args.seed;
  return options;
}

std::vector<Backend> Context::backends(const std::vector<Backend>& by_default) const {
  std::vector<Backend> result(args.attention.size());
  std::transform(args.attention.begin(), args.attention.end(), result.begin(), parse_backend);
  return result.empty() ? by_default : result;
}

std::string Context::text() const {
  std::string result;
  for (const std::string& path : args.data) result += read_text(path);
  require(!result.empty(),
          args.data.size() == 1 ? args.data[0] + " is empty" : "the data files are all empty");
  return result;
}

}  // namespace ft::cli
