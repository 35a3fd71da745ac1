#include "flashtape/models/formats/gguf_file.h"

#include "flashtape/core/files/output.h"
#include "flashtape/core/kernel.h"
#include "flashtape/models/formats/weights.h"

namespace ft::detail {
namespace {

constexpr uint64_t kGgufAlignment = 32;

struct Q8Block {
  Float16 scale;
  std::array<int8_t, GgufFile::kQ8Block> values;
};
static_assert(sizeof(Q8Block) == 34);

std::vector<Q8Block> quantized(const std::string& name, const std::vector<float>& values) {
  std::vector<Q8Block> blocks(values.size() / GgufFile::kQ8Block);
  for (const float* next = values.data(); Q8Block & block : blocks) {
    float largest = 0;
    for (int i = 0; i < GgufFile::kQ8Block; ++i) {
      require(std::abs(next[i]) < 127 * 65504.F, "'", name, "' holds ", next[i], ", which Q8_0 cannot store");
      largest = std::max(largest, std::abs(next[i]));
    }
    block.scale = narrow<Float16>(largest / 127);
    for (int8_t& value : block.values) {
      value = static_cast<int8_t>(largest == 0 ? 0 : std::lround(*next / largest * 127));
      ++next;
    }
  }
  return blocks;
}

uint64_t stored_bytes(int64_t elements, GgufWeights type) {
  if (type == GgufWeights::q8_0) return elements / GgufFile::kQ8Block * sizeof(Q8Block);
  return elements * (type == GgufWeights::f32 ? 4 : 2);
}

void write_padded(AtomicFile& file, const void* data, uint64_t bytes) {
  constexpr std::array<char, kGgufAlignment> kZeros{};
  file.write(data, bytes);
  file.write(kZeros.data(), round_up(bytes, kGgufAlignment) - bytes);
}

}  // namespace

void GgufFile::add_tensor(const std::string& name, const Shape& shape, GgufWeights type,
                          std::function<Tensor()> values) {
  constexpr std::array<uint32_t, 4> kTypeNumbers{0, 30, 1, 8};  // in the order of GgufWeights
  append(records_, name);
  append(records_, static_cast<uint32_t>(shape.rank()));
  for (int dim = shape.rank() - 1; dim >= 0; --dim) append(records_, static_cast<uint64_t>(shape[dim]));
  append(records_, kTypeNumbers[static_cast<size_t>(type)]);
  append(records_, data_bytes_);
  data_bytes_ += round_up(stored_bytes(shape.numel(), type), kGgufAlignment);
  tensors_.push_back({name, type, std::move(values)});
}

void GgufFile::write(const Path& path) const {
  std::string header = "GGUF";
  append(header, uint32_t{3});
  append(header, uint64_t{tensors_.size()});
  append(header, key_count_);
  header += keys_ + records_;
  AtomicFile file(path);
  write_padded(file, header.data(), header.size());
  for (const auto& [name, type, values] : tensors_) {
    if (type == GgufWeights::q8_0) {
      const std::vector<Q8Block> blocks = quantized(name, narrowed(name, values(), DType::f32).to_vector());
      write_padded(file, blocks.data(), blocks.size() * sizeof(Q8Block));
    } else {
      const DType dtype = type == GgufWeights::f32    ? DType::f32
                          : type == GgufWeights::bf16 ? DType::bf16
                                                      : DType::f16;
      const Tensor host = narrowed(name, values(), dtype).to(Device::cpu).contiguous();
      write_padded(file, host.raw(), host.bytes());
    }
  }
  file.commit();
}

}  // namespace ft::detail
