// Input that must be read as its author meant it, or refused with the cause.
#include <fcntl.h>

#include "flashtape/core/files/files.h"
#include "train/small_run.h"

using namespace test;
using namespace std::string_literals;

namespace {

template <class T>
std::string bytes_of_ids(int count, int vocab) {
  Dice dice(3);
  std::vector<T> ids(count);
  for (T& id : ids) id = dice.between(0, vocab - 1);
  return {reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(T)};
}

std::vector<int32_t> all_ids(const TokenFile& file) {
  std::vector<int32_t> ids(file.size());
  file.read(0, ids);
  return ids;
}

// The text that the program finds in some data.
std::string text_read(const Workplace& place, const std::string& flags, const std::string& launcher = "") {
  return Tokenizer::bytes().decode(
      place.run("tokenize --tokenizer byte --json " + flags, launcher).rows().at(0)["ids"]);
}

const std::string kParquet = "PAR1\x15\x04\x15\0\0\0PAR1"s;
const std::string kLfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n";
// The line {"text": "ab"}.
const std::string kGzipRow =
    "\x1F\x8B\x08\x00\x00\x00\x00\x00\x02\x03\xAB\x56\x2A\x49\xAD\x28\x51\xB2\x52\x50\x4A\x4C\x52\xAA\xE5\x02\x00\xF1\x3D\xAD\x1B\x0F\x00\x00\x00"s;

}  // namespace

TEST_CASE(
    "misread: a token file with no header is refused if its ids are wider, until a flag gives the width") {
  const Workplace place;
  for (const int vocab : {65, 50257, 150000}) {
    const std::string wide = place.write("32.bin", bytes_of_ids<uint32_t>(999, vocab)),
                      wider = place.write("64.bin", bytes_of_ids<int64_t>(999, vocab));
    CHECK_ERROR(TokenFile(wide, vocab), "seem to have 32 bits, not 16. Pass --token-bits 32");
    CHECK_ERROR(TokenFile(wider, vocab), "--token-bits 64");
    CHECK((TokenFile(wide, vocab, 32).size() == 999 &&
           all_ids(TokenFile(wide, vocab, 32)) == all_ids(TokenFile(wider, vocab, 64))));
    CHECK(TokenFile(wide, vocab, 16).size() == 2 * 999);
  }
  for (const int vocab : {2, 4, 16, 65, 50257})
    CHECK(TokenFile(place.write("16.bin", bytes_of_ids<uint16_t>(1000, vocab)), vocab).size() == 1000);
  CHECK_ERROR(TokenFile(place.write("n.bin", "\x93NUMPY\1\0v\0{'descr': '<u2'}"s), 65536),
              "is a NumPy .npy file");
  CHECK_ERROR(
      TokenFile(place.write("p.bin", std::string(20000, '\0') + bytes_of_ids<uint32_t>(9000, 65)), 65),
      "--token-bits 32");
  CHECK_ERROR(TokenFile(FLASHTAPE_SOURCE_FOLDER "/tests/release/files/harbour.bin", 280, 32),
              "says that its ids have 16 bits");
  CHECK_ERROR(TokenFile(place.write("t.bin", std::string(100, 'a')), 65536), "it holds text");

  place.write("32.bin", bytes_of_ids<uint32_t>(1000, 65));
  CHECK(place.train("--data 32.bin --out run --steps 1").failed(1, "--token-bits 32"));
  CHECK(place.train("--data 32.bin --out run --steps 1 --token-bits 24").failed(2, "16|32|64"));
  CHECK(place.train("--data 32.bin --out run --steps 1 --token-bits 32").noted("900 tokens to train on"));
  CHECK(place.run("eval --model run --data 32.bin --token-bits 32 --json").rows().at(0)["tokens"] == 999);
}

TEST_CASE("misread: a token file that shrinks while it is in use is an error") {
  const TempFolder folder;
  const Dataset data =
      Dataset::of_files({TokenFile(folder.write("a.bin", bytes_of_ids<uint16_t>(100000, 65)), 65)});
  std::filesystem::resize_file(folder / "a.bin", 100);
  CHECK_ERROR(data.random_batch(4, 16, 0, 1), "a.bin to its end: it was truncated");
}

