#include "flashtape/models/chat/chat_template.h"

#include <algorithm>
#include <cstring>

#include "flashtape/models/tokenizer/model.h"

namespace ft::detail {
namespace {

using jinja::text_of;
using jinja::Value;

constexpr const char* kTemplateFails = "the chat template fails";

// A template may build a token from a role, as in '<|' + role + '|>', so the usual roles count as markup.
Value value_of(const Message& message, size_t number) {
  static const Value kRole = "role", kContent = "content", kReasoning = "reasoning_content",
                     kThinking = "thinking";
  static const std::map<std::string, Value> kRoles{{"system", "system"}, {"developer", "developer"},
                                                   {"user", "user"},     {"assistant", "assistant"},
                                                   {"tool", "tool"},     {"ipython", "ipython"}};
  const uint32_t of_fields = Source::of(number, Source::fields);
  const auto role = kRoles.find(message.role);
  jinja::Dict fields{
      {kRole.borrowed(), role != kRoles.end() ? role->second.borrowed() : text_of(message.role, of_fields)},
      {kContent.borrowed(), text_of(message.content, Source::of(number, Source::content))}};
  if (!message.reasoning.empty()) {  // transformers gives it both names
    const Value reasoning = text_of(message.reasoning, Source::of(number, Source::reasoning));
    fields.insert(fields.end(), {{kReasoning.borrowed(), reasoning}, {kThinking.borrowed(), reasoning}});
  }
  if (message.fields.empty()) return fields;
  for (const Value more = detail::value_of(parse_ordered(message.fields), of_fields);
       const auto& [key, value] : more.dict())
    set_field(fields, key, value);
  std::erase_if(fields, [](const jinja::Field& field) { return field.value.is(jinja::Kind::none); });
  return fields;
}

// The added tokens in some markup, with no regard for white space.
std::vector<int32_t> added_tokens_in(const std::string& markup, const Tokenizer& tokenizer) {
  const Tokenizer::Model& model = tokenizer.model();
  std::vector<int32_t> ids;
  for (size_t at = 0; at < markup.size(); ++at) {
    for (const auto& token : model.added_to_markup.starting_with(markup[at])) {
      if (markup.compare(at, token.text.size(), token.text) != 0) continue;
      if (model.pieces[token.id].find_first_not_of(" \t\r\n") != std::string::npos) ids.push_back(token.id);
      at += token.text.size() - 1;
      break;
    }
  }
  return ids;
}

void find_control_tokens(const ChatTemplate& chat_template, ChatTemplate::Markup& markup) {
  const Tokenizer& tokenizer = markup.tokenizer;
  for (const char* roles : {"suau", "uau", "u"}) {
    for (const std::string& text : trial_markup(chat_template, markup, roles, false)) {
      for (const int32_t id : added_tokens_in(text, tokenizer)) {
        const bool marks_thoughts =
            strcasestr(tokenizer.piece(id).c_str(), "think") != nullptr;  // as replies do themselves
        if (!tokenizer.is_special(id) && !marks_thoughts && std::ranges::count(markup.more_controls, id) == 0)
          markup.more_controls.push_back(id);
      }
    }
  }
  for (const auto& [text, id] : tokenizer.model().added_ids) {
    if (tokenizer.is_special(id) || std::ranges::count(markup.more_controls, id) > 0)
      markup.controls.push_back(text_of(text));
  }
}

// A reply ends with the first control token after its text. Some templates have none there until the next
// turn starts, and some end a tool's call with another.
void find_end_tokens(const ChatTemplate& chat_template, ChatTemplate::Markup& markup) {
  const auto controls_after_reply = [&](std::string_view roles) {
    const std::vector<std::string> around = trial_markup(chat_template, markup, roles, false);
    std::vector<int32_t> ids =
        added_tokens_in(around.size() > 2 ? around[around.size() - roles.size() + 1] : "", markup.tokenizer);
    std::erase_if(ids, [&](int32_t id) {
      return !markup.tokenizer.is_special(id) && std::ranges::count(markup.more_controls, id) == 0;
    });
    return ids;
  };
  std::vector<int32_t> ids = controls_after_reply("ua");
  if (ids.empty()) ids = controls_after_reply("uau");
  if (!ids.empty()) markup.end_ids.push_back(ids.front());
  markup.renders_tool_calls = trial_markup(chat_template, markup, "uc", false).size() > 2;
  const std::vector<int32_t> after_call = controls_after_reply("uc");
  if (!after_call.empty() && std::ranges::find_first_of(after_call, ids) == after_call.end())
    markup.end_ids.push_back(after_call.back());
  for (const int32_t id : markup.end_ids)
    markup.ends.push_back(text_of(markup.tokenizer.model().spellings[id]));
}

}  // namespace

Value value_of(const OrderedJson& json, uint32_t source) {
  if (json.is_string()) return text_of(json.get_ref<const std::string&>(), source);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float() || (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX))
    return json.get<double>();
  if (json.is_number()) return json.get<int64_t>();
  jinja::List items;
  jinja::Dict fields;
  for (auto at = json.begin(); at != json.end(); ++at) {
    json.is_array() ? items.push_back(value_of(*at, source))
                    : fields.push_back({text_of(at.key(), source), value_of(*at, source)});
  }
  return json.is_array() ? Value(std::move(items)) : json.is_object() ? Value(std::move(fields)) : nullptr;
}

ChatTemplate::ChatTemplate(std::string source, std::map<std::string, std::string> special_tokens) try
    : text(std::move(source)),
      name(name_of_template(text)),
      syntax(text),
      special_tokens_(std::move(special_tokens)) {
} catch (...) {
  rethrow_with("the chat template is unusable");
}

