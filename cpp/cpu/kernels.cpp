// Compiled once per instruction set, with ANYATTN_ISA set to its name and ANYATTN_LIST to its
// list's.
#include "cpu/kernels.h"

#include "cpu/forward.h"

namespace anyattn::cpu {
namespace ANYATTN_ISA {
namespace {

using core::DType;

constexpr core::Target kTarget = kVectorBytes == 64   ? core::kAvx512
                                 : kVectorBytes == 32 ? core::kAvx2
                                                      : core::kBaseline;
constexpr int kKeys = 16 * kPatchRows;

template <DType kType, bool kFewRows>
constexpr core::Kernel forward_row(int rows, double speed) {
  using Real = std::conditional_t<kType == DType::kFloat64, double, float>;
  return {.family = kFewRows ? "cpu_decode" : "cpu_forward",
          .target = kTarget,
          .dtype = kType,
          .tile = {kFewRows ? kLanes<Real> : rows, kKeys},
          .row_step = kFewRows ? 1 : kLanes<Real>,
          .packs_heads = true,
          .speed = speed,
          .launch = Forward<Real, kFewRows>::launch};
}

// Tall tiles convert K and V less often; short ones keep many threads busy.
#define ANYATTN_ROWS(type)                                               \
  forward_row<type, false>(512, 1), forward_row<type, false>(256, 0.95), \
      forward_row<type, false>(64, 0.8), forward_row<type, true>(0, 0.3)

constexpr core::Kernel kKernels[] = {ANYATTN_ROWS(DType::kFloat32), ANYATTN_ROWS(DType::kBFloat16),
                                     ANYATTN_ROWS(DType::kFloat16), ANYATTN_ROWS(DType::kFloat64)};

}  // namespace
}  // namespace ANYATTN_ISA

// constinit: no code built for this instruction set may run before it is known to be present.
constinit const core::KernelList ANYATTN_LIST = ANYATTN_ISA::kKernels;

}  // namespace anyattn::cpu
