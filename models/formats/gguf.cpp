// A GPT as one of llama.cpp's architectures: gpt2, llama, qwen2, qwen3 or gemma3.
#include "flashtape/models/formats/gguf.h"

#include <cmath>

#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/gguf_file.h"
#include "flashtape/models/formats/weight_names.h"
#include "flashtape/models/vocabulary.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/reduce/reduce.h"

namespace ft {
namespace {

using namespace detail;

class GgufModel {
 public:
  GgufModel(const Gpt& model, const Family& family)
      : c_(model.config()), architecture_(family.gguf_architecture) {
    refuse_what_it_lacks();
    file.set("general.architecture", architecture_);
    set_sizes();
    if (!family.is_gpt2()) set_rope();
    if (architecture_ == "gemma3") set_gemma_keys();
  }

  void add_weights(const std::vector<NamedWeight>& weights, GgufWeights asked) {
    constexpr std::array<uint32_t, 4> kFileTypes{0, 32, 1, 7};  // in the order of GgufWeights
    file.set("general.file_type", kFileTypes[static_cast<size_t>(asked)]);
    file.set("general.quantization_version", uint32_t{2});
    int unquantized = 0;
    for (const NamedWeight& weight : weights) {
      const bool is_matrix = weight.view.rank() == 2 && weight.gguf != "position_embd.weight";
      const bool has_odd_rows =
          is_matrix && asked == GgufWeights::q8_0 && weight.view.dim(1) % GgufFile::kQ8Block != 0;
      unquantized += has_odd_rows ? 1 : 0;
      file.add_tensor(weight.gguf, weight.view.shape(),
                      !is_matrix     ? GgufWeights::f32
                      : has_odd_rows ? GgufWeights::f16
                                     : asked,
                      [this, weight] { return values_of(weight); });
    }
    if (unquantized > 0)
      notes.push_back(
          join(unquantized, " matrices are in f16, since Q8_0 needs rows that are a multiple of 32 long"));
  }

  GgufFile file;
  std::vector<std::string> notes;

 private:
  void set_count(const char* key, int value) {
    file.set(architecture_ + "." + key, static_cast<uint32_t>(value));
  }
  void set_number(const char* key, double value) {
    file.set(architecture_ + "." + key, static_cast<float>(value));
  }

  void refuse_what_it_lacks() const {
    const auto lacks = [&](bool model_has_it, const char* what) {
      require(!model_has_it, "llama.cpp's ", architecture_, " has no ", what,
              "; export this model with --format hf");
    };
    lacks(c_.activation_kind() == ActivationKind::gelu_erf, "exact GELU");
    lacks(c_.bias && (architecture_ == "qwen3" || architecture_ == "gemma3"), "biases in attention");
    lacks(c_.rope_scaling.original_context != 0 && architecture_ != "llama",
          "RoPE scaling of Llama 3's kind");
    lacks(architecture_ == "qwen2" && c_.heads * c_.head_size != c_.width, "head size of its own");
    lacks(architecture_ == "gemma3" && !has_regular_windows(),
          "order of layers but a full one after every few sliding ones");
  }

  // The number of layers up to and with the first that sees every token.
  int window_period() const {
    int layer = 0;
    while (layer < c_.layers && c_.window_of(layer).left >= 0) ++layer;
    return layer + 1;
  }

  bool has_regular_windows() const {
    for (int layer = 0; layer < c_.layers; ++layer) {
      if ((c_.window_of(layer).left < 0) != ((layer + 1) % window_period() == 0)) return false;
    }
    return true;
  }

  int window() const { return c_.windows.empty() ? 0 : std::ranges::max(c_.windows); }

  void set_sizes() {
    const bool ignores_window = architecture_ != "gemma3" && window() != 0 && window() < c_.context;
    if (ignores_window)
      notes.push_back(join("llama.cpp's ", architecture_,
                           " has no sliding window, so the file's context is the window's ", window(),
                           " tokens"));
    set_count("context_length", ignores_window ? window() : c_.context);
    set_count("vocab_size", c_.vocab);
    set_count("embedding_length", c_.width);
    set_count("block_count", c_.layers);
    set_count("feed_forward_length", c_.hidden);
    set_count("attention.head_count", c_.heads);
    set_count("attention.head_count_kv", c_.kv_heads);
    set_count("attention.key_length", c_.head_size);
    set_count("attention.value_length", c_.head_size);
    set_number(architecture_ == "gpt2" ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon",
               c_.norm_epsilon);
  }

