// The stages of a tokenizer.json around its BPE. Each is taken only where encoding would do as Hugging Face
// does.
#include "flashtape/models/tokenizer/model.h"

namespace ft::detail {
namespace {

using Pattern = WordFinder::Pattern;
using Prefix = Tokenizer::Model::Prefix;

// A stage, or the stages of a "Sequence" of them.
std::vector<Json> stages(const Json& stage, const char* list) {
  if (stage.is_null()) return {};
  return member(stage, "type") == "Sequence" ? stage.at(list).get<std::vector<Json>>()
                                             : std::vector<Json>(1, stage);
}

bool matches_one_space(const Json& stage) { return member(stage, "pattern") == Json{{"String", " "}}; }

void read_normalizer(const Json& stage, Tokenizer::Model& model) {
  const Json& type = member(stage, "type");
  if (type == "NFC") {
    model.nfc = true;
  } else if (type == "Prepend" && member(stage, "prepend") == kSpaceMark && !model.prepends_mark) {
    model.prepends_mark = true;
  } else if (type == "Replace" && matches_one_space(stage) && member(stage, "content") == kSpaceMark) {
    model.marks_spaces = true;
  } else {
    fail("the normalizer ", excerpt(type),
         " is not supported: expected NFC, or Prepend and Replace that write a space as ", kSpaceMark);
  }
}

void read_split(const Json& stage, Tokenizer::Model& model) {
  const bool inverts = get_or(stage, "invert", false);
  if (model.marks_spaces && matches_one_space(stage) && !inverts)
    return;  // as in Gemma: no space is left by now
  const Json& pattern = member(stage, "pattern");
  model.words = WordFinder::recognise(get_or<std::string>(pattern, "Regex", ""));
  require(model.words && member(stage, "behavior") == "Isolated" && !inverts, "the pre-tokenizer splits by ",
          excerpt(pattern), ", and only the patterns of Llama 3 and Qwen2 are supported");
}

void read_byte_level(const Json& stage, Tokenizer::Model& model) {
  const bool adds_space = get_or(stage, "add_prefix_space", true), splits = get_or(stage, "use_regex", true);
  require(!model.words || !(adds_space || splits),
          "ByteLevel after Split must not use add_prefix_space or use_regex");
  model.byte_level = true;
  if (adds_space) model.prefix = Prefix::always;
  if (splits) model.words = Pattern::gpt2;
}

void read_metaspace(const Json& stage, Tokenizer::Model& model) {
  require(member(stage, "replacement") == kSpaceMark, "Metaspace must write a space as ", kSpaceMark);
  const auto scheme = get_or<std::string>(stage, "prepend_scheme",
                                          get_or(stage, "add_prefix_space", true) ? "always" : "never");
  require(scheme == "always" || scheme == "first" || scheme == "never", "prepend_scheme is ",
          excerpt(scheme));
  model.metaspace = true;
  model.prefix = scheme == "always" ? Prefix::always : scheme == "first" ? Prefix::first : Prefix::never;
  if (get_or(stage, "split", true)) model.joins_mark.reset();
}

void read_pre_tokenizer(const Json& stage, Tokenizer::Model& model) {
  const Json& type = member(stage, "type");
  const bool is_over = model.byte_level || model.metaspace;
  if (type == "Digits" && !is_over && !model.words && !model.digits) {
    model.digits = get_or(stage, "individual_digits", false) ? Pattern::digit : Pattern::digits;
  } else if (type == "Split" && !is_over && !model.words) {
    read_split(stage, model);
  } else if (type == "ByteLevel" && !is_over) {
    read_byte_level(stage, model);
  } else if (type == "Metaspace" && !is_over) {
    read_metaspace(stage, model);
  } else {
    fail("the pre-tokenizer ", excerpt(type),
         " is not supported there: expected Metaspace, or ByteLevel alone or after Digits or Split");
  }
}

void read_post_processor(const Json& stage, Tokenizer::Model& model) {
  const Json& type = member(stage, "type");
  if (type == "ByteLevel") return;
  const auto take = [](std::optional<int32_t>& token, const Json& id) {
    require(!token,
            "the post-processor adds more than one token before a text or after it, which is not supported");
    token = static_cast<int32_t>(natural(id, INT32_MAX));
  };
  if (type == "RobertaProcessing" || type == "BertProcessing") {
    take(model.start_token, stage.at("cls").at(1));
    return take(model.appended_token, stage.at("sep").at(1));
  }
  require(type == "TemplateProcessing", "the post-processor ", excerpt(type), " is not supported");
  bool is_after_text = false;
  for (const Json& part : stage.at("single")) {
    is_after_text = is_after_text || part.contains("Sequence");
    if (!part.contains("SpecialToken")) continue;
    for (const Json& id :
         stage.at("special_tokens").at(get<std::string>(part["SpecialToken"], "id")).at("ids"))
      take(is_after_text ? model.appended_token : model.start_token, id);
  }
}

}  // namespace

void read_stages(const Json& json, Tokenizer::Model& model) {
  model.joins_mark.set();
  for (const Json& stage : stages(member(json, "normalizer"), "normalizers")) read_normalizer(stage, model);
  for (const Json& stage : stages(member(json, "pre_tokenizer"), "pretokenizers"))
    read_pre_tokenizer(stage, model);
  for (const Json& stage : stages(member(json, "post_processor"), "processors"))
    read_post_processor(stage, model);
  require(!model.byte_level || !(model.prepends_mark || model.marks_spaces),
          "ByteLevel is not supported after a normalizer that writes a space as ", kSpaceMark);
  require(model.byte_level || !(model.words || (model.digits && model.metaspace)),
          "Digits and Split are supported only before ByteLevel");
}

}  // namespace ft::detail
