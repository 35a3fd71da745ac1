// Mistakes and interruptions that must cost neither a model nor the data. faults_test.cpp has the random
// ones.
#include "train/small_run.h"

using namespace test;

TEST_CASE("lost work: outputs are checked before any training") {
  const Workplace place;
  place.train_run("run");
  const Snapshot before = place.snapshot("run");
  const std::string overwrite = "--data a.txt --out run --overwrite --steps 8 --trace ";
  CHECK(place.train(overwrite + "nodir/t.json").failed(1, "cannot write nodir/t.json: No such file"));
  CHECK(place.train(overwrite + "run/best/model.safetensors").failed(1, "a file of its own"));
  CHECK(place.train(overwrite + "run").failed(1, "not a regular file"));
  CHECK(place.snapshot("run") == before);
  CHECK(place.train("--data a.txt --out new --steps 4 --trace new/t.json").code == 0);
  for (const char* command : {"compare --csv ", "plan --dot ", "bench step --trace "})
    CHECK(place.run(command + std::string("nodir/x")).failed(1, "cannot write nodir/x"));
}

TEST_CASE("lost work: a run that diverges replaces nothing, even while its losses are finite") {
  const Workplace place;
  place.train_run("run");
  const Snapshot before = place.snapshot("run");
  for (const char* flags : {"--lr 1e6", "--lr 10 --steps 1", "--lr 1 --steps 2",
                            "--lr 1e3 --steps 6 --checkpoint-every 1", "--lr 1e3 --stop-at 2"}) {
    INFO(std::string(flags));
    CHECK(place.train("--data a.txt --init run --out run --overwrite " + std::string(flags))
              .failed(1, "diverged"));
    CHECK(place.snapshot("run") == before);
  }
  CHECK(place.train("--out run --resume --steps 12 --lr 1e3 --checkpoint-every 1").failed(1, "diverged"));
  for (const char* name :
       {"model.safetensors", "previous/model.safetensors", "best/model.safetensors", "resolved-config.json"})
    CHECK(place.snapshot("run").at(name) == before.at(name));

  CHECK(place.train("--data a.txt --init run --out run --overwrite --steps 3").code == 0);
  CHECK((place.bytes("run/model.safetensors") != before.at("model.safetensors") &&
         !place.has("run/previous/model.safetensors")));
}

TEST_CASE("lost work: an overwrite that is interrupted early leaves the old run") {
  const Workplace place;
  place.train_run("run");
  const Snapshot before = place.snapshot("run");
  CHECK(place.train("--data a.txt --out run --overwrite --json", R"(bash -c '"$0" "$@" >/dev/full')")
            .failed(1, "earlier run in run is unchanged"));
  CHECK(place.snapshot("run") == before);

  Settings settings =
      Settings{.out = place / "run", .steps = 1000, .eval_every = 0, .checkpoint_every = 0}.over(
          Settings::load(place / "run/resolved-config.json"));
  for (const int last : {249, 250}) {
    int step = 0;
    const RunHooks hooks{.should_stop = [&](int done) { return step = done, false; },
                         .interrupted = [&] { return step == last; }};
    CHECK(Run(settings, Start::overwrite, hooks).train().kept_earlier_run == (last < 250));
    CHECK((place.snapshot("run") == before) == (last < 250));
  }
}

TEST_CASE("lost work: a model that has only overfitted is still saved") {
  const Workplace place;
  std::string text, other;
  for (int i = 0; i < 100; ++i) text += "abc", other += "acb";
  place.write("a.txt", text);
  place.write("other.txt", other);
  const Json summary =
      place.train("--data a.txt --val-data other.txt --out run --steps 200 --lr 3e-2 --json").rows().back();
  CHECK(summary["val_loss"].get<double>() > 3 * std::log(3));
  CHECK(place.has("run/model.safetensors"));
}

TEST_CASE("lost work: a resume falls back to the checkpoint before last, and ends as an unbroken run") {
  const Workplace place;
  place.train_run("run");
  const Snapshot unbroken = place.snapshot("run");
  for (const bool deleted : {true, false}) {
    place.write("run/model.safetensors", unbroken.at("model.safetensors").substr(0, 5000));
    if (deleted) std::filesystem::remove(place / "run/model.safetensors");
    const Outcome resumed = place.train("--out run --resume");
    CHECK((resumed.noted("Going on from the one before it") && resumed.noted("Steps: 4 to 8")));
    for (const char* name : {"model.safetensors", "previous/model.safetensors", "best/model.safetensors"})
      CHECK(place.snapshot("run").at(name) == unbroken.at(name));
  }
}

