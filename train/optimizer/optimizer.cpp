#include "flashtape/train/optimizer/optimizer.h"

#include "flashtape/autograd/observer.h"
#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/matmul/gemm.h"
#include "flashtape/ops/reduce/reduce.h"
#include "flashtape/ops/view/view.h"
#include "flashtape/train/optimizer/formulas.h"

namespace ft {

using namespace detail;

namespace {

// The matrix with the same singular vectors, and singular values near 1. From a norm of at most 1, each of
// five Newton-Schulz steps maps a singular value s to a s + b s^3 + c s^5, with Jordan's coefficients.
Tensor orthogonalised(const Tensor& matrix) {
  constexpr double kA = 3.4445, kB = -4.7750, kC = 2.0315;
  const bool tall = matrix.dim(0) > matrix.dim(1);
  const Var wide = cast(matrix, accumulator_of(matrix.dtype()));
  Tensor x = (wide / (sqrt(sum(wide * wide)) + 1e-20)).value().to(matrix.dtype());
  const int64_t size = std::min(x.dim(0), x.dim(1));
  for (int step = 0; step < 5; ++step) {
    const Tensor gram = Tensor::empty({size, size}, x.dtype(), x.device());
    gemm(tall ? x.transpose(0, 1) : x, tall ? x : x.transpose(0, 1), {gram});
    const Tensor polynomial = (Var(gram) * kB).value(), next = (Var(x) * kA).value();
    gemm(gram, gram, {polynomial, true}, {.scale = kC});
    gemm(tall ? x : polynomial, tall ? polynomial : x, {next, true});
    x = next;
  }
  return x;
}

// Evenly, but that Muon needs its matrices whole.
std::vector<int64_t> cut_shards(const Parameters& parameters, int shards, int64_t muon_end) {
  std::vector<int64_t> starts;
  for (int shard = 0; shard <= shards; ++shard) {
    int64_t start = parameters.flat().master.numel() / 128 * shard / shards * 128;
    for (const Parameters::Entry& entry : parameters.entries()) {
      const int64_t into = start - entry.offset, size = round_up(entry.master.numel(), 128);
      if (entry.offset < muon_end && 0 < into && into < size)
        start = entry.offset + (2 * into < size ? 0 : size);
    }
    starts.push_back(start);
  }
  return starts;
}

}  // namespace

Optimizer::Optimizer(const Parameters& parameters, const OptimizerOptions& options)
    : parameters_(parameters),
      options_(options),
      muon_end_(options.muon ? parameters.flat().linear_elements : 0) {
  starts_ = cut_shards(parameters, options.shard ? options.group.size() : 1, muon_end_);
  begin_ = starts_[options.shard ? options.group.rank() : 0];
  end_ = starts_[options.shard ? options.group.rank() + 1 : 1];
  adamw_begin_ = std::clamp(muon_end_, begin_, end_);
  require(0 <= options.muon_momentum && options.muon_momentum < 1 && options.muon_scale >= 0,
          "optimizer: Muon needs a momentum in [0, 1) and a scale of 0 or more");
  require(0 <= options.beta1 && options.beta1 < 1 && 0 <= options.beta2 && options.beta2 < 1,
          "optimizer: the betas must be in [0, 1), got ", options.beta1, " and ", options.beta2);
  require(options.epsilon > 0, "optimizer: epsilon must be positive, got ", options.epsilon);
  require(options.weight_decay >= 0, "optimizer: the weight decay cannot be negative, got ",
          options.weight_decay);
  require(options.clip >= 0, "optimizer: the clipping norm cannot be negative, got ", options.clip);
  const Tensor& master = parameters_.flat().master;
  const auto zeros = [&](const Shape& shape, DType dtype) {
    Tensor result = Tensor::empty(shape, dtype, master.device(), Role::optimizer);
    result.fill(0);
    return result;
  };
  mean_ = zeros({end_ - begin_}, master.dtype());
  variance_ = zeros({end_ - adamw_begin_}, master.dtype());
  learning_rate_ = zeros({}, master.dtype());
  steps_ = zeros({}, DType::i32);
  factors_ = zeros({sizeof(StepFactors<float>) / sizeof(float)}, master.dtype());
  set_learning_rate(options.learning_rate);
}

void Optimizer::set_learning_rate(double rate) {
  require(rate >= 0 && std::isfinite(rate), "optimizer: the learning rate must be 0 or more, got ", rate);
  learning_rate_.fill(rate);
}

double Optimizer::gradient_norm() const { return factors_.select(0, 0).item(); }
int Optimizer::steps() const { return static_cast<int>(steps_.item()); }

// A buffer that starts at `first` in the flat ones, from the part of it that each rank has.
Tensor Optimizer::gathered(const Tensor& own, int64_t first) const {
  const Group& group = options_.group;
  if (starts_.size() == 2) return own;
  Tensor whole = group.rank() == 0 ? Tensor::empty({starts_.back() - first}, own.dtype()) : Tensor();
  for (int rank = 0; rank < group.size(); ++rank) {
    const int64_t begin = std::max(first, starts_[rank]), end = std::max(first, starts_[rank + 1]);
    const Tensor part =
        rank == group.rank() ? own.to(Device::cpu) : Tensor::empty({end - begin}, own.dtype());
    group.broadcast(part, rank).wait();
    if (whole.defined()) whole.slice(0, begin - first, end - first).copy_from(part);
  }
  return whole;
}

std::map<std::string, Tensor> Optimizer::state() const {
  const Tensor mean = gathered(mean_, 0), variance = gathered(variance_, muon_end_);
  if (!mean.defined()) return {};
  std::map<std::string, Tensor> named{{"steps", steps_}};
  for (const Parameters::Entry& entry : parameters_.entries()) {
    named["mean/" + entry.name] = Parameters::part_of(mean, entry);
    if (entry.offset >= muon_end_)
      named["variance/" + entry.name] = Parameters::part_of(variance, entry, muon_end_);
  }
  return named;
}

void Optimizer::load_state(const std::function<void(const std::string&, const Tensor&)>& read) {
  read("steps", steps_);
  for (const Parameters::Entry& entry : parameters_.entries()) {
    const auto load = [&](const char* prefix, const Tensor& buffer, int64_t first) {
      const int64_t begin = std::max(first, entry.offset),
                    end = std::min(end_, entry.offset + entry.master.numel());
      if (begin >= end) return;
      if (end - begin == entry.master.numel())
        return read(prefix + entry.name, Parameters::part_of(buffer, entry, first));
      const Tensor whole = Tensor::empty(entry.master.shape(), buffer.dtype());  // a shard ends within it
      read(prefix + entry.name, whole);
      buffer.slice(0, begin - first, end - first)
          .copy_from(whole.reshape({-1}).slice(0, begin - entry.offset, end - entry.offset));
    };
    load("mean/", mean_, begin_);
    load("variance/", variance_, adamw_begin_);
  }
}

// Summed as rows of 128, which the flat buffers are whole multiples of, so that the GPU reads them wide.
Tensor detail::squared_norm(const Tensor& flat) {
  Tensor squares;
  dispatch_floating(flat.dtype(), [&]<class T>() {
    squares =
        sum_terms(flat.device(), 1, flat.numel() / 128, 128, SquareTerm<Real<T>>{{flat.data<Real<T>>()}});
  });
  return sum_to(squares, {1, 1, 1});
}

template <class T>
void Optimizer::adamw_step() {
  using R = Real<T>;
  const Parameters::Flat& flat = parameters_.flat();
  const AdamWUpdate<T> update{.beta1 = R(options_.beta1),
                              .beta2 = R(options_.beta2),
                              .epsilon = R(options_.epsilon),
                              .matrix_elements = flat.matrix_elements - adamw_begin_,
                              .factors = static_cast<const StepFactors<R>*>(factors_.raw()),
                              .grad = flat.grad.data<R>() + adamw_begin_,
                              .master = flat.master.mutable_data<R>() + adamw_begin_,
                              .mean = mean_.mutable_data<R>() + (adamw_begin_ - begin_),
                              .variance = variance_.mutable_data<R>(),
                              .value = flat.value.mutable_data<T>() + adamw_begin_};
  run_as<T>(parameters_.device(), Each<AdamWUpdate<T>>{variance_.numel(), update});
}

// An orthogonal matrix's elements have a root mean square of 1 / sqrt(its longer side).
template <class T>
void Optimizer::muon_step(const Parameters::Entry& entry) {
  using R = Real<T>;
  const auto* factors = static_cast<const StepFactors<R>*>(factors_.raw());
  Tensor direction = Tensor::like(entry.var.value());
  const MuonMomentum<T> momentum{R(options_.muon_momentum), factors, entry.var.grad().data<R>(),
                                 mean_.mutable_data<R>() + (entry.offset - begin_),
                                 direction.mutable_data<T>()};
  run_as<T>(direction.device(), Each<MuonMomentum<T>>{direction.numel(), momentum});
  direction = orthogonalised(direction);
  const MuonUpdate<T> update{R(options_.muon_scale * std::sqrt(std::max(direction.dim(0), direction.dim(1)))),
                             factors, direction.data<T>(), entry.master.mutable_data<R>(),
                             entry.var.value().mutable_data<T>()};
  run_as<T>(direction.device(), Each<MuonUpdate<T>>{direction.numel(), update});
}

void Optimizer::share_weights() const {
  const Parameters::Flat& flat = parameters_.flat();
  std::vector<Transfer> transfers(options_.group.size());
  for (int rank = 0; rank < options_.group.size(); ++rank)
    transfers[rank] = options_.group.broadcast(flat.master.slice(0, starts_[rank], starts_[rank + 1]), rank);
  for (Transfer& transfer : transfers) transfer.wait();
  if (flat.value.dtype() != flat.master.dtype()) flat.value.copy_from(flat.master);
}

void Optimizer::step() {
  for (const Parameters::Entry& entry : parameters_.entries()) entry.var.grad();  // zeroes any that is stale
  const Parameters::Flat& flat = parameters_.flat();
  const Tensor squares = squared_norm(flat.grad.slice(0, begin_, end_));
  if (options_.shard) options_.group.all_reduce(squares).wait();
  dispatch_floating(parameters_.dtype(), [&]<class T>() {
    using R = Real<T>;
    const StartStep<R> start{options_.clip,
                             options_.beta1,
                             options_.beta2,
                             options_.weight_decay,
                             squares.data<R>(),
                             learning_rate_.data<R>(),
                             steps_.mutable_data<int32_t>(),
                             static_cast<StepFactors<R>*>(factors_.mutable_raw())};
    run_as<T>(parameters_.device(), Each<StartStep<R>>{1, start});
    adamw_step<T>();
    for (const Parameters::Entry& entry : parameters_.entries()) {
      if (begin_ <= entry.offset && entry.offset < adamw_begin_) muon_step<T>(entry);
    }
  });
  if (starts_.size() > 2) share_weights();
  parameters_.zero_grad();
  if (Observer::any())
    Observer::notify({"optimizer",
                      false,
                      true,
                      {flat.grad, flat.master, mean_, variance_},
                      {flat.master, mean_, variance_},
                      {},
                      true});
}

}  // namespace ft
