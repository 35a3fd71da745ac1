#include "flashtape/ops/index/along.h"

#include "flashtape/core/cpu_vectors.h"

namespace ft::detail {
namespace {

using Action = Indexing::Action;
constexpr int64_t kRowsAhead = 8;

void run_indexing(Action action, const char* what, const Tensor& x, int dim, const Tensor& index,
                  const Tensor& picked) {
  if (picked.numel() == 0) return;
  require(x.dim(dim) > 0, what, " is outside [0, 0)");
  (action == Action::read ? picked : x).mutable_raw();
  Indexing kernel{action,     {Walk(picked.shape(), std::array{picked, index, x.slice(dim, 0, 1)}, 0)},
                  0,          x.strides()[dim],
                  x.dim(dim), IndexCheck(what, x.dim(dim), x.device())};
  const Walk& walk = kernel.plan.walk;
  while (kernel.along < walk.rank && walk.strides[kernel.along][Indexing::kIndexed] != 0) ++kernel.along;
  run(x.device(), kernel);
  IndexCheck::finish();
}

// Moves the elements whose index is in [least, bound).
template <Action kAction, class Picked, class Indexed>
[[gnu::noinline]] void index_rows(const Indexing& k, const Walk& walk, int64_t least, int64_t bound) {
  const auto move = [](Picked& picked, Indexed& indexed) {
    if constexpr (kAction == Action::read) picked = indexed;
    if constexpr (kAction == Action::write) indexed = picked;
    if constexpr (kAction == Action::add) indexed += widen(picked);
  };
  const int64_t width = walk.sizes[0], stride = k.stride;
  const int64_t picked_step = walk.strides[0][0], index_step = walk.strides[0][1],
                indexed_step = walk.strides[0][2];
  // The processor cannot guess which elements an index picks, so this prefetches them. If all rows have the
  // same indices, a later row's element lies `ahead` of this one. Whole rows are fetched kRowsAhead early.
  const int64_t ahead = walk.strides[1][1] == 0 ? ceil_div(128, width) * walk.strides[1][2] : 0;
  const bool outgrows_cache = k.length * width > 1 << 18;
  const auto is_own = [&, least, span = static_cast<uint64_t>(bound - least)](int64_t n) {
    if (static_cast<uint64_t>(n - least) < span) [[likely]]
      return true;
    k.is_index(n);  // which reports one that is no thread's
    return false;
  };
  for (int64_t outer = 0, count = walk.count(2); outer < count; ++outer) {
    int64_t at[3];
    walk.locate(outer, at, 2);
    for (int64_t row = 0; row < walk.sizes[1]; ++row) {
      Picked* picked = static_cast<Picked*>(walk.data[0]) + at[0] + row * walk.strides[1][0];
      const int32_t* index = static_cast<int32_t*>(walk.data[1]) + at[1] + row * walk.strides[1][1];
      Indexed* indexed = static_cast<Indexed*>(walk.data[2]) + at[2] + row * walk.strides[1][2];
      if (index_step != 0 || picked_step != 1 || indexed_step != 1) {
        for (int64_t j = 0; j < width; ++j) {
          const int64_t n = index[j * index_step];
          if (!is_own(n)) continue;
          Indexed& element = indexed[j * indexed_step + n * stride];
          if (ahead != 0) cpu::prefetch(&element, ahead);
          move(picked[j * picked_step], element);
        }
        continue;
      }
      if (outgrows_cache && row + kRowsAhead < walk.sizes[1]) {
        const int64_t next = index[kRowsAhead * walk.strides[1][1]];
        const int64_t start = (least <= next && next < bound ? next : least) * stride;
        for (int64_t j = 0; j < std::min<int64_t>(width + kVector - 1, 8 * kVector); j += kVector)
          cpu::prefetch(indexed, start + j);
      }
      if (!is_own(*index)) continue;
      indexed += *index * stride;
#pragma omp simd
      for (int64_t j = 0; j < width; ++j) move(picked[j], indexed[j]);
    }
  }
}

}  // namespace

// The threads divide a dimension in which no two of them can write to one element. If that would cut short
// rows, whose cache lines they would then share, they divide the range of the index.
void Indexing::cpu() const {
  const Walk& whole = plan.walk;
  const auto pieces = [&](int d) {
    return d == along && action != Action::read ? 1 : ceil_div(whole.sizes[d], d == 0 ? 16 : 1);
  };
  int cut = Walk::kMaxRank - 1;
  for (int d = cut - 1; d >= 0 && pieces(cut) < 4 * thread_count(); --d)
    cut = pieces(d) > pieces(cut) ? d : cut;
  const bool by_index =
      cut == 0 && moves_rows() && action != Action::read && whole.sizes[0] < 1024 * thread_count();
  const int64_t unit = cut == 0 ? 16 : 1, count = by_index ? thread_count() : pieces(cut);
  parallel_for(count, whole.count() / count, [&](int64_t begin, int64_t end) {
    Walk walk = whole;
    int64_t least = 0, bound = length;
    if (by_index) {
      least = length * begin / count, bound = length * end / count;
    } else {
      walk.sizes[cut] = std::min(end * unit, whole.sizes[cut]) - begin * unit;
      for (int k = 0; k < 3; ++k)
        walk.data[k] = static_cast<std::byte*>(walk.data[k]) +
                       begin * unit * walk.strides[cut][k] * size_of(walk.dtypes[k]);
    }
    dispatch(walk.dtypes[kPicked], [&]<class T>() {
      if (action == Action::read) index_rows<Action::read, T, T>(*this, walk, least, bound);
      if (action == Action::write) index_rows<Action::write, T, T>(*this, walk, least, bound);
      if constexpr (!std::is_integral_v<T>) {
        if (action == Action::add) index_rows<Action::add, T, Real<T>>(*this, walk, least, bound);
      }
    });
  });
}

Tensor read_along(const char* what, const Tensor& picked, const Tensor& x, int dim, const Tensor& index) {
  run_indexing(Action::read, what, x, dim, index, picked);
  return picked;
}

void write_along(const char* what, const Tensor& x, int dim, const Tensor& index, const Tensor& picked) {
  run_indexing(Action::write, what, x, dim, index, picked);
}

// For a 16-bit result, the sums have a tensor of their own. If few elements are picked, the GPU uses only
// those.
void add_along(const char* what, const Tensor& out, const Tensor& base, int dim, const Tensor& index,
               const Tensor& picked) {
  const bool on_gpu = out.device() == Device::cuda;
  const bool is_few = on_gpu && picked.dim(dim) <= Indexing::kFew && out.dtype() == picked.dtype();
  const DType real = is_few ? out.dtype() : accumulator_of(picked.dtype());
  const bool widens = out.dtype() != real,
             moves_rows = index.numel() == picked.dim(dim) && out.strides()[dim] >= 4;
  const bool is_sparse = on_gpu && widens && (moves_rows ? 3 : 12) * picked.dim(dim) < out.dim(dim);
  const Tensor sums = widens ? empty_in_order_of(out, out.shape(), real) : out;
  if (const Tensor& start = is_sparse ? out : sums; !base.defined()) {
    start.fill(0);
  } else if (start.storage() != base.storage()) {
    start.copy_from(base);
  }
  const Tensor few = is_sparse ? empty_in_order_of(out, picked.shape(), out.dtype()) : Tensor();
  if (is_sparse) {
    base.defined() ? void(read_along(what, few, out, dim, index)) : few.fill(0);
    write_along(what, sums, dim, index, few);
  }
  run_indexing(Action::add, what, sums, dim, index, picked);
  if (is_sparse) return write_along(what, out, dim, index, read_along(what, few, sums, dim, index));
  if (widens) out.copy_from(sums);
}

Var record_picked(const char* op, const Var& x, int dim, const Tensor& index, const Tensor& picked) {
  return record(op, {x}, picked, {{"index", index}}, [op, dim](Backward& pass) {
    const Tensor &dy = pass.output_grad(), &places = pass.saved("index");
    const Tensor dx = empty_in_order_of(places, pass.input_shape(0), dy.dtype());
    if (dy.dim(dim) < dx.dim(dim)) dx.fill(0);
    write_along(op, dx, dim, places, dy);
    pass.add_grad(0, dx);
  });
}

}  // namespace ft::detail
