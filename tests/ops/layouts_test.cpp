// The general ops against plain loops, on random shapes, strides and dtypes. The values are small integers,
// so that ties are common and every sum is exact, and the results must be equal.
#include <numeric>

#include "support.h"

using namespace test;

namespace {

// A contiguous array on the host.
struct Array {
  explicit Array(const Shape& size) : shape(size), values(size.numel()) {}

  // The lines along `dim` have the same numbers in all arrays that differ only in that dimension.
  void each_line(int dim, const std::function<void(int64_t line)>& f) const {
    for (int64_t line = 0; line < shape.without(dim).numel(); ++line) f(line);
  }
  double& at(int dim, int64_t line, int64_t n) {
    const int64_t inner = shape.numel(dim + 1);
    return values[(line / inner * shape[dim] + n) * inner + line % inner];
  }
  // The element that number `index` of a larger shape is broadcast from.
  double& under(const Shape& whole, int64_t index) {
    int64_t at = 0, stride = 1;
    for (int d = shape.rank() - 1; d >= 0; index /= whole[d], stride *= shape[d--])
      at += index % whole[d] % shape[d] * stride;
    return values[at];
  }

  Shape shape;
  std::vector<double> values;
};

struct Drawn {
  Array array;
  Var var;
};

class Trial : public Dice {
 public:
  Trial(unsigned seed, Device on)
      : Dice(seed), device(on), dtype(pick({DType::f32, DType::bf16, DType::f16})) {
    const int rank = between(1, 4);
    int64_t room = one_in(4) ? 200'000 : 4'000;
    for (int d = 0; d < rank; ++d) {
      const auto most = static_cast<int64_t>(d + 1 == rank ? room : std::pow(room, between(0, 10) / 10.0));
      const int64_t size = between((most + 1) / 2, most);
      shape.push_back(size >= 8 && one_in(2) ? size / 8 * 8 : size);
      room /= shape[d];
    }
    dim = between(0, rank - 1);
  }

  // With its dimensions in any order in memory, and maybe with gaps and a first element that is not aligned.
  Tensor laid_out(const Array& array, DType as) {
    Shape order = array.shape;
    for (int d = 0; d < order.rank(); ++d) order[d] = d;
    for (int d = one_in(2) ? order.rank() : 1; d < order.rank(); ++d)
      std::swap(order[d], order[between(0, d)]);
    Shape stored = order, back = order;
    for (int d = 0; d < order.rank(); ++d) stored[d] = array.shape[int(order[d])], back[int(order[d])] = d;
    const int64_t before = pick({0, 0, 0, 1, 8}), kept = stored[-1];
    stored[-1] += before + pick({0, 0, 0, 3, 8});
    std::vector<float> memory(stored.numel(), 77);
    for (int64_t i = 0; i < std::ssize(array.values); ++i) {
      int64_t at = before, rest = i;
      for (int d = order.rank() - 1; d >= 0; rest /= array.shape[d--])
        at += rest % array.shape[d] * stored.numel(int(back[d]) + 1);
      memory[at] = float(array.values[i]);
    }
    return Tensor::from(memory, stored, device).to(as).slice(-1, before, before + kept).permute(back);
  }

  Array numbers(const Shape& size, int64_t least, int64_t most) {
    Array array(size);
    for (double& value : array.values) value = between(least, most);
    return array;
  }

  // An intermediate result, whose gradient goes to `gradients`.
  Drawn input(const Shape& size, int most = 3) {
    const Array array = numbers(size, -most, most);
    const auto keep = [to = &gradients, i = gradients.size()](Backward& pass) {
      (*to)[i] = pass.output_grad();
    };
    gradients.emplace_back();
    return {array, record("input", {anchor_}, laid_out(array, dtype), {}, keep)};
  }

  Shape broadcastable() {
    Shape size = shape;
    for (int d = 0; d < size.rank(); ++d) size[d] = one_in(2) ? 1 : size[d];
    return size;
  }

  // Runs backward from a random gradient, and returns that.
  Array backward(const Var& y) {
    Array dy = numbers(y.shape(), -1, 1);
    tape_.backward(y, laid_out(dy, y.dtype()));
    return dy;
  }

  static void check(const Var& found, const Array& expected) {
    const Tensor rounded = Tensor::from(expected.values, expected.shape).to(found.dtype());
    CHECK(largest_difference(found.value(), rounded) == 0);
  }