TEST_CASE("lost work: a resume with no checkpoint left keeps the best model") {
  const Workplace place;
  place.train_run("run");
  std::filesystem::copy(FLASHTAPE_SOURCE_FOLDER "/tests/release/files/gpt2", place / "released",
                        std::filesystem::copy_options::recursive);
  for (const auto& [run, data] : {std::pair<std::string, std::string>("run", "a.txt"),
                                  {"released", FLASHTAPE_SOURCE_FOLDER "/tests/release/files/harbour.txt"}}) {
    const std::string best = place.bytes(run + "/best/model.safetensors");
    std::filesystem::remove(place / (run + "/model.safetensors"));
    std::filesystem::remove_all(place / (run + "/previous"));
    CHECK(place.run("sample --model " + run).failed(1, "best holds a model"));
    for (const char* step : {"2", "4"})
      CHECK(place
                .run(detail::join("train --resume --eval-every 1 --out ", run, " --data '", data,
                                  "' --stop-at ", step))
                .code == 0);
    CHECK(place.bytes(run + "/best/model.safetensors") == best);
  }
}

TEST_CASE("lost work: no output may be an input") {
  const Workplace place;
  place.train_run("run");
  place.write("my.json", "{\"text\": \"" + std::string(400, 'a') + "\"}\n");
  place.write("c.json", R"({"steps": 1})");
  place.write("d/metrics.jsonl", place.bytes("my.json"));
  place.write("t.tokenizer.json", place.bytes("my.json"));
  std::filesystem::create_symlink("a.txt", place / "link.txt");
  REQUIRE(place.run("tokenize --tokenizer byte --data a.txt --out k.bin").code == 0);
  Snapshot before = place.snapshot("");
  const std::string train = Workplace::kTrain;
  for (const std::string& command : std::vector<std::string>{
           "compare --data a.txt --csv a.txt", "compare --data link.txt --svg ./a.txt",
           "compare --data d --report d/metrics.jsonl", train + "--data my.json --out x --trace my.json",
           train + "--data a.txt --val-data my.json --tokenizer byte --out x --trace my.json",
           train + "--data a.txt --config c.json --out x --trace c.json",
           train + "--data a.txt --init run --out x --trace run/model.safetensors",
           train + "--out run --resume --trace a.txt", train + "--data d/metrics.jsonl --out d --overwrite",
           "tokenize --tokenizer byte --data t.tokenizer.json --out t.bin --overwrite",
           train + "--data k.bin --out x --trace k.tokenizer.json", "attend a.txt a.txt"}) {
    CHECK_MESSAGE(place.run(command).failed(1, "the output would replace the input"), command);
  }
  std::erase_if(before,
                [](const auto& file) { return file.first.starts_with('.'); });  // the program's own output
  for (const auto& file : before) CHECK_MESSAGE(place.bytes(file.first) == file.second, file.first);
}

TEST_CASE(
    "lost work: an export needs --overwrite for any file of a model, and then leaves nothing of that model") {
  const Workplace place;
  place.train_run("run");
  REQUIRE(place.run("export --model run --out clean").code == 0);
  place.write("own/tokenizer.json", "mine");
  CHECK(place.run("export --model run --out own").failed(1, "already holds tokenizer.json"));
  CHECK(place.run("export --model clean --out clean").failed(1, "pass --overwrite"));
  CHECK(place.bytes("own/tokenizer.json") == "mine");

  for (const char* name :
       {"model-00001-of-00002.safetensors", "odd-shard.safetensors", "generation_config.json", "config.json",
        "pytorch_model.bin", "vocab.json", "chat_template.jinja", "README.md", ".git/HEAD"})
    place.write(std::string("own/") + name, "old");
  place.write("own/model.safetensors.index.json", R"({"weight_map": {"a": "odd-shard.safetensors"}})");
  const Snapshot old = place.snapshot("own");
  CHECK(place.run("export --model run --out own --overwrite", "ulimit -f 8;").failed(1, "File too large"));
  CHECK(place.snapshot("own") == old);
  Snapshot expected = place.snapshot("clean");
  expected["README.md"] = expected[".git/HEAD"] = "old";
  for (const char* source : {"run", "own"}) {
    CHECK(place.run("export --out own/ --overwrite --model " + std::string(source)).code == 0);
    CHECK(place.snapshot("own") == expected);
  }
}

