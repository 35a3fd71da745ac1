// Training with FP8 products. tests/ops/fused_product_test.cpp checks the products themselves.
#include "train/small_run.h"

using namespace test;

TEST_CASE("FP8 takes the head and the layers that are wide enough, and says which") {
  const auto taken = [](int least_width, DType dtype) {
    const Gpt model({.layers = 2, .heads = 2, .width = 32, .context = 8, .vocab = 16, .hidden = 16},
                    Device::cpu, dtype);
    const Dataset data(std::vector<int32_t>(100, 3));
    Trainer trainer(shared(model), data, data, {.batch = 2, .fp8 = true, .fp8_width = least_width});
    trainer.step();
    return detail::describe_fp8(trainer.fp8_weights());
  };
  CHECK(taken(1024, DType::bf16) == "FP8 took the products with tokens.weight");
  CHECK(taken(32, DType::bf16) ==
        "FP8 took the products with attention_out.weight in 2 blocks, qkv.weight in 2 blocks, tokens.weight");
  CHECK_ERROR(taken(0, DType::f32), "FP8 needs a model in bf16");
}

TEST_CASE("program: a run with --fp8 stores the same tensors, and resumes with or without it") {
  const Workplace place;
  const std::string flags = "--data a.txt --tokenizer byte --dtype bf16 --steps 6 --out ";
  const auto stored = [&](const std::string& run) {
    return read_safetensors(place / (run + "/model.safetensors")).tensors;
  };
  const auto layout = [&](const std::string& run) {
    std::vector<std::string> lines;
    for (const auto& [name, x] : stored(run)) lines.push_back(detail::join(name, x.dtype(), x.shape()));
    return lines;
  };
  const auto weights = [&](const std::string& run) { return stored(run).at("tokens.weight").to_vector(); };
  CHECK(place.train(flags + "whole --fp8 --fp8-width 0").noted("qkv.weight"));
  CHECK(place.train(flags + "plain --fp8-width 0").noted("--fp8-width has no effect without --fp8"));
  CHECK(layout("whole") == layout("plain"));
  CHECK(weights("whole") != weights("plain"));

  for (const std::string run : {"kept", "dropped"})
    REQUIRE(place.train(flags + run + " --fp8 --fp8-width 0 --stop-at 3").code == 0);
  CHECK(place.run("train --resume --out kept").noted("FP8 took"));
  CHECK(weights("kept") == weights("whole"));
  CHECK(place.run("train --resume --no-fp8 --out dropped").code == 0);
  CHECK(weights("dropped") != weights("whole"));
}

// A weight is rounded once for all of a step's batches, which a replay must do again.
HOPPER_TEST("training in FP8 gives the same bits with the graph and without") {
  set_deterministic(true);
  memory::set_debug({});
  const Tokenizer tokenizer = Tokenizer::bytes();
  const Dataset data(tokenizer.encode(wordy_text(2000)));
  const auto weights = [&](bool graph) {
    random::seed(1);
    const Gpt model({.layers = 2,
                     .heads = 2,
                     .width = 64,
                     .context = 64,
                     .vocab = 256,
                     .form = Form::llama,
                     .hidden = 128},
                    Device::cuda, DType::bf16);
    train(model, data, data,
          {.steps = 8, .batch = 4, .accumulate = 2, .graph = graph, .fp8 = true, .fp8_width = 0});
    return model.parameters().flat().master.to_vector();
  };
  CHECK(weights(true) == weights(false));
  memory::set_debug(debug_options());
  set_deterministic(false);
}
