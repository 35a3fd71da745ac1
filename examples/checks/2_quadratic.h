// The checks of lesson 2's exercises.
#pragma once

// From a dry run, in which tensors are counted but not allocated.
inline double saved_by_the_ledger(int64_t T, int64_t heads, ft::Backend backend) {
  const ft::memory::DryRun dry_run;
  const ft::Var x = ft::Var::parameter(ft::Tensor::empty({1, T, heads, 64}));
  const ft::Tape tape;
  ft::attention(x, x, x, {.backend = backend});
  return static_cast<double>(ft::attention_saved_bytes(ft::Device::cpu));
}

inline std::string check_formulas() {
  const auto check_one = [](const std::string& name, auto formula, const char* if_double,
                            const char* if_half) {
    double bytes = 0;
    for (const auto& [T, heads] : {std::pair{100, 3}, std::pair{131072, 12}}) {
      bytes = saved_by_the_ledger(T, heads, ft::parse_backend(name));
      expect(name + " attention with T = " + std::to_string(T) + " and " + std::to_string(heads) + " heads",
             {static_cast<double>(formula(T, heads))}, {bytes},
             {{{bytes / 4}, "That is the count of numbers, and each has 4 bytes."},
              {{bytes / heads}, "That is for one head, and each head saves its own."},
              {{bytes * 2}, if_double},
              {{bytes / 2}, if_half}},
             "The unfused op saves P, which is T x T for each head. The fused op saves two numbers for each "
             "row.");
    }
    return ft::memory::format_bytes(static_cast<size_t>(bytes));
  };
  const std::string unfused =
      check_one("unfused", saved_by_unfused, "Only P is saved. S is freed once P exists.",
                "A float has 4 bytes, and all of P is saved.");
  const std::string fused = check_one("fused", saved_by_fused, "Each row saves two floats of 4 bytes.",
                                      "Each row saves both m and l.");
  return "At T = 131,072 with 12 heads, one layer saves " + unfused + " unfused, and " + fused + " fused.";
}

inline std::string check_pieces() {
  constexpr int64_t T = 1024, D = 16, kRows = 32;
  constexpr size_t kBytesOfP = T * T * sizeof(float);
  const auto draw = [] { return ft::Var::parameter(ft::random::normal({T, D})); };
  const ft::Var q = draw(), k = draw(), v = draw();
  const auto whole = [&](double scale) {
    return ft::matmul(ft::softmax(ft::matmul(q, ft::transpose(k, 0, 1), scale)), v).value();
  };

  ft::memory::reset_peak(ft::Device::cpu);
  const ft::Var o = attention_in_pieces(q, k, v, kRows);
  const size_t peak = ft::memory::usage(ft::Device::cpu).peak;
  ft::require(o.shape() == q.shape(), "The result has the shape ", o.shape(), ", but should have ", q.shape(),
              ".\nStack the pieces' rows with ft::concat(pieces, 0).");
  const Values found = o.value().to_vector<double>();
  ft::require(
      distance(found, whole(1)) > 1e-4,
      "The scores are not scaled.\nPass 1 / std::sqrt(D) as the third argument of the first ft::matmul.");
  ft::require(distance(found, whole(1 / std::sqrt(D))) < 1e-4,
              "The result differs from attention's.\nEach piece of the queries must meet all of the keys and "
              "values.");
  ft::require(peak < kBytesOfP / 2, "The result is right, but the peak was ", ft::memory::format_bytes(peak),
              ", and a whole P has ", ft::memory::format_bytes(kBytesOfP),
              ".\nSlice q before the first product, and keep only each piece's rows of the output.");

  const ft::Tape tape;
  attention_in_pieces(q, k, v, kRows);
  const size_t saved = ft::memory::usage(ft::Device::cpu).live_by_role[ft::Role::saved];
  return "At T = 1,024, P is " + ft::memory::format_bytes(kBytesOfP) +
         ", and without a tape your peak was only " + ft::memory::format_bytes(peak) +
         ".\nBut a tape keeps every piece of P, and holds " + ft::memory::format_bytes(saved) +
         " in all. Lesson 5 shows how to avoid that.";
}

int main() {
  return check_exercises(
      {{"2a, the saved bytes", check_formulas}, {"2b, attention in pieces", check_pieces}});
}