  const Device device;
  const DType dtype;
  Shape shape;
  int dim;
  std::vector<Tensor> gradients;

 private:
  Var anchor_ = Var::parameter(Tensor::zeros({1}));
  Tape tape_;
};

void run_trials(Device device, const std::function<void(Trial&)>& body) {
  const char* asked = std::getenv("FLASHTAPE_TEST_CASES");
  for (int seed = 0; seed < (asked != nullptr ? std::atoi(asked) : 60); ++seed) {
    Trial t(seed, device);
    INFO("seed ", seed, ": ", name_of(t.dtype), " ", detail::join(t.shape), " along ", t.dim);
    body(t);
  }
}

}  // namespace

DEVICE_TEST("any layout: a copy and a conversion keep each element") {
  run_trials(device, [](Trial& t) {
    const Array x = t.numbers(t.shape, 0, 1);
    const auto any = [&] {
      return t.pick({DType::f32, DType::bf16, DType::f16, DType::i32, DType::boolean});
    };
    const DType from = any();
    const Tensor target = t.laid_out(Array(t.shape), t.one_in(2) ? from : any());
    target.copy_from(t.laid_out(x, from));
    CHECK(target.to_vector<double>() == x.values);
  });
}

DEVICE_TEST("any layout: a broadcast product, and a choice") {
  run_trials(device, [](Trial& t) {
    Drawn a = t.input(t.one_in(2) ? t.shape : t.broadcastable()), b = t.input(t.broadcastable());
    Array mask = t.numbers(t.shape, 0, 1), y(t.shape), da(a.array.shape), db(b.array.shape);
    const bool chooses = t.one_in(2);
    const Var result = chooses ? where(t.laid_out(mask, DType::boolean), a.var, b.var)
                               : broadcast_to(a.var, t.shape) * b.var;
    const Array dy = t.backward(result);
    for (int64_t i = 0; i < t.shape.numel(); ++i) {
      const double p = a.array.under(t.shape, i), q = b.array.under(t.shape, i), m = mask.values[i];
      y.values[i] = chooses ? m * p + (1 - m) * q : p * q;
      da.under(t.shape, i) += dy.values[i] * (chooses ? m : q);
      db.under(t.shape, i) += dy.values[i] * (chooses ? 1 - m : p);
    }
    t.check(result, y), t.check(t.gradients[0], da), t.check(t.gradients[1], db);
  });
}

DEVICE_TEST("any layout: sums and running sums") {
  run_trials(device, [](Trial& t) {
    Drawn x = t.input(t.shape);
    const Var running = cumsum(x.var, t.dim);
    Array dy = t.backward(running), y(t.shape), dx(t.shape), totals(t.shape.with(t.dim, 1)), all(Shape{});
    y.each_line(t.dim, [&](int64_t line) {
      double &total = totals.at(t.dim, line, 0), later = 0;
      for (int64_t n = 0, last = t.shape[t.dim] - 1; n <= last; ++n) {
        y.at(t.dim, line, n) = total += x.array.at(t.dim, line, n);
        dx.at(t.dim, line, last - n) = later += dy.at(t.dim, line, last - n);
      }
      all.values[0] += total;
    });
    t.check(running, y), t.check(t.gradients[0], dx);
    const Tensor integers = t.laid_out(x.array, DType::i32);
    for (const Tensor& values : {x.var.value(), integers})
      t.check(sum(values, t.dim, true), totals), t.check(sum(values), all);
    t.check(cumsum(integers, t.dim), y);
  });
}