TEST_CASE("misread: --text-field is obeyed or refused, whatever the file's name") {
  const Workplace place;
  place.write("rows.jl", "{\"text\": \"ab\", \"id\": 1}\n{\"text\": \"cd\"}\n");
  place.write("table.csv", "id,text\n1,ab\n");
  CHECK(text_read(place, "--data rows.jl --text-field text") == "ab\ncd\n");
  CHECK(text_read(place, "--data /dev/stdin --text-field text", "cat rows.jl |") == "ab\ncd\n");
  const std::string tokenize = "tokenize --tokenizer byte --data ";
  CHECK(place.run(tokenize + "/dev/stdin --text-field text", "cat table.csv |")
            .failed(1, "does not start like JSON"));
  CHECK(place.run(tokenize + "rows.jl a.txt --text-field text").noted("has no effect on a.txt"));
  CHECK(place.run(tokenize + "rows.jl").noted("rows.jl looks like JSON Lines"));
}

TEST_CASE("misread: Python's NaN is read, and rows with no text are skipped and counted") {
  const Workplace place;
  place.write("rows.jsonl", R"({"id": 0}
{"text": "ab", "score": NaN, "range": [-Infinity, Infinity]}
{"text": null}
{"text": NaN}
{"note": "\\", "text": "\"NaN\" Infinity"}
)");
  CHECK(text_read(place, "--data rows.jsonl") == "ab\n\"NaN\" Infinity\n");
  CHECK(place.run("tokenize --tokenizer byte --data rows.jsonl").noted("Skipped 3 rows with no text"));
  CHECK(Corpus({place.write("s.jsonl", R"({"text": "\ud83d\ude00 \ud83d \ude00"})")}).text(false) ==
        "😀 \uFFFD \uFFFD\n");
  CHECK_ERROR(Corpus({place.write("n.jsonl", R"({"text": 7})")}).text(false),
              "line 1: its 'text' is 7, not a string");
}

TEST_CASE("misread: compressed text is read, and refused if it is cut short" *
          doctest::skip(FLASHTAPE_WITH_LIBARCHIVE == 0)) {
  const TempFolder folder;
  const std::string zstd =
      "\x28\xB5\x2F\xFD\x04\x58\x21\x00\x00\xC3\xA9\x0D\x0A\x48\x8D\x47\xF6"s;  // "é\r\n"
  folder.write("d/a.jsonl.gz", kGzipRow + kGzipRow);
  folder.write("d/b.txt.zst", zstd);
  folder.write("d/c.json.gz", kGzipRow);
  folder.write("d/e.jsonl.gz", kGzipRow);
  folder.write("d/e.jsonl", R"({"text": "once"})");
  CHECK(Corpus({folder / "d"}).text(false) == "ab\nab\né\nonce\n");
  folder.write("c4/0.json.gz", kGzipRow);
  CHECK(Corpus({folder / "c4"}).text(false) == "ab\n");
  folder.write("d/tokens/a.bin", "ab");
  folder.write("d/tokens/a.txt.gz", kGzipRow);
  CHECK(Corpus({folder / "d/tokens"}).is_tokens());
  CHECK_ERROR(read_text(folder.write("cut.gz", kGzipRow.substr(0, 20))),
              "cut.gz, which may be damaged or cut short");
  CHECK_ERROR(read_text(folder.write("cut.zst", zstd.substr(0, 11))),
              "cut.zst, which may be damaged or cut short");
  const std::string like_uuencode = "begin 644 cat\n#0V%T\n`\nend\n";
  CHECK(read_text(folder.write("mail.txt", like_uuencode)) == like_uuencode);
}

