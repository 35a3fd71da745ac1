// A tape for people to read.
#include <iomanip>
#include <map>
#include <set>

#include "flashtape/autograd/node.h"
#include "flashtape/core/storage.h"

namespace ft {
namespace {

using detail::join;

// Each storage's bytes are counted where it is first saved. Parameters cost nothing to save.
class SavedLister {
 public:
  std::vector<std::string> operator()(const std::vector<detail::Kept>& saved) {
    std::vector<std::string> lines;
    for (const detail::Kept& kept : saved) {
      const Tensor& x = kept.peek();
      if (!x.defined() && !kept.has_recipe()) continue;
      const bool costs =
          x.defined() && x.storage()->role() == Role::saved && seen_.insert(x.storage().get()).second;
      total += costs ? x.storage()->bytes : 0;
      std::string& line =
          lines.emplace_back(join(kept.name(), " ", x.shape(), x.defined() ? "" : " rebuilt"));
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
  SavedLister list;
  std::ostringstream text;
  text << std::left;
  int scope_width = 0;
  for (const Tape::Node& node : tape.nodes_) scope_width = std::max<int>(scope_width, node.scope->size());
  for (int index = 0; const Tape::Node& node : tape.nodes_) {
    std::string shapes, saved;
    for (int output = 0; output < node.output_count; ++output)
      shapes += join(tape.slots_[node.first_output + output].shape, " ");
    for (const std::string& line : list(node.saved)) saved += (saved.empty() ? "saves " : ", ") + line;
    text << std::setw(5) << index++ << std::setw(scope_width + 2) << *node.scope << std::setw(21)
         << join(node.op, " ") << std::setw(saved.empty() ? 0 : 20) << shapes << saved << '\n';
  }
  return out << text.str() << tape.nodes_.size() << " ops, which keep " << memory::format_bytes(list.total)
             << " for backward\n";
}

std::string Tape::graphviz() const {
  SavedLister list;
  std::map<const detail::Leaf*, size_t> parameters;
  std::map<int, size_t> made_by;
  std::string text =
      "digraph tape {\n  node [shape=box, fontname=monospace];\n  edge [fontname=monospace];\n";
  for (size_t index = 0; index < nodes_.size(); ++index) {
    const Node& node = nodes_[index];
    std::string label = node.scope->empty() ? node.op : *node.scope + ": " + node.op;
    for (const std::string& line : list(node.saved)) label += "\nsaves " + line;
    text += join("  op", index, " [label=\"", escaped(label), "\"];\n");
    for (const Node::Input& input : node.inputs) {
      if (input.slot == detail::kNoSlot) continue;
      const detail::Leaf* leaf = slots_[input.slot].leaf.get();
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
