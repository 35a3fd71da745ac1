#include "flashtape/ops/kv_cache/kv_cache.h"

#include <bit>
#include <map>
#include <numeric>
#include <set>
#include <span>

#include "flashtape/core/storage.h"
#include "flashtape/ops/kv_cache/decode.h"

namespace ft {

using namespace detail;

namespace {

// Copies `values` to the device: into the memory that `target` has, if they fit it and nothing else uses it.
void send(const std::vector<int32_t>& values, const Shape& shape, Device device, Tensor& target) {
  if (!target.defined() || target.shape() != shape || target.storage().use_count() > 1) {
    target = Tensor::from(values, shape, device);
  } else {
    target.copy_from(Tensor::from(values, shape));
  }
}

void require_no_later_keys(const Pattern& pattern, int sequence, Interval queries) {
  for (int i = queries.begin; i < queries.end; ++i) {
    const auto seen = pattern.intervals(i, sequence % pattern.sequences());
    require(seen.empty() || seen.back().end <= queries.end, "KvCache: the pattern lets token ", i,
            " see later tokens than the ", queries.end,
            " that the sequence has. Only tokens of one step, such as a prompt, can see ahead");
  }
}

}  // namespace

void detail::move_tokens(const CachePages& pages, const Tensor& k, const Tensor& v, const int32_t* positions,
                         int b) {
  dispatch_floating(k.dtype(), [&]<class T>() {
    const MoveTokens<T> formula{pages, strided(k), strided(v), static_cast<int>(k.dim(1)), positions, b};
    run_as<T>(k.device(), Each<MoveTokens<T>>{std::max(k.numel(), v.numel()), formula});
  });
}

KvCache::KvCache(const KvCacheOptions& options)
    : options_(options), page_size_(options.page_size > 0 ? options.page_size : options.capacity) {
  if (options_.value_dim == 0) options_.value_dim = options.dim;
  const KvCacheOptions& o = options_;
  require(std::min({o.layers, o.sequences, o.kv_heads, o.dim, o.value_dim, o.capacity}) >= 1 &&
              o.pages >= 0 && o.capacity <= BandedMatrix::kMaxSize && is_floating(o.dtype),
          "KvCache: the sizes must be positive, the capacity at most 2^29, and the dtype floating");
  require(o.page_size == 0 || (o.page_size >= 16 && std::has_single_bit(static_cast<unsigned>(o.page_size))),
          "KvCache: the page size must be a power of two from 16, got ", o.page_size);
  const int64_t pages = o.pages > 0 ? o.pages : o.sequences * ceil_div<int64_t>(o.capacity, page_size_);
  const Scope scope("kv_cache");
  keys_ = Tensor::empty({o.layers, pages, o.kv_heads, page_size_, o.dim}, o.dtype, o.device);
  values_ = Tensor::empty(keys_.shape().with(-1, o.value_dim), o.dtype, o.device);
  sequences_.resize(o.sequences);
  users_.resize(pages);
  free_.resize(pages);
  std::iota(free_.rbegin(), free_.rend(), 0);
}

const KvCache::Sequence& KvCache::at(int sequence) const {
  require(0 <= sequence && sequence < options_.sequences, "KvCache: there is no sequence ", sequence, " of ",
          options_.sequences);
  return sequences_[sequence];
}

int32_t KvCache::take_page() {
  const int32_t page = free_.back();
  free_.pop_back();
  users_[page] = 1;
  return page;
}

void KvCache::require_room(const std::vector<int>& sequences, int tokens) const {
  require(tokens >= 1 && !sequences.empty(), "KvCache: a step needs at least one sequence and one token");
  require(std::set(sequences.begin(), sequences.end()).size() == sequences.size(),
          "KvCache: a step names a sequence twice");
  int64_t needed = 0;
  std::map<int32_t, int> leaving;  // a shared page's last user keeps it
  for (const int index : sequences) {
    const Sequence& s = at(index);
    require(tokens <= options_.capacity - s.length, "KvCache: sequence ", index, " is full: it has ",
            s.length, " of ", options_.capacity, " tokens, and cannot take ", tokens, " more");
    needed += ceil_div<int64_t>(s.length + tokens, page_size_) - std::ssize(s.pages);
    if (s.length % page_size_ != 0 && ++leaving[s.pages.back()] < users_[s.pages.back()]) ++needed;
  }
  require(needed <= free_pages(), "KvCache: it is full: the step needs ", needed, " pages, and ",
          free_pages(), " are free");
}

void KvCache::extend(const std::vector<int>& sequences, int tokens) {
  require_room(sequences, tokens);
  std::vector<int32_t> positions;
  lengths_.clear();
  for (const int index : sequences) {
    Sequence& s = sequences_[index];
    if (const int used = s.length % page_size_; used != 0 && users_[s.pages.back()] > 1) {  // copy on write
      const int32_t shared = std::exchange(s.pages.back(), take_page());
      --users_[shared];
      for (const Tensor& pool : {keys_, values_})
        pool.select(1, s.pages.back()).slice(2, 0, used).copy_from(pool.select(1, shared).slice(2, 0, used));
    }
    for (int t = 0; t < tokens; ++t) positions.push_back(s.length++);
    while (std::ssize(s.pages) * page_size_ < s.length) s.pages.push_back(take_page());
    lengths_.push_back(s.length);
  }
  const int64_t width = ceil_div<int64_t>(rounded_length(), page_size_);
  std::vector<int32_t> table;
  for (const int index : sequences) {
    const std::vector<int32_t>& pages = sequences_[index].pages;
    table.insert(table.end(), pages.begin(), pages.end());
    table.resize(table.size() + width - pages.size());
  }
  if (table != host_table_ || block_table_.dim(1) != width)
    send(table, {std::ssize(sequences), width}, options_.device, block_table_);
  host_table_ = std::move(table);
  send(positions, {std::ssize(sequences), tokens}, options_.device, positions_);
  is_replayable_ = true;
}

int KvCache::rounded_length() const {
  const auto longest = static_cast<unsigned>(lengths_.empty() ? 0 : std::ranges::max(lengths_));
  return std::min(options_.capacity, std::max(512, static_cast<int>(std::bit_ceil(longest))));
}

Tensor KvCache::attend(int layer, const Tensor& q, const Tensor& k, const Tensor& v,
                       AttentionOptions options) {
  require(0 <= layer && layer < options_.layers, "KvCache: there is no layer ", layer);
  require(positions_.defined(), "KvCache: a step starts with extend()");
  require_alike("KvCache", keys_, k);
  const Shape shape{positions_.dim(0), positions_.dim(1), options_.kv_heads, options_.dim};
  require(k.shape() == shape && v.shape() == shape.with(3, options_.value_dim) && q.rank() == 4 &&
              q.dim(1) == shape[1],
          "KvCache: this step has k of ", shape, ", v of ", shape.with(3, options_.value_dim),
          " and as many queries, got k ", k.shape(), ", v ", v.shape(), " and q ", q.shape());
  require(options.dropout == 0 && options.causal != Causal::top_left && !options.mask.defined() &&
              !options.bias.defined() && !options.part,
          "KvCache: attention is aligned bottom-right here, and takes no dropout, mask, bias or part");
  const Pattern pattern = options.pattern;
  require(!pattern.defined() || (pattern.queries() == pattern.keys() && pattern.keys() >= options_.capacity),
          "KvCache: a pattern must be for self-attention over at least the cache's capacity, ",
          options_.capacity);
  require(!options.relative_bias.defined() || options.relative_centre,
          "KvCache: the lengths change from step to step, so a relative bias needs a relative_centre");
  if (!pattern.defined()) options.causal = Causal::bottom_right;
  Problem problem = make_problem(q, k, v, options);

  for (int b = 0; options.causal == Causal::none && b < shape[0]; ++b)
    require_no_later_keys(pattern, b, {lengths_[b] - static_cast<int>(shape[1]), lengths_[b]});

  const CachePages pages{keys_.select(0, layer).mutable_raw(),
                         values_.select(0, layer).mutable_raw(),
                         block_table_.data<int32_t>(),
                         block_table_.dim(1),
                         options_.kv_heads,
                         page_size_,
                         options_.dim,
                         options_.value_dim};
  const bool has_past = std::ranges::max(lengths_) > shape[1];
  const bool decode_takes_dims = pages.dim == pages.value_dim || (pages.dim | pages.value_dim) % 8 == 0;
  if (has_past && shape[1] == 1 && decode_takes_dims && problem.backend != Backend::unfused) {
    problem.keys = rounded_length();
    const PreparedRules prepared(problem, options);
    return decode(problem, q, k, v, pages, positions_.data<int32_t>(), lengths_);
  }

  is_replayable_ = false;
  move_tokens(pages, k, v, positions_.data<int32_t>(), 0);
  if (!has_past) return attention(q, k, v, options).value();

  // Several tokens after a past: the work is in the products, so the past can be gathered first.
  Tensor o = Tensor::empty(q.shape().with(3, pages.value_dim), q.dtype(), q.device());
  const Tensor slopes = options.alibi_slopes;
  for (int b = 0; b < shape[0]; ++b) {
    const Tensor keys = Tensor::empty(shape.with(0, 1).with(1, lengths_[b]), k.dtype(), k.device());
    const Tensor values = Tensor::empty(keys.shape().with(3, pages.value_dim), k.dtype(), k.device());
    move_tokens(pages, keys, values, nullptr, b);
    if (slopes.rank() == 2) options.alibi_slopes = slopes.select(0, b);
    if (pattern.defined()) {
      const int first = lengths_[b] - static_cast<int>(shape[1]);
      options.pattern = pattern.slice({first, lengths_[b]}, {0, lengths_[b]}, b % pattern.sequences());
    }
    o.slice(0, b, b + 1).copy_from(attention(q.slice(0, b, b + 1), keys, values, options).value());
  }
  return o;
}

void KvCache::fork(int from, int to) {
  const Sequence source = at(from);
  at(to);  // checks the index before anything changes
  for (const int32_t page : source.pages) ++users_[page];
  release(to);
  sequences_[to] = source;
}

void KvCache::truncate(int sequence, int length) {
  require(0 <= length && length <= at(sequence).length, "KvCache: sequence ", sequence, " has ",
          at(sequence).length, " tokens, so it cannot keep ", length);
  Sequence& s = sequences_[sequence];
  const int kept_pages = ceil_div(length, page_size_);
  for (const int32_t page : std::span(s.pages).subspan(kept_pages)) {
    if (--users_[page] == 0) free_.push_back(page);
  }
  s.pages.resize(kept_pages);
  s.length = length;
  positions_ = {};  // the step may have had these pages
}

}  // namespace ft
