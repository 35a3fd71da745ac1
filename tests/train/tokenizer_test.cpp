#include <map>

#include "train/program.h"

using namespace test;

namespace {

// BPE as it is defined, on a word of letters.
std::vector<int32_t> by_definition(const Json& model, const std::string& word) {
  std::map<std::string, size_t> ranks;
  for (const Json& merge : model["merges"]) ranks.emplace(merge, ranks.size());
  std::vector<std::string> parts;
  for (const char letter : word) parts.emplace_back(1, letter);
  while (true) {
    size_t best = 0, best_rank = ranks.size();
    for (size_t i = 0; i + 1 < parts.size(); ++i) {
      const auto found = ranks.find(parts[i] + " " + parts[i + 1]);
      if (found != ranks.end() && found->second < best_rank) best = i, best_rank = found->second;
    }
    if (best_rank == ranks.size()) break;
    parts[best] += parts[best + 1];
    parts.erase(parts.begin() + best + 1);
  }
  std::vector<int32_t> ids;
  ids.reserve(parts.size());
  for (const std::string& part : parts) ids.push_back(model["vocab"][part]);
  return ids;
}

}  // namespace

TEST_CASE("tokenizers give back the text, also after being saved") {
  const std::string text = wordy_text(100) + "\"😀\\<|endoftext|> \t\n";
  for (const Tokenizer& made :
       {Tokenizer::bytes(), Tokenizer::characters(text, true), Tokenizer::bpe(text, 300)}) {
    CHECK(Tokenizer::from_json(made.json()).decode(made.encode(text)) == text);
  }
  CHECK(Tokenizer::characters("cab").encode("abc") == std::vector<int32_t>{0, 1, 2});
  CHECK(Tokenizer::bytes(true).encode("é<|endoftext|>") == std::vector<int32_t>{0xC3, 0xA9, 256});
  CHECK_ERROR(Tokenizer::characters("abc").encode("aé"), "'é' (U+00E9) is not in the vocabulary");
  CHECK_ERROR(Tokenizer::bpe(text, 300).encode("caf\xE9"), "invalid byte at offset 3");
}

TEST_CASE("BPE merges the commonest pair first, and stops when no pair repeats") {
  const Tokenizer tokenizer = Tokenizer::bpe("low\nlow\nlower\nslow\nto\nto\nto\nto\nto", 1000);
  CHECK(tokenizer.size() == 260);
  CHECK((tokenizer.piece(256) == "to" && tokenizer.piece(257) == "lo" && tokenizer.piece(258) == "low"));
  CHECK(tokenizer.end_of_text() == 259);
}

TEST_CASE("a word longer than the encoder's window gets the tokens of BPE's definition") {
  Dice dice(3);
  const auto letters = [&](int count, int kinds) {
    std::string word;
    while (std::ssize(word) < count)
      word.append(dice.one_in(50) ? dice.between(1, 300) : 1,
                  static_cast<char>('a' + dice.between(0, kinds - 1)));
    return word;
  };
  for (const int kinds : {1, 2, 3}) {
    Json json = Json::parse(Tokenizer::bpe(letters(5000, kinds), 300).json());
    if (kinds == 3)
      std::reverse(json["model"]["merges"].begin(), json["model"]["merges"].end());  // any order is valid
    const std::string word = letters(2100, kinds);
    CHECK(Tokenizer::from_json(json.dump()).encode(word) == by_definition(json["model"], word));
  }
}

TEST_CASE("a long text has the tokens of its lines, however the threads divide it") {
  const std::string line = wordy_text(500) + "end  \n";
  const Tokenizer tokenizer = Tokenizer::bpe(line, 290);
  std::string text;
  std::vector<int32_t> expected;
  for (const std::vector<int32_t> ids = tokenizer.encode(line + "x"); text.size() < 300'000;
       text += line + "x.") {
    expected.insert(expected.end(), ids.begin(), ids.end());
    expected.push_back('.');
  }
  CHECK(tokenizer.encode(text) == expected);
}

TEST_CASE("a tokenizer.json that would give other ids is refused by name") {
  const Json good = Json::parse(Tokenizer::bpe(wordy_text(50), 260).json());
  const auto changed = [&](const char* patch) {
    Json json = good;
    json.merge_patch(Json::parse(patch));
    return Tokenizer::from_json(json.dump());
  };
  CHECK_ERROR(changed(R"({"normalizer": {"type": "NFKC"}})"), "the normalizer \"NFKC\"");
  CHECK_ERROR(changed(R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "a+"}}})"), "a+");
  CHECK_ERROR(changed(R"({"pre_tokenizer": {"type": "Whitespace"}})"), "the pre-tokenizer \"Whitespace\"");
  CHECK_ERROR(changed(R"({"model": {"byte_fallback": true}})"), "byte_fallback");
  CHECK_ERROR(changed(R"({"model": {"type": "WordPiece"}})"), "only BPE");
  CHECK_ERROR(changed(R"({"model": {"merges": ["zz z"]}})"), "not in the vocabulary");
  int64_t dropped = 0;
  CHECK(changed(R"({"model": {"vocab": {"Z": null}}})").encode("ZAZ", &dropped) == std::vector<int32_t>{'A'});
  CHECK(dropped == 2);
}

TEST_CASE("any bytes decode to valid UTF-8, and a split character is held back until it is whole") {
  const Tokenizer bytes = Tokenizer::bytes();
  StreamDecoder decoder(bytes);
  CHECK(decoder.add(0xE6).empty());
  CHECK(decoder.add(0xB3).empty());
  CHECK(decoder.add(0xA8) == "注");
  CHECK(bytes.decode({'a', 0xE6, 'b', 0xC3}) == "a\uFFFDb\uFFFD");
  Dice dice(7);
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<int32_t> ids(200);
    for (int32_t& id : ids) id = dice.between(100, 255);
    CHECK_NOTHROW(Tokenizer::characters(bytes.decode(ids)));
  }
}

TEST_CASE("the two real texts have their known characters" *
          doctest::skip(data_file("sanguo_yanyi.txt").empty())) {
  CHECK(Tokenizer::characters(read_text(data_file("tinyshakespeare.txt"))).size() == 65);
  const std::string chinese = read_text(data_file("sanguo_yanyi.txt"));
  const Tokenizer tokenizer = Tokenizer::characters(chinese);
  CHECK(chinese.find('\r') == std::string::npos);
  CHECK(tokenizer.decode(tokenizer.encode(chinese)) == chinese);
}
