// Compiles an elementwise formula into the loops that map.h runs. A formula is a struct whose operator()
// takes N numbers of a type R, on either device, and returns one or several. R is float or double, and also
// int32_t if the formula says that it `kTakesIntegers`. The loops convert to R and back, so a formula is not
// compiled again for each dtype or layout. formula.cuh has the GPU's half.
#pragma once

#include <tuple>
#include <utility>

#include "flashtape/core/walk.h"

namespace ft::detail {

constexpr int kMaxOutputs = 6;
constexpr int kVector = 16;  // elements that the CPU takes at a time

template <class R, size_t M>
struct Values {
  R at[M];
};

// Calls the formula, and returns Values even if it has one result.
template <class R, class Formula, class... In>
FT_HOST_DEVICE auto evaluate_formula(const Formula& formula, In... in) {
  if constexpr (std::is_arithmetic_v<decltype(formula(in...))>) {
    return Values<R, 1>{{static_cast<R>(formula(in...))}};
  } else {
    return formula(in...);
  }
}

template <class Formula, size_t... I>
constexpr size_t outputs_of(std::index_sequence<I...> /*inputs*/) {
  return sizeof(evaluate_formula<float>(std::declval<Formula>(), static_cast<float>(I)...)) / sizeof(float);
}

template <class Formula>
constexpr bool kHasIntegerLoop = requires {
  requires Formula::kTakesIntegers;
};

// Whether a reduction's last input is each element's position along the reduced dimension.
template <class Formula>
constexpr bool kTakesPosition = requires {
  requires Formula::kTakesPosition;
};

struct Sum {
  static constexpr bool kTakesIntegers = true;

  template <class R>
  FT_HOST_DEVICE R operator()(R a, R b) const {
    return static_cast<R>(wrapping(a) + wrapping(b));
  }
};

struct Loops;

// How a reduction combines results. This one adds each output on its own. Another may combine all of its
// formula's outputs together, as the largest value does with its position. It may also have append(),
// a faster combine() for a second argument that lies after the first.
struct Add {
  template <class R, size_t M>
  FT_HOST_DEVICE static Values<R, M> none() {
    return {};
  }
  template <class R, size_t M>
  FT_HOST_DEVICE static Values<R, M> combine(Values<R, M> a, Values<R, M> b) {
    return sum(a, b, std::make_index_sequence<M>());
  }
  // The loops that combine partial results in the same way.
  static Loops of_partials();

 private:
  template <class R, size_t... O>
  FT_HOST_DEVICE static auto sum(Values<R, sizeof...(O)> a, Values<R, sizeof...(O)> b,
                                 std::index_sequence<O...> /*outputs*/) {
    return Values<R, sizeof...(O)>{{Sum()(a.at[O], b.at[O])...}};
  }
};

// Where an operand's part of a patch is.
template <class R>
struct Place {
  R* data;
  int64_t row, step;

