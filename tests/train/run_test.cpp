#include "train/program.h"

using namespace test;

namespace {

struct Example {
  Example() { folder.write("a.txt", wordy_text(2000)); }

  Settings settings(const std::string& out) const {
    return {.data = {{folder / "a.txt"}},
            .out = folder / out,
            .layers = 1,
            .heads = 2,
            .width = 32,
            .context = 16,
            .dropout = 0.1,
            .steps = 10,
            .batch = 4,
            .accumulate = 2,
            .warmup = 2,
            .eval_every = 4,
            .log_every = 1,
            .device = "cpu"};
  }
  std::string checkpoint(const std::string& out) const {
    return bytes_of(folder / (out + "/model.safetensors"));
  }

  std::vector<double> logged(const std::string& out, const char* key) const {
    std::vector<double> values;
    for (const Json& row : json_lines(bytes_of(folder / (out + "/metrics.jsonl"))))
      values.push_back(row[key]);
    return values;
  }

  TempFolder folder;
};

RunHooks stopping_at(int last) {
  return {.should_stop = [last](int step) { return step >= last; }};
}

const char* const kRunFlags =
    "train --data a.txt --layers 1 --width 32 --context 16 --batch 2 --dropout 0.1 --device cpu --json ";

}  // namespace

DEVICE_TEST("run: ten steps equal five, a resume and five, bit for bit") {
  for (const char* dtype : {"f32", "bf16"}) {
    const Example example;
    const Settings machine{.device = std::string(name_of(device)), .dtype = dtype, .deterministic = true};
    CHECK(Run(machine.over(example.settings("whole"))).train().finished);
    CHECK_FALSE(Run(machine.over(example.settings("halves")), Start::fresh, stopping_at(5)).train().finished);
    CHECK(example.checkpoint("halves") != example.checkpoint("whole"));
    CHECK(Run({.out = example.folder / "halves"}, Start::resume).train().finished);
    CHECK(example.checkpoint("halves") == example.checkpoint("whole"));
    CHECK(example.checkpoint("halves/best") == example.checkpoint("whole/best"));
    CHECK(example.logged("halves", "train_loss") == example.logged("whole", "train_loss"));
  }
  set_deterministic(false);
}

TEST_CASE("run: after a crash, the metrics repeat no step; and the resolved config repeats the run") {
  const Example example;
  const Settings settings = Settings{.checkpoint_every = 3}.over(example.settings("run"));
  const RunHooks crash{.on_report = [](const TrainReport& report) { require(report.step < 8, "crash"); }};
  CHECK_ERROR(Run(settings, Start::fresh, crash).train(), "crash");
  std::ofstream(example.folder / "run/metrics.jsonl", std::ios::app) << R"({"step": 9, "tra)";
  Run resumed(settings, Start::resume);
  CHECK(resumed.steps_done() == 6);
  resumed.train();
  CHECK(example.logged("run", "step") == std::vector<double>{1, 2, 3, 4, 5, 6, 7, 8, 9, 10});

  Run(Settings{.out = example.folder / "again"}.over(
          Settings::load(example.folder / "run/resolved-config.json")))
      .train();
  CHECK(example.checkpoint("again") == example.checkpoint("run"));
}

TEST_CASE("run: a folder has one run, which changes only when asked") {
  const Example example;
  const Settings settings = example.settings("run");
  CHECK_ERROR(Run(settings, Start::resume), "there is no run to resume");
  {
    Run first(settings, Start::fresh, stopping_at(4));
    CHECK_ERROR(Run(settings, Start::overwrite), "another run is using");
    first.train();
  }
  const std::string saved = example.checkpoint("run");
  CHECK_ERROR(Run(settings), "pass --resume or --overwrite");
  CHECK_ERROR(Run(Settings{.width = 64}.over(settings), Start::resume),
              "has width 32, which cannot change to 64");
  CHECK_ERROR(Run(Settings{.steps = 3}.over(settings), Start::resume), "already at step 4");
  CHECK_ERROR(Run({.out = example.folder / "run/best"}, Start::resume), "start from it with --init");
  CHECK_ERROR(
      Run(Settings{.checkpoint_every = 1, .learning_rate = 1e30}.over(settings), Start::resume).train(),
      "diverged by step 5");
  example.folder.write("a.txt", wordy_text(2001));
  CHECK_ERROR(Run(settings, Start::resume), "the data is not what the run was trained on");
  CHECK(example.checkpoint("run") == saved);
}

DEVICE_TEST("run: a gradient that is not finite stops it, also between reports") {
  const Example example;
  const Settings settings =
      Settings{
          .eval_every = 0, .checkpoint_every = 5, .log_every = 100, .device = std::string(name_of(device))}
          .over(example.settings("run"));
  Tensor weight;
  const RunHooks one_bad_step{.should_stop = [&](int step) {
    if (step == 6 || step == 7) weight.fill(step == 6 ? NAN : 1);
    return false;
  }};
  Run run(settings, Start::fresh, one_bad_step);
  weight = run.model().parameters().entries().at(2).var.value();
  CHECK_ERROR(run.train(), "the loss or its gradient is not finite");
  const auto progress =
      Json::parse(read_safetensors(example.folder / "run/model.safetensors").metadata["flashtape.progress"]);
  CHECK(progress["step"] == 5);
}

