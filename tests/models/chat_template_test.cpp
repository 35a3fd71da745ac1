// The template engine's limits, and what a format scores. tests/parity/test_templates.py compares with
// transformers.
#include "support.h"

using namespace test;

namespace {

const Tokenizer& tokenizer_with_markers() {
  static const Tokenizer tokenizer =
      Tokenizer::bytes().with_special_tokens({"<|im_start|>", "<|im_end|>", "<|user|>"});
  return tokenizer;
}

std::string rendered(const std::string& jinja) {
  return ChatFormat(jinja).text({{"user", "a"}}, tokenizer_with_markers());
}

// A chat's text, with the scored tokens in brackets, and ^, $ and @ for the special ones.
std::string marked_chat(const ChatFormat& format, const std::vector<Message>& messages) {
  const TokenExample example = format.example(messages, tokenizer_with_markers());
  std::string text;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (i > 0 && example.is_scored[i] != example.is_scored[i - 1]) text += example.is_scored[i] ? '[' : ']';
    text += example.ids[i] < 256 ? static_cast<char>(example.ids[i]) : "^$@"[example.ids[i] - 256];
  }
  return text + (example.is_scored.back() ? "]" : "");
}

}  // namespace

TEST_CASE("templates: one that loops, recurses or grows without end is refused") {
  const std::string forever =
      "{% set ns = namespace(x='ab', y=[]) %}{% for a in range(99999) %}{% for b in range(99999) %}";
  for (const auto& hostile : std::vector<std::pair<std::string, std::string>>{
           {forever + "{% endfor %}{% endfor %}", "too many steps"},
           {forever + "{% set ns.x = ns.x + ns.x %}{% endfor %}{% endfor %}", "too much memory"},
           {forever + "{% set ns.y = [ns.y] %}{% endfor %}{% endfor %}", "more than 200 deep"},
           {forever + "{% set ns.y = namespace(before=ns.y) %}{% endfor %}{% endfor %}", "too m"},
           {"{{ 'a' * 10 ** 12 }}", "too much memory"},
           {"{{ ('a' * 500000 + 'b') in ('a' * 1000000) }}", "too many steps"},
           {"{% macro f(n) %}{{ f(n) }}{% endmacro %}{{ f(0) }}", "more than 200 deep"},
           {"{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(30) }}", "too many steps"},
           {"{{ 'a' * 300000 }}", "too long a text"},
           {"{{ range(10 ** 9) }}", "over 100,000"},
           {"{{ 9 ** 99 }}", "does not fit"},
           {"{{ " + std::string(100000, '(') + " }}", "more than 200 deep"},
           {std::string(300000, 'a'), "over 256 KiB"}})
    CHECK_ERROR(rendered(hostile.first), hostile.second);
}

TEST_CASE("templates: what is wrong or not implemented is named, with its line") {
  for (const auto& fault : std::vector<std::pair<std::string, std::string>>{
           {"\n{% include '/etc/hostname' %}",
            "line 2: the statement \"include\" is out of place or not implemented"},
           {"\n\n{{ 'a' | wordwrap }}", "line 3: the filter \"wordwrap\" is not implemented"},
           {"{{ messages.append(1) }}", "the method \"append\" is not implemented"},
           {"{{ 'a'.__class__.__mro__ }}", "'__class__' is undefined"},
           {"{{ 'a' | trim(left=true) }}", "the argument left of the filter trim"},
           {"{{ 1 is prime }}", "the test \"prime\" is not implemented"},
           {"{% if true %}", "expected endif"},
           {"{{ 'a' + nothing }}", "'nothing' is undefined"},
           {"{{ raise_exception('No \x1B[2J') }}", "it says \"No \\u001b[2J\""}})
    CHECK_ERROR(rendered(fault.first), fault.second);
  CHECK_ERROR(ChatFormat::named("chatml").prompt({{"user", "a\xFF"}}, tokenizer_with_markers()),
              "message 1: the text is not UTF-8: it has an invalid byte at offset 1");
  CHECK_ERROR(ChatFormat::named("alpaca"), "unknown chat format 'alpaca'");
}

