// The scaled presets, the ways to set a run's length, and what a run reports.
#include <numbers>
#include <numeric>
#include <set>

#include "train/small_run.h"

using namespace test;

namespace {

// The first tokens of an epoch's windows, in a text whose tokens are their own places.
std::vector<int32_t> window_starts(const BatchSource& source, int epoch, int windows, int context) {
  const NamedTensors batch = source.draw({.rows = windows, .context = context, .step = epoch + 1, .seed = 3});
  return batch["inputs"].select(1, 0).to_vector<int32_t>();
}

Json stored_settings(const TempFolder& folder, const std::string& run) {
  return Json::parse(bytes_of(folder / run + "/resolved-config.json"));
}

}  // namespace

TEST_CASE("each epoch of a shuffled text covers it, in an order of its own") {
  Dice dice(4);
  for (int attempt = 0; attempt < 30; ++attempt) {
    const int context = dice.between(1, 9), size = dice.between(20 * context, 300);
    std::vector<int32_t> tokens(size);
    std::iota(tokens.begin(), tokens.end(), 0);
    const Dataset text(tokens);
    const BatchSource source = BatchSource::shuffled(text);
    const int windows = static_cast<int>(text.window_count(context));
    const std::vector<int32_t> starts = window_starts(source, 0, windows, context);
    std::set<int> read;
    for (const int start : starts) read.insert(tokens.begin() + start, tokens.begin() + start + context);
    CHECK(std::ssize(read) > size - 1 - context);
    CHECK(starts == window_starts(source, 0, windows, context));
    CHECK(starts != window_starts(source, 1, windows, context));
  }
}

DEVICE_TEST("modern and speedrun learn, evaluate, sample, and resume on the same bits") {
  for (const std::string preset : {"modern", "speedrun"}) {
    INFO(preset);
    const Workplace place;
    const std::string flags = " --json --device " + std::string(name_of(device));
    const std::string train = detail::join("train --data a.txt --tokenizer char --preset ", preset,
                                           " --depth 2 --batch 2 --steps 60 --deterministic", flags);
    const Json last = place.run(train + " --out whole").rows().back();
    CHECK(last["val_loss"] < 0.8);
    CHECK(place.run(train + " --out parts --stop-at 25").rows().back()["step"] == 25);
    CHECK(place.run("train --out parts --resume" + flags).rows().back()["val_loss"] == last["val_loss"]);
    CHECK(place.run("eval --model parts --data a.txt" + flags).rows().at(0)["loss"] < 0.8);
    const Json sampled = place.run("sample --model parts --prompt fla --temperature 0" + flags).rows().at(0);
    CHECK(sampled["text"].get<std::string>().starts_with("sh "));
    CHECK(place.run("train --out parts --resume --depth 3" + flags).failed(1, "cannot change its depth"));
    if (preset == "speedrun")
      CHECK(place.run("export --model parts --out hf").failed(1, "transformers has no architecture"));
  }
}

DEVICE_TEST("a run of --minutes is the run of the steps that it chose, and resumes as that") {
  const Workplace place;
  place.write("long.txt", wordy_text(device == Device::cuda ? 1000000 : 100000));
  const std::string flags = " --json --device " + std::string(name_of(device));
  const std::string train =
      "train --data long.txt --tokenizer char --preset modern --depth 1 --deterministic" + flags;
  const Outcome stopped = place.run(train + " --minutes 0.03 --out timed --stop-at 1");
  CHECK(stopped.errors.find(" passes over the data") != std::string::npos);
  const Json chosen = stored_settings(place, "timed");
  CHECK(!chosen.contains("minutes"));
  const Json resumed = place.run("train --out timed --resume" + flags).rows().back();
  CHECK(resumed["step"] == chosen["steps"]);
  CHECK(place.run("train --config timed/resolved-config.json --out counted" + flags)
            .rows()
            .back()["val_loss"] == resumed["val_loss"]);

  // This one is suspended for a quarter of its time, so it must correct its steps. It gets time to start on
  // any machine.
  const double seconds = 2 + 3 * stopped.rows().back()["seconds"].get<double>();
  const Json whole =
      place
          .run(detail::join(train, " --warmup 1 --log-every 1 --out whole --minutes ", seconds / 60),
               suspending(seconds / 4))
          .rows()
          .back();
  const Json corrected = stored_settings(place, "whole");
  REQUIRE(corrected.contains("stretches"));
  CHECK(corrected["steps"] != corrected["stretches"].back());
  CHECK(whole["step"] == corrected["steps"]);
  CHECK(place.run("train --config whole/resolved-config.json --out parts --stop-at 1" + flags).code == 0);
  CHECK(place.run("train --out parts --resume" + flags).rows().back()["val_loss"] == whole["val_loss"]);
}

