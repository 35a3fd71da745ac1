#include <cstring>

#include "train/program.h"

using namespace test;

DEVICE_TEST("program: plan gives the measured peak, and its largest batch runs under its budget") {
  const TempFolder folder;
  const char* asked = std::getenv("FLASHTAPE_TEST_PLANS");
  const int scale = device == Device::cuda ? 4 : 1;
  Dice dice(4);
  for (int trial = 0; trial < (asked != nullptr ? std::atoi(asked) : 4); ++trial) {
    const int heads = dice.pick({2, 4}), batch = dice.between(1, 5);
    const std::string flags = detail::join(
        " --json --device ", device, " --layers ", dice.between(1, 3), " --heads ", heads, " --width ",
        heads * scale * dice.pick({8, 12, 32}), " --context ", scale * dice.between(20, 300), " --vocab ",
        dice.pick({65, 3000}), dice.pick({"", " --bias", " --form llama --kv-heads 1 --no-tied"}),
        " --dropout ", dice.pick({0.0, 0.1}), " --dtype ", dice.pick({"f32", "bf16"}), " --optimizer ",
        dice.pick({"adamw", "muon"}), " --accumulate ", dice.pick({1, 1, 2}), " --attention ",
        dice.pick({"fused", "unfused"}), " --recompute ", dice.pick({"none", "qkv", "block"}));
    INFO(flags);
    const auto first_row = [&](const auto&... command) {
      return run_in(folder, detail::join(command..., flags)).rows().at(0);
    };
    const double measured = first_row("compare --batch ", batch)["peak_bytes"];
    const std::string budget = std::to_string(static_cast<int64_t>(1.7 * measured));
    const Json plan = first_row("plan --batch ", batch, " --budget ", budget);
    MESSAGE("planned / measured: ", plan["peak_bytes"].get<double>() / measured);
    CHECK(std::abs(plan["peak_bytes"].get<double>() / measured - 1) < 0.02);
    const int most = plan["max_batch"];
    CHECK(first_row("compare --memory-limit ", budget, " --batch ", most)["status"] == "ok");
    CHECK(first_row("compare --memory-limit ", budget, " --batch ", most + 1)["status"] == "out_of_memory");
  }
}

TEST_CASE("a dry run allocates nothing, needs no GPU, and leaves the random numbers alone") {
  random::seed(5);
  const Tensor first = Tensor::zeros({1});  // The plan reads one real row, for which a new arena would grow.
  const memory::Usage before = memory::usage(Device::cpu);
  const StepSetup setup{Preset("gpt2").config(), {.batch = 64}, Device::cuda, DType::bf16};
  CHECK(plan_step(setup).value_or(StepMeasurement()).peak_bytes > size_t{20} << 30);
  CHECK_FALSE(plan_step(setup, size_t{20} << 30));
  CHECK((memory::usage(Device::cpu).reserved == before.reserved && random::state().seed == 5));
}

TEST_CASE("program: running out of memory names flags, and each of them works") {
  const TempFolder folder;
  folder.write("a.txt", wordy_text(3000));
  const std::string train =
      "train --data a.txt --device cpu --width 32 --steps 2 --memory-limit 14MiB --overwrite --out run ";
  const Outcome refused = run_in(folder, train + "--attention unfused --context 128");
  REQUIRE(refused.failed(1, "would fit:\n"));
  std::istringstream lines(refused.errors.substr(refused.errors.find("would fit:\n") + 11));
  int offers = 0;
  for (std::string flags; std::getline(lines, flags); ++offers) {
    if (flags.find("--attention") == std::string::npos) flags += " --attention unfused";
    if (flags.find("--context") == std::string::npos) flags += " --context 128";
    CHECK_MESSAGE(run_in(folder, train + flags).code == 0, flags);
  }
  CHECK(offers >= 3);
}

TEST_CASE("where fused attention alone does not fit, it is offered with the least recomputation that does") {
  const StepSetup setup{{.context = 1024, .attention = Backend::unfused}, {.batch = 12}};
  const auto first_offer = [&](size_t mebibytes) {
    const std::string lines = flags_that_fit(setup, mebibytes << 20);
    const size_t start = lines.find("--");
    return lines.substr(start, lines.find('\n', start) - start);
  };
  CHECK(first_offer(600) == "--attention fused");
  CHECK(first_offer(400) == "--attention fused --recompute qkv");
  CHECK(first_offer(256) == "--attention fused --recompute block");
}

