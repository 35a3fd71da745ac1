// Ollama runs no Jinja, so a chat format is written again as a template of Go's.
#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/formats/gguf.h"

namespace ft {
namespace {

using namespace detail;

// A JSON string is a Go string too, so no text can act as a part of the template.
std::string go_text(const std::string& text) {
  return text.empty() ? "" : join("{{ ", to_text(Json(text)), " }}");
}

std::string go_template(const ChatFormat& format, const Tokenizer& tokenizer) {
  const auto between = [](const ChatFormat::Markers& markers, const std::string& content) {
    return go_text(markers.before) + content + go_text(markers.after);
  };
  const std::string content = "{{ .Content }}";
  const std::string opening = "{{ if and $.System (eq $i 1) }}{{ $.System }}" + go_text("\n\n") + "{{ end }}";
  std::string text =
      tokenizer.start_token() ? "" : go_text(format.start_token);  // Ollama adds the tokenizer's.
  if (format.system && format.default_system)
    text += "{{ if not .System }}" + between(*format.system, go_text(*format.default_system)) + "{{ end }}";
  text += "\n{{- range $i, $message := .Messages }}";
  text += "\n{{- if eq .Role `user` }}" + between(format.user, format.system ? content : opening + content);
  text += "\n{{- else if eq .Role `assistant` }}" + between(format.assistant, content);
  if (format.system) text += "\n{{- else if eq .Role `system` }}" + between(*format.system, content);
  return text + "\n{{- end }}\n{{- end }}" + go_text(format.before_reply);
}

}  // namespace

std::string ollama_modelfile(const std::filesystem::path& file, const Tokenizer& tokenizer,
                             const CompanionFiles& companions) {
  const std::optional<std::string> jinja = companions.chat_template();
  const std::optional<ChatFormat> format = jinja ? ChatFormat::recognise(*jinja) : std::nullopt;
  if (!format) return "";
  const auto quoted = [](const std::string& text) {
    require(text.find_first_of("\"\n\r") == std::string::npos, "a Modelfile cannot hold ", excerpt(text),
            ", which has a quotation mark or a line end");
    return '"' + text + '"';
  };
  const SamplingOptions sampling = companions.sampling();
  return join("FROM ", quoted("./" + file.filename().string()), "\nTEMPLATE \"\"\"",
              go_template(*format, tokenizer), "\"\"\"", "\nPARAMETER stop ", quoted(format->end_of_turn),
              "\nPARAMETER temperature ", sampling.temperature, "\nPARAMETER top_k ", sampling.top_k,
              "\nPARAMETER top_p ", sampling.top_p, "\nPARAMETER min_p ", sampling.min_p,
              "\nPARAMETER repeat_penalty ", sampling.repetition_penalty, "\n");
}

}  // namespace ft
