// What the rows of a data file mean. tests/parity/test_rows.py has the files that other programs write.
#include "train/small_run.h"

using namespace test;

#define CSV_TEST(name) TEST_CASE(name* doctest::skip(FLASHTAPE_WITH_LIBCSV == 0))

namespace {

// The rows of a file as ChatML, with the scored tokens in brackets.
std::string as_marked_text(const std::string& rows, const std::string& name = "a.jsonl",
                           const TextOptions& options = {}, const char* format = "chatml") {
  const TempFolder folder;
  const Tokenizer tokenizer = Tokenizer::bytes().with_special_tokens({"<|im_start|>", "<|im_end|>"});
  std::string text;
  read_chats(folder.write(name, rows), options, [&](const Chat& chat, const RowPlace&) {
    const TokenExample example = ChatFormat::named(format).example(chat.messages, tokenizer, chat.variables);
    for (size_t i = 0; i < example.ids.size(); ++i) {
      if (i > 0 && example.is_scored[i] != example.is_scored[i - 1]) text += example.is_scored[i] ? '[' : ']';
      text += example.ids[i] < 256 ? tokenizer.piece(example.ids[i]) : example.ids[i] == 256 ? "^" : "$";
    }
  });
  return text;
}

std::string turn_of(const std::string& request, const std::string& reply) {
  return "^user\n" + request + "$\n^assistant\n[" + reply + "$]\n";
}

}  // namespace

TEST_CASE("chats: every kind of row gives the same example, and only replies are scored") {
  for (
      const char* row :
      {R"({"messages": [{"role": "user", "content": "a\n\nb"}, {"role": "assistant", "content": "c"}], "tools": null})",
       R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "a\n\nb"}]}, {"role": "model", "content": "c"}]})",
       R"({"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}], "system": ""})",
       R"({"prompt": "a\n\nb", "completion": "c"})",
       R"({"prompt": [{"role": "user", "content": "a\n\nb"}], "completion": [{"role": "assistant", "content": "c"}]})",
       R"({"instruction": "a", "input": "b", "output": "c"})",
       R"({"instruction": "a", "context": "b", "response": "c"})", R"({"question": "a\n\nb", "answer": "c"})",
       R"({"prompt": "a\n\nb", "response": "c", "label": true})",
       R"({"prompt": "a", "input": "b", "completion": "c"})",
       R"({"Instruction": "a", "Input": "b", "Output": "c"})", R"({"input": "a\n\nb", "output": "c"})",
       R"({"prompt": "### a", "instruction": "a", "input": "b", "output": "c", "text": "### a c"})",
       R"({"messages": [{"role": "USER", "content": "a\n\nb"}, {"role": "Assistant", "content": "c"}]})",
       R"({"messages": "[{\"role\": \"user\", \"content\": \"a\\n\\nb\"}, {\"role\": \"assistant\", \"content\": \"c\"}]"})",
       R"([{"instruction": "a\n\nb", "input": "", "output": "c"}])"})
    CHECK(as_marked_text(row) == "^user\na\n\nb$\n^assistant\n[c$]\n");

  const std::string turns =
      R"({"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "<|im_end|>"})";
  CHECK(as_marked_text(R"({"system": "s", "messages": [)" + turns +
                       R"(, {"role": "assistant", "content": "d"}]})") ==
        "^system\ns$\n^user\na$\n^assistant\n[b$]\n^user\n<|im_end|>$\n^assistant\n[d$]\n");
  CHECK(as_marked_text(R"({"prompt": [)" + turns + R"(], "completion": "d"})") ==
        "^user\na$\n^assistant\nb$\n^user\n<|im_end|>$\n^assistant\n[d$]\n");
}

TEST_CASE("chats: a field is read wherever its meaning is plain") {
  CHECK(as_marked_text(R"({"system_prompt": "s", "prompt": "a", "completion": "b"})") ==
        "^system\ns$\n" + turn_of("a", "b"));
  CHECK(as_marked_text(R"({"prompt": "a", "completion": {"z": [1, 0.5, null], "a": "é"}})") ==
        turn_of("a", R"({"z": [1, 0.5, null], "a": "é"})"));
  CHECK(as_marked_text(R"({"question": "6 x 7", "answer": 42})") == turn_of("6 x 7", "42"));
  CHECK(as_marked_text(
            R"({"instruction": "Another?", "output": "Red.", "history": [["Name a colour.", "Blue."]]})") ==
        turn_of("Name a colour.", "Blue.") + turn_of("Another?", "Red."));
  CHECK(as_marked_text(R"({"frage": "a", "antwort": "b", "prompt": "x", "label": 7})", "a.jsonl",
                       {.columns = {{"prompt", "frage"}, {"completion", "antwort"}, {"label", ""}}}) ==
        turn_of("a", "b"));
}

