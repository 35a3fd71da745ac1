// Parameters, the set of a model's named weights, with lookup, freezing, saving and loading.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "flashtape/autograd/var.h"
#include "flashtape/core/parallel/split.h"

namespace ft {

class SafetensorsFile;
struct Safetensors;

// Each parameter has a master copy in f32 (f64 in an f64 model), which the optimiser updates, and a value in
// the model's dtype, which ops read. In an f32 model the two are one tensor.
// Copies of a Parameters refer to the same parameters, and clone() makes new ones.
class Parameters {
 public:
  // `linear` is a linear layer's weight, `table` any other matrix, such as an embedding, and `vector` a bias
  // or a norm's weight. The flat buffers hold the kinds in this order. By default, Muon updates only `linear`
  // parameters, and `vector` parameters get no weight decay.
  enum class Kind : uint8_t { linear, table, vector };

  struct Entry {
    std::string name;
    Var var;
    Tensor master;  // for a frozen parameter, the same tensor as its value
    Kind kind;
    int64_t offset = 0;        // first element in the flat buffers; unused if it is frozen
    int64_t padding_rows = 0;  // rows of zeros at the end of a table, which files do not store
    Split split{};             // If ranks divide the parameter, `var` and `master` are this rank's share.

    bool frozen() const { return !var.requires_grad(); }
    Tensor unpadded() const;  // the master copy without its padding rows
    // The same, with all ranks' shares joined. If it is split, each of those ranks must call this.
    Tensor whole() const { return split.whole_of(unpadded()); }
    Shape whole_shape() const { return split.whole_shape(unpadded().shape()); }
  };

  // Selects parameters by a shell pattern for their names, such as "block1.*" or "*.bias"; by a list of
  // patterns, any of which may match; or by a predicate on the entry.
  class Selector {
   public:
    Selector(const char* pattern) : Selector({std::string(pattern)}) {}
    Selector(const std::string& pattern) : Selector({pattern}) {}
    Selector(std::initializer_list<std::string> patterns) : patterns_(patterns) {}
    template <std::predicate<const Entry&> Predicate>
    Selector(Predicate predicate) : predicate_(std::move(predicate)) {}

    bool operator()(const Entry& entry) const;
    // Throws if no entry is selected, or if any one of the patterns matches no entry.
    void require_match(const std::vector<Entry>& entries) const;

   private:
    std::vector<std::string> patterns_;
    std::function<bool(const Entry&)> predicate_;
  };

  // The flat buffers, which hold every trainable parameter end to end, for optimisers.
  struct Flat {
    Tensor master, value, grad;
  };

  // In the flat buffers, each parameter is padded to a multiple of this many elements, because matrix
  // products are fastest on operands that are aligned to 256 bytes.
  static constexpr int64_t kAlignment = 128;

  // With `frozen`, each parameter is frozen as it is added, so it never has a master copy.
  explicit Parameters(Device device = Device::cpu, DType dtype = DType::f32, bool frozen = false);

  // Adds a parameter that starts as a copy of `initial`. To tie weights, use the returned Var twice. The
  // default kind is `table` for two dimensions or more, and otherwise `vector`. Throws if the name is in use.
  Var add(const std::string& name, const Tensor& initial, std::optional<Kind> kind = {},
          int64_t padding_rows = 0);
  // entry() and [] throw if no parameter has this name. The error lists names that exist.
  const Entry& entry(const std::string& name) const;
  const Var& operator[](const std::string& name) const { return entry(name).var; }
  bool contains(const std::string& name) const;

  // A frozen parameter has no master copy, gradient or optimiser state, and ops save nothing for its
  // gradient. In a 16-bit model, freezing therefore rounds it to 16 bits. After either call, create a new
  // optimiser.
  void freeze(const Selector& which = "*") const;
  void unfreeze(const Selector& which = "*") const;

  // Gives a table this many rows, of which the last `padding_rows` are padding. New rows are zero.
  void grow(const std::string& name, int64_t rows, int64_t padding_rows) const;

  // Keeps only this rank's share of a parameter. All splits must be over one group, and must come before the
  // optimiser is made. Files and copies still have whole parameters, so from then on, each of the group's
  // ranks must make the same calls to clone(), save() and to_safetensors().
  void split(const std::string& name, const Split& split) const;
  // Returns that group, or this process alone if no parameter is split.
  Group tensor_ranks() const;

  // Returns independent parameters with the same names and values, of which the same ones are frozen.
  Parameters clone() const;
  // copy_from() and load() are strict: the source must have exactly the same names and shapes. Otherwise they
  // throw an error that lists the differences, and change nothing.
  void copy_from(const Parameters& source) const;
  // Loads a safetensors file, or the checkpoint in a run's folder without its optimiser state.
  void load(const std::filesystem::path& path) const;
  void load(const SafetensorsFile& file) const;
  // Writes the master copies. An existing file is replaced only once the new one is complete.
  void save(const std::filesystem::path& file) const;
  Safetensors to_safetensors() const;  // holds views of the master copies that are not split

  // Overwrites one parameter's master copy and value.
  void assign(const std::string& name, const Tensor& values) const;
  // Updates the values by rounding the master copies. Call it after writing to master copies directly.
  void refresh() const;
  // Tells any tape that saved the weights that they have changed. Call it after a replayed CUDA graph has
  // written them.
  void mark_modified() const;
  void zero_grad() const;

  // The first call moves the trainable parameters into the flat buffers. No parameter can be added
  // afterwards.
  const Flat& flat() const;
  // Returns the view of `buffer` that belongs to `entry`. The buffer is laid out like the flat buffers, but
  // starts at their element `first`, as a shard does.
  static Tensor part_of(const Tensor& buffer, const Entry& entry, int64_t first = 0);

  const std::vector<Entry>& entries() const { return shared_->entries; }
  int64_t element_count() const;  // of whole parameters
  Device device() const { return device_; }
  DType dtype() const { return dtype_; }

 private:
  struct Shared {
    std::vector<Entry> entries;
    Flat flat;
  };

  Shared& for_writing() const;
  std::pair<Tensor, Tensor> allocate_master_and_value(const Shape& shape, bool frozen = false) const;
  Entry& reallocate(const std::string& name, const Tensor& values) const;
  void set_frozen(const Selector& which, bool frozen) const;

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  Device device_;
  DType dtype_;
  bool adds_frozen_;
};

namespace detail {
constexpr std::string_view kOptimizerPrefix = "optimizer/";  // names optimiser state in a checkpoint
}

}  // namespace ft
