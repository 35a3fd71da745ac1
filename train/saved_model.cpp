#include "flashtape/train/saved_model.h"

#include <climits>

#include "flashtape/models/json.h"
#include "flashtape/models/safetensors.h"

namespace ft {
namespace {

using detail::Json;

constexpr const char* kFileName = "model.safetensors";
constexpr const char* kVersion = "1";
constexpr const char* kTokens = "tokens.weight";  // stored without its padding

std::string serialize(const GptConfig& c) {
  return Json{{"layers", c.layers}, {"heads", c.heads}, {"width", c.width},    {"context", c.context},
              {"vocab", c.vocab},   {"bias", c.bias},   {"dropout", c.dropout}}
      .dump();
}

GptConfig deserialize_config(std::string_view text, Backend attention) {
  const Json json = detail::parse_json(text);
  const auto size = [&](const char* name) {
    return static_cast<int>(detail::natural(json.at(name), INT_MAX));
  };
  return {size("layers"),
          size("heads"),
          size("width"),
          size("context"),
          size("vocab"),
          json.at("bias").get<bool>(),
          json.at("dropout").get<double>(),
          attention};
}

template <class Map>
const auto& field(const Map& map, const std::string& name) {
  const auto found = map.find(name);
  require(found != map.end(), "it has no '", name, "'");
  return found->second;
}

SavedModel restore(const Safetensors& file, const LoadOptions& options) {
  require(file.metadata.contains("flashtape.version"), "it was not saved by Flashtape");
  const std::string& version = file.metadata.at("flashtape.version");
  require(version == kVersion, "its format is version ", version, ", and this Flashtape reads version ",
          kVersion);
  const GptConfig config = deserialize_config(field(file.metadata, "flashtape.config"), options.attention);
  const Tokenizer tokenizer = Tokenizer::deserialize(field(file.metadata, "flashtape.tokenizer"));
  require(tokenizer.size() == config.vocab, "its tokenizer has ", tokenizer.size(), " tokens, not ",
          config.vocab);
  const auto weights = [&](const std::string& name, const Shape& shape) {
    const Tensor& tensor = field(file.tensors, name);
    require(is_floating(tensor.dtype()) && tensor.shape() == shape, "'", name, "' should be ", shape,
            ", but is ", tensor);
    return tensor;
  };
  // A config that promises more than the file holds is refused before that much is allocated.
  weights(kTokens, {config.vocab, config.width});
  weights("positions.weight", {config.context, config.width});
  weights(detail::join("block", config.layers - 1, ".attention_out.weight"), {config.width, config.width});

  const random::State callers = random::state();
  const Gpt model(config, options.device, options.dtype);
  random::set_state(callers);
  const Parameters& parameters = model.parameters();
  for (const Parameters::Entry& entry : parameters.entries()) {
    const Shape shape =
        entry.name == kTokens ? entry.master.shape().with(0, config.vocab) : entry.master.shape();
    const Tensor padded = Tensor::zeros(entry.master.shape(), entry.master.dtype());
    padded.slice(0, 0, shape[0]).copy_from(weights(entry.name, shape));
    parameters.assign(entry.name, padded);
  }
  require(file.tensors.size() == parameters.entries().size(), "it has ", file.tensors.size(),
          " tensors, but its config describes ", parameters.entries().size());
  return {model, tokenizer};
}

}  // namespace

void save_model(const std::filesystem::path& folder, const Gpt& model, const Tokenizer& tokenizer) {
  require(tokenizer.size() == model.config().vocab, "save_model: the tokenizer has ", tokenizer.size(),
          " tokens, but the model has ", model.config().vocab);
  Safetensors file{{},
                   {{"flashtape.version", kVersion},
                    {"flashtape.config", serialize(model.config())},
                    {"flashtape.tokenizer", tokenizer.serialize()}}};
  for (const Parameters::Entry& entry : model.parameters().entries()) {
    file.tensors[entry.name] =
        entry.name == kTokens ? entry.master.slice(0, 0, model.config().vocab) : entry.master;
  }
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  require(!error, "cannot make the folder ", folder.string(), ": ", error.message());
  write_safetensors(folder / kFileName, file);
}

bool holds_model(const std::filesystem::path& folder) {
  std::error_code ignored;
  return std::filesystem::exists(folder / kFileName, ignored);
}

SavedModel load_model(const std::filesystem::path& folder, const LoadOptions& options) {
  require(holds_model(folder), "there is no model in ", folder.string(), ": expected a folder with ",
          kFileName);
  const Safetensors file = read_safetensors(folder / kFileName);
  return detail::explaining("cannot load " + (folder / kFileName).string(),
                            [&] { return restore(file, options); });
}

}  // namespace ft
