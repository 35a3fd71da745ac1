#include "flashtape/autograd/parameters.h"

#include "flashtape/core/kernel.h"

namespace ft {
namespace {

// In elements. Matrix products are fastest on operands that start on 256 bytes.
constexpr int64_t kAlignment = 128;

void write(const Tensor& master, const Tensor& value, const Tensor& source) {
  master.copy_from(source);
  if (value.dtype() != master.dtype()) value.copy_from(master);
}

}  // namespace

Parameters::Parameters(Device device, DType dtype) : device_(device), dtype_(dtype) {
  require(is_floating(dtype), "parameters: expected a floating dtype, got ", dtype);
}

std::pair<Tensor, Tensor> Parameters::allocate_master_and_value(const Shape& shape) const {
  const Tensor master = Tensor::empty(shape, accumulator_of(dtype_), device_, Role::parameter);
  return {master, master.dtype() == dtype_ ? master : Tensor::empty(shape, dtype_, device_, Role::parameter)};
}

Var Parameters::add(const std::string& name, const Tensor& initial, std::optional<Kind> kind) {
  require(kind != Kind::linear || initial.rank() == 2, "parameters: '", name, "' is no matrix");
  require(!shared_->flat.master.defined(), "parameters: '", name, "' was added after the optimiser was made");
  for (const Entry& entry : entries())
    require(entry.name != name, "parameters: '", name, "' was added twice");
  const auto [master, value] = allocate_master_and_value(initial.shape());
  write(master, value, initial);
  shared_->entries.push_back(
      {name, Var::parameter(value), master, kind.value_or(initial.rank() >= 2 ? Kind::table : Kind::vector)});
  entries().back().var.leaf_->name = name;
  return entries().back().var;
}

void Parameters::assign(const std::string& name, const Tensor& values) const {
  for (const Entry& entry : entries()) {
    if (entry.name != name) continue;
    require(values.shape() == entry.var.shape(), "parameter '", name, "' has shape ", entry.var.shape(),
            ", not ", values.shape());
    return write(entry.master, entry.var.value(), values);
  }
  fail("there is no parameter '", name, "'");
}

void Parameters::refresh() const {
  if (dtype_ == accumulator_of(dtype_)) return;
  for (const Entry& entry : entries()) entry.var.value().copy_from(entry.master);
}

Tensor Parameters::part_of(const Tensor& buffer, const Entry& entry, int64_t first) {
  return buffer.slice(0, entry.offset - first, entry.offset - first + entry.master.numel())
      .reshape(entry.master.shape());
}

void Parameters::zero_grad() const {
  for (const Entry& entry : entries()) entry.var.zero_grad();
}

int64_t Parameters::element_count() const {
  int64_t count = 0;
  for (const Entry& entry : entries()) count += entry.master.numel();
  return count;
}

const Parameters::Flat& Parameters::flat() const {
  if (shared_->flat.master.defined()) return shared_->flat;
  int64_t total = 0;
  std::vector<int64_t> ends;
  for (const Kind kind : {Kind::linear, Kind::table, Kind::vector}) {
    for (Entry& entry : shared_->entries) {
      if (entry.kind == kind)
        entry.offset = std::exchange(total, total + detail::round_up(entry.master.numel(), kAlignment));
    }
    ends.push_back(total);
  }
  const auto [master, value] = allocate_master_and_value({total});
  const Tensor grad = Tensor::empty({total}, master.dtype(), device_, Role::gradient);
  for (const Tensor& buffer : {master, value, grad}) buffer.fill(0);

  for (Entry& entry : shared_->entries) {
    const auto move_into = [&](const Tensor& buffer, Tensor& tensor) {
      const Tensor part = part_of(buffer, entry);
      if (tensor.defined()) part.copy_from(tensor);
      tensor = part;
    };
    move_into(master, entry.master);
    move_into(value, entry.var.leaf_->value);
    move_into(grad, entry.var.leaf_->grad);
  }
  return shared_->flat = {master, value, grad, ends[0], ends[1]};
}

}  // namespace ft
