// Hopper's vocabulary for arithmetic. A warpgroup starts a product of 64 rows, 16 to a warp, and goes on with
// other work until it waits for the result.
#pragma once

#include "flashtape/ops/tensor_cores/tile.cuh"

namespace ft::detail::gpu::hopper {

struct Float8 {};  // e4m3

// The instruction lists every accumulator register, so there is one asm statement for each width, type and
// home of the left operand. `rest` numbers the operands that follow the accumulators.
// clang-format off
#define FT_D16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FT_D32 FT_D16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FT_D64 FT_D32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                      ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define FT_D128 FT_D64 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                       ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
                       ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                       ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define FT_OUT4(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define FT_OUT16(n) FT_OUT4(n), FT_OUT4(n + 1), FT_OUT4(n + 2), FT_OUT4(n + 3)
#define FT_OUT32(n) FT_OUT16(n), FT_OUT16(n + 4)
#define FT_OUT64(n) FT_OUT32(n), FT_OUT32(n + 8)
#define FT_OUT128(n) FT_OUT64(n), FT_OUT64(n + 16)
#define FT_ASM(count, add, instruction, operands)                                                          \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #add ", 0;\nwgmma.mma_async.sync.aligned."         \
               instruction " {" FT_D##count "}, " operands ";\n}"                                          \
               : FT_OUT##count(0)                                                                          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(a_tile), "l"(b_tile), "r"(int(accumulate)), \
                 "n"(kATransposed), "n"(kBTransposed))
#define FT_TYPE(count, add, instruction, from_registers, from_tile)               \
  if constexpr (kFromRegisters) FT_ASM(count, add, instruction, from_registers);  \
  else FT_ASM(count, add, instruction, from_tile)
#define FT_WIDTH(width, count, a0, a1, a2, a3, at, bt, add, ta, tb)                                         \
  if constexpr (N == width && std::is_same_v<T, Float8>) {                                                  \
    FT_TYPE(count, add, "m64n" #width "k32.f32.e4m3.e4m3",                                                  \
            "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #bt ", add, 1, 1", "%" #at ", %" #bt ", add, 1, 1"); \
  } else if constexpr (N == width && std::is_same_v<T, BFloat16>) {                                         \
    FT_TYPE(count, add, "m64n" #width "k16.f32.bf16.bf16",                                                  \
            "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #bt ", add, 1, 1, %" #tb,                            \
            "%" #at ", %" #bt ", add, 1, 1, %" #ta ", %" #tb);                                              \
  } else if constexpr (N == width) {                                                                        \
    FT_TYPE(count, add, "m64n" #width "k16.f32.f16.f16",                                                    \
            "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #bt ", add, 1, 1, %" #tb,                            \
            "%" #at ", %" #bt ", add, 1, 1, %" #ta ", %" #tb);                                              \
  }

// One step of 32 bytes along the sum.
template <class T, int N, bool kFromRegisters, int kATransposed, int kBTransposed>
__device__ void wgmma(float (&d)[N / 8][4], const uint32_t (&a)[4], uint64_t a_tile, uint64_t b_tile,
                      bool accumulate) {
  static_assert(N == 32 || N == 64 || N == 128 || N == 256);
  FT_WIDTH(32, 16, 16, 17, 18, 19, 20, 21, 22, 23, 24)
  FT_WIDTH(64, 32, 32, 33, 34, 35, 36, 37, 38, 39, 40)
  FT_WIDTH(128, 64, 64, 65, 66, 67, 68, 69, 70, 71, 72)
  FT_WIDTH(256, 128, 128, 129, 130, 131, 132, 133, 134, 135, 136)
}
// clang-format on

// Stops the compiler from moving uses of these registers past this point.
template <int N>
__device__ void pin(Accumulator<16, N>& c) {
  c.each([](float& x, int, int) { asm volatile("" : "+f"(x)::"memory"); });
}

template <int K>
__device__ void pin(Operand<16, K>& a) {
  unrolled<K / 4>([&](int i) { asm volatile("" : "+r"(a.block[0][i / 4][i % 4])::"memory"); });
}

// Starts c [64, N] = (or +=) a b, over kBytes of a's rows. `a` is a View, or an Operand in registers.
template <class T, int kBytes, bool kAccumulate, int N, class Left, class Right>
__device__ void start_product(Accumulator<16, N>& c, const Left& a, const Right& b) {
  if constexpr (kAccumulate) pin(c);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  unrolled<kBytes / 32>([&](int step) {
    const bool add = kAccumulate || step > 0;
    if constexpr (std::is_same_v<Left, Operand<16, kBytes / 2>>) {
      wgmma<T, N, true, 0, Right::kIsTransposed>(c.block[0], a.block[0][step], 0, b.descriptor(step), add);
    } else {
      wgmma<T, N, false, Left::kIsTransposed, Right::kIsTransposed>(c.block[0], {}, a.descriptor(step),
                                                                    b.descriptor(step), add);
    }
  });
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all products but the last kPending that were started. `results` are those that it waited for.
template <int kPending, class... Results>
__device__ void await_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(results), ...);
}

}  // namespace ft::detail::gpu::hopper
