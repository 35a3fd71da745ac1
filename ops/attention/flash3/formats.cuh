// The two forms in which flash3's forward takes q, k and v. A format says how tiles are stored and loaded,
// how P is rounded, and how O is gathered; forward.cu has the algorithm.
#pragma once

#include "flashtape/ops/attention/flash3/fp8.cuh"
#include "flashtape/ops/tensor_cores/wgmma.cuh"

namespace ft::detail::gpu::hopper {

// bf16 or f16, read where the caller has them.
template <class T, int D, int kQueries>
struct Format16 {
  static constexpr int kKeys = D > 128 ? 64 : 128;  // of a tile; a larger head leaves less room for S
  using Element = T;
  using Queries = Tile<kQueries, 2 * D>;
  using Keys = Tile<kKeys, 2 * D>;
  using Values = Keys;
  static constexpr int kBytes = 2;
  static constexpr int kBoost = 1;

  // Of a tile of queries, and of the first key of its sequence.
  struct Place {
    Corner q, kv;
  };

  __device__ Place place(const FusedCall& call, const Sequence& s, int head, int query) const {
    const int batch = call.packed() ? 0 : s.index;
    return {{batch, head, s.first_query + query}, {batch, head / call.group(), s.first_key}};
  }
  __device__ void load_q(Queries& to, const Place& at, Barrier& ready) const { to.load(q, at.q, ready); }
  __device__ void prefetch_q(const Place& at) const { Queries::prefetch(q, at.q); }
  __device__ void load_k(Keys& to, const Place& at, int key, Barrier& ready) const {
    to.load(k, at.kv.down(key), ready);
  }
  __device__ void load_v(Values& to, const Place& at, int key, Barrier& ready) const {
    to.load(v, at.kv.down(key), ready);
  }

  struct Scales {
    __device__ static float of_scores() { return 1; }
  };
  __device__ static void load_k_scale(Scales&, const Place&, int /*key*/) {}
  __device__ static void load_v_scale(Scales&, const Place&, int /*key*/) {}

  __device__ static auto by_element(const Values& tile) { return tile.columns(); }
  __device__ static auto rounded(Accumulator<16, kKeys>& p) { return p.template rounded<T>(); }

  struct Output {
    Accumulator<16, D> sums{};

    __device__ void correct(const float (&factors)[2]) { sums.scale_rows(factors); }
    __device__ void settle(const Scales&, int /*key*/) {}
    __device__ Accumulator<16, D>& total(const Scales&) { return sums; }
  };

  CUtensorMap q, k, v;
};

// e4m3 with block scales: see fp8.cuh.
template <int D>
struct Format8 {
  static constexpr int kKeys = kFp8Rows;
  using Element = Float8;
  using Queries = Tile<kFp8Rows, D>;
  using Keys = Queries;
  using Values = Tile<D, kFp8Rows>;
  static constexpr int kBytes = 1;
  static constexpr int kBoost = 48;  // exact in e4m3, and 8 terms of it stay under the top

  struct Place {
    int q, kv;  // tiles
  };

  __device__ Place place(const FusedCall& call, const Sequence& s, int head, int query) const {
    return {int((in.q.layout.first_row(call, s, head) + query) / kFp8Rows),
            int(in.k.layout.first_row(call, s.index, s.first_key, head / call.group()) / kFp8Rows)};
  }
  __device__ static int tile(const Place& at, unsigned key) { return at.kv + key / kFp8Rows; }
  __device__ void load_q(Queries& to, const Place& at, Barrier& ready) const {
    load_block(to, static_cast<Queries*>(in.q.tiles) + at.q, ready);
  }
  __device__ void load_k(Keys& to, const Place& at, int key, Barrier& ready) const {
    load_block(to, static_cast<Keys*>(in.k.tiles) + tile(at, key), ready);
  }
  __device__ void load_v(Values& to, const Place& at, int key, Barrier& ready) const {
    load_block(to, static_cast<Values*>(in.v.tiles) + tile(at, key), ready);
  }

  struct Scales {
    float qk, v;
    __device__ float of_scores() const { return qk; }
  };
  __device__ void load_k_scale(Scales& to, const Place& at, int key) const {
    to.qk = in.q.scales[at.q] * in.k.scales[tile(at, key)];
  }
  __device__ void load_v_scale(Scales& to, const Place& at, int key) const {
    to.v = in.v.scales[tile(at, key)];
  }

  __device__ static auto by_element(const Values& tile) { return tile.rows(); }

  __device__ static auto rounded(Accumulator<16, kKeys>& p) {
    Operand<16, kKeys / 2> out;
    unrolled<2>([&](int r) {
      unrolled<kKeys / 16>([&](int n) {
        out.pair(r, n) =
            round_to_fp8(p.at(r, 16 * n), p.at(r, 16 * n + 1), p.at(r, 16 * n + 8), p.at(r, 16 * n + 9));
      });
    });
    return out;
  }

  // The tensor cores keep only about 14 bits of an 8-bit product's sum. So after each block of V, the sums
  // move to true f32, which is also where that block's scale comes in.
  struct Output {
    Accumulator<16, D> sums{}, settled{};

    __device__ void correct(const float (&factors)[2]) {
      sums.scale_rows(factors);
      settled.scale_rows(factors);
    }
    // `key` is where the tile starts that was added last.
    __device__ void settle(const Scales& scales, int key) {
      if (key % kFp8ValueBlock == 0) total(scales);
    }
    __device__ Accumulator<16, D>& total(const Scales& scales) {
      sums.each([&](float& x, int r, int c) { settled.at(r, c) += x * scales.v, x = 0; });
      return settled;
    }
  };

  Fp8Inputs in;
};

}  // namespace ft::detail::gpu::hopper
