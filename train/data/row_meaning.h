// What a row means: a document, a chat, or either. Every command that reads rows asks here.
#pragma once

#include <array>

#include "flashtape/train/data/chat_file.h"
#include "flashtape/train/data/row_reader.h"

namespace ft::detail {

// Whether a field of this name means anything.
bool has_meaning(const std::string& name, const TextOptions& options);
// Throws unless it is NAME=FIELD, with the name of a meaning.
std::pair<std::string, std::string> parse_column(const std::string& text);

// The fields that rows had, and which of those were used.
class FieldUse {
 public:
  void add(const std::string& name, bool is_used);
  void add(const FieldUse& other);

  std::string describe() const;  // for people
  bool has_unused() const;
  // Throws if a field that the options name was in no row.
  void require_columns(const TextOptions& options) const;

 private:
  std::vector<std::pair<std::string, bool>> fields_;
};

class RowMeaning {
 public:
  enum Meaning : uint8_t {
    text,
    messages,
    prompt,
    completion,
    context,
    input,
    system,
    history,
    reasoning,
    tools,
    variables,
    label,
    chosen,
    rejected,
    kCount
  };

  // `has_only_text` is as in RowReader. Throws unless the row is an object.
  RowMeaning(Row row, const TextOptions& options, bool has_only_text);
  RowMeaning(const RowMeaning&) = delete;
  RowMeaning& operator=(const RowMeaning&) = delete;

  bool has(Meaning meaning) const { return fields_[meaning] != nullptr; }  // even if its value is null
  bool is_chat() const;
  // Whether the reply is called a completion. By other names, it answers a request.
  bool continues_its_prompt() const;
  // Whether it has a chosen and a rejected reply, and the options name no other one to learn.
  bool is_preference() const;
  // Call one of these four. They throw if the row is malformed.
  std::string take_text();
  Chat chat();  // A row with no other reply has its chosen one.
  std::array<Chat, 2>
  chosen_and_rejected();  // in which only the messages after their common start are scored
  Chat question();        // which may end without a reply
  bool is_excluded() const { return is_excluded_; }  // whether chat() found the label false
  void add_fields_to(FieldUse& use) const;
  // For a row that lacks what was looked for: its fields, and how to name them.
  std::string advice() const;

 private:
  using Field = std::pair<const std::string, Row>;

  Field* find(const std::vector<std::string_view>& names);
  bool has_value(Meaning meaning) const;
  const Row& use(Meaning meaning);
  Row list_of(Meaning meaning);
  bool add_messages(Meaning meaning, std::vector<Message>& all);
  void add_history(std::vector<Message>& all);
  void add_pair(Chat& chat);
  Chat chat_as_named();
  Chat chat_ending_in(Meaning reply);

  Row row_;
  const TextOptions& options_;
  bool has_only_text_, is_excluded_ = false, needs_reply_ = true;
  std::array<Field*, kCount> fields_{};
  std::array<bool, kCount> is_used_{};
};

}  // namespace ft::detail
