// Answering files of prompts, rewards, DPO and GRPO.
#include "flashtape/train/tasks/chat_examples.h"
#include "train/ranks.h"
#include "train/small_run.h"

using namespace test;

namespace {

// A small base model, with 40 rows in pairs.jsonl and in prompts.jsonl.
struct FeedbackWorkplace : ChatWorkplace {
  static constexpr const char* kGrpo = "--data prompts.jsonl --reward 'regex:[a-m]' --tokens 3 --group 4 ";

  explicit FeedbackWorkplace(Device device = Device::cpu)
      : start(detail::join("train --init base --deterministic --json --log-every 1 --lr 1e-2 --device ",
                           device, " ")) {
    std::string pairs, prompts;
    for (int i = 0; i < 40; ++i) {
      const std::string prompt = "query " + std::to_string(i * i);
      pairs += Json{{"prompt", prompt}, {"chosen", "yes"}, {"rejected", std::string(1 + i % 5, 'n')}}.dump() +
               "\n";
      prompts += Json{{"prompt", prompt}, {"number", i}}.dump() + "\n";
    }
    write("pairs.jsonl", pairs);
    write("prompts.jsonl", prompts);
  }

  Outcome learn(const std::string& flags, const std::string& launcher = "") const {
    return run(start + flags, launcher);
  }
  std::string tensors_of(const std::string& folder) const {
    const std::string file = bytes(folder + "/model.safetensors");
    return file.substr(8 + *reinterpret_cast<const uint64_t*>(file.data()));
  }
  // A reward program, which runs `body` for each line, and counts them in $n.
  std::string program(const std::string& body) const {
    write("score.sh", "n=0; while read -r line; do n=$((n + 1)); " + body + "; done");
    return " --reward 'command:sh score.sh' ";
  }

  std::string start;
};

constexpr const char* kAnswer = "generate --model base --device cpu --tokens 4 --json ";

}  // namespace

DEVICE_TEST("DPO and GRPO learn, resume bit for bit, and leave a model like any other") {
  const FeedbackWorkplace place(device);
  for (const std::string method : {"--data pairs.jsonl ", FeedbackWorkplace::kGrpo}) {
    for (const std::string weights : {"", "--lora 4 "}) {
      const std::string flags = method + weights + "--batch 4 --accumulate 2 --steps 120 --overwrite ";
      CAPTURE(flags);
      const std::vector<Json> rows = place.learn(flags + "--out whole").rows();
      if (method == FeedbackWorkplace::kGrpo) {
        const auto reward_from = [&](int first) {
          double total = 0;
          for (int step = first; step < first + 20; ++step) total += rows[step]["reward"].get<double>();
          return total / 20;
        };
        // An adapter cannot change the random head, which gives no letter much probability.
        if (weights.empty()) CHECK(reward_from(101) > reward_from(1) + 0.3);
        CHECK(rows[120]["sampler_gap"] < (device == Device::cpu ? 1e-5 : 0.05));
        CHECK(rows[120]["val_loss"] == -rows[120]["val_reward"].get<double>());
      } else {
        CHECK(rows[0]["val_loss"].get<double>() == doctest::Approx(std::log(2)).epsilon(0.01));
        CHECK((rows[120]["val_accuracy"] == 1 && rows[120]["accuracy"] == 1 && rows[120]["margin"] > 0.05));
      }
      place.learn(flags + "--out cut --stop-at 11").rows();
      place.run("train --resume --out cut --json").rows();
      CHECK(place.tensors_of("cut") == place.tensors_of("whole"));
      CHECK(place.run("export --model cut --format hf --out hf --overwrite").code == 0);
      CHECK(place.run("chat --model cut --prompt query --tokens 2").code == 0);

      const Json plan = place
                            .run(detail::join("plan --init base --json --attention fused --recompute none "
                                              "--batch 4 --accumulate 2 --device ",
                                              device, " ", method, weights))
                            .rows()[0];
      CHECK(plan["peak_bytes"].get<double>() ==
            doctest::Approx(rows[119]["peak_bytes"].get<double>()).epsilon(0.25));
    }
  }
}

