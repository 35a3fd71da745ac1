#include "ops/attention_check.h"
#include "train/small_run.h"

using namespace test;

namespace {

const char* const kTrain = "train --data a.txt --out run --layers 1 --width 32 --context 16 ";

}  // namespace

DEVICE_TEST("program: train, eval and sample agree with one another") {
  const TempFolder folder;
  const std::string text = wordy_text(2000);
  folder.write("a.txt", text);
  const std::string flags = " --json --device " + std::string(name_of(device));
  const auto rows =
      run_in(folder, kTrain + ("--steps 60 --lr 1e-2 --warmup 5 --eval-every 30" + flags)).rows();
  const Json& summary = rows.back();
  CHECK(summary["step"] == 60);
  CHECK(summary["val_loss"].get<double>() < rows[0]["train_loss"].get<double>() / 2);
  CHECK((summary["tokens_per_s"] > 0 && summary["peak_bytes"] > 0 && holds_model(folder / "run/best")));

  const Tokenizer tokenizer = Tokenizer::characters(text);
  const auto ids = tokenizer.encode(text);
  folder.write("held_out.txt", tokenizer.decode({ids.begin() + std::ssize(ids) * 9 / 10, ids.end()}));
  const Json evaluated = run_in(folder, "eval --model run --data held_out.txt" + flags).rows().at(0);
  CHECK(evaluated["loss"].get<double>() == doctest::Approx(summary["val_loss"].get<double>()).epsilon(1e-3));

  const Json sampled =
      run_in(folder, "sample --model run --prompt fla --tokens 40 --temperature 0" + flags).rows().at(0);
  CHECK(sampled["ids"].size() == 40);
  CHECK(sampled["text"].get<std::string>().starts_with("sh "));
}

TEST_CASE("program: errors name their cause, and lose nothing") {
  const TempFolder folder;
  folder.write("a.txt", wordy_text(500));
  folder.write("short.txt", std::string(640, 'a'));
  const std::string train = kTrain + std::string("--device cpu --steps 1");
  CHECK(run_in(folder, train).code == 0);
  const std::string saved = bytes_of(folder / "run/model.safetensors");
  CHECK(run_in(folder, train).failed(1, "already holds a model"));
  CHECK(run_in(folder, train + " --overwrite --seed 1 --memory-limit 100KiB")
            .failed(1, "out of memory on cpu"));
  CHECK(run_in(folder, train + " --overwrite --seed 1", "trap '' XFSZ; ulimit -f 8;")
            .failed(1, "File too large"));
  CHECK(bytes_of(folder / "run/model.safetensors") == saved);
  CHECK(run_in(folder, "train --data short.txt --out b").failed(1, "a context of 64 needs 641"));
  CHECK(run_in(folder, "train --data missing.txt --out b").failed(1, "missing.txt: No such file"));
  CHECK(run_in(folder, "sample --model run --prompt Z").failed(1, "'Z' (U+005A)"));
  CHECK(run_in(folder, "compare --attention magic").failed(2, "unknown attention backend 'magic'"));
  CHECK(run_in(folder, "train --out b").failed(2, "--data is required"));
  CHECK(run_in(folder, "").failed(2, "Usage"));
}

TEST_CASE("program: text goes to a token file, to a model, and out to Hugging Face's format") {
  const TempFolder folder;
  folder.write("a.txt", wordy_text(3000));
  CHECK(run_in(folder, "tokenize --tokenizer bpe --vocab 270 --data a.txt --out a.bin").code == 0);
  const auto ids =
      run_in(folder, "tokenize --tokenizer a.tokenizer.json --data a.txt --json").rows().at(0)["ids"];
  CHECK(TokenFile(folder / "a.bin", 270).size() == ids.size() + 1);
  folder.write("c.json", R"({"data": "a.bin", "form": "llama", "kv_heads": 2, "layers": 1, "steps": 9})");
  CHECK(run_in(folder, "train --config c.json --out run --steps 3 --pack --json").rows().back()["step"] == 3);
  CHECK(run_in(folder, "tokenize --tokenizer byte --data a.txt --out a.bin").failed(1, "pass --overwrite"));
  CHECK(run_in(folder, "tokenize --tokenizer byte --data a.txt --out b.bin").code == 0);
  CHECK(run_in(folder, "eval --model run --data b.bin").failed(1, "made with another tokenizer"));
  CHECK(run_in(folder, "export --model run --out hf").code == 0);
  CHECK(run_in(folder, "train --data a.txt --out hf --overwrite").failed(1, "is a Hugging Face folder"));
  CHECK(run_in(folder, "export --model run --out hf").failed(1, "pass --overwrite"));
  CHECK(run_in(folder, "export --model hf --out run --overwrite").failed(1, "an export would destroy"));
  const std::string sample =
      "sample --prompt flash --prompt tape --samples 2 --tokens 9 --top-k 5 --seed 0 --json --model ";
  CHECK(run_in(folder, sample + "hf").rows().size() == 4);
  CHECK(run_in(folder, sample + "hf").out == run_in(folder, sample + "run").out);
  CHECK(run_in(folder, "train --init hf --data a.txt --out tuned --steps 1").code == 0);
  CHECK(run_in(folder, "train --init hf --data a.txt --out wider --width 256").failed(1, "has width 128"));
}

