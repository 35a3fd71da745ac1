#include "support.h"

using namespace test;
using namespace std::string_literals;

TEST_CASE("a byte-order mark, CRLF and UTF-16 give the same text as clean UTF-8") {
  const TempFolder folder;
  for (const std::string& bytes :
       {"é\n😀\n"s, "\xEF\xBB\xBFé\r\n😀\r\n"s, "é\r😀\r"s, "\xFF\xFE\xE9\0\r\0\n\0\x3D\xD8\0\xDE\n\0"s,
        "\xFE\xFF\0\xE9\0\n\xD8\x3D\xDE\0\0\n"s}) {
    CHECK(read_text(folder.write("a.txt", bytes)) == "é\n😀\n");
  }
}

TEST_CASE("other files get a message with the file and the offset") {
  const TempFolder folder;
  CHECK_ERROR(read_text(folder.write("latin.txt", "caf\xE9 au lait")),
              "latin.txt is not UTF-8 text: it has an invalid byte at offset 3");
  CHECK_ERROR(read_text(folder.write("a", "a\0b\0"s)), "a zero byte at offset 1");
  CHECK_ERROR(read_text(folder.write("a", "\xED\xA0\x80")), "offset 0");
  CHECK_ERROR(read_text(folder.write("a", "\xFF\xFE\x3D\xD8")), "not UTF-16");
  CHECK_ERROR(read_text(folder / "missing"), "No such file");
  CHECK_ERROR(read_text(folder / ""), "it is a folder");
  std::filesystem::resize_file(folder.write("huge", ""), (1LL << 30) + 1);
  CHECK_ERROR(read_text(folder / "huge"), "over 1 GiB");
}

TEST_CASE("tokenizers give back the text, also after being saved") {
  const std::string text = wordy_text(100) + "\"😀\\";
  for (const Tokenizer& made : {Tokenizer::bytes(), Tokenizer::characters(text)}) {
    CHECK(Tokenizer::deserialize(made.serialize()).decode(made.encode(text)) == text);
  }
  CHECK(Tokenizer::characters("cab").encode("abc") == std::vector<int32_t>{0, 1, 2});
  CHECK_ERROR(Tokenizer::characters("abc").encode("aé"), "'é' (U+00E9) is not in the vocabulary");
  CHECK_ERROR(Tokenizer::deserialize(R"({"kind": "morse"})"), "unknown");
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
