// The chat templates that Flashtape can give a model. Each starts with a comment that names it.
#include <algorithm>

#include "flashtape/models/chat/chat_template.h"

namespace ft {
namespace {

using namespace detail;

constexpr std::string_view kLabelStart = "{#- Flashtape's chat format: ", kLabelEnd = " -#}";

// Ollama runs no Jinja. It recognises this template only if it is close to the usual text, letter by letter.
constexpr const char* kChatml =
    R"({% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }})"
    R"({% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %})";

constexpr const char* kChatmlWithTools = R"(
{%- if tools -%}
  {{- '<|im_start|>system\nCall a tool where it helps. These are the tools:' -}}
  {%- for tool in tools -%}{{- '\n' + (tool['function'] if 'function' in tool else tool) | tojson -}}{%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- '<|im_start|>' + message['role'] + '\n' + (message['content'] or '') -}}
  {%- for call in message['tool_calls'] or [] -%}
    {%- set function = call['function'] if 'function' in call else call -%}
    {%- set arguments = function['arguments'] | default({}) -%}
    {{- '\n' if message['content'] or not loop.first else '' -}}
    {{- '<tool_call>\n{"name": ' + function['name'] | tojson + ', "arguments": ' -}}
    {{- (arguments if arguments is string else arguments | tojson) + '}\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%})";

// The model sees only the thoughts of the last reply, and sees those even if there are none.
constexpr const char* kQwen3 = R"(
{%- for message in messages -%}
  {%- set text = message['content'] -%}
  {%- set thoughts = message['reasoning_content'] or '' -%}
  {%- if message['role'] == 'assistant' and '</think>' in text and not (thoughts and loop.last) -%}
    {%- set thoughts = text.split('</think>')[0].split('<think>')[-1] -%}
    {%- set text = text.split('</think>')[-1].lstrip('\n') -%}
  {%- endif -%}
  {%- if message['role'] == 'assistant' and loop.last -%}
    {%- set text = '<think>\n' + thoughts.strip('\n') + '\n</think>\n\n' + text.lstrip('\n') -%}
  {%- endif -%}
  {{- '<|im_start|>' + message['role'] + '\n' + text + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%})";

// From version 3.1 on, there is always a system message, and it starts with two dates.
constexpr const char* kLlama3 = R"(
{%- set dates = 'Cutting Knowledge Date: December 2023\nToday Date: ' + today + '\n\n' if today else '' -%}
{%- if dates and messages[0]['role'] != 'system' -%}
  {{- '<|start_header_id|>system<|end_header_id|>\n\n' + dates + '<|eot_id|>' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- '<|start_header_id|>' + message['role'] + '<|end_header_id|>\n\n' -}}
  {{- (dates if loop.first and message['role'] == 'system' else '') + message['content'] | trim + '<|eot_id|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' -}}{%- endif -%})";

constexpr const char* kZephyr = R"(
{%- for message in messages -%}{{- '<|' + message['role'] + '|>\n' + message['content'] + '</s>\n' -}}{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|assistant|>\n' -}}{%- endif -%})";

// For formats of two roles, in which a system message opens the first turn.
constexpr const char* kTwoRoles = R"(
{%- set opening = messages[0]['content'] + '\n\n' if messages[0]['role'] == 'system' else '' -%}
{%- for message in messages[1 if opening else 0:] -%}
  {%- if message['role'] not in around -%}{{- raise_exception('This format has no role ' + message['role']) -}}{%- endif -%}
  {{- around[message['role']][0] + (opening if loop.first else '') -}}
  {{- (message['content'] | trim if trims else message['content']) + around[message['role']][1] -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- before_reply -}}{%- endif -%})";

struct Named {
  std::string name, start_token;
  std::vector<std::string> other_tokens;
  const char* body;
  std::string settings{};  // Jinja's assignments, for a body that several formats share
};

const std::vector<Named>& named_formats() {
  static const std::vector<std::string> chatml{"<|im_start|>", "<|im_end|>"},
      llama3{"<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"};
  static const std::vector<Named> all{
      {"chatml", "", chatml, kChatml},
      {"chatml-tools", "", chatml, kChatmlWithTools},
      {"gemma",
       "<bos>",
       {"<start_of_turn>", "<end_of_turn>"},
       kTwoRoles,
       R"(trims, before_reply, around = true, '<start_of_turn>model\n', {'user': ['<start_of_turn>user\n', )"
       R"('<end_of_turn>\n'], 'assistant': ['<start_of_turn>model\n', '<end_of_turn>\n']})"},
      {"llama3", "<|begin_of_text|>", llama3, kLlama3, "today = ''"},
      {"llama3.1", "<|begin_of_text|>", llama3, kLlama3, "today = '26 Jul 2024'"},
      {"llama3.2", "<|begin_of_text|>", llama3, kLlama3, "today = strftime_now('%d %b %Y')"},
      {"mistral",
       "<s>",
       {"</s>"},
       kTwoRoles,
       "around = {'user': [' [INST] ', ' [/INST]'], 'assistant': [' ', '</s>']}"},
      {"mistral-unspaced",
       "<s>",
       {"</s>"},
       kTwoRoles,
       "around = {'user': ['[INST] ', ' [/INST]'], 'assistant': ['', '</s>']}"},
      {"qwen3", "", chatml, kQwen3},
      {"zephyr", "", {"</s>"}, kZephyr}};
  return all;
}

// A JSON string is a Jinja string too.
ChatFormat labelled(const Named& format, const std::string& start_token) {
  return ChatFormat(join(kLabelStart, to_text(JsonFields{{"format", format.name}}), kLabelEnd, "\n{{- ",
                         to_text(Json(start_token)), " -}}",
                         format.settings.empty() ? "" : "\n{%- set " + format.settings + " -%}",
                         format.body));
}

}  // namespace

std::string detail::name_of_template(std::string_view text) {
  if (!text.starts_with(kLabelStart)) return text == kChatml ? "chatml" : "own";
  text.remove_prefix(kLabelStart.size());
  const auto name = explaining("its first line", [&] {
    return get<std::string>(parse_json(text.substr(0, text.find(kLabelEnd))), "format");
  });
  return name == "plain" || std::ranges::count(ChatFormat::names(), name) > 0 ? name : "own";
}

std::vector<std::string> ChatFormat::names() {
  std::vector<std::string> names;
  for (const Named& format : named_formats()) names.push_back(format.name);
  return names;
}

ChatFormat ChatFormat::named(std::string_view name, const std::string& start_token) {
  const auto found = std::ranges::find(named_formats(), name, &Named::name);
  if (found == named_formats().end())
    fail("unknown chat format '", name, "': expected one of ", to_text(Json(names())));
  if (name == "chatml" && start_token.empty()) return ChatFormat(kChatml);
  return labelled(*found, found->start_token.empty() ? start_token : found->start_token);
}

ChatFormat ChatFormat::plain(const Tokenizer& tokenizer, int32_t end_token) {
  const std::optional<int32_t> start = tokenizer.start_token();
  return labelled(
      {"plain",
       "",
       {},
       kTwoRoles,
       "around = {'user': ['', ''], 'assistant': ['', " + to_text(Json(tokenizer.piece(end_token))) + "]}"},
      start ? tokenizer.piece(*start) : "");
}

std::vector<std::string> ChatFormat::tokens() const {
  std::vector<std::string> tokens;
  if (const auto found = std::ranges::find(named_formats(), name(), &Named::name);
      found != named_formats().end()) {
    tokens = found->other_tokens;
    if (!found->start_token.empty()) tokens.push_back(found->start_token);
  }
  for (const char* roles : {"u", "suau", "uaua", "ucta"}) {
    if (name() != "own") break;
    for (const std::string& text :
         trial_markup(*template_, {Tokenizer::bytes()}, roles, /*prompts_reply=*/true)) {
      for (size_t at = 0; (at = text.find("<|", at)) != std::string::npos; ++at) {
        const std::string token = text.substr(at, text.find_first_of("> \n", at) + 1 - at);
        if (token.ends_with("|>") && std::ranges::count(tokens, token) == 0) tokens.push_back(token);
      }
    }
  }
  return tokens;
}

}  // namespace ft
