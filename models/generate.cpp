#include "flashtape/models/generate.h"

#include <list>
#include <numeric>

#include "flashtape/core/kernel.h"
#include "flashtape/core/philox.h"
#include "flashtape/models/decoding_step.h"
#include "flashtape/models/sampling.h"
#include "flashtape/ops/index/index.h"

namespace ft {
namespace detail::generation {

using Ids = std::vector<int32_t>;

// Pages that are set aside in the cache's pool. It counts them in `total` while it lives.
class Claim {
 public:
  Claim(int64_t& total, int pages) : total_(total += pages), pages_(pages) {}
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() { total_ -= pages_; }

 private:
  int64_t& total_;
  int pages_;
};

// Requests that were added one after another with the same prompt, and that start together, are twins.
struct Request {
  bool is_twin_of(const Request* other) const {
    return other != nullptr && other->prompt_claim == prompt_claim;
  }
  int size() const { return static_cast<int>(text.size()); }

  Ids text;  // the prompt, and then the new tokens
  SamplingOptions options;
  int sequence;
  Generation result;
  bool has_ended = false;

  // The rest is set when it starts to run.
  int slot = -1;         // its sequence in the cache
  bool is_read = false;  // whether the cache has all of its text but the last token
  // Its claims on pages: the whole ones of its prompt, which twins claim together, and all others.
  std::shared_ptr<Claim> prompt_claim{}, own_claim{};
};

using Chosen = std::vector<Request*>;

}  // namespace detail::generation

using detail::generation::Chosen, detail::generation::Claim, detail::generation::Ids,
    detail::generation::Request;

namespace {

constexpr int kPageSize = 16;

Tensor row_of(const Ids& text, int64_t begin, int64_t end) {
  return Tensor::from<int32_t>({text.begin() + begin, text.begin() + end}, {1, end - begin});
}

}  // namespace

struct Generator::State {
  State(const LanguageModel& given, const GeneratorOptions& asked)
      : model(given),
        options(asked),
        layout(given.cache_layout().value_or(KvCacheOptions{.capacity = 0})),
        decoding(given) {
    const bool on_gpu = model.device() == Device::cuda;
    require(options.batch >= 0, "generate: the batch cannot be negative, got ", options.batch);
    if (options.batch == 0) options.batch = on_gpu ? 1024 : 64;
    allow_largest_passes();
    capacity = std::min(layout.capacity, model.context());
    free_slots.resize(options.batch);
    std::iota(free_slots.rbegin(), free_slots.rend(), 0);
  }

  // Admission.
  bool is_cached(const Request& request) const { return request.size() <= capacity; }
  int prompt_pages(const Request& request) const {
    return is_cached(request) ? (request.size() - 1) / kPageSize : 0;
  }
  int own_pages(const Request& request) const;
  int pool_size() const { return cache ? cache->options().pages : 0; }
  std::shared_ptr<Claim> claim(int pages) { return std::make_shared<Claim>(claimed_pages, pages); }
  size_t page_bytes() const;
  void make_room(int64_t least, int64_t wanted);
  void start(Request& request, const Request* twin);
  void admit();

  // Passes.
  std::vector<Chosen> pack_unread(int& width);
  void read(const std::vector<Chosen>& rows, int width);
  void decode();
  void draw(const Tensor& logits, const Chosen& chosen);
  void allow_largest_passes() {
    most_rows = options.batch, most_tokens = model.device() == Device::cuda ? 16384 : 2048;
  }
  bool need_less_memory(const std::vector<Chosen>& rows, int width);
  void run_pass();
  void retire_ended();

  const LanguageModel& model;
  GeneratorOptions options;
  KvCacheOptions layout;
  int capacity;                        // the longest text that the cache takes
  int most_rows = 0, most_tokens = 0;  // of a pass that decodes, and of one that reads
  std::optional<KvCache> cache;
  int64_t claimed_pages = 0;
  std::vector<int> free_slots;
  Ids kept_text;  // with which the last of the free slots may still start
  detail::DecodingStep decoding;

