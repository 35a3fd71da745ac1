#include "flashtape/train/data/dataset.h"

#include <numeric>

#include "flashtape/core/files/files.h"
#include "flashtape/core/kernel.h"
#include "flashtape/core/philox.h"

namespace ft {

// Most vocabularies fit 16 bits, which halves the memory.
Dataset::Dataset(std::vector<int32_t> tokens) : end_(std::ssize(tokens)) {
  const auto reader_of = [](auto stored) {
    return std::make_shared<Read>([all = std::move(stored)](int64_t first, std::span<int32_t> out) {
      std::copy_n(all.begin() + first, out.size(), out.begin());
    });
  };
  const bool is_narrow = std::reduce(tokens.begin(), tokens.end(), 0, std::bit_or()) >> 16 == 0;
  read_ = is_narrow ? reader_of(std::vector<uint16_t>(tokens.begin(), tokens.end()))
                    : reader_of(std::move(tokens));
}

Dataset Dataset::joined(std::vector<Dataset> parts) {
  Dataset result;
  std::vector<int64_t> starts;
  starts.reserve(parts.size());
  for (const Dataset& part : parts) starts.push_back(std::exchange(result.end_, result.end_ + part.size()));
  result.read_ =
      std::make_shared<Read>([starts, all = std::move(parts)](int64_t first, std::span<int32_t> out) {
        for (size_t s = std::ranges::upper_bound(starts, first) - starts.begin() - 1; !out.empty(); ++s) {
          const int64_t count = std::min(std::ssize(out), starts[s] + all[s].size() - first);
          all[s].read(first - starts[s], out.first(count));
          out = out.subspan(count);
          first += count;
        }
      });
  return result;
}

// Multiplying by a large odd number mixes each bit into the higher ones, and the shift brings those back
// down.
Dataset Dataset::random(int vocab, uint64_t seed) {
  require(vocab >= 1, "random tokens need a vocabulary, got ", vocab);
  Dataset result;
  result.end_ = 1 << 30;
  result.read_ = std::make_shared<Read>(
      [vocab, key = detail::Philox(seed).bits64(0)](int64_t at, std::span<int32_t> out) {
        constexpr uint64_t kMultiplier = 0x9E3779B97F4A7C15;
        for (int32_t& token : out) {
          const uint64_t bits = (key + at++) * kMultiplier;
          token = static_cast<int32_t>(((bits ^ bits >> 32) * kMultiplier >> 32) * vocab >> 32);
        }
      });
  return result;
}

Dataset Dataset::of_files(std::vector<TokenFile> shards) {
  std::vector<Dataset> parts;
  for (TokenFile& shard : shards) {
    Dataset& part = parts.emplace_back(Dataset());
    part.end_ = shard.size();
    part.read_ = std::make_shared<Read>(
        [file = std::move(shard)](int64_t first, std::span<int32_t> out) { file.read(first, out); });
  }
  return joined(std::move(parts));
}

void Dataset::read(int64_t first, std::span<int32_t> out) const {
  require(0 <= first && first + std::ssize(out) <= size(), "cannot read ", out.size(), " tokens from token ",
          first, " of ", size());
  (*read_)(begin_ + first, out);
}

Dataset Dataset::part(int64_t begin, int64_t end) const {
  require(0 <= begin && begin <= end && end <= size(), "[", begin, ", ", end, ") is not a part of ", size(),
          " tokens");
  Dataset result = *this;
  result.begin_ = begin_ + begin;
  result.end_ = begin_ + end;
  return result;
}

std::pair<Dataset, Dataset> Dataset::split(double fraction) const {
  require(0 <= fraction && fraction <= 1, "split: the fraction must be from 0 to 1, got ", fraction);
  const auto middle = static_cast<int64_t>(static_cast<double>(size()) * (1 - fraction));
  return {part(0, middle), part(middle, size())};
}

// Up to 4 Mi tokens, that is all of them.
uint32_t Dataset::fingerprint() const {
  constexpr int64_t kPlaces = 1024, kMostAtAPlace = 4096;
  const int64_t count = size(), spacing = count / kPlaces + 1;
  uint32_t crc = detail::crc32c(&count, sizeof(count));
  std::vector<int32_t> tokens;
  for (int64_t at = 0; at < count; at += spacing) {
    tokens.resize(std::min({kMostAtAPlace, spacing, count - at}));
    read(at, tokens);
    crc = detail::crc32c(tokens.data(), tokens.size() * sizeof(int32_t), crc);
  }
  return crc;
}

Batch Dataset::random_batch(int batch, int context, uint64_t seed, int64_t step) const {
  require(batch >= 1 && context >= 1, "a batch needs a positive size and context, got ", batch, " and ",
          context);
  require(size() > context, "too little text: a context of ", context, " needs at least ", context + 1,
          " tokens, but there are ", size());
  const detail::Philox philox(detail::Philox(~seed).bits64(step));  // ~seed: apart from the model's numbers
  return gather(batch, context,
                [&](int64_t b) { return static_cast<int64_t>(philox.bits64(b) % (size() - context)); });
}

int64_t Dataset::window_count(int context) const {
  require(context >= 1, "a window needs a positive context, got ", context);
  return size() < 2 ? 0 : detail::ceil_div(size() - 1, context);
}

Batch Dataset::windows(int context, int64_t first, int64_t count, int64_t every) const {
  require(first >= 0 && count >= 1 && every >= 1 && first + (count - 1) * every < window_count(context),
          "windows: there are only ", window_count(context));
  return gather(count, static_cast<int>(std::min<int64_t>(context, size() - 1)),
                [&](int64_t b) { return (first + b * every) * context; });
}

Batch Dataset::gather(int64_t count, int context, const std::function<int64_t(int64_t)>& start_of) const {
  const Shape shape{count, context};
  Batch batch{Tensor::zeros(shape, DType::i32), Tensor::full(shape, -1, DType::i32)};
  for (int64_t b = 0; b < shape[0] && !detail::dry_run(); ++b) {
    const int64_t start = start_of(b), length = std::min<int64_t>(context, size() - 1 - start);
    require(start >= 0 && length >= 0, "a window cannot start at token ", start, " of ", size());
    read(start, std::span(batch.inputs.mutable_data<int32_t>() + b * context, length));
    read(start + 1, std::span(batch.targets.mutable_data<int32_t>() + b * context, length));
  }
  return batch;
}

}  // namespace ft