TEST_CASE("DPO's reference is the model that the run started from, adapter and new tokens included") {
  const FeedbackWorkplace place;
  place.tune_run("tuned", "--lr 0.05");
  for (const std::string flags :
       {"--init tuned --lora 2", "--init tuned", "--init base --chat-format chatml"}) {
    CAPTURE(flags);
    const std::string train =
        "train --device cpu --json --data pairs.jsonl --lr 1e-2 --steps 4 --overwrite " + flags;
    CHECK(std::abs(place.run(train + " --out whole").rows()[0]["val_margin"].get<double>()) < 1e-5);
    place.run(train + " --out cut --stop-at 2").rows();
    place.run("train --resume --out cut --json").rows();
    CHECK(place.tensors_of("cut") == place.tensors_of("whole"));
  }
  CHECK(place.run("train --data pairs.jsonl --init whole --out whole --overwrite")
            .failed(1, "it would replace that model"));
  place.learn("--data pairs.jsonl --lora 2 --out adapter --stop-at 1").rows();
  place.save_base(2);
  CHECK(place.run("train --resume --out cut --steps 6")
            .failed(1, "that model has changed since the run began"));
  CHECK(place.run("train --resume --out adapter --stop-at 2").code == 0);
}

TEST_CASE("two ranks learn from preferences and rewards as one does" * doctest::skip(!has_mpi())) {
  const FeedbackWorkplace place;
  for (const std::string method : {"--data pairs.jsonl ", FeedbackWorkplace::kGrpo}) {
    const std::string flags = method + "--batch 3 --accumulate 2 --steps 4 --overwrite --out run";
    const std::vector<Json> one = place.learn(flags).rows(), two = place.learn(flags, on_ranks(2)).rows();
    for (const char* key :
         {"train_loss", "val_loss", "gradient_norm", one[4].contains("reward") ? "val_reward" : "val_margin"})
      CHECK(two[4][key].get<double>() == doctest::Approx(one[4][key].get<double>()).epsilon(1e-3));
  }
}

TEST_CASE("pairs give the same tokens in each of the ways that people write them") {
  const TempFolder folder;
  const Tokenizer tokenizer = Tokenizer::bytes().with_special_tokens({"<|im_start|>", "<|im_end|>"});
  const auto read = [&](const std::string& row) {
    const Corpus corpus({folder.write("a.jsonl", row + "\n")}, {});
    REQUIRE(detail::has_pairs(corpus, {}));
    const detail::ChatRow pair = detail::ChatExamples(
                                     corpus, {}, ChatFormat::named("chatml"), tokenizer,
                                     [](const std::string&) {}, detail::RowKind::pairs)
                                     .take_rows()
                                     .at(0);
    return std::tuple(pair.example.ids, pair.example.is_scored, pair.rejected.ids, pair.rejected.is_scored);
  };
  const Json user{{"role", "user"}, {"content", "Q"}}, good{{"role", "assistant"}, {"content", "A"}},
      bad{{"role", "assistant"}, {"content", "B"}};
  const auto list = [](const auto&... messages) { return Json::array({messages...}); };
  const auto expected = read(R"({"prompt": "Q", "chosen": "A", "rejected": "B"})");
  CHECK(std::get<0>(expected) ==
        ChatFormat::named("chatml").example({{"user", "Q"}, {"assistant", "A"}}, tokenizer).ids);
  for (const Json& row : {Json{{"prompt", list(user)}, {"chosen", list(good)}, {"rejected", list(bad)}},
                          Json{{"chosen", list(user, good)}, {"rejected", list(user, bad)}},
                          Json{{"prompt", "Q"},
                               {"messages", list(user, good)},
                               {"chosen", list(user, good)},
                               {"rejected", list(user, bad)}},
                          Json{{"conversations", list(user)}, {"chosen", good}, {"rejected", bad}},
                          Json{{"question", "Q"}, {"answer", "C"}, {"chosen", "A"}, {"rejected", "B"}}})
    CHECK_MESSAGE(read(row.dump()) == expected, row.dump());
  const auto later =
      read(Json{{"chosen", list(user, bad, user, good)}, {"rejected", list(user, bad, user, bad)}}.dump());
  CHECK(std::ranges::count(std::get<1>(later), true) == 2);
  CHECK_ERROR(read(R"({"prompt": "Q", "chosen": "A"})"), "line 1: it lacks a 'chosen' or a 'rejected'");
  CHECK_ERROR(read(R"({"chosen": "Q A", "rejected": "Q B"})"), "it has no prompt for its 'chosen'");
  CHECK_ERROR(read(R"({"prompt": "Q", "chosen": "A", "rejected": "B"})"
                   "\n"
                   R"({"prompt": "Q", "completion": "A"})"),
              "line 2: it lacks a 'chosen'");
}

