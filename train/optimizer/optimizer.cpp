// Cuts the flat buffers into spans that are updated alike, and gives each to its rule.
#include "flashtape/train/optimizer/optimizer.h"

#include <atomic>
#include <iostream>
#include <span>

#include "flashtape/autograd/observer.h"
#include "flashtape/core/gpu.h"
#include "flashtape/core/map.h"
#include "flashtape/train/layout.h"
#include "flashtape/train/optimizer/buckets.h"
#include "flashtape/train/optimizer/formulas.h"
#include "flashtape/train/optimizer/shards.h"
#include "flashtape/train/optimizer/split_gradients.h"

namespace ft {

using namespace detail;

namespace detail {

// How one parameter is updated.
struct Assignment {
  Parameters::Entry entry;
  const ParameterGroup* group;  // or null
  UpdateRule rule;
  double weight_decay;

  bool needs_whole_matrix() const { return std::holds_alternative<MuonRule>(rule); }
  bool is_sparse() const { return std::holds_alternative<SparseRmsRule>(rule); }
  // The width of a table whose unused rows can be skipped, or else 0. It must end with no padding.
  int64_t sparse_width() const {
    const Tensor& table = entry.master;
    return is_sparse() && table.rank() == 2 && table.numel() % Parameters::kAlignment == 0 ? table.dim(1) : 0;
  }
  bool shares_span_with(const Assignment& other) const {
    return group == other.group && rule.index() == other.rule.index() && weight_decay == other.weight_decay &&
           !needs_whole_matrix() && sparse_width() == other.sparse_width();
  }
  std::vector<std::string> state_names() const {
    return std::visit([](const auto& settings) { return detail::state_names(settings); }, rule);
  }
};

}  // namespace detail

namespace {

void check_options(const OptimizerOptions& options, const Parameters& parameters) {
  check(AdamWRule{options.beta1, options.beta2, options.epsilon});
  check(options.muon_rule);
  require(options.weight_decay >= 0, "optimizer: the weight decay cannot be negative, got ",
          options.weight_decay);
  require(options.clip >= 0, "optimizer: the clipping norm cannot be negative, got ", options.clip);
  for (const ParameterGroup& group : options.parameter_groups) {
    group.parameters.require_match(parameters.entries());
    if (group.rule) std::visit([](const auto& settings) { check(settings); }, *group.rule);
    require(group.rate_scale >= 0 && std::isfinite(group.rate_scale) && group.weight_decay.value_or(0) >= 0,
            "optimizer: a group's rate scale and weight decay must be 0 or more");
  }
  require(
      parameters.entries().empty() || !std::ranges::all_of(parameters.entries(), &Parameters::Entry::frozen),
      "optimizer: every parameter is frozen, so there is nothing to train");
}

Assignment assign(const Parameters::Entry& entry, const OptimizerOptions& options) {
  Assignment result{entry, nullptr, AdamWRule{options.beta1, options.beta2, options.epsilon},
                    entry.kind == Parameters::Kind::vector ? 0 : options.weight_decay};
  if (options.muon && entry.kind == Parameters::Kind::linear) result.rule = options.muon_rule;
  for (const ParameterGroup& group : options.parameter_groups) {
    if (!group.parameters(entry)) continue;
    result = {entry, &group, group.rule.value_or(result.rule),
              group.weight_decay.value_or(result.weight_decay)};
    break;
  }
  require(!result.needs_whole_matrix() || entry.master.rank() == 2,
          "optimizer: Muon takes only matrices, and '", entry.name, "' is ", entry.master.shape());
  if (const int64_t rows = result.group != nullptr ? result.group->muon_rows : 0;
      rows != 0 && result.needs_whole_matrix())
    require(rows > 0 && entry.master.dim(0) % rows == 0, "optimizer: blocks of ", rows,
            " rows do not divide '", entry.name, "', which is ", entry.master.shape());
  return result;
}

// For the parameters that train, in the order of the flat buffers.
std::vector<Assignment> assign_all(const Parameters& parameters, const OptimizerOptions& options) {
  std::vector<Assignment> all;
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (!entry.frozen()) all.push_back(assign(entry, options));
  }
  std::ranges::stable_sort(all, {}, [](const Assignment& a) { return a.entry.offset; });
  return all;
}

std::vector<FlatRange> whole_matrices(const std::vector<Assignment>& assignments) {
  std::vector<FlatRange> ranges;
  for (const Assignment& assignment : assignments) {
    if (assignment.needs_whole_matrix()) ranges.push_back(FlatRange::padded(assignment.entry));
  }
  return ranges;
}

Tensor zeroed_state(const Shape& shape, DType dtype, Device device) {
  Tensor result = Tensor::empty(shape, dtype, device, Role::optimizer);
  result.fill(0);
  return result;
}

// A count that a kernel raises, and that the host can read without waiting for the device.
std::shared_ptr<int32_t> make_counter(Device device) {
  if (device == Device::cpu || dry_run()) return std::make_shared<int32_t>(0);
  const std::shared_ptr<void> memory = gpu::allocate_pinned(sizeof(int32_t));
  return {memory, new (memory.get()) int32_t{0}};
}

}  // namespace

