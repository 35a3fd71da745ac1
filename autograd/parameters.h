#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "flashtape/autograd/var.h"

namespace ft {

// A model's named parameters. Each has a master copy in f32 (f64 in an f64 model), which the optimiser
// updates, and a value in the model's dtype, which ops read; in f32 the two are one tensor.
// Copies of a Parameters refer to the same parameters.
class Parameters {
 public:
  // In the order of the flat buffers. Optimisers treat them differently.
  enum class Kind : uint8_t { linear, table, vector };

  struct Entry {
    std::string name;
    Var var;
    Tensor master;
    Kind kind;
    int64_t offset = 0;  // in the flat buffers
  };

  // Every parameter side by side, for optimisers.
  struct Flat {
    Tensor master, value, grad;
    int64_t linear_elements = 0, matrix_elements = 0;  // where the first kind ends, and the second
  };

  explicit Parameters(Device device = Device::cpu, DType dtype = DType::f32);

  // Makes a parameter with a copy of `initial`. To tie weights, use the returned Var twice.
  // Its kind is by default `table` if it has two dimensions or more, and else `vector`.
  Var add(const std::string& name, const Tensor& initial, std::optional<Kind> kind = {});
  // Overwrites a parameter's master copy and value.
  void assign(const std::string& name, const Tensor& values) const;
  // Rounds the master copies to the values, after they were written to directly.
  void refresh() const;
  void zero_grad() const;

  // Moves the parameters into flat buffers on the first call; none can be added afterwards.
  const Flat& flat() const;

  // The part that belongs to `entry` of a buffer like the flat ones from element `first` on.
  static Tensor part_of(const Tensor& buffer, const Entry& entry, int64_t first = 0);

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
