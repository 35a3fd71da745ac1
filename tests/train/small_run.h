#pragma once

#include "train/program.h"

namespace test {

// A folder with a text, a.txt, in which the program trains a model that takes a moment.
struct Workplace : TempFolder {
  static constexpr const char* kTrain =
      "train --layers 1 --heads 2 --width 16 --context 16 --batch 2 --warmup 2 --device cpu ";

  Workplace() { write("a.txt", wordy_text(1000)); }

  Outcome run(const std::string& arguments, const std::string& launcher = "") const {
    return run_in(*this, arguments, launcher);
  }
  Outcome train(const std::string& flags, const std::string& launcher = "") const {
    return run(kTrain + flags, launcher);
  }
  // Leaves a run in `out` that has a checkpoint, a previous one and a best model.
  void train_run(const std::string& out, const std::string& flags = "") const {
    const Outcome outcome =
        train("--data a.txt --steps 8 --eval-every 2 --checkpoint-every 4 --out " + out + " " + flags);
    REQUIRE_MESSAGE(outcome.code == 0, outcome.errors);
  }
  Snapshot snapshot(const std::string& folder) const { return snapshot_of(*this / folder); }
  std::string bytes(const std::string& name) const { return bytes_of(*this / name); }
  bool has(const std::string& name) const { return std::filesystem::exists(*this / name); }
};

// A folder with a small base model, and with 24 chats in chats.jsonl.
struct ChatWorkplace : Workplace {
  static constexpr const char* kTune = "train --device cpu --init base --context 64 ";

  ChatWorkplace() {
    save_base(1);
    std::string rows;
    for (int i = 0; i < 24; ++i)
      rows +=
          Json{{"prompt", "query " + std::to_string(i)}, {"completion", i % 2 == 0 ? "even" : "odd"}}.dump() +
          "\n";
    write("chats.jsonl", rows);
  }

  void save_base(int seed) const {
    random::seed(seed);
    const Gpt model({.layers = 1, .heads = 2, .width = 16, .context = 64, .vocab = 257, .form = Form::llama});
    save_model(*this / "base", {model, Tokenizer::bytes(/*end_of_text=*/true)});
  }
  Outcome tune(const std::string& flags, const std::string& launcher = "") const {
    return run(kTune + flags, launcher);
  }
  void tune_run(const std::string& out, const std::string& flags = "") const {
    const Outcome outcome =
        tune("--data chats.jsonl --chat-format chatml --lora 2 --out " + out + " " + flags);
    REQUIRE_MESSAGE(outcome.code == 0, outcome.errors);
  }
};

}  // namespace test
