// Lesson 4: attention in tiles, in three ways, with every load from slow memory and every store counted.
#include <flashtape/eigen.h>

#include "lesson.h"

constexpr int T = 1024, D = 64;
using Tile = Eigen::MatrixXf;  // in SRAM: the only place where we compute

int64_t loads = 0, stores = 0;

// A matrix of T rows in HBM. Its elements can be reached only by loading and storing tiles, which is counted.
class Hbm {
 public:
  Hbm(int width, float value) : data_(ft::Tensor::full({T, width}, value)) {}
  explicit Hbm(const ft::Tensor& tensor) : data_(tensor.reshape({T, D})) {}

  Tile load(int row, int rows) const { return load(row, rows, 0, data_.dim(1)); }
  Tile load(int row, int rows, int column, int columns) const {
    loads += rows * columns;
    return ft::as_eigen(data_).block(row, column, rows, columns);
  }
  void store(int row, const Tile& tile, int column = 0) {
    stores += tile.size();
    ft::as_mutable_eigen(data_).block(row, column, tile.rows(), tile.cols()) = tile;
  }

 private:
  ft::Tensor data_;
};

// These multiply or divide row i of x by element i of a column.
Tile multiply_rows(const Tile& x, const Tile& column) { return x.array().colwise() * column.col(0).array(); }
Tile divide_rows(const Tile& x, const Tile& column) { return x.array().colwise() / column.col(0).array(); }

// Lesson 3's step, for n queries and n keys. u is [n, D], and m and l are [n, 1].
void update(const Tile& q, const Tile& k, const Tile& v, Tile& u, Tile& m, Tile& l) {
  const Tile s = q * k.transpose() / std::sqrt(float{D});     // [n, n]
  const Tile m_new = m.cwiseMax(s.rowwise().maxCoeff());      // each row's largest score so far
  const Tile p = (s.colwise() - m_new.col(0)).array().exp();  // subtracts m_new from every column
  const Tile shrink = (m - m_new).array().exp();              // one factor for each row
  m = m_new;
  l = multiply_rows(l, shrink) + p.rowwise().sum();
  u = multiply_rows(u, shrink) + p * v;
}

struct Head {
  Hbm q, k, v;
  Hbm o{D, 0}, m{1, -INFINITY}, l{1, 0};
};

// Three kernels, which pass S and P to one another through HBM. The two products work in tiles too.
void unfused(Head& head, int n) {
  Hbm s(T, 0), p(T, 0);
  for (int query = 0; query < T; query += n) {
    const Tile q = head.q.load(query, n);
    for (int key = 0; key < T; key += n)
      s.store(query, q * head.k.load(key, n).transpose() / std::sqrt(float{D}), key);
  }
  for (int query = 0; query < T; ++query) {
    const Tile scores = s.load(query, 1), weights = (scores.array() - scores.maxCoeff()).exp();
    p.store(query, weights / weights.sum());
  }
  for (int query = 0; query < T; query += n) {
    Tile o = Tile::Zero(n, D);
    for (int key = 0; key < T; key += n) o += p.load(query, n, key, n) * head.v.load(key, n);
    head.o.store(query, o);
  }
}

void keys_outside(Head& head, int n) {  // FlashAttention-1
  for (int key = 0; key < T; key += n) {
    const Tile k = head.k.load(key, n), v = head.v.load(key, n);
    for (int query = 0; query < T; query += n) {
      Tile m = head.m.load(query, n), l = head.l.load(query, n), u = multiply_rows(head.o.load(query, n), l);
      update(head.q.load(query, n), k, v, u, m, l);
      head.o.store(query, divide_rows(u, l));
      head.m.store(query, m);
      head.l.store(query, l);
    }
  }
}

void queries_outside(Head& head, int n) {  // FlashAttention-2
  for (int query = 0; query < T; query += n) {
    const Tile q = head.q.load(query, n);
    Tile m = Tile::Constant(n, 1, -INFINITY), l = Tile::Zero(n, 1), u = Tile::Zero(n, D);
    for (int key = 0; key < T; key += n) update(q, head.k.load(key, n), head.v.load(key, n), u, m, l);
    head.o.store(query, divide_rows(u, l));
    head.m.store(query, m);
    head.l.store(query, l);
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
    Head head{Hbm(q), Hbm(k), Hbm(v)};
    loads = stores = 0;
    loops(head, n);
    std::printf("%-16s %4d %9ld %9ld %9s\n", name, n, loads, stores,
                ft::memory::format_bytes((loads + stores) * sizeof(float)).c_str());
    as_derived = as_derived && loads == derived_loads && stores == derived_stores;
    Tile o = head.o.load(0, T);
    right = right && distance(exact, ft::as_tensor(o)) < 1e-5;
  };
  std::printf("T = %d, D = %d\n%-16s %4s %9s %9s %9s\n", T, D, "", "n", "loads", "stores", "traffic");
  for (const int n : {32, 64, 128}) {
    const int sweeps = T / n;
    run("unfused", unfused, n, T * D + sweeps * 2 * T * D + 2 * T * T, T * D + 2 * T * T);
    run("keys outside", keys_outside, n, 2 * T * D + sweeps * (2 * T * D + 2 * T), sweeps * (T * D + 2 * T));
    run("queries outside", queries_outside, n, T * D + sweeps * 2 * T * D, T * D + 2 * T);
    std::puts("");
  }
  check(right, "every method and tile size gives attention's result");
  check(as_derived, "the counts are those of the lesson's formulas");
}

int main() { return run_lesson(lesson); }