TEST_CASE("settings of DPO and GRPO are refused where they would do nothing") {
  const FeedbackWorkplace place;
  CHECK(place.learn("--data chats.jsonl --beta 0.2 --out run").failed(1, "--beta is for DPO"));
  CHECK(place.learn("--data pairs.jsonl --group 4 --out run").failed(1, "need --reward"));
  CHECK(place.learn("--data prompts.jsonl --reward 'regex:(' --out run")
            .failed(2, "missing closing parenthesis"));
  CHECK(place.learn("--data prompts.jsonl --reward exact --tokens 2 --out exact")
            .failed(1, "line 1: it has no reply"));
  CHECK(place.learn("--data prompts.jsonl --reward json --tokens 1 --steps 6 --out tied")
            .noted("has nothing to learn from"));
  CHECK(place.run("train --data prompts.jsonl --reward json --out run").failed(1, "name one with --init"));
  CHECK(!place.learn("--data pairs.jsonl --columns completion=chosen --steps 1 --out run")
             .rows()[1]
             .contains("margin"));
  CHECK(place.run("train --resume --out run --reward json --steps 2").failed(1, "cannot change its reward"));
}

TEST_CASE("the built-in rewards") {
  const auto score = [](const char* name, const char* text) {
    return make_reward(name)({.text = text, .reference = "4 2"});
  };
  CHECK((score("exact", " 4 2\n") == 1 && score("exact", "42") == 0 && score("exact", " ") == 0));
  CHECK((score("json", R"( {"a": [1]} )") == 1 && score("json", "{a: 1}") == 0 && score("json", "7") == 0));
  CHECK((score("regex:\\d\\b", "a 1 b") == 1 && score("regex:^\\w$", "é") == 1 &&
         score("regex:^b",
               "\xff"
               "b") == 0));
  CHECK_ERROR(make_reward("close"), "expected exact, json, regex:PATTERN or command:PROGRAM");
}

TEST_CASE("a reward program that fails stops the run with its cause, and the checkpoint stays") {
  const FeedbackWorkplace place;
  const std::string flags =
      "--data prompts.jsonl --tokens 2 --group 2 --batch 2 --checkpoint-every 2 --steps 9 --reward-timeout "
      "0.5 --overwrite --out run";
  for (const auto& [fault, message] :
       std::map<std::string, std::string>{{"exit 3", "exited with code 3"},
                                          {"kill -9 $$", "ended by signal 9"},
                                          {"sleep 60", "gave no line within 0.5 seconds"},
                                          {"echo good", R"(wrote "good\n", which is not one finite number)"},
                                          {"echo nan", "not one finite number"},
                                          {"printf '1\\n1\\n'", "belong on stderr"}}) {
    const Outcome outcome = place.learn(
        flags + place.program(detail::join("if [ $n = 20 ]; then ", fault, "; else echo $((n % 2)); fi")));
    CHECK_MESSAGE((outcome.failed(1, message) && outcome.failed(1, "cannot score the reply to")),
                  outcome.errors);
  }
  place.program("echo 1");
  const std::vector<Json> resumed =
      place.run("train --resume --json --out " + place / "run", "env -C /").rows();
  CHECK((resumed.front()["step"] == 3 && resumed.back()["step"] == 9));
  CHECK(place.learn(flags + " --reward command:score.sh").failed(1, "cannot start the reward program"));
}