TEST_CASE("run: an overwrite leaves one run's files, and a fine-tune keeps its model's tokenizer") {
  const Example example;
  const Settings settings = Settings{.tokenizer = "bpe", .vocab = 265}.over(example.settings("run"));
  Run(settings).train();
  const RunHooks crash{.on_report = [](const TrainReport& report) { require(report.step < 5, "crash"); }};
  CHECK_ERROR(Run(Settings{.width = 64}.over(settings), Start::overwrite, crash).train(), "crash");
  for (const char* model : {"run", "run/best"})
    CHECK(load_model(example.folder / model).model.config().width == 64);
  CHECK(example.logged("run", "step") == std::vector<double>{1, 2, 3, 4, 5});

  example.folder.write("a.txt", std::string(3000, 'z'));
  Run tuned(
      Settings{.out = example.folder / "tuned", .init = example.folder / "run", .width = 64}.over(settings));
  CHECK(tuned.task()
            .tokenizer.value_or(Tokenizer::bytes())
            .agrees_with(load_tokenizer(example.folder / "run")));
}

TEST_CASE("run: a checkpoint with any byte changed or missing is refused by name") {
  const Example example;
  Run(example.settings("run"), Start::fresh, stopping_at(1)).train();
  const std::string good = example.checkpoint("run");
  Dice dice(5);
  for (int trial = 0; trial < 60; ++trial) {
    std::string bad = good;
    const int at = dice.between(0, trial % 2 == 0 ? 9000 : std::ssize(good) - 1);
    if (trial % 10 == 0) {
      bad.resize(at);
    } else {
      bad[at] = static_cast<char>(bad[at] ^ 1 << dice.between(0, 7));
    }
    example.folder.write("run/model.safetensors", bad);
    CHECK_ERROR(load_model(example.folder / "run"), "run/model.safetensors");
  }
}

TEST_CASE("settings: a config file refuses what it does not know, and flags win") {
  CHECK_ERROR(Settings::from_json(R"({"learning-rate": 1})"), "the key \"learning-rate\" is unknown");
  CHECK_ERROR(Settings::from_json(R"({"steps": 1.5})"), "steps: expected a whole number");
  CHECK_ERROR(Settings::from_json(R"({"steps": 0})"), "steps: expected 1 or more");
  CHECK_ERROR(Settings::from_json(R"({"form": "bert"})"), "expected gpt2|llama");
  CHECK_ERROR(Settings::from_json(R"({"steps": 1, "steps": 2})"), "repeats the key");
  const Settings both =
      Settings{.steps = 7}.over(Settings::from_json(R"({"steps": 3, "batch": 2, "data": "a"})"));
  CHECK(Json::parse(both.to_json()) == Json{{"steps", 7}, {"batch", 2}, {"data", {"a"}}});
}

TEST_CASE("program: a resume fits the memory that a fresh start fits") {
  const Example example;
  const std::string train =
      kRunFlags + std::string("--vocab 30000 --val-data a.txt --eval-every 0 --steps 100 --out run ");
  const int64_t peak = run_in(example.folder, train + "--stop-at 2").rows().back()["peak_bytes"];
  int64_t limit = peak;
  const auto limited = [&](const char* flags) {
    return run_in(example.folder, train + flags + " --memory-limit " + std::to_string(limit));
  };
  while (limited("--overwrite --stop-at 2").code != 0 && limit < 2 * peak) limit += 1 << 20;
  CHECK(limited("--resume --stop-at 4").rows().back()["peak_bytes"] == peak);
}

TEST_CASE("program: SIGTERM saves, and SIGKILL at any moment loses no checkpoint") {
  const Example example;
  const char* asked = std::getenv("FLASHTAPE_TEST_KILLS");
  const std::string train = kRunFlags + std::string("--steps 1000000 --eval-every 0 ");
  const Outcome stopped = run_in(example.folder, train + "--out run", signalling("TERM"));
  CHECK(stopped.code == 143);
  int step = json_lines(stopped.out).back()["step"];
  Dice dice(2);
  for (int kills = asked != nullptr ? std::atoi(asked) : 10; kills > 0; --kills) {
    const Outcome killed = run_in(example.folder, train + "--out run --resume --checkpoint-every 1",
                                  signalling("KILL", dice.between(0, 500) * 1e-4));
    REQUIRE_MESSAGE(killed.code == 137, killed.errors);
    const std::vector<Json> rows = json_lines(killed.out.substr(0, killed.out.rfind('\n')));
    CHECK(rows.front()["step"] > step);  // every step that was reported had been saved
    step = rows.back()["step"];
  }
  const std::string finish = "--checkpoint-every 0 --stop-at " + std::to_string(step + 5);
  CHECK(run_in(example.folder, train + finish + " --out run --resume").code == 0);
  CHECK(run_in(example.folder, train + finish + " --out unbroken").code == 0);
  CHECK(example.checkpoint("run") == example.checkpoint("unbroken"));
}
