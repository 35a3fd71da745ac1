// What the trainer, runs, evaluation, generation and the measurements need of a model.
#pragma once

#include <map>

#include "flashtape/autograd/parameters.h"
#include "flashtape/models/pass.h"

namespace ft {

// A batch. The first dimension of each tensor counts its rows, which are its examples.
class NamedTensors {
 public:
  NamedTensors() = default;
  NamedTensors(std::initializer_list<std::pair<const std::string, Tensor>> tensors) : tensors_(tensors) {}

  // Throws, with the names that it has, if it lacks this one.
  const Tensor& operator[](const std::string& name) const;
  bool contains(const std::string& name) const { return tensors_.contains(name); }
  void set(const std::string& name, Tensor tensor) { tensors_[name] = std::move(tensor); }
  auto begin() const { return tensors_.begin(); }
  auto end() const { return tensors_.end(); }

  // Throws unless there is a tensor, and all have as many.
  int64_t rows() const;
  NamedTensors slice(int64_t begin, int64_t end) const;  // views of these rows
  NamedTensors to(Device device) const;
  // The batch with change(tensor) in place of each tensor.
  NamedTensors map(const std::function<Tensor(const Tensor&)>& change) const;

 private:
  std::map<std::string, Tensor> tensors_;
};

// Derive from it, add layers to parameters() in the constructor, and write loss().
class Model {
 public:
  explicit Model(Device device = Device::cpu, DType dtype = DType::f32) : parameters_(device, dtype) {}
  // A new loss for the parameters of another model.
  explicit Model(Parameters shared) : parameters_(std::move(shared)) {}
  virtual ~Model() = default;

  // One number: a mean over a batch that is on the model's device. On the GPU the trainer replays it as a
  // CUDA graph, so it must run the same ops for every batch of the same shapes, and read no value on the
  // host.
  virtual Var loss(const NamedTensors& batch, const Pass& pass) const = 0;
  // How many terms that mean has, for a batch on the CPU. With it, the trainer finds the mean of a whole step
  // however the step is divided among batches and ranks.
  virtual double count(const NamedTensors& batch) const { return static_cast<double>(batch.rows()); }
  // A run stores this, and resumes only a model that says the same. Put in it what the parameters' names and
  // shapes do not show, such as the number of heads.
  virtual std::string description() const { return ""; }

  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  Device device() const { return parameters_.device(); }
  DType dtype() const { return parameters_.dtype(); }

 private:
  Parameters parameters_;
};

// A model that predicts each next token, so it can also generate text, and train on packed documents and on a
// ring. Its batches have the i32 tensors "inputs" and "targets" [B, T], and negative targets do not count.
// A batch whose rows are packed with several sequences has "positions" too, which are 0 where one starts. The
// trainer and evaluate() then keep attention within each.
class LanguageModel : public Model {
 public:
  LanguageModel(int vocab, int context, Device device = Device::cpu, DType dtype = DType::f32)
      : Model(device, dtype), vocab_(vocab), context_(context) {}
  LanguageModel(int vocab, int context, Parameters shared)
      : Model(std::move(shared)), vocab_(vocab), context_(context) {}

  // Token ids [B, T], with T at most the context, to the last hidden states [B, T, C].
  virtual Var hidden(const Tensor& ids, const Pass& pass) const = 0;
  // Those to [B, T, vocab].
  virtual Var logits_of(const Var& hidden) const = 0;
  // A KV cache for one sequence. Without one, generation reads the whole text again for each token.
  virtual std::optional<KvCacheOptions> cache_layout() const { return std::nullopt; }

  // The cross-entropy of the logits.
  Var loss(const NamedTensors& batch, const Pass& pass) const override;
  double count(const NamedTensors& batch) const override;

  // [B, T, vocab], without dropout; or with `last_only`, [B, 1, vocab].
  Var logits(const Tensor& inputs, bool last_only = false) const;
  // The options of a cache that fits this model. Its capacity, the context, may be lowered.
  KvCacheOptions cache_options(int sequences = 1) const;
  // Appends each row of `inputs` to one of the cache's `sequences`, and returns what comes next: [B, vocab].
  // `preceding` is as for Pass::with_cache, and only a model that looks at earlier ids needs it.
  Tensor next_logits(const Tensor& inputs, KvCache& cache, const std::vector<int>& sequences = {0},
                     const Tensor& preceding = {}) const;

  int vocab() const { return vocab_; }
  int context() const { return context_; }

 private:
  int vocab_, context_;
};

namespace detail {
bool is_packed(const Model& model, const NamedTensors& batch);
// Where each sequence of a packed batch starts, and where the last one ends.
std::vector<int32_t> sequence_offsets(const NamedTensors& batch);
// The pass for a batch that may be packed.
Pass pass_for_batch(const Pass& pass, const Model& model, const NamedTensors& batch);
}  // namespace detail

}  // namespace ft
