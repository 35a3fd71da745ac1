// Ollama runs no Jinja, so a chat template is written again as a template of Go's.
#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/chat_template.h"
#include "flashtape/models/formats/gguf.h"

namespace ft {
namespace {

using namespace detail;

// A JSON string is a Go string too, so no text can act as a part of the template.
std::string go_text(const std::string& text) {
  return text.empty() ? "" : join("{{ ", to_text(Json(text)), " }}");
}

// The template is made of the markup that trial chats show. It is empty if that does not add up to a longer
// chat's.
std::string go_template(const ChatTemplate& jinja, const Tokenizer& tokenizer) {
  const auto trial = [&](const char* roles) {
    return trial_markup(jinja, *jinja.markup(tokenizer), roles, true);
  };
  const std::vector<std::string> turns = trial("uau");
  if (turns.size() != 4) return "";
  const auto& [opening, after_user, after_reply, before_reply] =
      std::tie(turns[0], turns[1], turns[2], turns[3]);
  if (trial("uauau") != std::vector{opening, after_user, after_reply, after_user, after_reply, before_reply})
    return "";
  std::vector<std::string> system = trial("suau");
  if (system.size() != 5)
    system = {opening, "\n\n"};  // It has no system message, so that opens the first turn.
  else if (!std::ranges::equal(std::span(system).subspan(2), std::span(turns).subspan(1)))
    return "";

  const std::string start = tokenizer.start_token() ? tokenizer.piece(*tokenizer.start_token()) : "";
  const auto first = [&](const std::string& text) {  // Ollama adds the start token.
    return go_text(text.substr(text.starts_with(start) ? start.size() : 0));
  };
  return "{{ if .System }}" + first(system[0]) + "{{ .System }}" + go_text(system[1]) + "{{ else }}" +
         first(opening) + "{{ end }}" + "\n{{- range $i, $message := .Messages }}" +
         "\n{{- if eq .Role `user` }}{{ .Content }}{{ if eq (len (slice $.Messages $i)) 1 }}" +
         go_text(before_reply) + "{{ else }}" + go_text(after_user) + "{{ end }}" +
         "\n{{- else if eq .Role `assistant` }}{{ .Content }}" + go_text(after_reply) +
         "\n{{- end }}\n{{- end }}";
}

}  // namespace

std::string ollama_modelfile(const std::filesystem::path& file, const Tokenizer& tokenizer,
                             const CompanionFiles& companions) {
  std::string text, stop;
  try {
    if (const std::optional<ChatFormat> format = companions.chat_format()) {
      text = go_template(format->chat_template(), tokenizer);
      if (const std::vector<int32_t> ends = format->end_tokens(tokenizer); !ends.empty())
        stop = tokenizer.piece(ends[0]);
    }
  } catch (const Error&) {  // llama.cpp may still be able to run it.
    return "";
  }
  if (text.empty()) return "";
  const auto quoted = [](const std::string& text) {
    require(text.find_first_of("\"\n\r") == std::string::npos, "a Modelfile cannot hold ", excerpt(text),
            ", which has a quotation mark or a line end");
    return '"' + text + '"';
  };
  const SamplingOptions sampling = companions.sampling();
  return join("FROM ", quoted("./" + file.filename().string()), "\nTEMPLATE \"\"\"", text, "\"\"\"",
              stop.empty() ? "" : "\nPARAMETER stop " + quoted(stop), "\nPARAMETER temperature ",
              sampling.temperature, "\nPARAMETER top_k ", sampling.top_k, "\nPARAMETER top_p ",
              sampling.top_p, "\nPARAMETER min_p ", sampling.min_p, "\nPARAMETER repeat_penalty ",
              sampling.repetition_penalty, "\n");
}

}  // namespace ft
