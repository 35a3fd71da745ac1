// With default settings, a run learns what it was given, and goes on as it began.
#include <numeric>

#include "flashtape/train/data/held_out.h"
#include "train/ranks.h"
#include "train/small_run.h"

using namespace test;
namespace fs = std::filesystem;

namespace {

struct Project : Workplace {
  // A run of `modern` on a.txt, whose context is 64.
  void pretrain(const std::string& out, const std::string& flags = "") const {
    succeed("train --data a.txt --preset modern --depth 1 --tokenizer byte --out " + out + " " +
            (flags.starts_with("--epochs") ? flags : "--steps 40 " + flags));
  }
  // `count` chats, whose replies have `length` bytes.
  void write_chats(const std::string& name, int count, int length = 3, std::string rows = "") const {
    for (int i = 0; i < count; ++i) {
      const Json user{{"role", "user"}, {"content", i % 2 == 0 ? "even" : "odd"}};
      const Json reply{{"role", "assistant"}, {"content", std::string(length, i % 2 == 0 ? 'e' : 'o')}};
      rows += Json{{"messages", {user, reply}}}.dump() + "\n";
    }
    write(name, rows);
  }
  // A model that no run has made, as one from the hub.
  void save_published(const std::string& out, int context) const {
    random::seed(1);
    const Gpt model(
        {.layers = 1, .heads = 2, .width = 16, .context = context, .vocab = 257, .form = Form::llama});
    export_model(*this / out, {model, Tokenizer::bytes(/*end_of_text=*/true)});
  }

  Outcome attempt(const std::string& arguments, const std::string& launcher = "") const {
    return run(arguments + " --device cpu --json", launcher);
  }
  std::vector<Json> succeed(const std::string& arguments, const std::string& launcher = "") const {
    return attempt(arguments, launcher).rows();
  }
  double loss(const std::string& flags) const { return succeed("eval " + flags).at(0)["loss"]; }
  Json settings(const std::string& out) const { return Json::parse(bytes(out + "/resolved-config.json")); }
};

std::vector<int32_t> tokens_of(const Dataset& data) {
  std::vector<int32_t> tokens(data.size());
  data.read(0, tokens);
  return tokens;
}

}  // namespace

TEST_CASE("defaults: every file is trained on, and about a tenth of all is held out") {
  Dice dice(8);
  for (int attempt = 0; attempt < 60; ++attempt) {
    std::vector<int64_t> ends(dice.between(2, 60));
    const int largest = dice.pick({30, 800, 30000});
    for (int64_t& end : ends) end = dice.between(0, dice.one_in(4) ? 20 : largest);
    std::partial_sum(ends.begin(), ends.end(), ends.begin());
    std::vector<int32_t> places(ends.back());
    std::iota(places.begin(), places.end(), 0);
    const int64_t most = dice.pick({3000, 1 << 20});
    const auto [training, held_out] = detail::hold_out(Dataset(places), ends, most);
    const std::vector<int32_t> kept = tokens_of(training), held = tokens_of(held_out);
    std::vector<int32_t> both;
    std::ranges::merge(kept, held, std::back_inserter(both));
    CHECK(both == places);
    CHECK(std::abs(held_out.size() - std::min(most, ends.back() / 10)) <= (most == 3000 ? 1024 : 64));
    for (int64_t begin = 0; const int64_t end : ends) {
      const int64_t taken = std::ranges::lower_bound(held, end) - std::ranges::lower_bound(held, begin);
      CHECK(taken <= (end - begin >= 640 ? (end - begin) / 10 : (end - begin) / 2));
      begin = end;
    }
  }
  const auto [training, held_out] = detail::hold_out(Dataset(std::vector<int32_t>(1000)), {1000}, 1 << 20);
  CHECK((training.size() == 900 && held_out.size() == 100));
}

