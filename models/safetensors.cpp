// A file is a little-endian u64 N, N bytes of JSON that place each tensor, and then the tensors' bytes.
#include "flashtape/models/safetensors.h"

#include <array>
#include <bit>

#include "flashtape/models/files.h"
#include "flashtape/models/json.h"

namespace ft {
namespace {

using detail::Json;
using detail::natural;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr const char* kMetadata = "__metadata__";
constexpr std::array<std::string_view, 6> kDTypeNames{"F32", "BF16", "F16",
                                                      "F64", "I32",  "BOOL"};  // as DType

struct Entry {
  std::string name;
  Shape shape;
  DType dtype;
  bool wide;  // I64
  int64_t begin, end;
};

Entry parse_entry(const std::string& name, const Json& json) {
  const auto type = json.at("dtype").get<std::string>();
  const bool wide = type == "I64";
  const auto* found = std::find(kDTypeNames.begin(), kDTypeNames.end(), wide ? "I32" : type);
  require(found != kDTypeNames.end(), "dtype ", type,
          " is not one of F32, BF16, F16, F64, I32, I64 and BOOL");
  const Json& offsets = json.at("data_offsets");
  require(json.at("shape").is_array() && offsets.size() == 2, "expected a shape and two data offsets");
  Entry entry{name,
              {},
              static_cast<DType>(found - kDTypeNames.begin()),
              wide,
              natural(offsets.at(0)),
              natural(offsets.at(1))};
  for (const Json& size : json.at("shape")) entry.shape.push_back(natural(size));
  const auto element = static_cast<int64_t>(wide ? 8 : size_of(entry.dtype));
  const int64_t bytes = entry.end - entry.begin;
  require(bytes % element == 0 && bytes / element == entry.shape.numel(), bytes, " bytes do not hold ", type,
          " ", entry.shape);
  return entry;
}

void read_bytes(std::FILE* file, void* to, size_t bytes) {
  require(bytes == 0 || std::fread(to, 1, bytes, file) == bytes, "it is truncated");
}

Tensor read_tensor(std::FILE* file, const Entry& entry) {
  Tensor tensor = Tensor::empty(entry.shape, entry.dtype);
  if (entry.wide) {
    auto* out = tensor.mutable_data<int32_t>();
    for (int64_t i = 0, count = tensor.numel(), value = 0; i < count; ++i) {
      read_bytes(file, &value, sizeof(value));
      out[i] = static_cast<int32_t>(value);
      require(out[i] == value, "tensor '", entry.name, "' holds ", value, ", which does not fit 32 bits");
    }
    return tensor;
  }
  auto* bytes = static_cast<uint8_t*>(tensor.mutable_raw());
  read_bytes(file, bytes, tensor.bytes());
  if (entry.dtype == DType::boolean)
    std::replace_if(
        bytes, bytes + tensor.bytes(), [](uint8_t b) { return b > 1; }, 1);
  return tensor;
}

Safetensors read(std::FILE* file, uint64_t file_bytes) {
  uint64_t header_bytes = 0;
  read_bytes(file, &header_bytes, sizeof(header_bytes));
  require(header_bytes <= kMaxHeaderBytes, "it does not start with a header size of at most 100 MB");
  require(header_bytes + 8 <= file_bytes, "it is truncated");
  std::string text(header_bytes, '\0');
  read_bytes(file, text.data(), text.size());
  const Json header = detail::parse_json(text);
  require(header.is_object(), "its header is not a JSON object");

  Safetensors result;
  std::vector<Entry> entries;
  for (const auto& item : header.items()) {
    if (item.key() != kMetadata) {
      entries.push_back(detail::explaining("tensor '" + item.key() + "'",
                                           [&] { return parse_entry(item.key(), item.value()); }));
    } else if (!item.value().is_null()) {
      item.value().get_to(result.metadata);
    }
  }
  std::sort(entries.begin(), entries.end(),
            [](auto& a, auto& b) { return std::pair(a.begin, a.end) < std::pair(b.begin, b.end); });
  int64_t end = 0;
  for (const Entry& entry : entries) {
    require(entry.begin == std::exchange(end, entry.end), "there is a gap or an overlap before tensor '",
            entry.name, "'");
  }
  const auto data_bytes = static_cast<int64_t>(file_bytes - 8 - header_bytes);
  require(end <= data_bytes, "it is truncated: ", end - data_bytes, " bytes are missing");
  require(end == data_bytes, "it has ", data_bytes - end, " bytes after its last tensor");
  for (const Entry& entry : entries) result.tensors.emplace(entry.name, read_tensor(file, entry));
  return result;
}

}  // namespace

Safetensors read_safetensors(const std::filesystem::path& path) {
  const detail::File file = detail::open_for_reading(path);
  std::error_code error;
  const uint64_t bytes = std::filesystem::file_size(path, error);
  require(!error, "cannot read ", path.string(), ": it is not a regular file");
  return detail::explaining("cannot read " + path.string() + " as safetensors",
                            [&] { return read(file.get(), bytes); });
}

void write_safetensors(const std::filesystem::path& path, const Safetensors& contents) {
  require(!contents.tensors.contains(kMetadata), "a tensor cannot be named ", kMetadata);
  Json header{{kMetadata, contents.metadata}};
  header[kMetadata].emplace("format", "pt");
  size_t end = 0;
  for (const auto& [name, tensor] : contents.tensors) {
    const size_t begin = std::exchange(end, end + tensor.bytes());
    header[name] = {{"dtype", kDTypeNames[static_cast<size_t>(tensor.dtype())]},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {begin, end}}};
  }
  std::string text = detail::explaining("cannot write " + path.string(), [&] { return header.dump(); });
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t header_bytes = text.size();

  detail::AtomicFile file(path);
  file.write(&header_bytes, sizeof(header_bytes));
  file.write(text.data(), text.size());
  for (const auto& [name, tensor] : contents.tensors)
    file.write(tensor.to(Device::cpu).contiguous().raw(), tensor.bytes());
  file.commit();
}

}  // namespace ft