  R* at(int64_t i, int64_t j) const { return data + i * row + j * step; }
};

// What one call of a loop works on: a matrix, each entry of which is `lanes` neighbouring elements.
template <class R>
struct Patch {
  int rows, columns;
  int lanes = 1;          // or kVector
  int counted = 0;        // lanes at the start of each entry that a reduction already has in its totals
  unsigned totalled = 0;  // a bit for each output whose totals are used
  // The outputs, the inputs, and in a reduction the totals that each output's results are combined into.
  Place<R> places[Walk::kMaxOperands + kMaxOutputs];
};

// `a` if the mask is -1, and `b` if it is 0. Of a condition, GCC would make branches, which stop vectors, or
// masked loads, which Zen 5 does not prefetch for.
template <class R>
FT_HOST_DEVICE R blend(int mask, R a, R b) {
  using Bits = std::conditional_t<sizeof(R) == 4, int32_t, int64_t>;
  return bit_cast<R>((bit_cast<Bits>(a) & mask) | (bit_cast<Bits>(b) & ~mask));
}

// GCC must not unroll such a loop whole before it has made vectors of it.
#if defined(__CUDACC__)
#define FT_FOR_EACH_LANE
#elif defined(__clang__)
#define FT_FOR_EACH_LANE _Pragma("clang loop vectorize(assume_safety)")
#else
#define FT_FOR_EACH_LANE _Pragma("GCC ivdep") _Pragma("GCC unroll 4")
#endif

// A formula that takes positions meets them in order.
template <class Combine, class Formula, class Total>
[[gnu::always_inline]] inline Total combine_next(Total total, Total next) {
  if constexpr (kTakesPosition<Formula>) {
    return Combine::append(total, next);
  } else {
    return Combine::combine(total, next);
  }
}

// `Combine` is void if nothing is reduced.
template <int kLanes, class Combine, class Formula, class R, size_t... I, size_t... O>
[[gnu::always_inline]] inline void run_patch(const Formula& formula, const Patch<R>& p,
                                             std::index_sequence<I...> /*inputs*/,
                                             std::index_sequence<O...> /*outputs*/) {
  constexpr size_t kOutputs = sizeof...(O), kTotals = kOutputs + sizeof...(I);
  using Results = Values<R, kOutputs>;
  constexpr bool kReduces = !std::is_void_v<Combine>;
  constexpr bool kStores = !kReduces || (kOutputs > 1 && std::is_same_v<Combine, Add>);
  const int rows = p.rows, columns = p.columns;
  [[maybe_unused]] const int counted = p.counted;
  [[maybe_unused]] const Place<R> in[]{p.places[kOutputs + I]..., {}},
      out[]{kStores ? p.places[O] : Place<R>{}...}, kept[]{kReduces ? p.places[kTotals + O] : Place<R>{}...};
  const auto run_entry = [&](int i, int j, [[maybe_unused]] auto*... totals) __attribute__((always_inline)) {
    FT_FOR_EACH_LANE
    for (int n = 0; n < kLanes; ++n) {
      const auto results = evaluate_formula<R>(formula, in[I].at(i, j)[n]...);
      if constexpr (kStores) ((out[O].at(i, j)[n] = results.at[O]), ...);
      if constexpr (kReduces) {
        const Results none = Combine::template none<R, kOutputs>();
        const Results total = combine_next<Combine, Formula, Results>(
            {{totals[n]...}}, {{blend((n - counted) >> 31, none.at[O], results.at[O])...}});
        ((totals[n] = total.at[O]), ...);
      }
    }
  };
  for (int i = 0; i < rows; ++i) {
    // A row that shares its totals is first combined in registers, which also limits the rounding error.
    if constexpr (kReduces && kLanes > 1) {
      if (kept[0].step == 0) {
        R own[kOutputs][kLanes];
        (std::fill_n(own[O], kLanes, Combine::template none<R, kOutputs>().at[O]), ...);
        for (int j = 0; j < columns; ++j) run_entry(i, j, own[O]...);
        FT_FOR_EACH_LANE
        for (int n = 0; n < kLanes; ++n) {
          const Results total =
              combine_next<Combine, Formula, Results>({{kept[O].at(i, 0)[n]...}}, {{own[O][n]...}});
          ((kept[O].at(i, 0)[n] = total.at[O]), ...);
        }
        continue;
      }
    }
    for (int j = 0; j < columns; ++j) run_entry(i, j, kept[O].at(i, j)...);
  }
}

template <class R>
struct CpuLoop {
  void (*run)(const void* formula, const Patch<R>& patch) = nullptr;
  Values<R, kMaxOutputs> none{};  // what a reduction's totals start as
};

struct GpuKernels {
  const void *floats = nullptr, *integers = nullptr;
  void (*launcher)() = nullptr;  // a gpu::Launcher
};

// A compiled formula, with its types erased.
struct Loops {
  const void* formula;
  int inputs, outputs;
  CpuLoop<float> floats;
  CpuLoop<double> doubles;
  CpuLoop<int32_t> integers;
  Loops (*of_partials)() = nullptr;  // only a reduction has this
  GpuKernels gpu{};
  // Whether the kernels were compiled with the library's, and so may start early as those do.
  bool starts_early = false;

  template <class R>
  const CpuLoop<R>& on_cpu() const {
    return std::get<const CpuLoop<R>&>(std::tie(floats, doubles, integers));
  }
};

template <class Formula, size_t N, class Combine = void>
struct Map {
  using Inputs = std::make_index_sequence<N>;
  static constexpr size_t kOutputs = outputs_of<Formula>(Inputs());
  using Outputs = std::make_index_sequence<kOutputs>;