TEST_CASE("defaults: the file that is named last is learned, as text and as tokens") {
  const Project place;
  place.write("big/a.txt", wordy_text(4000));
  std::string added;
  for (int i = 0; i < 60; ++i) added += "ZQX JWB 0123 ";
  place.write("new.txt", added);
  place.succeed("tokenize --tokenizer byte --data big --out big.bin");
  place.succeed("tokenize --tokenizer byte --data new.txt --out new.bin");
  for (const std::string data : {"big new.txt --tokenizer byte", "big.bin new.bin"}) {
    place.succeed("train --preset modern --depth 1 --steps 150 --overwrite --out run --data " + data);
    CHECK(place.loss("--model run --data new.txt") < 1);
  }
  // A BPE's tokens are of many sizes, and its stream has separators.
  const Run run({.data = {{place / "new.txt", place / "big", place / "new.txt"}},
                 .out = place / "bpe",
                 .tokenizer = "bpe",
                 .context = 8,
                 .vocab = 290});
  const BatchSource& rows = run.task().training;
  const NamedTensors all = rows.read(static_cast<int>(rows.facts().count), 0, 1);
  std::vector<int32_t> ids = all["inputs"].to_vector<int32_t>();
  ids.push_back(all["targets"].to_vector<int32_t>().back());
  const std::string trained = run.task().tokenizer.value_or(Tokenizer::bytes()).decode(ids);
  CHECK((trained.starts_with(added.substr(0, 190)) && trained.ends_with(added.substr(added.size() - 190))));

  place.write_chats("nine.jsonl", 19);
  place.write_chats("one.jsonl", 1);
  CHECK(place.attempt("train --init run --data nine.jsonl one.jsonl --steps 1 --out tuned")
            .noted("19 examples to train on, 1 held out"));
}

TEST_CASE("defaults: a model goes on with its own recipe, from its run, its best/ or its export") {
  const Project place;
  place.pretrain("base", "--lr 0.003");
  place.write_chats("chats.jsonl", 40);
  place.succeed("export --model base --out hf");
  const std::string tune = "train --data chats.jsonl --overwrite --out tuned --init ";
  const double expected = place.succeed(tune + "base --preset modern --lr 0.003").back()["val_loss"];
  for (const std::string start : {"base", "base/best", "hf"})
    CHECK(place.succeed(tune + start).back()["val_loss"] == expected);
  CHECK(4 * expected < place.succeed(tune + "base --optimizer adamw").back()["val_loss"].get<double>());

  place.train_run("small", "--lr 0.02 --dropout 0.1");
  place.write("small/config.json", "{}");  // of the user's own, which does not make it a Hugging Face folder
  place.write("short.txt", wordy_text(40));
  place.succeed("train --init small --data short.txt --out briefly");
  CHECK(place.settings("briefly")["batch"] == 1);
  CHECK(place.settings("briefly")["learning_rate"] == 0.2 * 0.02);
  place.succeed("train --init briefly --data a.txt --steps 2000 --stop-at 1 --out more");
  for (const char* key : {"learning_rate", "batch", "dropout", "beta2"})
    CHECK(place.settings("more")[key] == place.settings("small")[key]);
  place.succeed("train --init small --data a.txt --steps 2 --optimizer adamw --lr 1e-4 --out chosen");
  CHECK(place.settings("chosen")["dropout"] == 0);
  place.succeed("train --init small --data a.txt --steps 2 --lora 2 --out adapted");
  CHECK(place.settings("adapted")["learning_rate"] == 1e-3);
  CHECK(place.has("adapted/lora-base/model.safetensors"));

  fs::copy(FLASHTAPE_SOURCE_FOLDER "/tests/release/version2/modern", place / "old",
           fs::copy_options::recursive);
  for (const std::string start : {"old", "old/best"}) {
    place.succeed(tune + start + " --steps 1");
    CHECK(place.settings("tuned")["preset"] == "modern");
  }
}

TEST_CASE("defaults: fine-tuning on a short text makes few passes, and evaluates after each") {
  const Project place;
  place.save_published("hf", 1024);
  place.write("short.txt", wordy_text(450));
  const auto evaluated_steps = [&](const std::string& flags) {
    std::vector<int> steps;
    for (const Json& row : place.succeed("train --init hf --data short.txt --overwrite --out run" + flags)) {
      if (!row["val_loss"].is_null()) steps.push_back(row["step"]);
    }
    return steps;
  };
  CHECK(evaluated_steps("") == std::vector{0, 10, 20, 30});  // An epoch has 10 sequences of 256 tokens.
  CHECK(evaluated_steps(" --steps 50") == std::vector{0, 10, 20, 30, 40, 50});
  place.write("short.txt", wordy_text(100));
  CHECK(evaluated_steps("").size() == 4);
  CHECK(place.settings("run")["context"] == 32);
}

