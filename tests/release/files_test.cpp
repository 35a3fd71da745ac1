// The releases wrote these runs, and the results beside them: files/ is format version 1, and version2/ is
// version 2. The scripts in this folder say how. Never write those files again with a later build.
#include <set>

#include "release/counting_task.h"
#include "train/program.h"

using namespace test;

namespace {

// A copy of the files, in which the program can run.
struct Released : TempFolder {
  explicit Released(const std::string& name = "files") {
    std::filesystem::copy(FLASHTAPE_SOURCE_FOLDER "/tests/release/" + name, *this / "",
                          std::filesystem::copy_options::recursive);
  }

  std::vector<Json> run(const std::string& arguments) const {
    return run_in(*this, arguments + " --device cpu --threads 1 --json").rows();
  }
  std::vector<Json> recorded(const std::string& name) const { return json_lines(bytes_of(*this / name)); }
};

// Every key of the released rows is still there. Another processor rounds differently, but no more than that.
void check_rows(const std::vector<Json>& found, const std::vector<Json>& released) {
  REQUIRE(found.size() == released.size());
  for (size_t row = 0; row < found.size(); ++row) {
    for (const auto& item : released[row].items()) {
      const std::string& key = item.key();
      INFO("row ", row, ", ", key);
      REQUIRE(found[row].contains(key));
      if (key == "tokens_per_s" || key == "seconds" || key == "time" || key == "peak_bytes") continue;
      if (item.value().is_number_float()) {
        CHECK(std::abs(found[row][key].get<double>() / item.value().get<double>() - 1) < 1e-4);
      } else {
        CHECK(found[row][key] == item.value());
      }
    }
  }
}

// The names of a file's tensors, of its metadata, and of the members of the JSON objects in its metadata.
std::set<std::string> names_in(const std::string& path) {
  const SafetensorsFile file(path);
  std::set<std::string> names;
  for (const auto& [name, entry] : file.entries()) names.insert(name);
  for (const auto& [key, text] : file.metadata()) {
    names.insert(key);
    const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (!json.is_object()) continue;
    for (const auto& item : json.items()) names.insert(key + "/" + item.key());
  }
  return names;
}

void check_names(const std::string& path, const std::set<std::string>& released) {
  const std::set<std::string> found = names_in(path);
  for (const std::string& name : released) CHECK_MESSAGE(found.contains(name), name);
}

// The runs, each with where its data is now.
const std::map<std::string, std::string> kReleasedRuns{{"gpt2", "--data harbour.txt"},
                                                       {"llama", "--data harbour.bin"},
                                                       {"overlap", "--data split --val-data split/val.txt"}};

}  // namespace

TEST_CASE("release: its runs sample, evaluate and resume as they did") {
  const Released files;
  files.write("split/more.txt.gz", "\x1F\x8B\x08");  // which that release skipped
  for (const auto& [name, data] : kReleasedRuns) {
    const std::string run = name;
    INFO(run);
    check_rows(files.run("sample --prompt 'The ferry' --tokens 24 --seed 1 --model " + run),
               files.recorded(run + "-sample.jsonl"));
    check_rows(files.run("eval --data harbour.txt --model " + run + "/best"),
               files.recorded(run + "-best.jsonl"));

    const std::set<std::string> stored = names_in(files / (run + "/model.safetensors"));
    const std::vector<Json> first_half = files.recorded(run + "/metrics.jsonl");
    std::vector<Json> rows = files.run(detail::join("train --resume --stop-at 45 --out ", run, " ", data));
    for (const char* key : {"best_val_loss", "best_step", "seconds", "finished"}) rows.back().erase(key);
    for (const Json& row : files.run("train --resume --out " + run)) rows.push_back(row);
    check_rows(rows, files.recorded(run + "-resumed.jsonl"));

    std::vector<Json> metrics = files.recorded(run + "/metrics.jsonl");
    CHECK(metrics.size() == first_half.size() + rows.size());
    metrics.resize(first_half.size());
    CHECK(metrics == first_half);
    check_names(files / (run + "/model.safetensors"), stored);
  }
}

