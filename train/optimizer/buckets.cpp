#include "flashtape/train/optimizer/buckets.h"

#include "flashtape/train/layout.h"

namespace ft::detail {

GradientBuckets::GradientBuckets(const Optimizer& optimizer)
    : parameters_(optimizer.parameters()), group_(Layout(optimizer.options().group, parameters_).replicas) {
  const int64_t most = parameters_.device() == Device::cuda ? 4 << 20 : 1 << 19;  // elements
  const std::vector<int64_t>& shards = optimizer.shard_starts();
  for (size_t shard = 0; shard + 1 < shards.size(); ++shard) {
    for (int64_t begin = shards[shard]; begin < shards[shard + 1]; begin += most)
      buckets_.push_back({begin, std::min(begin + most, shards[shard + 1]),
                          shards.size() > 2 ? static_cast<int>(shard) : -1, 0});
  }
  for (const Parameters::Entry& entry : parameters_.entries()) {
    if (entry.frozen()) continue;
    auto bucket = std::ranges::upper_bound(buckets_, entry.offset, {}, &Bucket::end);
    for (; bucket != buckets_.end() && bucket->begin < entry.offset + entry.master.numel(); ++bucket) {
      ++bucket->waiting;
      buckets_of_.emplace(entry.var.value().raw(), bucket - buckets_.begin());
    }
  }
}

void GradientBuckets::start(Bucket& bucket) {
  bucket.started = true;
  const Tensor sums = parameters_.flat().grad.slice(0, bucket.begin, bucket.end);
  transfers_.push_back(bucket.owner < 0 ? group_.all_reduce(sums) : group_.reduce(sums, bucket.owner));
}

void GradientBuckets::complete(const Var& parameter) {
  parameter.grad();  // zeroes it if nothing contributed
  const auto [first, last] = buckets_of_.equal_range(parameter.value().raw());
  for (auto entry = first; entry != last; ++entry) {
    if (Bucket& bucket = buckets_[entry->second]; --bucket.waiting == 0) start(bucket);
  }
  if (!transfers_.empty()) transfers_.back().poll();
}

void GradientBuckets::finish() {
  for (Bucket& bucket : buckets_) {
    if (!bucket.started) start(bucket);
  }
  for (Transfer& transfer : transfers_) transfer.wait();
}

}  // namespace ft::detail
