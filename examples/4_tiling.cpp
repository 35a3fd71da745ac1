// Lesson 4: two orders of the same arithmetic, with every load from slow memory and every store counted.
#include <flashtape/eigen.h>

#include "lesson.h"

constexpr int T = 1024, D = 64;
using Tile = Eigen::MatrixXf;  // in SRAM: the only place where we compute

int64_t loads = 0, stores = 0;

// A matrix of T rows in HBM. Its elements can be reached only by copying whole rows, which is counted.
class Hbm {
 public:
  Hbm(int width, float value) : data_(ft::Tensor::full({T, width}, value)) {}
  explicit Hbm(const ft::Tensor& tensor) : data_(tensor.reshape({T, D})) {}

  Tile load(int row, int rows) const {
    loads += rows * data_.dim(1);
    return ft::as_eigen(data_).middleRows(row, rows);
  }
  void store(int row, const Tile& tile) {
    stores += tile.size();
    ft::as_mutable_eigen(data_).middleRows(row, tile.rows()) = tile;
  }

 private:
  ft::Tensor data_;
};

// Each row of x, times or over that row's number in a column.
Tile times_rows(const Tile& x, const Tile& column) { return x.array().colwise() * column.col(0).array(); }
Tile over_rows(const Tile& x, const Tile& column) { return x.array().colwise() / column.col(0).array(); }

// Lesson 3's step, for n queries and n keys. u is [n, D], and m and l are [n, 1].
void update(const Tile& q, const Tile& k, const Tile& v, Tile& u, Tile& m, Tile& l) {
  const Tile s = q * k.transpose() / std::sqrt(float{D});
  const Tile m_new = m.cwiseMax(s.rowwise().maxCoeff());
  const Tile p = (s.colwise() - m_new.col(0)).array().exp();
  const Tile shrink = (m - m_new).array().exp();
  m = m_new;
  l = times_rows(l, shrink) + p.rowwise().sum();
  u = times_rows(u, shrink) + p * v;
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
      update(hbm.q.load(query, n), k, v, u, m, l);
      hbm.o.store(query, over_rows(u, l));
      hbm.m.store(query, m);
      hbm.l.store(query, l);
    }
  }
}

void queries_outside(Head& hbm, int n) {  // FlashAttention-2
  for (int query = 0; query < T; query += n) {
    const Tile q = hbm.q.load(query, n);
    Tile m = Tile::Constant(n, 1, -INFINITY), l = Tile::Zero(n, 1), u = Tile::Zero(n, D);
    for (int key = 0; key < T; key += n) update(q, hbm.k.load(key, n), hbm.v.load(key, n), u, m, l);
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
    Tile o = hbm.o.load(0, T);
    right = right && distance(exact, ft::as_tensor(o)) < 1e-5;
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
