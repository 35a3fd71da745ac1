#include "flashtape/train/data/row_meaning.h"

#include <algorithm>

#include "flashtape/train/data/row_values.h"

namespace ft::detail {
namespace {

// For each meaning, its own name and then the other names of the fields that have it. The first that a row
// has counts.
const std::array<std::vector<std::string_view>, RowMeaning::kCount> kFieldNames{{
    {"text"},
    {"messages", "conversations", "conversation"},
    {"prompt", "instruction", "question", "query", "problem"},
    {"completion", "output", "response", "solution", "answer", "target"},
    {"context"},
    {"input"},
    {"system", "system_prompt", "system_message"},
    {"history"},
    {"reasoning", "reasoning_content", "thinking"},
    {"tools", "functions"},
    {"chat_template_kwargs"},
    {"label", "loss", "train"},
    {"chosen", "chosen_response"},
    {"rejected", "rejected_response"},
}};

// The fields that runs of format version 2 read.
Row fields_of_version2(const Row& row) {
  Row kept = Row::object();
  const bool is_pair = !field_of(row, "completion").is_null();
  for (const char* name : {"text", "messages", "conversations", "system", is_pair ? "prompt" : "instruction",
                           is_pair                  ? "completion"
                           : row.contains("output") ? "output"
                                                    : "response",
                           is_pair ? "" : "context", is_pair ? "" : "input"}) {
    if (row.contains(name)) kept[name] = row[name];
  }
  return kept;
}

}  // namespace

bool has_meaning(const std::string& name, const TextOptions& options) {
  const auto matches = [&](std::string_view other) { return !name.empty() && is_spelled_as(name, other); };
  return std::ranges::any_of(options.columns, [&](const auto& column) { return matches(column.second); }) ||
         std::ranges::any_of(kFieldNames,
                             [&](const auto& names) { return std::ranges::any_of(names, matches); });
}

std::pair<std::string, std::string> parse_column(const std::string& text) {
  const size_t at = text.find('=');
  std::string meanings;
  for (const std::vector<std::string_view>& names : kFieldNames) {
    if (at != std::string::npos && std::ranges::count(names, text.substr(0, at)) > 0)
      return {std::string(names[0]), text.substr(at + 1)};
    meanings += join(meanings.empty() ? "" : ", ", names[0]);
  }
  fail("expected NAME=FIELD, where NAME is one of ", meanings, "; got ", excerpt(text));
}

void FieldUse::add(const std::string& name, bool is_used) {
  constexpr size_t kMostUnused = 30;
  for (auto& [own, was_used] : fields_) {
    if (own == name) return void(was_used = was_used || is_used);
  }
  if (fields_.size() < (is_used ? 3 : 1) * kMostUnused) fields_.emplace_back(name, is_used);
}

void FieldUse::add(const FieldUse& other) {
  for (const auto& [name, is_used] : other.fields_) add(name, is_used);
}

bool FieldUse::has_unused() const {
  return !std::ranges::all_of(fields_, &std::pair<std::string, bool>::second);
}

std::string FieldUse::describe() const {
  std::array<std::string, 2> lists;
  for (const auto& [name, is_used] : std::map(fields_.begin(), fields_.end())) {
    std::string& list = lists.at(is_used ? 0 : 1);
    list += (list.empty() ? "" : ", ") + to_text(Json(name.substr(0, 40)));
  }
  return "Fields used: " + lists[0] +
         (lists[1].empty() ? ""
                           : "; not used: " + lists[1] + ". --columns NAME=FIELD gives a field a meaning");
}

void FieldUse::require_columns(const TextOptions& options) const {
  for (const auto& column : options.columns) {
    const auto is_it = [&](const auto& field) { return is_spelled_as(field.first, column.second); };
    require(column.second.empty() || fields_.empty() || std::ranges::any_of(fields_, is_it),
            "no row has the field ", excerpt(column.second), ", which --columns names. ", describe());
  }
}

RowMeaning::RowMeaning(Row row, const TextOptions& options, bool has_only_text)
    : row_(std::move(row)), options_(options), has_only_text_(has_only_text) {
  if (!row_.is_object()) fail("expected an object with named fields, got ", shown(row_));
  if (options.rules < DataRules::current && options.columns.empty()) row_ = fields_of_version2(row_);
  for (size_t i = 0; i < kCount; ++i) {
    if (const auto given = options.columns.find(std::string(kFieldNames[i][0]));
        given != options.columns.end())
      fields_[i] = find({given->second});
  }
  for (size_t i = 0; i < kCount; ++i) {
    if (!options.columns.contains(std::string(kFieldNames[i][0]))) fields_[i] = find(kFieldNames[i]);
  }
  if ((options.columns.contains("prompt") || options.columns.contains("completion")) &&
      !options.columns.contains("messages"))
    fields_[messages] = nullptr;
  // Where Alpaca's rows also have a `prompt`, that is the instruction within a template.
  if (!continues_its_prompt() && !options.columns.contains("prompt")) {
    if (Field* instruction = find({"instruction"})) fields_[prompt] = instruction;
  }
  if (has(prompt) && is_spelled_as(fields_[prompt]->first, "instruction") && !has(input) &&
      !options.columns.contains("input"))
    fields_[input] = find({"question"});
  if (!has(prompt) && has(completion) && !options.columns.contains("prompt"))
    std::swap(fields_[prompt], fields_[input]);
}

// The first of these fields that has a value, or else the first that is there. A field has only one meaning.
RowMeaning::Field* RowMeaning::find(const std::vector<std::string_view>& names) {
  Field* found = nullptr;
  for (const std::string_view name : names) {
    for (Field& field : row_.get_ref<Row::object_t&>()) {
      if (name.empty() || !is_spelled_as(field.first, name) || std::ranges::count(fields_, &field) > 0)
        continue;
      const bool is_closer = found != nullptr && field.first == name && is_spelled_as(found->first, name);
      if (found == nullptr || is_closer || (is_empty(found->second) && !is_empty(field.second)))
        found = &field;
    }
  }
  return found;
}

bool RowMeaning::is_chat() const {
  return has_value(messages) || (has(prompt) && has(completion)) ||
         (!has(text) && (has(prompt) || has(messages) || is_preference()));
}

bool RowMeaning::is_preference() const {
  const auto names = [&](const char* meaning) { return options_.columns.contains(meaning); };
  if (!has(chosen) || !has(rejected))  // If it has no other reply, it is a pair with a half missing.
    return (has(chosen) || has(rejected)) && has(prompt) && !has(completion) && !names("chosen") &&
           !names("rejected") && !names("completion");
  return names("chosen") || names("rejected") || !(names("completion") || names("messages"));
}

bool RowMeaning::continues_its_prompt() const {
  return !has(completion) || options_.columns.contains("completion") ||
         is_spelled_as(fields_[completion]->first, "completion");
}

bool RowMeaning::has_value(Meaning meaning) const {
  return has(meaning) && !is_empty(fields_[meaning]->second);
}

const Row& RowMeaning::use(Meaning meaning) {
  is_used_[meaning] = true;
  return fields_[meaning]->second;
}

Row RowMeaning::list_of(Meaning meaning) {
  return explaining("its '" + fields_[meaning]->first + "'", [&] { return parsed_list(use(meaning)); });
}

std::string RowMeaning::take_text() {
  if (!has(text) || use(text).is_null()) return "";
  if (!use(text).is_string())
    fail("its '", fields_[text]->first, "' is ", shown(use(text)), ", not a string");
  return std::move(fields_[text]->second.get_ref<std::string&>());
}

// A prompt or a completion may be a list of messages too. If it is not, this adds nothing and returns false.
bool RowMeaning::add_messages(Meaning meaning, std::vector<Message>& all) {
  const auto is_message = [](const Row& item) { return item.contains("role") || item.contains("from"); };
  const Row& value = use(meaning);
  Row list;
  if (meaning == messages) {
    if (!value.is_array() || value[0].is_string()) list = list_of(meaning);
  } else if (value.is_array() ? !value.empty() && value[0].is_string()
                              : has_only_text_ && as_text(value).starts_with("[{")) {
    try {
      list = parsed_list(value);
    } catch (const std::exception&) {  // It is text that only starts like a list.
    }
  }
  const Row& items = list.is_null() ? value : list;
  if (meaning != messages && !(items.is_array() && std::ranges::any_of(items, is_message))) return false;
  for (size_t i = 0; i < items.size(); ++i) try {
      all.push_back(message_of(items[i], options_.rules));
    } catch (...) {
      rethrow_with(join("message ", i + 1, " of '", fields_[meaning]->first, "'"));
    }
  return true;
}

void RowMeaning::add_history(std::vector<Message>& all) try {
  if (!has_value(history) || add_messages(history, all)) return;
  for (const Row& turn : list_of(history)) {
    if (!turn.is_array() || turn.size() != 2)
      fail("its 'history' has ", shown(turn), ", which is not a request and a reply");
    all.insert(all.end(), {{"user", as_text(turn[0])}, {"assistant", as_text(turn[1])}});
  }
} catch (const Error& error) {
  fail(error.what(), ". If it is not the chat's earlier turns, pass --columns history=");
}

void RowMeaning::add_pair(Chat& chat) {
  std::vector<Message>& all = chat.messages;
  if (!has(prompt) || use(prompt).is_null()) {
    if (has(prompt) && !has_value(completion)) return;
    fail(has(prompt) ? "it has a reply but no '" + fields_[prompt]->first + "'"
                     : "it is no chat. " + advice());
  }
  add_history(all);
  const size_t earlier = all.size();
  const bool has_list = add_messages(prompt, all), is_current = options_.rules == DataRules::current;
  require(has_list || !use(prompt).is_structured() || !has(completion) || !use(completion).is_structured() ||
              use(completion).size() != use(prompt).size(),
          "it seems to hold whole columns, and not one row. Save each row as an object, as pandas does with "
          "orient=\"records\"");
  if (!has_list) all.push_back({"user", as_text(use(prompt))});
  for (const Meaning more : {context, input}) {
    std::string& request = all.back().content;
    if (has_value(more) && !has_list)
      request += (request.empty() && is_current ? "" : "\n\n") + as_text(use(more));
  }
  for (Message& message : std::span(all).subspan(earlier)) message.is_scored = false;
  chat.is_pair_of_texts = all.size() == 1 && !has_list;
  if (!has_value(completion) && (is_current || !has(completion))) return needs_reply_ ? all.clear() : void();
  std::vector<Message> replies;
  if (!add_messages(completion, replies))
    return all.push_back(
        {"assistant", as_text(use(completion)), true, has_value(reasoning) ? as_text(use(reasoning)) : ""});
  chat.is_pair_of_texts = false;
  // Preference data often has the whole chat there, the prompt included.
  const auto repeats_request = [&](const Message& message) {
    return message.role == "user" && message.content == all.back().content;
  };
  if (is_current && replies[0].role != "assistant" && std::ranges::any_of(replies, repeats_request))
    all.clear();
  all.insert(all.end(), replies.begin(), replies.end());
}

// The reply may be a text, a message, or the whole chat. The prompt may be in `messages`.
Chat RowMeaning::chat_ending_in(Meaning reply) {
  Row& value = fields_[reply]->second;
  if (value.contains("role") || value.contains("from")) value = Row::array({value});
  std::vector<Message> own;
  const bool is_whole =
      has_value(reply) && add_messages(reply, own) && own[0].role != "assistant" && !has_value(prompt);
  require(is_whole || has_value(prompt) || has_value(messages) || !has_value(reply),
          "it has no prompt for its '", fields_[reply]->first,
          "'. Name one with --columns prompt=FIELD, or give both replies as whole chats");
  const auto fields = fields_;
  const Meaning source = has_value(prompt) ? prompt : messages;
  fields_[prompt] = is_whole ? nullptr : fields[source];
  fields_[messages] = is_whole ? fields[reply] : nullptr;
  fields_[completion] = fields[reply];
  fields_[reasoning] = nullptr;
  Chat chat = has_value(reply) ? chat_as_named() : Chat();
  fields_ = fields;
  is_used_[prompt] = is_used_[messages] = is_used_[completion] = false;
  is_used_[source] = !is_whole;
  return chat;
}

std::array<Chat, 2> RowMeaning::chosen_and_rejected() {
  require(has(chosen) && has(rejected), "it lacks a 'chosen' or a 'rejected' reply, and DPO needs both");
  std::array chats{chat_ending_in(chosen), chat_ending_in(rejected)};
  std::vector<Message>&a = chats[0].messages, &b = chats[1].messages;
  for (size_t i = 0;
       i + 1 < std::min(a.size(), b.size()) && a[i].content == b[i].content && a[i].fields == b[i].fields;
       ++i)
    a[i].is_scored = b[i].is_scored = false;
  return chats;
}

Chat RowMeaning::question() {
  needs_reply_ = false;
  fields_[label] = nullptr;  // It is about learning the row's own reply.
  Chat result = chat();
  require(!result.messages.empty(), "it has no prompt. ", advice());
  if (result.messages.back().role != "assistant" && has_value(completion))
    result.messages.push_back({"assistant", as_text(use(completion))});
  return result;
}

Chat RowMeaning::chat() {
  const bool has_only_chosen = options_.rules == DataRules::current && has_value(chosen) &&
                               !has(completion) && (!has_value(messages) || is_preference());
  return has_only_chosen ? chat_ending_in(chosen) : chat_as_named();
}

Chat RowMeaning::chat_as_named() {
  Chat chat;
  std::vector<Message>& all = chat.messages;
  if (std::ranges::any_of(row_, is_padded_with_nulls)) {
    for (Row& value : row_) value = without_nulls(value);
  }
  if (has_value(messages)) {
    add_messages(messages, all);
  } else if (has(prompt) || !has(messages)) {
    add_pair(chat);
  }
  if (has_value(system) && !all.empty() && all[0].role != "system") {
    all.insert(all.begin(), {"system", as_text(use(system))});
    chat.is_pair_of_texts = false;
  }
  try {
    is_excluded_ = has_value(label) && !as_flag(use(label), fields_[label]->first);
  } catch (const Error& error) {
    fail(error.what(), ". If it does not say whether to learn the reply, pass --columns label=");
  }
  for (Message& message : all) message.is_scored = message.is_scored && !is_excluded_;
  Row given = has_value(variables) ? parsed(use(variables)) : Row::object();
  if (!given.is_object()) fail("its '", fields_[variables]->first, "' is ", shown(given), ", not an object");
  if (const Row list = has_value(tools) ? list_of(tools) : Row(); !list.empty())
    given["tools"] = fields_[tools]->first == "functions" ? as_functions(list) : list;
  if (!given.empty()) chat.variables = to_ordered_text(given);
  return chat;
}

void RowMeaning::add_fields_to(FieldUse& use) const {
  for (const Field& field : row_.get_ref<const Row::object_t&>()) {
    const auto meaning = static_cast<size_t>(std::ranges::find(fields_, &field) - fields_.begin());
    const bool is_used = meaning < kCount && is_used_[meaning];
    if (is_used || !is_empty(field.second) || (meaning < kCount && !options_.columns.empty()))
      use.add(field.first, is_used);
  }
}

std::string RowMeaning::advice() const {
  Json names = Json::array();
  for (const auto& [name, value] : row_.get_ref<const Row::object_t&>()) names.push_back(name.substr(0, 40));
  return join("Its fields are ", to_text(names).substr(0, 300),
              ". Say what they mean, as in --columns text=FIELD, --columns messages=FIELD or --columns "
              "prompt=FIELD completion=FIELD");
}

}  // namespace ft::detail
