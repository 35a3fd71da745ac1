// A model as a folder for transformers, and an adapter as one for PEFT.
#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/adapter_file.h"
#include "flashtape/models/formats/hugging_face.h"
#include "flashtape/models/formats/peft.h"

namespace ft {
namespace {

using namespace detail;

// A file that is too damaged to tell is taken for ours, unless a config.json lies beside it.
bool holds_own_model(const Path& folder) {
  if (has_files_of_a_run(folder)) return true;
  if (!present(folder / kModelFile)) return false;
  try {
    return SafetensorsFile(folder / kModelFile).metadata().contains(kVersionKey);
  } catch (const Error&) {
    return !present(folder / "config.json");
  }
}

// For a model that did not come with one.
std::string tokenizer_config(const Tokenizer& tokenizer, int context) {
  // Under GPT2Tokenizer, transformers 5 would discard any pre-tokenizer but GPT-2's.
  Json config{{"tokenizer_class", "PreTrainedTokenizerFast"},
              {"model_max_length", context},
              {"model_input_names", {"input_ids", "attention_mask"}},
              {"clean_up_tokenization_spaces", false}};
  if (const auto end = tokenizer.end_of_text())
    config["bos_token"] = config["eos_token"] = tokenizer.piece(*end);
  if (const auto start = tokenizer.start_token()) config["bos_token"] = tokenizer.piece(*start);
  return to_text(config, true) + "\n";
}

// Removes an earlier model, and writes the tokenizer and the companion files.
void replace_all_but_weights(Transaction& transaction, const Path& folder, const SavedModel& saved) {
  const auto require_replaceable = [folder] {
    require(!holds_own_model(folder), folder.string(),
            " holds a run or one of Flashtape's own models, which an export would destroy; choose another "
            "folder");
    require(weight_and_config_files(folder) != std::vector{folder / "config.json"}, folder.string(),
            " has a config.json that is no model's, which an export would destroy; choose another folder");
  };
  require_replaceable();
  transaction.on_commit([=] {
    require_replaceable();
    std::ranges::for_each(all_model_files(folder), remove_file);
  });

  CompanionFiles companions = saved.companions;
  if (saved.tokenizer) companions.suit_config_to(*saved.tokenizer);
  std::map<std::string, std::string>& texts = companions.texts;
  texts.erase("config.json");
  if (saved.tokenizer) {
    texts["tokenizer.json"] = saved.tokenizer->json();
    texts.emplace("tokenizer_config.json", tokenizer_config(*saved.tokenizer, saved.model.context()));
  }
  for (const auto& [name, text] : texts) write_small_file(folder / name, text);
}

}  // namespace

void export_model(const Path& folder, const SavedModel& saved, DType weights) {
  require_fit(saved.model, saved.tokenizer);
  Transaction transaction(folder / kModelFile);
  replace_all_but_weights(transaction, folder, saved);
  std::optional<int32_t> start_token, end_token;
  if (saved.tokenizer) {
    end_token = saved.tokenizer->end_of_text();
    start_token = saved.tokenizer->start_token() ? saved.tokenizer->start_token() : end_token;
  }
  write_weights_and_config(folder, saved.model, saved.companions, start_token, end_token, weights);
  transaction.commit();
}

void export_adapter(const Path& folder, const SavedLanguageModel& saved, DType weights) {
  if (!saved.adapter) fail("the model has no adapter to export; it was not trained with --lora");
  require(!same_file(folder, saved.adapter->base.folder), "an adapter cannot replace its base model in ",
          folder.string());
  SavedModel gpt =
      as_gpt(saved, "only the adapter of a GPT can be exported, since PEFT knows no other of our models");
  Transaction transaction(folder / kModelFile);
  replace_all_but_weights(transaction, folder, gpt);
  write_peft(folder, read_adapter(gpt.model, saved.adapter->adapter), gpt.model,
             name_for_peft(saved.adapter->base, folder), saved.adapter->base.checksum, weights);
  transaction.commit();
}

}  // namespace ft