TEST_CASE("misread: compressed text with a flipped bit or a missing end is refused, or is the same text" *
          doctest::skip(
              FLASHTAPE_WITH_LIBARCHIVE == 0 ||
              std::system(
                  "for tool in gzip bzip2 xz zstd lz4; do command -v $tool || exit; done >/dev/null") != 0)) {
  const TempFolder folder;
  const std::string half = wordy_text(400);
  folder.write("half.txt", half);
  Dice dice(6);
  for (const std::string tool : {"gzip", "bzip2", "xz", "zstd", "lz4"}) {
    INFO(tool);
    REQUIRE(std::system(detail::join(tool, " <", folder / "half.txt", " >", folder / "member").c_str()) == 0);
    const std::string member = bytes_of(folder / "member"), whole = member + member;
    const auto text_of = [&](const std::string& bytes) {
      std::string text = "refused";
      error_of([&] { text = read_text(folder.write("a.txt.gz", bytes)); });
      return text;
    };
    CHECK(text_of(whole) == half + half);
    if (tool == "gzip") CHECK(text_of(whole + std::string(70000, '\0')) == half + half);
    for (size_t size = member.size() + 1; size < whole.size(); size += size < member.size() + 20 ? 1 : 13)
      CHECK_MESSAGE(text_of(whole.substr(0, size)) == "refused", "cut at ", size);
    for (int flip = 0; flip < 200; ++flip) {
      std::string damaged = whole;
      const int at =
          flip < 10 ? static_cast<int>(member.size()) + flip : dice.between(0, std::ssize(whole) - 1);
      damaged[at] = static_cast<char>(damaged[at] ^ 1 << dice.between(0, 7));
      const std::string text = text_of(damaged);
      CHECK_MESSAGE((text == "refused" || text == half + half), "flipped at ", at);
    }
  }
}

TEST_CASE("misread: a JSON array gives its items' texts, whatever they hold and however it is laid out") {
  const TempFolder folder;
  Dice dice(7);
  for (int attempt = 0; attempt < 20; ++attempt) {
    Json rows = Json::array();
    std::string expected;
    for (int row = dice.between(1, 400); row > 0; --row) {
      std::string text;
      for (int i = dice.between(0, 200); i > 0; --i)
        text += dice.pick({"\"", "\\", "]", "[", "{", "}", ",", "é", " "});
      rows.push_back({{"other", {text, {{"a", Json::array()}}}}, {"text", text + "\n"}});
      expected += text + "\n";
    }
    const std::string json = rows.dump(dice.between(-1, 2), ' ', /*ensure_ascii=*/true);
    CHECK(Corpus({folder.write("a.json", " " + json + "\n")}).text(false) == expected);
    const std::string cut = json.substr(0, dice.between(1, std::ssize(json) - 1));
    CHECK_ERROR(Corpus({folder.write("a.json", cut)}).text(false), "the file ends before the array does");
  }
  CHECK_ERROR(Corpus({folder.write("a.json", R"([{"text": "a"},])")}).text(false), "at item 2");
  CHECK_ERROR(Corpus({folder.write("a.json", R"([{"text": "a"}}, {"text": "b"}])")}).text(false),
              "at item 1");
  CHECK_ERROR(Corpus({folder.write("a.json", R"([{"text": "a"}] [{"text": "b"}])")}).text(false),
              "more text follows");
}

TEST_CASE("misread: a build with no libarchive says that compressed text needs it" *
          doctest::skip(FLASHTAPE_WITH_LIBARCHIVE != 0)) {
  const TempFolder folder;
  folder.write("a.jsonl.gz", kGzipRow);
  CHECK_ERROR(Corpus({folder / ""}).text(false), "has no libarchive");
}

TEST_CASE("misread: a file of another format gets a message that says what it is") {
  const Workplace place;
  CHECK_ERROR(read_text(place.write("a.parquet", kParquet)), "is a Parquet table. It is read as data only");
  CHECK_ERROR(read_text(place / "a.parquet", {"latin1"}), "is a Parquet table");
  CHECK_ERROR(read_text(place.write("a.arrow", "\xFF\xFF\xFF\xFF\x78\0\0\0"s)), "is an Arrow table");
  CHECK_ERROR(read_text(place.write("a.tar", std::string(257, '\0') + "ustar")), "is a tar archive");
  CHECK_ERROR(read_text(place.write("b.txt", kLfsPointer)), "is a Git LFS pointer");
  CHECK(read_text(place.write("c.txt", "PAR1 and GGUF start files")) == "PAR1 and GGUF start files");

  place.write("lfs/config.json", R"({"model_type": "gpt2"})");
  place.write("lfs/model.safetensors", kLfsPointer);
  CHECK_ERROR(load_model(place / "lfs"), "git lfs pull");
  CHECK_ERROR(Tokenizer::load(place.write("tokenizer.json", kLfsPointer)), "git lfs pull");
  place.write("peft/adapter_config.json", "{}");
  CHECK_ERROR(load_model(place / "peft"), "the adapter does not name its base model");
  CHECK_ERROR(load_model(place.write("m.gguf", "GGUF\3\0\0\0"s)), "is a GGUF model");
}