  int64_t next_request = 0;
  std::list<Request> waiting, running;
  std::vector<Generation> ended;
  Chosen drawn_for;  // by the last pass, if their functions are still to be called
};

// The last new token is never read.
int Generator::State::own_pages(const Request& request) const {
  if (!is_cached(request)) return 0;
  const int64_t longest = std::min<int64_t>(
      request.size() - std::ssize(request.result.ids) + request.options.tokens - 1, capacity);
  return static_cast<int>(detail::ceil_div(longest, kPageSize)) - prompt_pages(request);
}

size_t Generator::State::page_bytes() const {
  const size_t elements = layout.dim + (layout.value_dim > 0 ? layout.value_dim : layout.dim);
  return elements * size_of(layout.dtype) * layout.layers * layout.kv_heads * kPageSize;
}

// A pool that holds tokens is copied when it grows, so it grows in large steps.
void Generator::State::make_room(int64_t least, int64_t wanted) {
  if (wanted <= pool_size()) return;
  const bool is_empty = claimed_pages == 0 && kept_text.empty();
  const size_t used = memory::usage(model.device()).live - (is_empty ? pool_size() * page_bytes() : 0),
               limit = memory::limit(model.device());
  const auto most = static_cast<int64_t>(
      std::min(options.cache_bytes, (limit - std::min(limit, used)) / 3 * 2) / page_bytes());
  const int64_t step = pool_size() + pool_size() / 2;
  const auto pages =
      static_cast<int>(std::max(least, std::min(most, is_empty ? wanted : std::max(wanted, step))));
  if (least <= pool_size() && pages <= (is_empty ? pool_size() : pool_size() + pool_size() / 4)) return;
  if (cache && !is_empty) return cache->grow(pages);
  KvCacheOptions sized = layout;
  sized.sequences = options.batch, sized.capacity = capacity, sized.page_size = kPageSize,
  sized.pages = pages;
  cache.emplace(sized);
}

void Generator::State::start(Request& request, const Request* twin) {
  request.slot = free_slots.back();
  free_slots.pop_back();
  request.prompt_claim = twin != nullptr ? twin->prompt_claim : claim(prompt_pages(request));
  request.own_claim = claim(own_pages(request));
  if (!cache) return;
  const auto common =
      static_cast<int>(std::ranges::mismatch(request.text, kept_text).in1 - request.text.begin());
  request.result.cached_tokens =
      is_cached(request) ? std::min({common, request.size() - 1, cache->length(request.slot)}) : 0;
  cache->truncate(request.slot, request.result.cached_tokens);
  kept_text.clear();
}

// A pass that reads holds up all running requests, so it waits until it has enough to do.
void Generator::State::admit() {
  const size_t worthwhile = std::min(waiting.size(), std::max<size_t>(1, running.size() / 8));
  if (waiting.empty() || free_slots.size() < worthwhile) return;
  std::vector<int64_t> totals;  // the pages that are claimed once each further request runs
  std::vector<bool> is_twin;
  for (const Request* before = nullptr; const Request& request : waiting) {
    if (totals.size() == free_slots.size()) break;
    is_twin.push_back(before != nullptr && before->text == request.text);
    totals.push_back((totals.empty() ? claimed_pages : totals.back()) + own_pages(request) +
                     (is_twin.back() ? 0 : prompt_pages(request)));
    before = &request;
  }
  make_room(running.empty() ? totals.front() : 0, totals.back());
  const auto count = static_cast<size_t>(std::ranges::upper_bound(totals, pool_size()) - totals.begin());
  for (size_t i = 0; count >= worthwhile && i < count; ++i) {
    start(waiting.front(), is_twin[i] ? &running.back() : nullptr);
    running.splice(running.end(), waiting, waiting.begin());
  }
}

// Puts as many of the unread prompts as a pass takes into rows, one of each set of twins. A prompt that is
// too long for that, or whose start is cached, is read alone.
std::vector<Chosen> Generator::State::pack_unread(int& width) {
  width = std::min(capacity, most_tokens);
  std::vector<Chosen> rows;
  std::vector<int> lengths;
  for (const Request* before = nullptr; Request & request : running) {
    if (request.is_read || !is_cached(request)) continue;
    if (request.is_twin_of(std::exchange(before, &request))) continue;
    const int unread = request.size() - cache->length(request.slot);
    if (unread > width || unread < request.size()) {
      if (!rows.empty()) continue;
      width = unread;
      return {{&request}};
    }
    const auto row = static_cast<size_t>(
        std::ranges::find_if(lengths, [&](int length) { return length + unread <= width; }) -
        lengths.begin());
    if (row == static_cast<size_t>(most_tokens / width)) continue;
    if (row == rows.size()) rows.emplace_back(), lengths.push_back(0);
    rows[row].push_back(&request);
    lengths[row] += unread;
  }
  if (rows.size() == 1)
    width = std::min(width, static_cast<int>(detail::common_size(lengths[0], model.device())));
  return rows;
}

void Generator::State::read(const std::vector<Chosen>& rows, int width) {
  const Request& first = *rows[0][0];
  const int64_t count = std::ssize(rows);
  const Tensor preceding = row_of(first.text, 0, cache->length(first.slot));
  std::vector<KvCache::Piece> pieces;
  Ids ids, last_places;
  Chosen chosen;
  for (const Chosen& row : rows) {
    for (Request* request : row) {
      const int cached = cache->length(request->slot);
      ids.insert(ids.end(), request->text.begin() + cached, request->text.end());
      pieces.push_back({request->slot, request->size() - cached});
      last_places.push_back(static_cast<int32_t>(ids.size()) - 1);
      chosen.push_back(request);
    }
    const size_t end = detail::round_up(ids.size(), width);
    if (end > ids.size()) pieces.push_back({KvCache::kPadding, static_cast<int>(end - ids.size())});
    ids.resize(end);
  }
  cache->extend_packed(pieces, static_cast<int>(count));
  const Tensor hidden =
      detail::run_with(decoding.pass_with(*cache, preceding.broadcast_to(preceding.shape().with(0, count))),
                       [&](const Pass& pass) {
                         return model.hidden(Tensor::from(ids, {count, width}), pass);
                       })
          .value();
  last_places.resize(detail::common_size(std::ssize(chosen), model.device(), /*sizes=*/2));
  const Var last = index_select(hidden.reshape({count * width, 1, -1}), 0, Tensor::from(last_places));
  draw(model.logits_of(last).value(), chosen);

  // A twin gets its first token from the next step.
  for (Request* request : chosen) request->is_read = true;
  for (const Request* before = nullptr; Request & request : running) {
    if (!request.is_read && request.is_twin_of(before) && before->is_read) {
      cache->fork(before->slot, request.slot);
      cache->truncate(request.slot, request.size() - 1);
      request.is_read = true;
    }
    before = &request;
  }
}

void Generator::State::decode() {
  std::vector<detail::DecodingStep::Text> texts;
  Chosen chosen;
  bool graph = true;
  for (Request& request : running) {
    if (!is_cached(request)) {
      const Tensor window =
          row_of(request.text, std::max(0, request.size() - model.context()), request.size());
      draw(model.logits(window, /*last_only=*/true).value(), {&request});
    } else if (std::ssize(chosen) < most_rows) {
      texts.push_back({request.slot, request.text});
      chosen.push_back(&request);
      graph = graph && request.options.graph;
    }
  }
  if (!chosen.empty()) draw(model.logits_of(decoding.run(*cache, texts, graph)).value(), chosen);
}

// `logits` is [B, 1, vocab], and may have further rows of padding.
void Generator::State::draw(const Tensor& logits, const Chosen& chosen) {
  std::vector<detail::Draw> draws;
  draws.reserve(chosen.size());
  for (const Request* request : chosen) {
    const int64_t step = std::ssize(request->result.ids);
    const uint64_t bits =
        detail::Philox(request->options.seed).bits64(int64_t{request->sequence} << 32 | step);
    draws.push_back({request->options, request->text, static_cast<double>(bits >> 11) * 0x1p-53, step == 0});
  }
  const std::vector<detail::Drawn> drawn = detail::draw_tokens(
      logits.select(1, 0).slice(0, 0, std::ssize(chosen)).slice(1, 0, model.vocab()), draws);
  for (size_t i = 0; i < chosen.size(); ++i) {
    Request& request = *chosen[i];
    Generation& result = request.result;
    result.log_probabilities.push_back(drawn[i].log_probability);
    if (std::ranges::count(request.options.stop_tokens, drawn[i].id) > 0) {
      result.stop_token = drawn[i].id;
      result.finish = Generation::Finish::stop;
      request.has_ended = true;
    } else {
      request.text.push_back(drawn[i].id);
      result.ids.push_back(drawn[i].id);
      request.has_ended = std::ssize(result.ids) == request.options.tokens;
      drawn_for.push_back(&request);
    }
  }
}

// After a pass that ran out of memory. If no pass can be smaller, the requests start again from the texts
// that they have, with half of the cache. Returns false if nothing is left to try.
bool Generator::State::need_less_memory(const std::vector<Chosen>& rows, int width) {
  const auto decoded = static_cast<int>(std::min<int64_t>(most_rows, std::ssize(running)));
  if (rows.empty() && decoded > 1) return most_rows = decoded / 2, true;
  if (rows.size() > 1 || (!rows.empty() && rows[0].size() > 1))
    return most_tokens = static_cast<int>(rows.size()) * width / 2, true;
  const bool has_drawn = !drawn_for.empty() || std::ranges::any_of(running, &Request::has_ended);
  if (!cache || has_drawn || (running.size() < 2 && options.cache_bytes == 0)) return false;
  options.cache_bytes = running.size() < 2 ? 0 : pool_size() * page_bytes() / 2;
  for (Request& request : running) {
    free_slots.push_back(request.slot);
    request.is_read = false, request.prompt_claim = request.own_claim = nullptr;
  }
  waiting.splice(waiting.begin(), running);
  cache.reset();
  allow_largest_passes();
  return true;
}

void Generator::State::run_pass() {
  int width = 0;
  const std::vector<Chosen> rows = pack_unread(width);
  try {
    rows.empty() ? decode() : read(rows, width);
  } catch (const std::exception& error) {
    for (const Request& request : running) {
      if (cache)
        cache->truncate(request.slot,
                        std::min(cache->length(request.slot),
                                 request.is_read ? request.size() - 1 : request.result.cached_tokens));
    }
    if (dynamic_cast<const OutOfMemory*>(&error) == nullptr || !need_less_memory(rows, width)) throw;
  }
}

void Generator::State::retire_ended() {
  for (auto request = running.begin(); request != running.end();) {
    if (!request->has_ended) {
      ++request;
      continue;
    }
    if (options.keeps_last_text && running.size() == 1) {
      kept_text = std::move(request->text);
    } else if (cache) {
      cache->release(request->slot);
    }
    free_slots.push_back(request->slot);
    ended.push_back(std::move(request->result));
    request = running.erase(request);
  }
}

Generator::Generator(const LanguageModel& model, const GeneratorOptions& options)
    : state_(std::make_unique<State>(model, options)) {}
Generator::Generator(Generator&&) noexcept = default;
Generator& Generator::operator=(Generator&&) noexcept = default;
Generator::~Generator() = default;

int64_t Generator::add(Ids prompt, SamplingOptions options, int sequence) {
  State& s = *state_;
  require(!prompt.empty(), "generate: the prompt needs at least one token");
  for (const int32_t id : prompt)
    require(0 <= id && id < s.model.vocab(), "generate: the prompt has the token ", id,
            ", but the model has only ", s.model.vocab());
  detail::check_sampling(options);
  if (options.tokens == 0) {
    s.ended.push_back({s.next_request});
  } else {
    s.waiting.push_back({std::move(prompt), std::move(options), sequence, {s.next_request}});
  }
  return s.next_request++;
}

std::vector<Generation> Generator::step() {
  State& s = *state_;
  const NoGrad no_grad;
  s.drawn_for.clear();
  s.retire_ended();  // if the last step threw
  s.admit();
  s.run_pass();
  for (Request* request : s.drawn_for) {
    const SamplingOptions& options = request->options;
    if (options.on_token) options.on_token(request->sequence, request->text.back());
    if (options.should_stop && options.should_stop(request->sequence))
      request->has_ended = true, request->result.finish = Generation::Finish::stop;
  }
  s.retire_ended();
  return std::exchange(s.ended, {});
}

std::optional<Generation> Generator::cancel(int64_t request) {
  State& s = *state_;
  const auto is_it = [request](const Request& other) { return other.result.request == request; };
  if (s.waiting.remove_if(is_it) > 0)
    return Generation{.request = request, .finish = Generation::Finish::cancelled};
  if (const auto found = std::ranges::find_if(s.running, is_it);
      found != s.running.end() && !found->has_ended)
    found->has_ended = true, found->result.finish = Generation::Finish::cancelled;
  s.retire_ended();
  const auto found = std::ranges::find(s.ended, request, &Generation::request);
  if (found == s.ended.end()) return std::nullopt;
  Generation result = std::move(*found);
  s.ended.erase(found);
  return result;
}

int64_t Generator::pending() const {
  return std::ssize(state_->waiting) + std::ssize(state_->running) + std::ssize(state_->ended);
}

std::vector<Ids> generate_batch(const LanguageModel& model, const std::vector<Ids>& prompts,
                                const SamplingOptions& options) {
  std::vector<int> order(prompts.size());  // in which twins follow each other
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int index) -> const Ids& { return prompts[index]; });
  Generator generator(model);
  for (const int index : order) generator.add(prompts[index], options, index);
  std::vector<Ids> results(prompts.size());
  while (generator.pending() > 0) {
    for (Generation& generation : generator.step())
      results[order[generation.request]] = std::move(generation.ids);
  }
  return results;
}

Ids generate(const LanguageModel& model, const Ids& prompt, const SamplingOptions& options) {
  return generate_batch(model, {prompt}, options).front();
}

}  // namespace ft