TEST_CASE("program: sample takes a prompt file and stop strings, and says its rate") {
  const Workplace place;
  place.train_run("run");
  place.write("prompt.txt", "\uFEFFflash tape ");
  const std::string sample = "sample --model run --tokens 60 --min-p 0.05 --repetition-penalty 1.2 --seed 0 ";
  const Outcome whole = place.run(sample + "--json --prompt 'flash tape '");
  CHECK(whole.noted("60 tokens in "));
  CHECK(place.run(sample + "--json --prompt-file prompt.txt").out == whole.out);
  const std::string text = whole.rows().at(0)["text"], stop = text.substr(30, 2),
                    start = text.substr(0, text.find(stop));
  CHECK(place.run(sample + "--prompt-file prompt.txt --stop '" + stop + "'").out ==
        "flash tape " + start + "\n");
  CHECK(place.run(sample + "--prompt-file absent.txt").failed(1, "cannot read absent.txt"));
  CHECK(place.run(sample + "--stop ''").failed(1, "a stop string is empty"));
  const Json timed =
      place.run("bench generate --model run --tokens 4 --batch 3 --repeats 1 --json").rows().at(0);
  CHECK((timed["batch"] == 3 && timed["tokens_per_s"] > 0 && timed["resident_mib"] > timed["weights_mib"]));
}

TEST_CASE("program: export takes a format and a type of weights, and replaces nothing unasked") {
  const Workplace place;
  place.train_run("run");
  const std::string to_gguf = "export --model run --format gguf --out new/a.gguf ";
  CHECK(place.run(to_gguf + "--weights q8_0").noted("matrices are in f16"));
  const std::string written = place.bytes("new/a.gguf");
  CHECK(written.starts_with("GGUF"));
  CHECK(place.run(to_gguf).failed(1, "pass --overwrite"));
  CHECK(place.run(to_gguf + "--overwrite", "ulimit -f 8;").failed(1, "File too large"));
  CHECK(place.snapshot("new") == Snapshot{{"a.gguf", written}});
  CHECK(place.run("export --model run --format gguf --out run").failed(1, "must end in .gguf"));
  CHECK(place.run("export --model run --weights q8_0 --out hf").failed(1, "add --format gguf"));
  CHECK(place.run("export --model run --weights f16 --out hf").code == 0);
  CHECK(SafetensorsFile(place / "hf/model.safetensors").entries().begin()->second.dtype == DType::f16);

  CHECK(place.run("export --model hf --weights bf16 --out hf --overwrite").failed(1, "that it is made from"));
  CHECK(place.run("export --model run --out b.gguf").failed(1, "is named as a GGUF file"));
  std::filesystem::remove(place / "hf/config.json");
  CHECK(place.run("sample --model hf").failed(1, "has no config.json beside it"));

  const SavedModel huge = load_model(place / "run");
  huge.model.parameters().entry("block0.qkv.weight").master.fill(1e5);
  CHECK_ERROR(export_model(place / "huge", huge, DType::f16), "too large for f16");
  CHECK(!place.has("huge"));
}

DEVICE_TEST("program: compare shows linear against quadratic growth, and running out of memory as a row") {
  const TempFolder folder;
  const auto rows = run_in(folder,
                           "compare --context 128 256 2048 --layers 1 --width 32 --dtype f32 --memory-limit "
                           "64MiB --json --device " +
                               std::string(name_of(device)))
                        .rows();
  REQUIRE(rows.size() == 6);
  const auto saved = [&](int row) { return rows[row]["attention_saved_bytes"].get<int64_t>(); };
  CHECK((saved(2) == 2 * saved(0) && saved(4) == 16 * saved(0) && saved(3) == 4 * saved(1)));
  CHECK(rows[0]["loss"].get<double>() == doctest::Approx(rows[1]["loss"].get<double>()));
  CHECK((rows[5]["attention"] == "unfused" && rows[5]["status"] == "out_of_memory"));
}

