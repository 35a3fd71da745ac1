#include "flashtape/ops/kv_cache/kv_cache.h"

#include <bit>
#include <map>
#include <numeric>
#include <span>

#include "flashtape/core/storage.h"
#include "flashtape/ops/kv_cache/decode.h"

namespace ft {

using namespace detail;

namespace {

void require_no_later_keys(const Pattern& pattern, int sequence, Interval queries) {
  for (int i = queries.begin; i < queries.end; ++i) {
    const auto seen = pattern.intervals(i, sequence % pattern.sequences());
    require(seen.empty() || seen.back().end <= queries.end, "KvCache: the pattern lets token ", i,
            " see later tokens than the ", queries.end,
            " that the sequence has. Only tokens of one step, such as a prompt, can see ahead");
  }
}

}  // namespace

void detail::move_tokens(const CachePages& pages, const Tensor& k, const Tensor& v,
                         const TokenPlaces& places) {
  const bool is_wide = (pages.dim | pages.value_dim) % 8 == 0 && has_aligned_heads(k) && has_aligned_heads(v);
  dispatch_floating(k.dtype(), [&]<class T>() {
    const MoveTokens<T> formula{pages,           strided(k), strided(v), static_cast<int>(k.dim(1)),
                                is_wide ? 8 : 1, places};
    run_as<T>(k.device(), Each<MoveTokens<T>>{std::max(k.numel(), v.numel()) / formula.run, formula});
  });
}

// A buffer that the caller still has a view of is left to them.
void KvCache::Sent::assign(const std::vector<int32_t>& values, const Shape& shape, Device device) {
  view = {};
  if (!buffer.defined() || buffer.numel() < shape.numel() || buffer.storage().use_count() > 1)
    buffer = Tensor::empty({shape.numel()}, DType::i32, device);
  view = buffer.slice(0, 0, shape.numel()).reshape(shape);
  view.copy_from(Tensor::from(values, shape));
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
  grow(pages);
  sequences_.resize(o.sequences);
}

void KvCache::grow(int64_t pages) {
  const KvCacheOptions& o = options_;
  const auto before = static_cast<int>(users_.size());
  require(pages >= before, "KvCache: it has ", before, " pages, and cannot shrink to ", pages);
  const Scope scope("kv_cache");
  const Shape shape{o.layers, pages + (o.page_size > 0 ? 1 : 0), o.kv_heads, page_size_, o.dim};
  const Tensor keys = Tensor::empty(shape, o.dtype, o.device),
               values = Tensor::empty(shape.with(-1, o.value_dim), o.dtype, o.device);
  require(pages < INT32_MAX, "KvCache: it can have at most 2^31 pages, not ", pages);
  if (free_pages() < before) {
    keys.slice(1, 0, before).copy_from(keys_.slice(1, 0, before));
    values.slice(1, 0, before).copy_from(values_.slice(1, 0, before));
  }
  keys_ = keys, values_ = values;
  users_.resize(pages);
  std::vector<int32_t> added(pages - before);
  std::iota(added.rbegin(), added.rend(), before);
  free_.insert(free_.begin(), added.begin(), added.end());
  options_.pages = static_cast<int>(pages);
  positions_.view = {};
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

void KvCache::require_room(const std::vector<Piece>& pieces) const {
  int64_t needed = 0;
  std::vector<bool> is_named(sequences_.size());
  std::map<int32_t, int> leaving;  // a shared page's last user keeps it
  for (const auto [index, tokens] : pieces) {
    require(tokens >= 1, "KvCache: a step needs at least one sequence and one token");
    const Sequence none, &s = index == kPadding && options_.page_size > 0 ? none : at(index);
    require(tokens <= options_.capacity - s.length, "KvCache: sequence ", index, " is full: it has ",
            s.length, " of ", options_.capacity, " tokens, and cannot take ", tokens, " more");
    if (index == kPadding) continue;
    require(!is_named[index], "KvCache: a step names a sequence twice");
    is_named[index] = true;
    needed += ceil_div<int64_t>(s.length + tokens, page_size_) - std::ssize(s.pages);
    const int users = s.length % page_size_ != 0 ? users_[s.pages.back()] : 0;
    if (users > 1 && ++leaving[s.pages.back()] < users) ++needed;
  }
  require(needed <= free_pages(), "KvCache: it is full: the step needs ", needed, " pages, and ",
          free_pages(), " are free");
}

void KvCache::extend(const std::vector<int>& sequences, int tokens) {
  std::vector<Piece> pieces(sequences.size());
  std::ranges::transform(sequences, pieces.begin(), [&](int index) { return Piece{index, tokens}; });
  extend_packed(pieces, static_cast<int>(pieces.size()));
}

void KvCache::extend_packed(const std::vector<Piece>& pieces, int rows) {
  require_room(pieces);
  std::vector<int32_t> offsets{0}, positions, owners;
  for (const Piece piece : pieces) offsets.push_back(offsets.back() + piece.tokens);
  require(!pieces.empty(), "KvCache: a step needs at least one sequence and one token");
  require(rows >= 1 && offsets.back() % rows == 0, "KvCache: ", offsets.back(), " tokens do not fill ", rows,
          " rows");
  const int row_length = offsets.back() / rows;

  pieces_ = pieces;
  lengths_.clear();
  for (const auto [index, tokens] : pieces) {
    const int before = index == kPadding ? 0 : sequences_[index].length;
    for (int t = 0; t < tokens; ++t) positions.push_back(before + t);
    owners.resize(positions.size(), static_cast<int32_t>(lengths_.size()));
    lengths_.push_back(before + tokens);
    if (index == kPadding) continue;
    Sequence& s = sequences_[index];
    if (const int used = s.length % page_size_; used != 0 && users_[s.pages.back()] > 1) {  // copy on write
      const int32_t shared = std::exchange(s.pages.back(), take_page());
      --users_[shared];
      for (const Tensor& pool : {keys_, values_})
        pool.select(1, s.pages.back()).slice(2, 0, used).copy_from(pool.select(1, shared).slice(2, 0, used));
    }
    s.length += tokens;
    while (std::ssize(s.pages) * page_size_ < s.length) s.pages.push_back(take_page());
  }

  const int64_t width = ceil_div<int64_t>(rounded_length(), page_size_);
  std::vector<int32_t> table(pieces.size() * width, static_cast<int32_t>(keys_.dim(1) - 1));
  for (int64_t p = 0; p < std::ssize(pieces); ++p) {
    if (pieces[p].sequence != kPadding)
      std::ranges::copy(at(pieces[p].sequence).pages, table.begin() + p * width);
  }
  if (table != host_table_ || !block_table_.view.defined() || block_table_.view.dim(1) != width)
    block_table_.assign(table, {std::ssize(pieces), width}, options_.device);
  host_table_ = std::move(table);
  positions_.assign(positions, {rows, row_length}, options_.device);
  const bool is_packed = std::ranges::any_of(pieces, [&](Piece piece) { return piece.tokens != row_length; });
  packing_ = is_packed ? std::optional(Sequences(offsets, options_.device)) : std::nullopt;
  piece_of_token_ = is_packed ? Tensor::from(owners).to(options_.device) : Tensor();
  is_replayable_ = true;
}

int KvCache::rounded_length() const {
  const auto longest = static_cast<unsigned>(lengths_.empty() ? 0 : std::ranges::max(lengths_));
  return std::min(options_.capacity, std::max(512, static_cast<int>(std::bit_ceil(longest))));
}

Tensor KvCache::attend(int layer, const Tensor& q, const Tensor& k, const Tensor& v,
                       AttentionOptions options) {
  require(0 <= layer && layer < options_.layers, "KvCache: there is no layer ", layer);
  require(positions().defined(), "KvCache: a step starts with extend()");
  require_alike("KvCache", keys_, k);
  const Shape shape{positions().dim(0), positions().dim(1), options_.kv_heads, options_.dim};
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

  bool has_past = false;
  for (int p = 0; p < std::ssize(pieces_); ++p) {
    const Interval queries{lengths_[p] - pieces_[p].tokens, lengths_[p]};
    has_past = has_past || queries.begin > 0;
    if (options.causal == Causal::none && pieces_[p].sequence != kPadding)
      require_no_later_keys(pattern, p, queries);
  }

  const CachePages pages{keys_.select(0, layer).mutable_raw(),
                         values_.select(0, layer).mutable_raw(),
                         block_table_.view.data<int32_t>(),
                         block_table_.view.dim(1),
                         options_.kv_heads,
                         page_size_,
                         options_.dim,
                         options_.value_dim};
  const bool decode_takes_dims = pages.dim == pages.value_dim || (pages.dim | pages.value_dim) % 8 == 0;
  if (shape[1] == 1 && !packing_ && decode_takes_dims && problem.backend != Backend::unfused) {
    problem.keys = rounded_length();
    const PreparedRules prepared(problem, options);
    return decode(problem, q, k, v, pages, positions().data<int32_t>(), lengths_);
  }

  is_replayable_ = false;
  move_tokens(pages, k, v,
              {positions().data<int32_t>(), packing_ ? piece_of_token_.data<int32_t>() : nullptr});
  if (!has_past && !packing_) return attention(q, k, v, options).value();
  const auto joined = [](const Tensor& x) { return x.reshape({-1, x.dim(2), x.dim(3)}); };
  const Shape result = q.shape().with(3, pages.value_dim);
  if (has_past) return attend_to_pasts(pages, joined(q), options).reshape(result);
  options.query_sequences = options.key_sequences = packing_;
  return attention(joined(q), joined(k), joined(v), options).value().reshape(result);
}

// For several tokens after a past, with q [all pieces' tokens, Hq, D]. The work is in the products, so each
// sequence can be gathered first.
Tensor KvCache::attend_to_pasts(const CachePages& pages, const Tensor& q, AttentionOptions options) const {
  const Tensor queries = q.reshape({1, q.dim(0), q.dim(1), q.dim(2)}), slopes = options.alibi_slopes;
  Tensor o = Tensor::empty(queries.shape().with(3, pages.value_dim), q.dtype(), q.device());
  const Pattern pattern = options.pattern;
  for (int p = 0, first = 0; p < std::ssize(pieces_); first += pieces_[p++].tokens) {
    const int length = lengths_[p], end = first + pieces_[p].tokens;
    if (pieces_[p].sequence == kPadding) {
      o.slice(1, first, end).fill(0);
      continue;
    }
    const Tensor keys = Tensor::empty({1, length, pages.kv_heads, pages.dim}, q.dtype(), q.device());
    const Tensor values = Tensor::empty(keys.shape().with(3, pages.value_dim), q.dtype(), q.device());
    move_tokens(pages, keys, values, {.gathered = p});
    if (slopes.rank() == 2) options.alibi_slopes = slopes.select(0, p);
    if (pattern.defined())
      options.pattern =
          pattern.slice({length - pieces_[p].tokens, length}, {0, length}, p % pattern.sequences());
    o.slice(1, first, end).copy_from(attention(queries.slice(1, first, end), keys, values, options).value());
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
  positions_.view = {};  // the step may have had these pages
}

}  // namespace ft
