// Kills or fails each command that writes a model or tokens, at seeded random moments. Afterwards the folder
// must hold all of what it held before or all of something new, and the work must be able to go on to the
// end.
#include "train/small_run.h"
#include "train/traced_program.h"

using namespace test;
namespace fs = std::filesystem;

namespace {

// What a reader finds, without hidden files and the folder's times.
Snapshot visible(Snapshot files) {
  std::erase_if(files, [](const auto& file) {
    return file.first.starts_with('.') || file.first.find("/.") != std::string::npos;
  });
  return files;
}

struct Scenario {
  std::string name;
  std::string setup;    // makes `out` as it is before the command, or is empty
  std::string command;  // writes `out`
  Snapshot before{}, after{};
  int moments = 0;

  bool trains() const { return command.starts_with("train"); }
};

class Trials {
 public:
  Trials() {
    place_.train_run("source");
    place_.train_run("other", "--seed 1 --tokenizer byte");
    const std::string old_run =
        Workplace::kTrain +
        std::string("--data a.txt --out out --steps 8 --checkpoint-every 2 --eval-every 2 ");
    const std::string new_run =
        Workplace::kTrain + std::string(
                                "--data a.txt --out out --steps 12 --checkpoint-every 2 --eval-every 3 "
                                "--log-every 1 --seed 7 --json");
    const std::string tokenize = "tokenize --data a.txt --out out/a.bin --tokenizer ";
    scenarios_ = {{"train", "", new_run},
                  {"train --overwrite", old_run, new_run + " --overwrite"},
                  {"train --resume", new_run + " --stop-at 4", "train --out out --resume --json"},
                  {"export", "", "export --model source --out out"},
                  {"export --overwrite", "export --model other --out out",
                   "export --model source --out out --overwrite"},
                  {"tokenize", "", tokenize + "char"},
                  {"tokenize --overwrite", tokenize + "byte", tokenize + "char --overwrite"}};
    for (Scenario& scenario : scenarios_) rehearse(scenario);
  }

  const std::vector<Scenario>& scenarios() const { return scenarios_; }

  // Divergence is a learning rate that is far too high. Returns whether the command failed.
  bool run(const Scenario& scenario, Fault fault, int moment, const std::string& more_flags = "") {
    INFO(scenario.name, more_flags, " with fault ", static_cast<int>(fault), " at moment ", moment, " of ",
         scenario.moments);
    restore(scenario.before);
    const int code = run_with_fault(place_, scenario.command + more_flags, fault, moment).code;
    CHECK((code == 0 || code == 1 || code == (fault == Fault::kill ? 137 : 141)));
    if (fault != Fault::kill)
      CHECK(visible(place_.snapshot("out")).size() + (scenario.trains() ? 1 : 0) >=
            place_.snapshot("out").size());
    scenario.trains() ? check_run(scenario) : check_files(scenario);
    return code != 0;
  }

 private:
  void restore(const Snapshot& files) const {
    fs::remove_all(place_ / "out");
    for (const auto& [name, bytes] : files) place_.write("out/" + name, bytes);
  }

  void rehearse(Scenario& scenario) const {
    restore({});
    if (!scenario.setup.empty()) REQUIRE(place_.run(scenario.setup).code == 0);
    if (scenario.name == "export --overwrite") place_.write("out/generation_config.json", "{}");
    scenario.before = place_.snapshot("out");
    const TracedOutcome outcome = run_with_fault(place_, scenario.command, Fault::none, 0);
    REQUIRE(outcome.code == 0);
    scenario.moments = outcome.moments;
    scenario.after = place_.snapshot("out");
  }

  // Reads the output as the next command would, which finishes a change that had already counted.
  void open_output(const Scenario& scenario) const {
    if (scenario.command.starts_with("tokenize")) return void(Corpus({place_ / "out/a.bin"}));
    error_of([&] { load_model(place_ / "out"); });
  }

  void check_files(const Scenario& scenario) const {
    const Snapshot left = place_.snapshot("out");
    open_output(scenario);
    const Snapshot found = visible(place_.snapshot("out"));
    CHECK((found == scenario.before || found == scenario.after));

    restore(left);
    if (left != scenario.after) CHECK(place_.run(scenario.command).code == 0);
    CHECK(visible(place_.snapshot("out")) == scenario.after);
  }