TEST_CASE("misread: a folder whose data cannot be read is refused, in spite of its README") {
  const TempFolder folder;
  for (const char* name : {"tables/", "json/", "notes/"}) folder.write(name + "README.md"s, wordy_text(100));
  folder.write("tables/data/train-0.parquet", kParquet);
  CHECK_ERROR(Corpus({folder / "tables"}).text(false), "train-0.parquet");
  folder.write("tables/load.py", "import datasets\n");
  folder.write("tables/data/train-1.parquet", kParquet + std::string(5000, '\0'));
  CHECK_ERROR(Corpus({folder / "tables"}).text(false), "train-0.parquet");
  folder.write("tables/converted.txt", "text");
  CHECK(Corpus({folder / "tables"}).skipped().size() == 2);
  folder.write("json/load.py", "import datasets\n");
  folder.write("json/train.json", "[]");
  CHECK_ERROR(Corpus({folder / "json"}), "is read only when --data names it");
  folder.write("notes/logo.png", "\x89PNG\0"s);
  CHECK(Corpus({folder / "notes"}).files().size() == 1);
}

TEST_CASE("misread: held-out files are left out of the training data") {
  const Workplace place;
  place.write("d/train.txt", std::string(300, 'a'));
  place.write("d/val.txt", std::string(100, 'b'));
  for (const char* data : {"d", "d/train.txt ./d/val.txt"}) {
    const Outcome outcome =
        place.train("--val-data d/val.txt --out run --overwrite --steps 2 --stop-at 1 --data "s + data);
    CHECK((outcome.noted("val.txt out of the training data") &&
           outcome.noted("300 tokens to train on, 100 held out")));
    CHECK(place.train("--out run --resume").noted("300 tokens to train on"));
  }
  CHECK(place.train("--data a.txt --val-data a.txt --out same --steps 1").noted("will not show overfitting"));
}

TEST_CASE("misread: an empty value is a usage error, and numbers are decimal") {
  const Workplace place;
  for (const char* flag :
       {"--lr", "--data", "--val-data", "--seed", "--stop-at", "--config", "--trace", "--init"})
    CHECK_MESSAGE(place.train("--data a.txt --out run --steps 1 "s + flag + " ''").failed(2, "empty"),
                  std::string(flag));
  for (const char* command : {"compare --context 64 ''", "export --model run --out ''",
                              "bench attention --window 1 ''", "sample --model ''"})
    CHECK_MESSAGE(place.run(command).failed(2, "empty"), std::string(command));
  CHECK(place.run("sample --model run --temperature nan").failed(2, "finite"));
  CHECK_ERROR(Settings::from_json(R"({"data": [""]})"), "data: it is empty");
  CHECK_ERROR(Run({.data = {{""}}, .out = place / "run"}), "is empty");

  CHECK(place.train("--data a.txt --out run --steps 0100 --seed 0x10 --stop-at 009 --json")
            .rows()
            .back()["step"] == 9);
  const Settings stored = Settings::load(place / "run/resolved-config.json");
  CHECK((stored.steps == 100 && stored.seed == 16));
  CHECK(place.run("sample --model run --prompt '' --tokens 010 --json").rows().at(0)["ids"].size() == 10);
}

TEST_CASE("misread: another tokenizer gets a warning, and a flag that does nothing gets a note") {
  const Workplace place;
  place.train_run("run", "--tokenizer bpe --vocab 270");
  const std::string warning = "Warning: --tokenizer is not the tokenizer of";
  CHECK(place.run("sample --model run --tokens 1 --tokenizer byte").noted(warning));
  CHECK(place.run("eval --model run --data a.txt --tokenizer byte").noted(warning));
  CHECK(place.train("--init run --data a.txt --out tuned --steps 1 --tokenizer byte").noted(warning));
  CHECK(place.run("sample --model run --tokens 1 --tokenizer run/best --stop-at-end --seed 0 --device cpu")
            .errors.starts_with("1 tokens in "));  // its rate, and no note before that

  CHECK(place.run("sample --model tuned --tokens 1 --stop-at-end").noted("--stop-at-end has no effect"));
  const std::string train = "--data a.txt --steps 1 --overwrite --out notes ";
  CHECK(place.train(train + "--rope-theta 500").noted("--rope-theta has no effect"));
  CHECK(place.train(train + "--muon-scale 0.6").noted("--muon-scale has no effect"));
  CHECK(place.train(train + "--token-bits 32").noted("--token-bits has no effect"));
  for (const char* flags :
       {"--form llama --rope-theta 500 --optimizer muon --muon-scale 1", "--config run/resolved-config.json"})
    CHECK_FALSE(place.train(train + flags).noted("no effect"));
}