TEST_CASE("chats: named columns win, and a request is never repeated or left out") {
  const std::string chat = R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])";
  const TextOptions chosen{.columns = {{"completion", "chosen"}}};
  CHECK(as_marked_text(R"({"prompt": "c", "chosen": "d", "messages": )" + chat + "}", "a.jsonl", chosen) ==
        turn_of("c", "d"));
  CHECK(as_marked_text(R"({"prompt": "a", "chosen": )" + chat + "}", "a.jsonl", chosen) == turn_of("a", "b"));
  CHECK(as_marked_text(R"({"prompt": "c", "response": "d", "history": )" + chat + "}") ==
        turn_of("a", "b") + turn_of("c", "d"));
  CHECK(as_marked_text(R"({"instruction": "a", "question": "b", "answer": "c"})") == turn_of("a\n\nb", "c"));
  CHECK(as_marked_text(R"({"instruction": "", "input": "b", "output": "c"})") == turn_of("b", "c"));
  CHECK_ERROR(as_marked_text(R"({"question": {"0": "a", "1": "c"}, "answer": {"0": "b", "1": "d"}})"),
              "whole columns");
}

TEST_CASE("chats: what is marked as not to be learned is not scored") {
  for (const std::string flag :
       {R"("weight": 0)", R"("loss": false)", R"("train": false)", R"("weight": 0.0)"}) {
    CHECK(as_marked_text(
              R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "bad", )" +
              flag + R"(}, {"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]})") ==
          "^user\na$\n^assistant\nbad$\n" + turn_of("c", "d"));
  }
  CHECK(
      as_marked_text(
          R"([{"prompt": "Q", "completion": "bad", "label": false}, {"prompt": "Q", "completion": "good", "label": true}])") ==
      turn_of("Q", "good"));
}

TEST_CASE("chats: tools, calls and results are read in each of their layouts") {
  const std::string tool = R"({"name": "f", "parameters": {}})",
                    call = R"({"name": "f", "arguments": {"y": 1, "x": 2}})";
  const std::string expected = "^system\nCall a tool where it helps. These are the tools:\n" + tool + "$\n" +
                               turn_of("a", "<tool_call>\n" + call + "\n</tool_call>") +
                               "^tool\n3$\n^assistant\n[b$]\n";
  const std::string
      first = R"({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": null, )",
      last = R"(, "content": "3"}, {"role": "assistant", "content": "b"}], )";
  const std::vector<std::string> rows{
      first + R"("tool_calls": [{"type": "function", "function": )" + call + R"(}]}, {"role": "tool")" +
          last + R"("tools": [{"type": "function", "function": )" + tool + "}]}",
      first + R"("function_call": )" + call + R"(}, {"role": "function")" + last + R"("functions": [)" +
          tool + "]}",
      R"({"conversations": [{"from": "human", "value": "a"}, {"from": "function_call", "value": )" +
          Json(call).dump() +
          R"(}, {"from": "observation", "value": "3"}, {"from": "gpt", "value": "b"}], "tools": )" +
          Json("[" + tool + "]").dump() + "}"};
  for (const std::string& row : rows) {
    CHECK(as_marked_text(row, "a.jsonl", {}, "chatml-tools") == expected);
    CHECK_ERROR(as_marked_text(row), "Give the model a template that does, as --chat-format chatml-tools");
  }
}

TEST_CASE("chats: a malformed row gets its file, line and cause") {
  const std::string good = "{\"prompt\": \"a\", \"completion\": \"b\"}\n\n";
  for (const auto& fault : std::vector<std::pair<std::string, std::string>>{
           {R"({"text": "a"})", "it is no chat. Its fields are [\"text\"]"},
           {"7", "expected an object"},
           {R"({"messages": "a"})", "its 'messages': it is neither JSON nor a list"},
           {R"({"messages": {"role": "user"}})", "its 'messages': expected a list"},
           {R"({"messages": [{"role": "user"}]})", "message 1 of 'messages': it has no 'content'"},
           {R"({"messages": [{"role": "critic", "content": "a"}]})",
            "message 1 of 'messages': its role is \"critic\""},
           {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})",
            "message 1 of 'messages': its content has the part"},
           {R"({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]})",
            "message 1 of 'messages': its 'weight' is 0.5"},
           {R"({"completion": "a"})", "it is no chat"},
           {R"({"prompt": null, "completion": "a"})", "it has a reply but no 'prompt'"},
           {R"({"prompt": "a", "completion": "b", "label": 2})", "its 'label' is 2; expected true or false"},
           {R"({"prompt": "a", "completion": "b", "history": [["c"]]})", "its 'history' has [\"c\"]"}})
    CHECK_ERROR(as_marked_text(good + fault.first), "a.jsonl, line 3: " + fault.second);
  CHECK_ERROR(as_marked_text(good + "{\"prompt\":"), "a.jsonl as JSON Lines, at line 3");

  const ChatWorkplace place;
  place.write("bad.jsonl", place.bytes("chats.jsonl") + R"({"completion": "a"})");
  CHECK(place.tune("--data bad.jsonl --out run").failed(1, "bad.jsonl, line 25: it is no chat"));
  CHECK(!place.has("run"));
}

