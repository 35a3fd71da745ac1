#pragma once

#include <memory>
#include <string>
#include <vector>

#include "flashtape/autograd/var.h"

namespace ft {

// A model's named parameters. Each has a master copy in f32 (f64 in an f64 model), which the optimiser
// updates, and a value in the model's dtype, which ops read; in f32 the two are one tensor.
// Copies of a Parameters refer to the same parameters.
class Parameters {
 public:
  struct Entry {
    std::string name;
    Var var;
    Tensor master;
    int64_t offset = 0;  // in the flat buffers
  };

  // Every parameter side by side, for optimisers: matrices first, then vectors.
  struct Flat {
    Tensor master, value, grad;
    int64_t matrix_elements = 0;
  };

  explicit Parameters(Device device = Device::cpu, DType dtype = DType::f32);

  // Makes a parameter with a copy of `initial`. To tie weights, use the returned Var twice.
  Var add(const std::string& name, const Tensor& initial);
  // Overwrites a parameter's master copy and value.
  void assign(const std::string& name, const Tensor& values) const;
  // Rounds the master copies to the values, after they were written to directly.
  void refresh() const;
  void zero_grad() const;

  // Moves the parameters into flat buffers on the first call; none can be added afterwards.
  const Flat& flat() const;

  // The part of a buffer like the flat ones that belongs to `entry`.
  Tensor part_of(const Tensor& buffer, const Entry& entry) const;

  const std::vector<Entry>& entries() const { return shared_->entries; }
  int64_t element_count() const;
  Device device() const { return device_; }
  DType dtype() const { return dtype_; }

 private:
  struct Shared {
    std::vector<Entry> entries;
    Flat flat;
  };

  std::pair<Tensor, Tensor> allocate_master_and_value(const Shape& shape) const;

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  Device device_;
  DType dtype_;
};

}  // namespace ft