TEST_CASE("misread: plan gives the same answer when addresses are limited" *
          doctest::skip(kUnderAddressSanitizer)) {
  const TempFolder folder;
  for (const std::string plan :
       {"plan --preset gpt2 --device cuda --budget 70GiB --recompute none --json",
        "plan --context 4096 --device cpu --budget 900GiB --recompute none --json"}) {
    // Under the limit CUDA cannot start, so both plan for an H100.
    CHECK(run_in(folder, plan, "ulimit -v 16000000; CUDA_VISIBLE_DEVICES=").rows() ==
          run_in(folder, plan, "CUDA_VISIBLE_DEVICES=").rows());
  }
}

TEST_CASE("misread: sizes that no machine has get an answer at once") {
  const TempFolder folder;
  const auto huge = [&](const std::string& command) {
    return run_in(folder, command + " --batch 2147483647", "timeout 60");
  };
  for (const Json& row : huge("bench attention --json").rows()) CHECK(row["status"] == "out_of_memory");
  CHECK(huge("bench attention --packed 1 2").failed(1, "at most 16777216 tokens"));
  CHECK(huge("bench decode --cache 1MiB").failed(1, "out of memory"));
  CHECK(huge("bench step --preset tiny").failed(1, "out of memory"));
  CHECK(huge("plan --json").rows().at(0)["fits"] == false);
}

TEST_CASE("misread: escape codes reach a terminal as text") {
  const Workplace place;
  const auto shows_as_text = [](const std::string& printed) {
    return printed.find('\x1B') == std::string::npos && printed.find("\\x1b[2J") != std::string::npos;
  };
  CHECK(shows_as_text(place.train("--out run --data '\x1B[2J.txt'").errors));
  CHECK(shows_as_text(place.run("train '--\x1B[2J'").errors));
  write_safetensors(place / "in", {{{"q", Tensor::zeros({1})},
                                    {"k", Tensor::zeros({1})},
                                    {"v", Tensor::zeros({1})},
                                    {"\x1B[2J", Tensor::zeros({1})}}});
  CHECK(shows_as_text(place.run("attend in out").errors));
  CHECK(place.train("--out run --data '\u009B\xFF'").failed(1, "\\u009b\\xff"));

  // This model can say nothing but the escape character.
  save_model(place / "model", {Gpt({.layers = 1, .width = 16, .vocab = 1}), Tokenizer::characters("\x1B")});
  const std::string sample = "sample --model model --tokens 2 --device cpu";
  CHECK(place.run(sample).out == "\x1B\x1B\n");
  const detail::File terminal(fdopen(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK), "r"));
  REQUIRE((terminal && unlockpt(fileno(terminal.get())) == 0));
  const std::string device = ptsname(fileno(terminal.get()));
  const std::ofstream keeps_it_open(device);
  REQUIRE(place.run(sample, R"(sh -c '"$0" "$@" >)" + device + "'").code == 0);
  std::array<char, 64> shown{};
  CHECK(std::string(shown.data(), std::fread(shown.data(), 1, shown.size(), terminal.get())) ==
        "\\x1b\\x1b\r\n");
}

GPU_TEST("misread: budgets leave out the GPU memory that other programs hold") {
  const TempFolder folder;
  const auto budget = [&] {
    return run_in(folder, "plan --device cuda --recompute none --json")
        .rows()
        .at(0)["budget_bytes"]
        .get<int64_t>();
  };
  memory::release_cache(Device::cuda);
  const int64_t before = budget();
  // Earlier tests may have left holes in this process's memory, which a new tensor fills first.
  constexpr size_t kMore = size_t{2} << 30;
  const size_t reserved = memory::usage(Device::cuda).reserved;
  std::vector<Tensor> held;
  while (memory::usage(Device::cuda).reserved < reserved + kMore)
    held.push_back(Tensor::empty({1 << 28}, DType::f32, Device::cuda));
  CHECK(before - budget() > 0.9 * kMore);
}
