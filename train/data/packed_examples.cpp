#include "flashtape/train/data/packed_examples.h"

#include <cmath>
#include <numeric>
#include <set>

#include "flashtape/core/files/files.h"
#include "flashtape/core/philox.h"

namespace ft {
namespace {

// std::shuffle would give other orders with other standard libraries.
template <class T>
void shuffle(std::vector<T>& items, uint64_t key) {
  const detail::Philox philox(key);
  for (size_t left = items.size(); left > 1; --left)
    std::swap(items[left - 1], items[philox.bits64(left) % left]);
}

}  // namespace

PackedExamples::PackedExamples(std::vector<TokenExample> examples, int context)
    : examples_(std::make_shared<std::vector<TokenExample>>(std::move(examples))), context_(context) {
  require(!examples_->empty(), "there is no example to pack");
  int64_t tokens = 0;
  for (int64_t number = 1; const TokenExample& example : *examples_) {
    require(example.ids.size() == example.is_scored.size() && example.length() >= 1, "example ", number,
            " needs a flag for each token, and a scored token after its first");
    require(example.length() <= context, "example ", number, " has ", example.length(),
            " tokens, which do not fit a context of ", context);
    tokens += example.length();
    ++number;
  }
  fixed_rows_ = std::make_shared<std::vector<Row>>(pack(0, 0));
  padding_ = 1 - static_cast<double>(tokens) / static_cast<double>(rows() * context);
}

// A row starts with the longest example that is left, since those are the hardest to place. It goes on in the
// shuffled order for as long as another example would fit after the next one, and ends with the longest that
// fits. The rows are then shuffled too.
std::vector<PackedExamples::Row> PackedExamples::pack(uint64_t seed, int64_t epoch) const {
  const detail::Philox keys(~seed);
  std::vector<int32_t> order(examples().size());
  std::iota(order.begin(), order.end(), 0);
  shuffle(order, keys.bits64(2 * epoch));

  using Waiting = std::pair<int64_t, size_t>;  // an example's length, and its place in the order
  const auto waiting_at = [&](size_t place) { return Waiting(examples()[order[place]].length(), place); };
  std::set<Waiting> waiting;
  for (size_t place = 0; place < order.size(); ++place) waiting.insert(waiting_at(place));

  std::vector<Row> rows;
  int64_t room = 0;
  for (size_t next = 0; !waiting.empty();) {
    while (!waiting.contains(waiting_at(next))) ++next;
    const int64_t shortest = waiting.begin()->first;
    if (room < shortest) {
      rows.emplace_back();
      room = context_;
    }
    Waiting taken = waiting_at(next);
    if (rows.back().empty() || taken.first + shortest > room)
      taken = *std::prev(waiting.upper_bound({room, SIZE_MAX}));
    waiting.erase(taken);
    rows.back().push_back(order[taken.second]);
    room -= taken.first;
  }
  shuffle(rows, keys.bits64(2 * epoch + 1));
  return rows;
}

const std::vector<PackedExamples::Row>& PackedExamples::rows_of(uint64_t seed, int64_t epoch) const {
  if (epochs_.seed != seed) epochs_ = {seed};
  if (epochs_.current != epoch) {
    epochs_.rows = pack(seed, epoch);
    epochs_.current = epoch;
  }
  return epochs_.rows;
}

int64_t PackedExamples::start_of(uint64_t seed, int64_t epoch) const {
  if (epochs_.seed != seed) epochs_ = {seed};
  std::vector<int64_t>& starts = epochs_.starts;
  while (std::ssize(starts) <= epoch)
    starts.push_back(starts.back() + std::ssize(rows_of(seed, std::ssize(starts) - 1)));
  return starts[epoch];
}

double PackedExamples::rows_of_epochs(uint64_t seed, double epochs) const {
  constexpr double kMostCounted = 100;  // beyond these, a row more or less does not matter
  const auto counted = static_cast<int64_t>(std::min(epochs, kMostCounted));
  return static_cast<double>(start_of(seed, counted)) +
         (epochs - static_cast<double>(counted)) * static_cast<double>(rows());
}

NamedTensors PackedExamples::draw(uint64_t seed, int64_t first, int64_t count) const {
  require(first >= 0 && count >= 1, "packed examples: cannot draw ", count, " rows from row ", first);
  // The search starts at the epoch of the last call, unless that is past these rows.
  int64_t epoch = std::max<int64_t>(epochs_.current, 0);
  if (start_of(seed, epoch) > first) epoch = 0;
  std::vector<Row> rows;
  for (int64_t row = first; row < first + count; ++row) {
    while (start_of(seed, epoch + 1) <= row) ++epoch;
    const int64_t within = row - start_of(seed, epoch);
    rows.push_back(rows_of(seed, epoch)[within]);
  }
  return batch_of(rows);
}

NamedTensors PackedExamples::read(int64_t first, int64_t count, int64_t every) const {
  require(first >= 0 && count >= 1 && every >= 1 && first + (count - 1) * every < rows(),
          "read: there are only ", rows(), " rows");
  std::vector<Row> rows(count);
  for (int64_t i = 0; i < count; ++i) rows[i] = (*fixed_rows_)[first + i * every];
  return batch_of(rows);
}

// The padding at the end of a row is one more sequence, of which nothing is scored.
NamedTensors PackedExamples::batch_of(const std::vector<Row>& rows) const {
  std::vector<int32_t> inputs, targets, positions;
  const auto add = [&](int32_t input, int32_t target, int32_t position) {
    inputs.push_back(input);
    targets.push_back(target);
    positions.push_back(position);
  };
  for (const Row& row : rows) {
    for (const int32_t index : row) {
      const TokenExample& example = examples()[index];
      const int64_t length = example.length();
      for (int32_t at = 0; at < length; ++at) add(example.ids[at], example.target(at), at);
    }
    for (int32_t at = 0; inputs.size() % context_ != 0; ++at) add(0, -1, at);
  }
  const Shape shape{std::ssize(rows), context_};
  return {{"inputs", Tensor::from(inputs, shape)},
          {"targets", Tensor::from(targets, shape)},
          {"positions", Tensor::from(positions, shape)}};
}

uint32_t PackedExamples::fingerprint() const {
  uint32_t crc = 0;
  for (const TokenExample& example : examples()) {
    const std::vector<uint8_t> flags(example.is_scored.begin(), example.is_scored.end());
    crc = detail::crc32c(example.ids.data(), example.ids.size() * sizeof(int32_t), crc);
    crc = detail::crc32c(flags.data(), flags.size(), crc);
  }
  return crc;
}

}  // namespace ft
