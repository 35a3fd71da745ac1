// Writing a model in the formats of other programs.
#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/adapter_file.h"
#include "flashtape/models/formats/family.h"
#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct ExportCommand : ModelCommand {
  ExportCommand(CLI::App& parent, const Task& own)
      : ModelCommand(parent, own, "export", "Export a model for transformers, llama.cpp or PEFT",
                     detail::kExport) {
    app.add_option("--out", out, "Folder to write, or for GGUF, the file NAME.gguf")->required();
    app.add_option("--format", format,
                   "Output format (hf and gguf merge any LoRA adapter; peft writes it alone); default: hf")
        ->check(CLI::IsMember({"hf", "gguf", "peft"}));
    app.add_option("--weights", weights, "Precision to write (q8_0 is for GGUF only); default: f32")
        ->check(CLI::IsMember({"f32", "bf16", "f16", "q8_0"}));
    app.add_flag("--overwrite", overwrite, "Replace the model and tokenizer files at --out");
    describe_use({"--format", "--weights", "--overwrite"},
                 {"export --model runs/mine --weights bf16 --out mine-hf",
                  "export --model runs/mine --format gguf --weights q8_0 --out mine.gguf"});
  }
  // It reads the master weights, which needs no GPU.
  void apply_settings() override {
    settings.device = "cpu";
    Command::apply_settings();
  }
  int run() override;

  std::string out, format, weights = "f32";
};

SavedModel load_to_export(const ExportCommand& command) {
  return detail::as_gpt(
      command.load(),
      "a speedrun model cannot be exported: transformers has no architecture with its value tables and its "
      "guesses from the text so far, and neither has llama.cpp");
}

void report_export(const ExportCommand& command, const SavedModel& saved, const std::string& how_to_use) {
  const std::string type(
      detail::family_that_holds(saved.model.config(), saved.companions.model_type()).model_type);
  if (command.json)
    return print_json(
        {{"out", command.out}, {"model_type", type}, {"tokenizer", saved.tokenizer.has_value()}});
  print_line(fmt::format("Wrote a {} model{} to {}; {}", type,
                         saved.tokenizer ? " and its tokenizer" : " with no tokenizer (--tokenizer adds one)",
                         command.out, how_to_use));
}

// For an export that is a folder.
void check_out_folder(const ExportCommand& command) {
  require(command.weights != "q8_0",
          "transformers does not read q8_0 weights; add --format gguf, or choose f32, bf16 or f16");
  require(!command.format.empty() || !command.out.ends_with(".gguf"), command.out,
          " is named as a GGUF file; add --format gguf, or --format hf for a folder of that name");
  const detail::Path model = detail::folder_of_model(find_with_progress(command.input));
  if (detail::holds_adapter(model)) {
    require(!detail::same_file(detail::find_base(model, command.settings.base.value_or("")), command.out),
            command.out,
            " holds the adapter's base model, which an export would destroy; choose another --out");
    require(command.format == "peft" || !detail::same_file(model, command.out),
            "the merged model would replace the adapter that it is made from; choose another --out");
  }
  require(command.weights == "f32" || !detail::same_file(model, command.out),
          "an export in 16 bits would replace the weights that it is made from; choose another --out");
  outlive_output();
}

void write_folder(const ExportCommand& command, const std::function<void()>& write) {
  const std::string& out = command.out;
  const auto obstacle = [&] {
    const std::vector<detail::Path> there = detail::all_model_files(out);
    return there.empty()
               ? ""
               : out + " already holds " + (holds_model(out) ? "a model" : there[0].filename().string());
  };
  command.write_unless_taken(detail::Path(out) / detail::kModelFile, obstacle, write);
}

void export_peft(const ExportCommand& command) {
  check_out_folder(command);
  const SavedLanguageModel saved = command.load(/*keep_adapter=*/true);
  write_folder(command, [&] { export_adapter(command.out, saved, parse_dtype(command.weights)); });
  const AttachedAdapter attached = saved.adapter.value_or(AttachedAdapter());
  if (detail::ModelFile::in(attached.base.folder))
    print_note(fmt::format(
        "The base is one of Flashtape's own models. Export {} too, and give that to PEFT as the base",
        attached.base.folder.string()));
  if (!attached.adapter.new_tokens.empty()) {
    print_note(
        "The adapter has new tokens, so vLLM and llama.cpp's converter reject it. For those, export the "
        "merged model, with --format hf or --format gguf");
    print_note(
        fmt::format("For PEFT, first call resize_token_embeddings({}) on a base model with fewer tokens, "
                    "and give generate() the generation config of {}",
                    saved.model->vocab(), command.out));
  }
  const std::string base = detail::name_for_peft(attached.base, command.out);
  if (command.json)
    return print_json({{"out", command.out}, {"base", base}, {"tokenizer", saved.tokenizer.has_value()}});
  print_line(
      fmt::format("Wrote an adapter for {} to {}; PeftModel.from_pretrained loads it", base, command.out));
}

void export_hugging_face(const ExportCommand& command) {
  check_out_folder(command);
  const SavedModel saved = load_to_export(command);
  write_folder(command, [&] { export_model(command.out, saved, parse_dtype(command.weights)); });
  report_export(command, saved, "transformers loads it with from_pretrained");
}

void export_gguf(const ExportCommand& command) {
  require(command.out.ends_with(".gguf"), "a GGUF file's name must end in .gguf, unlike ", command.out);
  detail::require_apart({command.out}, command.input_files());
  outlive_output();
  const SavedModel saved = load_to_export(command);
  if (!saved.tokenizer)
    fail("a GGUF file needs a tokenizer, and the model has none; name one with --tokenizer");
  const std::map<std::string, GgufWeights> types{{"f32", GgufWeights::f32},
                                                 {"bf16", GgufWeights::bf16},
                                                 {"f16", GgufWeights::f16},
                                                 {"q8_0", GgufWeights::q8_0}};
  const std::string modelfile = ollama_modelfile(command.out, *saved.tokenizer, saved.companions);
  const detail::Path beside = detail::Path(command.out).replace_extension(".Modelfile");
  const std::vector<detail::Path> outputs{command.out, beside};
  const auto write = [&] {
    for (const std::string& note :
         write_gguf(command.out, saved.model, *saved.tokenizer, saved.companions, types.at(command.weights)))
      print_note(note);
    modelfile.empty() ? detail::remove_file(beside) : detail::write_small_file(beside, modelfile);
  };
  const auto obstacle = [&] { return first_present(outputs); };
  command.write_unless_taken(command.out, obstacle, write);
  const std::string in_ollama = ", and Ollama after `ollama create NAME -f " + beside.string() + "`";
  report_export(command, saved, "llama.cpp runs it with -m" + (modelfile.empty() ? "" : in_ollama));
}

int ExportCommand::run() {
  format == "gguf" ? export_gguf(*this) : format == "peft" ? export_peft(*this) : export_hugging_face(*this);
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_export(CLI::App& parent, const Task& task) {
  return std::make_unique<ExportCommand>(parent, task);
}

}  // namespace ft::cli