TEST_CASE("program: a trace has slices that follow one another, and a counter of bytes") {
  const TempFolder folder;
  folder.write("a.txt", wordy_text(500));
  CHECK(run_in(folder,
               "train --data a.txt --out run --layers 1 --context 16 --steps 5 --trace t.json --find-nan")
            .code == 0);
  double end = 0;
  std::map<std::string, int> counts;
  const Json trace = Json::parse(bytes_of(folder / "t.json"));
  for (const Json& event : trace["traceEvents"]) {
    ++counts[event["name"]];
    if (event["ph"] != "X") continue;
    CHECK(event["ts"] >= end);
    end = event["ts"].get<double>() + event["dur"].get<double>();
  }
  CHECK((counts["attention"] == 3 && counts["attention backward"] == 3 && counts["optimizer"] == 3 &&
         counts["bytes"] > 50));
}

DEVICE_TEST("program: plan gives the peak of train with the same flags") {
  const TempFolder folder;
  Dice dice(28);
  std::string chats, documents;
  for (int i = 0; i < 150; ++i) {
    chats +=
        Json{{"prompt", wordy_text(dice.between(1, 14))}, {"completion", wordy_text(dice.between(1, 14))}}
            .dump() +
        "\n";
    documents += Json{{"text", wordy_text(dice.between(2, 60))}}.dump() + "\n";
  }
  folder.write("chats.jsonl", chats);
  folder.write("documents.jsonl", documents);
  const std::string common = detail::join(" --json --device ", device);
  for (const char* preset : {"tiny --layers 2 --width 64", "modern --depth 2", "speedrun --depth 2"}) {
    const std::string out(preset, std::strchr(preset, ' '));
    run_in(folder,
           detail::join(
               "train --data documents.jsonl --tokenizer bpe --vocab 280 --context 256 --steps 1 --preset ",
               preset, " --out ", out, common))
        .rows();
  }

  const char *count = std::getenv("FLASHTAPE_TEST_PLANS"), *seed = std::getenv("FLASHTAPE_TEST_SEED");
  dice = Dice(seed != nullptr ? std::atoi(seed) : 1);
  for (int trial = 0; trial < (count != nullptr ? std::atoi(count) : 20); ++trial) {
    const bool fine_tunes = trial % 4 != 0, on_chats = trial % 2 == 1;
    const std::string model = std::array{"tiny", "speedrun", "modern"}[trial % 3];
    std::string flags =
        fine_tunes ? " --init " + model + dice.pick({"", " --lora 2", " --lora 8 --lora-targets o down"})
                   : detail::join(" --preset ", model, model == "tiny" ? " --layers " : " --depth ",
                                  dice.between(1, 3));
    flags += on_chats ? detail::join(" --data chats.jsonl --chat-format ", dice.pick({"chatml", "plain"}))
                      : detail::join(" --data documents.jsonl", dice.pick({"", " --pack"}),
                                     dice.pick({"", " --context 32"}));
    flags += detail::join(dice.pick({"", " --batch 3", " --batch 2 --accumulate 3"}),
                          dice.pick({"", "", " --dropout 0.1"}), dice.pick({" --steps 6", " --epochs 0.3"}),
                          " --dtype ", dice.pick({"f32", "bf16"}), " --attention ",
                          dice.pick({"fused", "fused", "unfused"}), " --recompute ",
                          dice.pick({"none", "qkv", "block"}), common);
    const double planned = run_in(folder, "plan --budget 1KiB" + flags).rows().at(0)["peak_bytes"];
    const double measured =
        run_in(folder, detail::join("train --out run", trial, flags)).rows().back()["peak_bytes"];
    MESSAGE("planned / measured: ", planned / measured, " with", flags);
    CHECK(std::abs(planned / measured - 1) < 0.01);
  }
}

TEST_CASE("program: with data, bench step takes the step that train would") {
  const TempFolder folder;
  folder.write("a.txt", wordy_text(1000));
  const std::string flags = " --json --device cpu --data a.txt --layers 1 --width 32";
  const double trained = run_in(folder, "train --out run --steps 2" + flags).rows().back()["peak_bytes"];
  const double timed = run_in(folder, "bench step --repeats 0" + flags).rows().at(0)["peak_mib"];
  CHECK(timed * 0x1p20 == doctest::Approx(trained).epsilon(0.001));
}

TEST_CASE("program: plan --init needs only a config.json") {
  const TempFolder folder;
  export_model(folder / "whole", {Gpt({.layers = 1, .width = 32, .form = Form::llama})});
  folder.write("bare/config.json", bytes_of(folder / "whole/config.json"));
  for (const std::string flags : {"", " --lora 4"}) {
    const std::vector<Json> bare = run_in(folder, "plan --json --budget 9MiB --init bare" + flags).rows();
    CHECK(bare == run_in(folder, "plan --json --budget 9MiB --init whole" + flags).rows());
    CHECK(bare.at(0)["max_context"] > 0);
  }
  CHECK(run_in(folder, "bench step --init bare").failed(1, "there is no model.safetensors in"));
}