TEST_CASE("from C++, a reward is a function") {
  const FeedbackWorkplace place;
  Settings settings;
  settings.init = place / "base", settings.out = place / "run", settings.data = {place / "prompts.jsonl"};
  settings.device = "cpu", settings.tokens = 2, settings.steps = 2;
  const Task task{
      .reward = [](const Answer& answer) { return Json::parse(answer.row)["number"].get<double>(); }};
  CHECK(Run(task, settings).train().last.metrics.at("val_reward") == (9 + 19 + 29 + 39) / 4);
  CHECK(
      place.run("train --resume --out run --steps 3").failed(1, "a function of the program that trained it"));
}

TEST_CASE("generate answers rows in order, scores them, and draws alike in any order") {
  const FeedbackWorkplace place;
  const std::vector<Json> greedy = place.run(kAnswer + std::string("--data prompts.jsonl")).rows();
  REQUIRE(greedy.size() == 41);
  CHECK((greedy[40]["exact_match"].is_null() && greedy[40]["reward"].is_null() &&
         greedy[7]["finish"] == "length"));
  std::string rows, reversed;
  for (int i = 0; i < 40; ++i) {
    CHECK(greedy[i]["row"] == i + 1);
    const std::string row =
        Json{{"prompt", "query " + std::to_string(i * i)}, {"answer", i < 10 ? greedy[i]["text"] : "wrong"}}
            .dump() +
        "\n";
    rows += row, reversed.insert(0, row);
  }
  place.write("a.jsonl", rows), place.write("b.jsonl", reversed);
  const Json summary =
      place.run(kAnswer + std::string("--data a.jsonl --reward exact --out replies.jsonl")).rows().at(0);
  CHECK((summary["exact_match"] == 0.25 && summary["reward"] == 0.25 &&
         json_lines(place.bytes("replies.jsonl"))[9]["reward"] == 1));
  CHECK(place.run(kAnswer + std::string("--data a.jsonl --out replies.jsonl")).failed(1, "is already there"));
  CHECK(place.run(kAnswer + std::string("--data a.jsonl --out a.jsonl --overwrite")).code == 1);

  place.write("c.jsonl", Json{{"messages", {{{"role", "user"}, {"content", "Q"}}}}, {"answer", 4}}.dump());
  place.tune_run("tuned", "--steps 1");
  CHECK(place.run("generate --model tuned --tokens 2 --json --data c.jsonl").rows().back()["exact_match"] ==
        0);
  place.write("d.csv", "question,answer\n,4\n");
  CHECK(place.run("generate --model tuned --data d.csv").failed(1, "line 2: its prompt is empty"));

  const std::string sample = kAnswer + std::string("--samples 2 --seed 1 --data ");
  const std::vector<Json> a = place.run(sample + "a.jsonl").rows(),
                          b = place.run(sample + "b.jsonl --batch 3").rows();
  for (int i = 0; i < 80; ++i)
    CHECK((a[i]["ids"] == b[78 - i / 2 * 2 + i % 2]["ids"] && a[i]["ids"] != a[i ^ 1]["ids"]));
}

TEST_CASE("generate keeps its finished replies when it is interrupted, or when a reward fails") {
  const FeedbackWorkplace place;
  const std::string flags =
      kAnswer + std::string("--data prompts.jsonl --batch 4 --out replies.jsonl --overwrite");
  const Outcome stopped = place.run(flags + place.program("[ $n = 6 ] && kill -INT $PPID; echo 1"));
  const std::vector<Json> written = json_lines(place.bytes("replies.jsonl"));
  CHECK((stopped.code == 130 && json_lines(stopped.out)[0]["reward"] == 1 && written.size() == 8));
  CHECK((written[5]["reward"] == 1 && written[6]["reward"].is_null()));
  CHECK(place.run(flags + place.program("[ $n = 10 ] && exit; echo 1"))
            .failed(1, "line 10: the reward program"));
  const std::vector<Json> kept = json_lines(place.bytes("replies.jsonl"));
  CHECK((kept.size() == 12 && kept[8]["reward"] == 1 && kept[9]["reward"].is_null()));
}
