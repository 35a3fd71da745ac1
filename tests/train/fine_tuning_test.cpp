#include "train/small_run.h"

using namespace test;

TEST_CASE("fine-tuning: a run shows an example, counts those that are too long, and makes three passes") {
  const ChatWorkplace place;
  place.write("long.jsonl", place.bytes("chats.jsonl") +
                                Json{{"prompt", std::string(70, 'a')}, {"completion", "\x1b"}}.dump());
  const Outcome outcome = place.tune("--data long.jsonl --chat-format chatml --out run --lr 1e-2 --json");
  CHECK(outcome.noted("query 0<|im_end|>\n<|im_start|>assistant\n\u27E6even<|im_end|>\u27E7"));
  CHECK(outcome.noted("Left out 1 of 25 examples"));
  CHECK(outcome.noted("long.jsonl, line 25, and the longest needs --context 90"));
  CHECK(outcome.noted("22 examples to train on, 2 held out"));
  CHECK(outcome.noted("3.00 passes"));
  CHECK(outcome.rows().back()["val_loss"] < outcome.rows()[0]["val_loss"].get<double>() / 2);
  CHECK(load_model(place / "run").model.vocab() == 259);
  CHECK(place.run("chat --model run --prompt 'query 3' --tokens 9").noted("Chat format: chatml"));
}

TEST_CASE("fine-tuning: what is missing for chats or for LoRA is named") {
  const ChatWorkplace place;
  place.write("alpaca.jsonl", R"({"system": "s", "instruction": "a", "output": "b"})");
  CHECK(place.train("--data chats.jsonl --out run")
            .failed(1, "the data is chats, which fine-tune a trained model"));
  CHECK(place.train("--data a.txt --lora 2 --out run").failed(1, "name one with --init"));
  CHECK(place.tune("--data a.txt --lora-alpha 2 --out run").failed(1, "need --lora RANK"));
  CHECK(place.tune("--data a.txt --lora 2 --lora-targets head --out run").failed(1, "no LoRA target 'head'"));
  CHECK(place.tune("--data chats.jsonl alpaca.jsonl --out run")
            .failed(1, "--chat-format chatml gives a model one"));
  CHECK(place.tune("--data alpaca.jsonl --out run").failed(1, "one example is too few"));
  CHECK(place.run("export --model base --format peft --out peft").failed(1, "no adapter"));
  CHECK(place.tune("--data chats.jsonl --steps 1 --out pairs").noted("query 0\u27E6even<|endoftext|>\u27E7"));
  CHECK(place.train("--data chats.jsonl --text-field prompt --steps 1 --out text").code == 0);
}

TEST_CASE("fine-tuning: a checkpoint holds only the adapter, and resumes bit for bit") {
  const ChatWorkplace place;
  place.tune_run("whole", "--dropout 0.1");
  place.tune_run("stopped", "--dropout 0.1 --stop-at 14");
  CHECK(place.run("train --resume --out stopped --lora 4").failed(1, "cannot change its lora"));
  CHECK(
      place.run("train --resume --out stopped --lora-alpha 3").failed(1, "the adapter has rank 2, alpha 4"));
  CHECK(place.run("train --resume --out stopped --context 48").failed(1, "cannot change its context"));
  CHECK(place.run("train --resume --out stopped").code == 0);
  CHECK(place.bytes("stopped/model.safetensors") == place.bytes("whole/model.safetensors"));
  for (const auto& [name, tensor] : read_safetensors(place / "whole/model.safetensors").tensors)
    CHECK((name.find(".lora_") != std::string::npos || name == "tokens.rows" || name == "optimizer/steps"));

  const auto loss_of = [&](const std::string& model) {
    return place.run("eval --json --data chats.jsonl --model " + model).rows()[0]["loss"].get<double>();
  };
  CHECK(place.run("export --model whole --format peft --out peft").code == 0);
  CHECK(place.run("export --model peft --out merged").code == 0);
  CHECK(place.tune("--data a.txt --out peft").failed(1, "holds a PEFT adapter"));
  CHECK(std::abs(loss_of("peft") - loss_of("whole")) < 1e-6);
  CHECK(std::abs(loss_of("merged") - loss_of("whole")) < 1e-6);
}

