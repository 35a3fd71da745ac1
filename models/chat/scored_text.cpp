#include "flashtape/models/chat/scored_text.h"

#include <algorithm>

namespace ft::detail {
namespace {

using jinja::kNowhere;
using jinja::Letter;
using jinja::TextView;

// Where a message's own letters lie. `begin` counts its reasoning, which a template may drop, and the rest do
// not.
struct Extent {
  size_t begin = kNowhere, first = kNowhere, end = 0;
};

// Of `count` messages from number `from` on.
std::vector<Extent> extents_in(TextView text, size_t from, size_t count) {
  std::vector<Extent> extents(count);
  for (size_t at = 0; at < text.size(); ++at) {
    const uint32_t source = text[at].source;
    if (source < Source::of(from, Source::content)) continue;
    const size_t message = Source::message_of(source);
    Extent& extent = extents[message - from];
    extent.begin = std::min(extent.begin, at);
    if (source != Source::of(message, Source::reasoning))
      extent = {extent.begin, std::min(extent.first, at), at + 1};
  }
  return extents;
}

// A chat's text need not start with the prompt for one of its replies: a template may show only the last
// reply's reasoning, or move the system message to the last turn. So the two are compared only after the last
// text before the reply. Then the prompt need hold only the last turn, and the time is linear in the chat's
// length.
class Replies {
 public:
  Replies(TextView text, const std::vector<Message>& messages, TemplateInput& input,
          const ChatTemplate::Markup& markup)
      : text_(text),
        messages_(messages),
        input_(input),
        markup_(markup),
        extents_(extents_in(text, 0, messages.size())) {}

  LetterRange range_of(size_t reply) const {
    const size_t begin = after_prompt(reply).value_or(extents_[reply].begin);
    if (begin == kNowhere) return {0, 0};
    size_t limit = kNowhere;
    for (size_t next = reply + 1; next < messages_.size() && limit == kNowhere; ++next) {
      if (is_in_order(next) && extents_[next].begin >= begin) limit = extents_[next].begin;
    }
    limit = std::min(limit, text_.size());
    const size_t last = std::clamp(extents_[reply].end, begin, limit);
    if (const size_t end =
            after_token(markup_.ends, std::clamp(std::min(extents_[reply].first, last), begin, limit), limit);
        end != kNowhere)
      return {begin, end};
    if (const size_t end = after_token(markup_.controls, last, limit); end != kNowhere) return {begin, end};
    return {begin,
            limit < text_.size() ? last : last + stripped(text_.subspan(last), jinja::Ends::right).size()};
  }

 private:
  // Templates move system messages about.
  bool is_in_order(size_t message) const {
    return messages_[message].role != "system" && messages_[message].role != "developer";
  }

  // None if the template has no prompt for the reply, as at the start of a chat.
  std::optional<size_t> after_prompt(size_t reply) const try {
    size_t from = reply == 0 ? 0 : reply - 1;
    while (from > 0 && (messages_[from].role != "user" || extents_[from].end == 0)) --from;
    const jinja::Text prompt = input_.render_prompt(from, reply);
    const std::vector<Extent> in_prompt = extents_in(prompt, from, reply - from);
    size_t at = 0, at_in_prompt = 0;
    for (size_t message = from; message < reply; ++message) {
      if (is_in_order(message) && extents_[message].end > 0 && in_prompt[message - from].end > 0)
        std::tie(at, at_in_prompt) = std::pair(extents_[message].end, in_prompt[message - from].end);
    }
    const TextView rest = text_.subspan(at), tail = TextView(prompt).subspan(at_in_prompt);
    size_t same = std::ranges::mismatch(tail, rest).in1 - tail.begin();
    if (same == tail.size()) return at + same;
    if (at == 0) return std::nullopt;
    // They part within a word or a tag, such as <think> and <tool_call>, which then belongs to the reply.
    while (same > 0 && !jinja::is_space(rest[same - 1].code) && rest[same - 1].code != '>' &&
           rest[same - 1].code != ']')
      --same;
    return std::min(at + same, extents_[reply].begin);
  } catch (const jinja::OverLimit&) {
    throw;
  } catch (const Error&) {
    return std::nullopt;
  }

  // The end of the first of these tokens that the markup in [from, limit) has.
  size_t after_token(const std::vector<jinja::Text>& tokens, size_t from, size_t limit) const {
    for (size_t at = from; at < limit; ++at) {
      if (text_[at].source != 0) continue;
      for (const jinja::Text& token : tokens) {
        if (token[0] == text_[at] && starts_with(text_.subspan(at, limit - at), token))
          return at + token.size();
      }
    }
    return kNowhere;
  }

  TextView text_;
  const std::vector<Message>& messages_;
  TemplateInput& input_;
  const ChatTemplate::Markup& markup_;
  std::vector<Extent> extents_;
};

}  // namespace

// A block belongs to the first reply whose text it holds. One that holds none belongs to the reply whose text
// came last, or else to the next reply.
std::vector<LetterRange> generated_ranges(TextView text, const std::vector<Message>& messages) {
  const auto is_reply = [&](size_t message) { return messages[message].role == "assistant"; };
  const auto is_of_message = [](const Letter& letter) { return letter.source > Source::kVariables; };
  std::vector<LetterRange> ranges;
  size_t latest = 0;
  for (size_t at = 0, end = 1; at < text.size(); at = end++) {
    while (text[at].is_generated && end < text.size() && text[end].is_generated &&
           !text[end].opens_generation)
      ++end;
    const TextView block = text.subspan(at, end - at);
    const auto own = std::ranges::find_if(block, is_of_message);
    if (own != block.end()) latest = Source::message_of(own->source);
    if (!text[at].is_generated) continue;
    size_t owner = latest;
    while (owner < messages.size() && !is_reply(owner)) ++owner;
    if (owner == messages.size() || messages[owner].is_scored) ranges.push_back({at, end});
  }
  return ranges;
}

std::vector<LetterRange> reply_ranges(TextView text, const std::vector<Message>& messages,
                                      TemplateInput& input, const ChatTemplate::Markup& markup) {
  const Replies replies(text, messages, input, markup);
  std::vector<LetterRange> ranges;
  for (size_t i = 0; i < messages.size(); ++i) {
    if (messages[i].role == "assistant" && messages[i].is_scored) ranges.push_back(replies.range_of(i));
  }
  return ranges;
}

}  // namespace ft::detail