DEVICE_TEST(
    "program: under each sample pattern, compare's backends agree and the fused one's memory is linear") {
  const TempFolder folder;
  std::set<double> losses;
  for (const std::string& name : sample_pattern_names()) {
    const auto rows =
        run_in(folder,
               detail::join("compare --context 256 512 --layers 1 --width 32 --dtype f32 --json --device ",
                            device, " --pattern ", name))
            .rows();
    REQUIRE(rows.size() == 4);
    CHECK(rows[2]["attention_saved_bytes"] == 2 * rows[0]["attention_saved_bytes"].get<int64_t>());
    CHECK(rows[3]["gradient_difference"] < 1e-4 * rows[3]["largest_gradient"].get<double>());
    losses.insert(rows[2]["loss"].get<double>());
  }
  CHECK(losses.size() == sample_pattern_names().size());
}

TEST_CASE("program: attend gives the library's result") {
  const TempFolder folder;
  const auto in = AttentionInputs::draw({1, 9, 2, 5}, 6, 1, DType::f32, Device::cpu);
  write_safetensors(folder / "in", {{{"q", in.q}, {"k", in.k}, {"v", in.v}, {"do", in.d_o}}});
  for (const Causal causal : {Causal::bottom_right, Causal::top_left}) {
    const std::string flag = causal == Causal::top_left ? "--causal top-left" : "--causal";
    const Json row =
        run_in(folder, "attend in out " + flag + " --scale 0.5 --window 4 -1 --device cpu --json")
            .rows()
            .at(0);
    CHECK((row["backend"] == "tiled" && row["saved_bytes"] == 2 * 2 * 9 * 4));
    const auto out = read_safetensors(folder / "out").tensors;
    const auto expected = run_attention(in, {.causal = causal, .scale = 0.5, .window = {4, -1}});
    for (int i = 0; const char* name : {"o", "dq", "dk", "dv"})
      CHECK(largest_difference(out.at(name), expected[i++]) == 0);
    CHECK(out.at("m").shape() == Shape{1, 2, 9});
  }
  write_safetensors(folder / "in", {{{"q", in.q}, {"k", in.k}}});
  CHECK(run_in(folder, "attend in out").failed(1, "no tensor 'v'"));
}

TEST_CASE("program: bench attention takes q, k and v from a file") {
  const TempFolder folder;
  const auto in = AttentionInputs::draw({3, 9, 2, 5}, 9, 1, DType::bf16, Device::cpu);
  const auto bench = [&](const std::map<std::string, Tensor>& tensors) {
    write_safetensors(folder / "in", {tensors});
    return run_in(folder, "bench attention --in in --mask padding --device cpu --json");
  };
  const Json row = bench({{"q", in.q}, {"k", in.k}, {"v", in.v}}).rows().at(0);
  CHECK((row["batch"] == 3 && row["seq"] == 9 && row["heads"] == 2 && row["dim"] == 5 && row["bwd_ms"] > 0));
  CHECK(bench({{"q", in.q}, {"k", in.k}}).failed(1, "no tensor 'v'"));
  CHECK(bench({{"q", in.q}, {"k", in.k.slice(1, 0, 4)}, {"v", in.v}}).failed(1, "with the same T, but k is"));
}

TEST_CASE("program: the demo and the benchmarks run") {
  const TempFolder folder;
  const auto demo = run_in(folder, "demo --steps 2 --device cpu --json").rows();
  CHECK(demo.at(1)["attention_saved_bytes"].get<int64_t>() ==
        64 * demo.at(0)["attention_saved_bytes"].get<int64_t>());
  CHECK(run_in(folder, "bench step --preset tiny --layers 1 --repeats 1 --json").rows().at(0)["step_ms"] > 0);
  CHECK(
      run_in(folder, "bench decode --cache 1MiB --batch 2 --dim 8 --page-size 16 --json").rows().at(0)["ms"] >
      0);
  CHECK(run_in(folder, "bench attention --seq 32 --dim 8 --batch 1 --heads 2 --packed 3 20 --alibi --json")
            .rows()
            .at(1)["bwd_tflops"] > 0);
}
