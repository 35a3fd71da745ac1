// Lesson 4: two orders of the same arithmetic, with every load from slow memory and every store counted.
#include <numeric>

#include "lesson.h"

constexpr int T = 1024, D = 64;
using Tile = std::vector<float>;  // in SRAM: the only place where we compute

int64_t loads = 0, stores = 0;

// A matrix of T rows in HBM. Its elements can be reached only by copying whole rows, which is counted.
class Hbm {
 public:
  Hbm(int width, float value) : width_(width), data_(T * width, value) {}
  explicit Hbm(const ft::Tensor& tensor) : width_(D), data_(tensor.to_vector()) {}

  Tile load(int row, int rows) const {
    loads += rows * width_;
    return {data_.begin() + row * width_, data_.begin() + (row + rows) * width_};
  }
  void store(int row, const Tile& tile) {
    stores += std::ssize(tile);
    std::copy(tile.begin(), tile.end(), data_.begin() + row * width_);
  }

 private:
  int width_;
  std::vector<float> data_;
};

// Lesson 3's step, for n queries and n keys. u is [n, D], and m and l are [n].
void update(int n, const Tile& q, const Tile& k, const Tile& v, Tile& u, Tile& m, Tile& l) {
  Tile s(n);
  for (int i = 0; i < n; ++i) {
    for (int j = 0; j < n; ++j)
      s[j] = std::inner_product(&q[i * D], &q[i * D] + D, &k[j * D], 0.F) / std::sqrt(D);
    const float m_new = std::max(m[i], std::ranges::max(s)), shrink = std::exp(m[i] - m_new);
    m[i] = m_new;
    l[i] *= shrink;
    for (int d = 0; d < D; ++d) u[i * D + d] *= shrink;
    for (int j = 0; j < n; ++j) {
      const float p = std::exp(s[j] - m_new);
      l[i] += p;
      for (int d = 0; d < D; ++d) u[i * D + d] += p * v[j * D + d];
    }
  }
}

Tile times_rows(Tile o, const Tile& l) {
  for (size_t at = 0; at < o.size(); ++at) o[at] *= l[at / D];
  return o;
}

Tile over_rows(Tile u, const Tile& l) {
  for (size_t at = 0; at < u.size(); ++at) u[at] /= l[at / D];
  return u;
}

struct Head {
  Hbm q, k, v;
  Hbm o{D, 0}, m{1, -INFINITY}, l{1, 0};
};

void keys_outside(Head& hbm, int n) {  // FlashAttention-1
  for (int key = 0; key < T; key += n) {
    const Tile k = hbm.k.load(key, n), v = hbm.v.load(key, n);
    for (int query = 0; query < T; query += n) {
      Tile m = hbm.m.load(query, n), l = hbm.l.load(query, n), u = times_rows(hbm.o.load(query, n), l);
      update(n, hbm.q.load(query, n), k, v, u, m, l);
      hbm.o.store(query, over_rows(u, l));
      hbm.m.store(query, m);
      hbm.l.store(query, l);
    }
  }
}

void queries_outside(Head& hbm, int n) {  // FlashAttention-2
  for (int query = 0; query < T; query += n) {
    const Tile q = hbm.q.load(query, n);
    Tile m(n, -INFINITY), l(n, 0), u(n * D, 0);
    for (int key = 0; key < T; key += n) update(n, q, hbm.k.load(key, n), hbm.v.load(key, n), u, m, l);
    hbm.o.store(query, over_rows(u, l));
    hbm.m.store(query, m);
    hbm.l.store(query, l);
  }
}

void lesson() {
  const auto draw = [] { return ft::random::normal({1, T, 1, D}); };
  const ft::Tensor q = draw(), k = draw(), v = draw();
  const auto f64 = [](const ft::Tensor& x) { return x.to(ft::DType::f64); };
  const std::vector<double> exact =
      ft::attention(f64(q), f64(k), f64(v), {.backend = ft::Backend::unfused}).value().to_vector<double>();

  bool right = true, as_derived = true;
  const auto run = [&](const char* name, auto loops, int n, int64_t derived_loads, int64_t derived_stores) {
    Head hbm{Hbm(q), Hbm(k), Hbm(v)};
    loads = stores = 0;
    loops(hbm, n);
    std::printf("%-16s %4d %9ld %9ld %9s\n", name, n, loads, stores,
                ft::memory::format_bytes((loads + stores) * sizeof(float)).c_str());
    as_derived = as_derived && loads == derived_loads && stores == derived_stores;
    right = right && distance(exact, ft::Tensor::from(hbm.o.load(0, T), q.shape())) < 1e-5;
  };
  std::printf("%-16s %4s %9s %9s %9s\n", "outer loop", "n", "loads", "stores", "traffic");
  for (const int n : {32, 64, 128}) {
    const int passes = T / n;
    run("keys (FA-1)", keys_outside, n, 2 * T * D + passes * (2 * T * D + 2 * T), passes * (T * D + 2 * T));
    run("queries (FA-2)", queries_outside, n, T * D + passes * 2 * T * D, T * D + 2 * T);
  }
  check(right, "every order and tile size gives attention's result");
  check(as_derived, "the counts are those of the lesson's formulas");
}

int main() { return run_lesson(lesson); }
