// A chat format as a Jinja template, for the programs that run one.
#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/chat_format.h"

namespace ft {
namespace {

constexpr std::string_view kLabelStart = "{#- Flashtape's chat format: ", kLabelEnd = " -#}";

}  // namespace

// A JSON string is a Jinja string too.
std::string ChatFormat::jinja() const {
  // Ollama runs no Jinja. It recognises a template only if that is close to the usual text, letter by letter.
  if (name == "chatml" && start_token.empty() && !default_system)
    return "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + "
           "'<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% "
           "endif %}";
  const auto quoted = [](const std::string& text) { return detail::to_text(detail::Json(text)); };
  const auto between = [&](const Markers& markers, const std::string& text) {
    return detail::join("{{- ", quoted(markers.before), " + ", text, " + ", quoted(markers.after), " -}}");
  };
  const std::string content = trims_content ? "(message['content'] | trim)" : "message['content']";
  const std::string reply = forgets_thinking
                                ? "(message['content'].split('</think>')[-1].lstrip('\\n') if '</think>' in "
                                  "message['content'] and not loop.last else message['content'])"
                                : content;
  const std::string opening =
      "(messages[0]['content'] + '\\n\\n' if loop.index0 == 1 and messages[0]['role'] == 'system' else '') "
      "+ ";

  std::string text;
  const auto line = [&](const auto&... parts) { text += detail::join(parts..., "\n"); };
  detail::JsonFields label{{"format", name}, {"start_token", start_token}};
  if (name == "plain") label.push_back({"end_token", end_of_turn});
  line(kLabelStart, detail::to_text(label), kLabelEnd);
  line("{{- ", quoted(start_token), " -}}");
  if (system && default_system)
    line("{%- if messages[0]['role'] != 'system' -%}", between(*system, quoted(*default_system)),
         "{%- endif -%}");
  line("{%- for message in messages -%}");
  line("  {%- if message['role'] == 'user' -%}", between(user, system ? content : opening + content));
  line("  {%- elif message['role'] == 'assistant' -%}", between(assistant, reply));
  if (system) line("  {%- elif message['role'] == 'system' -%}", between(*system, content));
  line("  {%- endif -%}");
  line("{%- endfor -%}");
  line("{%- if add_generation_prompt -%}{{- ", quoted(before_reply), " -}}{%- endif -%}");
  return text;
}

std::optional<ChatFormat> detail::labelled_format(std::string_view jinja) {
  if (!jinja.starts_with(kLabelStart)) return std::nullopt;
  jinja.remove_prefix(kLabelStart.size());
  return explaining("the first line of the chat template is unusable", [&] {
    const Json label = parse_json(jinja.substr(0, jinja.find(kLabelEnd)));
    const auto name = get<std::string>(label, "format");
    ChatFormat format = name == "plain" ? ChatFormat::plain("", get<std::string>(label, "end_token"))
                                        : ChatFormat::named(name);
    format.start_token = get<std::string>(label, "start_token");
    return format;
  });
}

}  // namespace ft
