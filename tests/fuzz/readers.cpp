#include "fuzz/readers.h"

#include <fstream>

#include "flashtape/flashtape.h"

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

}  // namespace

bool read_with(std::string_view reader, const std::string& bytes, const std::string& folder) {
  if (reader == "safetensors") {
    const std::string path = write(folder + "/model.safetensors", bytes);
    accepts([&] { load_model(folder); });
    return accepts([&] { read_safetensors(path); });
  }
  if (reader == "tokenizer") {
    return accepts([&] {
      const Tokenizer tokenizer = Tokenizer::load(write(folder + "/tokenizer.json", bytes));
      tokenizer.decode(tokenizer.encode(kText + std::string(1100, 'a')));
    });
  }
  if (reader == "config") {
    return accepts([&] { parse_hugging_face_config(bytes); }) || accepts([&] {
             const Settings settings = Settings::load(write(folder + "/settings.json", bytes));
             Settings::from_json(settings.to_json()).model();
             settings.recipe().learning_rate(1);
           });
  }
  return accepts([&] {
    const Dataset data = Corpus({write(folder + "/a.bin", bytes)}).dataset({}, 70000);
    data.fingerprint();
    data.random_batch(2, 3, 0, 0);
  });
}

std::vector<std::string> examples_for(std::string_view reader, const std::string& folder) {
  std::vector<std::string> examples;
  for (const Form form : {Form::gpt2, Form::llama}) {
    const Gpt model(
        {.layers = 1, .heads = 1, .width = 2, .context = 2, .vocab = 3, .form = form, .hidden = 1});
    if (reader == "safetensors") {  // with no checksum, so that changes reach what lies behind it
      save_model(folder, {model, Tokenizer::characters("abc")});
      Safetensors file = read_safetensors(folder + "/model.safetensors");
      file.checksummed = form == Form::llama;
      write_safetensors(folder + "/model.safetensors", file);
      examples.push_back(bytes_of(folder + "/model.safetensors"));
    } else if (reader == "tokenizer") {
      examples.push_back((form == Form::gpt2 ? Tokenizer::bpe(std::string(kText) + kText, 266)
                                             : Tokenizer::characters(kText, true))
                             .json());
    } else if (reader == "config") {
      write_hugging_face(folder + "/exported", model);
      Settings settings{.data = {{"a.txt"}}, .preset = "tiny", .memory_limit = "8GiB"};
      settings.record(model.config(), {.context = 2});
      examples.insert(examples.end(), {bytes_of(folder + "/exported/config.json"), settings.to_json()});
    } else {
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
  }
  return examples;
}

}  // namespace test
