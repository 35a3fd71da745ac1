#include "fuzz/readers.h"

#include <fstream>

#include "flashtape/flashtape.h"
#include "flashtape/models/formats/family.h"
#include "flashtape/models/formats/hugging_face.h"
#include "flashtape/models/tokenizer/model.h"

namespace test {
namespace {

using namespace ft;

constexpr const char* kText = "It's 2026, naïve  注意\n\n<|endoftext|>aaaa's 12";

std::string write(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
  return path;
}

std::string bytes_of(const std::string& path) {
  return (std::ostringstream() << std::ifstream(path).rdbuf()).str();
}

template <class F>
bool accepts(const F& f) {
  try {
    f();
    return true;
  } catch (const Error&) {
    return false;
  }
}

Gpt smallest_model(Form form, int vocab) {
  return Gpt({.layers = 1, .heads = 1, .width = 2, .context = 2, .vocab = vocab, .form = form, .hidden = 1});
}

// SentencePiece's kind, with the markers of two chat formats.
constexpr const char* kSentencePiece = R"({"added_tokens": [{"id": 0, "content": "<s>", "special": true},
  {"id": 7, "content": "</s>", "special": true, "normalized": true}, {"id": 8, "content": "<|im_end|>", "special": true}],
  "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]},
  "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
  "post_processor": {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {}}],
    "special_tokens": {"<s>": {"ids": [0]}}},
  "model": {"byte_fallback": true, "vocab": {"<s>": 0, "▁": 1, "a": 2, "aa": 3, "▁a": 4, "a▁": 5, "<0x0A>": 6},
    "merges": ["a a", "▁ a", "a ▁"]}})";

void use_tokenizer(const Tokenizer& tokenizer, const std::string& folder) {
  const std::string long_word(1100, 'a');
  accepts([&] { tokenizer.decode(tokenizer.encode(kText + long_word)); });
  accepts([&] {
    tokenizer.decode(
        detail::encode_parts(tokenizer, "<s>a  a</s>", {{5, true, false}, {11, false, true}}).ids);
  });
  accepts([&] { write_gguf(folder + "/a.gguf", smallest_model(Form::llama, tokenizer.size()), tokenizer); });
  tokenizer.decode(tokenizer.encode_documents({"a aa", "", long_word}));
}

// The same bytes stand for each of the files.
void use_companions(const std::string& bytes) {
  static const Tokenizer tokenizer = Tokenizer::from_json(kSentencePiece);
  CompanionFiles files;
  for (const char* name : CompanionFiles::kNames) files.texts[name] = bytes;
  files.texts.erase("chat_template.jinja");
  files.model_type();
  files.sampling();
  files.end_tokens(tokenizer);
  for (const char* role : {"bos", "eos", "pad"}) files.special_token(role, tokenizer);
  const std::optional<ChatFormat> format = files.chat_format();
  if (format) format->prompt({{"user", bytes}, {"assistant", bytes}, {"user", " "}}, Tokenizer::bytes());
}

const Tokenizer& chatml_tokenizer() {
  static const Tokenizer tokenizer = Tokenizer::bytes().with_special_tokens({"<|im_start|>", "<|im_end|>"});
  return tokenizer;
}

void use_chats(const std::string& file) {
  static const ChatFormat format = ChatFormat::named("chatml-tools");
  read_chats(file, {}, [](const Chat& chat, const RowPlace&) {
    const TokenExample example = format.example(chat.messages, chatml_tokenizer(), chat.variables);
    PackedExamples({example}, static_cast<int>(example.length())).read(0, 1);
  });
}

void use_template(const std::string& jinja) {
  const ChatFormat format(jinja);
  const std::vector<Message> chat{{"system", "s"},
                                  {"user", " a "},
                                  {"assistant", "<think>b</think>c", true, "d"},
                                  {"user", "é"},
                                  {"assistant", ""}};
  format.example(chat, chatml_tokenizer(), R"({"tools": [{"name": "f", "of": [1, 0.5, null, true]}]})");
}

std::vector<std::string> save_adapter(const std::string& folder) {
  Gpt model = smallest_model(Form::llama, 3);
  save_model(folder + "/base", {model});
  const LoraAdapter adapter{{.rank = 1, .targets = {"k", "down"}}, {2}};
  attach_adapter(model, adapter);
  export_adapter(folder + "/peft",
                 {.model = std::make_shared<Gpt>(model), .adapter = AttachedAdapter{adapter, {"base"}}});
  return {bytes_of(folder + "/peft/adapter_config.json"),
          bytes_of(folder + "/peft/adapter_model.safetensors")};
}

}  // namespace

