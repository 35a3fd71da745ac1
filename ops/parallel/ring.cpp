// Each turn, a rank attends its two runs of queries to the two runs of keys that it holds, as Parts, while
// the next keys arrive. Forward merges the results by m and l. In backward dK and dV follow their keys round
// the ring, in f32, and end at home.
#include "flashtape/ops/parallel/ring.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/attention/problem.h"

namespace ft {
namespace {

using namespace detail;

// A run, and where it is among its member's rows.
struct Piece {
  Tensor of(const Tensor& x, int dim = 1) const { return x.slice(dim, row, row + run.end - run.begin); }

  Ring::Run run;
  int64_t row;
};

std::array<Piece, 2> pieces_of(const Ring& ring, int member) {
  const auto [first, second] = ring.runs_of(member);
  return {Piece{first, 0}, Piece{second, first.end - first.begin}};
}

int64_t rows_of(const Ring& ring, int member) {
  const Piece last = pieces_of(ring, member)[1];
  return last.row + last.run.end - last.run.begin;
}

// What a derivative may capture of the options.
struct PlainOptions {
  Causal causal;
  Window window;
  double scale, softcap, dropout;
  Backend backend;
};

class Turns {
 public:
  Turns(const Ring& ring, const PlainOptions& plain, const Tensor& slopes, const Tensor& k, const Tensor& v)
      : ring_(ring),
        options_{.causal = plain.causal,
                 .scale = plain.scale,
                 .window = plain.window,
                 .alibi_slopes = slopes,
                 .softcap = plain.softcap,
                 .dropout = plain.dropout,
                 .backend = plain.backend},
        kv_(Tensor::empty({2, k.dim(0), k.dim(1), k.dim(2), k.dim(3)}, k.dtype(), k.device())) {
    kv_.select(0, 0).copy_from(k);
    kv_.select(0, 1).copy_from(v);
  }

  // Starts to pass on a tensor [2, B, rows, Hkv, D] that goes with this turn's keys; `next` gets the next
  // turn's.
  Transfer pass_on(const Tensor& x, Tensor& next) const {
    const int size = ring_.size(), first = ring_.group().rank() - ring_.member();
    next = Tensor::empty(x.shape().with(2, rows_of(ring_, owner(turn_ + 1))), x.dtype(), x.device());
    return ring_.group().exchange(x, first + (ring_.member() + 1) % size, next,
                                  first + (ring_.member() + size - 1) % size);
  }

  // Calls attend(index of the queries, their piece, the keys' piece, k, v, options) for each pair that is not
  // hidden, and end_turn() after each turn's.
  template <class Attend, class EndTurn>
  void run(const Attend& attend, const EndTurn& end_turn) {
    const std::array<Piece, 2> own = pieces_of(ring_, ring_.member());
    for (turn_ = 0; turn_ < ring_.size(); ++turn_) {
      Tensor next;
      Transfer arriving = turn_ + 1 < ring_.size() ? pass_on(kv_, next) : Transfer();
      for (const Piece& keys : pieces_of(ring_, owner(turn_))) {
        for (int i = 0; i < 2; ++i) {
          if (hidden(own[i].run, keys.run)) continue;
          options_.part = Part{own[i].run.begin, keys.run.begin, ring_.length(), ring_.length()};
          attend(i, own[i], keys, keys.of(kv_.select(0, 0)), keys.of(kv_.select(0, 1)), options_);
          arriving.poll();
        }
      }
      arriving.wait();
      end_turn();
      kv_ = next;
    }
  }

  const Tensor& kv() const { return kv_; }

 private:
  int owner(int turn) const { return (ring_.member() + ring_.size() - turn) % ring_.size(); }

  bool hidden(Ring::Run queries, Ring::Run keys) const {
    Problem whole{};
    whole.causal = options_.causal;
    whole.window = options_.window;
    const auto length = static_cast<int>(ring_.length());
    const Range seen =
        BandedMatrix::make(length, length, whole.band(length, length))
            .columns_of(static_cast<int>(queries.begin), static_cast<int>(queries.end - queries.begin));
    return std::max<int64_t>(seen.begin, keys.begin) >= std::min<int64_t>(seen.end, keys.end);
  }