TEST_CASE("lost work: an export or a token file that fails leaves nothing") {
  const Workplace place;
  place.train_run("run");
  for (const char* command :
       {"export --model run --out new/hf", "tokenize --tokenizer byte --data a.txt --out new/a.bin"}) {
    CHECK(place.run(command, "ulimit -f 8;").failed(1, "File too large"));
    CHECK_FALSE(place.has("new"));
    CHECK(place.run(command).code == 0);
    std::filesystem::remove_all(place / "new");
  }
}

TEST_CASE("lost work: a checkpoint that does not fit on the disk leaves the earlier ones, and nothing else") {
  const Workplace place;
  REQUIRE(place.train("--data a.txt --out run --steps 8 --checkpoint-every 2 --stop-at 4").code == 0);
  const auto all_but_logs = [&] {
    Snapshot files = place.snapshot("run");
    std::erase_if(files, [](const auto& file) {
      return file.first.starts_with("events.out") || file.first == "metrics.jsonl";
    });
    return files;
  };
  const Snapshot before = all_but_logs();
  CHECK(place.run("train --out run --resume", "ulimit -f 8;").failed(1, "model.safetensors: File too large"));
  CHECK(all_but_logs() == before);
}

TEST_CASE("lost work: unfinished changes in a folder cannot reach outside it") {
  const Workplace place;
  place.write("private/key", "mine");
  place.write("model/.model.safetensors.commit/link/key.removed", "");
  std::filesystem::create_directory_symlink("../private", place / "model/link");
  CHECK_ERROR(load_model(place / "model"), "is a link");
  CHECK(place.bytes("private/key") == "mine");
}

TEST_CASE("lost work: a run whose output is closed or full saves and stops") {
  const Workplace place;
  const std::string flags = "--data a.txt --steps 1000000 --checkpoint-every 0 --json --out ";
  CHECK(place.train(flags + "piped", R"(bash -c '"$0" "$@" | head -8; exit $PIPESTATUS')")
            .failed(141, "the run is saved at step"));
  CHECK(place.train(flags + "both", R"(bash -c '"$0" "$@" 2>&1 | head -8; exit $PIPESTATUS')").code == 141);
  CHECK(place.train(flags + "full", R"(bash -c '"$0" "$@" >/dev/full')").failed(1, "No space left"));
  for (const char* run : {"piped", "both", "full"})
    CHECK(Run({.out = place / run}, Start::resume).steps_done() > 0);

  place.run("compare --context 16 32 64 --layers 1 --device cpu --csv rows.csv",
            R"(bash -c '"$0" "$@" | true')");
  CHECK(std::ranges::count(place.bytes("rows.csv"), '\n') == 7);
}

TEST_CASE("lost work: an evaluation that a stop cuts short is done by the resume") {
  const Workplace place;
  const auto settings = [&](const std::string& out) {
    return Settings{.data = {{place / "a.txt"}},
                    .out = place / out,
                    .layers = 1,
                    .width = 16,
                    .context = 16,
                    .steps = 8,
                    .batch = 2,
                    .eval_every = 4,
                    .device = "cpu"};
  };
  const auto val_losses = [&](const std::string& out) {
    std::vector<Json> losses;
    for (const Json& row : json_lines(place.bytes(out + "/metrics.jsonl")))
      losses.push_back({row["step"], row["val_loss"]});
    return losses;
  };
  const RunSummary unbroken = Run(settings("whole")).train();
  for (const int cut_at : {4, 8}) {
    const std::string out = "cut" + std::to_string(cut_at);
    int step = 0;
    bool signalled = false;
    const RunHooks hooks{.on_evaluation = [&](const Evaluation&) { signalled = step == cut_at; },
                         .should_stop = [&](int done) { return step = done, signalled; }};
    CHECK_FALSE(Run(settings(out), Start::fresh, hooks).train().last.val_loss);
    const RunSummary resumed = Run(settings(out), Start::resume).train();
    CHECK((resumed.finished && resumed.last.val_loss == unbroken.last.val_loss &&
           resumed.best_step == unbroken.best_step));
    CHECK(val_losses(out) == val_losses("whole"));
    for (const std::string name : {"/model.safetensors", "/best/model.safetensors"})
      CHECK(place.bytes(out + name) == place.bytes("whole" + name));
  }
}