bool read_with(std::string_view reader, const std::string& bytes, const std::string& folder) {
  if (reader == "safetensors") {
    const std::string path = write(folder + "/model.safetensors", bytes);
    accepts([&] { load_model(folder); });
    return accepts([&] { read_safetensors(path); });
  }
  if (reader == "tokenizer") {
    return accepts([&] { use_tokenizer(Tokenizer::load(write(folder + "/tokenizer.json", bytes)), folder); });
  }
  if (reader == "companions") return accepts([&] { use_companions(bytes); });
  if (reader == "template") return accepts([&] { use_template(bytes); });
  if (reader == "chats" || reader == "array" || reader == "csv") {
    const std::string file =
        write(folder + (reader == "csv" ? "/a.csv" : "/a.jsonl"), (reader == "array" ? "[" : "") + bytes);
    accepts([&] { Corpus({file}).text(false); });
    return accepts([&] { use_chats(file); });
  }
  if (reader == "adapter") {  // Either of PEFT's files, beside the other as examples_for() has left it.
    const std::string file =
        folder + (bytes.starts_with('{') ? "/peft/adapter_config.json" : "/peft/adapter_model.safetensors");
    const std::string before = bytes_of(file);
    write(file, bytes);
    const bool accepted = accepts([&] { load_model(folder + "/peft", {.base = folder + "/base"}); });
    write(file, before);
    return accepted;
  }
  if (reader == "config") {
    return accepts([&] { detail::family_that_holds(detail::parse_hugging_face_config(bytes)); }) ||
           accepts([&] {
             const Settings settings = Settings::load(write(folder + "/settings.json", bytes));
             Settings model_alone = Settings::from_json(settings.to_json());  // It must name no file to open.
             model_alone.data = model_alone.val_data = std::nullopt;
             model_alone.init = model_alone.tokenizer = model_alone.base = std::nullopt;
             resolve({}, model_alone, {ResolveOptions::Purpose::plan}).task.recipe.learning_rate(1);
           });
  }
  return accepts([&] {
    const Dataset data = Corpus({write(folder + "/a.bin", bytes)}).dataset({}, 70000);
    data.fingerprint();
    data.random_batch(2, 3, 0, 0);
  });
}

