#include "flashtape/models/config_json.h"

namespace ft::detail {
namespace {

std::vector<std::string> names_of(const ConfigField& field) {
  std::vector<std::string> names;
  std::istringstream choices{std::string(field.choices)};
  for (std::string name; std::getline(choices, name, '|');) names.push_back(name);
  return names;
}

template <class T>
Json field_to_json(const ConfigField& field, const T& value) {
  if constexpr (requires { value.has_value(); }) {
    return value ? field_to_json(field, *value) : Json();
  } else if constexpr (std::is_enum_v<T>) {
    return names_of(field).at(static_cast<size_t>(value));
  } else if constexpr (std::is_same_v<T, RopeScaling>) {
    return {{"factor", value.factor},
            {"original_context", value.original_context},
            {"slow_turns", value.slow_turns},
            {"fast_turns", value.fast_turns}};
  } else {
    return value;
  }
}

template <class T>
void read_field(const ConfigField& field, const Json& json, T& value) {
  if constexpr (requires { value.has_value(); }) {
    read_field(field, json, value.emplace());
  } else if constexpr (std::is_enum_v<T>) {
    const std::vector<std::string> names = names_of(field);
    const auto found = std::ranges::find(names, json.get<std::string>());
    require(found != names.end(), "expected ", field.choices, ", got ", excerpt(json));
    value = static_cast<T>(found - names.begin());
  } else if constexpr (std::is_same_v<T, std::vector<int>>) {
    require(json.is_array(), "expected a list of numbers, got ", excerpt(json));
    value.clear();
    for (const Json& item : json) read_field(field, item, value.emplace_back());
  } else if constexpr (std::is_same_v<T, RopeScaling>) {
    value = {get<double>(json, "factor"), get<int>(json, "original_context"), get<double>(json, "slow_turns"),
             get<double>(json, "fast_turns")};
  } else if constexpr (std::is_same_v<T, int>) {
    value = static_cast<int>(natural(json, INT32_MAX));
  } else {
    value = json.get<T>();
  }
}

}  // namespace

Json config_to_json(const GptConfig& config) {
  Json object;
  for_each_config_field([&](const ConfigField& field, auto value) {
    object[field.name] = field_to_json(field, config.*value);
  });
  return object;
}

void update_config(GptConfig& config, const Json& object) {
  for_each_config_field([&](const ConfigField& field, auto value) {
    if (const Json& given = member(object, field.name); !given.is_null())
      explaining(field.name, [&] { read_field(field, given, config.*value); });
  });
}

// A model's description() is this text, and a run resumes only if that is unchanged, so its spelling is
// fixed. It has a key of its own for the exact GELU in GPT-2's form.
std::string config_to_text(const GptConfig& config) {
  Json object = config_to_json(config);
  for_each_config_field([&](const ConfigField& field, auto value) {
    if (field.is_optional && config.*value == GptConfig().*value) object.erase(field.name);
  });
  object["erf_gelu"] = config.form == Form::gpt2 && config.activation == ActivationKind::gelu_erf;
  if (object["erf_gelu"]) object.erase("activation");
  return to_text(object);
}

GptConfig config_from_text(std::string_view text) {
  const Json object = parse_json(text);
  for_each_config_field([&](const ConfigField& field, auto) {
    require(field.is_optional || !member(object, field.name).is_null(), "it has no '", field.name, "'");
  });
  GptConfig config;
  update_config(config, object);
  if (get<bool>(object, "erf_gelu") && config.form == Form::gpt2)
    config.activation = ActivationKind::gelu_erf;
  return config;
}

}  // namespace ft::detail