  void set_rope() {
    set_count("rope.dimension_count", c_.head_size);
    set_number("rope.freq_base", c_.rope_theta);
    if (c_.rope_scaling.original_context != 0) {
      file.add_tensor("rope_freqs.weight", {c_.head_size / 2}, GgufWeights::f32,
                      [this] { return frequency_divisors(); });
    } else if (c_.rope_scaling.factor != 1) {
      file.set(architecture_ + ".rope.scaling.type", std::string("linear"));
      set_number("rope.scaling.factor", c_.rope_scaling.factor);
    }
  }

  // At position 1, a pair's angle is its frequency.
  Tensor frequency_divisors() const {
    const int half = c_.head_size / 2;
    const auto row =
        rotary_table(Tensor::from<int32_t>({1}), c_.head_size, c_.rope_theta, DType::f64, c_.rope_scaling)
            .to_vector<double>();
    std::vector<double> divisors(half);
    for (int i = 0; i < half; ++i)
      divisors[i] = std::pow(c_.rope_theta, -1.0 * i / half) / std::atan2(row[half + i], row[i]);
    return Tensor::from(divisors);
  }

  void set_gemma_keys() {
    if (c_.logit_softcap != 0) set_number("final_logit_softcapping", c_.logit_softcap);
    if (window() == 0) return;
    set_count("attention.sliding_window", window());
    set_count("attention.sliding_window_pattern", window_period());
    set_number("rope.freq_base_swa", c_.window_rope_theta != 0 ? c_.window_rope_theta : c_.rope_theta);
  }

  Tensor values_of(const NamedWeight& weight) const {
    const auto is = [&](const char* layer) { return weight.gguf.find(layer) != std::string::npos; };
    if (architecture_ == "llama" && (is(".attn_q.") || is(".attn_k."))) {
      // Its RoPE pairs neighbours, where ours pairs element i of a head with element i + D / 2.
      const int64_t heads = weight.view.dim(0) / c_.head_size;
      return weight.view.reshape({heads, 2, c_.head_size / 2, -1}).transpose(1, 2);
    }
    if (architecture_ == "gemma3" && is(".attn_q_norm.")) {
      // It has no key for the scores' scale, and takes any model of 62 layers for Gemma 3 27B. So the
      // difference goes into q.
      const double its_scale = 1 / std::sqrt(c_.layers == 62 ? c_.width / c_.heads : c_.head_size);
      const double our_scale = c_.attention_scale != 0 ? c_.attention_scale : 1 / std::sqrt(c_.head_size);
      return (weight.view.to(DType::f32) * (our_scale / its_scale)).value();
    }
    return weight.view;
  }

  const GptConfig& c_;
  std::string architecture_;
};

// llama.cpp's programs take these as their defaults.
void set_sampling_keys(GgufFile& file, const SamplingOptions& sampling) {
  file.set("general.sampling.temp", static_cast<float>(sampling.temperature));
  file.set("general.sampling.top_k", int32_t{sampling.top_k});
  file.set("general.sampling.top_p", static_cast<float>(sampling.top_p));
  file.set("general.sampling.min_p", static_cast<float>(sampling.min_p));
  file.set("general.sampling.penalty_repeat", static_cast<float>(sampling.repetition_penalty));
}

// A copy of the model in which this token's logit is the mean of the others'.
Gpt with_mean_row(const Gpt& model, int32_t id) {
  Gpt copy = model.clone();
  for (const std::string& table : token_table_names(copy)) {
    const Tensor rows = model.parameters().entry(table + ".weight").unpadded().to(DType::f32);
    set_token_rows(copy, table, {id}, mean(rows, 0).value().reshape({1, -1}));
  }
  return copy;
}

}  // namespace

std::vector<std::string> write_gguf(const Path& file, const Gpt& model, const Tokenizer& tokenizer,
                                    const CompanionFiles& companions, GgufWeights weights) {
  model.require_as_configured("export");
  if (companions.end_tokens(tokenizer).empty()) {
    // llama.cpp would take some ordinary token for the end of a text. The new one is rarer than most others.
    const Tokenizer with_end = tokenizer.with_special_tokens({std::string(kEndOfText)});
    return write_gguf(file, with_mean_row(model, with_end.end_of_text().value_or(0)), with_end, companions,
                      weights);
  }
  const Family& family = family_that_holds(model.config(), companions.model_type());
  GgufModel gguf(model, family);
  set_tokenizer_keys(gguf.file, tokenizer, companions, model.vocab());
  if (companions.chat_template()) set_sampling_keys(gguf.file, companions.sampling());
  gguf.add_weights(list_weights(model, family), weights);
  Transaction with_any_missing_folders(file);
  gguf.file.write(file);
  with_any_missing_folders.commit();
  return gguf.notes;
}

}  // namespace ft