  template <class R>
  static void run(const void* shared, const Patch<R>& patch) {
    const Formula formula = *static_cast<const Formula*>(shared);  // a copy that no store can alias
    patch.lanes == 1 ? run_patch<1, Combine>(formula, patch, Inputs(), Outputs())
                     : run_patch<kVector, Combine>(formula, patch, Inputs(), Outputs());
  }

  // These lack the formula itself.
  static Loops cpu() {
    Loops loops{nullptr, N, kOutputs, loop<float>(), loop<double>(), {}};
    if constexpr (kHasIntegerLoop<Formula>) loops.integers = loop<int32_t>();
    if constexpr (!std::is_void_v<Combine>) loops.of_partials = Combine::of_partials;
    return loops;
  }
  static GpuKernels cuda();

 private:
  template <class R>
  static CpuLoop<R> loop() {
    CpuLoop<R> result{&run<R>};
    if constexpr (!std::is_void_v<Combine>)
      std::copy_n(Combine::template none<R, kOutputs>().at, kOutputs, result.none.at);
    return result;
  }
};

constexpr int kMapThreadBits = 8, kMapThreads = 1 << kMapThreadBits;  // in a block
constexpr int kShare = 8;  // elements that a thread takes at a time

// How the GPU's threads divide a row, which is dimension 0 of a walk. A thread takes 8 elements, in a team
// that covers 8 for each member. An item is one thread's share of one row.
struct Teams {
  int64_t items = 0;    // in a row
  int bits = 0;         // a team has 2^bits members
  bool wide = false;    // whether the 8 are two runs of 4 neighbours, and not single elements
  unsigned packed = 0;  // a bit for each operand whose runs can be moved whole
};

// Divides numbers under 2^31 by multiplying, which takes the GPU a tenth of the instructions.
struct Divisor {
  Divisor() = default;
  explicit Divisor(int64_t number) : value(static_cast<uint32_t>(std::min<int64_t>(number, 1U << 31))) {
    while (uint64_t{1} << shift < value) ++shift;
    multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1);
  }

  // Returns the quotient, and leaves the remainder in n.
  FT_HOST_DEVICE uint32_t divide(uint32_t& n) const {
    const uint32_t quotient = (static_cast<uint32_t>(uint64_t{n} * multiplier >> 32) + n) >> shift;
    n -= quotient * value;
    return quotient;
  }

  uint32_t value = 1, multiplier = 1, shift = 0;
};

// A walk, arranged for one device.
struct Plan {
  Walk walk;
  Teams teams{};
  Divisor divisors[Walk::kMaxRank]{};  // by the items in a row, and then by the other sizes
  Divisor abreast{};                   // so many neighbouring threads take the same item, of as many rows

  // The rest is for a reduction, which goes along dimension 0 or 1, or on the CPU also 2. It cuts that into
  // parts of `run` elements (on the GPU, of items), each of which leaves its own totals.
  int along = -1;
  int64_t run = 1, parts = 1;
  int64_t part_strides[kMaxOutputs]{};
  unsigned totalled = 0;      // a bit for each output that gets totals, and not each element's result
  double scale = 1;           // of the totals
  int64_t slots = 0;          // on the GPU, the totals of a part: rows if `along` is 0, and otherwise items
  int group_bits = 0;         // and 2^group_bits threads share a slot
  Divisor blocks{};           // for each part
  bool across_slots = false;  // whether neighbouring threads take neighbouring slots, and not the same one
  int64_t advance[Walk::kMaxOperands]{};  // of each operand, from one of a thread's steps to the next
};

// Computes the outputs, which come first among the operands, from the inputs. All are on one device and are
// broadcast to `shape`, and each may have its own dtype. An output may be an input too, or be undefined if it
// is not needed.
// In a reduction, an output gets `scale` times the combined results along the dimensions in which it is
// broadcast, in a fixed order. The input that is a position must be undefined.
void run_loops(const Loops& loops, const Shape& shape, std::span<const Tensor> operands, double scale = 1);

}  // namespace ft::detail