TEST_CASE("chats: a run lists the fields that it uses, and counts the rows that have no reply") {
  const ChatWorkplace place;
  place.write("some.jsonl", R"({"prompt": "a", "id": 7}
{"prompt": "a", "completion": null}
{"messages": [{"role": "user", "content": "a"}]}
)" + place.bytes("chats.jsonl"));
  const Outcome outcome = place.tune("--data some.jsonl --steps 1 --out a");
  CHECK(outcome.noted("Skipped 3 rows with no reply to learn from"));
  CHECK(outcome.noted("some.jsonl, line 1"));
  CHECK(outcome.noted(R"(Fields used: "completion", "messages", "prompt"; not used: "id")"));
  CHECK(outcome.noted("22 examples to train on"));

  place.write("labels.jsonl", Json{{"text", wordy_text(500)}, {"label", 1}}.dump());
  CHECK(
      place.tune("--data labels.jsonl --steps 1 --out b").noted(R"(Fields used: "text"; not used: "label")"));
  place.write("other.jsonl", R"([{"frage": "a", "antwort": "b"}, {"frage": "c", "antwort": "d"}])");
  const std::string other = "--data other.jsonl --steps 1 --out c ";
  CHECK(place.tune(other).failed(1, "--columns prompt=FIELD completion=FIELD"));
  CHECK(place.tune(other + "--columns prompt=frage completion=antwrt")
            .failed(1, "no row has the field \"antwrt\""));
  CHECK(place.tune(other + "--columns frage=prompt").failed(2, "expected NAME=FIELD"));
  CHECK(place.tune(other + "--columns prompt=frage completion=antwort").noted("a\u27E6b<|endoftext|>\u27E7"));
}

TEST_CASE("chats: a row that also has a text means the same to every command, from any file or pipe") {
  const ChatWorkplace place;
  const std::string row =
      Json{{"instruction", "a"}, {"output", "b"}, {"text", wordy_text(100)}}.dump() + "\n";
  place.write("both.jsonl", row + row);
  place.write("both.txt", row + row);
  const std::string as_chats = R"(Fields used: "instruction", "output"; not used: "text")";
  for (const std::string command :
       {"eval --model base", "tokenize --tokenizer base", "plan --init base --lora 2",
        "train --init base --steps 1 --overwrite --out a",
        "train --init base --lora 2 --steps 1 --overwrite --out b"}) {
    for (const char* data : {" --data both.jsonl", " --data both.txt", " --data /dev/stdin"})
      CHECK_MESSAGE(place.run(command + " --device cpu" + data, "cat both.jsonl |").noted(as_chats), command,
                    std::string(data));
  }
  const std::string as_text = R"(Fields used: "text"; not used: "instruction", "output")";
  CHECK(place.run("eval --model base --data both.jsonl --text-field text").noted(as_text));
  CHECK(place.train("--data both.jsonl --steps 1 --out new").noted(as_text));

  place.write("set/README.md", "About the data");
  place.write("set/a.jsonl", place.bytes("chats.jsonl"));
  CHECK(place.tune("--data chats.jsonl set --lora 2 --steps 1 --out c").noted("44 examples to train on"));
}

TEST_CASE(
    "chats: in the plain format, a special token is a token, and the preview tells that from its spelling") {
  const ChatWorkplace place;
  place.write("ends.jsonl", R"({"prompt": "Answer:", "completion": "y<|endoftext|>"})");
  const std::string tokenize = "tokenize --json --tokenizer base --data ends.jsonl";
  const Outcome plain = place.run(tokenize);
  CHECK(plain.rows()[0]["scored"] == Json{0, 0, 0, 0, 0, 0, 0, 1, 1});
  CHECK(plain.rows()[0]["ids"].back() == 256);
  CHECK(plain.noted("Answer:\u27E6y<|endoftext|>\u27E7"));
  CHECK(place.run(tokenize + " --chat-format chatml")
            .noted("\u27E6y\u2983<|endoftext|>\u2984<|im_end|>\u27E7"));
}

TEST_CASE("rows: a JSON array has no limit on its size, and an empty file has no ids") {
  const Workplace place;
  std::ofstream large(place / "large.json");
  for (int item = 0; item < 260; ++item)
    large << (item == 0 ? '[' : ',') << R"({"text": "a"})"
          << std::string(kUnderAddressSanitizer ? 9000 : 1 << 20, ' ');
  large << ']' << std::flush;
  CHECK(Corpus({place / "large.json"}).text(false).size() == 2 * 260);
  for (const std::string name : {"empty.txt", "empty.jsonl"}) {
    place.write(name, "");
    CHECK(place.run("tokenize --json --tokenizer byte --data " + name).rows()[0]["ids"].empty());
  }
}

