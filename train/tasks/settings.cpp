#include "flashtape/core/files/json.h"
#include "flashtape/core/input/text_reader.h"
#include "flashtape/train/tasks/settings_table.h"

namespace ft {
namespace {

using namespace detail;

template <class T>
T read_value(const Json& value) {
  if constexpr (std::is_same_v<T, int>) return static_cast<int>(natural(value, INT32_MAX));
  if constexpr (std::is_same_v<T, uint64_t>)
    require(value.is_number_unsigned(), "expected a whole number from 0");
  if constexpr (std::is_same_v<T, std::string>) return path_from_stored(value.get<std::string>());
  if constexpr (std::is_same_v<T, std::vector<int>> || std::is_same_v<T, std::vector<std::string>>) {
    if (value.is_object()) fail("expected a list, got ", excerpt(value));
    T items;  // One value stands for a list of one, since iterating over it gives itself.
    for (const Json& item : value) items.push_back(read_value<typename T::value_type>(item));
    return items;
  }
  return value.get<T>();
}

Json storable(Json value) {
  if (value.is_string()) return storable_path(value);
  if (value.is_array()) std::transform(value.begin(), value.end(), value.begin(), storable);
  return value;
}

// Calls f(setting, value) for each setting that is a member of the recipe.
template <class Given, class Options, class F>
void pair_with_recipe(Given& s, Options& o, const F& f) {
  f(s.steps, o.steps), f(s.batch, o.batch), f(s.accumulate, o.accumulate), f(s.context, o.context);
  f(s.warmup, o.warmup_steps), f(s.final_rate_fraction, o.final_rate_fraction), f(s.seed, o.seed);
  f(s.eval_every, o.eval_every), f(s.log_every, o.log_every);
  f(s.learning_rate, o.optimizer.learning_rate), f(s.beta1, o.optimizer.beta1), f(s.beta2, o.optimizer.beta2);
  f(s.weight_decay, o.optimizer.weight_decay), f(s.clip, o.optimizer.clip);
  f(s.muon_scale, o.optimizer.muon_rule.scale), f(s.graph, o.graph);
  f(s.short_context, o.short_context), f(s.sampled_softmax, o.sampled_softmax), f(s.average, o.average);
}

constexpr auto kOverride = [](const auto& setting, auto& value) { value = setting.value_or(value); };
constexpr auto kKeep = [](auto& setting, const auto& value) { setting = setting.value_or(value); };

}  // namespace

Settings Settings::from_json(std::string_view text) {
  return explaining("the config is unusable", [&] {
    Json json = parse_json(text);
    require(json.is_object(), "expected one JSON object");
    Settings result;
    for_each_setting([&]<class T>(const Setting& setting, Maybe<T> Settings::*field) {
      if (const Json& value = member(json, setting.name); !value.is_null())
        explaining(setting.name, [&] { setting.check((result.*field).emplace(read_value<T>(value))); });
      json.erase(setting.name);
    });
    if (json.empty()) return result;
    std::string keys;
    for_each_setting(
        [&](const Setting& setting, auto) { keys += join(keys.empty() ? "" : ", ", setting.name); });
    fail("the key ", excerpt(json.begin().key()), " is unknown. The keys are ", keys);
  });
}

Settings Settings::load(const Path& path) {
  const std::string text = read_small_file(path);
  return explaining("cannot load " + path.string(), [&] { return from_json(text); });
}

std::string Settings::to_json() const {
  JsonFields fields;
  for_each_setting([&](const Setting& setting, auto field) {
    if (this->*field) fields.push_back({setting.name, storable(*(this->*field))});
  });
  return to_text(fields, true) + "\n";
}

Settings Settings::over(const Settings& other) const {
  Settings result = *this;
  for_each_setting([&](const Setting&, auto field) {
    if (!(result.*field)) result.*field = other.*field;
  });
  if (steps || epochs || minutes)
    std::tie(result.steps, result.epochs, result.minutes) = std::tie(steps, epochs, minutes);
  if (result.steps != other.steps) result.stretches = stretches;
  if (result.init != other.init) result.init_checksum = init_checksum;
  return result;
}

Settings::Compute Settings::compute() const {
  const std::string name = device.value_or("auto");
  const Device where =
      name == "auto" && dtype == "f64" ? Device::cpu : parse_device(name);  // only it has f64
  return {where, parse_dtype(dtype.value_or(where == Device::cuda ? "bf16" : "f32"))};
}

std::string Settings::device_note() const { return device == "cpu" || dtype == "f64" ? "" : gpu_note(); }

Settings::Compute Settings::apply() const {
  const Compute result = compute();
  if (threads) set_thread_count(*threads);
  if (memory_limit) memory::set_limit(result.device, memory::parse_bytes(*memory_limit));
  if (deterministic) set_deterministic(*deterministic);
  if (timeout) Group::set_time_limit(*timeout);
  random::seed(seed.value_or(0));
  return result;
}

TrainOptions Settings::over_recipe(TrainOptions recipe) const {
  pair_with_recipe(*this, recipe, kOverride);
  kOverride(shard, recipe.optimizer.shard);
  kOverride(ring, recipe.ring);
  kOverride(fp8, recipe.fp8);
  kOverride(fp8_width, recipe.fp8_width);
  kOverride(stretches, recipe.stretches);
  if (dropout) recipe.dropout = dropout;
  if (optimizer) recipe.optimizer.muon = optimizer == "muon";
  if (schedule) recipe.schedule = ft::schedule::named(*schedule);
  if (attention) recipe.attention = parse_backend(*attention);
  if (recompute) recipe.recompute = parse_recompute(*recompute);
  return recipe;
}

TextOptions Settings::text() const {
  TextOptions options{.encoding = encoding.value_or(""),
                      .token_bits = token_bits.value_or(0),
                      .rules = data_rules ? static_cast<DataRules>(*data_rules) : DataRules::current};
  if (text_field) options.columns["text"] = *text_field;
  for (const std::string& column : columns.value_or(std::vector<std::string>()))
    require(options.columns.insert(detail::parse_column(column)).second,
            "--columns gives one meaning twice, in ", column);
  return options;
}

void Settings::record(const TrainOptions& recipe) {
  pair_with_recipe(*this, recipe, kKeep);
  kKeep(optimizer, recipe.optimizer.muon ? "muon" : "adamw");
  if (context == 0) context.reset();
}

}  // namespace ft
