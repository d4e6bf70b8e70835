// Hopper's asynchronous matrix product, issued by a warpgroup of four warps.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ptx/math.cuh"
#include "ptx/warp.cuh"

namespace anyattn::ptx {

/// Opens a group of products, after ordinary instructions have touched their registers.
ANYATTN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

/// Closes the group.
ANYATTN_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Returns once all but the latest `kPending` groups have ended.
template <int kPending>
ANYATTN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// How an operand lies in shared memory.
enum class RowPer { kOutputIndex = 0, kSummedIndex = 1 };

// wgmma<T, kB, kA>(d, a, b, add) starts d = a b + (add ? d : 0), where d is 64 x N in N / 2 floats
// a thread, a is 64 x 16 in four registers or behind a descriptor, and b is 16 x N behind a
// descriptor. In float8 the 16 is 32, and both operands have a row for each output index. Inline
// assembly has no operand packs, so the macros spell out each width.

// clang-format off
#define D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
              "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define WGMMA_VALUES_32 D8(0), D8(8)
#define WGMMA_VALUES_48 WGMMA_VALUES_32, D8(16)
#define WGMMA_VALUES_64 WGMMA_VALUES_48, D8(24)
#define WGMMA_VALUES_80 WGMMA_VALUES_64, D8(32)
#define WGMMA_VALUES_96 WGMMA_VALUES_80, D8(40)
#define WGMMA_VALUES_128 WGMMA_VALUES_96, D8(48), D8(56)
#define WGMMA_VALUES_160 WGMMA_VALUES_128, D8(64), D8(72)
#define WGMMA_VALUES_192 WGMMA_VALUES_160, D8(80), D8(88)
#define WGMMA_VALUES_256 WGMMA_VALUES_192, D8(96), D8(104), D8(112), D8(120)
#define WGMMA_SLOTS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_SLOTS_48 WGMMA_SLOTS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define WGMMA_SLOTS_64 WGMMA_SLOTS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_SLOTS_80 WGMMA_SLOTS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define WGMMA_SLOTS_96 WGMMA_SLOTS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define WGMMA_SLOTS_128 WGMMA_SLOTS_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_SLOTS_160 WGMMA_SLOTS_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define WGMMA_SLOTS_192 WGMMA_SLOTS_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define WGMMA_SLOTS_256 WGMMA_SLOTS_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define ISSUE_AS(depth, type, n, add_slot, operands, ...)                                   \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #add_slot ", 0;"                           \
               "wgmma.mma_async.sync.aligned.m64n" #n "k" #depth ".f32." type "." type      \
               " {" WGMMA_SLOTS_##n "}, " operands ";}"                                     \
               : WGMMA_VALUES_##n : "r"(int{add}), "n"(static_cast<int>(kB)), "l"(b), __VA_ARGS__)
#define ISSUE(n, add_slot, operands, layouts, ...)                                          \
  if constexpr (std::is_same_v<T, fp8>) ISSUE_AS(32, "e4m3", n, add_slot, operands, __VA_ARGS__); \
  else if constexpr (std::is_same_v<T, bf16>)                                               \
    ISSUE_AS(16, "bf16", n, add_slot, operands layouts, __VA_ARGS__);                       \
  else ISSUE_AS(16, "f16", n, add_slot, operands layouts, __VA_ARGS__)

// The arguments after the width are the numbers of the operands that follow the accumulator.
#define DEFINE_WGMMA(n, add_slot, kb_slot, b_slot, a0, a1, a2, a3)                          \
  template <class T, RowPer kB>                                                             \
  ANYATTN_DEVICE void wgmma(float (&d)[n / 2], const uint32_t* a, uint64_t b, bool add) {   \
    ISSUE(n, add_slot, "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b_slot ", p, 1, 1",      \
          ", %" #kb_slot, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                            \
  }                                                                                         \
  template <class T, RowPer kB, RowPer kA = RowPer::kOutputIndex>                           \
  ANYATTN_DEVICE void wgmma(float (&d)[n / 2], uint64_t a, uint64_t b, bool add) {          \
    ISSUE(n, add_slot, "%" #a0 ", %" #b_slot ", p, 1, 1", ", %" #a1 ", %" #kb_slot, "l"(a), \
          "n"(static_cast<int>(kA)));                                                       \
  }

DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

#undef DEFINE_WGMMA
#undef ISSUE
#undef ISSUE_AS
#undef D8

}  // namespace anyattn::ptx