TEST_CASE("a run whose length changes keeps its rates so far, and is repeated by its stretches") {
  const GptConfig config{.layers = 1, .heads = 1, .width = 8, .context = 4, .vocab = 256};
  const Dataset text(Tokenizer::bytes().encode(wordy_text(50)));
  const auto first_model = [&] {
    random::seed(1);
    return std::make_shared<Gpt>(config);
  };
  const auto model = first_model(), again = first_model();
  Trainer trainer(model, text, text,
                  {.steps = 10,
                   .batch = 1,
                   .optimizer = {.learning_rate = 0.1},
                   .warmup_steps = 0,
                   .final_rate_fraction = 0,
                   .schedule = schedule::linear});
  while (!trainer.finished()) {
    trainer.step();
    if (trainer.steps_done() == 2) trainer.set_steps(18);
    if (trainer.steps_done() == 10) trainer.set_steps(12);
  }
  const TrainOptions& options = trainer.options();
  CHECK(options.stretches == std::vector{2, 10, 10, 18});
  CHECK(largest_difference({options.learning_rate(2), options.learning_rate(10), options.learning_rate(11),
                            options.learning_rate(12)},
                           {0.08, 0.04, 0.02, 0}) < 1e-12);
  train(*again, text, text, options);
  CHECK(again->parameters().flat().master.to_vector() == model->parameters().flat().master.to_vector());
  CHECK_ERROR(trainer.set_steps(20), "12 of 12 steps are done");
  CHECK(!Settings{.steps = 5}.over({.steps = 12, .stretches = options.stretches}).stretches);
  CHECK(Settings{.steps = 12}.over({.steps = 12, .stretches = options.stretches}).stretches);
}

TEST_CASE("--minutes makes many passes over a small text, and regularises the model for them") {
  const Workplace place;
  const Outcome outcome =
      place.run("train --data a.txt --preset modern --tokenizer char --minutes 60 --out run --device cpu");
  CHECK(outcome.noted("more than 48 passes would overfit"));
  const Json chosen = stored_settings(place, "run");
  CHECK((chosen["depth"] == 1 && chosen["dropout"] == 0.2));
}

TEST_CASE("a run that repeats its text has no table of n-grams, and with dropout no cheap first part") {
  const Workplace place;
  const auto chosen_for = [&](const std::string& epochs) {
    const std::string flags =
        " --preset speedrun --depth 1 --tokenizer char --stop-at 1 --device cpu --epochs ";
    REQUIRE(place.run("train --data a.txt --out " + epochs + flags + epochs).code == 0);
    return stored_settings(place, epochs);
  };
  const Json once = chosen_for("1"), often = chosen_for("9");
  CHECK((once["ngram_table"] == 4 && once["dropout"] == 0 && once["sampled_softmax"] == 0.9));
  CHECK((often["ngram_table"] == 0 && often["dropout"] == 0.2 && often["sampled_softmax"] == 0));
  CHECK(place.run("sample --model 9 --prompt fla --tokens 2").code == 0);
  CHECK(place.run("train --data a.txt --out odd --tokenizer char --preset speedrun --depth 1 --ngrams 2 3 4")
            .failed(1, "cannot share the width"));
  CHECK(place.run("train --data a.txt --out odd --tokenizer char --preset modern --depth 1 --ngrams 2")
            .failed(1, "only a speedrun model"));
}