struct Optimizer::State {
  // This rank's part of a run of parameters that are updated alike.
  struct OwnSpan {
    FlatRange range;
    UpdateRule rule;
    Span tensors;
  };
  // Spans that Muon updates together.
  struct MatrixBatch {
    const ParameterGroup* group;
    MuonRule rule;
    std::vector<Span> matrices;
  };

  State(const Parameters& all, OptimizerOptions given);
  void add_span(std::span<const Assignment> members);
  Tensor follow_used_rows(std::span<const Assignment> tables, FlatRange range);
  void add_to_a_batch(const Assignment& assignment, const Span& matrix);
  // A parameter's state by name, each as the piece that this rank holds, which may be empty.
  std::map<std::string, Tensor> own_state(const Assignment& assignment) const;
  void update_spans() const;
  void start_step();
  void report_skips();

  Parameters parameters;
  OptimizerOptions options;
  Layout layout;
  Parameters::Flat flat;
  std::vector<Assignment> assignments;
  Shards shards;
  SplitGradients own_gradients;
  std::vector<OwnSpan> spans;
  std::vector<MatrixBatch> batches;
  StepScalars scalars;
  Tensor average;  // of this rank's shard, if the options ask for it
  bool has_average = false;
  std::shared_ptr<int32_t> skipped_steps;
  int reported_skips = 0;
  std::optional<GradientBuckets> buckets;  // while the ranks are summing their gradients
};

Optimizer::State::State(const Parameters& all, OptimizerOptions given)
    : parameters(all),
      options(std::move(given)),
      layout(options.group, parameters),
      flat(parameters.flat()),
      assignments(assign_all(parameters, options)),
      shards(options.shard ? layout.replicas : Group(), flat.master.numel(), whole_matrices(assignments)),
      own_gradients(parameters, shards.own()),
      skipped_steps(make_counter(parameters.device())) {
  for (auto first = assignments.begin(); first != assignments.end();) {
    const auto end = std::find_if(first + 1, assignments.end(),
                                  [&](const Assignment& next) { return !first->shares_span_with(next); });
    add_span({first, end});
    first = end;
  }
  scalars = {zeroed_state({StepFactors<float>::kCount}, flat.master.dtype(), parameters.device()),
             zeroed_state({}, DType::i32, parameters.device())};
  if (options.keeps_average)
    average = zeroed_state({shards.own().size()}, flat.master.dtype(), parameters.device());
}

void Optimizer::State::add_span(std::span<const Assignment> members) {
  const Assignment& first = members.front();
  const FlatRange last = (first.is_sparse() ? FlatRange::padded : FlatRange::of)(members.back().entry);
  const FlatRange range = FlatRange{first.entry.offset, last.end}.within(shards.own());
  if (range.size() == 0) return;
  // Other ranks add to rows that this one has not used.
  const bool skips_rows = first.sparse_width() > 0 && options.group.size() == 1 && layout.tensor.size() == 1;
  const Shape shape = first.needs_whole_matrix() ? first.entry.master.shape()
                      : first.is_sparse()
                          ? Shape{-1, skips_rows ? first.sparse_width() : Parameters::kAlignment}
                          : Shape{range.size()};
  Span span{range.in(flat.master).reshape(shape),
            range.in(flat.value).reshape(shape),
            range.in(flat.grad).reshape(shape),
            {},
            first.group != nullptr ? first.group->rate_scale : 1,
            first.weight_decay,
            first.entry.split,
            first.group != nullptr ? first.group->muon_rows : 0,
            skips_rows ? follow_used_rows(members, range) : Tensor()};
  while (span.state.size() < first.state_names().size())
    span.state.push_back(zeroed_state({range.size()}, flat.master.dtype(), parameters.device()));
  spans.push_back({range, first.rule, span});
  if (first.needs_whole_matrix()) add_to_a_batch(first, span);
}

// Returns one flag for each row of these neighbouring tables. An earlier optimiser's flags stay valid for it,
// since they then say that all rows are used.
Tensor Optimizer::State::follow_used_rows(std::span<const Assignment> tables, FlatRange range) {
  Tensor flags = Tensor::empty({range.size() / tables[0].sparse_width()}, DType::i32, parameters.device(),
                               Role::gradient);
  flags.fill(1);
  for (int64_t first = 0; const Assignment& table : tables) {
    Tensor& own = for_writing(table.entry.var.origin().leaf).used_rows;
    if (own.defined()) own.fill(1);
    own = flags.slice(0, first, first + table.entry.master.dim(0));
    first += own.numel();
  }
  own_gradients.skip_unused_rows(range, flags);
  return flags;
}