  void check_run(const Scenario& scenario) const {
    const Snapshot left = place_.snapshot("out");
    open_output(scenario);
    const Snapshot found = visible(place_.snapshot("out"));
    const bool is_old_run = scenario.name == "train --overwrite" && found == visible(scenario.before);
    const bool has_checkpoint = found.contains("model.safetensors");
    CHECK((has_checkpoint || scenario.before.empty()));
    if (has_checkpoint && !is_old_run) check_new_run(found);
    if (has_checkpoint && !scenario.before.empty()) CHECK(found.contains("best/model.safetensors"));

    restore(left);
    const Outcome again =
        place_.run(has_checkpoint && !is_old_run ? "train --out out --resume --lr 1e-3" : scenario.command);
    REQUIRE_MESSAGE(again.code == 0, again.errors);
    for (const char* name : {"model.safetensors", "best/model.safetensors"})
      CHECK(place_.snapshot("out").at(name) == scenario.after.at(name));
    const std::vector<Json> rows = json_lines(place_.bytes("out/metrics.jsonl"));
    CHECK((rows.size() == 12 &&
           rows.back()["val_loss"] == json_lines(scenario.after.at("metrics.jsonl")).back()["val_loss"]));
  }

  // No file is the old run's, and each model is whole and has not diverged.
  void check_new_run(const Snapshot& found) const {
    CHECK(Settings::from_json(found.at("resolved-config.json")).seed == 7);
    const Snapshot& old_run = scenarios_[1].before;
    for (const auto& file : found) {
      const std::string& name = file.first;
      CHECK_MESSAGE((!old_run.contains(name) || old_run.at(name) != file.second), name);
      if (!name.ends_with(".safetensors")) continue;
      const SavedModel saved = load_model(place_ / ("out/" + name));
      const Dataset text = Corpus({place_ / "a.txt"}).dataset(saved.tokenizer, saved.model.config().vocab);
      CHECK(evaluate(saved.model, text, {.most_windows = 16}).loss <
            1.1 * std::log(saved.model.config().vocab));
    }
  }

  Workplace place_;
  std::vector<Scenario> scenarios_;
};

}  // namespace

TEST_CASE("faults: a kill, a full disk, a closed pipe or divergence loses nothing, at any moment") {
  const char *count = std::getenv("FLASHTAPE_TEST_FAULTS"), *seed = std::getenv("FLASHTAPE_TEST_SEED");
  Dice dice(seed != nullptr ? std::atoi(seed) : 1);
  Trials trials;
  std::map<std::string, int> failures;
  for (int trial = 0; trial < (count != nullptr ? std::atoi(count) : 28); ++trial) {
    const Scenario& scenario = trials.scenarios()[trial % trials.scenarios().size()];
    const int kind = dice.between(0, scenario.trains() ? 4 : 3),
              moment = dice.between(0, scenario.moments - 1);
    const Fault fault =
        std::array{Fault::kill, Fault::kill, Fault::full_disk, Fault::closed_pipe, Fault::none}[kind];
    const std::string flags = fault == Fault::none ? detail::join(" --lr 1e", dice.between(3, 30)) : "";
    const char* name = std::array{"a kill", "a kill", "a full disk", "a closed pipe", "divergence"}[kind];
    failures[name] += trials.run(scenario, fault, moment, flags) ? 1 : 0;
  }
  for (const auto& [name, failed] : failures) MESSAGE(name, " ended ", failed, " commands");
  CHECK(failures["a kill"] > 0);
}

TEST_CASE("faults: a kill or a full disk at every moment in turn loses nothing" *
          doctest::skip(std::getenv("FLASHTAPE_TEST_FULL") == nullptr)) {
  Trials trials;
  for (const Scenario& scenario : trials.scenarios()) {
    for (int moment = 0; moment < scenario.moments; ++moment) {
      CHECK(trials.run(scenario, Fault::kill, moment));
      trials.run(scenario, Fault::full_disk, moment);  // which does no harm after the last write
    }
    MESSAGE(scenario.name, ": ", scenario.moments, " moments");
  }
}