TEST_CASE("a scaled preset trains a BPE that grows with the text") {
  const Workplace place;
  const auto vocab_for = [&](int words) {
    Dice dice(2);
    std::string text;
    for (int i = 0; i < 6 * words; ++i) text += i % 6 == 0 ? ' ' : static_cast<char>(dice.between('a', 'z'));
    place.write("b.txt", text);
    CHECK(place.run("train --data b.txt --preset modern --depth 1 --steps 1 --out run --overwrite").code ==
          0);
    return load_tokenizer(place / "run").size();
  };
  CHECK(vocab_for(2000) == 512);
  CHECK(vocab_for(50000) == 1024);
}

TEST_CASE("--epochs and --schedule set the steps and the rates") {
  const Workplace place;
  const std::string train = "--data a.txt --lr 0.01 --log-every 1 --json --overwrite --out run ";
  const auto rows = place.train(train + "--epochs 0.5 --schedule constant").rows();
  const size_t tokens =
      Tokenizer::characters(place.bytes("a.txt")).encode(place.bytes("a.txt")).size() * 9 / 10;
  CHECK(std::abs(rows.back()["step"].get<double>() - 0.5 * static_cast<double>(tokens) / 32) <= 1.25);
  CHECK(rows.back()["learning_rate"] == 0.01);
  CHECK(place.train(train + "--steps 12 --schedule linear").rows()[6]["learning_rate"].get<double>() ==
        doctest::Approx(0.0055).scale(0));
  CHECK(place.train(train + "--steps 3 --epochs 1").failed(1, "give only one of them"));
  CHECK(place.train(train + "--minutes 0").failed(2, "--minutes"));
  CHECK(place.train(train + "--steps 1 --depth 3").noted("--depth has no effect"));
}

TEST_CASE("a loaded model's run starts with its held-out loss at step 0") {
  const Workplace place;
  place.train_run("base");
  const auto rows =
      place.train("--data a.txt --val-data a.txt --init base --steps 2 --out tuned --json").rows();
  const Json before = place.run("eval --model base --data a.txt --device cpu --json").rows().at(0);
  CHECK(rows[0]["step"] == 0);
  CHECK(std::abs(rows[0]["val_loss"].get<double>() - before["loss"].get<double>()) < 0.02);
  CHECK(json_lines(place.bytes("tuned/metrics.jsonl"))[0]["val_loss"] == rows[0]["val_loss"]);
  CHECK(place.run("train --data a.txt --init base --preset modern --out other")
            .failed(1, "leave --preset out"));
}

TEST_CASE("bits per byte count the text's bytes, whatever the tokenizer") {
  const Workplace place;
  const std::string text = "tape " + wordy_text(200);
  place.write("b.txt", text);
  for (const std::string tokenizer : {"char", "byte", "bpe --vocab 270"}) {
    place.train_run("run --overwrite", "--tokenizer " + tokenizer);
    const Json row = place.run("eval --model run --data b.txt --json").rows().at(0);
    const Tokenizer used = load_tokenizer(place / "run");
    const size_t scored_bytes = text.size() - used.decode({used.encode(text)[0]}).size();
    const double loss = row["loss"], bits = loss * row["tokens"].get<double>() / std::numbers::ln2;
    CHECK(row["bits_per_byte"].get<double>() == doctest::Approx(bits / static_cast<double>(scored_bytes)));
    CHECK(row["perplexity"].get<double>() == doctest::Approx(std::exp(loss)));
    CHECK(json_lines(place.bytes("run/metrics.jsonl")).back()["bits_per_byte"] > 0);
  }
}

TEST_CASE("report takes runs of any release, and refuses what is no run") {
  const Workplace place;
  place.train_run("new");
  const Snapshot before = place.snapshot("new");
  CHECK(place.run("report new/ " FLASHTAPE_SOURCE_FOLDER "/tests/release/files/gpt2/metrics.jsonl")
            .noted("Wrote report.html"));
  CHECK(place.bytes("report.html").find("<td>new</td><td>8</td>") != std::string::npos);
  CHECK(place.run("report new a.txt").failed(1, "a.txt is not a run's folder"));
  place.write("empty/metrics.jsonl", "{\"step\": 1, \"train_l");
  CHECK(place.run("report empty").failed(1, "has no row of metrics"));
  CHECK(place.run("report new --out new/metrics.jsonl").code == 1);
  CHECK(place.snapshot("new") == before);
}