std::shared_ptr<const ChatTemplate::Markup> ChatTemplate::markup(const Tokenizer& tokenizer) const {
  const std::lock_guard lock(mutex_);
  if (markup_ && &markup_->tokenizer.model() == &tokenizer.model()) return markup_;
  Markup found{tokenizer};
  std::map<std::string, std::string> tokens = special_tokens_;
  for (const auto& [variable, id] :
       {std::pair("bos_token", tokenizer.start_token()), {"eos_token", tokenizer.end_of_text()}}) {
    if (id && special_tokens_.empty()) tokens[variable] = tokenizer.model().spellings[*id];
  }
  for (const auto& [variable, token] : tokens) found.variables.emplace_back(variable, text_of(token));
  find_control_tokens(*this, found);
  find_end_tokens(*this, found);
  return markup_ = std::make_shared<Markup>(std::move(found));
}

TemplateInput::TemplateInput(const ChatTemplate& chat_template, const ChatTemplate::Markup& markup,
                             const std::vector<Message>& messages, const std::string& variables,
                             bool fixes_date)
    : syntax_(chat_template.syntax), opens_with_system_(!messages.empty() && messages[0].role == "system") {
  constexpr int64_t kSizeOfAMessage = 200;
  inputs_.size = std::ssize(variables);
  for (const Message& message : messages) {
    try {
      messages_.push_back(value_of(message, messages_.size()));
    } catch (...) {
      rethrow_with(join("message ", messages_.size() + 1));
    }
    inputs_.size += kSizeOfAMessage + std::ssize(message.content) + std::ssize(message.reasoning) +
                    std::ssize(message.fields);
  }
  auto& all = inputs_.variables = {{"tools", nullptr}, {"documents", nullptr}};
  for (const auto& [name, token] : markup.variables) all.emplace_back(name, token.borrowed());
  if (!variables.empty()) {
    explaining("the chat's variables", [&] {
      for (const Value given = value_of(parse_ordered(variables), Source::kVariables);
           const auto& [key, value] : given.dict())
        all.emplace_back(jinja::utf8_of(key.text()), value);
    });
  }
  all.insert(all.end(), {{"messages", {}}, {"add_generation_prompt", {}}});
  std::tie(inputs_.now.tm_year, inputs_.now.tm_mon, inputs_.now.tm_mday, inputs_.now.tm_wday,
           inputs_.now.tm_yday) = std::tuple(124, 6, 26, 5, 207);
  if (const std::time_t now = std::time(nullptr); !fixes_date) localtime_r(&now, &inputs_.now);
}

jinja::Text TemplateInput::run(jinja::List messages, bool prompts_reply) try {
  inputs_.variables.end()[-2].second = std::move(messages);
  inputs_.variables.end()[-1].second = prompts_reply;
  return jinja::render(syntax_, inputs_);
} catch (const jinja::OverLimit& error) {
  throw jinja::OverLimit(join(kTemplateFails, ": ", error.what()));
} catch (...) {
  rethrow_with(kTemplateFails);
}

jinja::Text TemplateInput::render(bool prompts_reply) { return run(messages_, prompts_reply); }

jinja::Text TemplateInput::render_prompt(size_t begin, size_t end) {
  jinja::List some(messages_.begin(), messages_.begin() + (opens_with_system_ && begin > 0 ? 1 : 0));
  some.insert(some.end(), messages_.data() + begin, messages_.data() + end);
  return run(std::move(some), true);
}

bool TemplateInput::calls_tool(size_t message) const {
  static const Value kCalls = "tool_calls";
  return is_true(item_of(messages_[message], kCalls.borrowed()));
}

std::vector<std::string> trial_markup(const ChatTemplate& chat_template, const ChatTemplate::Markup& markup,
                                      std::string_view roles, bool prompts_reply) try {
  const std::map<char, Message> kinds{
      {'s', {"system", "S"}},
      {'u', {"user", "U"}},
      {'a', {"assistant", "A"}},
      {'c',
       {.role = "assistant",
        .content = "",
        .fields =
            R"({"tool_calls": [{"id": "123456789", "type": "function", "function": {"name": "F", "arguments": {}}}]})"}},
      {'t', {.role = "tool", .content = "T", .fields = R"({"tool_call_id": "123456789"})"}}};
  std::vector<Message> messages;
  for (const char role : roles) messages.push_back(kinds.at(role));
  std::vector<std::string> around(1);
  for (bool was_markup = true;
       const jinja::Letter& letter : TemplateInput(chat_template, markup, messages).render(prompts_reply)) {
    if (std::exchange(was_markup, letter.source == 0) && !was_markup) around.emplace_back();
    if (letter.source == 0) around.back() += jinja::utf8_of({&letter, 1});
  }
  return around;
} catch (const jinja::OverLimit&) {
  throw;
} catch (const Error&) {
  return {};
}

bool writes_the_same(const ChatFormat& own, const ChatFormat& other, const Tokenizer& tokenizer) {
  const auto trial = [&](const ChatFormat& format, const char* roles, bool prompts_reply) {
    return trial_markup(format.chat_template(), *format.chat_template().markup(tokenizer), roles,
                        prompts_reply);
  };
  return trial(own, "suau", true) == trial(other, "suau", true) &&
         trial(own, "suaua", false) == trial(other, "suaua", false) &&
         (!other.chat_template().markup(tokenizer)->renders_tool_calls ||
          trial(own, "suct", true) == trial(other, "suct", true));
}

}  // namespace ft::detail