  const Ring& ring_;
  AttentionOptions options_;
  Tensor kv_;
  int turn_ = 0;
};

// Every part draws the same dropout stream: that of the whole.
AttentionState forward(Turns& turns, const Ring& ring, const Tensor& q) {
  const random::State start = random::state();
  std::array<std::vector<AttentionState>, 2> so_far;
  turns.run(
      [&](int i, const Piece& queries, const Piece&, const Tensor& k, const Tensor& v,
          const AttentionOptions& options) {
        random::set_state(start);
        AttentionState part = attention_forward(queries.of(q), k, v, options);
        part.o = part.o.to(part.m.dtype());
        so_far[i].push_back(part);
        so_far[i] = {merge_attention(so_far[i])};
      },
      [] {});
  AttentionState state{Tensor::like(q), {}, {}, so_far[0].at(0).dropout};
  const Scope scope(kSoftmaxScope);
  state.m = Tensor::empty({q.dim(0), q.dim(2), q.dim(1)}, accumulator_of(q.dtype()), q.device());
  state.l = Tensor::like(state.m);
  for (int i = 0; const Piece& queries : pieces_of(ring, ring.member())) {
    const AttentionState& merged = so_far[i++].at(0);  // a query always sees itself
    queries.of(state.o).copy_from(merged.o);
    queries.of(state.m, 2).copy_from(merged.m);
    queries.of(state.l, 2).copy_from(merged.l);
  }
  return state;
}

// A turn's own dK and dV are computed while the sums of the turns before are on their way.
void backward(Turns& turns, Backward& pass, random::Stream dropout) {
  const Tensor &q = pass.saved("q"), &m = pass.saved("m");
  const auto zeros = [&](const Shape& shape) { return Tensor::zeros(shape, m.dtype(), m.device()); };
  const Tensor dq = zeros(q.shape());
  Tensor own = zeros(turns.kv().shape()), sums;
  Transfer arriving;
  turns.run(
      [&](int, const Piece& queries, const Piece& keys, const Tensor& k, const Tensor& v,
          const AttentionOptions& options) {
        const AttentionState state{queries.of(pass.saved("o")), queries.of(m, 2),
                                   queries.of(pass.saved("l"), 2), dropout};
        const AttentionGradients grads =
            attention_backward(queries.of(q), k, v, state, queries.of(pass.output_grad()), options);
        queries.of(dq).add_from(grads.dq);
        keys.of(own.select(0, 0)).add_from(grads.dk);
        keys.of(own.select(0, 1)).add_from(grads.dv);
        arriving.poll();
      },
      [&] {
        arriving.wait();
        if (sums.defined()) own.add_from(sums);
        arriving = turns.pass_on(own, sums);
        own = zeros(sums.shape());
      });
  arriving.wait();
  pass.add_grad(0, dq);
  pass.add_grad(1, sums.select(0, 0));
  pass.add_grad(2, sums.select(0, 1));
}

}  // namespace

Ring::Ring(const Group& group, int size, int64_t length) : group_(group), size_(size), length_(length) {
  require(size >= 1 && group.size() % size == 0, "rings of ", size, " do not divide the job's ", group.size(),
          group.size() == 1 ? " rank; launch it with mpirun" : " ranks");
  require(2 * size <= length && length <= BandedMatrix::kMaxSize, "a ring of ", size, " needs from ",
          2 * size, " to 2^29 tokens, got ", length);
}

// Runs start on multiples of 16 if there are enough tokens, as dropout needs.
std::array<Ring::Run, 2> Ring::runs_of(int member) const {
  const int64_t runs = 2 * size_, unit = length_ >= 16 * runs ? 16 : 1;
  const auto start = [&](int64_t run) { return run == runs ? length_ : length_ * run / runs / unit * unit; };
  return {Run{start(member), start(member + 1)}, Run{start(runs - 1 - member), start(runs - member)}};
}

Tensor Ring::share_of(const Tensor& x) const {
  require(x.rank() >= 2 && x.dim(1) == length_, "the ring shares [B, ", length_, ", ...], got ", x);
  Tensor share = Tensor::empty(x.shape().with(1, rows_of(*this, member())), x.dtype(), x.device());
  for (const Piece& piece : pieces_of(*this, member()))
    piece.of(share).copy_from(x.slice(1, piece.run.begin, piece.run.end));
  return share;
}

Var ring_attention(const Var& q, const Var& k, const Var& v, const Ring& ring,
                   const AttentionOptions& options) {
  require(!options.mask.defined() && !options.bias.defined() && !options.query_sequences && !options.part &&
              options.backend != Backend::unfused,
          "ring_attention: it is fused, and takes no mask, bias, packed sequences or part");
  require(!options.pattern.defined() && !options.relative_bias.defined() && !options.sinks.defined() &&
              v.shape() == k.shape(),
          "ring_attention: it takes no pattern, relative bias or sinks, and v must be shaped like k");
  if (ring.size() == 1) return attention(q, k, v, options);
  const Problem p = make_problem(q.value(), k.value(), v.value(), options);
  require(p.queries == rows_of(ring, ring.member()) && p.keys == p.queries, "ring_attention: this rank has ",
          rows_of(ring, ring.member()), " tokens, got q ", q.shape(), " and k ", k.shape());
  require(options.dropout == 0 || ring.length() >= 32 * ring.size(),
          "ring_attention: dropout needs at least 32 tokens for each rank");
  const Scope scope("attention");
  const PlainOptions plain{p.causal, p.window, p.scale, options.softcap, options.dropout, options.backend};
  Turns turns(ring, plain, options.alibi_slopes, k.value(), v.value());
  const AttentionState state = forward(turns, ring, q.value());
  return record("ring_attention", {q, k, v}, state.o,
                {{"q", q.value()},
                 {"k", k.value()},
                 {"v", v.value()},
                 {"o", state.o},
                 {"m", state.m},
                 {"l", state.l},
                 {"alibi_slopes", options.alibi_slopes}},
                [ring, plain, dropout = state.dropout](Backward& pass) {
                  Turns again(ring, plain, pass.saved("alibi_slopes"), pass.saved("k"), pass.saved("v"));
                  backward(again, pass, dropout);
                });
}

}  // namespace ft
