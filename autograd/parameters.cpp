// Where parameters live: on their own, frozen, or in the flat buffers. parameters_copy.cpp has their files.
#include "flashtape/autograd/parameters.h"

#include <fnmatch.h>

#include "flashtape/core/kernel.h"
#include "flashtape/core/storage.h"

namespace ft {
namespace {

void write(const Tensor& master, const Tensor& value, const Tensor& source) {
  master.copy_from(source);
  if (value.dtype() != master.dtype()) value.copy_from(master);
}

// The first and the last few, since parameters that a program adds to a model come last.
std::string some_names(const std::vector<Parameters::Entry>& entries) {
  constexpr size_t kAtEachEnd = 6;
  std::string names;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (i < kAtEachEnd || i + kAtEachEnd >= entries.size()) {
      names += (i > 0 ? ", " : "") + entries[i].name;
    } else if (i == kAtEachEnd) {
      names += ", ...";
    }
  }
  return entries.empty() ? "there are none yet" : "the names are " + names;
}

}  // namespace

Tensor Parameters::Entry::unpadded() const {
  return padding_rows == 0 ? master : master.slice(0, 0, master.dim(0) - padding_rows);
}

bool Parameters::Selector::operator()(const Entry& entry) const {
  const auto matches = [&](const std::string& pattern) {
    return fnmatch(pattern.c_str(), entry.name.c_str(), 0) == 0;
  };
  return predicate_ ? predicate_(entry) : std::ranges::any_of(patterns_, matches);
}

void Parameters::Selector::require_match(const std::vector<Entry>& entries) const {
  for (const std::string& pattern : patterns_) {
    if (std::ranges::none_of(entries, Selector(pattern)))
      fail("no parameter matches '", pattern, "'; ", some_names(entries));
  }
  require(std::ranges::any_of(entries, *this), "the selector chooses no parameter");
}

Parameters::Parameters(Device device, DType dtype, bool frozen)
    : device_(device), dtype_(dtype), adds_frozen_(frozen) {
  require(is_floating(dtype), "parameters: expected a floating dtype, got ", dtype);
}

// A dry run may move real parameters into buffers that hold nothing, so it must put them back when it ends.
Parameters::Shared& Parameters::for_writing() const {
  if (!entries().empty() && entries()[0].master.storage()->outlives_dry_run())
    detail::undo_after_dry_run([shared = shared_, before = *shared_] { *shared = before; });
  return *shared_;
}

std::pair<Tensor, Tensor> Parameters::allocate_master_and_value(const Shape& shape, bool frozen) const {
  const Tensor master =
      Tensor::empty(shape, frozen ? dtype_ : accumulator_of(dtype_), device_, Role::parameter);
  return {master, master.dtype() == dtype_ ? master : Tensor::empty(shape, dtype_, device_, Role::parameter)};
}

Var Parameters::add(const std::string& name, const Tensor& initial, std::optional<Kind> kind,
                    int64_t padding_rows) {
  require(kind != Kind::linear || initial.rank() == 2, "parameters: '", name, "' is no matrix");
  require(!shared_->flat.master.defined(), "parameters: '", name, "' was added after the optimiser was made");
  require(!contains(name), "parameters: '", name, "' was added twice");
  const auto [master, value] = allocate_master_and_value(initial.shape(), adds_frozen_);
  write(master, value, initial);
  Var var = Var::parameter(value);
  var.origin().leaf->name = name;
  var.origin().leaf->frozen = adds_frozen_;
  for_writing().entries.push_back(
      {name, var, master, kind.value_or(initial.rank() >= 2 ? Kind::table : Kind::vector), 0, padding_rows});
  return var;
}

bool Parameters::contains(const std::string& name) const {
  return std::ranges::find(entries(), name, &Entry::name) != entries().end();
}

const Parameters::Entry& Parameters::entry(const std::string& name) const {
  const auto found = std::ranges::find(entries(), name, &Entry::name);
  if (found == entries().end()) fail("there is no parameter '", name, "'; ", some_names(entries()));
  return *found;
}

void Parameters::freeze(const Selector& which) const { set_frozen(which, true); }
void Parameters::unfreeze(const Selector& which) const { set_frozen(which, false); }

// Every parameter leaves the flat buffers, so that the next optimiser lays them out anew. Gradients are
// dropped.
void Parameters::set_frozen(const Selector& which, bool frozen) const {
  which.require_match(entries());
  const auto changes = [&](const Entry& entry) { return entry.frozen() != frozen && which(entry); };
  if (std::ranges::none_of(entries(), changes)) return;
  Shared& shared = for_writing();
  const bool was_flat = std::exchange(shared.flat, {}).master.defined();
  for (Entry& entry : shared.entries) {
    if (!changes(entry) && (entry.frozen() || !was_flat)) continue;
    const bool will_be_frozen = changes(entry) ? frozen : entry.frozen();
    const auto [master, value] = allocate_master_and_value(entry.master.shape(), will_be_frozen);
    write(master, value, entry.master);
    entry.master = master;
    detail::for_writing(entry.var.origin().leaf) = {entry.name, value, {}, false, will_be_frozen};
  }
}

