// Copies of whole sets of parameters: to and from files, and between models.
#include <map>

#include "flashtape/autograd/parameters.h"
#include "flashtape/core/files/safetensors.h"

namespace ft {
namespace {

// "'a', 'b' and 7 more"
std::string listed(const std::vector<std::string>& items) {
  constexpr size_t kMostShown = 8;
  std::string text;
  for (size_t i = 0; i < std::min(items.size(), kMostShown); ++i) text += (i > 0 ? ", " : "") + items[i];
  return items.size() > kMostShown ? detail::join(text, " and ", items.size() - kMostShown, " more") : text;
}

// Throws, with every difference, unless the source has exactly these parameters.
void require_same(const Parameters& parameters, std::map<std::string, Shape> source) {
  std::vector<std::string> missing, misshapen, extra;
  for (const Parameters::Entry& entry : parameters.entries()) {
    const auto found = source.extract(entry.name);
    const Shape shape = entry.whole_shape();
    if (found.empty()) {
      missing.push_back(detail::join("'", entry.name, "'"));
    } else if (found.mapped() != shape) {
      misshapen.push_back(detail::join("'", entry.name, "' as ", found.mapped(), " instead of ", shape));
    }
  }
  for (const auto& unused : source) extra.push_back(detail::join("'", unused.first, "'"));
  std::string faults;
  if (!missing.empty()) faults += "; it has no " + listed(missing);
  if (!misshapen.empty()) faults += "; it has " + listed(misshapen);
  if (!extra.empty()) faults += "; the model has no place for " + listed(extra);
  require(faults.empty(), "the source does not fit the model", faults);
}

}  // namespace

Parameters Parameters::clone() const {
  Parameters copy(device_, dtype_);
  for (const Entry& entry : entries()) {
    copy.add(entry.name, entry.split.whole_of(entry.master), entry.kind, entry.padding_rows);
    if (entry.frozen()) copy.freeze([&](const Entry& added) { return added.name == entry.name; });
  }
  return copy;
}

void Parameters::copy_from(const Parameters& source) const {
  std::map<std::string, Shape> shapes;
  for (const Entry& entry : source.entries()) shapes[entry.name] = entry.whole_shape();
  require_same(*this, shapes);
  for (const Entry& entry : entries())
    entry.unpadded().copy_from(entry.split.share_of(source.entry(entry.name).whole()));
  refresh();
}

void Parameters::load(const SafetensorsFile& file) const {
  std::map<std::string, Shape> shapes;
  for (const auto& [name, stored] : file.entries()) {
    if (!contains(name) && name.starts_with(detail::kOptimizerPrefix)) continue;
    require(!contains(name) || is_floating(stored.dtype), "'", name, "' is ", stored.dtype,
            ", and not floating");
    shapes[name] = stored.shape;
  }
  require_same(*this, shapes);
  for (const Entry& entry : entries())
    entry.split.fill_share(entry.unpadded(), [&](const Tensor& whole) { file.read_into(entry.name, whole); });
  refresh();
}

void Parameters::load(const std::filesystem::path& path) const {
  const std::filesystem::path file = std::filesystem::is_directory(path) ? path / "model.safetensors" : path;
  const SafetensorsFile opened(file);
  try {
    load(opened);
  } catch (const Error& error) {
    fail("cannot load ", file.string(), ": ", error.what());
  }
}

Safetensors Parameters::to_safetensors() const {
  Safetensors contents{.tensors = {}, .checksummed = true};
  for (const Entry& entry : entries()) contents.tensors[entry.name] = entry.whole();
  return contents;
}

void Parameters::save(const std::filesystem::path& file) const {
  const Safetensors contents = to_safetensors();
  if (tensor_ranks().rank() == 0) write_safetensors(file, contents);
}

}  // namespace ft
