#include "flashtape/models/chat/chat_format.h"

#include <algorithm>

#include "flashtape/core/files/utf8.h"
#include "flashtape/models/chat/scored_text.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft {
namespace {

using namespace detail;

constexpr const char* kToolsAdvice =
    "Give the model a template that does, as --chat-format chatml-tools does";

TokenExample encode(const ChatFormat& format, const ChatTemplate::Markup& markup, jinja::TextView text,
                    const std::vector<LetterRange>& scored) {
  std::vector<uint8_t> is_scored(text.size());
  for (const auto [begin, end] : scored) std::fill(is_scored.data() + begin, is_scored.data() + end, 1);
  const bool is_old = format.scores_as_version2, is_all_markup = format.name() == "plain" && !is_old;
  std::string bytes;
  bytes.reserve(text.size());
  std::vector<TextPart> parts;
  for (size_t at = 0; at < text.size(); ++at) {
    append_utf8(bytes, text[at].code);
    const TextPart part{bytes.size(), is_all_markup || text[at].source == 0, is_scored[at] != 0};
    if (parts.empty() || parts.back().is_markup != part.is_markup || parts.back().is_scored != part.is_scored)
      parts.push_back(part);
    parts.back().end = part.end;
  }
  return is_old ? encode_parts(markup.tokenizer, bytes, parts, {}, Seam::changed_tokens)
                : encode_parts(markup.tokenizer, bytes, parts, markup.more_controls);
}

// A model would learn to say nothing where it should call a tool, or to answer from a result that it has not
// seen.
void check_what_is_shown(jinja::TextView text, const std::vector<Message>& messages,
                         const TemplateInput& input, const std::string& variables,
                         std::set<std::string>* unused) {
  constexpr size_t kEmptyThought = 12;  // bytes of "<think>" and some white space
  std::vector<size_t> shown(Source::of(messages.size(), Source::content));  // letters of each source
  for (const jinja::Letter& letter : text) ++shown[letter.source];
  const auto note_unless = [&](bool is_there, const std::string& what) {
    if (!is_there && unused != nullptr) unused->insert(what);
  };
  for (size_t i = 0; i < messages.size(); ++i) {
    const Message& message = messages[i];
    const size_t of_content = shown[Source::of(i, Source::content)];
    const bool shows_content =
        of_content > 0 || message.content.find_first_not_of(" \t\n") == std::string::npos;
    require(shown[Source::of(i, Source::fields)] > 0 || !input.calls_tool(i), "message ", i + 1,
            " calls a tool, and the chat template does not render that. ", kToolsAdvice);
    require(shows_content || message.role != "tool", "message ", i + 1,
            " is a tool's result, and the chat template does not render that. ", kToolsAdvice);
    if (!shows_content) note_unless(false, message.role + " messages");
    if (i + 1 < messages.size()) continue;  // Templates forget earlier reasoning on purpose.
    const size_t end = message.content.rfind("</think>");
    note_unless(message.reasoning.empty()
                    ? end == std::string::npos || end < kEmptyThought ||
                          of_content > jinja::text_of(message.content.substr(end + 8)).size()
                    : shown[Source::of(i, Source::reasoning)] > 0,
                "reasoning");
  }
  note_unless(shown[Source::kVariables] > 0 || variables.find("\"tools\"") == std::string::npos, "tools");
}

}  // namespace

ChatFormat::ChatFormat(std::string jinja, std::map<std::string, std::string> special_tokens)
    : template_(std::make_shared<ChatTemplate>(std::move(jinja), std::move(special_tokens))) {}

std::optional<ChatFormat> ChatFormat::recognise(std::string_view jinja) {
  return jinja.empty() ? std::nullopt : std::optional(ChatFormat(std::string(jinja)));
}

const std::string& ChatFormat::name() const { return template_->name; }
const std::string& ChatFormat::jinja() const { return template_->text; }

std::string ChatFormat::text(const std::vector<Message>& messages, const Tokenizer& tokenizer,
                             const std::string& variables, bool prompts_reply) const {
  const auto markup = template_->markup(tokenizer);
  return jinja::utf8_of(
      TemplateInput(*template_, *markup, messages, variables, fixes_date).render(prompts_reply));
}

std::vector<int32_t> ChatFormat::prompt(const std::vector<Message>& messages, const Tokenizer& tokenizer,
                                        const std::string& variables) const {
  const auto markup = template_->markup(tokenizer);
  TemplateInput input(*template_, *markup, messages, variables, fixes_date);
  const jinja::Text text = input.render(/*prompts_reply=*/true);
  std::set<std::string> unused;
  check_what_is_shown(text, messages, input, variables, &unused);
  require(!unused.contains("tools"), "the chat template does not render tools. ", kToolsAdvice);
  return encode(*this, *markup, text, {}).ids;
}

TokenExample ChatFormat::example(const std::vector<Message>& messages, const Tokenizer& tokenizer,
                                 const std::string& variables, std::set<std::string>* unused) const {
  const auto markup = template_->markup(tokenizer);
  TemplateInput input(*template_, *markup, messages, variables, fixes_date);
  jinja::Text text;
  try {
    text = input.render(/*prompts_reply=*/false);
  } catch (const Error& error) {
    for (size_t i = 0; i < messages.size() && !markup->renders_tool_calls; ++i)
      require(!input.calls_tool(i), error.what(), ". It may not render tool calls. ", kToolsAdvice);
    throw;
  }
  check_what_is_shown(text, messages, input, variables, unused);
  const bool has_tags = template_->syntax.has_generation && !scores_as_version2;
  TokenExample example =
      encode(*this, *markup, text,
             has_tags ? generated_ranges(text, messages) : reply_ranges(text, messages, input, *markup));
  // A completion that has its own end token needs no second one.
  const size_t size = example.ids.size();
  if (name() == "plain" && size > 2 && example.ids[size - 1] == example.ids[size - 2] &&
      example.is_scored[size - 2] && tokenizer.is_special(example.ids.back())) {
    example.ids.pop_back();
    example.is_scored.pop_back();
  }
  example.ids.shrink_to_fit();
  return example;
}

std::vector<int32_t> ChatFormat::end_tokens(const Tokenizer& tokenizer) const {
  for (const std::string& token : name() == "own" ? std::vector<std::string>() : tokens())
    require(tokenizer.added_token(token).has_value(), "the chat format ", name(), " needs the token ", token,
            ", which the model's tokenizer lacks");
  return template_->markup(tokenizer)->end_ids;
}

}  // namespace ft