TEST_CASE("defaults: a short run on more of the same text improves a model" *
          doctest::skip(data_file("tinyshakespeare.txt").empty() || kUnderAddressSanitizer)) {
  const Project place;
  const std::string text = bytes_of(data_file("tinyshakespeare.txt"));
  place.write("first.txt", text.substr(0, 200000));
  place.write("last.txt", text.substr(text.size() - 10000));
  place.succeed("train --data first.txt --preset modern --depth 2 --steps 600 --out base");
  const std::vector<Json> rows = place.succeed("train --init base --data last.txt --out more");
  CHECK(rows.back()["val_loss"].get<double>() < rows.front()["val_loss"].get<double>() - 0.1);
}

TEST_CASE("defaults: an adapter outlives the run that is its base, and names no path") {
  const Project place;
  place.pretrain("runs/b", "--stop-at 20");
  place.write_chats("chats.jsonl", 20);
  place.succeed("train --init runs/b --data chats.jsonl --lora 2 --out runs/lora");
  const double before = place.loss("--model runs/lora --data chats.jsonl");
  place.succeed("export --model runs/lora --format peft --out peft");
  place.succeed("train --resume --out runs/b");
  CHECK(place.loss("--model runs/lora --data chats.jsonl") == before);
  CHECK(place.loss("--model peft --data chats.jsonl") == doctest::Approx(before));
  fs::remove_all(place / "runs/b");
  fs::rename(place / "runs/lora", place / "moved");
  place.succeed("export --model moved/best --out merged");
  place.succeed("train --resume --out moved --epochs 4");
  for (const std::string folder : {"peft", "merged", "moved/best", "moved/lora-base"}) {
    for (const auto& file : place.snapshot(folder))
      CHECK_MESSAGE(file.second.find(place / "") == std::string::npos, folder, "/", file.first);
  }
  place.succeed("train --init moved --data chats.jsonl --steps 1 --overwrite --out moved");
  CHECK(place.snapshot("moved/lora-base").empty());
}

TEST_CASE("defaults: an adapter of format version 2 keeps its base once it is resumed") {
  const Project place;
  fs::copy(FLASHTAPE_SOURCE_FOLDER "/tests/release/version2", place / "", fs::copy_options::recursive);
  place.succeed("train --resume --out lora --data pairs.jsonl --base modern/best --stop-at 31");
  fs::remove_all(place / "modern");
  CHECK(place.succeed("train --resume --out lora").back()["finished"] == true);
}

TEST_CASE("defaults: a run in the plain chat format is evaluated, talks and is exported in it") {
  const Project place;
  place.pretrain("base");
  place.write_chats("chats.jsonl", 20);
  place.succeed("train --init base --data chats.jsonl --out chatml");
  std::string pairs;
  for (int i = 0; i < 40; ++i) pairs += Json{{"prompt", "2+2="}, {"completion", "four"}}.dump() + "\n";
  place.write("pairs.jsonl", pairs);
  place.succeed("train --init chatml --data pairs.jsonl --chat-format plain --steps 60 --out plain");
  place.succeed("export --model plain --out hf");
  for (const std::string model : {"plain", "plain/best", "hf"}) {
    CHECK(place.loss("--data pairs.jsonl --model " + model) < 0.05);
    CHECK(place.succeed("chat --prompt 2+2= --model " + model).at(0)["text"] == "four");
  }
  fs::copy(FLASHTAPE_SOURCE_FOLDER "/tests/release/version2/plain", place / "old",
           fs::copy_options::recursive);
  for (const std::string model : {"old", "old/best"})
    CHECK(place.attempt("chat --prompt Who --tokens 1 --model " + model).noted("Chat format: plain"));
}

TEST_CASE("defaults: an old stop file stops nothing, and one that cannot be removed is explained") {
  const Project place;
  place.train_run("run");
  place.write("run/STOP", "");
  CHECK(place.train("--data a.txt --steps 30 --overwrite --out run --json").rows().back()["step"] == 30);
  place.write("run/STOP/notes.txt", "mine");
  CHECK(place.attempt("train --resume --steps 40 --out run").failed(1, "run/STOP: Directory not empty"));
}

