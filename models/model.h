// Model and LanguageModel, the interfaces through which training, evaluation, generation and measurement use
// a model; and NamedTensors, the batch that a model receives.
#pragma once

#include <map>
#include <variant>

#include "flashtape/models/block.h"

namespace ft {

// A batch, as tensors by name. The first dimension of each tensor is the batch dimension, whose entries we
// call rows.
class NamedTensors {
 public:
  NamedTensors() = default;
  NamedTensors(std::initializer_list<std::pair<const std::string, Tensor>> tensors) : tensors_(tensors) {}

  // Throws if the batch has no tensor of this name. The error lists the names that it has.
  const Tensor& operator[](const std::string& name) const;
  bool contains(const std::string& name) const { return tensors_.contains(name); }
  void set(const std::string& name, Tensor tensor) { tensors_[name] = std::move(tensor); }
  auto begin() const { return tensors_.begin(); }
  auto end() const { return tensors_.end(); }

  // Returns the batch size. Throws if there is no tensor, or if the tensors' first dimensions differ.
  int64_t rows() const;
  NamedTensors slice(int64_t begin, int64_t end) const;  // views of the rows [begin, end)
  NamedTensors to(Device device) const;
  // Returns a batch with change(tensor) in place of each tensor.
  NamedTensors map(const std::function<Tensor(const Tensor&)>& change) const;

 private:
  std::map<std::string, Tensor> tensors_;
};

// What a function that makes a model is asked for.
struct ModelSetup {
  Device device;
  DType dtype;
  int context;  // the sequence length of the batches that the model will get
};

// A layer of a model, as Model::list_layers() names it.
using LayerRef = std::variant<Block*, Attention*, Mlp*, Linear*, Embedding*, Positions*>;

// The base of every trainable model. Derive from it, add layers to parameters() in the constructor, and
// override loss().
class Model {
 public:
  explicit Model(Device device = Device::cpu, DType dtype = DType::f32) : parameters_(device, dtype) {}
  // Shares the parameters of another model, to train them with a different loss.
  explicit Model(Parameters shared) : parameters_(std::move(shared)) {}
  virtual ~Model() = default;

  // Returns the mean loss, a scalar, of a batch that is on the model's device. On the GPU the trainer replays
  // it as a CUDA graph, so it must run the same ops for every batch of the same shapes, and read no value on
  // the host.
  virtual Var loss(const NamedTensors& batch, const Pass& pass) const = 0;
  // Returns the number of terms that loss() averages over, for a batch on the CPU. The trainer weights losses
  // by it, so a step's mean does not depend on how the step is divided among batches and ranks.
  virtual double count(const NamedTensors& batch) const { return static_cast<double>(batch.rows()); }
  // Whether the ops of loss() depend on a batch's values, as when its rows only name examples of any lengths.
  // Such a model gets its batches on the CPU, and runs without a CUDA graph. In a memory::DryRun the batches
  // have no values, so it should take the largest that it can meet.
  virtual bool is_dynamic() const { return false; }
  // A dynamic model may add to the rows that loss() will get, such as replies that it samples. With no tape,
  // it is given all of this rank's rows of a step at once, and returns as many. A step of 0 is evaluation.
  virtual NamedTensors prepare(const NamedTensors& rows, int /*step*/) const { return rows; }
  // A run stores this text, and resumes only with a model that returns the same. Include what the parameters'
  // names and shapes do not show, such as the number of heads.
  virtual std::string description() const { return ""; }
  // Lists the layers that may be changed from outside. LoRA adapts the linear layers among them and within
  // them, split_over() splits the blocks, attention layers and MLPs, and new tokens get rows in the
  // embeddings.
  virtual std::vector<LayerRef> list_layers() { return {}; }
  // Divides the listed layers among these ranks, as --tensor asks. Throws if there are several ranks and no
  // such layer. Copies of the model that were made before must not be used afterwards.
  virtual void split_over(const Group& group);

  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  Device device() const { return parameters_.device(); }
  DType dtype() const { return parameters_.dtype(); }

