#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "flashtape/autograd/var.h"

namespace ft {

class SafetensorsFile;
struct Safetensors;

// A model's named parameters. Each has a master copy in f32 (f64 in an f64 model), which the optimiser
// updates, and a value in the model's dtype, which ops read; in f32 the two are one tensor.
// Copies of a Parameters refer to the same parameters, and clone() makes new ones.
class Parameters {
 public:
  // In the order of the flat buffers. By default, Muon steps only the first kind, and the last does not
  // decay.
  enum class Kind : uint8_t { linear, table, vector };

  struct Entry {
    std::string name;
    Var var;
    Tensor master;  // of a frozen parameter, its value
    Kind kind;
    int64_t offset = 0;        // in the flat buffers, unless it is frozen
    int64_t padding_rows = 0;  // of zeros at the end of a table, which files do not store

    bool frozen() const { return !var.requires_grad(); }
    Tensor unpadded() const;  // the master copy, less those rows
  };

  // Chooses parameters: by a shell pattern for their names, as "block1.*" or "*.bias"; by any of several
  // patterns; or by a function of the entry.
  class Selector {
   public:
    Selector(const char* pattern) : Selector({std::string(pattern)}) {}
    Selector(const std::string& pattern) : Selector({pattern}) {}
    Selector(std::initializer_list<std::string> patterns) : patterns_(patterns) {}
    template <std::predicate<const Entry&> Predicate>
    Selector(Predicate predicate) : predicate_(std::move(predicate)) {}

    bool operator()(const Entry& entry) const;
    // Throws if it chooses none of these, or if one of its patterns does not.
    void require_match(const std::vector<Entry>& entries) const;

   private:
    std::vector<std::string> patterns_;
    std::function<bool(const Entry&)> predicate_;
  };

  // Every parameter that trains, side by side, for optimisers.
  struct Flat {
    Tensor master, value, grad;
    int64_t linear_elements = 0, matrix_elements = 0;  // where the first kind ends, and the second
  };

  // In the flat buffers, each parameter takes a multiple of this many elements. Matrix products are fastest
  // on operands that start on 256 bytes.
  static constexpr int64_t kAlignment = 128;

  // With `frozen`, each parameter is frozen as it is added, so it never has a master copy.
  explicit Parameters(Device device = Device::cpu, DType dtype = DType::f32, bool frozen = false);

  // Makes a parameter with a copy of `initial`. To tie weights, use the returned Var twice.
  // Its kind is by default `table` if it has two dimensions or more, and else `vector`.
  Var add(const std::string& name, const Tensor& initial, std::optional<Kind> kind = {},
          int64_t padding_rows = 0);
  // These throw, with the names that exist, if no parameter has this one.
  const Entry& entry(const std::string& name) const;
  const Var& operator[](const std::string& name) const { return entry(name).var; }
  bool contains(const std::string& name) const;

  // A frozen parameter has no master copy, gradient or optimiser state, and ops save nothing for its sake. In
  // a 16-bit model it therefore keeps 16 bits. An optimiser that was made before either call must be made
  // anew.
  void freeze(const Selector& which = "*") const;
  void unfreeze(const Selector& which = "*") const;

  // New parameters with the same names and values, frozen where these are.
  Parameters clone() const;
  // The next three are strict: the source must have the same names and shapes, and no others. If it does not,
  // they name the differences and change nothing.
  void copy_from(const Parameters& source) const;
  // From a safetensors file, or from a run's folder, whose optimiser state is not read.
  void load(const std::filesystem::path& path) const;
  void load(const SafetensorsFile& file) const;
  // Writes the master copies. An earlier file stays until the new one is whole.
  void save(const std::filesystem::path& file) const;
  Safetensors to_safetensors() const;  // with views of them

  // Overwrites one parameter's master copy and value.
  void assign(const std::string& name, const Tensor& values) const;
  // Rounds the master copies to the values, after they were written to directly.
  void refresh() const;
  // Tells any tape that saved the weights that they have changed, after a replayed CUDA graph has written
  // them.
  void mark_modified() const;
  void zero_grad() const;

  // Moves the parameters that train into flat buffers on the first call; none can be added afterwards.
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

  Shared& for_writing() const;
  std::pair<Tensor, Tensor> allocate_master_and_value(const Shape& shape, bool frozen = false) const;
  void set_frozen(const Selector& which, bool frozen) const;

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  Device device_;
  DType dtype_;
  bool adds_frozen_;
};

namespace detail {
constexpr std::string_view kOptimizerPrefix = "optimizer/";  // of the tensors that only a checkpoint has
}

}  // namespace ft
