// A tape for people to read.
#include <iomanip>
#include <map>
#include <set>

#include "flashtape/autograd/recording.h"
#include "flashtape/core/storage.h"

namespace ft {
namespace {

using detail::join;
using detail::Node;

// Each storage's bytes are counted where it is first saved. Parameters cost nothing to save.
class SavedLister {
 public:
  std::vector<std::string> operator()(const std::vector<std::unique_ptr<detail::SavedValue>>& saved) {
    std::vector<std::string> lines;
    for (const auto& value : saved) {
      const Tensor& x = value->tensor();
      if (!x.defined() && x.rank() == 0) continue;  // One that will be rebuilt has a shape, but no memory.
      const bool costs =
          x.defined() && x.storage()->role() == Role::saved && seen_.insert(x.storage().get()).second;
      total += costs ? x.storage()->bytes : 0;
      std::string& line =
          lines.emplace_back(join(value->name(), " ", x.shape(), x.defined() ? "" : " rebuilt"));
      if (costs)
        line += join(static_cast<size_t>(x.bytes()) < x.storage()->bytes ? " within " : " ",
                     memory::format_bytes(x.storage()->bytes));
    }
    return lines;
  }

  size_t total = 0;

 private:
  std::set<const void*> seen_;
};

std::string escaped(const std::string& text) {
  std::string result;
  for (const char c : text)
    result += c == '\n' ? "\\n" : c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return result;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Tape& tape) {
  const std::vector<Node>& nodes = tape.recording_->nodes;
  SavedLister list;
  std::ostringstream text;
  text << std::left;
  int scope_width = 0;
  for (const Node& node : nodes) scope_width = std::max<int>(scope_width, node.scope->size());
  for (int index = 0; const Node& node : nodes) {
    std::string shapes, saved;
    for (int output = 0; output < node.output_count; ++output)
      shapes += join(tape.recording_->slots[node.first_output + output].shape, " ");
    for (const std::string& line : list(node.saved)) saved += (saved.empty() ? "saves " : ", ") + line;
    text << std::setw(5) << index++ << std::setw(scope_width + 2) << *node.scope << std::setw(21)
         << join(node.op, " ") << std::setw(saved.empty() ? 0 : 20) << shapes << saved << '\n';
  }
  return out << text.str() << nodes.size() << " ops, which keep " << memory::format_bytes(list.total)
             << " for backward\n";
}

std::string Tape::graphviz() const {
  const std::vector<Node>& nodes = recording_->nodes;
  SavedLister list;
  std::map<const detail::Leaf*, size_t> parameters;
  std::map<int, size_t> made_by;
  std::string text =
      "digraph tape {\n  node [shape=box, fontname=monospace];\n  edge [fontname=monospace];\n";
  for (size_t index = 0; index < nodes.size(); ++index) {
    const Node& node = nodes[index];
    std::string label = node.scope->empty() ? node.op : *node.scope + ": " + node.op;
    for (const std::string& line : list(node.saved)) label += "\nsaves " + line;
    text += join("  op", index, " [label=\"", escaped(label), "\"];\n");
    for (const Node::Input& input : node.inputs) {
      if (input.slot == detail::kNoSlot) continue;
      const detail::Leaf* leaf = recording_->slots[input.slot].leaf.get();
      if (leaf != nullptr && parameters.emplace(leaf, parameters.size()).second)
        text +=
            join("  parameter", parameters[leaf], " [shape=ellipse, label=\"", escaped(leaf->name), "\"];\n");
      text +=
          join("  ", leaf != nullptr ? join("parameter", parameters[leaf]) : join("op", made_by[input.slot]),
               " -> op", index, " [label=\" ", input.shape, "\"];\n");
    }
    for (int output = 0; output < node.output_count; ++output) made_by[node.first_output + output] = index;
  }
  return text + "}\n";
}

}  // namespace ft