TEST_CASE("release: its resolved configs repeat their runs") {
  const Released files;
  for (const auto& [run, more] : {std::pair("gpt2", "--data harbour.txt"),
                                  {"llama", "--data harbour.bin --tokenizer harbour.tokenizer.json"}}) {
    const std::string name = run;
    INFO(name);
    files.run(detail::join("train --stop-at 30 --out again-", run, " --config ", run,
                           "/resolved-config.json ", more));
    check_rows(files.recorded(detail::join("again-", run, "/metrics.jsonl")),
               files.recorded(detail::join(run, "/metrics.jsonl")));
    // A resumed run may only be passing on the fields that it read, but a new one has to write each itself.
    for (const char* file : {"/model.safetensors", "/best/model.safetensors"})
      check_names(files / ("again-" + name + file), names_in(files / (name + file)));
  }
}

TEST_CASE("release: its token file is read, and written again byte for byte") {
  const Released files;
  const Tokenizer tokenizer = Tokenizer::load(files / "harbour.tokenizer.json");
  const TokenFile file(files / "harbour.bin", tokenizer.size());
  std::vector<int32_t> ids(file.size());
  file.read(0, ids);
  CHECK(tokenizer.decode(ids) == "<|endoftext|>" + bytes_of(files / "harbour.txt"));

  files.run("tokenize --tokenizer bpe --vocab 280 --data harbour.txt --out again.bin");
  CHECK(bytes_of(files / "again.bin") == bytes_of(files / "harbour.bin"));
  CHECK(bytes_of(files / "again.tokenizer.json") == bytes_of(files / "harbour.tokenizer.json"));
}

TEST_CASE("release: runs of format version 2 sample and resume as they did") {
  const Released files("version2");
  std::string long_text;
  for (int i = 0; i < 500; ++i) long_text += bytes_of(files / "texts/mill.txt");
  files.write("long.txt", long_text);
  const int timed_end = files.recorded("timed-resumed.jsonl").back()["step"];
  // The adapter comes before the run that is its base.
  const std::vector<std::pair<std::string, std::string>> runs{
      {"lora", "--data pairs.jsonl --base modern/best"},
      {"plain", "--data pairs.jsonl"},
      {"modern", "--data texts/mill.txt texts/orchard.txt"},
      {"speedrun", "--data texts"},
      {"timed", detail::join("--data long.txt --log-every 5 --stop-at ", timed_end)}};
  for (const auto& [name, flags] : runs) {
    const std::string run = name;
    INFO(run);
    check_rows(files.run(detail::join("sample --prompt 'The mill' --tokens 24 --seed 1 --model ", run,
                                      run == "lora" ? " --base modern/best" : "")),
               files.recorded(run + "-sample.jsonl"));
    const std::set<std::string> stored = names_in(files / (run + "/model.safetensors"));
    check_rows(files.run(detail::join("train --resume --out ", run, " ", flags)),
               files.recorded(run + "-resumed.jsonl"));
    check_names(files / (run + "/model.safetensors"), stored);
  }
}

TEST_CASE("release: a task's run of format version 2 samples and resumes as it did") {
  const Released files("version2");
  CHECK(Json(sample_of_counter(files / "task")) == files.recorded("task-sample.jsonl").at(0));
  std::string notes;
  Run(counting_task(), {.out = files / "task"}, Start::resume,
      {.on_note = [&](const std::string& note) { notes += note; }})
      .train();
  CHECK(notes.empty());
  std::vector<Json> expected = files.recorded("task-resumed.jsonl"),
                    found = files.recorded("task/metrics.jsonl");
  for (const char* key : {"best_val_loss", "best_step", "finished"}) expected.back().erase(key);
  found.erase(found.begin(), found.end() - std::ssize(expected));
  check_rows(found, expected);
}