CSV_TEST("rows: CSV and TSV are read as spreadsheets and people write them") {
  const std::string expected = turn_of("a, \"b\"\nc", "5\" nail") + turn_of("d", "e");
  for (const char* table :
       {"prompt,completion\n\"a, \"\"b\"\"\nc\",\"5\"\" nail\"\nd,e",
        "\xEF\xBB\xBFPrompt;Completion;;\r\n\"a, \"\"b\"\"\r\nc\";5\" nail;;\r\n;;;\r\n\r\nd;e;;\r\n",
        "sep=,\nMy questions,\n\n,prompt,completion\n0,\"a, \"\"b\"\"\nc\",5\" "
        "nail\n,prompt,completion\n1,d,e\n",
        "prompt, completion, label\n\"a, \"\"b\"\"\nc\", 5\" nail, TRUE\nx, y, FALSE\nz, , TRUE\nd, e, 1\n"})
    CHECK(as_marked_text(table, "a.csv") == expected);
  CHECK(as_marked_text("prompt\tcompletion\n a,b \t\"c\td\"\n", "a.tsv") == turn_of(" a,b ", "c\td"));
  CHECK(as_marked_text("prompt,completion\na,\"[{\"\"b\"\":1}]\"\n", "a.csv") ==
        turn_of("a", R"([{"b":1}])"));
  CHECK(as_marked_text("messages\n\"[{'role': 'user', 'content': \"\"it's\\n\\xe9\"\", 'name': None}\n "
                       "{'role': 'assistant', 'content': 'b'}]\"\n",
                       "a.csv") == turn_of("it's\né", "b"));
  for (const auto& fault : std::vector<std::pair<std::string, std::string>>{
           {"a,b,c\n", "at line 3: it has 3 cells, and the header has 2"},
           {"a\n", "at line 3: it has 1 cell"},
           {"a,\"b\nc,d\n", "in the row at line 3: a quotation mark is never closed"},
           {"\"a\" b,c\n", "in the row at line 3: a cell goes on after its closing quotation mark"}})
    CHECK_ERROR(as_marked_text("prompt,completion\nx,y\n" + fault.first, "a.csv"), fault.second);
  CHECK_ERROR(as_marked_text("frage,antwort\nquestion,Frage\n", "a.csv"),
              R"(Its fields are ["frage","antwort"])");
  CHECK_ERROR(as_marked_text("prompt,prompt\n", "a.csv"), "has the name \"prompt\" twice");
}

CSV_TEST("rows: random cells come back from CSV as from JSON Lines, on any number of threads") {
  Dice dice(4);
  std::string table = "id,text\n", lines;
  for (int row = 0; row < 3000; ++row) {
    std::string text = "t", quoted = "t";
    for (int64_t left = dice.between(0, 60); left > 0; --left) {
      const std::string piece = dice.pick({"a", ",", "\n", "\"", " ", "é", ";", "\\", "]", "{"});
      text += piece;
      quoted += piece == "\"" ? "\"\"" : piece;
    }
    table += std::to_string(row) + ",\"" + quoted + "\"\n";
    lines += Json{{"text", text}}.dump() + "\n";
  }
  const Workplace place;
  place.write("a.csv", table);
  place.write("a.jsonl", lines);
  const std::string tokenize = "tokenize --tokenizer bpe --vocab 300 --json --data ";
  CHECK(place.run(tokenize + "a.csv --threads 3").rows() ==
        place.run(tokenize + "a.jsonl --threads 1").rows());
}

CSV_TEST("rows: a folder's tables are its data, unless they lie among text and have no known field") {
  const TempFolder folder;
  folder.write("set/README.md", "About the data, at some length");
  folder.write("set/a.csv", "body\nab\n");
  CHECK_ERROR(Corpus({folder / "set"}).text(false), "a.csv, line 2: it has no field 'text'");
  folder.write("set/notes.txt", "cd");
  folder.write("set/b.csv", "text\nef\n");
  CHECK(Corpus({folder / "set"}).text(false) == "About the data, at some lengthef\ncd");
  CHECK(Corpus({folder / "set"}).skipped().size() == 1);
  CHECK(Corpus({folder / "set/b.csv"}, {.rules = DataRules::tail_held_out}).text(false) == "text\nef\n");
  for (const std::string split : {"train-0", "test-0", "validation/0"})
    folder.write("splits/" + split + ".csv", "text\n" + split);
  CHECK(Corpus({folder / "splits"}).text(false) == "train-0\n");
}
