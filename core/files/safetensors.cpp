// A file is a little-endian u64 N, N bytes of JSON that place each tensor, and then the tensors' bytes.
#include "flashtape/core/files/safetensors.h"

#include <array>
#include <bit>
#include <future>
#include <iomanip>

#include "flashtape/core/files/foreign.h"
#include "flashtape/core/files/json.h"
#include "flashtape/core/files/output.h"
#include "flashtape/core/storage.h"

namespace ft {
namespace {

using namespace detail;
using Entry = SafetensorsFile::Entry;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr const char* kMetadata = "__metadata__";
// In the order of DType.
constexpr std::array<std::string_view, 6> kDTypeNames{"F32", "BF16", "F16", "F64", "I32", "BOOL"};

// The checksum is 8 hex digits. It covers the header, with zeros in their place, and the data.
constexpr const char* kChecksum = "flashtape.crc32c";
constexpr std::string_view kNoChecksum = "00000000";

std::string hex(uint32_t crc) { return join(std::hex, std::setfill('0'), std::setw(8), crc); }

size_t checksum_offset(const std::string& header) {
  const std::string key = join('"', kChecksum, "\":\"");
  const size_t at = header.find(key);
  return at == std::string::npos ? header.size() : at + key.size();
}

Entry parse_entry(const Json& json) {
  const auto type = get<std::string>(json, "dtype");
  const bool wide = type == "I64";
  const auto* found = std::find(kDTypeNames.begin(), kDTypeNames.end(),
                                wide           ? "I32"
                                : type == "U8" ? "BOOL"
                                               : type);
  require(found != kDTypeNames.end(), "dtype ", type,
          " is not one of F32, BF16, F16, F64, I32, I64, U8 and BOOL");
  const Json& offsets = json.at("data_offsets");
  require(json.at("shape").is_array() && offsets.size() == 2, "expected a shape and two data offsets");
  Entry entry{{},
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

void check_layout(const std::map<std::string, Entry>& entries, int64_t data_bytes) {
  std::multimap<std::pair<int64_t, int64_t>, const std::string*> spans;
  for (const auto& [name, entry] : entries) spans.emplace(std::pair(entry.begin, entry.end), &name);
  int64_t end = 0;
  for (const auto& [span, name] : spans)
    require(span.first == std::exchange(end, span.second), "there is a gap or an overlap before tensor '",
            *name, "'");
  require(end <= data_bytes, "it is truncated: ", end - data_bytes, " bytes are missing");
  require(end == data_bytes, "it has ", data_bytes - end, " bytes after its last tensor");
}

}  // namespace

SafetensorsFile::SafetensorsFile(Path path) : path_(std::move(path)) {
  File file = open_for_reading(path_);
  const uint64_t bytes = size_of_file(file, path_);
  file_ = std::move(file);
  try {
    read_header(bytes);
  } catch (...) {
    refuse_foreign(path_, bytes_at(file_.get(), 0, 512));
    rethrow_with("cannot read " + path_.string() + " as safetensors");
  }
}

void SafetensorsFile::read_bytes(uint64_t offset, void* to, size_t bytes) const {
  require(read_at(file_.get(), offset, to, bytes), "cannot read ", path_.native(), " to its end");
}

void SafetensorsFile::read_header(uint64_t file_bytes) {
  uint64_t header_bytes = 0;
  require(file_bytes >= 8, "it is truncated");
  read_bytes(0, &header_bytes, 8);
  require(header_bytes <= kMaxHeaderBytes, "it does not start with a header size of at most 100 MB");
  data_start_ = 8 + header_bytes;
  require(data_start_ <= file_bytes, "it is truncated");
  std::string text(header_bytes, '\0');
  read_bytes(8, text.data(), text.size());
  const Json header = parse_json(text);
  require(header.is_object(), "its header is not a JSON object");
  for (const auto& item : header.items()) {
    if (item.key() != kMetadata) {
      entries_[item.key()] =
          explaining("tensor '" + item.key() + "'", [&] { return parse_entry(item.value()); });
    } else if (!item.value().is_null()) {
      item.value().get_to(metadata_);
    }
  }
  check_layout(entries_, static_cast<int64_t>(file_bytes - data_start_));
  if (metadata_.contains(kChecksum)) verify_checksum(std::move(text), file_bytes);
}

void SafetensorsFile::verify_checksum(std::string header, uint64_t file_bytes) {
  header.replace(checksum_offset(header), kNoChecksum.size(), kNoChecksum);
  uint32_t crc = crc32c(header.data(), header.size());
  std::vector<char> chunk(1 << 18);
  for (uint64_t at = data_start_; at < file_bytes; at += chunk.size()) {
    chunk.resize(std::min<uint64_t>(chunk.size(), file_bytes - at));
    read_bytes(at, chunk.data(), chunk.size());
    crc = crc32c(chunk.data(), chunk.size(), crc);
  }
  require(hex(crc) == metadata_.extract(kChecksum).mapped(), "it is corrupt: its checksum does not match. ",
          "If you changed it on purpose, leave '", kChecksum, "' out of its metadata");
  checksummed_ = true;
}

const Entry& SafetensorsFile::entry(const std::string& name) const {
  const auto found = entries_.find(name);
  require(found != entries_.end(), "it has no '", name, "'");
  return found->second;
}

Tensor SafetensorsFile::read(const std::string& name) const {
  const Entry& e = entry(name);
  Tensor tensor =
      explaining("cannot read " + path_.string(), [&] { return Tensor::empty(e.shape, e.dtype); });
  if (dry_run()) return tensor;
  if (e.wide) {
    std::vector<int64_t> values(tensor.numel());
    read_bytes(data_start_ + e.begin, values.data(), e.end - e.begin);
    for (auto* out = tensor.mutable_data<int32_t>(); const int64_t value : values) {
      *out = static_cast<int32_t>(value);
      require(*out++ == value, "cannot read ", path_.native(), ": tensor '", name, "' holds ", value,
              ", which does not fit 32 bits");
    }
    return tensor;
  }
  auto* bytes = static_cast<uint8_t*>(tensor.mutable_raw());
  read_bytes(data_start_ + e.begin, bytes, tensor.bytes());
  for (size_t i = 0; e.dtype == DType::boolean && i < tensor.bytes(); ++i) bytes[i] = bytes[i] != 0 ? 1 : 0;
  return tensor;
}

void SafetensorsFile::read_into(const std::string& name, const Tensor& target) const {
  const Entry& e = entry(name);
  require(is_floating(e.dtype) == is_floating(target.dtype()) && e.shape == target.shape(), "'", name,
          "' should be like ", target.dtype(), " ", target.shape(), ", but is ", e.dtype, " ", e.shape);
  if (dry_run()) return;
  if (target.device() == Device::cpu && target.dtype() == e.dtype && target.is_contiguous())
    return read_bytes(data_start_ + e.begin, target.mutable_raw(), target.bytes());
  if (e.shape.rank() == 0 || !is_floating(e.dtype)) return target.copy_from(read(name));
  // In slices, so that neither the host nor a device that is nearly full needs a second copy.
  const int64_t row_size = e.shape.numel(1), rows = 1 + (1 << 20) / (1 + row_size);
  for (int64_t row = 0; row < e.shape[0]; row += rows) {
    const Tensor part = Tensor::empty(e.shape.with(0, std::min(rows, e.shape[0] - row)), e.dtype);
    read_bytes(data_start_ + e.begin + row * row_size * size_of(e.dtype), part.mutable_raw(), part.bytes());
    target.slice(0, row, row + part.dim(0)).copy_from(part);
  }
}

Safetensors read_safetensors(const Path& path) {
  const SafetensorsFile file(path);
  Safetensors result{{}, file.metadata(), file.checksummed()};
  for (const auto& [name, entry] : file.entries()) result.tensors.emplace(name, file.read(name));
  return result;
}

namespace {

using ByteSink = std::function<void(const void* data, size_t bytes)>;

// `contents` gives the tensors' shapes and dtypes, and give_bytes(name, sink) their values.
void write_file(const Path& path, const Safetensors& contents,
                const std::function<void(const std::string&, const ByteSink&)>& give_bytes) {
  require(!contents.tensors.contains(kMetadata), "a tensor cannot be named ", kMetadata);
  Json header{{kMetadata, contents.metadata}};
  header[kMetadata].emplace("format", "pt");
  header[kMetadata].erase(kChecksum);
  if (contents.checksummed) header[kMetadata][kChecksum] = kNoChecksum;
  size_t end = 0;
  for (const auto& [name, tensor] : contents.tensors) {
    const size_t begin = std::exchange(end, end + tensor.bytes());
    header[name] = {{"dtype", kDTypeNames[static_cast<size_t>(tensor.dtype())]},
                    {"shape", std::vector(tensor.shape().begin(), tensor.shape().end())},
                    {"data_offsets", {begin, end}}};
  }
  std::string text =
      explaining("cannot write " + path.string(), [&] { return header.dump(); });  // refuses bad UTF-8
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t header_bytes = text.size();
  require(header_bytes <= kMaxHeaderBytes, "cannot write ", path.string(),
          ": its header would be over 100 MB");

  AtomicFile file(path);
  file.write(&header_bytes, sizeof(header_bytes));
  file.write(text.data(), text.size());
  uint32_t crc = crc32c(text.data(), text.size());
  const ByteSink sink = [&](const void* data, size_t bytes) {
    file.write(data, bytes);
    if (contents.checksummed) crc = crc32c(data, bytes, crc);
  };
  for (const auto& named : contents.tensors) give_bytes(named.first, sink);
  if (contents.checksummed) file.rewrite(8 + checksum_offset(text), hex(crc).data(), kNoChecksum.size());
  file.commit();
}

}  // namespace

// A tensor goes in slices, so that one is fetched from the GPU while another thread writes the one before.
void write_safetensors(const Path& path, const Safetensors& contents) {
  write_file(path, contents, [&](const std::string& name, const ByteSink& sink) {
    constexpr int64_t kSlice = 1 << 21;
    const Tensor all = contents.tensors.at(name).contiguous().reshape({-1});
    std::future<void> written;
    for (int64_t first = 0; first < all.numel(); first += kSlice) {
      const Tensor host = all.slice(0, first, std::min(first + kSlice, all.numel())).to(Device::cpu);
      if (written.valid()) written.get();
      written = std::async(first + kSlice < all.numel() ? std::launch::async : std::launch::deferred,
                           [&sink, host] { sink(host.raw(), host.bytes()); });
    }
    if (written.valid()) written.get();
  });
}

void SafetensorsFile::copy_to(const Path& path, const std::map<std::string, std::string>& metadata,
                              const std::function<bool(const std::string&)>& wanted) const {
  Safetensors layout{{}, metadata, /*checksummed=*/true};
  for (const auto& [name, e] : entries_) {
    if (wanted(name)) layout.tensors[name] = Tensor::empty({}, e.dtype).broadcast_to(e.shape);
  }
  write_file(path, layout, [&](const std::string& name, const ByteSink& sink) {
    const Entry& e = entry(name);
    require(!e.wide, "cannot copy '", name, "', which is I64");
    std::vector<char> piece(1 << 18);
    for (int64_t at = e.begin; at < e.end; at += std::ssize(piece)) {
      piece.resize(std::min(std::ssize(piece), e.end - at));
      read_bytes(data_start_ + at, piece.data(), piece.size());
      sink(piece.data(), piece.size());
    }
  });
}

}  // namespace ft