// A batch is bounded so that its copies take little memory, and on the CPU stay in the cache.
void Optimizer::State::add_to_a_batch(const Assignment& assignment, const Span& matrix) {
  const int64_t most_elements = parameters.device() == Device::cuda ? 1 << 25 : 1 << 19;
  const auto has_room = [&](const MatrixBatch& batch) {
    const Span& other = batch.matrices[0];
    return batch.group == assignment.group && other.master.shape() == matrix.master.shape() &&
           other.weight_decay == matrix.weight_decay && other.split.group == matrix.split.group &&
           other.split.dim == matrix.split.dim &&
           (std::ssize(batch.matrices) + 1) * matrix.master.numel() <= most_elements;
  };
  if (const auto found = std::ranges::find_if(batches, has_room); found != batches.end()) {
    found->matrices.push_back(matrix);
  } else {
    batches.push_back({assignment.group, std::get<MuonRule>(assignment.rule), {matrix}});
  }
}

// Muon's kernels are too small to fill a GPU, so each batch gets a job, as does each other rule. A large
// model has no need of that, and no room for the copies of all its batches at once.
void Optimizer::State::update_spans() const {
  constexpr size_t kMostJobs = 10;
  std::vector<std::function<void()>> jobs;
  for (const MatrixBatch& batch : batches)
    jobs.emplace_back([&] { update(batch.rule, batch.matrices, scalars); });
  const auto add_job_of = [&]<class Rule>(Rule) {
    jobs.emplace_back([this] {
      for (const OwnSpan& span : spans) {
        if (const Rule* rule = std::get_if<Rule>(&span.rule)) update(*rule, span.tensors, scalars);
      }
    });
  };
  add_job_of(AdamWRule()), add_job_of(SparseRmsRule()), add_job_of(SgdRule());
  if (jobs.size() <= kMostJobs) return side_by_side(parameters.device(), jobs);
  for (const auto& job : jobs) job();
}

std::map<std::string, Tensor> Optimizer::State::own_state(const Assignment& assignment) const {
  const FlatRange own = FlatRange::of(assignment.entry).within(shards.own());
  const auto span =
      std::ranges::find_if(spans, [&](const OwnSpan& each) { return own.within(each.range).size() > 0; });
  std::map<std::string, Tensor> pieces;
  for (size_t index = 0; const std::string& name : assignment.state_names()) {
    pieces[name] = span != spans.end() ? own.in(span->tensors.state[index++], span->range.begin)
                                       : Tensor::empty({0}, flat.master.dtype());
  }
  if (has_average) pieces["average"] = own.in(average, shards.own().begin);
  return pieces;
}

// Finds the norm of all gradients, and from it their clipping, or that the step is skipped.
void Optimizer::State::start_step() {
  const Tensor squares = own_gradients.sum_of_squares();
  shards.group().all_reduce(squares).wait();
  dispatch_floating(squares.dtype(), [&]<class T>() {
    using R = Real<T>;
    const StartStep<R> start{options.clip, squares.data<R>(), scalars.steps.mutable_data<int32_t>(),
                             skipped_steps.get(),
                             static_cast<StepFactors<R>*>(scalars.factors.mutable_raw())};
    run_as<R>(parameters.device(), Each<StartStep<R>>{1, start});
  });
}

void Optimizer::State::report_skips() {
  const int skipped = std::atomic_ref(*skipped_steps).load(), before = std::exchange(reported_skips, skipped);
  if (skipped == before) return;
  if (options.on_skip) return options.on_skip(skipped);
  if (before > 0 && std::to_string(skipped).size() == std::to_string(before).size()) return;
  std::cerr << "flashtape: the optimiser has skipped " << skipped << (skipped == 1 ? " step" : " steps")
            << ", because the gradients were not finite. ft::NanCheck names the op that makes a NaN.\n";
}

Optimizer::Optimizer(const Parameters& parameters, const OptimizerOptions& options) {
  check_options(options, parameters);
  state_ = std::make_shared<State>(parameters, options);
  set_learning_rate(options.learning_rate);
}

void Optimizer::set_learning_rate(double rate) {
  require(rate >= 0 && std::isfinite(rate), "optimizer: the learning rate must be 0 or more, got ", rate);
  state_->scalars.factors.select(0, StepFactors<float>::kLearningRate).fill(rate);
}

