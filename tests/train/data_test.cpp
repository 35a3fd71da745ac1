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
  CHECK_ERROR(read_text(folder / "huge"), "over 1.0 GiB");
}

TEST_CASE("a named encoding is read, and a byte-order mark overrides it") {
  const TempFolder folder;
  CHECK(read_text(folder.write("a", "caf\xE9\r\n"), {"latin-1"}) == "café\n");
  CHECK(read_text(folder.write("a", "\xD7\xA2\xD2\xE2"), {"gbk"}) == "注意");
  CHECK(read_text(folder.write("a", "\xEF\xBB\xBFé"), {"gbk"}) == "é");
  CHECK_ERROR(read_text(folder.write("a", "ab\xD7\xA2\xD2\xE2")), "--encoding gbk");
  CHECK_ERROR(read_text(folder.write("a", "ab\xD7"), {"gbk"}),
              "is not gbk text: it has an invalid byte at offset 2");
  CHECK_ERROR(read_text(folder / "a", {"klingon"}), "unknown encoding 'klingon'");
}

TEST_CASE("characters and line ends may straddle the reader's pieces") {
  const TempFolder folder;
  for (int shift = 0; shift < 8; ++shift) {
    std::string clean(shift, 'a'), windows = clean, wide = "\xFF\xFE";
    for (int i = 0; i < shift; ++i) wide += "a\0"s;
    for (int i = 0; i < 12000; ++i) clean += "😀\n", windows += "😀\r\n", wide += "\x3D\xD8\0\xDE\r\0\n\0"s;
    CHECK((read_text(folder.write("a", windows)) == clean && read_text(folder.write("a", wide)) == clean));
  }
}

TEST_CASE("a corpus joins the documents of files, folders and JSON Lines") {
  const TempFolder folder;
  for (const char* name : {"d/sub", "d/.git", "d/run"}) std::filesystem::create_directories(folder / name);
  folder.write("d/b.md", "two");
  folder.write("d/a.txt", "one");
  folder.write("d/sub/c.jsonl",
               "\xEF\xBB\xBF{\"text\": \"thr\\u00e9e\"}\r\n\r\n{\"id\": 2, \"text\": \"four\"}");
  for (const char* name : {"d/.git/HEAD", "d/.hidden", "d/run/.flashtape-lock", "d/run/metrics.jsonl"})
    folder.write(name, "no");
  folder.write("d/picture.png", "\x89PNG\0"s);
  const Corpus corpus({folder / "d"});
  CHECK(corpus.text(false) == "onetwothrée\nfour\n");
  CHECK(corpus.text(true) == "one<|endoftext|>two<|endoftext|>thrée<|endoftext|>four");
  CHECK(corpus.skipped() == std::vector<std::filesystem::path>{folder / "d/picture.png"});

  const std::string lines =
      folder.write("e.jsonl", "{\"body\": \"x\", \"text\": \"y\"}\n{\"body\": \"z\"}\n");
  CHECK(Corpus({lines}, {.columns = {{"text", "body"}}}).text(false) == "x\nz\n");
  CHECK_ERROR(Corpus({lines}, {.columns = {{"text", "txt"}}}).text(false),
              "line 1: it has no field 'txt'. Its fields are [\"body\",\"text\"]");
  CHECK_ERROR(Corpus({folder.write("f.jsonl", "{\"text\": \"cut")}).text(false),
              "f.jsonl as JSON Lines, at line 1");
  CHECK(Corpus({folder.write("g.json", R"( [{"text": "x"}, {"text": "y"}])")}).text(false) == "x\ny\n");
  CHECK_ERROR(Corpus({lines, folder / "a.bin"}), "mixes text and token files");
}

TEST_CASE("token files of every kind read as one run of tokens, and do not wrap at 16 bits") {
  const TempFolder folder;
  const auto write = [&](const char* name, int vocab, const std::vector<int32_t>& ids) {
    TokenFileWriter writer(folder / name, vocab);
    writer.add(ids);
    writer.commit();
  };
  write("a.bin", 65536, {1, 65535});
  write("b.bin", 10, {});
  write("c.bin", 119547, {119546, 2});
  folder.write("d.bin", "\3\0\0\1"s);
  const Dataset data = Corpus({folder / ""}).dataset({}, 119547);
  CHECK(data.windows(5, 0, 1).targets.to_vector<int32_t>() == std::vector{65535, 119546, 2, 3, 256});
  CHECK(data.fingerprint() == Dataset({1, 65535, 119546, 2, 3, 256}).fingerprint());
  CHECK(data.fingerprint() != Dataset({1, 65535, 119546, 2, 4, 256}).fingerprint());

  const std::string good = bytes_of(folder / "c.bin");
  CHECK_ERROR(TokenFile(folder / "c.bin", 50257), "c.bin has token 119546 at position 0");
  CHECK_ERROR(TokenFile(folder.write("x.bin", good.substr(0, 1030)), 119547),
              "x.bin as tokens: it is truncated");
  CHECK_ERROR(TokenFile(folder.write("x.bin", good.substr(0, 100)), 119547), "truncated within its header");
  CHECK_ERROR(TokenFile(folder.write("x.bin", "?" + good.substr(1)), 119547), "unknown magic number");
  CHECK_ERROR(TokenFile(folder.write("x.bin", "odd"), 119547), "odd size");
}