TEST_CASE("defaults: the context grows to fit the chats, and leaving many out needs a flag") {
  const Project place;
  place.save_published("hf", 4096);
  place.write_chats("short.jsonl", 2);
  place.write_chats("long.jsonl", 18, 2300, place.bytes("short.jsonl"));
  const std::string tune = "train --data long.jsonl --steps 1 --batch 1 --overwrite --out run --init ";
  CHECK(place.attempt(tune + "hf").noted("18 examples to train on, 2 held out"));
  CHECK(place.settings("run")["context"] == 4096);

  place.save_published("narrow", 512);
  CHECK(place.attempt(tune + "narrow").failed(1, "18 of 20 examples are longer than the context of 256"));
  CHECK(place.attempt(tune + "narrow --context 256").noted("Left out 18 of 20"));
  CHECK(
      place.attempt("eval --model run --data long.jsonl").failed(1, "To leave them out, pass --context 512"));

  place.pretrain("own");
  place.write_chats("long.jsonl", 10, 100);
  for (const std::string flags : {"own", "own --lora 2"}) {
    CHECK(place.attempt(tune + flags).noted("The model's context grows from 64 to 256"));
    CHECK(place.succeed("eval --model run --data long.jsonl").at(0)["tokens"] == 10 * 101);
  }
  place.succeed("export --model run --format peft --out peft");
  CHECK(place.succeed("eval --model peft --data long.jsonl").at(0)["tokens"] == 10 * 101);
}

TEST_CASE("defaults: a named path that gives no data is an error") {
  const Project place;
  place.save_published("hf", 64);
  place.write_chats("chats.jsonl", 10);
  place.write("texts/a.txt", "text");
  place.write("texts/blank.txt", "");
  place.write("empty.jsonl", "\n");
  const std::string tune = "train --init hf --out run --chat-format chatml --data ";
  CHECK(place.attempt(tune + "texts chats.jsonl").failed(1, "texts is named as data, but has no chats"));
  CHECK(place.attempt(tune + "chats.jsonl empty.jsonl").failed(1, "empty.jsonl is named as data"));
  CHECK(place.attempt("eval --model hf --data a.txt texts/blank.txt")
            .failed(1, "blank.txt is named as data, but has no text"));
  place.succeed("eval --model hf --data a.txt texts");
}

TEST_CASE("defaults: a run trains longer by steps, epochs or minutes, and its rate never jumps") {
  const Project place;
  const std::string start =
      "train --data a.txt --preset modern --depth 1 --batch 1 --tokenizer byte --log-every 1 --steps 150";
  const auto check_goes_on = [&](const std::string& first, const std::string& longer) {
    INFO(first, ", then ", longer);
    const Json last = place.succeed(start + " --overwrite --out run " + first).back();
    const std::vector<Json> rows = place.succeed("train --resume --out run " + longer);
    CHECK(rows.back()["step"] > 155);
    CHECK(rows.back()["finished"] == true);
    const double peak = place.settings("run")["learning_rate"];
    double rate = last["learning_rate"], highest = 0, largest_change = 0;
    for (const Json& row : rows) {
      largest_change = std::max(largest_change, std::abs(row["learning_rate"].get<double>() - rate));
      highest = std::max(highest, rate = row["learning_rate"]);
    }
    CHECK(largest_change < 0.04 * peak);
    CHECK(highest > 0.1 * peak);
    CHECK(rate == doctest::Approx(0.1 * peak).scale(0));
    return rows.back()["val_loss"];
  };
  check_goes_on("", "--minutes 0.03");
  check_goes_on("", "--epochs 3");
  check_goes_on("--stop-at 149", "--steps 250");
  const Json loss = check_goes_on("", "--steps 200");
  CHECK(loss < place.succeed(start + " --out short").back()["val_loss"]);
  place.succeed("train --config run/resolved-config.json --out again --stop-at 170");
  CHECK(place.succeed("train --resume --out again").back()["val_loss"] == loss);
}

TEST_CASE("defaults: a run that goes on for many passes gets the regularisation of one that began so") {
  const Project place;
  place.pretrain("planned", "--epochs 12 --stop-at 1");
  place.pretrain("run", "--epochs 1");
  CHECK(place.settings("run")["dropout"] == 0);
  for (const char* copy : {"stopped", "chosen"})
    fs::copy(place / "run", place / copy, fs::copy_options::recursive);
  place.succeed("train --init run --data a.txt --epochs 12 --stop-at 1 --out more");
  const Json loss = place.succeed("train --resume --out run --epochs 12").back()["val_loss"];
  for (const char* key : {"dropout", "weight_decay"}) {
    CHECK(place.settings("run")[key] == place.settings("planned")[key]);
    CHECK(place.settings("more")[key] == place.settings("planned")[key]);
  }
  place.succeed("train --resume --out stopped --epochs 12 --stop-at 40");
  CHECK(place.succeed("train --resume --out stopped").back()["val_loss"] == loss);
  CHECK(place.succeed("train --resume --out chosen --epochs 12 --dropout 0").back()["val_loss"] != loss);
}