void Optimizer::sum_gradients_during(Tape& tape) {
  if (state_->layout.replicas.size() == 1) return;
  state_->buckets.emplace(*this);
  tape.on_gradient([state = state_](const Var& parameter) {
    if (state->buckets) state->buckets->complete(parameter);
  });
}

void Optimizer::step() {
  State& s = *state_;
  require(s.parameters.flat().master.storage() == s.flat.master.storage(),
          "optimizer: parameters were frozen or unfrozen after it was made; make a new optimiser");
  for (const Assignment& assignment : s.assignments) {
    if (const Var& parameter = assignment.entry.var; !parameter.origin().leaf->has_grad)
      parameter.grad();  // zeroes it
  }
  if (s.layout.replicas.size() > 1) {
    (s.buckets ? *s.buckets : s.buckets.emplace(*this)).finish();
    s.buckets.reset();
  }
  s.own_gradients.sum_whole_parameters();
  s.start_step();
  s.update_spans();
  s.shards.share_weights(s.flat);
  s.parameters.zero_grad();
  s.report_skips();

  if (!Observer::any()) return;
  std::vector<Tensor> written{s.flat.master};
  for (const State::OwnSpan& span : s.spans)
    written.insert(written.end(), span.tensors.state.begin(), span.tensors.state.end());
  OpEvent event{.op = "optimizer",
                .backward = false,
                .on_tape = true,
                .read = written,
                .written = written,
                .in_place = true};
  event.read.push_back(s.flat.grad);
  Observer::notify(std::move(event));
}

void Optimizer::update_average(double share) {
  State& s = *state_;
  require(s.average.defined(), "optimizer: to average the weights, set keeps_average in its options");
  const Tensor weights = s.shards.own().in(s.flat.master);
  std::exchange(s.has_average, true) ? void(map_into(s.average, Interpolate{share}, s.average, weights))
                                     : s.average.copy_from(weights);
}

void Optimizer::move_to_average(double share) {
  State& s = *state_;
  if (!std::exchange(s.has_average, false)) return;
  const Tensor weights = s.shards.own().in(s.flat.master);
  map_into(weights, Interpolate{share}, weights, s.average);
  s.shards.share_weights(s.flat);
  s.parameters.refresh();
}

double Optimizer::gradient_norm() const {
  return state_->scalars.factors.select(0, StepFactors<float>::kNorm).item();
}
int Optimizer::steps() const { return static_cast<int>(state_->scalars.steps.item()); }
const Parameters& Optimizer::parameters() const { return state_->parameters; }
const OptimizerOptions& Optimizer::options() const { return state_->options; }
const std::vector<int64_t>& Optimizer::shard_starts() const { return state_->shards.starts(); }

int Optimizer::skipped_steps() const {
  synchronize(parameters().device());
  return *state_->skipped_steps;
}

std::map<std::string, Tensor> Optimizer::state() const {
  const State& s = *state_;
  const bool receives = s.shards.group().rank() == 0;
  std::map<std::string, Tensor> named;
  if (receives) named["steps"] = s.scalars.steps;
  if (receives && s.average.defined())
    named["has_average"] = Tensor::full({}, s.has_average ? 1 : 0, DType::i32);
  for (const Assignment& assignment : s.assignments) {
    const Parameters::Entry& entry = assignment.entry;
    for (const auto& [name, piece] : s.own_state(assignment)) {
      const Tensor share = s.shards.gather(FlatRange::of(entry), piece);
      if (receives)
        named[name + "/" + entry.name] = entry.split.whole_of(share.reshape(entry.master.shape()));
    }
  }
  return named;
}

void Optimizer::load_state(const std::function<void(const std::string&, const Tensor&)>& read) {
  State& s = *state_;
  read("steps", s.scalars.steps);
  const Tensor has_average = Tensor::zeros({}, DType::i32);
  if (s.average.defined()) read("has_average", has_average);
  s.has_average = !dry_run() && has_average.item() != 0;
  for (const Assignment& assignment : s.assignments) {
    const Parameters::Entry& entry = assignment.entry;
    const FlatRange own = FlatRange::of(entry).within(s.shards.own());
    if (own.size() == 0) continue;
    for (const auto& named : s.own_state(assignment)) {
      const Tensor& piece = named.second;
      const bool is_whole = own.size() == entry.master.numel();  // If not, a shard ends within the parameter.
      const Tensor share = is_whole ? piece : Tensor::empty({entry.master.numel()}, piece.dtype());
      entry.split.fill_share(share.reshape(entry.master.shape()),
                             [&](const Tensor& whole) { read(named.first + "/" + entry.name, whole); });
      if (!is_whole) piece.copy_from(own.in(share, entry.offset));
    }
  }
}

}  // namespace ft