DEVICE_TEST("any layout: sorting, the top k and the extremes are stable") {
  run_trials(device, [](Trial& t) {
    Drawn x = t.input(t.shape, t.pick({1, 120}));
    const int64_t length = t.shape[t.dim], k = std::llround(std::pow(length, t.between(0, 10) / 10.0));
    const TopK top = topk(x.var, k, t.dim);
    Array dy = t.backward(top.values), dx(t.shape), ascending(t.shape), values(dy.shape), indices(dy.shape);
    dx.each_line(t.dim, [&](int64_t line) {
      std::vector<int> order(length);
      const auto value = [&](int n) { return x.array.at(t.dim, line, n); };
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, {}, value);
      for (int64_t n = 0; n < length; ++n) ascending.at(t.dim, line, n) = order[n];
      std::ranges::stable_sort(order, std::greater(), value);
      for (int64_t n = 0; n < k; ++n) {
        indices.at(t.dim, line, n) = order[n], values.at(t.dim, line, n) = value(order[n]);
        dx.at(t.dim, line, order[n]) = dy.at(t.dim, line, n);
      }
    });
    t.check(top.values, values), t.check(top.indices, indices), t.check(t.gradients[0], dx);
    const Tensor any = t.one_in(3) ? t.laid_out(x.array, DType::i32) : x.var.value(),
                 order = argsort(any, t.dim);
    t.check(order, ascending);
    CHECK(largest_difference(argmax(any, t.dim), top.indices.select(t.dim, 0)) == 0);
    CHECK(largest_difference(argmin(any, t.dim), order.select(t.dim, 0)) == 0);
    CHECK(largest_difference(max(any, t.dim).value(), top.values.value().select(t.dim, 0)) == 0);
  });
}

DEVICE_TEST("any layout: gathers and their sums, with and without deterministic mode") {
  const bool was = deterministic();
  run_trials(device, [](Trial& t) {
    set_deterministic(t.one_in(2));
    Drawn x = t.input(t.shape);
    const int64_t length = t.shape[t.dim];
    const Shape picked = t.shape.with(t.dim, t.between(1, t.one_in(2) ? length / 10 + 1 : length + 3));
    const bool by_slices = t.one_in(2);
    Array index =
        t.numbers(by_slices ? Shape{picked[t.dim]} : picked, 0, t.one_in(3) ? length / 50 : length - 1);
    const Tensor ids = t.laid_out(index, DType::i32);
    const Var result = by_slices ? index_select(x.var, t.dim, ids) : gather(x.var, t.dim, ids);
    Array dy = t.backward(result), y(picked), dx(t.shape), added = x.array;
    y.each_line(t.dim, [&](int64_t line) {
      for (int64_t n = 0; n < picked[t.dim]; ++n) {
        const auto from = int64_t(by_slices ? index.values[n] : index.at(t.dim, line, n));
        y.at(t.dim, line, n) = x.array.at(t.dim, line, from);
        for (Array* sums : {&dx, &added}) sums->at(t.dim, line, from) += dy.at(t.dim, line, n);
      }
    });
    t.check(result, y), t.check(t.gradients[0], dx);
    if (by_slices) t.check(index_add(x.var.value(), t.dim, ids, t.laid_out(dy, t.dtype)), added);
  });
  set_deterministic(was);
}

DEVICE_TEST("any layout: softmax, its logarithm and logsumexp") {
  run_trials(device, [](Trial& t) {
    Drawn x = t.input(t.shape);
    const bool takes_log = t.one_in(2);
    const Var result = takes_log ? log_softmax(x.var, t.dim) : softmax(x.var, t.dim);
    Array dy = t.backward(result), y(t.shape), dx(t.shape), logs(t.shape.with(t.dim, 1)), rounded(t.shape);
    rounded.values = result.value().to_vector<double>();  // which is what backward reads
    y.each_line(t.dim, [&](int64_t line) {
      const auto at = [&](Array& array, int64_t n) -> double& { return array.at(t.dim, line, n); };
      double total = 0, weighted = 0;
      for (int64_t n = 0; n < t.shape[t.dim]; ++n)
        total += std::exp(at(x.array, n)), weighted += at(dy, n) * (takes_log ? 1 : at(rounded, n));
      at(logs, 0) = std::log(total);
      for (int64_t n = 0; n < t.shape[t.dim]; ++n) {
        at(y, n) = takes_log ? at(x.array, n) - at(logs, 0) : std::exp(at(x.array, n)) / total;
        at(dx, n) = takes_log ? at(dy, n) - std::exp(at(rounded, n)) * weighted
                              : at(rounded, n) * (at(dy, n) - weighted);
      }
    });
    const auto is_close = [&](const Var& found, const Array& expected) {
      const double least = t.dtype == DType::f16 ? 0x1p-24 : 0;  // f16's smallest step
      return largest_difference(found.value().to_vector<double>(), expected.values) <=
             (t.dtype == DType::f32 ? 32 : 1) * epsilon_of(t.dtype) * scale_of(expected.values) + least;
    };
    CHECK(is_close(result, y));
    CHECK(is_close(t.gradients[0], dx));
    CHECK(is_close(logsumexp(x.var.value(), t.dim, true), logs));
  });
}
