// What a tape holds.
#pragma once

#include "flashtape/autograd/tape.h"

namespace ft::detail {

constexpr int kNoSlot = -1;  // of an input that needs no gradient

// A tensor that a node keeps for backward. The ledger books it as saved for as long as this lives.
class SavedValue {
 public:
  explicit SavedValue(const Saved& saved) : name_(saved.name) { hold(saved.tensor); }
  SavedValue(const SavedValue&) = delete;
  SavedValue& operator=(const SavedValue&) = delete;
  virtual ~SavedValue();

  // Makes the tensor ready for a derivative. Throws, naming `op`, if it was changed in place since it was
  // saved.
  virtual void prepare(const char* op);
  const char* name() const { return name_; }
  const Tensor& tensor() const { return tensor_; }

 protected:
  void hold(const Tensor& tensor);

 private:
  const char* name_;
  Tensor tensor_;
  uint64_t version_ = 0;
};

// One op that ran.
struct Node {
  struct Input {
    int slot;
    Shape shape;
  };

  const char* op;
  const std::string* scope;
  int32_t random_step;
  std::function<void(Backward&)> derivative;
  std::vector<Input> inputs{};
  int first_output = 0;
  int output_count = 0;
  std::vector<std::unique_ptr<SavedValue>> saved{};
};

// The gradient of one Var. It describes the value without keeping it alive.
struct Slot {
  explicit Slot(const Var& var)
      : shape(var.shape()), dtype(var.dtype()), device(var.device()), leaf(var.origin().leaf) {}

  GradTarget target();
  void add(const char* op, const Tensor& contribution);

  Shape shape;
  DType dtype;
  Device device;
  std::shared_ptr<Leaf> leaf;  // a parameter's gradient goes straight there
  Tensor grad;
};

uint64_t next_serial();

struct Recording {
  // Adds a node, and returns its outputs as Vars of this tape.
  std::vector<Var> append(const char* op, const std::vector<Var>& inputs, const std::vector<Tensor>& outputs,
                          const std::vector<Saved>& saved, std::function<void(Backward&)> derivative);
  int slot_of(const char* op, const Var& var);
  Var var_at(int slot, const Tensor& value) const;
  void run_backward();
  void run(Node& node);

  uint64_t serial = next_serial();
  std::vector<Node> nodes;
  std::vector<Slot> slots;
  std::unordered_map<const Leaf*, int> uses;  // of each parameter, by nodes that have not run yet
  std::function<void(const Var&)> on_gradient;
  Tensor loss_grad;
  // How nodes keep their tensors. If it is empty, they keep them as they are.
  std::function<std::unique_ptr<SavedValue>(const Saved&)> saver;
};

// Each thread has a stack of frames, and the top one decides what becomes of an op.
struct Frame {
  std::shared_ptr<Recording> recording{};  // where ops are recorded; nowhere if it is null
  // Sees each op after that, and may replace its results.
  std::function<void(const std::vector<Var>& inputs, std::initializer_list<Saved> saved,
                     std::vector<Var>& results)>
      watcher{};
};

// The frame is on this thread's stack until the pointer is destroyed, which any thread may do.
[[nodiscard]] std::shared_ptr<Frame> push_frame(Frame frame);
// An empty frame if the stack has none.
std::shared_ptr<Frame> top_frame();

// These tell any Observer of an op, and of a derivative, that has just run.
void report_forward(const char* op, const std::vector<Var>& inputs, const std::vector<Tensor>& outputs);
void report_backward(const Recording& tape, const Node& node);

}  // namespace ft::detail