 private:
  Parameters parameters_;
};

// A next-token predictor, which can also generate text, and train on packed documents and with ring
// attention. `context` is its maximum sequence length.
// Its batches have the i32 tensors "inputs" and "targets" [B, T], and negative targets are ignored. If rows
// hold several packed sequences, the batch also has "positions" [B, T], which is 0 where a sequence starts.
// Attention then stays within each sequence. For such a batch, the trainer and evaluate() give any Model a
// pass that does so.
class LanguageModel : public Model {
 public:
  LanguageModel(int vocab, int context, Device device = Device::cpu, DType dtype = DType::f32)
      : Model(device, dtype), vocab_(vocab), context_(context) {}
  LanguageModel(int vocab, int context, Parameters shared)
      : Model(std::move(shared)), vocab_(vocab), context_(context) {}

  // Maps token ids [B, T], with T at most the context, to the last hidden states [B, T, C].
  virtual Var hidden(const Tensor& ids, const Pass& pass) const = 0;
  // Maps hidden states [B, T, C] to logits [B, T, vocab].
  virtual Var logits_of(const Var& hidden) const = 0;
  // Returns the log-probability [B, T] that the hidden states give each target, or 0 for a negative one. By
  // default, it calls logits_of() on a few tokens at a time, and again in backward. Embedding has a faster
  // way.
  virtual Var log_probabilities_of(const Var& hidden, const Tensor& targets) const;
  // Returns the options of a KV cache for one sequence. If it returns none, generation processes the whole
  // text again for each token.
  virtual std::optional<KvCacheOptions> cache_layout() const { return std::nullopt; }

  // Gives each listed Embedding that has a row for every token more rows, which are zero. It does nothing if
  // the vocabulary is that large already. Copies of the model that were made before must not be used
  // afterwards.
  virtual void grow_vocab(int vocab);

  // The mean cross-entropy of the logits, and the number of targets that are not negative.
  Var loss(const NamedTensors& batch, const Pass& pass) const override;
  double count(const NamedTensors& batch) const override;

  // Returns the logits [B, T, vocab], without dropout. With `last_only`, returns the last token's,
  // [B, 1, vocab].
  Var logits(const Tensor& inputs, bool last_only = false) const;
  // Returns the options of a KV cache for this model. You may lower their capacity, which is the context.
  // Throws if the model has no cache_layout().
  KvCacheOptions cache_options(int sequences = 1) const;
  // Appends row b of `inputs` [B, T] to the cache's sequence sequences[b], and returns the next token's
  // logits, [B, vocab]. `preceding` is as in Pass::with_cache; only a model that uses Pass::history needs it.
  Tensor next_logits(const Tensor& inputs, KvCache& cache, const std::vector<int>& sequences = {0},
                     const Tensor& preceding = {}) const;

  int vocab() const { return vocab_; }
  int context() const { return context_; }

 private:
  int vocab_, context_;
};

// Returns the "positions" of packed rows in which each `start` token of the ids [B, T] begins a document.
Tensor document_positions(const Tensor& ids, int32_t start);

namespace detail {
// The listed embeddings that have a row for each token. A tied head is there twice.
std::vector<Embedding*> token_tables(LanguageModel& model);
// Whether a listed layer has a vector for each position, so that the context cannot grow.
bool has_learned_positions(Model& model);
// Rounds the size of a batch up to one of `sizes` in each doubling, on the GPU. There, each new size costs
// the tuning of its matrix products.
int64_t common_size(int64_t size, Device device, int sizes = 8);
// The batch that the model's loss takes for these rows.
NamedTensors batch_for(const Model& model, const NamedTensors& rows, int step);
bool is_packed(const Model& model, const NamedTensors& batch);
// Where each sequence of a packed batch starts, and where the last one ends.
std::vector<int32_t> sequence_offsets(const NamedTensors& batch);
// The pass for a batch that may be packed. A pass that has positions is taken to be that already.
Pass pass_for_batch(const Pass& pass, const Model& model, const NamedTensors& batch);
}  // namespace detail

}  // namespace ft
