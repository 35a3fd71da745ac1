// ChatFormat, which turns a conversation into tokens by running a chat template, as transformers does.
#pragma once

#include <map>
#include <set>

#include "flashtape/models/chat/example.h"
#include "flashtape/models/tokenizer/tokenizer.h"

namespace ft {
namespace detail {
class ChatTemplate;
}

struct Message {
  std::string role;  // such as "system", "user", "assistant" or "tool"
  std::string content;
  // These two apply to an assistant's reply in training data: whether the loss counts the reply, and the
  // reasoning that precedes it.
  bool is_scored = true;
  std::string reasoning{};
  // Any other fields, such as "tool_calls", as a JSON object. With a null "content" there, the message has
  // none.
  std::string fields{};
};

// Below, `variables` is a JSON object with more for the template to read, such as {"tools": [...]}. Text from
// it or from a message never becomes a special token. Copies of a format are cheap, and threads may share
// one.
class ChatFormat {
 public:
  // Takes a Jinja template, and the tokens that it names, such as "eos_token". By default, "bos_token" and
  // "eos_token" are the tokenizer's start and end of a text. Throws, with the line, if it is no valid
  // template.
  explicit ChatFormat(std::string jinja, std::map<std::string, std::string> special_tokens = {});
  // The same, but an empty text has no format.
  static std::optional<ChatFormat> recognise(std::string_view jinja);

  // names() lists the templates that Flashtape has, and named() returns one of them or throws. If that has no
  // start token of its own, it starts with this one.
  static std::vector<std::string> names();
  static ChatFormat named(std::string_view name, const std::string& start_token = "");
  // Returns a format for a base model: the prompt, the completion and `end_token`, with no markers between
  // them. The user writes the whole sequence, so here alone a message can hold special tokens.
  static ChatFormat plain(const Tokenizer& tokenizer, int32_t end_token);

  const std::string& name() const;  // that of a named format, "plain", or else "own"
  const std::string& jinja() const;
  // The special tokens that a model needs for this format. Of a template that is not Flashtape's, they are
  // the ones that it writes like <|this|>.
  std::vector<std::string> tokens() const;

  // Returns the text, and the ids, that prompt the model's next reply. The second throws if the template
  // leaves tools out.
  std::string text(const std::vector<Message>& messages, const Tokenizer& tokenizer,
                   const std::string& variables = "", bool prompts_reply = true) const;
  std::vector<int32_t> prompt(const std::vector<Message>& messages, const Tokenizer& tokenizer,
                              const std::string& variables = "") const;
  // Encodes a whole chat for training. What is scored of a reply is what the template's `generation` tags
  // enclose, or else what follows the reply's prompt, up to its end token. Throws if the template leaves out
  // a tool's call or result. Other things that it leaves out, such as "reasoning", are added to `unused`.
  TokenExample example(const std::vector<Message>& messages, const Tokenizer& tokenizer,
                       const std::string& variables = "", std::set<std::string>* unused = nullptr) const;
  // Returns the tokens with which the template ends a reply, the usual one first. Throws if the tokenizer
  // lacks a token that a named format needs.
  std::vector<int32_t> end_tokens(const Tokenizer& tokenizer) const;

  // Gives the template 26 July 2024 as the date, so that data stays the same from one day to the next.
  bool fixes_date = false;
  // Scores a chat as runs of format version 2 did, so that those resume on the same tokens.
  bool scores_as_version2 = false;

  const detail::ChatTemplate& chat_template() const {
    return *template_;
  }  // not part of the stable interface

 private:
  std::shared_ptr<const detail::ChatTemplate> template_;
};

}  // namespace ft