TEST_CASE("defaults: a config is refused once the model that its run started from has changed") {
  const Project place;
  place.train_run("x");
  place.succeed("train --init x --data a.txt --steps 2 --out y");
  place.succeed("train --config y/resolved-config.json --out again");
  place.succeed("train --init x --data a.txt --steps 2 --out x --overwrite");
  for (const std::string run : {"x", "y"})
    CHECK(place.attempt("train --out z --config " + run + "/resolved-config.json")
              .failed(1, "has changed since these settings"));
  Json older = place.settings("x");
  older.erase("init_checksum");
  place.write("x/resolved-config.json", older.dump());
  CHECK(place.attempt("train --out z --config x/resolved-config.json")
            .failed(1, "has replaced the model that it started from"));
  place.succeed("train --out z --config y/resolved-config.json --init again");
}

TEST_CASE("defaults: a flag that cannot apply is refused, and one that changes a resumed run is noted") {
  const Project place;
  place.pretrain("run", "--dtype bf16 --stop-at 2");
  for (const std::string command : {"train --data a.txt --out other", "plan"})
    CHECK(
        place.attempt(command + " --init run --depth 4").failed(1, "has depth 1, which cannot change to 4"));
  const Outcome resumed = place.attempt("train --resume --out run --fp8 --fp8-width 0 --stop-at 3");
  CHECK(resumed.noted("From here on, fp8 is true"));
  CHECK(resumed.noted("From here on, fp8_width is 0"));
}

TEST_CASE("ranks: a batch that the run chooses is one that its ranks can share" * doctest::skip(!has_mpi())) {
  const Project place;
  place.save_published("hf", 2048);
  place.write_chats("chats.jsonl", 20);
  const std::string tune = "train --init hf --data chats.jsonl --lora 2 --overwrite --out run";
  CHECK(place.attempt(tune, on_ranks(2)).noted("A step has 2 sequences instead of 1"));
  CHECK(place.attempt(tune + " --memory-limit 100KiB", on_ranks(2)).failed(1, "The whole step needs"));
  place.write_chats("chats.jsonl", 80, 900);  // On one rank, each step accumulates two batches of one.
  const double alone = place.succeed(tune + " --steps 3").back()["val_loss"];
  CHECK(place.settings("run")["batch"] == 1);
  CHECK(place.succeed(tune + " --steps 3", on_ranks(2)).back()["val_loss"].get<double>() ==
        doctest::Approx(alone).epsilon(1e-5));
}

TEST_CASE("defaults: only train joins the ranks of a launcher, and it says how to run alone") {
  const Project place;
  const std::string in_shell = "SLURM_STEP_NUM_TASKS=4 timeout 60";
  for (const char* arguments : {"--help", "train --help", "plan", "tokenize --tokenizer byte --data a.txt"})
    CHECK(place.run(arguments, in_shell).code == 0);
  CHECK(place.run("eval --modle run", "SLURM_PROCID=1 " + in_shell).failed(2, "is required"));
  CHECK(place.train("--data a.txt --out run", in_shell).failed(1, "first run: unset SLURM_STEP_NUM_TASKS"));
  CHECK(place.train("--data a.txt --out run </dev/ptmx", "SLURM_PTY_PORT=1 " + in_shell)
            .failed(1, "the others will not join"));
}

TEST_CASE("defaults: a name that is not UTF-8 is found again") {
  const Project place;
  const std::string name = "caf\xE9%41";
  place.write(name + ".txt", place.bytes("a.txt"));
  place.save_published(name, 64);
  place.succeed(detail::join("train --init ", name, " --lora 2 --data ", name, ".txt --stop-at 1 --out run"));
  CHECK(place.succeed("train --resume --stop-at 2 --out run").back()["step"] == 2);
}

