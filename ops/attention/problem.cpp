// Checks an attention call, and chooses its backend.
#include "flashtape/ops/attention/problem.h"

#include <array>
#include <climits>

#include "flashtape/autograd/recompute.h"
#include "flashtape/core/gpu.h"
#include "flashtape/ops/attention/pattern/state.h"
#include "flashtape/ops/attention/rules/relative_bias.h"

namespace ft {
namespace {

using detail::Problem;

// In the order of Backend.
constexpr std::array<std::string_view, 6> kBackendNames{"fused",  "unfused", "tiled",
                                                        "flash2", "flash3",  "flash3-fp8"};

// What flash3 lacks of the rules for scores, or "".
std::string_view beyond_flash3(const Problem& p) {
  const detail::Broadcast& bias = p.rules.bias;
  if (p.dim > 128 && (!p.plain_scores() || p.dropout.threshold > 0))
    return "head sizes over 128 together with dropout, a mask, a bias, softcap, ALiBi or a scale "
           "that is not "
           "positive";
  if (p.plain_scores()) return "";
  if (p.dropout.threshold > 0)
    return "dropout together with a mask, a bias, softcap, ALiBi or a scale that is not positive";
  if (p.bias_needs_grad) return "a bias that needs a gradient";
  if (p.rules.has_relative && (bias || p.rules.softcap != 0))
    return "a relative bias together with a bias or softcap";
  const auto starts =
      reinterpret_cast<intptr_t>(bias.first.data) | bias.batch_bytes | bias.head_bytes | 2 * bias.first.query;
  const bool stageable = p.rules.bias_dtype == p.dtype && bias.first.key == 1 && starts % 16 == 0;
  return !bias || stageable ? "" : "a bias unless it is in q's dtype, with dense rows that start on 16 bytes";
}

// Empty if the backend takes the call.
std::string why_not(Backend backend, const Problem& p) {
  if (backend == Backend::unfused || backend == Backend::tiled) return "";
  if (p.device != Device::cuda) return "it runs on the GPU only";
  if (size_of(p.dtype) != 2) return detail::join("it takes bf16 and f16, not ", p.dtype);
  if (backend == Backend::flash2)
    return p.bias_needs_grad && deterministic() ? "it adds up a bias's gradient in no fixed order" : "";
  if (detail::gpu::target().capability != 90) return "it needs a Hopper GPU, not " + describe(p.device);
  if (backend == Backend::flash3_fp8 && (!p.plain_scores() || p.rules.has_pattern))
    return "it needs a positive scale, and takes no pattern, mask, bias, softcap or ALiBi";
  if (backend == Backend::flash3_fp8 && p.dim > 128) return "it does not take head sizes over 128";
  return beyond_flash3(p).empty() ? "" : detail::join("it does not take ", beyond_flash3(p));
}

Backend resolve(Backend asked, const Problem& p) {
  if (asked == Backend::fused) {
    for (const Backend backend : {Backend::flash3, Backend::flash2}) {
      if (why_not(backend, p).empty()) return backend;
    }
    return Backend::tiled;
  }
  const std::string reason = why_not(asked, p);
  require(reason.empty(), "attention: the ", asked, " backend cannot take this call: ", reason);
  return asked;
}

void check_tensors(const Tensor& q, const Tensor& k, const Tensor& v, bool packed) {
  require_alike("attention", q, k);
  require_alike("attention", q, v);
  const auto expect = [&](bool condition, const auto&... problem) {
    require(condition, "attention: ", problem..., " (q is ", q.shape(), ", k is ", k.shape(), ")");
  };
  const int rank = packed ? 3 : 4;
  expect(q.rank() == rank && k.rank() == rank, "expected ", packed ? "[rows, H, D]" : "[B, T, H, D]",
         " tensors");
  expect(v.rank() == rank && v.shape().without(-1) == k.shape().without(-1), "v is ", v.shape(),
         ", but must be shaped like k, except for its head size");
  expect(packed || q.dim(0) == k.dim(0), "q and k have different batch sizes");
  expect(q.dim(-1) == k.dim(-1), "q and k have different head sizes");
  expect(1 <= q.dim(-1) && q.dim(-1) <= 256, "the head size must be from 1 to 256");
  expect(1 <= v.dim(-1) && v.dim(-1) <= 256, "v's head size must be from 1 to 256, but is ", v.dim(-1));
  expect(q.dim(-2) >= 1 && k.dim(-2) >= 1, "there must be at least one head");
  expect(q.dim(-2) % k.dim(-2) == 0, "k has ", k.dim(-2), " heads, which does not divide q's ", q.dim(-2));
  expect(std::max({q.dim(0), q.dim(-3), k.dim(-3), q.dim(-2)}) <= detail::BandedMatrix::kMaxSize,
         "the batch, the lengths and the heads can be at most 2^29");
}

void check_options(const AttentionOptions& options) {
  require(std::isfinite(static_cast<float>(options.scale.value_or(1))),
          "attention: the scale must be finite");
  require(0 <= options.dropout && options.dropout < 1, "attention: dropout must be in [0, 1), got ",
          options.dropout);
  require(options.window.left >= -1 && options.window.right >= -1,
          "attention: a window's sides must be -1 (unbounded) or more, got ", options.window.left, " and ",
          options.window.right);
  require(options.softcap == 0 || (1e-20 <= options.softcap && options.softcap <= 1e20),
          "attention: the softcap must be 0 (none), or positive and finite, got ", options.softcap);
  require(options.query_sequences.has_value() == options.key_sequences.has_value(),
          "attention: packed sequences need the offsets of both the queries and the keys");
}

const int32_t* checked_offsets(const char* name, const Sequences& sequences, const Tensor& x) {
  require(sequences.offsets().back() == x.dim(0), "attention: the sequence offsets of ", name, " end at ",
          sequences.offsets().back(), ", but it has ", x.dim(0), " rows");
  require(sequences.device_offsets().device() == x.device(), "attention: ", name, " is on ", x.device(),
          ", but its sequence offsets are not");
  return sequences.device_offsets().data<int32_t>();
}

detail::ScoreRules checked_rules(const AttentionOptions& options, const Problem& p) {
  const Shape scores{p.batch, p.heads, p.queries, p.keys};
  const auto checked = [&](const char* name, const Tensor& x, DType dtype, DType other) {
    if (!x.defined()) return detail::Broadcast{};
    bool fits = x.rank() <= 4 && (x.dtype() == dtype || x.dtype() == other) && x.device() == p.device;
    for (int d = -1; fits && d >= -x.rank(); --d) fits = x.dim(d) == 1 || x.dim(d) == scores[d];
    require(fits, "attention: expected a ", name, " of ", dtype, dtype == other ? "" : " or ",
            dtype == other ? "" : name_of(other), " on ", p.device,
            " that broadcasts to [B, Hq, Tq, Tk] = ", scores, ", got ", x);
    return detail::broadcast(x, scores);
  };
  const DType real = accumulator_of(p.dtype);
  detail::ScoreRules rules{.mask = checked("mask", options.mask, DType::boolean, DType::boolean),
                           .bias = checked("bias", options.bias.value(), p.dtype, real),
                           .bias_dtype = options.bias.dtype(),
                           .softcap = options.softcap,
                           .has_pattern = options.pattern.defined(),
                           .has_relative = options.relative_bias.defined()};
  if (const Tensor& slopes = options.alibi_slopes; slopes.defined()) {
    const Shape each{p.batch, p.heads};
    require((slopes.shape() == each || slopes.shape() == each.without(0)) && slopes.dtype() == real &&
                slopes.device() == p.device,
            "attention: expected ALiBi slopes of ", real, " ", each.without(0), " or ", each, " on ",
            p.device, ", got ", slopes);
    rules.slopes = detail::broadcast(slopes.broadcast_to({1, 1, p.batch, p.heads}).permute({2, 3, 0, 1}),
                                     {p.batch, p.heads, 1, 1});
  }
  return rules;
}

void check_pattern(const Pattern& pattern, const Problem& p, bool is_part) {
  const bool is_longer =
      !is_part && pattern.queries() == pattern.keys() && p.queries == p.keys && p.keys < pattern.keys();
  require(is_longer || (pattern.queries() == p.queries && pattern.keys() == p.keys),
          "attention: the pattern is for ", pattern.queries(), " queries and ", pattern.keys(),
          " keys, but the call has ", p.queries, " and ", p.keys,
          is_part ? "; slice() the part's out of it" : "");
  require(pattern.sequences() == 1 || pattern.sequences() == p.batch, "attention: the pattern is for ",
          pattern.sequences(), " sequences, but the call has ", p.batch,
          p.packed() ? ", since each packed document counts as one" : "");
}

// Checks the sinks and the relative bias, and sets the latter's centre.
void check_tables(const AttentionOptions& options, Problem& p) {
  const auto check = [&](const char* name, const Var& x, const Shape& shape, const char* sizes) {
    const DType real = accumulator_of(p.dtype);
    require(!x.defined() ||
                (x.shape() == shape && (x.dtype() == p.dtype || x.dtype() == real) && x.device() == p.device),
            "attention: expected ", name, " of ", p.dtype, p.dtype == real ? "" : " or f32", " ", sizes,
            " = ", shape, " on ", p.device, ", got ", x.value());
  };
  check("sinks", options.sinks, {p.heads}, "[Hq]");
  const Var& table = options.relative_bias;
  if (!options.relative_centre) {
    check("a relative bias", table, {p.heads, std::max(0, p.queries + p.keys - 1)}, "[Hq, Tq + Tk - 1]");
    p.relative_centre = p.keys - 1 + p.part_diagonal;
    return;
  }
  require(table.defined(), "attention: there is a relative_centre, but no relative_bias");
  const int64_t centre = *options.relative_centre, entries = table.rank() == 2 ? table.dim(1) : 0;
  require(0 <= centre && centre < entries && entries <= INT_MAX, "attention: relative_centre is ", centre,
          ", which is no entry of the relative bias [Hq, L], ", table.value());
  check("a relative bias", table, {p.heads, entries}, "[Hq, L]");
  p.relative_centre = static_cast<int>(centre);
}

// Whether the lengths and the band leave a key of some sequence unseen. A pattern that keeps the diagonal
// hides no key, if the band keeps that too.
bool leaves_keys_unseen(const AttentionOptions& options, const Problem& p) {
  const auto leaves = [&](int queries, int keys) {
    const Band band = p.band(queries, keys);
    if (p.rules.has_pattern) return queries < keys || band.lower > 0 || band.upper < 0;
    return detail::BandedMatrix::make(queries, keys, band).columns_of(0, queries).size() < keys;
  };
  if (!options.query_sequences || !options.key_sequences) return leaves(p.queries, p.keys);
  const std::vector<int32_t>&queries = options.query_sequences->offsets(),
        &keys = options.key_sequences->offsets();
  for (int s = 0; s < p.batch; ++s) {
    if (leaves(queries[s + 1] - queries[s], keys[s + 1] - keys[s])) return true;
  }
  return false;
}

void place(Problem& p, const Part& part) {
  const auto inside = [](int64_t first, int64_t count, int64_t whole) {
    return 0 <= first && whole <= detail::BandedMatrix::kMaxSize && first <= whole && count <= whole - first;
  };
  require(!p.packed(), "attention: packed sequences cannot be a part");
  require(inside(part.first_query, p.queries, part.queries) && inside(part.first_key, p.keys, part.keys),
          "attention: ", p.queries, " queries from ", part.first_query, " and ", p.keys, " keys from ",
          part.first_key, " are no part of ", part.queries, " and ", part.keys);
  require(p.dropout.threshold == 0 || (part.first_query % 16 == 0 && part.first_key % 16 == 0),
          "attention: with dropout, a part must start at multiples of 16");
  p.part_shift = static_cast<int>(part.first_query - part.first_key);
  p.part_diagonal = p.part_shift + static_cast<int>(part.keys - part.queries) - (p.keys - p.queries);
  p.dropout.query_group = detail::DropoutMask::group_of(static_cast<int>(part.first_query));
  p.dropout.key_group = detail::DropoutMask::group_of(static_cast<int>(part.first_key));
}

}  // namespace

detail::Broadcast detail::broadcast(const Tensor& x, const Shape& shape) {
  if (shape.numel() == 0) return {};
  const Shape strides = x.broadcast_to(shape).strides();
  const auto size = static_cast<int64_t>(size_of(x.dtype()));
  return {{static_cast<std::byte*>(const_cast<void*>(x.raw())), strides[2], strides[3]},
          strides[0] * size,
          strides[1] * size};
}

std::string_view name_of(Backend backend) { return kBackendNames[static_cast<size_t>(backend)]; }
std::ostream& operator<<(std::ostream& out, Backend backend) { return out << name_of(backend); }

Backend parse_backend(std::string_view name) {
  const auto* found = std::find(kBackendNames.begin(), kBackendNames.end(), name);
  require(found != kBackendNames.end(), "unknown attention backend '", name,
          "': expected fused, unfused, tiled, flash2, flash3 or flash3-fp8");
  return static_cast<Backend>(found - kBackendNames.begin());
}

Sequences::Sequences(std::vector<int32_t> offsets, Device device) : offsets_(std::move(offsets)) {
  require(!offsets_.empty() && offsets_[0] == 0, "sequence offsets must start at 0");
  for (size_t s = 1; s < offsets_.size(); ++s) {
    require(offsets_[s] >= offsets_[s - 1], "sequence offsets must not fall, but ", offsets_[s], " follows ",
            offsets_[s - 1]);
    longest_ = std::max(longest_, offsets_[s] - offsets_[s - 1]);
  }
  device_offsets_ = Tensor::from(offsets_, {std::ssize(offsets_)}, device);
}

Sequences Sequences::with_room(int count, int32_t longest, Device device) {
  require(count >= 0 && longest >= 0, "the room for sequences cannot be negative");
  Sequences sequences(std::vector<int32_t>(count + 1), device);
  sequences.longest_ = longest;
  return sequences;
}

void Sequences::assign(std::vector<int32_t> offsets) {
  const Sequences given(offsets, Device::cpu);
  require(given.count() <= count() && given.longest_ <= longest_, given.count(), " sequences of up to ",
          given.longest_, " rows do not fit the room for ", count(), " of up to ", longest_);
  offsets.resize(offsets_.size(), offsets.back());
  offsets_ = std::move(offsets);
  device_offsets_.copy_from(Tensor::from(offsets_));
}

Problem detail::make_problem(const Tensor& q, const Tensor& k, const Tensor& v,
                             const AttentionOptions& options, bool on_a_tape) {
  check_options(options);
  check_tensors(q, k, v, options.query_sequences.has_value());
  const auto size = [](const Tensor& x, int dim) { return static_cast<int>(x.dim(dim)); };
  const auto side = [](int64_t reach) { return std::min(reach, Band::kUnbounded); };
  const auto needs_grad = [&](const Var& x) { return on_a_tape ? will_need_gradient(x) : x.requires_grad(); };
  Problem p{.backend = options.backend,
            .device = q.device(),
            .dtype = q.dtype(),
            .batch = size(q, 0),
            .heads = size(q, -2),
            .kv_heads = size(k, -2),
            .dim = std::max(size(q, -1), size(v, -1)),
            .queries = size(q, -3),
            .keys = size(k, -3),
            .query_rows = size(q, -3),
            .key_rows = size(k, -3),
            .query_offsets = nullptr,
            .key_offsets = nullptr,
            .scale = options.scale.value_or(1 / std::sqrt(size(q, -1))),
            .causal = options.causal,
            .window = {side(options.window.left), side(options.window.right)},
            .dropout = {{}, static_cast<uint32_t>(std::min(255L, std::lround(options.dropout * 256)))},
            .rules = {},
            .relative_centre = 0,
            .bias_needs_grad = needs_grad(options.bias),
            .relative_needs_grad = needs_grad(options.relative_bias),
            .sinks_need_grad = needs_grad(options.sinks),
            .may_have_unseen_keys = false,
            .density = 1,
            .part_shift = 0,
            .part_diagonal = 0};
  if (options.query_sequences && options.key_sequences) {
    const Sequences& of_queries = *options.query_sequences;
    const Sequences& of_keys = *options.key_sequences;
    p.batch = of_queries.count();
    require(of_keys.count() == p.batch, "attention: there are ", p.batch, " sequences of queries, but ",
            of_keys.count(), " of keys");
    p.queries = of_queries.longest();
    p.keys = of_keys.longest();
    p.query_offsets = checked_offsets("q", of_queries, q);
    p.key_offsets = checked_offsets("k", of_keys, k);
  }
  // A sequence of a batch may be packed with many documents.
  p.dropout.sequence =
      static_cast<int>(static_cast<uint32_t>(random::state().first_sequence) << (p.packed() ? 16 : 0));
  p.dropout.head = random::state().head_share * p.heads;
  p.rules = checked_rules(options, p);
  if (p.causal == Causal::none) p.rules.by_query.imbalance = p.rules.by_key.imbalance = 0;
  if (options.part) place(p, *options.part);
  if (options.pattern.defined()) check_pattern(options.pattern, p, options.part.has_value());
  check_tables(options, p);
  p.may_have_unseen_keys = p.rules.mask || leaves_keys_unseen(options, p);
  p.backend = resolve(options.backend, p);
  return p;
}

detail::PreparedRules::PreparedRules(Problem& p, const AttentionOptions& options) {
  if (const Pattern& given = options.pattern; given.defined()) {
    const PlacedPattern placed = place_on(p.device, given);
    pattern = placed.memory;
    p.rules.by_query = placed.by_query, p.rules.by_key = placed.by_key;
    p.may_have_unseen_keys = p.may_have_unseen_keys || !placed.keeps_diagonal;
    p.density = static_cast<float>(static_cast<double>(given.pairs()) /
                                   std::max(1.0, 1.0 * given.sequences() * given.queries() * given.keys()));
  }
  if (options.relative_bias.defined()) {
    const RelativeTable table(p);
    relative_bias = table.expand(options.relative_bias.value());
    p.rules.relative = relative_bias.raw();
    p.rules.relative_size = table.size(), p.rules.relative_origin = table.origin();
  }
  if (options.sinks.defined()) {
    sinks = options.sinks.value().to(accumulator_of(p.dtype)).contiguous();
    p.rules.sinks = sinks.raw();
  }
}

Backend choose_backend(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  return detail::make_problem(q, k, v, options, /*on_a_tape=*/false).backend;
}

}  // namespace ft