TEST_CASE("fine-tuning: a base that has moved or changed is an error, and none is written over") {
  const ChatWorkplace place;
  const auto publish_base = [&](int seed) {  // A run keeps no copy of such a base.
    place.save_base(seed);
    const SavedModel saved = load_model(place / "base");
    std::filesystem::remove_all(place / "base");
    export_model(place / "base", saved);
  };
  CHECK(place.tune("--data a.txt --lora 2 --out base --overwrite")
            .failed(1, "which its adapter needs as its base"));
  publish_base(1);
  place.tune_run("run", "--stop-at 2");
  const Snapshot base = place.snapshot("base");
  CHECK(place.run("export --model run --out base --overwrite").failed(1, "holds the adapter's base model"));
  CHECK(place.bytes("base/model.safetensors") == base.at("model.safetensors"));

  std::filesystem::rename(place / "base", place / "moved");
  CHECK(place.run("chat --model run --prompt a").failed(1, "base; if it has moved, name it with --base"));
  publish_base(2);
  CHECK(place.run("train --resume --out run").failed(1, "has changed: its weights are not"));
  CHECK(place.run("train --resume --out run --base moved").code == 0);
  CHECK(place.run("chat --model run --prompt a --tokens 2").code == 0);
}

TEST_CASE("fine-tuning: eval --each scores each completion, and each document") {
  const ChatWorkplace place;
  const std::vector<Json> pairs = place.run("eval --json --each --model base --data chats.jsonl").rows();
  const Json all = place.run("eval --json --model base --data chats.jsonl").rows()[0];
  double total = 0;
  for (const Json& row : pairs) total += row["log_probability"].get<double>();
  CHECK(pairs.at(23)["row"] == 24);
  CHECK(all["tokens"] == 12 * 5 + 12 * 4);
  CHECK(std::abs(total / all["tokens"].get<double>() + all["loss"].get<double>()) < 1e-5);

  // By the chain rule, a completion has what it adds to its prompt's log-probability.
  place.write("texts.jsonl", "{\"text\": \"ab\"}\n\n{\"text\": \"abcd\"}\n");
  const std::vector<Json> texts = place.run("eval --json --each --model base --data texts.jsonl").rows();
  const SavedModel base = load_model(place / "base");
  const std::vector<double> of_tokens = log_probabilities(
      base.model, {base.tokenizer->encode("<|endoftext|>abcd"), {false, false, false, true, true}});
  CHECK(texts.at(1)["row"] == 3);
  CHECK(std::abs(texts[1]["log_probability"].get<double>() - texts[0]["log_probability"].get<double>() -
                 of_tokens.at(0) - of_tokens.at(1)) < 1e-5);
  CHECK(place.run("eval --json --each --model base --data a.txt").rows()[0]["tokens"] ==
        place.bytes("a.txt").size());
}

TEST_CASE("fine-tuning: plan, compare and bench step take a model and an adapter") {
  const ChatWorkplace place;
  const auto peak_of = [&](const std::string& flags) {
    const std::string step =
        " --json --device cpu --init base --batch 2 --context 48 --attention fused " + flags;
    const auto planned = place.run("plan --recompute none" + step).rows()[0]["peak_bytes"].get<double>();
    CHECK(place.run("compare" + step).rows()[0]["peak_bytes"] == planned);
    CHECK(place.run("bench step --repeats 0" + step).rows()[0]["peak_mib"] == planned / 0x1p20);
    return planned;
  };
  CHECK(peak_of("--lora 2") < peak_of(""));
  CHECK(place.run("plan --init base --width 32").failed(1, "has width 16, which cannot change"));
}