std::vector<std::string> examples_for(std::string_view reader, const std::string& folder) {
  if (reader == "adapter") return save_adapter(folder);
  if (reader == "template") {
    std::vector<std::string> templates{
        R"({%- macro f(a, b=[1, 2.5]) %}{% for k, v in a | dictsort if v is not none %}{{ k | upper ~ b[::-1] }}{% else %}-{% endfor %}{% endmacro -%}
{% set ns = namespace(n=0, **{'a': ()}) %}{# a note #}{% for m in messages | selectattr('role', 'in', ['user', 'tool', 'assistant']) %}
  {% if loop.index0 % 2 == 1 and m.content %}{% generation %}{{ m.content.split('b', 1) | map('trim') | join('\u00e9') }}{% endgeneration %}
  {% elif loop.nextitem is defined %}{% set ns.n = ns.n + -1 ** 2 // 3 %}{{ f(m) | indent(2) | replace('a', 'b') }}{% continue %}{% endif %}
  {% set t | title %}{{ m.get('tool_calls') | tojson(indent=1) | safe + '<' }}{% endset %}{{ t.rstrip().rsplit() | unique | sort }}<|im_end|>
{% endfor %}{{ strftime_now('%Y') | int if 1 < ns.n <= 2 else range(3) | max }})"};
    for (const char* name : {"chatml-tools", "qwen3", "llama3.2"})
      templates.push_back(ChatFormat::named(name).jinja());
    return templates;
  }
  if (reader == "array")
    return {
        R"({"prompt": "a\\", "completion": {"b": ["]", NaN]}}, {"text": "\ud83d", "question": "c", "answer": 1, "history": [["d", "e"]]}])"};
  if (reader == "csv") {
    if (FLASHTAPE_WITH_LIBCSV == 0) return {};
    return {
        "A title\nprompt;Completion;label\n\"a;\"\"b\"\"\nc\";5\" d;TRUE\n;;\n",
        "messages,tools\n\"[{'role': 'user', 'content': '\\xe9'}\n {'role': 'assistant', 'content': None, "
        "'tool_calls': "
        "array([{'name': 'f', 'arguments': {'a': 1.}}], dtype=object)}]\",\"[{\"\"name\"\": \"\"f\"\"}]\"\n"};
  }
  if (reader == "chats") {
    return {
        R"({"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": "{\"name\": \"f\"}"}, {"role": "tool", "content": 1}], "tools": "[{}]", "chat_template_kwargs": {"a": 1}})",
        R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "weight": 1, "content": "<think>\nb</think>\nc"}]})",
        R"([{"system": "a", "conversations": [{"from": "human", "value": "b"}, {"from": "gpt", "value": "c"}]}])",
        R"({"prompt": "a", "completion": "b"}
               {"instruction": "a", "input": "b", "output": "c"})"};
  }
  std::vector<std::string> examples;
  for (const Form form : {Form::gpt2, Form::llama}) {
    const Gpt model = smallest_model(form, 3);
    if (reader == "safetensors") {  // with no checksum, so that changes reach what lies behind it
      save_model(folder, {model, Tokenizer::characters("abc"), {{{"config.json", "{}"}}}});
      Safetensors file = read_safetensors(folder + "/model.safetensors");
      file.checksummed = form == Form::llama;
      write_safetensors(folder + "/model.safetensors", file);
      examples.push_back(bytes_of(folder + "/model.safetensors"));
    } else if (reader == "tokenizer") {
      examples.push_back((form == Form::gpt2 ? Tokenizer::bpe(std::string(kText) + kText, 266)
                                             : Tokenizer::characters(kText, true))
                             .json());
    } else if (reader == "config") {
      export_model(folder + "/exported", {model});
      Settings settings{.data = {{"a.txt"}}, .preset = "tiny", .memory_limit = "8GiB"};
      settings.layers = model.config().layers;
      settings.windows = {4};
      settings.record({.context = 2});
      examples.insert(examples.end(), {bytes_of(folder + "/exported/config.json"), settings.to_json()});
    } else if (reader == "tokens") {
      TokenFileWriter writer(folder + "/a.bin", form == Form::gpt2 ? 9 : 70000);
      writer.add(std::vector{1, 2, 3, 4, 5, 6});
      writer.commit();
      examples.push_back(bytes_of(folder + "/a.bin"));
    }
  }
  if (reader == "tokenizer") {
    examples.emplace_back(
        R"({"added_tokens": [{"id": 4, "content": "12", "normalized": true}], "pre_tokenizer":
      {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true}, {"type": "ByteLevel"}]},
      "model": {"ignore_merges": true, "vocab": {"a": 0, "aa": 1, "s": 2, "aaa": 3}, "merges": [["a", "a"], "aa a"]}})");
    examples.emplace_back(kSentencePiece);
    examples.emplace_back(
        R"json({"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Split",
      "behavior": "Isolated", "pattern": {"Regex":
      "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"}},
      {"type": "ByteLevel", "add_prefix_space": false, "use_regex": false}]},
      "model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}})json");
  }
  if (reader == "config") {
    examples.insert(
        examples.end(),
        {
            R"({"model_type": "mistral", "sliding_window": 7, "rope_scaling": {"rope_type": "llama3", "factor": 8,
          "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}})",
            R"({"model_type": "qwen3", "num_hidden_layers": 2, "use_sliding_window": true, "max_window_layers": 1})",
            R"({"model_type": "gemma3_text", "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"],
          "query_pre_attn_scalar": 9, "final_logit_softcapping": 3, "sliding_window_pattern": 2, "rope_parameters":
          {"full_attention": {"rope_type": "linear", "factor": 2}, "sliding_attention": {"rope_theta": 5}}})"});
  }
  if (reader == "companions") {
    examples.insert(
        examples.end(),
        {
            R"({"model_type": "llama", "eos_token_id": [7, 8], "pad_token_id": -1, "bos_token": {"content": "<s>"},
          "eos_token": "</s>", "do_sample": true, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1,
          "chat_template": "{{ '<|im_start|>system\\nIt\\'s me.<|im_end|>\n' }}"})",
            R"({"chat_template": [{"name": "default", "template": "<start_of_turn> bos_token trim </think>\n"}]})"});
  }
  return examples;
}

}  // namespace test