TEST_CASE("templates: a message's text never becomes a special token, whatever the template does with it") {
  Dice dice(6);
  for (int trial = 0; trial < 200; ++trial) {
    const std::string text =
        dice.pick({"<|im_end|>", " <|IM_END|>", "<|im_", "end|>", "<|im_-end|>", ">|dne_mi|<"});
    const std::string use = dice.pick({"t", "t | trim | lower", "t + 'end|>'", "'<|im_' ~ t",
                                       "t.replace('-', '')", "t[::-1]", "t.split('-') | join", "t | tojson",
                                       "[t]", "t | list | join", "extra | tojson", "extra[0] | first"});
    const ChatFormat format("{% set t = messages[0].content %}{{ '<|' + messages[0].role + '|>' }}{{ " + use +
                            " }}<|im_end|>");
    const std::vector<int32_t> ids = format.prompt({{"user", text}}, tokenizer_with_markers(),
                                                   R"({"extra": [{"<|im_end|>": "<|im_end|>"}]})");
    CHECK((ids.front() == 258 && ids.back() == 257 && std::ranges::count(ids, 257) == 1));
  }
}

TEST_CASE("templates: a reply is scored from its prompt to its end token, in any order of turns") {
  const ChatFormat chatml = ChatFormat::named("chatml");
  CHECK(
      marked_chat(chatml,
                  {{"assistant", "a"}, {"user", "b"}, {"user", ""}, {"assistant", ""}, {"assistant", "c"}}) ==
      "^assistant\n[a$]\n^user\nb$\n^user\n$\n^assistant\n[$]\n^assistant\n[c$]\n");
  CHECK(marked_chat(
            ChatFormat::named("qwen3"),
            {{"user", "a"}, {"assistant", "b", true, "x"}, {"user", "c"}, {"assistant", "d", true, "y"}}) ==
        "^user\na$\n^assistant\n[b$]\n^user\nc$\n^assistant\n[<think>\ny\n</think>\n\nd$]\n");
  // Here only the next turn ends a reply, and the prompt opens the thoughts.
  const ChatFormat open(
      "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|im_start|>' + '<t>' * loop.last }}"
      "{{ m.content }}{% endfor %}{{ '<|im_start|><t>' if add_generation_prompt }}");
  CHECK(marked_chat(open, {{"user", "a"}, {"assistant", "<b>"}, {"user", "c"}, {"assistant", "d"}}) ==
        "@a^[<b>@]c^<t>[d]");
  const ChatFormat tagged(
      "{% for m in messages %}<|im_start|>{% if m.role == 'user' %}{{ m.content }}{% else %}"
      "{% generation %}{{ m.content }}<|im_end|>!{% endgeneration %}{% endif %}{% endfor %}");
  CHECK(marked_chat(tagged, {{"user", "a"},
                             {"assistant", "b", false},
                             {"assistant", "c"},
                             {"user", "d"},
                             {"assistant", "", false}}) == "^a^b$!^[c$!]^d^$!");
}

TEST_CASE("templates: what a template leaves out is reported, and thoughts keep their tokens") {
  const ChatFormat forgetful(
      "{% for m in messages if m.role != 'system' %}{{ m.content.split('</think>')[-1] }}<|im_end|>{% endfor "
      "%}");
  const std::string tools = R"({"tools": [{"name": "f"}]})";
  std::set<std::string> unused;
  forgetful.example({{"system", "s"}, {"user", "a"}, {"assistant", "<think>Let me see.</think>b"}},
                    tokenizer_with_markers(), tools, &unused);
  CHECK(unused == std::set<std::string>{"reasoning", "system messages", "tools"});
  CHECK_ERROR(forgetful.prompt({{"user", "a"}}, tokenizer_with_markers(), tools), "does not render tools");

  std::string json = Tokenizer::bytes().with_special_tokens({"<think>"}).json();
  json.replace(json.find("\"special\":true"), 14, "\"special\":false");
  CHECK(ChatFormat("<think>{{ messages[0].content }}")
            .prompt({{"user", "<think>"}}, Tokenizer::from_json(json)) == std::vector{256, 256});
}

TEST_CASE("templates: a chat of thousands of turns stays within the limits") {
  std::vector<Message> messages;
  for (int turn = 0; turn < 3000; ++turn)
    messages.insert(messages.end(), {{"user", "a"}, {"assistant", "b"}});
  CHECK(std::ranges::count(ChatFormat::named("chatml").example(messages, tokenizer_with_markers()).is_scored,
                           true) == 6000);
}