TEST_CASE("defaults: what does not fit in memory is refused before any is taken, with its size") {
  const Project place;
  const std::string little_memory = kUnderAddressSanitizer ? "" : "ulimit -v 600000;";
  const Outcome deep = place.attempt(
      "train --data a.txt --val-data a.txt --preset modern --depth 48 --tokenizer byte --memory-limit 2GiB "
      "--out run",
      little_memory);
  CHECK(deep.failed(1, "The whole step needs 1"));
  place.save_published("hf", 64);
  CHECK(place.attempt("sample --model hf --memory-limit 16KiB").failed(1, "the model's weights alone need"));
  CHECK(place.attempt("train --init hf --data a.txt --memory-limit 100KiB --out run")
            .failed(1, "The whole step needs"));
  if (kUnderAddressSanitizer) return;

  // As a tree, each of these objects takes twenty times its text.
  const auto row_with_objects = [](int count) {
    std::string row = R"({"prompt": "a", "completion": "b", "notes": [{})";
    for (int i = 1; i < count; ++i) row += ",{}";
    return row + "]}";
  };
  const std::string row = row_with_objects(70);
  std::string array = "[" + row;
  for (int i = 1; i < 100000; ++i) array.append(",").append(row);
  place.write("chats.json", array + "]");
  place.write("wide.jsonl", row_with_objects(8000000));
  const std::string tune = "train --init hf --stop-at 1 --threads 1 --overwrite --out run --data ";
  CHECK(place.attempt(tune + "chats.json", little_memory).noted("99000 examples to train on"));
  CHECK(place.attempt(tune + "wide.jsonl", little_memory).failed(1, "ulimit -v allows 585 MiB"));
}

TEST_CASE("defaults: sampling draws a new seed and shows it, and says what the model does not see") {
  const Project place;
  place.pretrain("base");
  place.write_chats("chats.jsonl", 10);
  place.succeed("train --init base --data chats.jsonl --steps 1 --out run");
  for (const std::string command : {"sample --tokens 40", "chat --prompt a --temperature 5 --tokens 20"}) {
    const Outcome first = place.attempt(command + " --model run");
    const size_t at = first.errors.find("--seed ");
    REQUIRE(at != std::string::npos);
    const std::string seed = first.errors.substr(at, first.errors.find(" repeats") - at);
    CHECK(place.attempt(command + " --model run").errors.find(seed + " ") == std::string::npos);
    CHECK(place.attempt(detail::join(command, " --model run ", seed)).out == first.out);
  }
  CHECK(place.attempt("sample --model run --tokens 1 --prompt " + std::string(100, 'a'))
            .noted("does not see the first 36"));
  place.write("lines", "one\rtwo\r\nthree\nfour\\\r\nstill four\r");
  CHECK(place.succeed("chat --model run --tokens 1 <lines").size() == 4);
}

TEST_CASE("defaults: no output replaces a file of another kind without --overwrite") {
  const Project place;
  place.train_run("run");
  place.train_run("other");
  const Tensor x = Tensor::zeros({1, 2, 1, 4});
  write_safetensors(place / "in.safetensors", {{{"q", x}, {"k", x}, {"v", x}}});
  const std::string small = " --layers 1 --width 16 --context 8 ";
  const Snapshot other = place.snapshot("other");
  for (const std::string& command :
       std::vector<std::string>{"report run --out ", "report run --svg ", "compare" + small + "--report ",
                                "compare" + small + "--csv ", "plan" + small + "--dot ",
                                "attend in.safetensors ", "train --out run --resume --trace "}) {
    INFO(command);
    CHECK(place.run(command + "other/model.safetensors").failed(1, "is already there, and is not"));
    fs::remove(place / "output");
    for (int time = 0; time < 2; ++time) CHECK(place.run(command + "output").code == 0);
  }
  CHECK(place.snapshot("other") == other);
  place.write("index.html", "<!doctype html>\n<title>Mine</title>");
  CHECK(place.run("report run --out index.html").failed(1, "is not a page of Flashtape's"));
  CHECK(place.run("report run --overwrite --out a.txt").code == 0);
}

TEST_CASE("defaults: weights that are not finite are not exported, in any format") {
  const Project place;
  const Gpt model({.layers = 1, .heads = 2, .width = 32, .context = 8, .vocab = 257});
  for (const float value : {NAN, INFINITY}) {
    model.parameters().entry("block0.qkv.weight").master.select(0, 3).fill(value);
    save_model(place / "bad", {model, Tokenizer::bytes(/*end_of_text=*/true)});
    for (const std::string flags :
         {"out", "out --weights bf16", "out.gguf --format gguf", "out.gguf --format gguf --weights q8_0"})
      CHECK(place.run("export --model bad --out " + flags).failed(1, "damaged or has diverged"));
  }
  CHECK((!place.has("out") && !place.has("out.gguf")));
}
