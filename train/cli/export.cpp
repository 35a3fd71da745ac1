// Writing a model in the formats of other programs.
#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/family.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/adapter_file.h"

namespace ft::cli {
namespace {

SavedModel load_to_export(const Context& context) {
  return detail::as_gpt(
      load_to_use(context, Device::cpu, DType::f32),
      "a speedrun model cannot be exported: transformers has no architecture with its value tables and its "
      "guesses from the text so far, and neither has llama.cpp");
}

void report_export(const Arguments& args, const SavedModel& saved, const std::string& how_to_use) {
  const std::string type(
      detail::family_that_holds(saved.model.config(), saved.companions.model_type()).model_type);
  if (args.json)
    return print_json({{"out", args.out}, {"model_type", type}, {"tokenizer", saved.tokenizer.has_value()}});
  print_line(fmt::format("Wrote a {} model{} to {}; {}", type,
                         saved.tokenizer ? " and its tokenizer" : " with no tokenizer (--tokenizer adds one)",
                         args.out, how_to_use));
}

// For an export that is a folder.
void check_out_folder(const Context& context) {
  const Arguments& args = context.args;
  require(args.weights != "q8_0",
          "transformers does not read q8_0 weights; add --format gguf, or choose f32, bf16 or f16");
  require(!args.format.empty() || !args.out.ends_with(".gguf"), args.out,
          " is named as a GGUF file; add --format gguf, or --format hf for a folder of that name");
  const detail::Path model = detail::folder_of_model(find_with_progress(args.model));
  if (detail::holds_adapter(model)) {
    require(!detail::same_file(detail::find_base(model, context.settings.base.value_or("")), args.out),
            args.out, " holds the adapter's base model, which an export would destroy; choose another --out");
    require(args.format == "peft" || !detail::same_file(model, args.out),
            "the merged model would replace the adapter that it is made from; choose another --out");
  }
  require(args.weights == "f32" || !detail::same_file(model, args.out),
          "an export in 16 bits would replace the weights that it is made from; choose another --out");
  outlive_output();
}

void write_folder(const Context& context, const std::function<void()>& write) {
  const std::string& out = context.args.out;
  const auto obstacle = [&] {
    const std::vector<detail::Path> there = detail::all_model_files(out);
    return there.empty()
               ? ""
               : out + " already holds " + (holds_model(out) ? "a model" : there[0].filename().string());
  };
  write_unless_taken(context, detail::Path(out) / detail::kModelFile, obstacle, write);
}

void export_peft(const Context& context) {
  const Arguments& args = context.args;
  check_out_folder(context);
  const SavedLanguageModel saved = load_to_use(context, Device::cpu, DType::f32, /*keep_adapter=*/true);
  write_folder(context, [&] { export_adapter(args.out, saved, parse_dtype(args.weights)); });
  const AttachedAdapter attached = saved.adapter.value_or(AttachedAdapter());
  if (detail::own_file_in(attached.base.folder))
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
                    saved.model->vocab(), args.out));
  }
  const std::string base = detail::name_for_peft(attached.base, args.out);
  if (args.json)
    return print_json({{"out", args.out}, {"base", base}, {"tokenizer", saved.tokenizer.has_value()}});
  print_line(
      fmt::format("Wrote an adapter for {} to {}; PeftModel.from_pretrained loads it", base, args.out));
}

void export_hugging_face(const Context& context) {
  const Arguments& args = context.args;
  check_out_folder(context);
  const SavedModel saved = load_to_export(context);
  write_folder(context, [&] { export_model(args.out, saved, parse_dtype(args.weights)); });
  report_export(args, saved, "transformers loads it with from_pretrained");
}

void export_gguf(const Context& context) {
  const Arguments& args = context.args;
  require(args.out.ends_with(".gguf"), "a GGUF file's name must end in .gguf, unlike ", args.out);
  detail::require_apart({args.out}, context.input_files());
  outlive_output();
  const SavedModel saved = load_to_export(context);
  if (!saved.tokenizer)
    fail("a GGUF file needs a tokenizer, and the model has none; name one with --tokenizer");
  const std::map<std::string, GgufWeights> types{{"f32", GgufWeights::f32},
                                                 {"bf16", GgufWeights::bf16},
                                                 {"f16", GgufWeights::f16},
                                                 {"q8_0", GgufWeights::q8_0}};
  const std::string modelfile = ollama_modelfile(args.out, *saved.tokenizer, saved.companions);
  const detail::Path beside = detail::Path(args.out).replace_extension(".Modelfile");
  const std::vector<detail::Path> outputs{args.out, beside};
  const auto write = [&] {
    for (const std::string& note :
         write_gguf(args.out, saved.model, *saved.tokenizer, saved.companions, types.at(args.weights)))
      print_note(note);
    modelfile.empty() ? detail::remove_file(beside) : detail::write_small_file(beside, modelfile);
  };
  const auto obstacle = [&] { return first_present(outputs); };
  write_unless_taken(context, args.out, obstacle, write);
  const std::string in_ollama = ", and Ollama after `ollama create NAME -f " + beside.string() + "`";
  report_export(args, saved, "llama.cpp runs it with -m" + (modelfile.empty() ? "" : in_ollama));
}

}  // namespace

int export_command(const Context& context) {
  require(context.settings.dtype.value_or("f32") == "f32",
          "export reads the master weights, in f32 only; --weights chooses what it writes");
  const std::string& format = context.args.format;
  format == "gguf"   ? export_gguf(context)
  : format == "peft" ? export_peft(context)
                     : export_hugging_face(context);
  return 0;
}

}  // namespace ft::cli