void Parameters::split(const std::string& name, const Split& split) const {
  const Entry& whole = entry(name);
  if (split.is_whole()) return;
  require(!shared_->flat.master.defined(), "parameters: '", name, "' was split after the optimiser was made");
  require(whole.split.is_whole() && whole.padding_rows == 0, "parameters: '", name,
          "' is already split, or has padding rows");
  require(tensor_ranks() == Group() || tensor_ranks() == split.group, "parameters: '", name,
          "' must be split over the same ranks as the others");
  reallocate(name, split.share_of(whole.master)).split = split;
}

void Parameters::grow(const std::string& name, int64_t rows, int64_t padding_rows) const {
  const Tensor before = entry(name).unpadded();
  require(!shared_->flat.master.defined(), "parameters: '", name, "' grew after the optimiser was made");
  const Tensor after = Tensor::zeros(before.shape().with(0, rows), before.dtype(), device_);
  after.slice(0, 0, before.dim(0)).copy_from(before);
  reallocate(name, after).padding_rows = padding_rows;
}

// Gives a parameter another shape. Its Vars follow.
Parameters::Entry& Parameters::reallocate(const std::string& name, const Tensor& values) const {
  Entry& changed = *std::ranges::find(for_writing().entries, name, &Entry::name);
  const auto [master, value] = allocate_master_and_value(values.shape(), changed.frozen());
  write(master, value, values);
  detail::for_writing(changed.var.origin().leaf) = {name, value, {}, false, changed.frozen()};
  changed.master = master;
  return changed;
}

Group Parameters::tensor_ranks() const {
  const auto found =
      std::ranges::find_if(entries(), [](const Entry& entry) { return !entry.split.is_whole(); });
  return found == entries().end() ? Group() : found->split.group;
}

void Parameters::assign(const std::string& name, const Tensor& values) const {
  const Entry& target = entry(name);
  require(values.shape() == target.var.shape(), "parameter '", name, "' has shape ", target.var.shape(),
          ", not ", values.shape());
  write(target.master, target.var.value(), values);
}

void Parameters::refresh() const {
  for (const Entry& entry : entries()) {
    if (entry.master.dtype() != dtype_) entry.var.value().copy_from(entry.master);
  }
}

void Parameters::mark_modified() const { ++flat().value.storage()->version; }

Tensor Parameters::part_of(const Tensor& buffer, const Entry& entry, int64_t first) {
  return buffer.slice(0, entry.offset - first, entry.offset - first + entry.master.numel())
      .reshape(entry.master.shape());
}

void Parameters::zero_grad() const {
  for (const Entry& entry : entries()) entry.var.zero_grad();
}

int64_t Parameters::element_count() const {
  int64_t count = 0;
  for (const Entry& entry : entries()) count += entry.master.numel() * entry.split.group.size();
  return count;
}

const Parameters::Flat& Parameters::flat() const {
  if (shared_->flat.master.defined()) return shared_->flat;
  Shared& shared = for_writing();
  int64_t total = 0;
  for (const Kind kind : {Kind::linear, Kind::table, Kind::vector}) {
    for (const bool is_whole : {true, false}) {  // Ranks treat these differently, so each forms one range.
      for (Entry& entry : shared.entries) {
        if (entry.kind != kind || entry.split.is_whole() != is_whole || entry.frozen()) continue;
        entry.offset = total;
        total += detail::round_up(entry.master.numel(), kAlignment);
      }
    }
  }
  const auto [master, value] = allocate_master_and_value({total});
  const Tensor grad = Tensor::empty({total}, master.dtype(), device_, Role::gradient);
  for (const Tensor& buffer : {master, value, grad}) buffer.fill(0);

  for (Entry& entry : shared.entries) {
    if (entry.frozen()) continue;
    const auto move_into = [&](const Tensor& buffer, Tensor& tensor) {
      const Tensor part = part_of(buffer, entry);
      if (tensor.defined()) part.copy_from(tensor);
      tensor = part;
    };
    detail::Leaf& leaf = detail::for_writing(entry.var.origin().leaf);
    move_into(master, entry.master);
    move_into(value, leaf.value);
    move_into(grad, leaf.grad);
  }
  return shared.flat = {master, value, grad};
}

}  // namespace ft
